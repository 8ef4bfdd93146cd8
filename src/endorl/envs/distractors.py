"""Distractor dynamics, for NumPy and JAX. The array module is passed as `xp`."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from endorl.adapters.ground_truth import TRUTH_KEY
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.trajectory import Array
from endorl.core.validation import BaseConfig, NonNegativeFloat, NonNegativeInt, PositiveInt

RELEVANT_ROLES = ("plant", "wind", "forecast", "gate")
"""Roles of the signals that an optimal policy depends on. "plant" is the base environment's."""

FORECAST_LEAD_STEPS = 3
MAX_ECHO_DELAY = 4
RELEVANT_RHO = 0.95
"""AR(1) coefficient of the gate and the wind."""
LAMP_DECAY = 0.7
LAMP_NOISE_STD = 0.1
REWARD_HIDDEN_SIZE = 4


class Distraction(BaseConfig):
    """The distractor signals, disturbances and rewards to add to a base environment."""

    drifting: NonNegativeInt = 0
    """Number of exogenous AR(1) signals with unit variance."""
    rho: tuple[float, ...] = (0.85, 0.98)
    """Range of their lag-1 autocorrelations."""
    reward_std: NonNegativeFloat = 0.0
    """Standard deviation of the exogenous reward."""
    reward_signals: PositiveInt = 8
    """Number of drifting signals that the exogenous reward depends on."""
    nonlinear: bool = False
    """Pass those signals through a random tanh layer instead of summing them."""
    lamps: NonNegativeInt = 0
    """Number of signals that low-pass filter the action and affect nothing."""
    echoes: NonNegativeInt = 0
    """Number of copies of the base environment's signals, delayed by one to four steps."""
    wind: NonNegativeFloat = 0.0
    """Standard deviation of an AR(1) action disturbance, as a fraction of the half range."""
    forecast: bool = False
    """Also observe the wind three steps ahead."""
    gate: NonNegativeFloat = 0.0
    """Weight of a reward for the action times the sign of an AR(1) signal."""
    layout_seed: NonNegativeInt = 0
    """Seed of the permutation and the weights, which parallel environments must share."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.rho) != 2 or not 0 <= self.rho[0] <= self.rho[1] < 1:
            raise UsageError(f"rho must be a range (low, high) within [0, 1), not {self.rho}.")
        if self.reward_std and not self.drifting:
            raise UsageError(f"reward_std={self.reward_std} requires drifting > 0; got drifting=0.")
        if self.forecast and not self.wind:
            raise UsageError("forecast=True requires wind > 0; got wind=0.")

    def create_distractor(self, base_size: int, actions: ActionLayout) -> Distractor:
        """Return the dynamics for a base environment with `base_size` signals."""
        return Distractor(self, base_size, actions)


class DistractionState(NamedTuple):
    """The state of a `Distractor`. Its field names are checkpoint keys."""

    drift: Array
    """The AR(1) processes: the drifting signals, then the gate, then the forecast wind."""
    winds: Array
    """The wind from the current step to FORECAST_LEAD_STEPS ahead."""
    lamps: Array
    plant: Array
    """The base environment's recent observations, newest first."""


