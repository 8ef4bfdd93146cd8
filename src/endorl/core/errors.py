"""Exception types, and helpers that build their messages."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

# pyproject.toml installs these only before Python 3.15, for which they have no build yet.
PYTHON_314_EXTRAS = {"envpool", "minari", "onnx", "ray"}


class EndorlError(Exception):
    """A problem that the user can fix. The command line prints it and exits with status 2."""


class UsageError(EndorlError, ValueError):
    """A setting, name or space is invalid or unsupported."""


class SimulatorError(EndorlError):
    """The environment raised an exception or returned an invalid value."""


class OutOfRangeWarning(UserWarning):
    """An agent that was trained on a log received a value outside the logged range."""


class StorageError(EndorlError):
    """A run directory or one of its files cannot be read or written."""


class DivergedError(EndorlError):
    """Training produced a value that is not finite."""


def make_missing_extra_error(feature: str, extra: str) -> UsageError:
    """Return the error for a `feature` whose optional dependency group is not installed."""
    prefix = "With SWIG and a C++ compiler, in" if extra == "box2d" else "In"
    if extra in PYTHON_314_EXTRAS and sys.version_info >= (3, 15):
        prefix = "It has no build for this version of Python. With Python 3.14, in"
    return UsageError(
        f"{feature} needs the '{extra}' extra. {prefix} endorl's source directory, run: "
        f'pip install ".[{extra}]"'
    )


def import_extra(module: str, *, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module's name.
        extra: The optional dependency group that provides it.
        feature: What needs it, as the subject of the error message.

    Raises:
        UsageError: The module cannot be imported.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise make_missing_extra_error(feature, extra) from error


@contextmanager
def wrap_simulator_errors(describe_error: Callable[[Exception], str]) -> Iterator[None]:
    """Convert any exception but an `EndorlError` to a `SimulatorError`.

    Args:
        describe_error: Returns the message, given the exception.
    """
    try:
        yield
    except EndorlError:
        raise
    except Exception as error:
        raise SimulatorError(describe_error(error)) from error


def check_choice(subject: str, name: str, choices: Collection[str]) -> None:
    """Raise `UsageError` unless `name` is in `choices`. `subject` says what it names."""
    if name not in choices:
        raise UsageError(
            f"Unknown {subject} '{name}'.{suggest_closest_name(name, choices)} "
            f"Choose from {', '.join(choices)}."
        )


def suggest_closest_name(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `candidates`, or "" if none is similar."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[matches[0]]}'?" if matches else ""
