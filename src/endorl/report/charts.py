"""Curves with bands, as SVG coordinates."""

from typing import NamedTuple

import numpy as np

from endorl.maths.confidence_intervals import compute_ci_half_width

# Bounds of the plot area within a 420 by 240 viewBox.
LEFT, RIGHT, TOP, BOTTOM = 58, 404, 12, 206
MAX_POINTS = 200

Ticks = list[tuple[float, str]]
"""The coordinate and the label of each tick on an axis."""


class Curve(NamedTuple):
    """Values, and the half-width of a band around them."""

    label: str
    x: np.ndarray
    y: np.ndarray
    half_width: np.ndarray


class Line(NamedTuple):
    """A mean curve and its confidence band, each as an SVG `points` attribute."""

    label: str
    points: str
    band: str


class Chart(NamedTuple):
    """A line chart."""

    title: str
    x_label: str
    lines: list[Line]
    x_ticks: Ticks
    y_ticks: Ticks


def build_chart(title: str, x_label: str, groups: dict[str, list[np.ndarray]]) -> Chart | None:
    """Chart each group's mean curve over the x range that all of its runs cover.

    Args:
        title: Title of the chart.
        x_label: Label of the x axis.
        groups: For each legend label, one array of (x, y) rows per run.

    Returns:
        The chart, or None if no group has any point.
    """
    curves = [Curve(k, *_average_curves(list(filter(len, runs)))) for k, runs in groups.items()]
    return plot_curves(title, x_label, curves) if any(len(curve.x) for curve in curves) else None


def plot_curves(
    title: str, x_label: str, curves: list[Curve], y_range: tuple[float, float] | None = None
) -> Chart:
    """Return a chart of `curves`, whose x axis starts at 0. By default the y axis fits them."""
    xs, means, half_widths = map(np.concatenate, zip(*(curve[1:] for curve in curves), strict=True))
    x_scale, x_ticks = _build_axis(0, xs.max(), LEFT, RIGHT)
    # The intervals of two or three seeds can be wide enough to flatten every curve.
    margins = np.minimum(half_widths, np.ptp(means) / 2)
    y_range = y_range or ((means - margins).min(), (means + margins).max())
    y_scale, y_ticks = _build_axis(*y_range, BOTTOM, TOP)

    def format_points(x: np.ndarray, y: np.ndarray) -> str:
        coordinates = zip(np.interp(x, *x_scale), np.interp(y, *y_scale), strict=True)
        return " ".join(f"{svg_x:.1f},{svg_y:.1f}" for svg_x, svg_y in coordinates)

    lines = []
    for label, x, mean, half_width in curves:
        # A polyline needs two points to be visible.
        repeats = 2 if len(x) == 1 else 1
        points = format_points(np.repeat(x, repeats), np.repeat(mean, repeats))
        band = format_points(np.r_[x, x[::-1]], np.r_[mean - half_width, (mean + half_width)[::-1]])
        lines.append(Line(label, points, band if half_width.any() else ""))
    return Chart(title, x_label, lines, x_ticks, y_ticks)


def _average_curves(curves: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return a shared x grid, and the mean and the 95% half-width of `curves` on it."""
    start = max((curve[0, 0] for curve in curves), default=np.inf)
    end = min((curve[-1, 0] for curve in curves), default=-np.inf)
    if start > end:
        return (np.zeros(0),) * 3
    x = np.linspace(start, end, min(MAX_POINTS, max(map(len, curves))))
    values = np.array([np.interp(x, *curve.T) for curve in curves])
    return x, values.mean(axis=0), compute_ci_half_width(values)


def _build_axis(low: float, high: float, start: int, end: int) -> tuple[tuple, Ticks]:
    """Return the `np.interp` arguments that map values to coordinates, and the ticks."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    decade = 10 ** np.floor(np.log10((high - low) / 5))
    step = next(x * decade for x in (1, 2, 5, 10) if (high - low) / (x * decade) <= 5)
    ticks = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1) + 0.0
    coordinates = np.interp(ticks, (low, high), (start, end)).round(1)
    unit, suffix = (1e6, "M") if step >= 1e6 else (1e3, "k") if step >= 1e3 else (1, "")
    labels = [f"{tick / unit:.6g}{suffix if tick else ''}" for tick in ticks]
    return ((low, high), (start, end)), list(zip(coordinates.tolist(), labels, strict=True))
