"""Terminal output. User-supplied names are never interpreted as markup or control codes."""

from functools import partial
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from endorl.core.escaping import escape_control_characters
from endorl.datasets.metadata import DatasetMetadata
from endorl.discovery.result import Relevance
from endorl.offline.results import OfflineEvaluation
from endorl.report import formatting, offline_text, plant_text
from endorl.report.formatting import SCORE_LABELS, format_names
from endorl.rollout.evaluation import Evaluation
from endorl.storage.run_directory import TEST_PLAN_FILE
from endorl.world_model.world_model import WorldModel

VERDICT_STYLES = {"keep": "green", "unsure": "yellow", "drop": "dim"}
ANSWER_LABELS = {True: "yes", False: "no", None: "?"}
INFO_LABELS = {"last": "at the last step", "mean": "mean over the episode"}
MIN_WIDTH_FOR_REPEATS = 140
MIN_PIPED_WIDTH = 170
VERDICT_LEGEND = (
    "moved: actions move it. return: it leads to reward or termination. decision: the best action "
    "depends on it. effect: its strongest link to anything that decisions need, as a share of "
    "that target's variation, with a 95% interval."
)
DECOMPOSITION_LEGEND = (
    "Skill is what the chosen actions added over the agent's sampled ones. Luck is the rest, and\n"
    "includes the fit's errors. ± is half the gap between two fits, and misses errors that both\n"
    "share. Steps count from 0, and --json gives them all."
)

_create_table = partial(Table, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def escape_text(text: str) -> Text:
    """Return `text` as literal text, with control characters escaped."""
    return Text(escape_control_characters(text))


def make_console(*, stderr: bool = False) -> Console:
    """Return a console on standard output or `stderr`, widened if it is not a terminal."""
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, MIN_PIPED_WIDTH)
    return console


def format_signal_verdicts(relevance: Relevance, *, width: int) -> Group:
    """Return the verdict table, with its legend, remedies and headline.

    Args:
        relevance: The verdicts.
        width: The width of the console. Below `MIN_WIDTH_FOR_REPEATS`, reasons wrap, so repeated
            ones are omitted.
    """
    table = _create_table()
    table.add_column("signal", overflow="fold")
    for heading in ("verdict", "moved", "return", "decision", "effect"):
        table.add_column(heading, no_wrap=True)
    table.add_column("reason", overflow="fold")
    signals, previous_reason = formatting.merge_constant_signals(relevance.signals), None
    for signal in sorted(signals, key=lambda x: (list(VERDICT_STYLES).index(x.verdict), x.reason)):
        omit_reason = signal.reason == previous_reason and width < MIN_WIDTH_FOR_REPEATS
        previous_reason = signal.reason
        answers = (signal.controllable, signal.predicts_return, signal.affects_decision)
        table.add_row(
            escape_text(signal.name),
            Text(signal.verdict, VERDICT_STYLES[signal.verdict]),
            *(ANSWER_LABELS[answer] for answer in answers),
            formatting.format_effect(signal),
            Text("As above.", "dim") if omit_reason else escape_text(signal.reason),
        )
    remedies = formatting.group_by_remedy(relevance.signals)
    footer = [escape_text(f"To settle {names}: {remedy}") for remedy, names in remedies]
    return Group(
        format_dataset_metadata(relevance.notes),
        table,
        Text(VERDICT_LEGEND, "dim"),
        *footer,
        _format_plant_results(relevance),
        Text(),
        Text(relevance.summary_line, "bold"),
    )


def format_offline_evaluation(evaluation: OfflineEvaluation) -> Group:
    """Return the simple controller's settings, and then the verdict on the policy."""
    parts: list[RenderableType] = []
    if evaluation.pid_estimate is not None:
        estimate = offline_text.format_estimate(evaluation.pid_estimate)
        headings, *rows = offline_text.build_pid_table(evaluation.pid)
        table = _create_table()
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*map(escape_text, row))
        parts += [Text(), Text(f"A PID controller changes the mean reward by {estimate}:"), table]
    headline = Text(f"The policy: {offline_text.format_headline(evaluation).lower()}.", "bold")
    return Group(
        *parts, Text(), headline, *map(escape_text, offline_text.describe_evaluation(evaluation))
    )


