"""The learnt graph: each target's models, and the size and status of every edge."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from endorl.discovery.config import MAX_JOINT_VARIABLES, MIN_UNIQUE_VARIANCE, DiscoveryConfig
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.signal_statistics import SignalStatistics
from endorl.discovery.regression.significance import compute_variance_inflation
from endorl.discovery.regression.stepwise import Regression
from endorl.discovery.regression.term_library import SearchSpace, TermLibrary
from endorl.discovery.study_design import StudyDesign
from endorl.maths.graph import find_ancestors, find_descendants

# The outcomes follow the signals among the targets. REWARD is the part that involves actions or
# what they move.
REWARD, TERMINATION, EXOGENOUS_REWARD = -3, -2, -1


class Status(IntEnum):
    """How sure an edge is."""

    ABSENT = 0
    POSSIBLE = 1
    """It passes the threshold for one linear term of each variable."""
    ESTABLISHED = 2
    """It passes the threshold for every term that the search could have selected."""


class ModelKind(Enum):
    """What a model describes."""

    MEAN = auto()
    MEMORYLESS = auto()
    """The mean given current values alone, which is all that a policy without memory reads."""
    OUTLIERS = auto()
    """The residual, at the few steps that carry it."""
    DISPERSION = auto()
    """The magnitude of the residual."""


@dataclass(frozen=True, eq=False)
class Model:
    """One regression of a target."""

    regression: Regression
    reference: np.ndarray
    """Effects are fractions of its standard deviation."""
    space: SearchSpace
    kind: ModelKind = ModelKind.MEAN

    def is_noisy(self, min_effect: float) -> bool:
        """Return whether the residual is large enough to hide an effect of size `min_effect`."""
        return bool(self.regression.residual.std() >= min_effect * self.reference.std())

    def compute_detectable_effect(self, z: float, max_delay: int = 0) -> float:
        """Return the smallest effect whose expected score is `z`, at any lag up to `max_delay`."""
        matrix, residual = self.regression.matrix, self.regression.residual
        # After a gap, an earlier cause may exist and not be recorded.
        count = max(1, np.count_nonzero(matrix.from_episode_start | (matrix.age >= max_delay)))
        variance = residual.var() * compute_variance_inflation(residual, matrix.cluster_starts)
        return z * float(np.sqrt(variance / count) / (self.reference.std() + 1e-150))


class InstrumentTests(NamedTuple):
    """Masks over the variables."""

    is_moved: np.ndarray
    """The signals that clearly respond to an action's excitation, and those actions."""
    is_independent: np.ndarray
    """The signals that varied enough, and follow nothing endogenous even nonlinearly."""


