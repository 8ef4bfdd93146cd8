"""A progress bar with the return and the remaining time, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from endorl.core.protocols import IterationResult
from endorl.report.terminal import escape_text, make_console

PIPED_LINE_COUNT = 10

TrialCallback = Callable[[int, str], None]
"""Receives the number of trials that have ended, and a description of the latest."""


@contextmanager
def show_progress(total: int, *, enabled: bool) -> Iterator[Callable[[IterationResult], None]]:
    """Show a live bar, or about `PIPED_LINE_COUNT` lines if standard error is not a terminal.

    Args:
        total: The step count at which the bar is full.
        enabled: If False, print nothing.

    Yields:
        The callback to call after each iteration.
    """
    console = make_console(stderr=True)
    console.quiet = not enabled
    live = enabled and (console.is_terminal or console.is_jupyter)
    description_column = TextColumn("{task.description}")
    columns = BarColumn(), MofNCompleteColumn(), description_column, TimeRemainingColumn()
    # The user's own prints must stay on standard output.
    with Progress(*columns, console=console, disable=not live, redirect_stdout=False) as progress:
        task = progress.add_task("", total=total)

        def update_progress(result: IterationResult) -> None:
            for message in result.notes:
                console.print(escape_text(message), soft_wrap=True)
            printed_count = int(progress.tasks[0].completed) * PIPED_LINE_COUNT // total
            if not progress.tasks[0].completed:
                # Exclude the steps from before a resume from the speed estimate.
                progress.reset(task, completed=result.step)
            description = _format_metrics(result.metrics)
            progress.update(task, completed=result.step, description=description)
            is_line_due = result.finished or result.step * PIPED_LINE_COUNT // total > printed_count
            if not live and result.metrics and is_line_due:
                seconds = progress.tasks[0].time_remaining or 0
                console.print(f"{result.step:,}/{total:,}  {description}  {seconds:.0f} s left")

        yield update_progress


@contextmanager
def show_trial_progress(total: int, *, enabled: bool) -> Iterator[TrialCallback]:
    """Show a bar that counts trials, and print a line for each.

    Args:
        total: The number of trials.
        enabled: If False, print nothing.

    Yields:
        The callback to call after each trial.
    """
    with show_progress(total, enabled=enabled) as update_progress:
        yield lambda count, label: update_progress(
            IterationResult(count, {}, count == total, (f"{count}/{total}: {label}",))
        )


def _format_metrics(metrics: dict[str, float]) -> str:
    """Format the return, or the reward per step until an episode has ended."""
    name = "return" if "return" in metrics else "reward"
    if name not in metrics:
        return f"reward loss {metrics['reward_loss']:.3g}" if "reward_loss" in metrics else ""
    raw, net = metrics[name], metrics[f"net_{name}"]
    text = f"{name} {raw:.4g}" + (f", net {net:.4g}" if net != raw else "")
    return f"{text}, evaluation {metrics['eval_return']:.4g}" if "eval_return" in metrics else text
