"""Detect a return that rises only because the agent ends its episodes sooner."""

from collections.abc import Iterable, Mapping

from endorl.adapters.infos import SUCCESS_KEYS

MAX_LENGTH_RATIO = 0.5
REWARD_TOLERANCE = 0.05
"""A smaller gain in reward per step, as a fraction of its magnitude, counts as none."""
MIN_SUCCESS_RATE = 0.5
SUCCESS_METRICS = ("eval_success_rate", *(f"info/{key}/last" for key in SUCCESS_KEYS))


class EarlyTerminationDetector:
    """Compares each iteration's metrics with those at which episodes were longest.

    Args:
        history: The metrics of earlier iterations, oldest first.
    """

    def __init__(self, history: Iterable[Mapping[str, float]] = ()) -> None:
        self.warning: str | None = None
        """The message for the user, from the first detection on."""
        self._baseline_return, self._baseline_length, self._success_rate = 0.0, 0.0, 0.0
        for metrics in history:
            self.add_metrics(metrics)

    def add_metrics(self, metrics: Mapping[str, float]) -> str | None:
        """Add one iteration's `metrics`, and return `warning` if they are the first to cause it."""
        success_rates = [metrics[name] for name in SUCCESS_METRICS if name in metrics]
        self._success_rate = max(success_rates, default=self._success_rate)
        if self.warning or not {"return", "episode_length"} <= metrics.keys():
            return None
        episode_return, length = metrics["return"], metrics["episode_length"]
        # Not the first episodes, since the shortest ones end first.
        if length >= self._baseline_length:
            self._baseline_return, self._baseline_length = episode_return, length
            return None
        before, after = self._baseline_return / self._baseline_length, episode_return / length
        if (
            self._baseline_return < episode_return < 0
            and length <= MAX_LENGTH_RATIO * self._baseline_length
            and after <= before * (1 - REWARD_TOLERANCE)
            and metrics.get("terminations")
            and self._success_rate < MIN_SUCCESS_RATE
        ):
            self.warning = (
                f"The return rose from {self._baseline_return:.4g} to {episode_return:.4g} only "
                f"because episodes terminate sooner, after {length:.0f} steps instead of "
                f"{self._baseline_length:.0f}. The reward per step is negative, and went from "
                f"{before:.3g} to {after:.3g}. If termination means reaching a goal, that is "
                "progress. If it means failure, the agent is learning to fail early: add a "
                "termination penalty or a constant that makes each step's reward positive, or "
                "lower gamma to the discount that the task's penalty was designed for."
            )
        return self.warning
