"""Check the order and alignment of a table's rows before anything relies on them.

Every test is of a partial correlation, with a Bonferroni correction. A wrong decision here spoils
every verdict, so each family of tests runs at the square of the significance level.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.table.segmentation import INDEX_NAME
from endorl.discovery.config import DiscoveryConfig
from endorl.discovery.observational.partial_correlation import (
    MIN_ROWS,
    ROUNDING_SHARE,
    ROWS_PER_REGRESSOR,
    Association,
    compute_product_z,
    measure_association,
    select_complete_rows,
)
from endorl.discovery.regression.significance import compute_z_threshold

# Limits on the cost of the tests.
MAX_ROWS, MAX_SIGNALS, MAX_DEAD_TIME = 10_000, 40, 64
OVERRIDE = "If the rows are right as they are, add --no-check-order."

type Evidence = Literal["none", "ambiguous", "conclusive"]


class _Series(NamedTuple):
    """Standardized columns, with NaN for what is missing."""

    signals: np.ndarray
    actions: np.ndarray
    """Each action and its square."""
    sequence_ids: np.ndarray

    def reverse_rows(self) -> _Series:
        return _Series(*(values[::-1] for values in self))

    def shift_rows(self, values: np.ndarray, *lags: int) -> np.ndarray:
        """Return `values` at each of `lags` side by side, with NaN outside a row's sequence."""
        row_count, blocks = len(values), []
        for lag in lags:
            source = np.arange(row_count) - lag
            clipped = source.clip(0, row_count - 1)
            is_valid = (source == clipped) & (self.sequence_ids[clipped] == self.sequence_ids)
            blocks.append(np.where(is_valid[:, None], values[clipped], np.nan))
        return np.hstack(blocks)


def check_row_layout(
    log: OfflineDataset, config: DiscoveryConfig, *, is_post_step: bool = False
) -> OfflineDataset:
    """Test that `log` is in time order, with each observation before its row's action.

    Args:
        log: A table as `read_table` returns it.
        config: The significance level and the minimum effect.
        is_post_step: Whether `log` was read with --post-step, and so is aligned already.

    Returns:
        `log`, with a warning if its rows may be misaligned and no test can tell.

    Raises:
        UsageError: If the rows seem shuffled, newest first, or logged after the step.
    """
    columns = log.notes.columns
    # Columns of next observations state each transition.
    if any(column.role == "next" for column in columns):
        return log
    level = config.significance**2
    sample = log.subsample_rows(MAX_ROWS)
    actions = _standardize_columns(sample.action)
    series = _Series(
        _standardize_columns(sample.obs),
        np.hstack([actions, _standardize_columns(_square_nonbinary(actions))]),
        sample.first.cumsum(),
    )
    if not series.signals.size or not series.actions.size:
        return log
    is_timed = any(x.role == "time" and not INDEX_NAME.fullmatch(x.name) for x in columns)
    if not is_timed and _is_exchangeable(series, level):
        raise UsageError(
            "No signal depends on the rows before it, so the rows seem to be in random order. Sort "
            "them, name their --time column, or give each signal x a column next_x. If the rows "
            "are independent trials, as in a contextual bandit, add --no-check-order."
        )
    series = _select_signals(series)
    if not series.signals.size:
        return log
    if not is_timed and _is_reversed(series, level, config.significance):
        raise UsageError(
            "The action seems to affect the rows above it and not those below, so the row order "
            f"seems to be newest first. Add --newest-first, or a --time column. {OVERRIDE}"
        )
    evidence = "none" if is_post_step else _test_post_step(series, config)
    if evidence == "none":
        return log
    finding = (
        "The action explains how signals changed into its own row better than into later rows. If "
        "each row holds the observation that followed its action, add --post-step."
    )
    if not is_timed:
        finding += " If the row order is newest first, add --newest-first."
    if evidence == "conclusive":
        raise UsageError(f"{finding} {OVERRIDE}")
    return replace(log, notes=log.notes.add_warnings(finding))


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    """Without the columns that are constant or mostly missing."""
    values = values[:, 2 * np.isfinite(values).sum(axis=0) > len(values)].astype(float)
    values = values[:, np.nanmax(values, axis=0) > np.nanmin(values, axis=0)]
    return (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)