class Distractor:
    """The dynamics of a `Distraction` for one base environment.

    The methods are pure. `noise` is a standard normal vector of `noise_size` entries.
    """

    def __init__(self, config: Distraction, base_size: int, actions: ActionLayout) -> None:
        rng = np.random.default_rng(config.layout_seed)
        self._config, self._actions = config, actions
        min_rho, max_rho = config.rho
        drifting_rho = np.linspace(min_rho, max_rho, config.drifting)
        self._rho = np.r_[drifting_rho, RELEVANT_RHO, RELEVANT_RHO]
        self._innovation_std = np.sqrt(1 - self._rho**2)
        self.noise_size = len(self._rho) + config.lamps + FORECAST_LEAD_STEPS
        input_count = min(config.reward_signals, config.drifting) if config.reward_std else 0
        self._reward_indices = rng.permutation(config.drifting)[:input_count]
        self._init_reward_weights(rng)
        self._lamp_gains = rng.choice([-1, 1], config.lamps) * rng.uniform(0.5, 1, config.lamps)
        self._echo_delays = rng.integers(1, MAX_ECHO_DELAY + 1, config.echoes)
        self._echo_sources = np.arange(config.echoes) % base_size

        roles = [
            *["plant"] * base_size,
            *["bonus" if i in self._reward_indices else "noise" for i in range(config.drifting)],
            "gate" if config.gate else None,
            "forecast" if config.forecast else None,
            "wind" if config.wind else None,
            *["lamp"] * config.lamps,
            *["echo"] * config.echoes,
        ]
        self._signal_order = rng.permutation(np.flatnonzero([role is not None for role in roles]))
        self.roles = tuple(roles[index] for index in self._signal_order)
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.roles),), np.float32)

    def _init_reward_weights(self, rng: np.random.Generator) -> None:
        input_count = len(self._reward_indices)
        weights = rng.standard_normal((input_count, REWARD_HIDDEN_SIZE))
        self._hidden_weights = weights * 1.5 / max(input_count, 1) ** 0.5
        size = REWARD_HIDDEN_SIZE if self._config.nonlinear else input_count
        self._output_weights = rng.choice([-1, 1], size) * rng.uniform(0.5, 1.5, size)
        if input_count:
            inputs = rng.standard_normal((20_000, input_count))
            std = self._compute_exogenous_reward(inputs, np).std()
            self._output_weights *= self._config.reward_std / std

    def _compute_exogenous_reward(self, inputs: Array, xp: Any) -> Array:
        features = xp.tanh(inputs @ self._hidden_weights) if self._config.nonlinear else inputs
        return features @ self._output_weights

    def _normalize_action(self, action: Array, xp: Any) -> Array:
        """Return the action's first entry, scaled to [-1, 1]."""
        entry = self._actions.from_env(action, xp)[0]
        if self._actions.discrete:
            return 2 * entry / max(self._actions.levels[0] - 1, 1) - 1
        return xp.minimum(xp.maximum(entry, -1), 1)

    def _compute_lamp_noise(self, noise: Array) -> Array:
        return LAMP_NOISE_STD * noise[len(self._rho) : -FORECAST_LEAD_STEPS]

    def _compute_observation(self, state: DistractionState, xp: Any) -> Array:
        echoes = state.plant[self._echo_delays, self._echo_sources]
        signals = [state.plant[0], state.drift, state.winds[:1], state.lamps, echoes]
        return xp.concatenate(signals)[self._signal_order].astype(np.float32)

    def reset(self, base_obs: Array, noise: Array, xp: Any) -> tuple[DistractionState, Array]:
        """Return the initial state and observation, given the base environment's."""
        drift = noise[: len(self._rho)]
        # A stationary AR(1) process is time-reversible, so earlier winds are sampled backwards.
        winds = [drift[-1]]
        for innovation in noise[-FORECAST_LEAD_STEPS:]:
            winds.insert(0, RELEVANT_RHO * winds[0] + self._innovation_std[-1] * innovation)
        history = xp.tile(base_obs, (MAX_ECHO_DELAY + 1, 1))
        lamps = self._compute_lamp_noise(noise)
        state = DistractionState(drift, xp.stack(winds), lamps, history)
        return state, self._compute_observation(state, xp)

    def perturb_action(self, state: DistractionState, action: Array, xp: Any) -> Array:
        """Return `action` plus the wind, which is what the base environment receives."""
        if not self._config.wind:
            return action
        half_range = np.maximum(np.array(self._actions.levels) / 2, 1)
        wind = self._config.wind * state.winds[0] * half_range
        perturbed = self._actions.to_env(self._actions.from_env(action, xp) + wind, xp)
        return self._actions.unflatten(perturbed)

    def compute_rewards(
        self, state: DistractionState, action: Array, xp: Any
    ) -> tuple[Array, Array]:
        """Return the gate reward, which depends on the action, and the exogenous reward."""
        config = self._config
        gate_reward: Any = 0
        exogenous_reward: Any = 0
        if config.gate:
            gate_sign = xp.sign(state.drift[-2])
            gate_reward = config.gate * gate_sign * self._normalize_action(action, xp)
        if config.reward_std:
            exogenous_reward = self._compute_exogenous_reward(state.drift[self._reward_indices], xp)
        return gate_reward, exogenous_reward

    def step(
        self, state: DistractionState, action: Array, base_obs: Array, noise: Array, xp: Any
    ) -> tuple[DistractionState, Array]:
        """Return the next state and observation, given the base environment's next observation."""
        drift = self._rho * state.drift + self._innovation_std * noise[: len(self._rho)]
        lamps = state.lamps
        if self._config.lamps:
            lamp_inputs = self._lamp_gains * self._normalize_action(action, xp)
            lamps = LAMP_DECAY * lamps + lamp_inputs + self._compute_lamp_noise(noise)
        winds = xp.concatenate([state.winds[1:], drift[-1:]])
        history = xp.concatenate([base_obs[None], state.plant[:-1]])
        next_state = DistractionState(drift, winds, lamps, history)
        return next_state, self._compute_observation(next_state, xp)

    def add_ground_truth(self, info: dict[str, Any], clean_reward: float) -> dict[str, Any]:
        """Return `info` with the signals' roles and `clean_reward` under `TRUTH_KEY`."""
        return {**info, TRUTH_KEY: {"roles": self.roles, "clean_reward": clean_reward}}
