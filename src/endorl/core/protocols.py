"""The interfaces between the library's layers."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Array, TimeStep, Trajectory

PyTree = Any
Arrays = dict[str, np.ndarray]


class Env(Protocol):
    """Parallel environments, seeded when opened. Actions are in the policy's normalised units."""

    num_envs: int
    observations: ObservationLayout
    actions: ActionLayout
    is_jittable: bool
    """Whether `step` is a pure JAX function."""

    @property
    def dropped(self) -> tuple[str, ...]:
        """Names of the signals that the user dropped, whose categories are not validated."""

    def reset(self) -> tuple[PyTree, TimeStep]:
        """Start a new episode in every environment, and return the state and the first step."""

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        """Apply one action in each environment, and return the next state and step."""

    def rewind_seeds(self) -> None:
        """Make the next `reset` repeat the first episodes' seeds, where the adapter sets seeds."""

    def snapshot(self, state: PyTree) -> Arrays:
        """Return the arrays from which `restore` rebuilds `state`."""

    def restore(self, snapshot: Arrays) -> tuple[PyTree, bool]:
        """Return the state at `snapshot`, and whether it was restored exactly."""

    def close(self) -> None:
        """Release the environments' resources."""


class Representation(Protocol):
    """A causal function from one environment's episode so far to a feature vector."""

    @property
    def size(self) -> int:
        """The number of features."""

    @property
    def is_recurrent(self) -> bool:
        """Whether the features depend on earlier steps, as well as on the current observation."""

    def init_memory(self, obs: Array) -> PyTree:
        """Return the memory after an episode's first observation."""

    def update_memory(self, memory: PyTree, action: Array, obs: Array) -> PyTree:
        """Return the memory after `action` and the observation that followed it."""

    def features(self, memory: PyTree) -> Array:
        """Return the feature vector of `memory`."""


class Encoder(Protocol):
    """The learnt part of a representation."""

    @property
    def size(self) -> int:
        """The number of features."""

    def build_representation(self, selection: Any, /) -> Representation:
        """Return the representation that encodes the signals of `selection`."""


class FeatureExtractor(Protocol):
    """The part of a representation that maps a stored observation to features."""

    def features(self, memory: Any) -> Array:
        """Return the feature vector of one stored observation."""


class Policy(Protocol):
    """A deterministic function of features and noise.

    Zero noise gives the deterministic action, and repeated noise gives a repeated action.
    """

    @property
    def noise_size(self) -> int:
        """The length of the noise vector of one step."""

    def __call__(self, features: Array, noise: Array) -> Array:
        """Return the action for one environment."""


class Experience(NamedTuple):
    """Transitions as an advantage estimator reads them, with axes (time, batch, ...)."""

    features: Array
    action: Array
    reward: Array
    terminated: Array
    valid: Array
    behavior_params: Array
    """Parameters of the action distribution before this iteration's update."""


class AdvantageEstimator(Protocol):
    """Computes advantages and the critic's loss from the critic's outputs.

    The first output is the state value. Any further outputs are specific to the estimator.
    """

    @property
    def segment_steps(self) -> int:
        """The number of consecutive steps that a minibatch must keep together."""

    @property
    def critic_output_count(self) -> int:
        """The number of outputs that the critic must have."""

    def compute_targets(self, outputs: Array, experience: Experience) -> PyTree:
        """Return per-step targets from the critic's T + 1 outputs, once before each update."""

    def compute_advantages_and_loss(
        self, outputs: Array, batch: Experience, targets: PyTree
    ) -> tuple[Array, Array]:
        """Return a minibatch's normalised advantages and critic loss, inside the gradient."""


class Algorithm(Protocol):
    """An RL algorithm on arbitrary features. Its state has a value normaliser named `scale`.

    `get_behavior_policy` and `update` draw all their randomness from `rng`. Unless the algorithm
    needs complete episodes, both are traceable with a `JaxGenerator`. A subclass inherits the
    behaviour of an on-policy algorithm.
    """

    has_replay_buffer: ClassVar[bool] = False
    """Whether it has a replay buffer, which may mix real and imagined transitions."""
    needs_complete_episodes: ClassVar[bool] = False
    """Whether it learns only from the returns of whole episodes of its own policies."""

    def init(self, feature_count: int, rng: np.random.Generator, /) -> Any:
        """Return the initial state, for networks with `feature_count` inputs."""

    def get_networks(self, state: Any) -> Any:
        """Return the networks that an agent stores: a `policy` and a `critic`."""

    def set_networks(self, state: Any, networks: Any, /) -> Any:
        """Return `state`, a result of `init`, with the trained `networks` of `get_networks`."""

    def remap_inputs(
        self, state: Any, source_indices: np.ndarray, rng: np.random.Generator, /
    ) -> Any:
        """Return `state` with its weights transferred to other features.

        Args:
            state: The algorithm's state.
            source_indices: For each new feature, its previous index, or -1 if it has none.
            rng: Initialises the new networks.
        """

    def needs_env_reset(self, state: Any) -> bool:
        """Return whether the next rollout must start with new episodes."""
        return False

    def to_device(self, state: Any, obs_size: int) -> Any:
        """Return `state` with fixed shapes, for observations of `obs_size` entries."""
        return state

    def refill_replay_buffer(self, state: Any, rollouts: Iterable[Trajectory], /) -> Any:
        """Return `state` with `rollouts` as the contents of its replay buffer, if it has one."""
        return state

    def get_behavior_policy(
        self, state: Any, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Policy, Array]:
        """Return the behaviour policy and its noise, for a rollout of `shape` (time, batch)."""
        policy = self.get_networks(state).policy
        return policy, policy.distribution.sample_noise(rng, shape)

    def update(
        self,
        state: Any,
        feature_extractor: FeatureExtractor,
        trajectory: Trajectory,
        progress: Array,
        rng: np.random.Generator,
        /,
    ) -> tuple[Any, dict[str, Any]]:
        """Update on one rollout, and return the new state and the metrics.

        Args:
            state: The algorithm's state.
            feature_extractor: Maps the observations of `trajectory` to features.
            trajectory: The rollout.
            progress: The fraction of the step budget that is already spent.
            rng: The source of the update's randomness.
        """

    def compute_value(self, networks: Any, features: Array) -> Array:
        """Return the state value, in the normalised units of the state's `scale`."""


class IterationResult(NamedTuple):
    """What a trainer reports after one iteration."""

    step: int
    """The budget that is spent: environment steps, unless the trainer counts something else."""
    metrics: dict[str, float]
    finished: bool
    """Whether this was the last iteration."""
    notes: tuple[str, ...] = ()
    """Messages for the user."""


class Trainer[State](Protocol):
    """The interface that the training loop calls."""

    def init(self) -> State:
        """Return the state before the first iteration."""

    def run_iteration(self, state: State, /) -> tuple[State, IterationResult]:
        """Run one iteration."""

    def get_result(self, state: State, /) -> Any:
        """Return the result so far: an object whose `save` takes the output directory."""

    def snapshot(self, state: State, /) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields of a checkpoint."""

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[State, IterationResult]:
        """Return the state that `snapshot` stored, and its progress."""
