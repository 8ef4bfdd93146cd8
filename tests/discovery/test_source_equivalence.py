"""The same transitions get the same analysis from a simulator and from a saved dataset."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import synthetic_envs

import endorl

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from problems import ProblemEnv, generate_problem

SIMULATORS = {
    "controllable distractor": synthetic_envs.ControllableDistractorEnv,
    "termination": synthetic_envs.TerminatingExogenousRewardEnv,
    "categorical signal": synthetic_envs.CategoricalSignalEnv,
    # Its signals are collinear, so its effects depend on how ties are broken.
    "schedule": partial(ProblemEnv, generate_problem("schedule", 1)),
}


def list_edges(relevance):
    """Return the edges and their effects. Only a dataset names the entries of the action."""
    action_names = {x.action for x in relevance.excitation}
    links = [
        replace(x, source="the action") if x.source in action_names else x for x in relevance.links
    ]
    return [(x.source, x.target, x.established) for x in links], [x.effect for x in links]


@pytest.mark.parametrize("name", SIMULATORS)
def test_a_saved_dataset_gives_the_graph_and_the_verdicts_of_its_simulator(name, tmp_path):
    path = tmp_path / "dataset"
    direct = endorl.discover(SIMULATORS[name], steps=6_000, save_dataset=path, progress=False)
    loaded = endorl.discover(path, randomized=True, progress=False)

    assert {"keep", "drop"} <= {signal.verdict for signal in direct.signals}
    assert loaded.steps == direct.steps
    assert loaded.to_frame().rows() == direct.to_frame().rows()
    (expected_edges, expected_effects), (edges, effects) = map(list_edges, (direct, loaded))
    assert edges == expected_edges
    np.testing.assert_allclose(effects, expected_effects, rtol=0.01)
    assert loaded.exogenous_share == pytest.approx(direct.exogenous_share, abs=1e-3)
