"""The distraction suite as a Gymnasium wrapper."""

from typing import Any

import gymnasium as gym
import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.observations import ObservationLayout
from endorl.core.validation import apply_overrides
from endorl.envs.distractors import Distraction, Distractor


class Distracted(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Flattens an environment's observation, appends distractor signals and permutes the result.

    `info[TRUTH_KEY]` holds each signal's role and the reward without its exogenous part, for
    evaluation only.

    Args:
        env: The environment to wrap.
        **distraction: Fields of `Distraction`.
    """

    def __init__(self, env: gym.Env, **distraction: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, **distraction)
        gym.Wrapper.__init__(self, env)
        self._base_layout = ObservationLayout.from_space(env.observation_space)
        config = apply_overrides(Distraction(), distraction)
        actions = ActionLayout.from_space(env.action_space)
        self._distractor = Distractor(config, len(self._base_layout.names), actions)
        self.observation_space = self._distractor.observation_space
        # Separate from the wrapped environment's generator, so that its episodes are unchanged.
        self._rng = np.random.default_rng()

    def _sample_noise(self) -> np.ndarray:
        return self._rng.standard_normal(self._distractor.noise_size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        base_obs = self._base_layout.flatten(obs, ())
        self._state, obs = self._distractor.reset(base_obs, self._sample_noise(), np)
        return obs, self._distractor.add_ground_truth(info, 0.0)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        perturbed_action = self._distractor.perturb_action(self._state, action, np)
        obs, reward, terminated, truncated, info = self.env.step(perturbed_action)
        gate_reward, exogenous_reward = self._distractor.compute_rewards(self._state, action, np)
        base_obs, noise = self._base_layout.flatten(obs, ()), self._sample_noise()
        self._state, obs = self._distractor.step(self._state, action, base_obs, noise, np)
        clean_reward = float(reward + gate_reward)
        info = self._distractor.add_ground_truth(info, clean_reward)
        return obs, clean_reward + float(exogenous_reward), terminated, truncated, info
