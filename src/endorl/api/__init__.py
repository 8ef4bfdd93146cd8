"""The public functions. Their keyword arguments mirror the command-line flags."""

from endorl.api.experiments import reproduce, sweep
from endorl.api.inference import evaluate, export, load, sensitivity
from endorl.api.training import discover, fit, train

__all__ = [
    "discover",
    "evaluate",
    "export",
    "fit",
    "load",
    "reproduce",
    "sensitivity",
    "sweep",
    "train",
]
