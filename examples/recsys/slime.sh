#!/usr/bin/env bash
# OpenOneRec's RL stage on slime: one thought, then a beam of 32 items as one GRPO group.
# It is laid out for a model of Qwen3-1.7B's shape on eight GPUs, and has not been run on a GPU.
# Start Ray first, install rollgym on every node, and run this from slime's checkout. Paths must be absolute.
set -euo pipefail
: "${HF_MODEL:?the supervised model in Hugging Face format, with its SID tokens}"
: "${MEGATRON_MODEL:?the same model, converted for Megatron}" "${MEGATRON:?a checkout of Megatron-LM}"
: "${TRAIN_DATA:?a Parquet file of OpenOneRec RL rows}" "${CATALOG:?the items, such as pid2sid.parquet}"
: "${OUT:?a folder for checkpoints and recorded episodes}"
group=${GROUP:-32}
prompts=${PROMPTS:-8}
source scripts/models/qwen3-1.7B.sh
# The SID tokens have enlarged the vocabulary.
vocabulary=$(python3 -c 'import json, sys; print(json.load(open(sys.argv[1]))["vocab_size"])' "$HF_MODEL/config.json")

mkdir -p "$OUT"
cat > "$OUT/rollgym.yaml" <<YAML
rollgym:
  env: recsys
  options:
    catalog: "$CATALOG"
    group: $group
    reward: ${REWARD:-rank_aware}
    think_tokens: 1024
    max_prompt_tokens: 10240
    overlong: filter
  constrained_logprobs: true
  record: "$OUT/episodes"
YAML

rollgym=(
  --custom-config-path "$OUT/rollgym.yaml"
  --custom-generate-function-path rollgym.trainers.slime.generate
  --custom-reward-post-process-path rollgym.trainers.slime.normalize_rewards
  --custom-rollout-log-function-path rollgym.trainers.slime.log_rollout
  --rollout-max-response-len 2048 --rollout-temperature 1
)
# No --apply-chat-template: a row's last message is its answer, which rollgym takes out of the prompt.
# A row's `metadata` is JSON text, which slime cannot take, so it is pointed at a column that is absent.
data=(--prompt-data "$TRAIN_DATA" --input-key messages --metadata-key none --rollout-shuffle)
steps=(
  --num-rollout 1000 --rollout-batch-size "$prompts" --n-samples-per-prompt "$group"
  --global-batch-size "$((prompts * group))" --save "$OUT/checkpoints" --save-interval 50
)
learning=(
  --advantage-estimator grpo --eps-clip-high 0.28 --use-kl-loss --kl-loss-coef 0.001 --kl-loss-type low_var_kl
  --optimizer adam --lr 2e-6 --lr-decay-style constant --weight-decay 0.1
)
layout=(
  --colocate --actor-num-nodes 1 --actor-num-gpus-per-node 8 --rollout-num-gpus-per-engine 1
  --sglang-mem-fraction-static 0.7 --use-dynamic-batch-size --max-tokens-per-gpu 16384
  --attention-dropout 0 --hidden-dropout 0 --attention-backend flash
)
environment=$(python3 -c 'import json, sys
print(json.dumps({"env_vars": {"PYTHONPATH": sys.argv[1], "CUDA_DEVICE_MAX_CONNECTIONS": "1"}}))' "$MEGATRON")

ray job submit --address http://127.0.0.1:8265 --runtime-env-json "$environment" -- python3 train.py \
  --hf-checkpoint "$HF_MODEL" --ref-load "$MEGATRON_MODEL" "${MODEL_ARGS[@]}" --vocab-size "$vocabulary" \
  "${rollgym[@]}" "${data[@]}" "${steps[@]}" "${learning[@]}" "${layout[@]}" "$@"
