"""Generated problems on which a needed signal is hard to retain."""

import sys
from functools import partial
from pathlib import Path

import endorl

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from problems import ProblemEnv, generate_log, generate_problem


def get_dropped_roles(problem, names, relevance):
    verdicts = zip(names, relevance.signals, strict=True)
    return {problem.truths[name].role for name, signal in verdicts if signal.verdict == "drop"}


def test_a_rare_penalty_is_retained_beside_a_heavy_tailed_cost():
    problem = generate_problem("market_maker", 108)
    relevance = endorl.discover(partial(ProblemEnv, problem), seed=108, progress=False)
    assert get_dropped_roles(problem, problem.names, relevance) == {"irrelevant"}


def test_a_filter_of_the_actions_does_not_replace_a_stock():
    problem = generate_problem("finite_horizon", 123)
    table, settings = generate_log(problem, 20_000)
    relevance = endorl.discover(table, seed=123, progress=False, **settings)
    names = [signal.name for signal in relevance.signals]
    assert get_dropped_roles(problem, names, relevance) == {"irrelevant"}
