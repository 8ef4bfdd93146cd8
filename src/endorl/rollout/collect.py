"""Rollout collection: `lax.scan` for JAX environments, and a Python loop for host environments."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from endorl.adapters.host_env import check_categories, check_finite, check_masks
from endorl.core.protocols import Env, Policy, PyTree, Representation
from endorl.core.trajectory import Array, TimeStep, Trajectory
from endorl.rollout.action_repeat import ActionRepeatState
from endorl.storage.serialization import cast_like


class Actor(NamedTuple):
    """A policy, and the representation that computes its features."""

    representation: Representation
    policy: Policy


class RecurrentState(NamedTuple):
    """A representation's inputs other than the next observation: its memory and the last action."""

    memory: PyTree
    action: Array


class RolloutState(NamedTuple):
    """The state between rollouts: the latest observation, and the memory and action before it."""

    env_state: PyTree
    obs: Array
    first: Array
    memory: PyTree
    action: Array

    @property
    def recurrent_state(self) -> RecurrentState:
        """The recurrent state that precedes `obs`."""
        return RecurrentState(self.memory, self.action)


def reset_rollout(env: Env, representation: Representation) -> RolloutState:
    """Reset `env`, and return the initial rollout state."""
    env_state, step = env.reset()
    dtype = np.int32 if env.actions.discrete else np.float32
    action = np.zeros((env.num_envs, env.actions.size), dtype)
    return reset_memory(RolloutState(env_state, step.obs, step.first, None, action), representation)


def reset_memory(state: RolloutState, representation: Representation) -> RolloutState:
    """Return `state` with its memory reinitialized from its current observation."""
    return state._replace(memory=init_memories(representation, state.obs))


@eqx.filter_jit
def init_memories(representation: Representation, obs: Array) -> PyTree:
    """Return the initial memory for each observation of a batch."""
    return jax.vmap(representation.init_memory)(obs)


def update_memory(
    representation: Representation, memory: PyTree, action: Array, obs: Array, first: Array
) -> PyTree:
    """Return one environment's memory after `obs`, reinitialized if `first` is set."""
    return jax.tree.map(
        # In a stateless representation they are one object, so jit can drop the `first` input.
        lambda initial, advanced: (
            initial if initial is advanced else jnp.where(first, initial, advanced)
        ),
        representation.init_memory(obs),
        representation.update_memory(memory, action, obs),
    )


def compute_trajectory_features(
    representation: Representation, trajectory: Trajectory, recurrent_state: RecurrentState | None
) -> tuple[RecurrentState, Array]:
    """Compute the features of every observation in `trajectory`.

    Args:
        representation: The representation to run.
        trajectory: The observations and the actions between them.
        recurrent_state: The state before the first row, or None to start an episode there.

    Returns:
        The recurrent state before the last row, and the features with axes (time + 1, env, ...).
    """
    obs, first, action = trajectory[:3]
    if recurrent_state is None:
        recurrent_state = RecurrentState(init_memories(representation, obs[0]), action[0])
        first = first.at[0].set(True)

    def encode_row(carry: RecurrentState, row: tuple[Array, ...]) -> tuple[RecurrentState, Array]:
        row_obs, row_first, row_action = row
        memory = jax.vmap(partial(update_memory, representation))(*carry, row_obs, row_first)
        next_carry = RecurrentState(cast_like(memory, carry.memory), row_action)
        return next_carry, jax.vmap(representation.features)(memory)

    carry = recurrent_state._replace(action=recurrent_state.action.astype(action.dtype))
    carry, features = jax.lax.scan(encode_row, carry, (obs[:-1], first[:-1], action))
    _, last_features = encode_row(carry, (obs[-1], first[-1], None))
    return carry, jnp.concatenate([features, last_features[None]])


def select_action(
    actor: Actor, memory: PyTree, last_action: Array, obs: Array, first: Array, noise: Array
) -> tuple[PyTree, Array]:
    """Return one environment's updated memory and next action."""
    memory = update_memory(actor.representation, memory, last_action, obs, first)
    action = actor.policy(actor.representation.features(memory), noise)
    if isinstance(memory, ActionRepeatState):
        action = jnp.where(memory.age > 0, last_action, action)
    return memory, action


def _select_actions(actor: Actor, *batch: PyTree) -> tuple[PyTree, Array]:
    memory, action = jax.vmap(partial(select_action, actor))(*batch)
    # Trajectories and replay buffers are 32-bit, also with `jax_enable_x64`.
    return memory, action.astype(np.float32 if action.dtype.kind == "f" else np.int32)


def step_env(
    env: Env, act: Callable, state: RolloutState, noise: Array
) -> tuple[RolloutState, TimeStep]:
    """Select actions with `act` and step every environment once."""
    memory, action = act(state.memory, state.action, state.obs, state.first, noise)
    action = action if env.is_jittable else np.asarray(action)
    env_state, step = env.step(state.env_state, action)
    return RolloutState(env_state, step.obs, step.first, memory, action), step


def collect_rollout(
    env: Env, actor: Actor, state: RolloutState, noise: Array, limit: Array
) -> tuple[RolloutState, Trajectory]:
    """Collect one rollout.

    Args:
        env: The parallel environments.
        actor: What selects the actions.
        state: The state to continue from.
        noise: The policy's noise, with one row for each row of the trajectory.
        limit: The number of rows to collect. The rest are padding, so that shapes never change.

    Returns:
        The state after the rollout, and the trajectory.
    """
    if env.is_jittable:
        return _collect_compiled(env, actor, state, noise, limit)
    return collect_with_function(env, compile_actor(actor), state, noise, limit)