def _square_nonbinary(values: np.ndarray) -> np.ndarray:
    is_interior = (values > np.nanmin(values, axis=0)) & (values < np.nanmax(values, axis=0))
    return values[:, is_interior.any(axis=0)] ** 2


def _compute_ranks(column: np.ndarray) -> np.ndarray:
    ordered = np.sort(column)
    ranks = (ordered.searchsorted(column, "left") + ordered.searchsorted(column, "right")) / 2
    return np.where(np.isnan(column), np.nan, ranks)


def _is_exchangeable(series: _Series, level: float) -> bool:
    """Whether the signals are as unrelated to earlier rows as after a shuffle of each sequence."""
    ids = series.sequence_ids - series.sequence_ids[0]
    lengths = np.bincount(ids)
    # Within a sequence of two rows, both orders give the same statistic.
    if np.maximum(lengths - 2, 0).sum() < MIN_ROWS:
        return False

    def compute_scores(values: np.ndarray) -> np.ndarray:
        ranks = np.nan_to_num(_standardize_columns(np.apply_along_axis(_compute_ranks, 0, values)))
        scores = np.hstack([ranks, ranks**2])
        means = np.add.reduceat(scores, lengths.cumsum() - lengths) / lengths[:, None]
        centred = scores - means[ids]
        return centred[:, centred.var(axis=0) > ROUNDING_SHARE]

    signals, actions = compute_scores(series.signals), compute_scores(series.actions)
    if not signals.size:
        return False
    pairs = [(1, signals), *((lag, actions) for lag in range(1, MAX_DEAD_TIME + 1))]
    threshold = compute_z_threshold(level, signals.shape[1] * sum(x.shape[1] for _, x in pairs))
    for lag, sources in pairs:
        # Centring makes two different rows of a sequence negatively correlated.
        weights = np.maximum(lengths - lag, 0) / np.maximum(lengths * (lengths - 1), 1)
        bias = -(signals * weights[ids, None]).T @ sources
        lagged = series.shift_rows(sources, lag)
        is_valid = np.isfinite(lagged).all(axis=1)
        if is_valid.any():
            z = compute_product_z(signals[is_valid], lagged[is_valid], bias)
            if (np.abs(z) > threshold).any():
                return False
    return True


