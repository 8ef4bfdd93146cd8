"""`train` on a log: validate it, select its signals, and turn the learnt policy into an agent."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from endorl.agent import Agent
from endorl.builder import AgentBuilder
from endorl.config import DiscoverConfig, TrainConfig
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.validation import apply_overrides
from endorl.datasets.category_encoding import convert_numeric_categories
from endorl.datasets.dataset import OfflineDataset
from endorl.discovery.config import MIN_STEPS
from endorl.discovery.result import Relevance
from endorl.maths.moments import Moments
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.offline.limits import compute_action_limits
from endorl.offline.pipeline import OfflinePolicy, train_offline_policy
from endorl.training.log_discovery import discover_from_dataset, load_offline_dataset

DISCOVERY_SETTINGS = frozenset(x.name for x in fields(DiscoverConfig))
OFFLINE_SETTINGS = ("offline", "select", "subtract")
"""Beside those of `discover`, the settings of `train` that apply to a log."""
EXPLORATION_FRACTION = 0.25
"""Fine-tuning starts with noise of this fraction of a logged action's typical change."""


def load_training_log(source: Any, config: TrainConfig) -> OfflineDataset:
    """Load `source`, and check that a policy can be trained on it.

    Raises:
        UsageError: A setting requires an environment, or the log has no reward, too few rows or
            an action that never varies.
    """
    defaults = TrainConfig()
    for name, value in vars(config).items():
        if name not in {*DISCOVERY_SETTINGS, *OFFLINE_SETTINGS} and value != getattr(
            defaults, name
        ):
            raise UsageError(
                f"--{name.replace('_', '-')} requires an environment; the source is a log. The "
                "settings of training on a log are under --offline."
            )
    dataset = load_offline_dataset(source, _create_discover_config(config))
    if not dataset.has_reward:
        raise UsageError(
            "Training on a log requires --reward: a column, or an expression of what you want, "
            "such as -abs(T1 - 50)."
        )
    is_step = dataset.is_transition
    if is_step.sum() < MIN_STEPS:
        raise UsageError(
            f"Training on a log requires at least {MIN_STEPS:,} rows with an action, a reward and "
            f"a next row; got {is_step.sum():,}."
        )
    for name, spread in zip(dataset.action_names, np.ptp(dataset.action[is_step], 0), strict=True):
        if not spread:
            raise UsageError(
                f"The action {name} never varies, so its effect is unknown. Leave it out of "
                "--action, or log rows in which it moves."
            )
    if not np.ptp(dataset.reward[is_step]) and not dataset.terminated.any():
        raise UsageError(f"The reward is {dataset.reward[is_step][0]:g} in every row of the log.")
    limits = compute_action_limits(dataset, config.offline)
    if dataset.notes.columns:
        dataset = convert_numeric_categories(dataset, config.categorical)
        dataset = _widen_action_bounds(dataset, limits.low, limits.high)
    return dataset


def _create_discover_config(config: TrainConfig) -> DiscoverConfig:
    return DiscoverConfig(
        **{name: x for name, x in vars(config).items() if name in DISCOVERY_SETTINGS}
    )


def _widen_action_bounds(
    dataset: OfflineDataset, low: np.ndarray, high: np.ndarray
) -> OfflineDataset:
    """Return `dataset` with bounds that hold the user's limits as well as the logged actions."""
    old = dataset.actions
    low, high = np.minimum(low, old.low), np.maximum(high, old.high)
    new = replace(old, low=tuple(low.tolist()), high=tuple(high.tolist()))
    if new == old:
        return dataset
    action = new.from_env_batch(old.to_logged_values(np.nan_to_num(dataset.action).astype(float)))
    action = np.where(np.isnan(dataset.action), np.nan, action).astype(np.float32)
    return replace(dataset, actions=new, action=action)


def train_on_log(
    dataset: OfflineDataset, config: TrainConfig, notify: Callable[[str], None]
) -> Agent:
    """Return an agent for `dataset`, whose `offline_evaluation` holds the evidence on it.

    Args:
        dataset: The result of `load_training_log`.
        config: The run's settings.
        notify: Receives the name of each stage.
    """
    notify("Selecting the signals.")
    relevance = used = discover_from_dataset(dataset, _create_discover_config(config))
    notify(relevance.summary_line)
    if not config.select:
        used = relevance.apply_overrides(keep=dataset.observations.names, drop=())
    zero = ExogenousReward.zero(len(relevance.signals))
    subtracted = relevance.exogenous_reward if config.subtract else zero
    rng = np.random.default_rng(config.seed)
    policy = train_offline_policy(dataset, used, subtracted, config.offline, rng, notify)
    return _build_agent(dataset, relevance, policy, config)


def _build_agent(
    dataset: OfflineDataset, relevance: Relevance, policy: OfflinePolicy, config: TrainConfig
) -> Agent:
    """Return a PPO agent whose policy network is the controller, so that it can be fine-tuned."""
    actions, layout = dataset.actions, relevance.observations
    if dataset.notes.columns:
        # A table's categories are stored as their indices, and its schema has the labels.
        actions = _index_categories(actions)
        layout = replace(layout, levels=(0,) * len(layout.names))
    relevance = replace(relevance, observations=layout)
    offline = replace(config.offline, method=policy.evaluation.method)
    inherited = {"offline": offline, "control": replace(config.control, reach=actions.reach)}
    config = apply_overrides(
        config, {"state": "log", "algo": "ppo", "keep": (), "drop": ()}, inherited
    )
    builder = AgentBuilder.from_config(config, layout, actions, None)
    agent_state = builder.create_agent_state(np.ones(0), np.random.default_rng(0), policy.encoder)
    agent = Agent.from_state(config, actions, relevance, builder, agent_state, None)
    network, continuous = policy.network, policy.network.is_continuous
    log_std = agent.networks.policy.log_std
    if not actions.discrete:
        # An index has no noise to speak of, since it is rounded.
        std = np.where(continuous, EXPLORATION_FRACTION * policy.action_std * network.scale, 1e-3)
        log_std = np.log(std[np.unique(policy.encoder.actions.signal, return_index=True)[1]])
    trained = replace(
        agent.networks.policy, network=network, log_std=jax.device_put(np.float32(log_std))
    )
    statistics = len(dataset.obs), np.nanmean(dataset.obs, axis=0), np.nanvar(dataset.obs, axis=0)
    moments = Moments(*jax.device_put([np.nan_to_num(np.float32(x)) for x in statistics]))
    return replace(
        agent,
        selection=agent.selection.with_moments(moments),
        networks=agent.networks._replace(policy=trained),
        offline_evaluation=policy.evaluation,
    )


def _index_categories(actions: ActionLayout) -> ActionLayout:
    """Return a layout in which a discrete action's value is the index of its category."""
    counts = np.array(actions.levels)
    low = tuple(np.where(counts, 0, actions.low).tolist())
    high = tuple(np.where(counts, counts - 1.0, actions.high).tolist())
    layout = ActionLayout(actions.discrete, actions.shape, "float64", low, high)
    if actions.discrete:
        return replace(layout, dtype="int64")
    # With this reach, the normalised value of an index is the index itself.
    reach = np.where(counts, [[-1], [1]], [low, high]).T.ravel()
    return layout.with_reach(tuple(reach.tolist())) if counts.any() else layout