@eqx.filter_jit
def _collect_compiled(
    env: Env, actor: Actor, state: RolloutState, noise: Array, limit: Array
) -> tuple[RolloutState, Trajectory]:
    def scan_step(state: RolloutState, noise: Array) -> tuple[RolloutState, Any]:
        next_state, step = step_env(env, partial(_select_actions, actor), state, noise)
        next_state = cast_like(next_state, state)
        return next_state, (next_state.action, step._replace(obs=next_state.obs))

    final_state, (action, steps) = jax.lax.scan(scan_step, state, noise)
    within_budget = jnp.arange(len(noise))[:, None] < limit
    return final_state, Trajectory(
        jnp.concatenate([state.obs[None], steps.obs]),
        jnp.concatenate([state.first[None], steps.first | ~within_budget]),
        action,
        steps.reward * within_budget,
        steps.terminated & within_budget,
        steps.truncated & within_budget,
    )


def check_trajectory(env: Env, trajectory: Trajectory, steps_before: int) -> None:
    """Raise for the first invalid value of a compiled rollout, which cannot raise while it runs.

    Args:
        env: The environment that produced `trajectory`.
        trajectory: The rollout to validate.
        steps_before: Environment steps before the rollout, for the error message.
    """
    is_obs_finite = np.isfinite(trajectory.obs[1:]).all(axis=(1, 2))
    is_reward_finite = np.isfinite(trajectory.reward).all(axis=1)
    row = (is_obs_finite & is_reward_finite).argmin()
    steps = steps_before // env.num_envs + trajectory.valid[: row + 1].sum(axis=0)
    check_finite(env.observations.names, trajectory.obs[row + 1], trajectory.reward[row], steps)
    if env.observations.mask_size:
        check_masks(env, trajectory.obs[:-1][trajectory.valid])
    check_categories(env, trajectory.obs)


@lru_cache(maxsize=16)
def _jit_act(treedef: Any, constants: tuple[Any, ...]) -> Callable:
    def act(arrays: list[Any], *inputs: Any) -> tuple[PyTree, Array]:
        return _select_actions(treedef.unflatten(eqx.combine(arrays, list(constants))), *inputs)

    return jax.jit(act)


def compile_actor(actor: Actor) -> Callable:
    """Compile `actor` for use in a Python loop.

    Returns:
        A function from batched (memory, last action, obs, first, noise) to (memory, action).
    """
    # Not `eqx.filter_jit`, which would traverse the whole pytree on every step.
    leaves, treedef = jax.tree.flatten(actor)
    arrays, constants = eqx.partition(leaves, eqx.is_array)
    act = _jit_act(treedef, tuple(constants))
    return partial(act, jax.device_put(arrays, _get_inference_device()))


def _get_inference_device() -> Any:
    """Return the CPU if it is available and not the default device, and otherwise None."""
    # A round trip to a GPU takes far longer than one step's inference on the CPU.
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.devices("cpu")[0] if has_cpu and jax.default_backend() != "cpu" else None


def collect_with_function(
    env: Env, act: Callable, state: RolloutState, noise: Array, limit: Array
) -> tuple[RolloutState, Trajectory]:
    """Collect a rollout in a Python loop, with any `act` of the signature in `compile_actor`."""
    initial_state, actions, steps = state, [], []
    # With same-step autoreset, each reset takes an extra row in that environment's column.
    reset_counts, max_reset_count = np.zeros(env.num_envs, int), 0
    for row, row_noise in enumerate(np.asarray(noise)[: int(limit)]):
        if row + max_reset_count >= len(noise):
            break
        state, step = step_env(env, act, state, row_noise)
        actions.append(state.action)
        steps.append(step)
        if step.final_obs is not None:
            reset_counts += step.first
            max_reset_count = reset_counts.max()
    stacked = TimeStep(*(None if x[0] is None else np.array(x) for x in zip(*steps, strict=True)))
    trajectory = _build_trajectory(initial_state, np.array(actions), stacked, len(noise))
    return jax.device_get(state), trajectory


def _build_trajectory(
    initial_state: RolloutState, actions: np.ndarray, steps: TimeStep, row_count: int
) -> Trajectory:
    """Arrange `steps` in `row_count` rows, with a masked row for each same-step autoreset."""
    step_count, num_envs = steps.reward.shape
    is_autoreset = steps.first & (steps.terminated | steps.truncated)
    rows = np.arange(step_count)[:, None] + np.cumsum(is_autoreset, axis=0) - is_autoreset
    columns = np.broadcast_to(np.arange(num_envs), rows.shape)

    def scatter_rows(values: np.ndarray) -> np.ndarray:
        scattered = np.zeros((row_count, *values.shape[1:]), values.dtype)
        scattered[rows, columns] = values
        return scattered

    obs = np.tile(steps.obs[-1], (row_count + 2, 1, 1))
    obs[0] = initial_state.obs
    obs[rows[is_autoreset] + 2, columns[is_autoreset]] = steps.obs[is_autoreset]
    obs[rows + 1, columns] = steps.next_obs
    first = np.concatenate([initial_state.first[None], ~scatter_rows(steps.valid)])
    per_step = (actions, steps.reward, steps.terminated, steps.truncated)
    return Trajectory(obs[:-1], first, *map(scatter_rows, per_step))
