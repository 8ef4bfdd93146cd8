"""A controller for a plant: optimised inside fitted models, as far as they support it."""

from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np

from endorl.discovery.result import Relevance
from endorl.networks.controller import ControllerNetwork
from endorl.offline.cloning import clone_controller
from endorl.offline.encoded_log import EncodedLog
from endorl.offline.imitation import correct_nonlinear_law
from endorl.offline.intervals import combine_estimates, estimate_mean
from endorl.offline.outcome import TrainingOutcome, describe_replays
from endorl.offline.pid import create_pid_loops, describe_pid
from endorl.offline.plant_model import PlantModels, PlantStructure, compute_secant_slopes
from endorl.offline.plant_simulation import PlantSimulator, Replay
from endorl.offline.policy_search import PolicySearch, remove_correction
from endorl.offline.results import Estimate, PidSettings
from endorl.offline.reward_model import RewardModel, fit_reward_model
from endorl.offline.transfer_functions import sample_transfer_functions

DEFAULT_UPDATE_COUNT, PID_UPDATE_FRACTION = 400, 0.3
TRAINING_MEMBER_COUNT, SELECTION_MEMBER_COUNT, EVALUATION_MEMBER_COUNT = 64, 16, 24
MIN_HORIZON, MAX_HORIZON, RESPONSE_TIMES_PER_HORIZON = 128, 512, 8
MAX_EVALUATION_ROWS = 8_192
BLEND_FRACTIONS = (1.0, 0.5, 0.2)
"""The candidates lie at these fractions of the way from the logged to an optimised controller."""
LEVEL_GAIN = 0.2
"""Weights on the slowest averages cause steady-state errors, so they are learnt more slowly."""


class PlantEvaluator:
    """Replays the same rows in each of several named ensembles."""

    def __init__(
        self,
        log: EncodedLog,
        rows: np.ndarray,
        ensembles: dict[str, PlantModels],
        reward_model: RewardModel,
    ) -> None:
        self._log, self._rows = log, rows.astype(np.int32)
        self._simulators = {
            name: PlantSimulator(log.encoder, log.device_steps, models, reward_model)
            for name, models in ensembles.items()
        }

    def replay_controller(self, network: ControllerNetwork) -> dict[str, Replay]:
        """Return each ensemble's replays, with axes (row, member, ...)."""
        return {
            name: jax.device_get(_replay_members(simulator, network, self._rows))
            for name, simulator in self._simulators.items()
        }

    def estimate_improvements(self, replays: dict[str, Replay]) -> dict[str, Estimate]:
        """Return each ensemble's estimate."""
        counts, scale = self._log.steps.is_step[self._rows], self._log.reward_scale
        return {
            name: estimate_mean(scale * replay.reward.T, counts, np.random.default_rng(0))
            for name, replay in replays.items()
        }

    def estimate_improvement(self, network: ControllerNetwork) -> Estimate:
        """Return the combined estimate of all ensembles."""
        estimates = self.estimate_improvements(self.replay_controller(network))
        return combine_estimates(estimates.values())


@eqx.filter_jit
def _replay_members(
    simulator: PlantSimulator, network: ControllerNetwork, rows: np.ndarray
) -> Replay:
    members = np.arange(len(simulator.models.weights))
    return simulator.replay_rows(network, rows[:, None], members)


def train_in_models(
    log: EncodedLog, relevance: Relevance, rng: np.random.Generator, notify: Callable[[str], None]
) -> TrainingOutcome:
    """Return the best controller that the models support, or a clone, and its evidence.

    Args:
        log: A plant's log, with a full memory.
        relevance: Says which actions were excited. The others keep their logged controller.
        rng: The source of all randomness.
        notify: Receives the name of each stage.
    """
    network = log.create_network("model", rng)
    clone = remove_correction(network, jax.device_put(clone_controller(log)))
    is_excited = np.array([not x.deficiency for x in relevance.excitation])
    is_free = is_excited[np.asarray(log.encoder.actions.signal)]
    if not is_free.any() or not (structure := PlantStructure(log)).parents:
        return TrainingOutcome(correct_nonlinear_law(log, clone, rng), True, {})
    notify("Optimising the controller inside models of the plant.")
    best, pid, settings = _search_controllers(log, relevance, structure, clone, is_free, rng)
    notify("Estimating the improvement on the held-out rows.")
    row_count = len(log.steps.first)
    held_out = np.arange(log.split_row, row_count)[-MAX_EVALUATION_ROWS:]
    ensembles = _sample_ensembles(structure, row_count, EVALUATION_MEMBER_COUNT, rng)
    reward_model = fit_reward_model(log, np.flatnonzero(log.steps.is_step), rng)
    evaluator = PlantEvaluator(log, held_out, ensembles, reward_model)
    replays, is_clone = evaluator.replay_controller(best), best is clone
    low = combine_estimates(evaluator.estimate_improvements(replays).values()).low
    if is_clone or low < 0:
        clone = correct_nonlinear_law(log, clone, rng)
        # A clone can itself be far worse than the log, if the logged actions were random.
        if is_clone := is_clone or low < evaluator.estimate_improvement(clone).improvement:
            best, replays = clone, evaluator.replay_controller(clone)
    replay = jax.tree.map(lambda x: np.median(x, axis=1), replays["ARX models"])
    return TrainingOutcome(
        best,
        is_clone,
        evaluator.estimate_improvements(replays),
        describe_replays(log, held_out, replay.action, replay.signals),
        settings,
        None if pid is None else evaluator.estimate_improvement(pid),
    )


