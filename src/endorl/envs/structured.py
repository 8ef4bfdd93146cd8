"""POMDPs with a random sparse graph, whose action-sufficient states are known.

The dynamics take their noise as an input, and run on NumPy and JAX arrays alike.
"""

from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from msgspec import Meta

from endorl.core.errors import UsageError
from endorl.core.trajectory import Array
from endorl.core.validation import BaseConfig, NonNegativeFloat, NonNegativeInt, apply_overrides
from endorl.envs.latent_env import LatentEnv, apply_mixing
from endorl.maths.graph import StructuralMatrices, find_ancestors

HORIZON = 100
MIXING_WIDTH = 64
ACTION_COST = 0.05
MAX_SPECTRAL_RADIUS = 0.95
GOAL_PERSISTENCE = 0.9
# In the survival task, goal states grow by this factor, and terminate beyond the threshold.
UNSTABLE_PERSISTENCE = 1.05
TERMINATION_THRESHOLD = 3.0

Dimension = Annotated[int, Meta(ge=1, le=1_024)]
Task = Literal["regulate", "survive", "cross"]


class StructuredConfig(BaseConfig):
    """Settings of a structured POMDP."""

    task: Task = "regulate"
    """Keep the goal states near zero; keep them within bounds; or cross on a green light."""
    states: Dimension = 10
    relevant: Dimension = 4
    """Number of states that an optimal policy depends on."""
    exogenous: NonNegativeInt = 0
    """Number of further states that only add an exogenous reward."""
    actions: Dimension = 2
    discrete: bool = False
    """Each action is -1, 0 or 1."""
    sensors: NonNegativeInt = 32
    """Observation size, as outputs of a random network. With 0, each state is observed directly."""
    nonlinear: bool = False
    """Couple the states through a tanh."""
    noise: NonNegativeFloat = 0.3
    sensor_noise: NonNegativeFloat = 0.05
    system_seed: NonNegativeInt = 0
    """Seed of the graph and every weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.relevant + self.exogenous > self.states:
            raise UsageError(
                f"relevant={self.relevant} plus exogenous={self.exogenous} exceeds "
                f"states={self.states}."
            )
        if self.task == "cross" and (self.relevant, self.actions) != (1, 1):
            raise UsageError(
                f"task='cross' requires relevant=1 and actions=1; got relevant={self.relevant} "
                f"and actions={self.actions}."
            )


class StructuredSystem(NamedTuple):
    """The parameters and dynamics of one structured POMDP.

    States are row vectors, in three blocks: relevant, exogenous and irrelevant.
    """

    config: StructuredConfig
    persistence: np.ndarray
    """Each state's autoregressive coefficient."""
    coupling: np.ndarray
    """[i, j] is the weight of state i on another state j."""
    control: np.ndarray
    """[i, j] is the weight of action i on state j."""
    goal_mask: np.ndarray
    """1 for the relevant states that the reward or termination depends on."""
    exogenous_reward_weights: np.ndarray
    """Each state's weight in the exogenous reward."""
    mixing: tuple[np.ndarray, ...]
    """Weight matrices of the observation network, with a tanh between consecutive ones."""

    @classmethod
    def from_config(cls, config: StructuredConfig) -> Self:
        """Sample the graph and the weights from `config.system_seed`."""
        rng = np.random.default_rng(config.system_seed)
        state_edges, action_edges, is_goal, is_exogenous = _sample_edges(config, rng)

        def sample_weights(edges: np.ndarray, low: float, high: float) -> np.ndarray:
            return edges * rng.choice([-1, 1], edges.shape) * rng.uniform(low, high, edges.shape)

        persistence = _sample_persistence(config, int(is_goal.sum()), rng)
        coupling = sample_weights(state_edges & ~np.eye(config.states, dtype=bool), 0.25, 0.5)
        spectral_radius = np.abs(np.linalg.eigvals(coupling + np.diag(persistence))).max()
        scale = min(1, MAX_SPECTRAL_RADIUS / spectral_radius)
        persistence, coupling = persistence * scale, coupling * scale
        persistence[is_goal] = GOAL_PERSISTENCE
        control = sample_weights(action_edges, 0.3, 0.5)
        mixing = []
        if config.sensors:
            shapes = [(config.states, MIXING_WIDTH), (MIXING_WIDTH, config.sensors)]
            mixing = [rng.normal(0, shape[0] ** -0.5, shape) for shape in shapes]
            # Standardize the states, so that none dominates the observation.
            state_std = _compute_state_std(coupling + np.diag(persistence), control, config)
            mixing[0] /= state_std[:, None]
        if config.task == "survive":
            persistence[is_goal] = UNSTABLE_PERSISTENCE
        arrays = [persistence, coupling, control, is_goal, sample_weights(is_exogenous, 1.5, 2.5)]
        parameters: Any = [array.astype(np.float32) for array in arrays + mixing]
        return cls._make([config, *parameters[: len(arrays)], tuple(parameters[len(arrays) :])])

    @property
    def graph(self) -> StructuralMatrices:
        """The ground-truth structural matrices."""
        return StructuralMatrices(
            state_to_state=self.coupling + np.diag(self.persistence) != 0,
            action_to_state=self.control != 0,
            state_to_reward=(self.goal_mask != 0) | (self.exogenous_reward_weights != 0),
            action_to_reward=np.full(self.config.actions, self.config.task != "survive"),
            state_to_observation=np.ones(self.config.states, bool),
        )

    def compute_initial_state(self, noise: Array) -> Array:
        """Return an episode's first state, given `noise`."""
        return 2 * self.config.noise * noise[: self.config.states]

    def compute_observation(self, state: Array, noise: Array) -> Array:
        """Return the noisy observation of `state`."""
        sensor_noise = self.config.sensor_noise * noise[self.config.states :]
        return apply_mixing(state, self.mixing) + sensor_noise

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array, Array, Array]:
        """Return the next state, the clean reward, the exogenous reward and `terminated`."""
        xp, config = state.__array_namespace__(), self.config
        action = xp.reshape(action, (-1,)).astype(xp.float32)
        if config.task == "cross":
            # The light is green if state[0] > 0. Crossing at state[0] < -1 terminates the episode.
            reward = action[0] * xp.sign(state[0])
            terminated = (action[0] > 0) & (state[0] < -1)
        elif config.task == "survive":
            reward = xp.ones((), xp.float32)
            terminated = (abs(state * self.goal_mask) > TERMINATION_THRESHOLD).any()
        else:
            reward = -(state**2 @ self.goal_mask) - ACTION_COST * action @ action
            terminated = xp.asarray(False)
        activation = xp.tanh(1.5 * state) if config.nonlinear else state
        mean = self.persistence * state + activation @ self.coupling + action @ self.control
        next_state = mean + config.noise * noise[: config.states]
        return next_state, reward, state @ self.exogenous_reward_weights, terminated


