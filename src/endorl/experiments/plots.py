"""The `figure.png` of each experiment."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from endorl.envs.toy import BLOCK_SIZE
from endorl.report.figures import create_figure, render_png
from endorl.report.run_reader import RunReader

RECOVERY_METRICS = ("r2", "leak", "decision_leak", "edge_f1")
OBJECTIVE_LABELS = {"q": "Q", "dae": "DAE", "effects": "DAE + effects"}
# The paper's two colours, and a third that is distinct under red-green colour blindness.
OBJECTIVE_COLOURS = {"q": "#1f77b4", "dae": "#ff7f0e", "effects": "#5b2a86"}
LINE_STYLES = {"endogenous": "-", "exogenous": "--"}
MAX_CURVE_POINTS = 40


def plot_recovery(first_runs: dict[str, Any], per_run: dict[str, Any]) -> bytes:
    """Return a PNG with a row per task: true-latent correlations, then every run's metrics.

    Args:
        first_runs: The "correlation" matrix and the true and learnt ASR "sizes", by task.
        per_run: The value of each run, by metric, task and variant.
    """
    shape = len(first_runs), 1 + len(RECOVERY_METRICS)
    figure, rows = create_figure(15, 3.3 * len(first_runs), *shape, squeeze=False)
    for (task, first_run), (left, *right) in zip(first_runs.items(), rows, strict=True):
        true_size, learnt_size = first_run["sizes"]
        image = left.imshow(first_run["correlation"], vmin=0, vmax=1, cmap="Greys")
        left.axhline(true_size - 0.5, color="#d95f02")
        left.axvline(learnt_size - 0.5, color="#d95f02")
        left.set(title=f"{task}: ASRs come first", xlabel="learnt coordinate", ylabel="true state")
        figure.colorbar(image, ax=left, label="|correlation|")
        for axes, metric in zip(right, RECOVERY_METRICS, strict=True):
            by_variant = per_run[metric][task]
            values = np.array(list(by_variant.values()), float)
            axes.plot(values, range(len(values)), "o", color="#1f77b4", alpha=0.6)
            axes.set_yticks(range(len(values)), list(by_variant))
            axes.set(title=metric, xlim=(-0.05, 1.05), ylim=(len(values) - 0.5, -0.5))
            axes.set_visible(not np.isnan(values).all())
    return render_png(figure)


def plot_control(curves: dict[str, Any], step_count: int) -> bytes:
    """Return a PNG with a row per task: the median return and the median cumulative failures.

    Args:
        curves: Rows of (step, return, failure count), by task, variant and run.
        step_count: The end of the x axis.
    """
    figure, rows = create_figure(12, 0.6 + 3.6 * len(curves), len(curves), 2, squeeze=False)
    steps = np.linspace(0, step_count, 200)
    for (task, by_variant), row in zip(curves.items(), rows, strict=True):
        for variant, runs in by_variant.items():
            # Zero-order hold: interpolation would show an improvement before it occurred.
            held = [x[x[:, 0].searchsorted(steps, "right") - 1, 1:] for x in map(np.array, runs)]
            for axes, medians in zip(row, np.median(held, axis=0).T, strict=True):
                axes.plot(steps, medians, "--" if "imagined" in variant else "-", label=variant)
        for axes, label in zip(row, ("return", "real failures"), strict=True):
            axes.set(title=task, xlabel="real steps, fitting included", ylabel=label)
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return render_png(figure)


def plot_sensitivity(results: dict[str, Any], jacobians: dict[str, dict[str, Any]]) -> bytes:
    """Return a PNG with a row per mixing: sensitivity curves, then one Jacobian per objective.

    Args:
        results: The result of `summarize_trials`.
        jacobians: One run's final |Dφ|, by mixing and objective.
    """
    row_count, objective_count = len(jacobians), max(map(len, jacobians.values()))
    size, ratios = (6 + 2.1 * objective_count, 0.5 + 3 * row_count), [3] + [1] * objective_count
    figure, rows = create_figure(*size, row_count, len(ratios), squeeze=False, width_ratios=ratios)
    for (mixing, by_objective), (left, *right) in zip(jacobians.items(), rows, strict=True):
        _plot_sensitivity_curves(left, results["curve_steps"], results["curves"][mixing])
        left.set_title(f"{mixing.capitalize()} mixing")
        vmax = np.quantile(list(by_objective.values()), 0.99)
        for axes, (objective, values) in zip(right, by_objective.items(), strict=True):
            image = axes.imshow(values, aspect="auto", vmin=0, vmax=vmax, interpolation="nearest")
            label, ratio = OBJECTIVE_LABELS[objective], results["exo_endo_ratio"][mixing][objective]
            axes.set_title(f"{label}\nmean ratio {ratio:.3f}", fontsize="medium")
            axes.set_xticks([BLOCK_SIZE / 2 - 0.5, 3 * BLOCK_SIZE / 2 - 0.5], ["endo", "exo"])
            axes.set_yticks([])
        right[0].set_ylabel("units of φ")
        figure.colorbar(image, ax=right, label="|Dφ|, first run", extend="max")
    legend_entries = rows[0, 0].get_legend_handles_labels()
    figure.legend(*legend_entries, loc="outside lower center", ncols=objective_count)
    return render_png(figure)


def _plot_sensitivity_curves(axes: Axes, steps: list[int], by_objective: dict[str, Any]) -> None:
    for objective, blocks in by_objective.items():
        label, colour = OBJECTIVE_LABELS[objective], OBJECTIVE_COLOURS[objective]
        for block, curve in blocks.items():
            mean = np.array(curve["mean"])
            axes.plot(steps, mean, LINE_STYLES[block], color=colour, label=f"{label}, {block}")
            if curve["half_width"] is not None:
                low, high = mean - curve["half_width"], mean + curve["half_width"]
                axes.fill_between(steps, low, high, color=colour, alpha=0.2, lw=0)
    axes.set(xlabel="gradient steps", ylabel="mean |Dφ|", xlim=(0, steps[-1]), ylim=(0, None))


def plot_training_returns(directory: Path, results: dict[str, Any]) -> bytes:
    """Return a PNG of a sweep's training returns: one line per run, one colour per variant.

    Args:
        directory: The sweep's output directory.
        results: The contents of its `results.json`.
    """
    figure, axes = create_figure(10, 5)
    for cell_index, cell in enumerate(results["cells"]):
        for run_index, run in enumerate(cell["runs"]):
            curve = RunReader(directory / run["folder"]).get_curve("return")
            bins = np.array_split(curve, max(1, min(len(curve), MAX_CURVE_POINTS)))
            points = np.array([rows.mean(axis=0) for rows in bins if len(rows)]).reshape(-1, 2)
            label = cell["variant"] if run_index == 0 else None
            axes.plot(*points.T, color=f"C{cell_index}", label=label)
    axes.set(xlabel="real frames, exploration included", ylabel="return in training")
    figure.legend(loc="outside right upper")
    return render_png(figure)
