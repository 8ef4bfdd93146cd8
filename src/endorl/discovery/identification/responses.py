"""Gains, dead times and step responses, with intervals."""

import numpy as np
import scipy

from endorl.discovery.config import MAX_HISTORY, MAX_RESPONSE_SIGNALS
from endorl.discovery.design_matrix import NEXT, Input
from endorl.discovery.graph.causal_graph import CausalGraph
from endorl.discovery.identification.arx import ArxDesign
from endorl.discovery.identification.curvature import add_curvature
from endorl.discovery.identification.dead_time import estimate_dead_times
from endorl.discovery.identification.linear_model import LinearModel
from endorl.discovery.identification.log_columns import LogColumns
from endorl.discovery.identification.results import Response, Validation, round_significant
from endorl.discovery.identification.validation import validate_model

POINT_COUNT = 48
SETTLING_TOLERANCE = 0.1
"""A response has settled within this fraction of its peak from its gain."""


def estimate_responses(
    graph: CausalGraph,
    design: ArxDesign,
    columns: LogColumns,
    is_source: np.ndarray,
    targets: np.ndarray,
) -> tuple[tuple[Response, ...], tuple[Validation, ...]]:
    """Return the response of each target to each action and disturbance that reaches it.

    Args:
        graph: The edges, and the actions that were excited.
        design: The histories.
        columns: The names and the units.
        is_source: A mask of the excited actions and the disturbances.
        targets: A mask of the signals whose responses can be identified, and matter.
    """
    parents = _select_equations(graph, columns, targets)
    if not parents:
        return (), ()
    model = LinearModel.from_parents(design, parents)
    is_quantity = graph.matrix.category_counts <= 2
    sources = [x for x in model.variables if is_source[x] and is_quantity[x]]
    reaches = [graph.find_descendants(graph.possible, graph.matrix.build_mask(x)) for x in sources]
    pairs = [
        (row, column)
        for column, source in enumerate(sources)
        for row, state in enumerate(model.states)
        if reaches[column][state] and state != source and targets[state] and is_quantity[state]
    ]
    if not pairs:
        return (), ()
    scales = {x: columns.compute_scale(x, design.series[x]) for x in model.variables}
    curved_parents = add_curvature(graph, design, parents)
    local = model if curved_parents == parents else LinearModel.from_parents(design, curved_parents)
    gains, mean_gains = (x.compute_gains(sources) for x in (local, model))
    longest = min(4 * MAX_HISTORY, design.matrix.step_count // 4)
    estimates = local.simulate_steps(sources, longest, np.s_[:1])[0]
    settling = {x: _find_settling_time(estimates[x], gains[0][x]) for x in pairs}
    default = min(design.kernels.shape[1], longest)
    horizons = {x: min(max(2 * (rows or default), 16), longest) for x, rows in settling.items()}
    steps = local.simulate_steps(sources, max(horizons.values()), np.s_[:])
    responses = []
    for row, column in pairs:
        source, target = sources[column], model.states[row]
        scale = scales[target] / scales[source]
        both_gains = scale * np.array([gains, mean_gains])[..., row, column]
        response = _summarize_response(
            columns.names[source],
            columns.names[target],
            both_gains if settling[row, column] else None,
            scale * steps[:, row, column, : horizons[row, column]],
        )
        responses.append(response)
    moved = [x for x in model.states if graph.endogenous[x]]
    horizon = int(np.median(list(horizons.values())))
    validations = validate_model(design, model, columns, moved, horizon)
    return tuple(responses), tuple(
        x for k, x in validations.items() if targets[k] and is_quantity[k]
    )


def _select_equations(
    graph: CausalGraph, columns: LogColumns, targets: np.ndarray
) -> dict[int, list[Input]]:
    """Return the parents of `targets` and of their ancestors, for those that have any."""
    edges = graph.possible
    signals = np.flatnonzero(graph.find_ancestors(edges, [], targets)).tolist()
    parents = {}
    for signal in (x for x in signals if edges[:, x].any()):
        # By parent, the lag of its strongest term.
        inputs = [x for model in graph.get_mean_models(signal)[:1] for x in model.regression.inputs]
        lags = {x.variable: x.lag for x in reversed(inputs) if x.lag > 0}
        # An inner controller answers a change of its set point within the same row.
        if not columns.is_held(signal):
            lags |= dict.fromkeys(graph.design.held_actions, NEXT)
        parents[signal] = [
            Input(x, lags.get(x, 0)) for x in np.flatnonzero(edges[:, signal]).tolist()
        ]
    return parents if len(parents) <= MAX_RESPONSE_SIGNALS else {}


def _find_settling_time(response: np.ndarray, gain: float) -> int | None:
    """Return the rows after which `response` stays near `gain`, or None if it ends elsewhere."""
    is_away = np.abs(response - gain) > SETTLING_TOLERANCE * np.abs(response).max()
    settling_time = int(np.flatnonzero(is_away).max(initial=0)) + 1
    return settling_time if 2 * settling_time <= len(response) else None


def _compute_jackknife_errors(fits: np.ndarray) -> np.ndarray:
    return np.sqrt((len(fits) - 2) * fits[1:].var(axis=0))


def _summarize_response(
    source: str, target: str, gains: np.ndarray | None, steps: np.ndarray
) -> Response:
    """`gains` has axes (at the operating point or over the range, fit), and `steps` (fit, row)."""
    quantile = scipy.special.stdtrit(len(steps) - 2, 0.975)
    gain = gain_low = gain_high = None
    if gains is not None:
        # The interval covers both, since a plant has no one gain if the two differ.
        margins = quantile * _compute_jackknife_errors(gains.T)
        bounds = min(gains[:, 0] - margins), max(gains[:, 0] + margins)
        gain, gain_low, gain_high = round_significant(np.array([gains[0, 0], *bounds]))
    errors = _compute_jackknife_errors(steps)
    # Scaled up, the jackknife's deviations are like those of independent logs.
    samples = steps[0] + np.sqrt(len(steps) - 2) * (steps - steps[0])
    dead_times = estimate_dead_times(samples, errors)
    low, high = np.quantile(dead_times, [0.025, 0.975], method="nearest")
    dead_time = int(dead_times[0])
    # The start is sampled more densely, to show the dead time.
    rows = np.unique(np.linspace(0, (len(errors) - 1) ** 0.5, POINT_COUNT) ** 2 // 1).astype(int)
    curves = ((steps[0] + sign * quantile * errors)[rows] for sign in (0, -1, 1))
    scale = np.abs(steps[0]).max()
    return Response(
        source,
        target,
        gain,
        gain_low,
        gain_high,
        dead_time,
        min(int(low), dead_time),
        max(int(high), dead_time),
        tuple(rows.tolist()),
        *(round_significant(x, scale) for x in curves),
    )
