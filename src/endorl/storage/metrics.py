"""Metrics logging to `metrics.jsonl` and to TensorBoard event files."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from endorl.storage.files import make_write_error, wrap_read_errors, write_bytes
from endorl.storage.run_directory import METRICS_FILE, TENSORBOARD_DIRECTORY

MetricsLogger = Callable[[int, dict[str, float]], None]


def open_metrics_log(directory: Path, *, from_step: int) -> MetricsLogger:
    """Discard the metrics logged after `from_step`, and open the log for appending.

    Returns:
        A function that logs the metrics of one step. It ignores empty metrics, and a repetition of
        the last line's step: a checkpoint during a fit precedes the line of its own step.
    """
    path = directory / METRICS_FILE
    # TensorBoard reads files in name order, and discards the steps that a later file repeats.
    events_path = directory / TENSORBOARD_DIRECTORY / f"events.out.tfevents.{time.time_ns()}"
    last_position = _truncate_log(path, from_step)
    try:
        events_path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise make_write_error(events_path.parent, error) from error

    def log_metrics(step: int, metrics: dict[str, float]) -> None:
        nonlocal last_position
        record = {"step": step, **metrics}
        if not metrics or _get_position(record) == last_position:
            return
        last_position = _get_position(record)
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        try:
            with path.open("a", encoding="utf-8") as metrics_file:
                metrics_file.write(json.dumps(record) + "\n")
            with events_path.open("ab") as events_file:
                RecordWriter(events_file).write(event.SerializeToString())
        except OSError as error:
            raise make_write_error(path, error) from error

    return log_metrics


def _get_position(record: dict[str, float]) -> float:
    # The `step` of the command `fit` is constant, so its progress is counted in updates.
    return record.get("update", record["step"])


def _truncate_log(path: Path, last_step: int) -> float | None:
    """Remove the lines after `last_step`, and return the position of the last one that remains."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    # A line without a newline was being written when the run was killed.
    with wrap_read_errors(path):
        entries = [(_get_position(json.loads(x)), x) for x in lines if x.endswith(b"\n")]
        kept = [(position, line) for position, line in entries if position <= last_step]
    write_bytes(path, b"".join(line for _, line in kept))
    return kept[-1][0] if kept else None
