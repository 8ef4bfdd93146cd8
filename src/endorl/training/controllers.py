"""A policy or a user's controller, perturbed so that its steps are a randomised experiment."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import jax
import numpy as np

from endorl.core.action_masks import replace_masked_actions
from endorl.core.errors import EndorlError, UsageError
from endorl.core.protocols import Env
from endorl.core.trajectory import Trajectory
from endorl.maths.distributions import create_distribution
from endorl.rollout.collect import RolloutState, collect_with_function
from endorl.rollout.exploration import sample_hold_indices
from endorl.training.schedule import RolloutSchedule, StepCounters

NOISE_LEVELS = (0.02, 0.05, 0.15, 0.4)
"""Fractions of random actions, and standard deviations of additive noise. Low levels reach states
that need precise control, and high levels vary the actions enough to identify their effects."""
ROLLOUTS_PER_LEVEL = 2


class Controller:
    """A user's policy, with the signature of `compile_actor`'s result.

    Args:
        policy: An object with Stable-Baselines3's `predict`, or a function from one observation
            to one action, both as the environment has them. A `predict` that has the parameter
            `action_masks` receives the masks.
        env: The environment that it controls.

    Raises:
        UsageError: `policy` has an unsupported type, or later fails or returns an invalid action.
    """

    def __init__(self, policy: Any, env: Env) -> None:
        if not (hasattr(policy, "predict") or callable(policy)):
            raise UsageError(
                "policy must be a run directory, an agent or a function from an observation to an "
                f"action; got a {type(policy).__name__}."
            )
        self._policy, self._env = policy, env
        self._recurrent_state: Any = None
        self._passes_masks = (
            env.observations.mask_size > 0
            and hasattr(policy, "predict")
            and "action_masks" in signature(policy.predict).parameters
        )

    def __call__(
        self, memory: Any, action: np.ndarray, obs: np.ndarray, first: np.ndarray, noise: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """Return a memory and the policy's normalised actions, plus `noise` if continuous."""
        env, obs = self._env, np.asarray(obs)
        try:
            prediction = self._predict_actions(obs, np.asarray(first))
            policy_action = np.array(prediction, float).reshape(len(obs), -1)
        except EndorlError:
            raise
        except Exception as error:
            raise UsageError(f"policy failed on an observation: {error!r}") from error
        if policy_action.shape[1] != env.actions.size or not np.isfinite(policy_action).all():
            raise UsageError(
                f"policy must return a finite action of {env.actions.to_space()}; got "
                f"{policy_action[np.isfinite(policy_action).all(axis=1).argmin()].tolist()}."
            )
        scaled = env.actions.from_env_batch(policy_action)
        if not env.actions.discrete:
            return obs, scaled + noise
        if not np.array_equal(scaled, env.actions.clip_to_space(scaled)):
            raise UsageError(
                f"policy must return an action of {env.actions.to_space()}; got "
                f"{np.unique(policy_action)}."
            )
        return obs, scaled

    def _predict_actions(self, obs: np.ndarray, first: np.ndarray) -> Any:
        layout, actions = self._env.observations, self._env.actions
        if layout.mask_size:
            # A final observation's mask may allow nothing, and its action is ignored.
            obs = obs.copy()
            masks = obs[:, -layout.mask_size :]
            masks[(np.add.reduceat(masks, actions.mask_offsets, axis=1) == 0).any(axis=1)] = 1
        batch = layout.unflatten_rows(obs)
        if not hasattr(self._policy, "predict"):
            rows = (jax.tree.map(lambda x, i=index: x[i], batch) for index in range(len(first)))
            return [actions.flatten(self._policy(row), ()) for row in rows]
        keywords = {"action_masks": masks > 0} if self._passes_masks else {}
        action, self._recurrent_state = self._policy.predict(
            batch, state=self._recurrent_state, episode_start=first, deterministic=True, **keywords
        )
        return actions.flatten(action, (len(obs),))


def collect_perturbed_rollout(
    schedule: RolloutSchedule, counters: StepCounters, rollout_state: RolloutState, act: Callable
) -> tuple[RolloutState, Trajectory]:
    """Collect one rollout of `act`, with some of its actions replaced by held random ones.

    A masked action, from either source, is replaced by a random allowed one.

    Args:
        schedule: The environment, the rollout's shape and the budget.
        counters: The steps taken so far, which seed the noise.
        rollout_state: The state from which collection continues.
        act: A `Controller`, which gets additive noise, or the result of `compile_actor`, which
            samples its own actions.
    """
    env, rng = schedule.env, schedule.create_rng(counters)
    shape, env_indices = (schedule.rollout_length, env.num_envs), np.arange(env.num_envs)
    level_indices = env_indices + counters.iteration // ROLLOUTS_PER_LEVEL
    noise_levels = np.take(NOISE_LEVELS, level_indices, mode="wrap")
    noise = create_distribution(env.actions).sample_noise(rng, shape)
    if isinstance(act, Controller):
        noise *= noise_levels[:, None]
    size, actions = (*shape, env.actions.size), env.actions
    samples = rng.integers(actions.levels, size=size) if actions.discrete else rng.normal(size=size)
    hold_indices = sample_hold_indices(rng, shape)
    random_actions = samples[hold_indices, env_indices]
    is_random = rng.random(shape)[hold_indices, env_indices] < noise_levels

    def perturb_action(memory: Any, action: Any, obs: Any, first: Any, time_index: int) -> tuple:
        memory, policy_action = act(memory, action, obs, first, noise[time_index])
        mixed = np.where(is_random[time_index, :, None], random_actions[time_index], policy_action)
        if env.observations.mask_size:
            mixed = replace_masked_actions(mixed, np.asarray(obs), actions, rng)
        return memory, mixed.astype(action.dtype)

    time_indices, limit = np.arange(schedule.rollout_length), schedule.get_length_limit(counters)
    return collect_with_function(env, perturb_action, rollout_state, time_indices, limit)
