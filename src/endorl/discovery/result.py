"""What discovery returns, and its files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import gymnasium as gym
import numpy as np

from endorl.adapters.wrappers import SelectObservation, to_gymnasium_env
from endorl.core.errors import UsageError
from endorl.core.escaping import format_html_table
from endorl.core.json_conversion import dataclass_from_json
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays
from endorl.datasets.metadata import DatasetMetadata
from endorl.discovery.config import MIN_INDEPENDENT_VALUES, MIN_UNIQUE_VARIANCE
from endorl.discovery.identification.results import (
    PlannedTest,
    Response,
    Trend,
    Validation,
    create_test_sequence,
)
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.storage.files import (
    read_arrays,
    wrap_read_errors,
    write_arrays,
    write_bytes,
    write_json,
)
from endorl.storage.run_directory import RELEVANCE_FILE, SIGNALS_FILE, TEST_PLAN_FILE
from endorl.storage.serialization import from_arrays, to_arrays

if TYPE_CHECKING:
    import polars

Verdict = Literal["keep", "unsure", "drop"]
NEVER_VARIED = "It never varied, so its effect is unknown."
QUESTIONS = ("controllable", "predicts_return", "affects_decision")
COLUMN_TYPES = {"name": str, "verdict": str, **dict.fromkeys(QUESTIONS, bool), "reason": str}


@dataclass(frozen=True)
class Evidence:
    """The strongest link measured for one question, whether or not it proved real.

    The effect is the standard deviation that `source` adds to `target`, as a share of the
    standard deviation of the target's change. `low` and `high` bound it at about 95%.
    """

    source: str
    target: str
    effect: float
    low: float
    high: float


@dataclass(frozen=True)
class Link:
    """An edge of the graph, with its effect in the units of `Evidence`."""

    source: str
    target: str
    effect: float
    established: bool


@dataclass(frozen=True)
class Excitation:
    """The part of a logged action that the state does not explain."""

    action: str
    share: float
    """Of the action's variance, or of what its own past leaves of that."""
    moves: int
    """About how many steps carry that part."""
    sources: tuple[str, ...] = ()
    """In a plant's log: any of set point, manual, saturation and dither, or else open loop."""
    reads: tuple[str, ...] = ()
    """The columns that help to predict the action, the strongest first."""
    likely_setpoints: tuple[str, ...] = ()
    """Signals that were not declared as set points, and that one of `reads` follows."""
    has_hidden_input: bool = False
    """That part seems to be a reading that the log lacks."""

    @property
    def is_closed_loop(self) -> bool:
        """The action varied, but only as the state did."""
        is_explained = self.share < MIN_UNIQUE_VARIANCE and "set point" not in self.sources
        return bool(self.moves) and is_explained

    @property
    def deficiency(self) -> str | None:
        """Why the action's effects cannot be identified, if they cannot."""
        if not self.moves:
            return f"{self.action} never varied"
        if self.is_closed_loop:
            return (
                f"{self.action} follows from the state and its own past, with only "
                f"{self.share:.1%} left unexplained (a closed loop)"
            )
        if self.has_hidden_input:
            return (
                f"{self.action} seems to follow a reading that the log lacks, or has too coarsely "
                "(a closed loop)"
            )
        if self.moves < MIN_INDEPENDENT_VALUES:
            return f"{self.action} made too few independent moves (about {self.moves})"
        return None


@dataclass(frozen=True)
class Signal:
    """The verdict on one signal, and its three answers, each None where it is unknown."""

    name: str
    verdict: Verdict
    reason: str
    controllable: bool | None = None
    predicts_return: bool | None = None
    affects_decision: bool | None = None
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """By the name of the question that it bears on."""
    idle: bool = False
    """It showed no link to anything, and is unsure only for lack of data."""
    remedy: str = ""
    """The data that would settle it, if it is unsure."""
    stand_ins: tuple[str, ...] = ()
    """Signals that move so closely with it that they could take its place."""
    holds_in_halves: bool | None = None
    """For a log's `keep` or `drop`: whether each half of the log supports it."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the signal that `signals.json` stores as `fields`."""
        evidence = {question: Evidence(**link) for question, link in fields["evidence"].items()}
        return replace(cls(**fields), evidence=evidence, stand_ins=tuple(fields["stand_ins"]))


