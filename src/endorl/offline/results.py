"""What `offline_evaluation.json` holds. Rewards are per step, and all values in the log's units."""

from dataclasses import dataclass
from typing import Literal

ASSUMPTION = (
    "The estimates assume no hidden confounder: nothing that the log lacks moved both the logged "
    "actions and the plant."
)


@dataclass(frozen=True)
class Estimate:
    """The change in mean reward per step against the logged controller, with its 95% interval."""

    improvement: float
    low: float
    high: float


@dataclass(frozen=True)
class PidSettings:
    """One loop: action = gain * (e + sum(e) / integral_time - derivative_time * slope) + feed.

    Here e is the set point less the output, slope is the change of the filtered output in one row,
    and feed is the sum of the filtered disturbances times `feed_forward`. Times are in rows.
    """

    action: str
    output: str
    setpoint: str | float
    """A column, or a constant."""
    gain: float
    integral_time: float
    derivative_time: float
    filter_rate: float
    """In each row, a filtered value moves by this fraction of its distance from the raw one."""
    feed_forward: dict[str, float]


@dataclass(frozen=True)
class ActionRange:
    """The limits that the policy respects on one continuous action."""

    action: str
    low: float
    high: float
    max_rate: float


@dataclass(frozen=True)
class ReplayedColumn:
    """One column over one held-out stretch, as logged and as simulated under the new policy."""

    name: str
    start_row: int
    logged: tuple[float, ...]
    simulated: tuple[float, ...]
    setpoint: tuple[float, ...] = ()


@dataclass(frozen=True)
class OfflineEvaluation(Estimate):
    """The evidence on a policy that was trained on a log."""

    verdict: Literal["better", "unknown"]
    method: Literal["model", "model-free"]
    policy: Literal["optimized", "cloned"]
    """`cloned` imitates the logged controller, since the log supported no departure from it."""
    logged_reward: float
    """The mean over the held-out steps."""
    held_out_steps: int
    estimators: dict[str, Estimate]
    """The interval above is the smallest that holds each of these."""
    assumption: str
    remedy: str
    """With `unknown`, the data that would settle it."""
    limits: tuple[ActionRange, ...]
    pid: tuple[PidSettings, ...]
    pid_estimate: Estimate | None
    replays: tuple[ReplayedColumn, ...]