def _search_controllers(
    log: EncodedLog,
    relevance: Relevance,
    structure: PlantStructure,
    clone: ControllerNetwork,
    is_free: np.ndarray,
    rng: np.random.Generator,
) -> tuple[ControllerNetwork, ControllerNetwork | None, tuple[PidSettings, ...]]:
    """Return the best controller on the training rows, and any PID controller with its settings."""
    ensembles = _sample_ensembles(structure, log.split_row, TRAINING_MEMBER_COUNT, rng)
    models = PlantModels.append_members(*ensembles.values())
    reward_model = fit_reward_model(log, log.training_rows, rng)
    simulator = PlantSimulator(log.encoder, log.device_steps, jax.device_put(models), reward_model)
    search = PolicySearch(simulator, log.training_rows, _select_horizon(log, models), rng)
    update_count = log.config.updates or DEFAULT_UPDATE_COUNT
    # New draws judge the candidates, on as many rows as are held out.
    ensembles = _sample_ensembles(structure, log.split_row, SELECTION_MEMBER_COUNT, rng)
    row_count = min(len(log.steps.first) - log.split_row, MAX_EVALUATION_ROWS)
    selector = PlantEvaluator(log, np.arange(log.split_row)[-row_count:], ensembles, reward_model)
    starts, pid = [clone], None
    settings: tuple[PidSettings, ...] = ()
    if created := create_pid_loops(log, relevance, models, is_free):
        loops, initial = created
        pid_update_count = 1 + int(PID_UPDATE_FRACTION * update_count)
        parameters = search.tune_pid(clone, loops, initial, pid_update_count)
        pid = remove_correction(clone, loops.build_law(parameters, log.encoder, clone.law))
        starts, settings = [clone, pid], describe_pid(log, loops, parameters)
    start = max(starts, key=lambda x: selector.estimate_improvement(x).improvement)
    start = _enable_correction(log, start, is_free)
    if start.is_continuous[is_free].all():
        optimized = search.train_correction(start, update_count)
    else:
        optimized = search.search_law(start, 1 + update_count // 2)
    candidates = [clone]
    for target in (*starts[1:], optimized):
        candidates += [_blend_controllers(clone, target, x) for x in BLEND_FRACTIONS]
    best = max(candidates, key=lambda x: _rank_estimate(selector.estimate_improvement(x)))
    return best, pid, settings


def _sample_ensembles(
    structure: PlantStructure, end_row: int, count: int, rng: np.random.Generator
) -> dict[str, PlantModels]:
    models = structure.sample_models(end_row, count, rng)
    responses = sample_transfer_functions(structure, models, end_row, count, rng)
    return {"ARX models": models, "transfer functions": responses}


def _rank_estimate(estimate: Estimate) -> float:
    """Rank by the middle of the estimate and its lower bound, unless that bound is negative."""
    return (estimate.improvement + estimate.low) / 2 if estimate.low > 0 else estimate.low


def _select_horizon(log: EncodedLog, models: PlantModels) -> int:
    """Return a power of two of rows that is several times the plant's response time."""
    slopes = compute_secant_slopes(
        models.compute_step_responses(log.encoder.action_size, MAX_HORIZON)
    )
    is_output = np.isin(models.states, log.get_columns(log.roles.reward_inputs))
    times = slopes.max(axis=0).argmax(axis=0)[is_output]
    horizon = np.clip(RESPONSE_TIMES_PER_HORIZON * times.max(initial=0), MIN_HORIZON, MAX_HORIZON)
    return 2 ** round(np.log2(horizon))


def _enable_correction(
    log: EncodedLog, network: ControllerNetwork, is_free: np.ndarray
) -> ControllerNetwork:
    """Return `network` with gains under which a correction of unit size is a typical move."""
    features, size = log.features[log.training_rows], log.encoder.action_size
    outputs = np.asarray(network.compute_outputs(features))
    spread = (outputs - network.is_continuous * features[:, :size]).std(axis=0)
    spread = np.where(network.is_continuous, spread, spread.clip(1))
    level_gain = np.ones(log.encoder.size, np.float32)
    level_gain[-log.encoder.band_scale.shape[1] :] = LEVEL_GAIN
    return network.replace_parts(
        input_gain=network.input_gain * level_gain, output_gain=jax.device_put(is_free * spread)
    )


def _blend_controllers(
    clone: ControllerNetwork, optimized: ControllerNetwork, fraction: float
) -> ControllerNetwork:
    law = jax.tree.map(lambda x, y: x + fraction * (y - x), clone.law, optimized.law)
    return optimized.replace_parts(law=law, output_gain=fraction * optimized.output_gain)
