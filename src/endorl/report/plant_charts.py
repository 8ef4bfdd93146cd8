"""Charts of a plant's log: trends, step responses and validation."""

from collections.abc import Sequence

import numpy as np

from endorl.discovery.identification.results import Response, Trend, Validation
from endorl.report.charts import Chart, Curve, plot_curves
from endorl.report.plant_text import select_time_unit

MAX_CHARTS = 24


def build_trend_charts(trends: Sequence[Trend]) -> list[Chart]:
    """Return each column's range over the log, as a band around its middle."""
    charts = []
    for trend in trends:
        low, high = np.array([trend.low, trend.high])
        curve = Curve("", np.array(trend.rows), (low + high) / 2, (high - low) / 2)
        charts.append(plot_curves(trend.name, "row", [curve], (low.min(), high.max())))
    return charts


def build_response_charts(responses: Sequence[Response], row_seconds: float | None) -> list[Chart]:
    """Return the first step responses, with their intervals."""
    charts = []
    for response in responses[:MAX_CHARTS]:
        unit, size = select_time_unit(response.rows[-1], row_seconds)
        step = np.array(response.step)
        curve = Curve("", size * np.array(response.rows), step, response.step_high - step)
        title = f"{response.target}, after +1 in {response.source}"
        charts.append(plot_curves(title, f"{unit} since the step", [curve]))
    return charts


def build_validation_charts(
    validations: Sequence[Validation], row_seconds: float | None
) -> list[Chart]:
    """Return the logged, simulated and naive course of each signal in one held-out stretch."""
    charts = []
    for validation in validations[:MAX_CHARTS]:
        unit, size = select_time_unit(validation.horizon, row_seconds)
        times = size * (np.array(validation.rows) - validation.rows[0])
        courses = {
            "logged": validation.logged,
            f"simulated: error {validation.error:g}": validation.simulated,
            f"held at its start: error {validation.naive_error:g}": validation.logged[:1],
        }
        curves = [Curve(k, times, x + 0 * times, 0 * times) for k, x in courses.items()]
        charts.append(
            plot_curves(validation.signal, f"{unit} from row {validation.rows[0]:,}", curves)
        )
    return charts
