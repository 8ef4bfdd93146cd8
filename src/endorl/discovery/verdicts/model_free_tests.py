"""Apply the return test and the advantage test to the signals that the graph test would drop."""

import numpy as np

from endorl.discovery.config import ADVANTAGE_WINDOWS, MAX_JOINT_VARIABLES, MIN_UNIQUE_VARIANCE
from endorl.discovery.design_matrix import split_into_blocks
from endorl.discovery.graph.causal_graph import REWARD, CausalGraph, Status
from endorl.discovery.graph.signal_statistics import compute_unique_variances
from endorl.discovery.graph.structure_learning import Structure
from endorl.discovery.regression.screening import select_strongest_variables
from endorl.discovery.regression.significance import compute_z_threshold
from endorl.discovery.regression.stepwise import Regression, Term
from endorl.discovery.verdicts.advantage_test import (
    compute_score_sums,
    compute_window_returns,
    expand_features,
)
from endorl.discovery.verdicts.return_test import (
    compute_return_z_scores,
    estimate_cumulative_effects,
)


def apply_model_free_tests(structure: Structure) -> None:
    """Add a possible edge for each signal that fails either test, and learn its ancestors.

    A descendant of the state predicts any approximation error, so where a signal may be one, or
    that error may be all of the residual, the minimum effect applies too.
    """
    graph, retained = structure.graph, structure.find_retained()
    candidates = graph.matrix.varies & ~graph.matrix.is_action
    candidates[: len(retained)] &= ~retained
    if not candidates.any():
        return
    # The signals that follow neither the actions nor a retained signal.
    signals = np.arange(len(retained))
    unique = compute_unique_variances(graph.matrix, signals[retained], signals).min(0, initial=1)
    is_unrelated = ~graph.endogenous[: len(retained)] & (unique > 1 - MIN_UNIQUE_VARIANCE)
    targets = structure.list_tested_targets(retained)
    tested = [(x, graph.models[x][0]) for x in targets if graph.models.get(x)]
    for target, model in tested:
        # What only adds to the reward predicts the return, and changes no decision.
        is_additive = model.regression.mark_variables() & (target == REWARD)
        z, threshold = compute_return_z_scores(
            model.regression,
            candidates & ~is_additive,
            graph.is_invariant,
            graph.significance / len(tested),
        )
        is_noisy = model.is_noisy(graph.min_effect)
        for signal in np.flatnonzero(z > threshold).tolist():
            effect = estimate_cumulative_effects(model.regression, signal).max()
            if effect >= graph.min_effect or (is_noisy and is_unrelated[signal]):
                graph.add_edge(signal, target, Status.POSSIBLE, effect, effect / z[signal])
                structure.failed_tests[signal] = "return"
    # The effect is the partial correlation with the policy gradient.
    error = graph.matrix.step_count**-0.5
    failed = {
        signal: score * error
        for signal, score in _run_advantage_test(structure, retained, candidates)
        if score * error >= graph.min_effect or is_unrelated[signal]
    }
    for signal, effect in failed.items():
        graph.add_edge(signal, REWARD, Status.POSSIBLE, effect, error)
        structure.failed_tests[signal] = "advantage"
    structure.learn_ancestors(structure.required)


def _run_advantage_test(
    structure: Structure, retained: np.ndarray, candidates: np.ndarray
) -> list[tuple[int, float]]:
    """Return the signal and the z score of each feature that passes the threshold."""
    graph, matrix = structure.graph, structure.graph.matrix
    state = matrix.get_columns(np.flatnonzero(np.isin(matrix.owner, np.flatnonzero(retained))))
    noise, means = _estimate_action_noise(graph)
    reward = matrix.reward
    if REWARD in graph.models and not structure.ends_early:
        model = graph.models[REWARD][0].regression
        reward = reward - model.sum_terms([not x.reads_any(graph.endogenous) for x in model.terms])
    reward = reward if structure.ends_early else reward - reward.mean()
    returns = compute_window_returns(reward, np.diff(matrix.start_rows, prepend=-1) != 0)
    functions = matrix.get_linear_functions(candidates)
    # The policy's mean is a covariate, since the gradient depends on where it is taken.
    covariates = np.hstack([state.T, means, np.log1p(matrix.age)[:, None]])
    test_count = 2 * len(functions) * noise.shape[1] * len(ADVANTAGE_WINDOWS)
    threshold, failed = compute_z_threshold(graph.significance, test_count), []
    for block in split_into_blocks(functions):
        features = expand_features(matrix.get_bounded_columns(block).T)
        sums = compute_score_sums(noise, returns, features, covariates, matrix.cluster_starts)
        scores = np.abs(sums.compute_z_scores(minimum=threshold)).max(axis=(1, 2))
        signals = np.tile(matrix.owner[block], 2)
        failed += [(int(signals[x]), scores[x]) for x in np.flatnonzero(scores > threshold)]
    return failed


def _estimate_action_noise(graph: CausalGraph) -> tuple[np.ndarray, np.ndarray]:
    """Return each action's noise, and its linear prediction from the signals and its past."""
    matrix, functions = graph.matrix, graph.matrix.action_functions
    previous = matrix.get_columns(functions, 1) * (matrix.age > 0)
    terms = [Term.from_column(matrix, column) for column in previous]
    actions = matrix.get_centred_columns(functions)
    signals = select_strongest_variables(matrix, actions, ~matrix.is_action, MAX_JOINT_VARIABLES)
    terms += graph.library.build_linear_terms(matrix, signals)
    noise = Regression(matrix, actions[0], terms).residualize(actions)
    return noise.T, (actions - noise).T
