"""Find the signals that matter for decisions, and train agents on those alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from endorl.adapters.visual_distractors import VisuallyDistracted
from endorl.core.errors import EndorlError, OutOfRangeWarning
from endorl.envs.distractor_wrapper import Distracted
from endorl.envs.distractors import TRUTH_KEY, Distraction
from endorl.envs.registry import register_tasks

if TYPE_CHECKING:
    from endorl.api import (
        discover,
        evaluate,
        export,
        fit,
        load,
        reproduce,
        sensitivity,
        sweep,
        train,
    )
    from endorl.experiments.report import write_report

__all__ = [
    "TRUTH_KEY",
    "Distracted",
    "Distraction",
    "EndorlError",
    "OutOfRangeWarning",
    "VisuallyDistracted",
    "discover",
    "evaluate",
    "export",
    "fit",
    "load",
    "reproduce",
    "sensitivity",
    "sweep",
    "train",
    "write_report",
]

register_tasks()


def __getattr__(name: str) -> Any:
    # JAX takes a second to import, which `--help` and `gym.make` should not wait for.
    if name in __all__:
        module = "endorl.experiments.report" if name == "write_report" else "endorl.api"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'endorl' has no attribute {name!r}")
