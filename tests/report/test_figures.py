"""Each figure is checked on the data that Matplotlib was given to draw."""

import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import endorl
from endorl.experiments.plots import (
    plot_control,
    plot_recovery,
    plot_sensitivity,
    plot_training_returns,
)
from endorl.report.structure_plots import plot_structure

RELEASED_RUNS = Path(__file__).parents[1] / "store"


@pytest.fixture
def capture_figure(monkeypatch):
    """A function that calls a plotting function, and returns the figure that it saved."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def capture(plot, *arguments):
        plot(*arguments)
        return figures.pop()

    return capture


def test_recovery_figure_shows_the_correlations_and_each_runs_metrics(capture_figure):
    correlation = [[0.9, 0.1, 0.0], [0.2, 0.8, 0.3]]
    values = {"r2": [[0.9, 0.8], [0.5, 0.4]], "leak": [[0.1, 0.0], [0.3, 0.2]]}
    values |= dict.fromkeys(["decision_leak", "edge_f1"], ((None, None), (None, None)))
    variants = ["full", "no-sparsity"]
    first_runs = {"mixed": {"correlation": correlation, "sizes": [1, 2]}}
    per_run = {
        metric: {"mixed": dict(zip(variants, runs, strict=True))} for metric, runs in values.items()
    }
    heatmap, *panels = capture_figure(plot_recovery, first_runs, per_run).axes[:5]
    assert heatmap.images[0].get_array().tolist() == correlation
    horizontal, vertical = heatmap.lines
    assert (horizontal.get_ydata()[0], vertical.get_xdata()[0]) == (0.5, 1.5)
    visible = {axes.get_title(): axes for axes in panels if axes.get_visible()}
    assert list(visible) == ["r2", "leak"]
    for metric, axes in visible.items():
        assert np.transpose([line.get_xdata() for line in axes.lines]).tolist() == values[metric]
        assert [label.get_text() for label in axes.get_yticklabels()] == variants


def test_control_figure_holds_the_median_until_the_next_evaluation(capture_figure):
    runs = [[(0, -5, 0), (50, score, failures)] for score, failures in [(1, 9), (2, 4), (30, 3)]]
    curves = {"asr": runs, "asr-imagined": [[(0, 7, 1)]]}
    figure = capture_figure(plot_control, {"survive": curves}, 100)
    expected = {"return": (-5, 2, 7), "real failures": (0, 4, 1)}
    assert [axes.get_ylabel() for axes in figure.axes] == list(expected)
    for axes, (before, after, constant) in zip(figure.axes, expected.values(), strict=True):
        real, imagined = axes.lines
        steps, medians = real.get_data()
        np.testing.assert_array_equal(medians, np.where(steps < 50, before, after))
        assert set(imagined.get_ydata()) == {constant}
        assert (imagined.get_label(), imagined.get_linestyle()) == ("asr-imagined", "--")


def test_sensitivity_figure_shows_each_objectives_curves_and_jacobian(capture_figure):
    means = {
        "q": {"endogenous": [1, 2], "exogenous": [1, 3]},
        "dae": {"endogenous": [1, 4], "exogenous": [1, 0]},
    }
    curves = {
        objective: {block: {"mean": mean, "half_width": None} for block, mean in blocks.items()}
        for objective, blocks in means.items()
    }
    results = {
        "curves": {"linear": curves},
        "curve_steps": [0, 10],
        "exo_endo_ratio": {"linear": {"q": 1.5, "dae": 0.0}},
    }
    rng = np.random.default_rng(0)
    jacobians = {objective: rng.random((3, 4)) for objective in means}
    figure = capture_figure(plot_sensitivity, results, {"linear": jacobians})
    curve_axes, *heatmaps = figure.axes[:3]
    assert {line.get_label(): list(line.get_ydata()) for line in curve_axes.lines} == {
        "Q, endogenous": [1, 2],
        "Q, exogenous": [1, 3],
        "DAE, endogenous": [1, 4],
        "DAE, exogenous": [1, 0],
    }
    titles = [axes.get_title() for axes in heatmaps]
    assert titles == ["Q\nmean ratio 1.500", "DAE\nmean ratio 0.000"]
    for axes, jacobian in zip(heatmaps, jacobians.values(), strict=True):
        np.testing.assert_array_equal(axes.images[0].get_array(), jacobian)
    assert heatmaps[0].images[0].get_clim() == heatmaps[1].images[0].get_clim()


def test_training_returns_have_a_line_per_run_and_a_colour_per_variant(capture_figure, tmp_path):
    for run_index in range(3):
        (directory := tmp_path / str(run_index)).mkdir()
        lines = [json.dumps({"step": step, "return": step * run_index}) + "\n" for step in (1, 2)]
        (directory / "metrics.jsonl").write_text("".join(lines))
    cells = [
        {"variant": "ppo", "runs": [{"folder": "0"}, {"folder": "1"}]},
        {"variant": "cmaes", "runs": [{"folder": "2"}]},
    ]
    figure = capture_figure(plot_training_returns, tmp_path, {"cells": cells})
    lines = [(line.get_color(), list(line.get_ydata())) for line in figure.axes[0].lines]
    assert lines == [("C0", [0, 0]), ("C0", [1, 2]), ("C1", [2, 4])]
    assert [text.get_text() for text in figure.legends[0].texts] == ["ppo", "cmaes"]


def test_structure_figure_shows_the_edges_of_the_graph(capture_figure):
    model = endorl.load(RELEASED_RUNS / "format_1_asr").model
    graph, size = model.graph, len(model.graph.state_to_state)
    matrix_axes, graph_axes = capture_figure(plot_structure, model).axes
    is_filled = matrix_axes.collections[0].get_array() > 0
    np.testing.assert_array_equal(is_filled[:size, :size], graph.state_to_state)
    np.testing.assert_array_equal(is_filled[size:, :size], graph.action_to_state)
    np.testing.assert_array_equal(is_filled[:size, size], graph.state_to_reward)
    np.testing.assert_array_equal(is_filled[size:, size], graph.action_to_reward)
    np.testing.assert_array_equal(is_filled[:size, -1], graph.state_to_observation)
    self_loop_count = np.trace(graph.state_to_state)
    assert len(graph_axes.patches) == is_filled[:, :-1].sum() - self_loop_count > 0
