"""A tabular MDP as a Gymnasium environment, so that algorithms can be checked against `solve`."""

from typing import Any

import gymnasium as gym

from endorl.tabular.mdp import Mdp
from endorl.tabular.solve import check_horizon


class TabularEnv(gym.Env):
    """The observation is the state's index. An episode is truncated after `horizon` steps."""

    def __init__(self, mdp: Mdp, horizon: int) -> None:
        check_horizon(horizon)
        self.mdp, self.horizon = mdp, horizon
        self.observation_space, self.action_space = map(gym.spaces.Discrete, mdp.rewards.shape)

    def _sample_state(self, probabilities: Any) -> int:
        return int(self.np_random.multinomial(1, probabilities).argmax())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._time = self._sample_state(self.mdp.start), 0
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        mdp, state_action = self.mdp, (self._state, action)
        self._state, self._time = self._sample_state(mdp.transitions[state_action]), self._time + 1
        terminated = bool(self.np_random.random() < mdp.ends[state_action])
        truncated = self._time >= self.horizon
        return self._state, float(mdp.rewards[state_action]), terminated, truncated, {}
