#!/usr/bin/env bash
# train.sh on a mix of search, code and math, with an overlong penalty. verl validates each source apart.
# Each row's data_source picks a route of mixed.yaml. Parquet gives a column one type, so write every
# reward_model.ground_truth as text, and a task's tests as JSON. Check the rows and services first:
#   rollgym check examples/verl/mixed.yaml --tasks "$TRAIN_DATA" --tokenizer Qwen/Qwen2.5-3B-Instruct
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

exec "$here/train.sh" \
  "actor_rollout_ref.rollout.agent.agent_loop_config_path=$here/mixed.yaml" \
  data.max_prompt_length=2048 \
  trainer.default_local_dir=out/verl-mixed-checkpoints \
  "$@"
