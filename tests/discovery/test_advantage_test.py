import numpy as np
import pytest
import scipy

from endorl.discovery.config import ADVANTAGE_WINDOWS
from endorl.discovery.regression.significance import compute_z_threshold
from endorl.discovery.verdicts.advantage_test import (
    compute_score_sums,
    compute_window_returns,
    expand_features,
)

ROW_COUNT = 4096
CLUSTER_STARTS = np.arange(0, ROW_COUNT, 32)
EPISODE_STARTS = np.arange(ROW_COUNT) % 256 == 0


def sample_ar1(rng, column_count, correlation=0.9):
    noise = rng.standard_normal((ROW_COUNT, column_count)) * np.sqrt(1 - correlation**2)
    return scipy.signal.lfilter([1], [1, -correlation], noise, axis=0)


def compute_z_scores(noise, reward, candidates, retained, cluster_starts=CLUSTER_STARTS):
    returns = compute_window_returns(reward, EPISODE_STARTS)
    features = expand_features(candidates), expand_features(retained)
    return compute_score_sums(noise, returns, *features, cluster_starts).compute_z_scores()


def sample_null_z_scores(kind, seed):
    rng = np.random.default_rng(seed)
    noise, state = rng.standard_normal((ROW_COUNT, 1)), sample_ar1(rng, 1)
    candidates, cluster_starts = sample_ar1(rng, 100), CLUSTER_STARTS
    reward = (state * noise)[:, 0] + rng.standard_normal(ROW_COUNT)
    match kind:
        case "heavy tails":
            reward += rng.standard_cauchy(ROW_COUNT)
        case "rare penalties":
            reward -= 1e4 * (rng.random(ROW_COUNT) < 1e-3)
        case "few clusters":
            cluster_starts = np.arange(0, ROW_COUNT, 1024)
        case "additive reward":
            reward += candidates.sum(axis=1)
        case "correlated with the state":
            candidates += 2 * state
            reward -= (state * noise)[:, 0]
        case "rare actions and flags":
            noise, candidates = (noise > 2) - 0.02275, 1.0 * (candidates > 2)
            reward = noise[:, 0] + 0.1 * rng.standard_normal(ROW_COUNT)
    return compute_z_scores(noise, reward, candidates, state, cluster_starts)


@pytest.mark.parametrize(
    "kind",
    [
        "normal",
        "heavy tails",
        "rare penalties",
        "few clusters",
        "additive reward",
        "correlated with the state",
        "rare actions and flags",
    ],
)
def test_null_tails_are_no_heavier_than_normal(kind):
    magnitudes = np.abs([sample_null_z_scores(kind, seed) for seed in range(5)])
    assert np.mean(magnitudes > 1.96) < 0.075
    assert magnitudes.max() < compute_z_threshold(0.01, magnitudes.size)


def test_null_z_scores_are_not_needlessly_small():
    assert np.std(sample_null_z_scores("normal", 0)) > 0.85


@pytest.mark.parametrize("delay", [0, 10, 25])
@pytest.mark.parametrize("transform", [np.positive, np.abs])
def test_detects_a_signal_that_changes_the_best_action(delay, transform):
    rng = np.random.default_rng(1)
    noise, candidates = rng.standard_normal((ROW_COUNT, 2)), sample_ar1(rng, 20, 0.5)
    gradient = transform(candidates[:, 3])
    reward = np.roll(noise[:, 1] * (gradient - gradient.mean()) / gradient.std(), delay)
    reward += 0.5 * rng.standard_normal(ROW_COUNT)
    z_scores = compute_z_scores(noise, reward, candidates, sample_ar1(rng, 3))
    features, actions, _ = np.nonzero(np.abs(z_scores) > compute_z_threshold(0.01, z_scores.size))
    assert set(features % 20) == {3} and set(actions) == {1}


def test_copies_of_retained_features_and_constants_score_zero():
    rng = np.random.default_rng(2)
    noise, state = rng.standard_normal((ROW_COUNT, 1)), sample_ar1(rng, 1)
    candidates = np.column_stack([3 * state + 5, np.full(ROW_COUNT, 0.1)]).astype(np.float32)
    assert not compute_z_scores(noise, (state**3 * noise)[:, 0], candidates, state).any()


def test_merged_batches_give_about_the_z_scores_of_one_batch():
    rng = np.random.default_rng(3)
    noise, candidates = rng.standard_normal((ROW_COUNT, 1)), sample_ar1(rng, 5, 0.5)
    returns = 0.1 * noise * candidates[:, :1] + rng.standard_normal((ROW_COUNT, 1))
    inputs = noise, returns, candidates, np.zeros((ROW_COUNT, 0))
    starts = np.arange(0, ROW_COUNT // 2, 32)
    first, second = (
        compute_score_sums(*(np.split(x, 2)[half] for x in inputs), starts) for half in (0, 1)
    )
    expected = compute_score_sums(*inputs, CLUSTER_STARTS).compute_z_scores()
    np.testing.assert_allclose(first.merge_batch(second).compute_z_scores(), expected, atol=0.2)


def test_more_retained_features_than_rows_give_the_scores_of_their_span():
    rng = np.random.default_rng(5)
    noise, returns, candidates, state = rng.standard_normal((4, 256, 3))
    wide = state @ rng.standard_normal((3, 600))
    expected, actual = (
        compute_score_sums(noise, returns, candidates, retained, np.arange(0, 256, 16))
        for retained in (state, wide)
    )
    np.testing.assert_allclose(actual.compute_z_scores(), expected.compute_z_scores(), atol=1e-6)


def test_window_returns_stop_at_the_end_of_a_sequence():
    reward, starts = np.random.default_rng(4).random(150), np.isin(np.arange(150), [0, 100])
    expected = [
        [
            reward[: 100 if row < 100 else 150][row:][start:stop].sum()
            for start, stop in ADVANTAGE_WINDOWS
        ]
        for row in range(150)
    ]
    np.testing.assert_allclose(compute_window_returns(reward, starts), expected, atol=1e-12)
