#!/usr/bin/env bash
# train.sh on a mix of search, code and math, with an overlong penalty, DAPO's filter and validation by source.
# TRAIN_DATA and VALIDATION_DATA hold rows in verl's format. mix.yaml routes each by its `data_source`.
set -euo pipefail
: "${VALIDATION_DATA:?a Parquet file of held-out rows}"
here=$(cd "$(dirname "$0")" && pwd)
export ROLLGYM_CONFIG=${ROLLGYM_CONFIG:-$here/mix.yaml} SAVE=${SAVE:-$PWD/out/slime-mix-checkpoints}

filter=(
  --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
  --over-sampling-batch-size 64 --partial-rollout
)
validation=(--eval-interval 20 --eval-prompt-data validation "$VALIDATION_DATA" --n-samples-per-eval-prompt 4)

exec "$here/train.sh" "${filter[@]}" "${validation[@]}" "$@"
