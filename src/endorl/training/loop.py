"""The training loop: logging, divergence checks, checkpoints and signal handling."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from endorl.core.errors import DivergedError
from endorl.core.protocols import IterationResult, Trainer
from endorl.storage.files import read_arrays, write_arrays
from endorl.storage.run_directory import CHECKPOINT_FILE

CHECKPOINT_BUDGET_FRACTION = 0.05
CHECKPOINT_SECONDS = 300
AFTER_CHECKPOINT: ContextVar[Callable[[], None]] = ContextVar(
    "after_checkpoint", default=lambda: None
)
"""Lets a worker without a shared disk upload the output directory while it is consistent."""

IterationCallback = Callable[[IterationResult, Any], bool]


def run_training_loop(
    trainer: Trainer,
    budget: int,
    output_directory: Path | None,
    callback: IterationCallback,
    *,
    log_metrics: bool = True,
    checkpoint_seconds: float | None = None,
) -> Any:
    """Run iterations until the trainer has finished, and return its result.

    Args:
        trainer: The trainer to run.
        budget: Its total number of steps, which sets the checkpoint interval.
        output_directory: Where to save, and to resume from if it has a checkpoint. With None,
            nothing is saved.
        callback: Called after each iteration with its `IterationResult` and the trainer's result
            so far. It may add to the metrics, before they are logged. Returning False ends the run.
        log_metrics: Write each iteration's metrics to `output_directory`.
        checkpoint_seconds: The longest time between checkpoints, if not `CHECKPOINT_SECONDS`.

    Raises:
        DivergedError: A metric is not finite.
    """
    if output_directory is not None and (output_directory / CHECKPOINT_FILE).exists():
        state, iteration = trainer.restore(*read_arrays(output_directory / CHECKPOINT_FILE))
        # The run may have been killed between writing its checkpoint and writing its model.
        trainer.get_result(state).save(output_directory)
    else:
        state, iteration = trainer.init(), IterationResult(0, {}, finished=False)
    writer = None
    if output_directory is not None:
        seconds = checkpoint_seconds or CHECKPOINT_SECONDS
        writer = _RunWriter(
            trainer, budget, output_directory, iteration.step, seconds, log_metrics=log_metrics
        )
    with _defer_signals() as pending_signals:
        should_stop = iteration.finished
        while not should_stop:
            state, iteration = trainer.run_iteration(state)
            _check_metrics_finite(iteration)
            should_continue = callback(iteration, trainer.get_result(state))
            should_stop = not should_continue or iteration.finished or bool(pending_signals)
            if writer is not None:
                writer.record_iteration(state, iteration, is_last=should_stop)
    return trainer.get_result(state)


class _RunWriter:
    """Logs every iteration's metrics, and writes a checkpoint when one is due."""

    def __init__(
        self,
        trainer: Trainer,
        budget: int,
        output_directory: Path,
        step: int,
        interval_seconds: float,
        *,
        log_metrics: bool,
    ) -> None:
        self._trainer, self._directory, self._logger = trainer, output_directory, None
        self._interval_steps = CHECKPOINT_BUDGET_FRACTION * budget
        self._interval_seconds = interval_seconds
        if log_metrics:
            # Imported lazily, since TensorBoard takes a quarter of a second to import.
            from endorl.storage.metrics import open_metrics_log

            self._logger = open_metrics_log(output_directory, from_step=step)
        self._last_checkpoint = self._last_iteration = step, time.monotonic()

    def record_iteration(self, state: Any, iteration: IterationResult, *, is_last: bool) -> None:
        if self._logger is not None:
            self._logger(iteration.step, iteration.metrics)
        now = iteration.step, time.monotonic()
        # Save now if one more iteration of the same length would exceed an interval.
        steps, seconds = (
            2 * current - previous - saved
            for current, previous, saved in zip(
                now, self._last_iteration, self._last_checkpoint, strict=True
            )
        )
        self._last_iteration = now
        if is_last or steps > self._interval_steps or seconds > self._interval_seconds:
            write_arrays(self._directory / CHECKPOINT_FILE, *self._trainer.snapshot(state))
            self._trainer.get_result(state).save(self._directory)
            self._last_checkpoint = now
            AFTER_CHECKPOINT.get()()


def _check_metrics_finite(iteration: IterationResult) -> None:
    for name, value in iteration.metrics.items():
        if not math.isfinite(value):
            raise DivergedError(
                f"Training diverged: {name} is {value} at step {iteration.step:,}. The last "
                "checkpoint is intact. Lower the learning rate, or scale down very large rewards."
            )


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM until the block exits. A second signal takes effect at once."""
    pending: list[int] = []
    # Only the main thread may set handlers, and an ignored signal must stay ignored.
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        signum: handler
        for signum in ((signal.SIGINT, signal.SIGTERM) if is_main_thread else ())
        if (handler := signal.getsignal(signum)) not in (signal.SIG_IGN, None)
    }

    def restore_handlers() -> None:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)

    def record_signal(signum: int, frame: Any) -> None:
        pending.append(signum)
        restore_handlers()

    for signum in handlers:
        signal.signal(signum, record_signal)
    try:
        yield pending
    finally:
        restore_handlers()
        if pending == [signal.SIGTERM] and handlers[signal.SIGTERM] == signal.SIG_DFL:
            # The default action would skip the clean-up that ends child processes.
            raise SystemExit(128 + signal.SIGTERM)
        for signal_number in pending:
            signal.raise_signal(signal_number)
