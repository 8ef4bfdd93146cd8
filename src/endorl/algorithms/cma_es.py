"""Policy search by CMA-ES (Hansen, 2016), through the `cmaes` library.

Candidates are evaluated in batches. Each parallel environment is reset and assigned one candidate,
and the batch continues until every environment has finished an episode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from endorl.advantages.normalization import ValueNormalizer
from endorl.algorithms.config import CmaesConfig
from endorl.core.errors import UsageError
from endorl.core.protocols import Algorithm, FeatureExtractor, Policy
from endorl.core.trajectory import Array, Trajectory
from endorl.maths.distributions import Distribution
from endorl.networks.mlp import NetworkFactory, sample_key, transfer_weights
from endorl.networks.policy import ActorCritic, NetworkPolicy
from endorl.rollout.episode_sums import compute_episode_totals

# CMA-ES maintains a full covariance matrix of the weights.
MAX_WEIGHTS = 2_000
# Of the trained policy's stochastic continuous actions. Candidates act deterministically.
ACTION_STD = 0.1


def _flatten_weights(network: Any) -> tuple[Array, Callable[[Array], Any]]:
    """Return the weights of `network` as a vector, and a function from a vector to a network."""
    params, static = eqx.partition(network, eqx.is_inexact_array)
    weights, unravel = ravel_pytree(params)
    return weights, lambda weights: eqx.combine(unravel(weights), static)


@eqx.filter_jit
def _replace_weights(policy: NetworkPolicy, weights: Array) -> NetworkPolicy:
    _, unflatten = _flatten_weights(policy.network)
    return NetworkPolicy(unflatten(weights), policy.log_std, policy.distribution)


class CandidatePolicy(eqx.Module):
    """A deterministic `Policy` that receives a candidate's weight vector as its noise."""

    policy: NetworkPolicy

    @property
    def noise_size(self) -> int:
        """Number of weights."""
        return len(_flatten_weights(self.policy.network)[0])

    def __call__(self, features: Array, noise: Array) -> Array:
        return _replace_weights(self.policy, noise)(features, jnp.zeros(self.policy.noise_size))


class CmaOptimizer:
    """A cache of the `cmaes` optimizer. It is not serialized, but rebuilt from the history."""

    def __init__(self) -> None:
        self._cma: Any = None
        self._candidates: np.ndarray | None = None

    def get_candidates(self, config: CmaesConfig, state: CmaEsState) -> np.ndarray:
        """Bring the optimizer up to date with `state.history`, and return the next generation."""
        if self._cma is None:
            # Imported here because it loads scipy.stats, which takes half a second.
            from cmaes import CMA

            initial_mean = np.asarray(_flatten_weights(state.initial_policy.network)[0], float)
            self._cma = CMA(initial_mean, config.sigma, population_size=config.population)
        for generation in range(self._cma.generation, len(state.history)):
            rows = state.history[generation].reshape(config.population, -1)
            # The library minimizes, so the fitness is negated.
            self._cma.tell([(row[1:], -row[0]) for row in rows])
            self._candidates = None
        if self._candidates is None:
            self._cma.reseed_rng((int(state.seed) + len(state.history)) % 2**32)
            self._candidates = np.array([self._cma.ask() for _ in range(config.population)])
        return self._candidates

    @property
    def mean(self) -> np.ndarray:
        """Mean of the search distribution, as of the last call of `get_candidates`."""
        assert self._cma is not None
        return self._cma.mean.astype(np.float32)


class EvaluationBatch(NamedTuple):
    """Progress in evaluating one candidate in each environment."""

    evaluation_count: np.ndarray
    """Number of evaluations in this generation's earlier batches."""
    running: Float[np.ndarray, "env 2"]
    """Return and length of each environment's current episode. Empty until the batch starts."""
    finished: Float[np.ndarray, "env 2"]
    """Sum and count of each environment's episode returns."""

    @staticmethod
    def pending(evaluation_count: int) -> EvaluationBatch:
        """Create a batch that has not started, and follows `evaluation_count` evaluations."""
        return EvaluationBatch(np.array(evaluation_count), np.zeros((0, 0)), np.zeros((0, 0)))


class CmaEsState(NamedTuple):
    """The training state of `CmaEs`."""

    initial_policy: NetworkPolicy
    """Its weights are the initial mean of the search distribution."""
    seed: np.ndarray
    history: Float[np.ndarray, "generations population*(1+weights)"]
    """Each candidate's fitness, which is its mean return, followed by its weights."""
    totals: Float[np.ndarray, "population 2"]
    """Sum and count of each current candidate's evaluations."""
    batch: EvaluationBatch
    optimizer: CmaOptimizer
    scale: ValueNormalizer | None = None
    """Always None, since there is no critic."""


