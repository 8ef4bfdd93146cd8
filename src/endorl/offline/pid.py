"""PID control with feed-forward, as a special case of a controller's linear law."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from endorl.core.trajectory import Array
from endorl.discovery.result import Relevance
from endorl.networks.controller import LinearLaw
from endorl.offline.encoded_log import EncodedLog
from endorl.offline.plant_model import PlantModels, compute_secant_slopes
from endorl.offline.results import PidSettings
from endorl.representations.history_features import AVERAGE_RATES, LAG_COUNT, HistoryEncoder

FILTER_INDEX = 1
"""Which of the memory's moving averages filters the derivative and the feed-forward."""
FILTER_RATE = float(AVERAGE_RATES[FILTER_INDEX])
RESPONSE_HORIZON = 512
LOGGED_PAIR_BONUS = 10
"""Added to the logarithm of a response, so that the logged pairing is kept."""


class PidParameters(NamedTuple):
    """The tuned values of each loop, in standardised units and rows."""

    log_gain: Array
    log_integral_time: Array
    log_derivative_time: Array
    target: Array
    """The value at which the output is held, if it has no set point."""
    feed_forward: Array
    """With axes (loop, column)."""


class PidLoops(NamedTuple):
    """Which columns of the memory each loop reads and sets. Each has axes (loop, column)."""

    action: Array
    error: Array
    """The output less any set point."""
    output: Array
    disturbances: Array
    sign: Array
    """Of the plant's gain, for each loop."""

    def build_law(
        self, parameters: PidParameters, encoder: HistoryEncoder, fallback: LinearLaw
    ) -> LinearLaw:
        """Return the law in velocity form. An action without a loop keeps that of `fallback`."""
        rows = np.eye(len(encoder.band_scale), dtype=np.float32)
        change = rows[0] - rows[1]
        # The latest change of the moving average, and the change of that change.
        slope = FILTER_RATE / (1 - FILTER_RATE) * (rows[0] - rows[LAG_COUNT + FILTER_INDEX])
        curvature = FILTER_RATE / (1 - FILTER_RATE) * (change - slope)
        gain = self.sign * jnp.exp(parameters.log_gain)
        integral_gain = gain * jnp.exp(-parameters.log_integral_time)
        derivative_gain = gain * jnp.exp(parameters.log_derivative_time)
        terms = (
            (rows[0], self.action),
            (change, -gain[:, None] * self.error),
            (rows[0], -integral_gain[:, None] * self.error),
            (curvature, -derivative_gain[:, None] * self.output),
            (slope, parameters.feed_forward * self.disturbances),
        )
        weights = sum(depth[:, None] * columns[:, None] for depth, columns in terms)
        has_no_setpoint = (self.error == self.output).all(axis=1)
        placement = self.action[:, : encoder.action_size]
        is_fallback = 1 - placement.sum(axis=0)
        return LinearLaw(
            encoder.convert_weights(weights) @ placement + is_fallback * fallback.weights,
            (integral_gain * parameters.target * has_no_setpoint) @ placement
            + is_fallback * fallback.bias,
        )


def create_pid_loops(
    log: EncodedLog, relevance: Relevance, models: PlantModels, is_free: np.ndarray
) -> tuple[PidLoops, PidParameters] | None:
    """Pair actions with outputs, and return the loops with cautious settings, if there are any.

    Args:
        log: The log.
        relevance: Gives what each logged controller reads.
        models: Give the step responses.
        is_free: Marks the encoded actions that may depart from the logged controller.
    """
    encoder, roles, size = log.encoder, log.roles, log.encoder.action_size
    signals, names = np.asarray(encoder.signals.signal), log.dataset.observations.names
    states = np.asarray(models.states)
    is_output = np.isin(signals[states], list(roles.setpoint_by_output) or roles.reward_inputs)
    outputs = np.flatnonzero(np.where(encoder.signals.is_indicator[states], False, is_output))
    actions = np.flatnonzero(np.where(encoder.actions.is_indicator, False, is_free))
    responses = models.compute_step_responses(size, RESPONSE_HORIZON)[actions][..., outputs]
    slopes: Array = compute_secant_slopes(responses)
    scores: Array = np.log(slopes.max(axis=1) + 1e-12)
    for row, dimension in enumerate(np.asarray(encoder.actions.signal)[actions]):
        reads = relevance.excitation[dimension].reads
        scores[row] += [LOGGED_PAIR_BONUS * (names[x] in reads) for x in signals[states[outputs]]]
    pairs = np.array(scipy.optimize.linear_sum_assignment(scores, maximize=True))
    rows, columns = pairs[:, slopes.max(axis=1)[*pairs] > 0]
    if not len(rows):
        return None
    times = slopes[rows, :, columns].argmax(axis=1)
    sizes, identity = responses[rows, times, columns], np.eye(size + len(signals))
    error_columns = size + states[outputs[columns]]
    is_disturbance: Array = np.ptp(log.steps.signals, axis=0) > 0
    setpoints = log.get_columns([*roles.setpoints, *roles.setpoint_by_output.values()])
    is_disturbance[states] = is_disturbance[setpoints] = False
    loops = PidLoops(
        identity[actions[rows]],
        identity[error_columns],
        np.linalg.inv(encoder.reference).T[error_columns],
        np.tile(np.pad(is_disturbance, (size, 0)), (len(rows), 1)),
        np.sign(sizes),
    )
    parameters = PidParameters(
        np.log(0.4 / np.abs(sizes)),
        np.log(2.0 * times + 4),
        np.log(0.05 * times + 0.1),
        0 * sizes,
        0 * loops.action,
    )
    return jax.tree.map(np.float32, (loops, parameters))


def describe_pid(
    log: EncodedLog, loops: PidLoops, parameters: PidParameters
) -> tuple[PidSettings, ...]:
    """Return the settings of each loop in the log's units."""
    dataset, encoder, size = log.dataset, log.encoder, log.encoder.action_size
    names, settings = dataset.observations.names, []
    signals, _, _, scales = jax.device_get(encoder.signals)
    for index, values in enumerate(zip(*jax.device_get(parameters), strict=True)):
        log_gain, log_integral_time, log_derivative_time, target, feed_forward = values
        action, column = int(loops.action[index].argmax()), int(loops.error[index].argmax()) - size
        output, action_scale = int(signals[column]), float(log.action_units[1][action])
        setpoint = log.roles.setpoint_by_output.get(output)
        target = log.signal_units[0][column] + scales[column] * target
        gains = {
            names[signals[x]]: float(action_scale * feed_forward[size + x] / scales[x])
            for x in np.flatnonzero(loops.disturbances[index, size:])
        }
        settings.append(
            PidSettings(
                dataset.action_names[int(encoder.actions.signal[action])],
                names[output],
                float(target) if setpoint is None else names[setpoint],
                float(loops.sign[index] * math.exp(log_gain) * action_scale / scales[column]),
                math.exp(log_integral_time),
                math.exp(log_derivative_time),
                FILTER_RATE,
                gains,
            )
        )
    return tuple(settings)
