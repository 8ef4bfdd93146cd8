"""Refuse a training run that would not fit in memory, before its first step."""

from endorl.builder import AgentBuilder
from endorl.config import TrainConfig
from endorl.core.memory import BYTES_PER_FEATURE, check_memory_limit
from endorl.core.protocols import Env
from endorl.world_model.config import MAX_LATENT


def estimate_step_bytes(config: TrainConfig, env: Env) -> int:
    """Return the memory that an update needs for each step of a rollout."""
    unit_count = env.observations.feature_count + sum(config.algorithm_config.hidden)
    return unit_count * BYTES_PER_FEATURE


def check_training_memory(
    config: TrainConfig, env: Env, builder: AgentBuilder, rollout_steps: int
) -> None:
    """Raise `UsageError` if a rollout of `rollout_steps`, or the replay buffer, is too large."""
    check_memory_limit(
        rollout_steps * estimate_step_bytes(config, env),
        f"A rollout of {rollout_steps:,} steps",
        f"Lower --{config.algo}.round-steps.",
    )
    if builder.algorithm.has_replay_buffer:
        capacity = min(config.algorithm_config.capacity, config.steps * (1 + config.asr.imagined))
        stores_latents = builder.uses_world_model and builder.has_images
        obs_size = 2 * MAX_LATENT if stores_latents else len(env.observations.names)
        # Two float32 observations a step, and a second copy while the buffer grows or is saved.
        check_memory_limit(
            16 * capacity * (obs_size + env.actions.size),
            f"A replay buffer of {capacity:,} steps",
            f"Lower --{config.algo}.capacity.",
        )
