#!/usr/bin/env bash
# GRPO on search-r1 with verl 0.9.1: Qwen2.5-3B-Instruct on four GPUs. This script has not been run on a GPU.
# Start a /retrieve server first, and install rollgym on every node. This then tries both, in seconds:
#   rollgym check examples/verl/agent_loops.yaml --tasks "$TRAIN_DATA" --tokenizer Qwen/Qwen2.5-3B-Instruct
# Arguments are further overrides. A second launch in the same folder resumes from the last checkpoint.
set -euo pipefail
: "${TRAIN_DATA:?a Parquet file of Search-R1 rows}" "${TEST_DATA:?another, for validation}"
here=$(cd "$(dirname "$0")" && pwd)

rollgym=(
  "actor_rollout_ref.rollout.agent.agent_loop_config_path=$here/agent_loops.yaml"
  actor_rollout_ref.rollout.agent.default_agent_loop=rollgym
  +actor_rollout_ref.rollout.agent.agent_loop_manager_class=rollgym.trainers.verl.hooks.Manager
  algorithm.adv_estimator=rollgym_grpo
  actor_rollout_ref.rollout.skip_tokenizer_init=False
  data.max_response_length=4096
)
data=("data.train_files=$TRAIN_DATA" "data.val_files=$TEST_DATA" data.train_batch_size=32 data.max_prompt_length=1024)
actor=(
  actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct
  actor_rollout_ref.actor.{optim.lr=1e-6,ppo_mini_batch_size=32,use_dynamic_bsz=True,use_kl_loss=True,kl_loss_coef=0.001}
)
rollout=(actor_rollout_ref.rollout.{name=sglang,n=8,tensor_model_parallel_size=1,gpu_memory_utilization=0.6})
trainer=(trainer.{nnodes=1,n_gpus_per_node=4,total_training_steps=500,test_freq=50,logger=console})
checkpoints=(
  trainer.{save_freq=50,max_actor_ckpt_to_keep=2,default_local_dir=out/verl-checkpoints}
  # hf_model is a copy that transformers can load, in global_step_N/actor/huggingface.
  'actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]'
)

# Otherwise Hydra prints a hint of its own after an error's message.
export HYDRA_FULL_ERROR=1
python3 -m verl.trainer.main_ppo \
  "${rollgym[@]}" "${data[@]}" "${actor[@]}" "${rollout[@]}" "${trainer[@]}" "${checkpoints[@]}" "$@"