@dataclass(frozen=True)
class CmaEs(Algorithm):
    """An `Algorithm` that maximizes the mean episode return by CMA-ES."""

    config: CmaesConfig
    distribution: Distribution
    network_factory: NetworkFactory
    needs_complete_episodes: ClassVar[bool] = True

    def _create_policy(self, feature_count: int, rng: np.random.Generator) -> NetworkPolicy:
        return NetworkPolicy.create(
            self.network_factory, feature_count, self.distribution, sample_key(rng), ACTION_STD
        )

    def init(self, feature_count: int, rng: np.random.Generator) -> CmaEsState:
        """Start a search at a new policy.

        Raises:
            UsageError: If the policy has more than `MAX_WEIGHTS` weights.
        """
        return self._start_search(self._create_policy(feature_count, rng), rng)

    def _start_search(self, policy: NetworkPolicy, rng: np.random.Generator) -> CmaEsState:
        arrays = jax.tree.leaves(eqx.filter(policy.network, eqx.is_inexact_array))
        if (weight_count := sum(x.size for x in arrays)) > MAX_WEIGHTS:
            raise UsageError(
                f"CMA-ES takes up to {MAX_WEIGHTS:,} weights; the policy has {weight_count:,}. "
                "Use fewer signals, a smaller --cmaes.hidden or another --algo."
            )
        seed, history = np.array(rng.integers(2**32)), np.zeros((0, 0))
        totals = np.zeros((self.config.population, 2))
        return CmaEsState(policy, seed, history, totals, EvaluationBatch.pending(0), CmaOptimizer())

    def get_networks(self, state: CmaEsState) -> ActorCritic:
        """Return the policy at the mean of the search distribution, and no critic."""
        state.optimizer.get_candidates(self.config, state)
        return ActorCritic(_replace_weights(state.initial_policy, state.optimizer.mean), None)

    def set_networks(self, state: CmaEsState, networks: ActorCritic) -> CmaEsState:
        """Return the new `state`, with its search centred on the policy of `networks`."""
        return state._replace(initial_policy=networks.policy, optimizer=CmaOptimizer())

    def remap_inputs(
        self, state: CmaEsState, source_indices: np.ndarray, rng: np.random.Generator
    ) -> CmaEsState:
        """Transfer the mean policy to new features, and restart the search at it."""
        policy = self.get_networks(state).policy
        policy = transfer_weights(policy, self._create_policy, source_indices, rng)
        return self._start_search(policy, rng)

    def needs_env_reset(self, state: CmaEsState) -> bool:
        """Return whether the next rollout starts a batch, and so needs an environment reset."""
        return not state.batch.running.size

    def _get_candidate_indices(self, state: CmaEsState, num_envs: int) -> np.ndarray:
        return (state.batch.evaluation_count + np.arange(num_envs)) % self.config.population

    def get_behavior_policy(
        self, state: CmaEsState, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Policy, np.ndarray]:
        """Return a `CandidatePolicy`, and its weights for a rollout of shape (time, env)."""
        step_count, num_envs = shape
        candidates = state.optimizer.get_candidates(self.config, state)
        weights = candidates[self._get_candidate_indices(state, num_envs)].astype(np.float32)
        return CandidatePolicy(state.initial_policy), np.tile(weights, (step_count, 1, 1))

    def update(
        self,
        state: CmaEsState,
        feature_extractor: FeatureExtractor,
        trajectory: Trajectory,
        progress: Array,
        rng: np.random.Generator,
    ) -> tuple[CmaEsState, dict[str, Any]]:
        """Accumulate episode returns, and end the generation once every candidate has enough."""
        config, trajectory = self.config, jax.device_get(trajectory)
        num_envs = trajectory.reward.shape[1]
        evaluation_count, running, finished = state.batch
        if self.needs_env_reset(state):
            running, finished = np.zeros((2, num_envs, 2))
        increments = np.stack([trajectory.reward, np.ones_like(trajectory.reward)], axis=-1)
        running, episodes = compute_episode_totals(running, increments, trajectory)
        env_indices = np.nonzero(trajectory.terminated | trajectory.truncated)[1]
        finished = finished + _sum_and_count(env_indices, episodes[:, 0], num_envs)
        is_unfinished = finished[:, 1] == 0
        if (running[is_unfinished, 1] < config.max_steps).any():
            return state._replace(batch=EvaluationBatch(evaluation_count, running, finished)), {}

        returns = np.where(is_unfinished, running[:, 0], finished[:, 0] / finished[:, 1].clip(1))
        candidate_indices = self._get_candidate_indices(state, num_envs)
        totals = state.totals + _sum_and_count(candidate_indices, returns, config.population)
        if totals[:, 1].min() < config.episodes:
            next_batch = EvaluationBatch.pending(int(evaluation_count) + num_envs)
            return state._replace(totals=totals, batch=next_batch), {}

        fitness = totals[:, 0] / totals[:, 1]
        generation = np.column_stack(
            [fitness, state.optimizer.get_candidates(config, state)]
        ).ravel()
        history = np.vstack([state.history.reshape(-1, generation.size), generation])
        state = state._replace(history=history, totals=0 * totals, batch=EvaluationBatch.pending(0))
        return state, {"mean_fitness": fitness.mean(), "best_fitness": fitness.max()}

    def compute_value(self, actor_critic: ActorCritic, features: Array) -> Array:
        """Raise `UsageError`, since there is no critic."""
        raise UsageError("--algo cmaes trains no critic. Use evaluate, or another --algo.")


def _sum_and_count(
    group_indices: np.ndarray, values: np.ndarray, group_count: int
) -> Float[np.ndarray, "groups 2"]:
    sums = np.bincount(group_indices, weights=values, minlength=group_count)
    counts = np.bincount(group_indices, minlength=group_count)
    return np.column_stack([sums, counts])
