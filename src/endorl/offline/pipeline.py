"""From a log and its verdicts to a policy: the choice of the memory and of the method."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.discovery.config import MIN_HISTORY
from endorl.discovery.identification.pipeline import is_continuous_operation
from endorl.discovery.result import Relevance
from endorl.networks.controller import ControllerNetwork
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.offline.config import OfflineConfig
from endorl.offline.encoded_log import MIN_SCALE, EncodedLog
from endorl.offline.model_based import train_in_models
from endorl.offline.model_free import train_model_free
from endorl.offline.neural_dynamics import compute_residuals, fit_dynamics
from endorl.offline.results import OfflineEvaluation
from endorl.offline.signal_roles import assign_roles
from endorl.representations.history_features import FULL_DEPTH, HistoryEncoder

MAX_ENCODED_VALUES = 30_000_000
"""A longer log is subsampled, so that its memories take about 120 MB."""
SEGMENT_COUNT = 8
MAX_MODEL_COLUMNS = 64
PROBE_UPDATE_COUNT, PROBE_ROW_COUNT = 2_000, 20_000
MAX_ERROR_RATIO = 1.5
"""A model class is inadequate if another's typical prediction error is this many times smaller."""


class OfflinePolicy(NamedTuple):
    """A controller, the encoder of its features, and the evidence on it."""

    encoder: HistoryEncoder
    network: ControllerNetwork
    action_std: np.ndarray
    """The standard deviation of each encoded action's change in one logged row."""
    evaluation: OfflineEvaluation


def train_offline_policy(
    dataset: OfflineDataset,
    relevance: Relevance,
    exogenous_reward: ExogenousReward,
    config: OfflineConfig,
    rng: np.random.Generator,
    notify: Callable[[str], None],
) -> OfflinePolicy:
    """Train a policy on the signals of `dataset` that `relevance` retains.

    Args:
        dataset: The log.
        relevance: Its verdicts, and the excitation of its actions.
        exogenous_reward: The model to subtract from the rewards.
        config: The settings.
        rng: The source of all randomness.
        notify: Receives the name of each stage.

    Raises:
        UsageError: `config.method` is "model", and the log does not allow it.
    """

    def encode_log(depth: int) -> EncodedLog:
        roles = assign_roles(dataset, relevance, has_memory=depth > 1)
        levels = [*np.take(dataset.observations.levels, roles.read), *dataset.actions.levels]
        row_count = MAX_ENCODED_VALUES // (depth * sum(x or 1 for x in levels))
        sample = dataset.subsample_rows(row_count, row_count // SEGMENT_COUNT)
        return EncodedLog.from_dataset(sample, roles, exogenous_reward, config, depth)

    log = encode_log(FULL_DEPTH)
    obstacle = _find_model_obstacle(log)
    if config.method == "model" and obstacle:
        raise UsageError(f"offline.method=model is not possible here: {obstacle}.")
    method: Literal["model", "model-free"] = "model"
    if config.method != "model":
        errors = _measure_neural_errors(log, rng)
        may_use_models = (
            config.method == "auto" and not obstacle and is_continuous_operation(dataset)
        )
        if not (may_use_models and _is_linear_plant(log, errors)):
            method, memoryless = "model-free", encode_log(1)
            is_shared = np.isin(memoryless.encoder.signals.signal, log.encoder.signals.signal)
            memoryless_errors = _measure_neural_errors(memoryless, rng)[np.append(is_shared, True)]
            if (memoryless_errors < MAX_ERROR_RATIO * errors).all():
                log = memoryless
    train = train_in_models if method == "model" else train_model_free
    outcome = train(log, relevance, rng, notify)
    changes = np.diff(log.steps.action, axis=0)[~log.steps.first[1:]]
    evaluation = outcome.build_evaluation(log, relevance, method)
    return OfflinePolicy(log.encoder, outcome.network, changes.std(axis=0), evaluation)


def _find_model_obstacle(log: EncodedLog) -> str | None:
    """Return why a log cannot be replayed in ARX models, or None."""
    dataset, column_count = log.dataset, len(log.encoder.reference)
    if column_count > MAX_MODEL_COLUMNS:
        return f"the policy reads {column_count} columns, and the limit is {MAX_MODEL_COLUMNS}"
    if dataset.terminated.any():
        return "episodes terminate, and a replay cannot go past the end of one"
    lengths = np.bincount(dataset.first.cumsum())
    if np.median(lengths.repeat(lengths)) < 8 * MIN_HISTORY:
        return f"most rows are in sequences of under {8 * MIN_HISTORY} rows"
    return None


def _measure_neural_errors(log: EncodedLog, rng: np.random.Generator) -> np.ndarray:
    """Return a neural model's error on each next signal and on the reward, in rows new to it."""
    fitted, tested = np.split(log.training_rows, [4 * len(log.training_rows) // 5])
    model = fit_dynamics(log, fitted, PROBE_UPDATE_COUNT, rng)
    residuals = compute_residuals(log, model)[tested] * np.asarray(model.scale)
    # An error that is small against the change itself matters to no decision.
    return np.hypot(residuals.std(axis=0, dtype=float), 0.05 * np.asarray(model.scale))


def _is_linear_plant(log: EncodedLog, neural_errors: np.ndarray) -> bool:
    """Return whether the log has set points, or a linear model predicts it nearly as well."""
    rows = log.training_rows[~log.dataset.last[log.training_rows]][-PROBE_ROW_COUNT:]
    columns = log.get_columns(log.roles.endogenous)
    inputs = np.c_[log.features[rows], log.steps.action[rows], np.ones(len(rows))]
    targets = log.steps.signals[rows + 1][:, columns]
    gram = inputs.T @ inputs + MIN_SCALE * np.eye(inputs.shape[1])
    errors = (targets - inputs @ np.linalg.solve(gram, inputs.T @ targets)).std(axis=0)
    is_adequate = errors <= MAX_ERROR_RATIO * neural_errors[columns]
    return bool(log.dataset.setpoints) or bool(is_adequate.all())
