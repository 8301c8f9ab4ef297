#!/usr/bin/env bash
# GRPO on search-r1 with slime: Qwen2.5-3B on four GPUs. This script has not been run on a GPU.
# Start Ray and a /retrieve server first, install rollgym on every node, and run this from slime's checkout.
# Further arguments go to slime, and outrank the ones here. Run it again to resume from the last checkpoint.
set -euo pipefail
: "${HF_MODEL:?the model in Hugging Face format}" "${MEGATRON_MODEL:?the same model, converted for Megatron}"
: "${TRAIN_DATA:?a Parquet file of Search-R1 rows}" "${MEGATRON:?a checkout of Megatron-LM}"
here=$(cd "$(dirname "$0")" && pwd)
save=${SAVE:-$PWD/out/slime-checkpoints}
source scripts/models/qwen2.5-3B.sh

rollgym=(
  --custom-config-path "${ROLLGYM_CONFIG:-$here/rollgym.yaml}"
  --custom-generate-function-path rollgym.trainers.slime.generate
  --custom-reward-post-process-path rollgym.trainers.slime.normalize_rewards
  --custom-rollout-log-function-path rollgym.trainers.slime.log_rollout
  --custom-eval-rollout-log-function-path rollgym.trainers.slime.log_eval
  --rollout-max-response-len 4096
)
checkpoints=(
  --hf-checkpoint "$HF_MODEL" --ref-load "$MEGATRON_MODEL"
  --load "$save" --save "$save" --save-interval 50
)
data=(--prompt-data "$TRAIN_DATA" --input-key prompt --label-key reward_model --metadata-key extra_info --rollout-shuffle)
steps=(--num-rollout 500 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256)
learning=(
  --advantage-estimator grpo --use-kl-loss --kl-loss-type low_var_kl --kl-loss-coef 0.001
  --optimizer adam --lr 1e-6 --lr-decay-style constant
)
layout=(
  --colocate --actor-num-nodes 1 --actor-num-gpus-per-node 4 --tensor-model-parallel-size 2 --sequence-parallel
  --rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7 --use-dynamic-batch-size --max-tokens-per-gpu 8192
  --attention-dropout 0 --hidden-dropout 0 --attention-backend flash
)
environment=$(python3 -c 'import json, sys
print(json.dumps({"env_vars": {"PYTHONPATH": sys.argv[1], "CUDA_DEVICE_MAX_CONNECTIONS": "1"}}))' "$MEGATRON")

ray job submit --address http://127.0.0.1:8265 --runtime-env-json "$environment" -- python3 train.py \
  "${MODEL_ARGS[@]}" "${rollgym[@]}" "${checkpoints[@]}" "${data[@]}" "${steps[@]}" "${learning[@]}" "${layout[@]}" "$@"
