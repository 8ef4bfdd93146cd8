import numpy as np
import pytest
from scipy.stats import trim_mean

import endorl
from endorl.core.validation import apply_overrides
from endorl.maths.confidence_intervals import bootstrap_iqm, compute_iqm
from endorl.sweeps.plan import Plan


def test_plan_expands_to_the_product_of_envs_variants_grid_and_seeds(tmp_path):
    fields = {
        "envs": ["a/B-v0", "../C"],
        "seeds": [3, 4],
        "settings": {"steps": 7, "ppo": {"epochs": 2}},
        "variants": {"plain": {}, "dae": {"advantage": "dae"}},
        "grid": {"ppo": {"gamma": [0.5, 0.9]}},
    }
    jobs = apply_overrides(Plan(), fields).create_jobs(tmp_path)
    assert len({job.relative_directory for job in jobs}) == 16
    assert not any(".." in job.relative_directory.parts for job in jobs)
    last, ppo = jobs[-1], jobs[-1].settings["ppo"]
    assert (last.env, last.variant, last.settings["seed"]) == ("../C", "dae ppo.gamma=0.9", 4)
    assert (last.settings["advantage"], ppo["epochs"], ppo["gamma"]) == ("dae", 2, 0.9)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"envs": []}, "needs envs"),
        ({"env": ["a"]}, "Did you mean 'envs'"),
        ({"seeds": [1, 1]}, "would share the directory"),
        ({"grid": {"steps": 5}}, "must be a list"),
        ({"grid": {"steps": list(range(9_999))}}, "up to 10,000 runs"),
        ({"variants": {"a": 1}}, "must be a table"),
        ({"settings": {"seed": 1}}, "under seeds"),
        ({"variants": {"a": {"gamma": 0.9}}}, "belongs under 'ppo'"),
        ({"tests": {"a": {"episodes": 0}}}, "episodes must be at least 1"),
    ],
)
def test_rejects_an_invalid_plan_before_any_run(fields, message, tmp_path):
    with pytest.raises(endorl.EndorlError, match=message):
        endorl.sweep({"envs": ["CartPole-v1"]} | fields, out=tmp_path / "sweep")
    assert not list(tmp_path.iterdir())


def test_interquartile_mean_matches_scipy_trim_mean():
    values = np.random.default_rng(0).standard_cauchy(7)
    assert compute_iqm(values) == pytest.approx(trim_mean(values.repeat(4), 0.25))


def test_interval_covers_the_true_value_and_is_none_for_one_seed():
    samples = np.random.default_rng(0).standard_normal((200, 2, 10)) + np.array([[0], [2]])
    low, high = np.array([bootstrap_iqm(strata)["interval"] for strata in samples]).T
    assert 0.85 < np.mean((low < 1) & (high > 1)) < 1
    assert bootstrap_iqm([np.array([3.0])]) == {"iqm": 3.0, "interval": None}