class CausalGraph:
    """Arrays with axes (variable, target), and the models that they come from.

    An effect is the standard deviation that a variable adds to a target beyond the target's other
    parents, as a fraction of the standard deviation of the target's change.

    Attributes:
        screen_level_factor: Scales the level of a test that is run on every signal. Each false
            positive costs a model, so their expected number is bounded.
        is_timing: The edge vanishes among steps of equal age, so it only tells the time.
        endogenous: The actions, and the signals that they may move.
        instrument_tests: In a plant's log, what the actions' excitation shows directly.
        is_replayed: The exogenous signals that repeat one series, up to a sensor's noise.
        is_invariant: The variables that a replay of their seeds reproduced exactly.
        min_event_count: The events needed to detect a signal that is one deviation from its mean
            at them.
        models: By target. The reward's two parts share the models under REWARD.
    """

    def __init__(self, matrix: DesignMatrix, config: DiscoveryConfig, design: StudyDesign) -> None:
        self.matrix, self.design = matrix, design
        self.significance, self.min_effect = config.significance, config.min_effect
        self.screen_level_factor = min(1.0, MAX_JOINT_VARIABLES / matrix.signal_count)
        self.library = TermLibrary(matrix, config.significance)
        self.statistics = SignalStatistics.from_matrix(matrix)
        shape = matrix.variable_count, matrix.signal_count + 3
        self.status = np.zeros(shape, np.int8)
        # Column-major, so that the pages of targets without a model are never allocated.
        self.effect, self.error = np.zeros(shape, order="F"), np.zeros(shape, order="F")
        self.is_timing = np.zeros(shape, bool)
        self.endogenous = matrix.is_action.copy()
        self.instrument_tests: InstrumentTests | None = None
        self.min_event_count = self.library.nonlinear_z**2
        self.is_replayed = self.statistics.is_clock_function.copy()
        self.is_invariant = np.zeros(matrix.variable_count, bool)
        if design.action_invariant is not None:
            self.is_invariant[: matrix.signal_count] = design.action_invariant
        self.models: dict[int, list[Model]] = {}
        self.add_known_edges()

    @property
    def possible(self) -> np.ndarray:
        """Marks the edges that are possible or established."""
        return self.status >= Status.POSSIBLE

    @property
    def established(self) -> np.ndarray:
        """Marks the established edges."""
        return self.status == Status.ESTABLISHED

    def find_descendants(self, edges: np.ndarray, variables: np.ndarray) -> np.ndarray:
        """Return a mask of `variables` and of all that they lead to along `edges`."""
        return find_descendants(self._restrict_to_variables(edges & ~self.is_timing), variables)

    def find_ancestors(
        self, edges: np.ndarray, outcomes: Sequence[int], signals: np.ndarray
    ) -> np.ndarray:
        """Return a mask of `signals`, and of the signals that lead to them or to `outcomes`."""
        count = self.matrix.signal_count
        roots = edges[:, outcomes].any(axis=1)
        roots[:count] |= signals
        return find_ancestors(self._restrict_to_variables(edges), roots)[:count]

    def _restrict_to_variables(self, edges: np.ndarray) -> np.ndarray:
        square = np.zeros((len(edges), len(edges)), bool)
        square[:, : self.matrix.signal_count] = edges[:, : self.matrix.signal_count]
        return square

    def get_mean_models(self, target: int) -> list[Model]:
        """Return the models of the mean of `target`: that of all steps, then those of strata."""
        return [model for model in self.models.get(target, []) if model.kind is ModelKind.MEAN]

    def measure_memory(self, signal: int) -> float:
        """Return the fraction of a change in `signal` that lasts a step, with its parents fixed."""
        if not self.models.get(signal):
            return 1.0
        regression = self.models[signal][0].regression
        is_own = [term.variables == [signal] for term in regression.terms]
        is_product = [signal in x.variables and len(x.variables) > 1 for x in regression.terms]
        value = regression.matrix.get_column(self.matrix.get_linear_functions(signal)[0])
        value = value - value.mean(dtype=float)
        # Without an own term it is an integrator, unless its parents determine its value too.
        is_determined = regression.residualize(value).var() < MIN_UNIQUE_VARIANCE * value.var()
        if is_determined and not any(is_own):
            return 0.0
        slope = regression.sum_terms(is_own) @ value / (value @ value + 1e-30)
        # Products carry a part of the slope, so they are evaluated with another step's value.
        order = np.random.default_rng(0).permutation(len(value))
        swapped = regression.sum_terms_with_swap(is_product, signal, order)
        response, change = regression.sum_terms(is_product) - swapped, value - value[order]
        return 1 + float(slope + response @ change / (change @ change + 1e-30))

    def get_estimate(self, edge: tuple[int, int]) -> tuple[float, float]:
        """Return the effect of the (source, target) `edge`, and its standard error."""
        return self.effect[edge], self.error[edge]

    def add_edge(
        self, source: int, target: int, status: Status, effect: float = 0.0, error: float = 0.0
    ) -> None:
        """Record an edge, unless a surer or larger one is already there."""
        if (status, effect) > (self.status[source, target], self.effect[source, target]):
            self.status[source, target] = status
            self.effect[source, target], self.error[source, target] = effect, error

    def add_known_edges(self) -> None:
        """Make the inputs of a reward's expression its parents. Only their role needs the data."""
        for variable in self.design.reward_inputs:
            status = self.status[variable]
            is_additive = status[EXOGENOUS_REWARD] and not status[REWARD]
            status[EXOGENOUS_REWARD if is_additive else REWARD] = Status.ESTABLISHED

    def group_terms(self, target: int, regression: Regression) -> dict[tuple[int, int], np.ndarray]:
        """Return, for each edge of a model of `target`, a mask of the terms behind it."""
        groups: dict[tuple[int, int], np.ndarray] = {}
        for index, term in enumerate(regression.terms):
            is_exogenous = target == REWARD and not term.reads_any(self.endogenous)
            for variable in term.variables:
                edge = variable, EXOGENOUS_REWARD if is_exogenous else target
                if variable != target:
                    groups.setdefault(edge, np.zeros(len(regression.terms), bool))[index] = True
        return groups