def _sample_persistence(
    config: StructuredConfig, goal_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Stratify the coefficients by block: two states with equal ones would be unidentifiable."""
    bounds = [0, goal_count, config.relevant, config.relevant + config.exogenous, config.states]
    sizes = np.diff(bounds).tolist()
    quantiles = [(rng.permutation(n) + rng.uniform(0.3, 0.7, n)) / max(n, 1) for n in sizes]
    return 0.4 + 0.5 * np.concatenate(quantiles)


def _compute_state_std(
    dynamics: np.ndarray, control: np.ndarray, config: StructuredConfig
) -> np.ndarray:
    """Return each state's standard deviation after an episode of random actions."""
    input_covariance = 2 * control.T @ control + max(config.noise, 0.1) ** 2 * np.eye(config.states)
    covariance = input_covariance
    for _ in range(HORIZON):
        covariance = dynamics.T @ covariance @ dynamics + input_covariance
    return np.sqrt(covariance.diagonal())


def _sample_edges(config: StructuredConfig, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return masks: state-to-state edges, action-to-state edges, goal states, exogenous states."""
    state_count, relevant_end = config.states, config.relevant
    exogenous_end = relevant_end + config.exogenous
    index = np.arange(state_count)
    is_goal = index < min(config.actions, (relevant_end + 1) // 2)
    block = np.digitize(index, [relevant_end, exogenous_end])
    is_exogenous, is_irrelevant = block == 1, block == 2
    # Any state may drive an irrelevant one. Other edges stay within their own block.
    is_allowed = (block[:, None] == block) & ~is_goal[:, None] | is_irrelevant
    state_edges = is_allowed & (rng.random((state_count, state_count)) < 1 / state_count)
    for state in range(is_goal.sum(), relevant_end):
        state_edges[state, rng.integers(state)] = True
    action_edges = is_irrelevant & (rng.random((config.actions, state_count)) < 0.15)
    if config.task != "cross":
        for action in range(config.actions):
            goal_ancestors = find_ancestors(state_edges, index == action % is_goal.sum())
            action_edges[action, rng.choice(np.flatnonzero(goal_ancestors))] = True
    return state_edges, action_edges, is_goal, is_exogenous


class StructuredEnv(LatentEnv[StructuredSystem]):
    """A structured POMDP. `info[TRUTH_KEY]` holds the state and clean reward, for evaluation only.

    Args:
        **settings: Fields of `StructuredConfig`.
    """

    horizon = HORIZON

    def __init__(self, **settings: Any) -> None:
        config = apply_overrides(StructuredConfig(), settings)
        self.system = StructuredSystem.from_config(config)
        obs_size, action_size = config.sensors or config.states, config.actions
        # Process noise, then observation noise.
        self.reset_noise_size = self.step_noise_size = config.states + obs_size
        self.observation_space = spaces.Box(-np.inf, np.inf, (obs_size,), np.float32)
        self.action_space = spaces.Box(-1, 1, (action_size,), np.float32)
        if config.task == "cross":
            self.action_space = spaces.Discrete(2)
        elif config.discrete:
            self.action_space = spaces.MultiDiscrete([3] * action_size, start=[-1] * action_size)
