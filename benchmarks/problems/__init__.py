"""Seeded random simulators and logs in which the role of every signal is known.

The modules `tuning`, `applications` and `operations` form the tuning split, which may guide the
design of discovery. `held_out` only measures it: whoever changes discovery should not read that
module, or its error rates no longer predict those on new problems.
"""

from . import applications, held_out, operations, tuning
from .environment import ProblemEnv
from .logs import generate_log
from .problem import Problem

__all__ = ["FAMILIES", "SPLITS", "Problem", "ProblemEnv", "generate_log", "generate_problem"]

SPLITS = {
    "tuning": tuning.FAMILIES | applications.FAMILIES | operations.FAMILIES,
    "held-out": held_out.FAMILIES,
}
FAMILIES = SPLITS["tuning"] | SPLITS["held-out"]


def generate_problem(family, seed):
    return Problem(family, FAMILIES[family], seed)
