"""The plan of a sweep: environments × variants × seeds."""

import re
from collections import Counter
from dataclasses import field
from functools import reduce
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from endorl.config import EvaluateConfig, TrainConfig, read_preset
from endorl.core.errors import UsageError
from endorl.core.validation import BaseConfig, apply_overrides, config_to_json
from endorl.storage.files import read_json
from endorl.storage.run_directory import RUNS_DIRECTORY, SCORE_FILE
from endorl.training.run_metadata import flatten_settings, resolve_config

MAX_RUNS = 10_000
MAX_NAME_LENGTH = 100


class Job(NamedTuple):
    """One training run, with the settings of `train` and those of each evaluation by name."""

    env: str
    variant: str
    settings: dict[str, Any]
    tests: dict[str, dict[str, Any]]

    @property
    def relative_directory(self) -> Path:
        """The run directory, relative to the sweep's output directory."""
        env, variant = (re.sub(r"[^\w=+-]+|^$", "_", name) for name in (self.env, self.variant))
        seed = f"seed-{self.settings['seed']}"
        return Path(RUNS_DIRECTORY, env[:MAX_NAME_LENGTH], variant[:MAX_NAME_LENGTH], seed)

    def read_result(self, sweep_directory: Path) -> dict[str, Any] | None:
        """Return the job's `score.json` in `sweep_directory`, or None if missing or out of date."""
        if not (path := sweep_directory / self.relative_directory / SCORE_FILE).exists():
            return None
        result = read_json(path)
        return result if result["cache_key"] == self.cache_key else None

    @property
    def cache_key(self) -> dict[str, Any]:
        """The step budget and the evaluations that a stored result must match."""
        return {"steps": self.settings["steps"], "tests": self.tests}


class Plan(BaseConfig):
    """The contents of a sweep file."""

    envs: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
    preset: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Settings of `train`, shared by all runs."""
    variants: dict[str, Any] = field(default_factory=dict)
    """Overrides of `settings`, by variant name."""
    grid: dict[str, Any] = field(default_factory=dict)
    """A list of values for each setting. Each variant runs with every combination."""
    tests: dict[str, Any] = field(default_factory=lambda: {"return": {}})
    """Settings of `evaluate`, by test name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for group, tables in {"variants": self.variants, "tests": self.tests}.items():
            for name, table in tables.items():
                if type(table) is not dict:
                    raise UsageError(f"{group}.{name} must be a table of settings; got {table!r}.")

    def create_jobs(self, directory: Path) -> list[Job]:
        """Return the jobs of the plan, ordered by seed first.

        Args:
            directory: The sweep's output directory.

        Raises:
            UsageError: If the plan is invalid, or conflicts with the runs in `directory`.
        """
        grid = flatten_settings(self.grid)
        for name, values in grid.items():
            if type(values) is not list or not values:
                raise UsageError(
                    f"grid.{name} must be a list of one or more values; got {values!r}."
                )
        run_count = prod(map(len, [self.envs, self.seeds, self.variants or [0], *grid.values()]))
        if not (0 < run_count <= MAX_RUNS and self.tests):
            raise UsageError(
                f"A sweep needs envs, seeds and tests, and allows up to {MAX_RUNS:,} runs; got "
                f"{run_count:,} runs and {len(self.tests)} tests. A minimal plan is: "
                'envs = ["CartPole-v1"]'
            )
        configs = {name: apply_overrides(EvaluateConfig(), x) for name, x in self.tests.items()}
        tests = {name: config_to_json(config) for name, config in configs.items()}
        jobs = [
            Job(env, name, config.to_json() | {"seed": seed}, tests)
            for seed, env, (name, config) in product(self.seeds, self.envs, self._expand_grid(grid))
        ]
        path, count = Counter(str(job.relative_directory).lower() for job in jobs).most_common(1)[0]
        if count > 1:
            raise UsageError(
                f"{count} runs would share the directory {path}. Use distinct envs, variants and "
                "seeds."
            )
        for job in jobs:
            run_directory = directory / job.relative_directory
            resolve_config("train", run_directory, job.env, job.settings, resume=True)
        return jobs

    def _expand_grid(self, grid: dict[str, list[Any]]) -> list[tuple[str, TrainConfig]]:
        """Return a label and a config for each combination of a variant and a grid point."""
        shared, variants = (read_preset(self.preset), self.settings), self.variants or {"": {}}
        configs = []
        for (name, overrides), *values in product(variants.items(), *grid.values()):
            point = list(zip(grid, values, strict=True))
            label = " ".join([name, *(f"{key}={value}" for key, value in point)]).strip()
            layers = (*shared, overrides, *(_unflatten_setting(*item) for item in point))
            for layer in layers:
                if "seed" in layer:
                    raise UsageError(
                        f"List a sweep's seeds under seeds; got the setting seed={layer['seed']!r}."
                    )
            configs.append((label or "defaults", apply_overrides(TrainConfig(), *layers)))
        return configs


def _unflatten_setting(dotted_name: str, value: Any) -> dict[str, Any]:
    return reduce(lambda inner, key: {key: inner}, dotted_name.split(".")[::-1], value)
