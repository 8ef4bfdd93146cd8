"""A plant's responses, controllers and test plan in words, for the terminal and the report."""

from collections.abc import Sequence

import numpy as np

from endorl.discovery.identification.results import PlannedTest, Response
from endorl.discovery.result import Excitation, Link, Signal
from endorl.report.formatting import format_names

TIME_UNITS = {"days": 86_400, "h": 3_600, "min": 60, "s": 1}
MAX_SENTENCES = 6
RESPONSE_LEGEND = (
    "gain: the final change of the target for each unit of the source, with the actions held. "
    "dead time: the delay before any response, beyond the next row. Intervals are 95%."
)


def select_time_unit(row_count: float, row_seconds: float | None) -> tuple[str, float]:
    """Return a unit that suits a span of `row_count` rows, and the size of one row in it."""
    if row_seconds is None:
        return "rows", 1.0
    unit = next((x for x, size in TIME_UNITS.items() if row_count * row_seconds >= 2 * size), "s")
    return unit, row_seconds / TIME_UNITS[unit]


def format_duration(row_count: int, row_seconds: float | None) -> str:
    """Return a text such as "4 rows (4 min)"."""
    text = f"{row_count:,} row{'' if row_count == 1 else 's'}"
    if row_seconds is None or not row_count:
        return text
    unit, size = select_time_unit(row_count, row_seconds)
    return f"{text} ({row_count * size:.3g} {unit})"


def _format_estimate(value: float, low: float, high: float) -> str:
    """Show the digits that the interval supports."""
    digits = 1 - int(np.floor(np.log10(high - low or abs(value) or 1)))
    value_text, low_text, high_text = (
        f"{round(x, digits):z,.{max(digits, 0)}f}" for x in (value, low, high)
    )
    return f"{value_text} ({low_text} to {high_text})"


def build_response_table(
    responses: Sequence[Response], row_seconds: float | None
) -> list[list[str]]:
    """Return a header, then the source, target, gain and dead time of each response."""
    rows = [["source", "target", "gain", "dead time", "its interval, in rows"]]
    for x in responses:
        gain = "does not settle"
        if x.gain is not None and x.gain_low is not None and x.gain_high is not None:
            gain = _format_estimate(x.gain, x.gain_low, x.gain_high)
        dead_time = format_duration(x.dead_time, row_seconds)
        rows.append(
            [x.source, x.target, gain, dead_time, f"{x.dead_time_low} to {x.dead_time_high}"]
        )
    return rows


def sort_responses(responses: Sequence[Response], links: Sequence[Link]) -> list[Response]:
    """Return `responses`, those of the reward's own inputs first."""
    objectives = {link.source for link in links if link.target == "the reward"}
    return sorted(responses, key=lambda x: x.target not in objectives)


def describe_responses(responses: Sequence[Response], row_seconds: float | None) -> list[str]:
    """Return a sentence for each of the first responses whose sign is clear."""
    sentences = []
    for x in [x for x in responses if x.is_gain_significant][:MAX_SENTENCES]:
        verb, timing = "raises" if (x.gain or 0) > 0 else "lowers", "It starts at once."
        if x.dead_time:
            timing = f"It starts after {format_duration(x.dead_time, row_seconds)}."
        size = f"{abs(x.gain or 0):.2g}"
        sentences.append(
            f"One more unit of {x.source} {verb} {x.target} by about {float(size):g}. {timing}"
        )
    return sentences


def describe_test(test: PlannedTest, row_seconds: float | None) -> str:
    """Return the instruction for one action."""
    hold, duration = (format_duration(x, row_seconds) for x in (test.hold_rows, test.row_count))
    return (
        f"Add +{test.amplitude:g} or -{test.amplitude:g} to {test.action}, with a new random sign "
        f"every {hold}, for {duration}."
    )


def describe_halves(signals: Sequence[Signal]) -> str:
    """Return whether the verdicts hold on both halves of a log, or "" if none was checked."""
    if failed := [x.name for x in signals if x.holds_in_halves is False]:
        return f"One half of the log alone does not support the verdict on {format_names(failed)}."
    has_checked = any(x.holds_in_halves for x in signals)
    return "Every keep and drop holds on each half of the log alone." if has_checked else ""


def build_controller_table(excitation: Sequence[Excitation]) -> list[list[str]]:
    """Return a header, then what each action follows and what else moves it."""
    header = ["action", "follows", "likely set point", "unexplained", "independent moves", "from"]
    return [header] + [
        [
            x.action,
            format_names(x.reads),
            format_names(x.likely_setpoints),
            f"{x.share:.1%}",
            "0" if x.is_closed_loop or x.has_hidden_input else f"{x.moves:,}",
            "" if x.deficiency else ", ".join(x.sources),
        ]
        for x in excitation
    ]
