"""The subcommands: their arguments, their call of the API and their output."""

import json
import os
import sys
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

import endorl
from endorl.config import (
    DiscoverConfig,
    EvaluateConfig,
    FitConfig,
    TrainConfig,
    read_preset,
    read_settings,
)
from endorl.core.escaping import escape_control_characters
from endorl.core.validation import apply_overrides
from endorl.experiments.config import ExperimentConfig, get_default_config
from endorl.storage.run_directory import BEST_DIRECTORY, REPORT_FILE
from endorl.training.run_metadata import read_experiment_settings, read_stored_config
from endorl.training.source_settings import create_fine_tuning_defaults, read_source_config


class Command(ABC):
    """A subcommand. Each subclass is a dataclass whose fields are its arguments."""

    @abstractmethod
    def run_command(self) -> None:
        """Call the API, and print the result."""

    def read_base_settings(self) -> Any:
        """Return the settings that the flags override, or None if those are always the defaults."""
        return None


@dataclass(frozen=True)
class Train(Command):
    """Find the signals that matter, and train an agent on those alone."""

    env: Annotated[Positional[str], arg(metavar="SOURCE")]
    """A Gymnasium id, module:Id for one that your module registers, or a log as for discover."""
    out: Path
    """The run directory."""
    settings: Annotated[TrainConfig, arg(name="")] = field(default_factory=TrainConfig)
    config: Path | None = None
    """A TOML or JSON file of settings, which flags override."""
    preset: str | None = None
    """Settings that come with endorl, which the file and flags override."""
    resume: bool = False
    """Continue from the checkpoint in the run directory, with the settings stored there."""

    def read_base_settings(self) -> Any:
        return _read_run_settings(self, "train", self.preset)

    def run_command(self) -> None:
        """Train, and print the verdicts."""
        agent = endorl.train(self.env, out=self.out, resume=self.resume, **asdict(self.settings))
        if agent.relevance.steps:
            _print_signals(agent.relevance)
        command = f"endorl evaluate {self.out}"
        if agent.offline_evaluation is not None:
            from endorl.report.terminal import format_offline_evaluation, make_console

            make_console().print(format_offline_evaluation(agent.offline_evaluation))
            command += " --env SIMULATOR"
        _print_report_path(self.out)
        _print_line(f"Saved to {self.out}. Evaluate it with: {command}")
        if self.settings.eval_every:
            _print_line(f"The agent with the best evaluation is in {self.out / BEST_DIRECTORY}.")


@dataclass(frozen=True)
class Discover(Command):
    """Show which signals matter for decisions, and the evidence."""

    env: Annotated[Positional[str], arg(metavar="SOURCE")]
    """A CSV, TSV, Parquet or Excel file, a Minari dataset, a Gymnasium id or module:Id."""
    out: Path
    """The output directory, for report.html and signals.json."""
    settings: Annotated[DiscoverConfig, arg(name="")] = field(default_factory=DiscoverConfig)
    config: Path | None = None
    """A TOML or JSON file of settings, which flags override."""
    resume: bool = False
    """Continue an interrupted discovery, with the settings stored in its directory."""

    def read_base_settings(self) -> Any:
        return _read_run_settings(self, "discover")

    def run_command(self) -> None:
        """Run the discovery, and print the verdicts."""
        settings = asdict(self.settings)
        _print_signals(endorl.discover(self.env, out=self.out, resume=self.resume, **settings))
        _print_report_path(self.out)


@dataclass(frozen=True)
class Fit(Command):
    """Fit a structured world model, and find its action-sufficient states."""

    env: Annotated[Positional[str], arg(metavar="SOURCE")]
    """A CSV, TSV, Parquet or Excel file, a Minari dataset, a Gymnasium id or module:Id."""
    out: Path
    """The run directory."""
    settings: Annotated[FitConfig, arg(name="")] = field(default_factory=FitConfig)
    config: Path | None = None
    """A TOML or JSON file of settings, which flags override."""
    resume: bool = False
    """Continue from the checkpoint in the run directory, with the settings stored there."""

    def read_base_settings(self) -> Any:
        return _read_run_settings(self, "fit")

    def run_command(self) -> None:
        """Fit the model, and print a summary of the data and the model."""
        from endorl.report import terminal

        model = endorl.fit(self.env, out=self.out, resume=self.resume, **asdict(self.settings))
        terminal.make_console().print(terminal.format_dataset_metadata(model.notes), end="")
        print(terminal.format_model_scores(model))
        _print_report_path(self.out)


@dataclass(frozen=True)
class Evaluate(Command):
    """Evaluate a trained agent on new episodes."""

    directory: Annotated[Positional[Path], arg(metavar="DIR")]
    """The run directory."""
    env: str | None = None
    """The environment id. By default, the one that the agent was trained on."""
    settings: Annotated[EvaluateConfig, arg(name="")] = field(default_factory=EvaluateConfig)
    json: bool = False
    """Print JSON, with the values of every episode."""
    video: Path | None = None
    """Also record one episode, as .mp4, .webm or .gif."""

    def run_command(self) -> None:
        """Evaluate the agent, and print the result as text or JSON."""
        from endorl.report.terminal import format_evaluation

        if self.video is not None:
            # Otherwise pygame probes for display and audio devices, and prints warnings.
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
            os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        # Output from the environment would corrupt the JSON on stdout.
        with redirect_stdout(sys.stderr):
            settings = asdict(self.settings)
            result = endorl.evaluate(self.directory, self.env, video=self.video, **settings)
        print(json.dumps(result.to_json()) if self.json else format_evaluation(result))