LOG_RECORDS: dict[str, Any] = {
    "excitation": Excitation,
    "responses": Response,
    "validations": Validation,
    "test_plan": PlannedTest,
    "trends": Trend,
}
"""The fields of `Relevance` and of `signals.json` that list records of a log, and their types."""


def read_log_records(fields: dict[str, Any]) -> dict[str, Any]:
    """Return each of `LOG_RECORDS` in the stored `fields`, as a tuple of its type."""
    return {
        name: tuple(dataclass_from_json(record_type, x) for x in fields[name])
        for name, record_type in LOG_RECORDS.items()
    }


@dataclass(frozen=True, eq=False, repr=False)
class Relevance:
    """A verdict on every signal, and the model of the exogenous reward."""

    signals: tuple[Signal, ...]
    observations: ObservationLayout
    exogenous_reward: ExogenousReward
    """Zero where there is none, or where subtracting it would change the best policy."""
    exogenous_share: float = 0.0
    """Of the reward's variance."""
    ends_early: bool = False
    steps: int = 0
    """How many steps the verdicts rest on."""
    links: tuple[Link, ...] = ()
    notes: DatasetMetadata = field(default_factory=DatasetMetadata)
    excitation: tuple[Excitation, ...] = ()
    """Of a log's actions."""
    time_limit: int | None = None
    """The episode length at which the environment reports its time limit as a termination."""
    responses: tuple[Response, ...] = ()
    """This and the later fields are filled in for the log of a plant."""
    validations: tuple[Validation, ...] = ()
    test_plan: tuple[PlannedTest, ...] = ()
    trends: tuple[Trend, ...] = ()

    def __repr__(self) -> str:
        return f"Relevance({self.summary_line})"

    def _repr_html_(self) -> str:
        return format_html_table(
            [self.summary_line, *self.notes.warnings], list(COLUMN_TYPES), self._rows
        )

    def wrap(self, env: gym.Env | str, *, subtract: bool = True) -> gym.Env:
        """Return `env` with only the signals in `keep`.

        Args:
            env: An environment with these signals, or its id.
            subtract: Subtract the exogenous reward, if there is one.
        """
        reward = self.exogenous_reward if subtract and not self.exogenous_reward.is_zero else None
        return SelectObservation(
            to_gymnasium_env(env),
            self.observations,
            ~self.get_verdict_mask("drop"),
            reward,
            self.time_limit,
        )

    @classmethod
    def create_unexamined(cls, observations: ObservationLayout) -> Self:
        """Return the verdict `unsure` on every signal of `observations`, except an action mask.

        That has the verdict `keep`, so that discovery also keeps the signals that predict it.
        """
        named = {x: Signal(x, "unsure", "It was not examined.") for x in set(observations.names)}
        for name in observations.names[len(observations.names) - observations.mask_size :]:
            named[name] = Signal(name, "keep", "It is a part of the action mask.")
        signals = tuple(named[name] for name in observations.names)
        return cls(signals, observations, ExogenousReward.zero(len(signals)))

    @property
    def unique_signals(self) -> list[Signal]:
        """The signals, with an image once rather than once for each pixel."""
        return list({signal.name: signal for signal in self.signals}.values())

    @property
    def keep(self) -> list[str]:
        """Names of the signals that were not dropped."""
        return [signal.name for signal in self.unique_signals if signal.verdict != "drop"]

    @property
    def summary_line(self) -> str:
        """The count of each verdict, as a sentence."""
        verdicts = [signal.verdict for signal in self.unique_signals]
        kept, unsure, dropped = map(verdicts.count, get_args(Verdict))
        text = f"{kept} of {len(verdicts)} signals matter; {unsure} unsure, {dropped} dropped."
        if not self.exogenous_reward.is_zero:
            text += f" {self.exogenous_share:.0%} of the reward's variance is exogenous."
        return text

    def get_verdict_mask(self, verdict: Verdict) -> np.ndarray:
        """Return a mask of the signals with `verdict`."""
        return np.array([signal.verdict == verdict for signal in self.signals])

    def apply_overrides(self, *, keep: Sequence[str], drop: Sequence[str]) -> Self:
        """Return a copy with the user's verdicts on the signals named in `keep` and `drop`.

        Raises:
            UsageError: A name matches no signal, or a signal is under both.
        """
        kept, dropped = map(self.observations.get_signal_mask, (keep, drop))
        signals = list(self.signals)
        for index in np.flatnonzero(kept | dropped):
            signal = signals[index]
            if kept[index] and dropped[index]:
                raise UsageError(f"'{signal.name}' is under both keep and drop. Choose one.")
            verdict: Verdict = "keep" if kept[index] else "drop"
            reason = f"You asked to {verdict} it."
            signals[index] = replace(signal, verdict=verdict, reason=reason, idle=False, remedy="")
        return replace(self, signals=tuple(signals))

    def reorder_signals(self, order: Sequence[int]) -> Self:
        """Return a copy whose signal i is this one's signal `order[i]`."""
        model, slots = self.exogenous_reward, [*order, *np.add(order, len(order))]
        by_input = {name: getattr(model, name)[slots] for name in ("mean", "linear", "weights")}
        return replace(
            self,
            signals=tuple(self.signals[index] for index in order),
            observations=self.observations.reorder_signals(order),
            exogenous_reward=model._replace(**by_input),
        )

    def align_to_layout(self, layout: ObservationLayout, source: str) -> Self:
        """Return a copy with the order and the names of the signals of `layout`.

        Raises:
            UsageError: The layouts are incompatible. The message calls this one `source`.
        """
        indices = self.observations.get_indices_in(layout, source)
        found = self.reorder_signals(np.argsort(indices).tolist())
        named = zip(found.signals, layout.names, strict=True)
        return replace(
            found,
            signals=tuple(replace(signal, name=name) for signal, name in named),
            observations=replace(layout, origin=found.observations.origin),
        )

    @property
    def _rows(self) -> list[list[Any]]:
        return [
            [getattr(signal, column) for column in COLUMN_TYPES] for signal in self.unique_signals
        ]

    def to_frame(self) -> polars.DataFrame:
        """Return one row for each signal, with its verdict, its three answers and the reason."""
        import polars

        return polars.DataFrame(self._rows, COLUMN_TYPES, orient="row")

    def get_test_sequence(self) -> polars.DataFrame:
        """Return `test_plan` as a table: for each row, the offset to add to each action."""
        import polars

        offsets = {f"add to {k}": x for k, x in create_test_sequence(self.test_plan).items()}
        frame = polars.DataFrame(offsets).with_row_index("row")
        if self.notes.row_seconds is None:
            return frame
        return frame.insert_column(1, (polars.col("row") * self.notes.row_seconds).alias("seconds"))

    @cached_property
    def _summary(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "ends_early": self.ends_early,
            "time_limit": self.time_limit,
            "exogenous_share": self.exogenous_share,
            "signals": [asdict(signal) for signal in self.unique_signals],
            "links": [asdict(link) for link in self.links],
            "data": asdict(self.notes),
        } | {name: list(map(asdict, getattr(self, name))) for name in LOG_RECORDS}

    def snapshot(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields that store this result."""
        fields = self._summary | {"observations": asdict(self.observations)}
        return to_arrays("exogenous_reward", self.exogenous_reward), fields

    @classmethod
    def restore(cls, arrays: Arrays, fields: dict[str, Any]) -> Self:
        """Return the result that `snapshot` stored as `arrays` and `fields`."""
        observations = dataclass_from_json(ObservationLayout, fields["observations"])
        named = {signal["name"]: Signal.from_json(signal) for signal in fields["signals"]}
        signals = tuple(named[name] for name in observations.names)
        return cls(
            signals,
            observations,
            from_arrays("exogenous_reward", ExogenousReward.zero(len(signals)), arrays),
            fields["exogenous_share"],
            fields["ends_early"],
            fields["steps"],
            tuple(Link(**link) for link in fields["links"]),
            dataclass_from_json(DatasetMetadata, fields["data"]),
            time_limit=fields["time_limit"],
            **read_log_records(fields),
        )

    def save(self, directory: Path) -> None:
        """Write the verdicts, the exogenous reward model, any test plan and the summary."""
        if self.test_plan:
            write_bytes(directory / TEST_PLAN_FILE, self.get_test_sequence().write_csv().encode())
        write_arrays(directory / RELEVANCE_FILE, *self.snapshot())
        self.save_summary(directory)

    def save_summary(self, directory: Path) -> None:
        """Write `signals.json` to `directory`."""
        write_json(directory / SIGNALS_FILE, self._summary)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read what `save` wrote to `directory`."""
        with wrap_read_errors(directory / RELEVANCE_FILE):
            return cls.restore(*read_arrays(directory / RELEVANCE_FILE))
