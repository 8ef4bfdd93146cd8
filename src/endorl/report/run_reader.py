"""Read the JSON files and images of a run directory, without a model or an environment."""

import json
import shlex
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from endorl.core.json_conversion import dataclass_from_json
from endorl.core.validation import config_to_json
from endorl.datasets.metadata import DatasetMetadata
from endorl.discovery.result import LOG_RECORDS, Link, Signal, read_log_records
from endorl.offline.results import OfflineEvaluation
from endorl.storage import run_directory
from endorl.storage.files import read_json, wrap_read_errors
from endorl.storage.run_directory import CONFIG_FILE, SIGNALS_FILE, STRUCTURE_FILE
from endorl.training.run_metadata import CONFIG_CLASSES, flatten_settings, format_flag

DefaultsLookup = Callable[[str], Any]
"""Maps the name of an experiment to its default config."""


@dataclass(frozen=True, eq=False)
class RunReader:
    """Lazy, read-only access to a run directory. A missing file reads as empty.

    Attributes:
        path: The run directory.
        get_defaults: Without it, every setting of an experiment counts as an override.
    """

    path: Path
    get_defaults: DefaultsLookup | None = None

    def _read_optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if (self.path / name).exists() else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        return self._read_optional_json(CONFIG_FILE)

    @cached_property
    def discovery(self) -> dict[str, Any]:
        """The contents of `signals.json`, if discovery has run."""
        content = self._read_optional_json(SIGNALS_FILE)
        with wrap_read_errors(self.path / SIGNALS_FILE):
            return content if content and (content["steps"] or content["data"]["summary"]) else {}

    @cached_property
    def structure(self) -> dict[str, Any]:
        """The contents of `structure.json`."""
        return self._read_optional_json(STRUCTURE_FILE)

    @cached_property
    def results(self) -> dict[str, Any]:
        """The contents of `results.json`."""
        return self._read_optional_json(run_directory.RESULTS_FILE)

    @cached_property
    def evaluation(self) -> dict[str, Any]:
        """The contents of `evaluation.json`, unless training has continued since."""
        content = self._read_optional_json(run_directory.EVALUATION_FILE)
        return content if content.get("step") == self.step else {}

    @cached_property
    def offline_evaluation(self) -> OfflineEvaluation | None:
        """The contents of `offline_evaluation.json`."""
        content = self._read_optional_json(run_directory.OFFLINE_EVALUATION_FILE)
        with wrap_read_errors(self.path / run_directory.OFFLINE_EVALUATION_FILE):
            return dataclass_from_json(OfflineEvaluation, content) if content else None

    @property
    def step(self) -> float:
        """The last logged step."""
        return self.metrics[-1]["step"] if self.metrics else 0

    @cached_property
    def signals(self) -> list[Signal]:
        """The verdict on each signal."""
        with wrap_read_errors(self.path / SIGNALS_FILE):
            return list(map(Signal.from_json, self.discovery["signals"])) if self.discovery else []

    @property
    def links(self) -> list[Link]:
        """The edges of the causal graph."""
        with wrap_read_errors(self.path / SIGNALS_FILE):
            return [Link(**fields) for fields in self.discovery["links"]] if self.discovery else []

    @cached_property
    def log_records(self) -> dict[str, Any]:
        """Each of `LOG_RECORDS`: a log's excitation, responses, test plan and so on."""
        with wrap_read_errors(self.path / SIGNALS_FILE):
            return read_log_records(self.discovery or {name: [] for name in LOG_RECORDS})

    @property
    def dataset_metadata(self) -> DatasetMetadata:
        """The column schema and the warnings of the run's dataset."""
        content = self.discovery or self.structure
        with wrap_read_errors(self.path / (SIGNALS_FILE if self.discovery else STRUCTURE_FILE)):
            return (
                dataclass_from_json(DatasetMetadata, content["data"])
                if content
                else DatasetMetadata()
            )

    @cached_property
    def metrics(self) -> list[dict[str, float]]:
        """The complete lines of `metrics.jsonl`."""
        path = self.path / run_directory.METRICS_FILE
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        with wrap_read_errors(path):
            return [json.loads(line) for line in lines if line.endswith(b"\n")]

    def get_curve(self, name: str) -> np.ndarray:
        """Return an (update or step, value) row for each iteration that logged metric `name`."""
        rows = [(x.get("update", x["step"]), x[name]) for x in self.metrics if name in x]
        return np.array(rows, float).reshape(-1, 2)

    def read_base64(self, name: str) -> str:
        """Return the file `name` encoded as base64, or "" if it is missing."""
        path = self.path / name
        return b64encode(path.read_bytes()).decode() if path.exists() else ""

    @property
    def subcommand(self) -> str:
        """The command that created the directory, such as "train"."""
        return self.config.get("command", "")

    @property
    def source(self) -> str | None:
        """The environment id, the dataset path or the experiment name."""
        if not self.config:
            return None
        with wrap_read_errors(self.path / CONFIG_FILE):
            source = self.config["env"] or self.config["log"]
            return source or self.config["settings"].get("experiment")

    @property
    def title(self) -> str | None:
        """`source`, with a dataset path shortened to its file name."""
        return Path(self.config["log"]).name if self.config.get("log") else self.source

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """The settings that differ from the defaults of the installed version."""
        if self.subcommand in ("", "sweep"):
            return {}
        settings = flatten_settings(self.config["settings"])
        if self.subcommand == "reproduce":
            experiment = settings.pop("experiment")
            if self.get_defaults is None:
                return settings
            default_config = self.get_defaults(experiment)
        else:
            default_config = CONFIG_CLASSES[self.subcommand]()
        defaults = flatten_settings(config_to_json(default_config))
        return {name: value for name, value in settings.items() if value != defaults.get(name)}

    @property
    def command_line(self) -> str:
        """A shell command that repeats the run."""
        placeholder = "FILE" if self.subcommand == "sweep" else "SOURCE"
        arguments = ["endorl", self.subcommand, shlex.quote(self.source or placeholder)]
        arguments += [format_flag(name, value) for name, value in self.overrides.items()]
        return " ".join([*arguments, "--out", shlex.quote(self.path.resolve().name)])

    @property
    def is_empty(self) -> bool:
        """Whether the directory contains no run."""
        return not (self.discovery or self.structure or self.results or self.metrics or self.config)
