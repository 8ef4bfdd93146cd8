import numpy as np
import pytest
from scipy.signal import lfilter

from endorl.discovery.regression.significance import compute_z_score, estimate_effect

ROW_COUNT = 4_096
BLOCK_STARTS = np.arange(0, ROW_COUNT, 32)


def compute_z_scores(columns, responses):
    return np.array(
        [compute_z_score(*pair, BLOCK_STARTS) for pair in zip(columns, responses, strict=True)]
    )


def sample_ar1(rng, correlation, degrees_of_freedom):
    """Return 1,000 centred AR(1) series with Student t innovations."""
    x = lfilter([1], [1, -correlation], rng.standard_t(degrees_of_freedom, (1_000, ROW_COUNT)))
    return x - x.mean(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("correlation", "degrees_of_freedom"), [(0, 100), (0.9, 100), (0, 2), (0.9, 2)]
)
def test_null_z_scores_are_small_for_autocorrelated_and_heavy_tailed_series(
    correlation, degrees_of_freedom
):
    rng = np.random.default_rng(0)
    columns, responses = (sample_ar1(rng, correlation, degrees_of_freedom) for _ in range(2))
    z_scores = compute_z_scores(columns, responses)
    assert np.mean(z_scores > 1.96) < 0.1
    assert z_scores.max() < 4.2


def test_independent_rows_give_the_classical_z_score():
    rng = np.random.default_rng(0)
    x = sample_ar1(rng, 0, 100)
    z_scores = compute_z_scores(x, sample_ar1(rng, 0, 100) + 0.05 * x)
    assert z_scores.mean() == pytest.approx(0.05 * ROW_COUNT**0.5, rel=0.1)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_intervals_cover_a_known_effect_95_percent_of_the_time(correlation):
    rng = np.random.default_rng(0)
    causes = sample_ar1(rng, correlation, 100)
    targets = 0.75 * causes + sample_ar1(rng, correlation, 100)
    estimates = [
        estimate_effect(x, y, y, BLOCK_STARTS) for x, y in zip(causes, targets, strict=True)
    ]
    assert 0.92 < np.mean([abs(effect - 0.6) < 2 * error for effect, error in estimates]) < 0.98