def _format_plant_results(relevance: Relevance) -> Group:
    row_seconds, parts = relevance.notes.row_seconds, list[RenderableType]()
    if relevance.responses:
        responses = plant_text.sort_responses(relevance.responses, relevance.links)
        headings, *rows = plant_text.build_response_table(responses, row_seconds)
        table = _create_table(*(Column(x, overflow="fold") for x in headings))
        for row in rows:
            table.add_row(*map(escape_text, row))
        parts += [table, Text(plant_text.RESPONSE_LEGEND, "dim")]
    if halves := plant_text.describe_halves(relevance.signals):
        parts.append(escape_text(halves))
    if relevance.test_plan:
        parts.append(Text(f"A test that would settle more ({TEST_PLAN_FILE} has its sequence):"))
        parts += [
            escape_text(f"  {plant_text.describe_test(x, row_seconds)}")
            for x in relevance.test_plan
        ]
    return Group(*parts)


def format_dataset_metadata(metadata: DatasetMetadata) -> Group:
    """Return the columns of `metadata`, grouped by role and type, and its warnings."""
    if not metadata.summary:
        return Group()
    groups: dict[str, list[str]] = {}
    for column in metadata.columns:
        description = f"{column.role}, {formatting.describe_column(column)}".strip(", ")
        groups.setdefault(description, []).append(column.name)
    lines = [escape_text(f"  {key}: {format_names(names)}") for key, names in groups.items()]
    warnings = [escape_text(f"Warning: {warning}") for warning in metadata.warnings]
    return Group(escape_text(f"Read {metadata.summary}"), *lines, *warnings)


def format_experiment_results(results: dict[str, Any]) -> Group:
    """Return a table of `results`, the `results.json` of an experiment or a sweep."""
    (headings, *rows), legend = formatting.build_results_table(results)
    table = _create_table(*headings)
    for row in rows:
        table.add_row(*row)
    return Group(table, Text(legend, "dim"))


def format_model_scores(model: WorldModel) -> str:
    """Return the headline and the validation scores of `model`."""
    lines = [model.summary_line, "Share of the variance that it predicts on held-out steps:"]
    lines += [f"  {SCORE_LABELS[name]:<52}{score:>7.1%}" for name, score in model.scores.items()]
    return "\n".join(lines)


def format_evaluation(evaluation: Evaluation) -> str:
    """Return the statistics of `evaluation`, and its return decomposition if it has one."""
    lines = [f"Mean ± standard deviation over {len(evaluation.returns)} episodes:"]
    has_exogenous = (evaluation.returns != evaluation.net_returns).any()
    for label, values in {
        "return": evaluation.returns,
        "net of the estimated exogenous part": evaluation.net_returns if has_exogenous else None,
        "without the true exogenous part": evaluation.clean_returns,
        "length": evaluation.lengths,
    }.items():
        if values is not None:
            lines.append(f"  {label:<36}{values.mean():>12.6g} ± {values.std():.4g}")
    if evaluation.success_rate is not None:
        lines.append(f"  {'success rate, at the last step':<36}{evaluation.success_rate:>12.1%}")
    for key, statistics in evaluation.to_json()["info"].items():
        for name, summary in statistics.items():
            label = f"{escape_control_characters(key)}, {INFO_LABELS[name]}"
            lines.append(f"  {label:<36}{summary['mean']:>12.6g} ± {summary['std']:.4g}")
    if truncated_count := evaluation.cut_short.sum():
        max_length = evaluation.lengths.max()
        lines += [f"{truncated_count} had not ended after {max_length:,} steps; see --max-steps."]
    if evaluation.explanations is not None:
        rows = formatting.build_decomposition_table(evaluation.to_json()["explanations"])
        for row, episode in zip(rows, evaluation.explanations, strict=True):
            for values in (episode.skill, episode.luck):
                step = abs(values).argmax()
                row.append(f"{values[step]:+.3g} at {step}")
        header = ["return", "= start value", "+ skill", "+ luck", "largest skill", "largest luck"]
        lines.append("")
        for label, *cells in [["episode", *header], *rows]:
            lines.append(label.rjust(7) + "".join(cell.rjust(19) for cell in cells))
        lines.append(DECOMPOSITION_LEGEND)
    return "\n".join(lines)
