"""`report.html`: a self-contained page, built only from the files in a run directory."""

import warnings
from pathlib import Path
from typing import get_args

import jinja2

from endorl.core.errors import StorageError, UsageError
from endorl.core.escaping import escape_control_characters
from endorl.discovery.result import QUESTIONS, Signal, Verdict
from endorl.report import (
    comparison,
    formatting,
    graph_layout,
    offline_text,
    plant_charts,
    plant_text,
)
from endorl.report.run_reader import DefaultsLookup, RunReader
from endorl.storage import run_directory
from endorl.storage.files import write_bytes
from endorl.storage.run_directory import REPORT_FILE, StrPath
from endorl.training.early_termination import EarlyTerminationDetector

COMPARISON_FILE = "comparison.html"
GENERATOR_TAG = b'<meta name="generator" content="endorl">'

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("endorl.report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
)
_TEMPLATES.globals.update(formatting=formatting, graph_layout=graph_layout, files=run_directory)
_TEMPLATES.globals.update(
    plant_text=plant_text, plant_charts=plant_charts, offline_text=offline_text
)


def write_report(
    *directories: StrPath, out: StrPath | None = None, get_defaults: DefaultsLookup | None = None
) -> Path:
    """Write the report of one run, or a comparison of several.

    Args:
        *directories: Run directories.
        out: The output file, with the default of `endorl.write_report`.
        get_defaults: As for `RunReader`.

    Returns:
        The path of the report.
    """
    unique_paths = {Path(x).resolve(): Path(x) for x in directories}.values()
    runs = [RunReader(path, get_defaults) for path in unique_paths]
    if not runs:
        raise UsageError("write_report requires at least one run directory; got none.")
    if empty := next((run.path for run in runs if run.is_empty), None):
        raise StorageError(f"{empty} contains no run. Pass the --out directory of a run.")
    if len(runs) == 1:
        path, page = Path(out or runs[0].path / REPORT_FILE), _render_run_page(runs[0])
    else:
        path, page = Path(out or COMPARISON_FILE), _render_comparison_page(runs)
    if not _can_overwrite(path):
        raise StorageError(f"{path} exists and is not a report by endorl. Choose another --out.")
    write_bytes(path, page.encode())
    return path


def add_report(directory: Path, get_defaults: DefaultsLookup | None = None) -> None:
    """Write the report of a finished run. A conflicting file warns, so that the run succeeds.

    Args:
        directory: The run directory.
        get_defaults: As for `RunReader`.
    """
    if _can_overwrite(path := directory / REPORT_FILE):
        write_report(directory, get_defaults=get_defaults)
    else:
        warnings.warn(f"{path} was not created by endorl, so no report was written.", stacklevel=3)


def _can_overwrite(path: Path) -> bool:
    """Return True if `path` does not exist, or is a report that endorl generated."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return GENERATOR_TAG in file.read(1_000)


def _render_run_page(run: RunReader) -> str:
    if "cells" in run.results:
        return _render_sweep_page(run)
    names_by_verdict = {
        verdict: [signal.name for signal in run.signals if signal.verdict == verdict]
        for verdict in get_args(Verdict)
    }
    return _TEMPLATES.get_template("run.html").render(
        run=run,
        headline=_format_headline(run),
        names_by_verdict=names_by_verdict,
        signals=sorted(formatting.merge_constant_signals(run.signals), key=_get_sort_key),
        shared_reasons=formatting.number_shared_reasons(run.signals),
        records=run.log_records,
        responses=plant_text.sort_responses(run.log_records["responses"], run.links),
        questions=QUESTIONS,
        termination_warning=EarlyTerminationDetector(run.metrics).warning,
        charts=comparison.build_learning_curves({"": [run]}),
        model_images=list(map(run.read_base64, run_directory.IMAGE_FILES)),
    )


def _render_comparison_page(runs: list[RunReader]) -> str:
    groups = comparison.group_runs(runs)
    return _TEMPLATES.get_template("comparison.html").render(
        headline=f"{len(runs)} runs compared",
        runs=runs,
        summary=comparison.build_summary_table(groups),
        agreement=comparison.build_agreement_table(groups),
        charts=comparison.build_learning_curves(groups),
    )


def _render_sweep_page(sweep: RunReader) -> str:
    by_env: dict[str, comparison.RunGroups] = {}
    for cell in sweep.results["cells"]:
        runs = [RunReader(sweep.path / run["folder"]) for run in cell["runs"]]
        by_env.setdefault(cell["env"], {})[cell["variant"]] = runs
    runs = [run for groups in by_env.values() for group in groups.values() for run in group]
    return _TEMPLATES.get_template("sweep.html").render(
        headline=f"{len(runs)} runs of {sweep.source or 'a sweep'}",
        sweep=sweep,
        charts={env: comparison.build_learning_curves(groups) for env, groups in by_env.items()},
        structure_image=runs[0].read_base64(run_directory.STRUCTURE_FIGURE_FILE) if runs else "",
    )


def _format_headline(run: RunReader) -> str:
    if run.offline_evaluation:
        return offline_text.format_headline(run.offline_evaluation)
    if run.structure:
        asr_count, latent_size = len(run.structure["asr"]), run.structure["latent"]
        return f"{asr_count} of {latent_size} latent coordinates lead to the reward"
    if run.signals:
        verdicts = [signal.verdict for signal in run.signals]
        unsure_count = verdicts.count("unsure")
        if unsure_count == len(verdicts):
            return f"These steps cannot tell which of {unsure_count} signals matter"
        headline = f"{verdicts.count('keep')} of {len(verdicts)} signals matter"
        return f"{headline}, and {unsure_count} may" if unsure_count else headline
    if len(curve := run.get_curve("return")):
        return f"A return of {curve[-1, 1]:,.4g} after {curve[-1, 0]:,.0f} steps"
    return f"The experiment {run.source}" if run.results else "No result yet"


def _get_sort_key(signal: Signal) -> tuple[int, float]:
    """Return a key that orders by verdict, and then by decreasing effect on decisions."""
    estimate = signal.evidence.get("affects_decision")
    return get_args(Verdict).index(signal.verdict), -estimate.effect if estimate else 0.0
