"""The adapter for gymnax environments, whose steps compile into the rollout."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from endorl.adapters.ground_truth import TRUTH_KEY
from endorl.adapters.gymnax_api import Transition, create_simulator
from endorl.adapters.options import EnvOptions
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays, PyTree
from endorl.core.trajectory import TimeStep
from endorl.storage.serialization import from_arrays, to_arrays


def _to_gymnasium_space(space: Any) -> gym.Space:
    if isinstance(space, gym.Space):
        return space
    # Imported here so that JAX environments with Gymnasium spaces do not require gymnax.
    from gymnax.environments.spaces import gymnax_space_to_gym_space

    return gymnax_space_to_gym_space(space)


class DistractorDynamics(Protocol):
    """Pure functions that add distractors to an environment, as `envs.distractors` defines them."""

    noise_size: int
    observation_space: gym.spaces.Box

    def reset(self, base_obs: Array, noise: Array, xp: Any) -> tuple[PyTree, Any]: ...

    def step(
        self, state: PyTree, action: Array, base_obs: Array, noise: Array, xp: Any
    ) -> tuple[PyTree, Any]: ...

    def perturb_action(self, state: PyTree, action: Array, xp: Any) -> Any: ...

    def compute_rewards(self, state: PyTree, action: Array, xp: Any) -> tuple[Any, Any]: ...


class DistractorFactory(Protocol):
    """Settings that create a distractor, such as `endorl.Distraction`."""

    def create_distractor(self, base_size: int, actions: ActionLayout) -> DistractorDynamics: ...


class EnvState(NamedTuple):
    """The state of one environment. Its field names are checkpoint keys."""

    simulator: PyTree
    distraction: PyTree
    ended: Array
    """The episode has ended, so the next step is a reset."""
    key: Array


class GymnaxAdapter:
    """An `Env` on a gymnax environment, with next-step autoreset."""

    is_jittable = True

    def __init__(
        self,
        env: Any,
        params: Any,
        distraction: DistractorFactory | None = None,
        *,
        num_envs: int,
        options: EnvOptions,
    ) -> None:
        options.check_no_wrappers()
        self.num_envs, self.dropped, self._scoring = num_envs, options.drop, options.scoring
        self._seed, self._reset_count = options.seed, 0
        space = _to_gymnasium_space(env.observation_space(params))
        names = options.names if distraction is None else ()
        layout = ObservationLayout.from_space(space, options.image, self.dropped, names)
        self.actions = ActionLayout.from_space(_to_gymnasium_space(env.action_space(params)))
        self.actions = self.actions.with_reach(options.control.reach)
        if options.action_masks and self.actions.discrete and layout.has_mask_key:
            if distraction is not None:
                raise UsageError(
                    "A Distraction cannot be added to an observation with action_mask."
                )
            layout = options.add_action_mask(layout, self.actions)
        self._base_layout = layout
        action = self.actions.unflatten(self.actions.to_env(np.zeros(self.actions.size)))
        self._simulator = create_simulator(env, params, jax.device_put(action))
        self._distractor = None
        if distraction is not None:
            self._distractor = distraction.create_distractor(len(layout.names), self.actions)
            space = self._distractor.observation_space
            layout = ObservationLayout.from_space(space, entry_names=options.names)
        # JAX simulators already compute in float32, so centring would gain no precision.
        self.observations = layout.with_origin(np.zeros(len(layout.names)))
        self.step: Any = jax.jit(jax.vmap(self._step_single))
        self._reset = jax.jit(jax.vmap(self._reset_single))

    def _start_episode(self, simulator: PyTree, key: Array, noise_key: Array) -> PyTree:
        """Return the simulator's state, the distractor's state and the signal values."""
        obs, simulator = self._simulator.start_episode(key, simulator)
        values, distraction = self._base_layout.flatten(obs, (), jnp), None
        if distractor := self._distractor:
            noise = jax.random.normal(noise_key, (distractor.noise_size,))
            distraction, values = distractor.reset(values, noise, jnp)
        return simulator, distraction, values

    def _compute_transition(
        self, state: EnvState, action: Array, key: Array, noise_key: Array
    ) -> tuple[PyTree, Array | None, Transition]:
        """Return the successor of `_start_episode`'s result, the clean reward and the step."""
        distractor, distraction = self._distractor, state.distraction
        action = perturbed_action = self.actions.to_env(action, jnp)
        if distractor:
            perturbed_action = distractor.perturb_action(distraction, action, jnp)
        transition = self._simulator.step(
            key, state.simulator, self.actions.unflatten(perturbed_action)
        )
        obs, simulator, reward, _, _, info = transition
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        values = self._base_layout.flatten(obs, (), jnp)
        clean_reward = info[TRUTH_KEY]["clean_reward"] if TRUTH_KEY in info else None
        if distractor:
            gate_reward, exogenous_reward = distractor.compute_rewards(distraction, action, jnp)
            clean_reward = reward + gate_reward
            reward = clean_reward + exogenous_reward
            noise = jax.random.normal(noise_key, (distractor.noise_size,))
            distraction, values = distractor.step(distraction, action, values, noise, jnp)
        return (simulator, distraction, values), clean_reward, transition._replace(reward=reward)

    def _step_single(self, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        # A counter gives independent keys without the cost of a split. A step uses either the
        # reset or the transition, so the two can share them.
        *keys, next_key = (state.key + np.array([0, offset], np.uint32) for offset in range(3))
        stepped, clean_reward, transition = self._compute_transition(state, action, *keys)
        is_transition = ~state.ended
        truncated = is_transition & jnp.asarray(transition.truncated, bool).reshape(())
        terminated = is_transition & jnp.asarray(transition.terminated, bool).reshape(())
        initial = self._start_episode(state.simulator, *keys)
        select: Any = partial(jnp.where, is_transition)
        simulator, distraction, values = jax.tree.map(select, stepped, initial)
        obs, reward = self.observations.to_rows(values), select(transition.reward, 0.0)
        step = TimeStep(obs, state.ended, reward.astype(jnp.float32), terminated, truncated)
        if self._scoring and clean_reward is not None:
            step = step._replace(clean_reward=select(clean_reward, 0.0))
        return EnvState(simulator, distraction, terminated | truncated, next_key), step

    def _reset_single(self, key: Array) -> tuple[EnvState, TimeStep]:
        # Reset through a step, so that the state has the same dtypes as after every later step.
        simulator, distraction, _ = self._start_episode(self._simulator.init_state(key), key, key)
        state = EnvState(simulator, distraction, jnp.array(True), key)
        action = jnp.zeros(self.actions.size)
        return jax.tree.map(lambda x: x.astype(x.dtype), self._step_single(state, action))

    def reset(self) -> tuple[EnvState, TimeStep]:
        rng = np.random.default_rng([self._seed, self._reset_count])
        self._reset_count += 1
        return self._reset(rng.integers(2**32, size=(self.num_envs, 2), dtype=np.uint32))

    def rewind_seeds(self) -> None:
        self._reset_count = 0

    def snapshot(self, state: EnvState) -> Arrays:
        return to_arrays("env_state", state) | {"resets": np.array(self._reset_count)}

    def restore(self, snapshot: Arrays) -> tuple[EnvState, bool]:
        state = from_arrays("env_state", self.reset()[0], snapshot)
        self._reset_count = int(snapshot["resets"])
        return state, True

    def close(self) -> None:
        pass
