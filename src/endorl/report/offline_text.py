"""Sentences, tables and charts on a policy that was trained on a log."""

import numpy as np

from endorl.offline.results import Estimate, OfflineEvaluation, PidSettings
from endorl.report.charts import Chart, Curve, plot_curves

PID_LEGEND = (
    "action = gain × (e + sum(e) / integral time - derivative time × slope) + feed-forward, where "
    "e is the set point less the output. Times are in rows. The slope is of the filtered output, "
    "and feed-forward reads filtered disturbances; the filter moves {:g} of the way in each row. "
    "It was tuned in velocity form, within the limits on the actions."
)


def format_estimate(estimate: Estimate) -> str:
    """Return an improvement with its interval."""
    return f"{estimate.improvement:+.3g} (95% interval {estimate.low:+.3g} to {estimate.high:+.3g})"


def format_headline(evaluation: OfflineEvaluation) -> str:
    """Return the verdict as a sentence without a full stop."""
    if evaluation.verdict == "better":
        return "Better than the logged controller"
    return "Unknown whether it is better than the logged controller"


def describe_evaluation(evaluation: OfflineEvaluation) -> list[str]:
    """Return the sentences that belong beside the verdict."""
    sentences = [
        f"The mean reward per step changes by {format_estimate(evaluation)}, from the logged "
        f"{evaluation.logged_reward:.3g} on {evaluation.held_out_steps:,} held-out steps.",
        evaluation.assumption,
    ]
    if evaluation.policy == "cloned":
        sentences.insert(0, "The policy imitates the logged controller.")
    return [*sentences, *filter(None, [evaluation.remedy])]


def build_estimate_table(evaluation: OfflineEvaluation) -> list[list[str]]:
    """Return each estimator's result, after a row of headings."""
    estimates = evaluation.estimators.items()
    return [["estimator", "improvement"], *([name, format_estimate(x)] for name, x in estimates)]


def build_limit_table(evaluation: OfflineEvaluation) -> list[list[str]]:
    """Return each continuous action's limits, after a row of headings."""
    rows = (
        [x.action, *(f"{y:.5g}" for y in (x.low, x.high, x.max_rate))] for x in evaluation.limits
    )
    return [["action", "lowest", "highest", "largest change in a row"], *rows]


def build_pid_table(loops: tuple[PidSettings, ...]) -> list[list[str]]:
    """Return each loop's settings, after a row of headings."""
    headings = ["action", "output", "set point", "gain", "integral time", "derivative time"]
    rows = [
        [
            x.action,
            x.output,
            x.setpoint if isinstance(x.setpoint, str) else f"{x.setpoint:.5g}",
            *(f"{value:.3g}" for value in (x.gain, x.integral_time, x.derivative_time)),
            ", ".join(f"{gain:+.3g} × {name}" for name, gain in x.feed_forward.items()),
        ]
        for x in loops
    ]
    return [[*headings, "feed-forward"], *rows]


def build_replay_charts(evaluation: OfflineEvaluation) -> list[Chart]:
    """Return each replayed column under the logged and the new controller."""
    charts = []
    for replay in evaluation.replays:
        rows = np.arange(len(replay.logged))
        courses = {"logged": replay.logged, "new policy, simulated": replay.simulated}
        courses |= {"set point": replay.setpoint} if replay.setpoint else {}
        curves = [Curve(label, rows, np.array(x), 0 * rows) for label, x in courses.items()]
        charts.append(plot_curves(replay.name, f"rows from row {replay.start_row:,}", curves))
    return charts
