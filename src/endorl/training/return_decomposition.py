"""Decompose episode returns into initial value, skill and luck (Pan and Schölkopf, 2024).

The agent's own critic is unsuitable: it is discounted, does not observe the time limit, and with
GAE has no advantage head. So V and A are refitted to episodes of the agent's sampled actions.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import numpy as np

from endorl.advantages.estimators import Dae
from endorl.advantages.return_decomposition import ValueEstimates, estimate_values
from endorl.agent import Agent
from endorl.config import EvaluateConfig
from endorl.core.errors import UsageError
from endorl.core.memory import BYTES_PER_FEATURE, check_memory_limit
from endorl.core.protocols import Experience, Representation
from endorl.core.trajectory import Trajectory
from endorl.networks.policy import NetworkPolicy
from endorl.representations.signal_selection import SelectedSignals
from endorl.rollout.collect import compute_trajectory_features
from endorl.rollout.evaluation import Episode, Evaluation, Evaluator, ReturnDecomposition

TIME_LIMIT_SCALES = (2.0, 16.0)
"""Steps before the time limit over which values may change quickly."""
LAMBDA_HORIZON_FRACTION = 0.1
"""The λ-return's horizon, as a fraction of an episode. With less, errors in V accumulate."""

RewardFunction = Callable[[Episode], np.ndarray]


def evaluate_with_decomposition(
    agent: Agent, evaluator: Evaluator, config: EvaluateConfig
) -> Evaluation:
    """Evaluate `agent`, and attach the decomposition of each episode's return.

    Args:
        agent: The agent that `evaluator` runs.
        evaluator: Collects the episodes to explain, and those to fit V and A to.
        config: The episode count, the step count of the fit and the seed.

    Returns:
        The evaluation, with `explanations` set.

    Raises:
        UsageError: The agent reads images or repeats its actions, or `config.explain_steps` steps
            would not fit in memory.
    """
    observations, action_repeat = agent.relevance.observations, agent.config.control.repeat
    if action_repeat > 1 or observations.images:
        raise UsageError(
            "--explain requires vector observations and control.repeat=1; got "
            f"control.repeat={action_repeat} and {len(observations.images)} image(s)."
        )
    byte_count = config.explain_steps * observations.feature_count * BYTES_PER_FEATURE
    description = f"A return decomposition from {config.explain_steps:,} steps"
    check_memory_limit(byte_count, description, "Lower --explain-steps.")
    eval_episodes: list[Episode] = []
    evaluation = evaluator.evaluate(config.episodes, eval_episodes)
    rng = np.random.default_rng(config.seed)
    sample_noise = partial(agent.networks.policy.distribution.sample_noise, rng)
    train_episodes = evaluator.sample_episodes(config.explain_steps, sample_noise)
    # The disagreement of two fits to disjoint halves measures the error.
    fits = [_fit_values(agent, train_episodes[half::2], eval_episodes, rng) for half in range(2)]
    by_episode = np.split(np.stack(fits, axis=1), np.cumsum(evaluation.lengths)[:-1], axis=-1)
    explanations = (
        _decompose_return(agent, episode, value, skill)
        for episode, (value, skill) in zip(eval_episodes, by_episode, strict=True)
    )
    return replace(evaluation, explanations=tuple(explanations))


def _fit_values(
    agent: Agent, train_split: list[Episode], eval_split: list[Episode], rng: np.random.Generator
) -> ValueEstimates:
    """Fit undiscounted V and A to `train_split`, and return them at each step of `eval_split`."""
    lengths = [len(episode.obs) for episode in train_split]
    dae = Dae(
        distribution=agent.networks.policy.distribution,
        gamma=1.0,
        lam=1 - 1 / max(2.0, LAMBDA_HORIZON_FRACTION * float(np.mean(lengths))),
        segment_steps=1,
        max_cross_terms=agent.config.ppo.max_cross_terms,
    )

    def fit_critic(selection: SelectedSignals, get_reward: RewardFunction) -> ValueEstimates:
        build = partial(_build_experience, agent, selection, get_reward, max(lengths))
        return estimate_values(dae, build(train_split), build(eval_split), rng)

    # The exogenous reward changes no advantage and only adds variance, so it has its own fit.
    net = fit_critic(agent.selection, lambda steps: steps.reward - steps.exogenous_reward)
    if agent.relevance.exogenous_reward.is_zero:
        return net
    is_input = agent.relevance.exogenous_reward.input_mask.reshape(2, -1).any(axis=0)
    category_counts = agent.relevance.observations.levels
    selection = SelectedSignals.from_gains(category_counts, is_input, agent.selection.moments)
    exogenous = fit_critic(selection, lambda steps: steps.exogenous_reward)
    return ValueEstimates(net.value + exogenous.value, net.advantage)


def _build_experience(
    agent: Agent,
    selection: SelectedSignals,
    get_reward: RewardFunction,
    max_length: int,
    episodes: list[Episode],
) -> Experience:
    """Concatenate `episodes` into a batch of one, with the remaining time as features."""
    steps = Episode(*map(np.concatenate, zip(*episodes, strict=True)))
    time = np.concatenate([np.arange(len(episode.obs)) for episode in episodes])
    is_first, remaining = time == 0, np.maximum(max_length - time, 1)
    decays = (np.exp((1 - remaining) / scale) for scale in TIME_LIMIT_SCALES)
    obs_and_actions = steps.obs[:, None], is_first[:, None], steps.action[:-1, None]
    trajectory = Trajectory(*obs_and_actions, reward=None, terminated=None, truncated=None)
    features, policy_params = _compute_critic_inputs(
        selection, agent.representation, agent.networks.policy, trajectory
    )
    inputs = np.column_stack([features, 3 * remaining / max_length - 1.5, *decays])
    is_last, valid = np.roll(is_first, -1), np.ones_like(is_first)
    fields = inputs.astype(np.float32), steps.action, get_reward(steps), is_last, valid
    return Experience(*(np.asarray(field)[:, None] for field in (*fields, policy_params)))


@eqx.filter_jit
def _compute_critic_inputs(
    selection: SelectedSignals,
    representation: Representation,
    policy: NetworkPolicy,
    trajectory: Trajectory,
) -> tuple[jax.Array, ...]:
    """Return the inputs of V and A, and the policy's distribution parameters, at each step."""
    inputs = selection.features(trajectory.obs[:, 0])
    _, features = compute_trajectory_features(representation, trajectory, None)
    if representation.is_recurrent:
        inputs = jax.numpy.concatenate([inputs, features[:, 0]], axis=-1)
    return inputs, jax.lax.map(
        lambda row: policy.compute_distribution_parameters(row), features[:, 0], batch_size=1024
    )


def _decompose_return(
    agent: Agent, episode: Episode, value: np.ndarray, skill: np.ndarray
) -> ReturnDecomposition:
    """Average the decompositions of the fits. `value` and `skill` have axes (fit, time)."""
    luck = episode.reward + np.diff(value, append=0.0) - skill
    totals = {"start_value": value[:, 0], "skill": skill.sum(axis=1), "luck": luck.sum(axis=1)}
    return ReturnDecomposition(
        episode.obs + np.array(agent.relevance.observations.origin),
        agent.actions.to_env(episode.action),
        episode.reward.astype(float),
        float(value[:, 0].mean()),
        skill.mean(axis=0),
        luck.mean(axis=0),
        {name: float(np.ptp(estimates)) / 2 for name, estimates in totals.items()},
    )