@dataclass(frozen=True)
class Reproduce(Command):
    """Run an experiment of the papers, and draw its figure."""

    name: Annotated[Positional[str], arg(metavar="NAME")]
    """endogenous-representation, asr-recovery, asr-control, carracing or take-cover. Each has its
    own --help."""
    out: Path
    """The output directory, for results.json and figure.png. Finished trials in it are reused."""
    settings: Annotated[ExperimentConfig, arg(name="")] = field(default_factory=ExperimentConfig)
    resume: bool = False
    """Take the settings stored in that directory, so that they need not be repeated."""
    workers: int | None = None
    """For carracing and take-cover: the number of parallel runs. By default, one per core."""
    ray: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """For carracing and take-cover: a Ray cluster to run on, as HOST:PORT or auto."""

    def read_base_settings(self) -> Any:
        stored = read_experiment_settings(self.out) if self.resume else {}
        # The settings of another experiment are left for `reproduce` to reject.
        is_same_experiment = stored.pop("experiment", None) == self.name
        return apply_overrides(get_default_config(self.name), stored if is_same_experiment else {})

    def run_command(self) -> None:
        """Run the experiment, and print its results."""
        options: dict[str, Any] = asdict(self.settings) | {"workers": self.workers, "ray": self.ray}
        _print_results(endorl.reproduce(self.name, out=self.out, **options))
        _print_line(f"Saved report.html, results.json and figure.png to {self.out}.")


@dataclass(frozen=True)
class Sweep(Command):
    """Train and evaluate environments × settings × seeds, and compare them in one report."""

    plan: Annotated[Positional[Path], arg(metavar="FILE")]
    """A TOML file with envs and seeds, and optionally settings, variants, a grid and tests."""
    out: Path
    """The output directory. Finished runs in it are skipped, and the others resume."""
    workers: int | None = None
    """The number of parallel runs. By default, one per core."""
    ray: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """A Ray cluster to run on, as HOST:PORT or auto. It needs no shared disk."""

    def run_command(self) -> None:
        """Run the sweep, and print its results."""
        # The file is the user's own, and may name an environment as module:Id.
        sys.path.append(str(Path.cwd()))
        _print_results(endorl.sweep(self.plan, out=self.out, workers=self.workers, ray=self.ray))
        _print_report_path(self.out)


@dataclass(frozen=True)
class Export(Command):
    """Write a policy, or a fitted encoder, as an ONNX file that takes raw observations."""

    directory: Annotated[Positional[Path], arg(metavar="DIR")]
    """The directory of a training run or a fit."""
    out: Path
    """The .onnx file."""

    def run_command(self) -> None:
        """Write the ONNX file, and print its largest error."""
        error = endorl.export(self.directory, self.out)
        _print_line(f"Saved {self.out}. In onnxruntime it matched to within {error:.1g}.")


@dataclass(frozen=True)
class Report(Command):
    """Rebuild a run's report.html, or compare several runs."""

    directories: Annotated[Positional[tuple[Path, ...]], arg(metavar="DIR...")]
    """Run directories. Those that differ only in their seed are pooled."""
    out: Path | None = None
    """The output file. By default, DIR/report.html, or ./comparison.html for several runs."""

    def run_command(self) -> None:
        """Write the report, and print its path."""
        _print_line(f"Saved {endorl.write_report(*self.directories, out=self.out)}.")


AnyCommand = Train | Discover | Fit | Evaluate | Export | Report | Reproduce | Sweep


def _read_run_settings(
    command: Train | Discover | Fit, name: str, preset: str | None = None
) -> Any:
    """Return the stored, inherited or default settings, with the preset and the file applied."""
    file_settings = {} if command.config is None else read_settings(command.config)
    stored = read_stored_config(command.out, name) if command.resume else None
    layers = read_preset(preset), file_settings
    settings = apply_overrides(stored or type(command.settings)(), *layers)
    if isinstance(command, Train) and stored is None:
        source = command.settings.init_from or file_settings.get("init_from")
        if source is not None:
            return apply_overrides(create_fine_tuning_defaults(read_source_config(source)), *layers)
    return settings


def _print_line(text: str) -> None:
    print(escape_control_characters(text))


def _print_report_path(directory: Path) -> None:
    _print_line(f"The evidence is in {directory / REPORT_FILE}.")


def _print_results(results: dict[str, Any]) -> None:
    from endorl.report.terminal import format_experiment_results, make_console

    make_console().print(format_experiment_results(results))


def _print_signals(relevance: Any) -> None:
    from endorl.report.terminal import format_signal_verdicts, make_console

    console = make_console()
    console.print(format_signal_verdicts(relevance, width=console.width))