def _select_signals(series: _Series) -> _Series:
    """Keep the signals whose changes correlate most with the actions, and rarely are missing."""
    is_missing = np.isnan(series.signals)
    by_missing = np.argsort(is_missing.sum(axis=0), kind="stable")
    complete_share = 1 - np.logical_or.accumulate(is_missing[:, by_missing], axis=1).mean(axis=0)
    # Each regression spans three rows, and must keep half of them all.
    signals = series.signals[:, np.sort(by_missing[complete_share**3 >= 0.5])]
    # The largest regression has four terms for each signal.
    count = min(MAX_SIGNALS, len(signals) // (2 * 4 * ROWS_PER_REGRESSOR))
    if signals.shape[1] > count:
        changes = np.nan_to_num(signals - series.shift_rows(signals, 1))
        actions = np.nan_to_num(series.shift_rows(series.actions, *range(-1, MAX_DEAD_TIME + 1)))
        relevance = np.abs(compute_product_z(changes, actions)).max(axis=1)
        signals = signals[:, np.argsort(-relevance)[:count]]
    return series._replace(signals=signals)


def _test_feedback(series: _Series, *signal_lags: int) -> np.ndarray:
    """The z score of each action against the signals at `signal_lags`, given earlier actions."""
    sources = series.shift_rows(series.signals, *signal_lags)
    return measure_association(series.actions, sources, [series.shift_rows(series.actions, 1, 2)]).z


def _is_reversed(series: _Series, level: float, significance: float) -> bool:
    """Whether the actions follow the signals in this row order, but are open-loop in reverse.

    A random action is independent of everything before it, and correlated with what it causes.
    """
    stated = np.abs(_test_feedback(series, 1)).max()
    backward = np.abs(_test_feedback(series.reverse_rows(), 0, 1))
    is_open_loop = 0 < backward.max() < compute_z_threshold(significance, backward.size)
    # One significant and one insignificant result need not differ significantly.
    difference = (stated - backward.max()) / np.sqrt(2)
    return bool(is_open_loop and difference > compute_z_threshold(level, backward.size))


def _find_same_row_effects(series: _Series, level: float, min_effect: float) -> np.ndarray:
    """The variance of each signal that each action explains within its row, or else 0.

    It has the sign of the effect.

    Feedback also relates an action to its row's signals, but only an effect makes the signal a
    collider: given the signal, the action then depends on its previous value with opposite sign.
    """
    signals, actions, _ = series
    previous, earlier_actions = series.shift_rows(signals, 1), series.shift_rows(actions, 1, 2)
    effect = measure_association(signals, actions, [previous, earlier_actions])
    collider_z = measure_association(actions, previous, [signals, earlier_actions]).z.T
    persistence = np.nansum(signals * previous, axis=0)[:, None] / len(signals)
    is_effect = (
        (np.minimum(abs(effect.z), abs(collider_z)) > compute_z_threshold(level, effect.z.size))
        & (effect.z * collider_z * persistence < 0)
        # Feedback on white noise is independent of the past, as a random action is.
        & (abs(persistence) > min_effect)
        & (effect.explained > min_effect**2 * effect.residual_variance[:, None])
    )
    # The lead of a smooth action over its own past is too small to locate within one row.
    innovation = measure_association(actions, signals[:, :0], [earlier_actions]).residual_variance
    return np.sign(effect.z) * effect.explained * is_effect * (innovation > min_effect**2)


def _test_post_step(series: _Series, config: DiscoveryConfig) -> Evidence:
    """Whether the actions seem to affect their own rows, and no later ones."""
    signals, actions, _ = series
    level, min_share = config.significance**2, config.min_effect**2
    signed_effects = _find_same_row_effects(series, level, config.min_effect)
    same_row = np.abs(signed_effects)
    is_suspect, is_immediate = same_row.any(axis=0), same_row.any(axis=1)
    if not is_suspect.any():
        return "none"
    previous, earlier_actions = series.shift_rows(signals, 1), series.shift_rows(actions, 1, 2)
    state = [previous, previous**2]
    history = [*state, series.shift_rows(signals, 2)]
    if not select_complete_rows(np.hstack([signals, *history, earlier_actions, actions])).any():
        return "none"
    lagged_actions = series.shift_rows(actions, *range(1, MAX_DEAD_TIME + 1))

    def test_later_effects(*controls: np.ndarray) -> Association:
        return measure_association(signals, lagged_actions, list(controls))

    feedback = _test_feedback(series, 1)[is_suspect]
    if np.abs(feedback).max() < compute_z_threshold(level, feedback.size):
        # In open loop the same-row effect is causal. A later one counts unless it is far smaller,
        # or depends on how much of the past the regression includes.
        is_delayed = np.ones(signals.shape[1], bool)
        for later in (test_later_effects(*x, actions) for x in (state, history)):
            is_significant = np.abs(later.z) > compute_z_threshold(level, later.z.size)
            is_large = later.explained > min_share * same_row.max(axis=1)[:, None]
            is_delayed &= (is_significant & is_large).any(axis=1)
        if not is_delayed.any():
            return "conclusive"
        return "ambiguous" if is_immediate.sum() > (is_delayed & ~is_immediate).sum() else "none"
    # Derivative feedback is also a collider, so any sign of a later effect accepts the rows.
    for controls in ([*state, actions], [*history, actions]):
        z = test_later_effects(*controls).z
        if np.abs(z).max() > compute_z_threshold(config.significance, z.size):
            return "none"
    # A noiseless controller with derivative action is equivalent to a noiseless post-step log.
    policy = measure_association(actions, signals[:, :0], [signals, *history, earlier_actions])
    is_excited = policy.residual_variance > min_share
    # A regulator misread as the plant would imply positive feedback.
    correlations = np.nan_to_num(previous).T @ np.nan_to_num(actions) / len(actions)
    is_regulated = np.sum(signed_effects * correlations) < -config.min_effect * same_row.sum()
    return "conclusive" if is_excited[is_suspect].all() and is_regulated else "ambiguous"
