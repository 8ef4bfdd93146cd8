"""The analysis that all transitions share, and its entry point for a simulator.

The analysis is `learn_structure` and then `classify_signals`. Neither knows the source of
the steps. `observational/pipeline.py` calls the same two, with the checks of a log around them.
"""

from collections.abc import Sequence

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.memory import check_memory_limit
from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Trajectory
from endorl.discovery.config import (
    MAX_JOINT_VARIABLES,
    MIN_SAMPLE_ROWS,
    MIN_STEPS,
    SAMPLE_ROW_COUNTS,
    DiscoveryConfig,
)
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.causal_graph import CausalGraph
from endorl.discovery.graph.structure_learning import (
    DynamicsLearner,
    StepwiseDynamics,
    Structure,
    has_early_termination,
    learn_graph,
)
from endorl.discovery.result import Relevance
from endorl.discovery.study_design import StudyDesign
from endorl.discovery.transitions import Transitions
from endorl.discovery.verdicts.classification import SignalClassifier
from endorl.discovery.verdicts.model_free_tests import apply_model_free_tests
from endorl.networks.exogenous_reward import ExogenousReward

MAX_SIGNALS = 4_096
MAX_VALUE_COUNT = 10_000_000
BYTES_PER_STEP = 6_000
BYTES_PER_VALUE = 70
BYTES_PER_JOINT_VALUE = 130
"""In addition, for up to MAX_JOINT_VARIABLES signals."""
BYTES_PER_RECORDED_VALUE = 24


def check_discovery_size(
    observations: ObservationLayout, step_count: int, analysed_count: int | None = None
) -> None:
    """Raise `UsageError` for images, too many signals, or more steps than memory holds.

    Args:
        observations: The layout of the signals.
        step_count: The number of steps that are held.
        analysed_count: The number that are analysed, if not a simulator's sample of them.
    """
    signal_count = len(observations.names)
    if observations.has_image:
        raise UsageError(
            "The observation holds an image, and pixels are not signals. Use fit or train, which "
            "learn a state from it, or remove it with a wrapper."
        )
    if signal_count > MAX_SIGNALS:
        raise UsageError(
            f"The observation has {signal_count:,} signals, and discovery takes up to "
            f"{MAX_SIGNALS:,}. Reduce the observation with a wrapper or --ignore, or train with "
            "--state all."
        )
    analysed_count = analysed_count or min(step_count, _get_row_limits(signal_count)[-1])
    size = analysed_count * (BYTES_PER_STEP + BYTES_PER_VALUE * signal_count)
    size += analysed_count * BYTES_PER_JOINT_VALUE * min(signal_count, MAX_JOINT_VARIABLES)
    size += step_count * signal_count * BYTES_PER_RECORDED_VALUE
    check_memory_limit(
        size, f"Discovery on {step_count:,} steps", "Lower --steps, or a log's --max-rows."
    )


def _get_row_limits(signal_count: int) -> list[int]:
    max_row_count = max(MIN_SAMPLE_ROWS, MAX_VALUE_COUNT // signal_count)
    return sorted({min(row_count, max_row_count) for row_count in SAMPLE_ROW_COUNTS})


def discover_signals(
    recordings: Sequence[Sequence[Trajectory]],
    actions: ActionLayout,
    prior: Relevance,
    config: DiscoveryConfig,
    *,
    action_invariant: np.ndarray | None = None,
) -> Relevance:
    """Judge every signal of a simulator.

    Args:
        recordings: Each is a sequence of consecutive rollouts, the random exploration first.
        actions: The layout of the actions.
        prior: Its `keep` signals stay kept, with their causes, and its `ends_early` stays true.
        config: The significance level and the minimum effect.
        action_invariant: Marks the signals that a replay under other actions reproduced exactly.

    Returns:
        The verdicts, and the model of the exogenous reward.
    """
    names, is_excited = ["the action"] * actions.size, np.ones(actions.size, bool)
    names = list(actions.names) if actions.parts else names
    design = StudyDesign(names, is_excited, action_invariant=action_invariant)
    step_count = sum(int(piece.valid.sum()) for pieces in recordings for piece in pieces)
    for row_limit in _get_row_limits(len(prior.signals)):
        transitions = Transitions.from_recordings(recordings, actions, row_limit)
        matrix = DesignMatrix(transitions, [*prior.observations.levels, *actions.levels])
        relevance = classify_signals(learn_structure(matrix, prior, config, design), prior)
        if 2 * relevance.steps > step_count or not any(x.idle for x in relevance.signals):
            break
    return relevance


def learn_structure(
    matrix: DesignMatrix,
    prior: Relevance,
    config: DiscoveryConfig,
    design: StudyDesign,
    dynamics: DynamicsLearner | None = None,
) -> Structure:
    """Run the graph test, the return test and the advantage test.

    Args:
        matrix: The steps.
        prior: As for `discover_signals`.
        config: The significance level and the minimum effect.
        design: How the steps were collected.
        dynamics: The learner of each signal's parents, by default `StepwiseDynamics`.

    Returns:
        The graph, which is not learnt if the steps are too few or no action was excited.
    """
    structure = Structure(
        CausalGraph(matrix, config, design),
        [*prior.observations.names, "the reward", "termination", "the reward"],
        prior.get_verdict_mask("keep"),
        prior.ends_early or has_early_termination(matrix),
        ExogenousReward.zero(matrix.signal_count),
        dynamics or StepwiseDynamics(),
    )
    if matrix.has_next.sum() >= MIN_STEPS and design.excited_actions.any():
        learn_graph(structure)
        apply_model_free_tests(structure)
    return structure


def classify_signals(structure: Structure, prior: Relevance) -> Relevance:
    """Return the verdicts that `structure` supports. `prior` is the one that it was learnt with."""
    matrix, ends_early = structure.graph.matrix, structure.ends_early
    classifier = SignalClassifier(structure, prior)
    signals = tuple(map(classifier.classify_signal, range(matrix.signal_count)))

    # Subtracting is sound only if actions can neither end the episode nor move what is subtracted.
    exogenous = structure.exogenous_reward
    inputs = np.flatnonzero(exogenous.input_mask.reshape(2, -1).any(axis=0))
    if ends_early or any(signals[index].controllable is not False for index in inputs):
        exogenous = ExogenousReward.zero(matrix.signal_count)
    fraction = 0.0
    if not exogenous.is_zero:
        fraction = matrix.evaluate_on_transitions(exogenous).var() / matrix.reward.var()
    final_ages = matrix.age[matrix.terminated & matrix.from_episode_start]
    return Relevance(
        signals,
        prior.observations,
        exogenous,
        round(min(float(fraction), 1.0), 4),
        ends_early,
        matrix.step_count,
        tuple(classifier.collect_links()),
        time_limit=int(final_ages[0]) + 1 if len(final_ages) and not ends_early else None,
    )
