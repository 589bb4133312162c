"""What the tests put on verl's command line, and their reward."""

# The first line is all that a user sets. The rest makes it small, and fit for a CPU.
SETTINGS = """
rollout.checkpoint_engine.backend=kuberefit
rollout.checkpoint_engine.update_weights_bucket_megabytes=1
rollout.tensor_model_parallel_size=2
rollout.enforce_eager=True
rollout.max_model_len=128
rollout.max_num_seqs=4
rollout.max_num_batched_tokens=128
rollout.log_prob_micro_batch_size_per_gpu=1
actor.strategy=fsdp2
actor.ppo_micro_batch_size_per_gpu=1
actor.fsdp_config.use_torch_compile=False
model.use_remove_padding=False
"""
ADDITIONS = """
model.override_config.attn_implementation=sdpa
rollout.enable_sleep_mode=False
"""
ENGINES = {
    "vllm": """
        worker_cls=tests.frameworks.verl_worker.Worker
        kv_cache_memory_bytes=33554432
        compilation_config={custom_ops:[none]}
    """,
    "sglang": """
        device=cpu
        attention_backend=torch_native
        enable_memory_saver=False
        disable_overlap_schedule=True
        max_total_tokens=2048
        sleep_on_idle=True
    """,
}
JOB = """
hydra.searchpath=[pkg://verl.trainer.config]
algorithm.adv_estimator=grpo
actor_rollout_ref.hybrid_engine=False
actor_rollout_ref.actor.ppo_mini_batch_size=2
actor_rollout_ref.actor.optim.lr=1e-3
actor_rollout_ref.actor.use_torch_compile=False
actor_rollout_ref.rollout.tensor_model_parallel_size=1
actor_rollout_ref.rollout.n=4
actor_rollout_ref.rollout.agent.num_workers=1
reward.num_workers=1
data.train_batch_size=2
data.max_prompt_length=8
data.max_response_length=2
data.dataloader_num_workers=0
rollout.n_gpus_per_node=1
trainer.n_gpus_per_node=2
trainer.total_training_steps=3
trainer.val_before_train=False
trainer.logger=[file]
ray_kwargs.ray_init.num_cpus=32
+ray_kwargs.ray_init.num_gpus=3
+ray_kwargs.ray_init.include_dashboard=False
+ray_kwargs.ray_init.object_store_memory=268435456
+ray_kwargs.ray_init._node_ip_address=127.0.0.1
"""


def worker_settings(checkpoint, engine="vllm", fp8=False):
    own = [*SETTINGS.split(), f"model.path={checkpoint}", f"rollout.name={engine}"]
    added = [f"rollout.engine_kwargs.{engine}.{each}" for each in ENGINES[engine].split()]
    added += [*ADDITIONS.split(), *["rollout.quantization=fp8"] * fp8]
    return [f"actor_rollout_ref.{each}" for each in own] + [
        f"++actor_rollout_ref.{each}" for each in added
    ]


def job_settings(checkpoint, prompts):
    files = [f"data.train_files={prompts}", f"data.val_files={prompts}"]
    reward = f"reward.custom_reward_function.path={__file__}"
    return [*worker_settings(checkpoint), *JOB.split(), *files, reward]


def compute_score(solution_str, **_):
    return sum(int(word) for word in solution_str.split() if word.isdigit()) / 32
