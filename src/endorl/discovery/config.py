"""Every constant that steers a verdict. Nothing here loads JAX, so `--help` stays quick."""

from typing import Annotated

from msgspec import Meta

from endorl.core.validation import BaseConfig, PositiveUnitFloat

# What counts as evidence.
CLUSTER_COUNT = 64
"""Standard errors treat this many consecutive blocks of steps as independent."""
MIN_STEPS = 1_000
"""With fewer steps, those blocks are too short to be independent, and nothing is judged."""
MIN_INDEPENDENT_VALUES = 10
"""A signal or an action with fewer independent values is not a sample of its range."""
MIN_PERSISTENCE = 0.5
"""An edge whose effect falls below this fraction under a stricter adjustment was bias."""
MIN_UNIQUE_VARIANCE = 0.05
"""A variable with a smaller fraction of its variance left, given its predictors, is collinear."""
MAX_MISSING_FRACTION = 0.2
"""Beyond this, an effect could be confined to the rows in which the signal is missing."""
MIN_EVENT_PRECISION = 0.25
"""A signal accounts for rare events if they occur at this fraction of its extreme values."""
SETTLING_STEPS = 64
"""A controllable signal with a longer time constant has not shown the range that it can reach."""
STRATUM_QUANTILES = (0.01, 2 / 3, 0.99)
"""A target is also searched between the outer quantiles, without its outliers, and the reward
between the upper two, where a good policy stays."""
MAX_OUTLIER_FRACTION = 0.1
"""If fewer of the steps carry the reward's residual, those steps are searched by themselves."""
MIN_EVENT_RATE = 3e-5
"""The rarest event, per step, that `discover` must have had the chance to see before it drops a
signal. By the rule of three, that takes 3 / MIN_EVENT_RATE steps."""
ADVANTAGE_CLUSTER_STEPS = 32
"""During training, the advantage test treats blocks of this many steps as independent."""
DIFFERENCE_STEPS = 8
"""In a log, an edge must also hold between changes over this many rows, which a drift lacks."""
BOUNDARY_FRACTION = 0.3
"""The steps nearest a switching rule's boundary, whose misfit is no excitation of the action."""
REPLAY_WINDOW = 8
"""A repeat of this many consecutive values, all different, is a replay and no coincidence."""
EXACT_FIT = 1e-10
"""A smaller fraction of a variance is the rounding error of float32."""
DOMINANCE_RATIO = 4.0
"""In a plant, an edge that is this many times weaker than a path that explains it as a second
sensor of the same state only filters noise."""
TEST_POWER = 0.9
"""The probability that a planned plant test detects an effect of the minimum size."""

# The model class, and the computation that a search may spend. These bound the power of the
# tests, and not their error rates.
KNOT_QUANTILES = (0.02, 0.12, 0.3, 0.5, 0.7, 0.88, 0.98)
"""Of each variable's linear spline."""
MAX_CATEGORIES = 16
"""A categorical signal with more levels is not tested level by level, and never dropped."""
MAX_TERMS = 48
"""Nonlinear terms in one model. Beyond it, only variables that are new to the model enter."""
SHORTLIST_SIZE = 24
"""Terms that pass from a screen to the exact test, and terms that a screen multiplies by."""
MAX_JOINT_VARIABLES = 512
"""The most variables in a regression on all of them at once, or in a screen of all their pairs.
Among more, a screen whose cost is linear selects this many."""
WORKING_SET_SIZE = 64
"""Among more than MAX_JOINT_VARIABLES, a search exhausts this many before it screens them all."""
MATCHED_DIMENSIONS, NEIGHBOUR_COUNT = 6, 3
"""Steps are matched on this many inputs, with this many neighbours each."""
ADVANTAGE_WINDOWS = ((0, 1), (0, 4), (0, 16), (0, 64), (4, 16), (16, 32), (32, 64))
"""The advantage test's returns, as half-open ranges of steps after the action. Those that start
late detect a delayed effect without the noise of the steps before it."""
ROWS_PER_COVARIATE = 8
"""The advantage test, and an ARX model, have at most one regressor for this many rows."""
SAMPLE_ROW_COUNTS = (12_288, 65_536)
"""A simulator's steps are sampled down to the first, and to the second if that lacks the power."""
MIN_SAMPLE_ROWS = 4_608
"""However many the signals, this many rows are analysed: a default exploration with its resets."""
MIN_HISTORY, MAX_HISTORY, ROWS_PER_LAG = 8, 1_024, 32
"""A plant's models read between these numbers of rows, and need this many steps for each."""
DENSE_LAG_COUNT, LAG_GROWTH = 16, 1.4
"""Each of the first lags has a weight of its own. Later weights are this factor apart."""
JACKKNIFE_BLOCK_COUNT = 24
"""The intervals of responses, and their validation, leave out each of this many blocks of time."""
MAX_RESPONSE_SIGNALS = 48
"""The most signals in the one model from which the responses come."""


class DiscoveryConfig(BaseConfig):
    """The two statistical settings that users choose."""

    significance: Annotated[float, Meta(ge=1e-12, le=0.5)] = 0.01
    """The error rate of each family of tests. Every z threshold follows from it."""
    min_effect: PositiveUnitFloat = 0.15
    """A drop needs tests that would have detected an effect of this size."""
