"""The memory, the replay, the intervals and off-policy DAE, against closed forms."""

import jax
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oven import DEAD_TIME, GAIN, ROLES, control_sluggishly, control_with_dead_band, record_log
from scipy.signal import lfilter

from endorl.config import TrainConfig
from endorl.networks.controller import LinearLaw
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.offline.cloning import clone_controller
from endorl.offline.config import OfflineConfig
from endorl.offline.encoded_log import EncodedLog
from endorl.offline.imitation import correct_nonlinear_law
from endorl.offline.intervals import estimate_mean
from endorl.offline.off_policy_dae import estimate_advantages
from endorl.offline.plant_model import PlantStructure
from endorl.offline.policy_search import remove_correction
from endorl.offline.signal_roles import SignalRoles
from endorl.offline.transfer_functions import sample_transfer_functions
from endorl.representations.history_features import AVERAGE_RATES, FULL_DEPTH, LAG_COUNT
from endorl.training.offline_trainer import load_training_log


def encode_log(table, settings, roles, depth, **offline):
    dataset = load_training_log(table, TrainConfig(**settings))
    reward_model = ExogenousReward.zero(len(dataset.observations.names))
    return EncodedLog.from_dataset(dataset, roles, reward_model, OfflineConfig(**offline), depth)


@pytest.fixture(scope="module")
def oven_log():
    table = record_log(control_sluggishly, 6_000).drop("reward")
    return encode_log(table, ROLES, SignalRoles([0, 1, 3], [0], [3], {0: 3}, [0, 3]), FULL_DEPTH)


def test_the_memory_holds_lags_and_moving_averages_of_the_tracking_error(oven_log):
    error = oven_log.steps.signals[:, 0] - oven_log.steps.signals[:, 2]
    lags = [np.roll(error, lag) for lag in range(LAG_COUNT)]
    averages = [lfilter([rate], [1, rate - 1], error) for rate in AVERAGE_RATES]
    expected = np.transpose([*lags, *averages])
    np.testing.assert_allclose(oven_log.steps.memory[2_000:, :, 1], expected[2_000:], atol=1e-4)


@given(st.integers(0, 2**31))
def test_converted_weights_give_the_same_outputs_from_features(oven_log, seed):
    weights = np.random.default_rng(seed).standard_normal((2, *oven_log.encoder.band_scale.shape))
    expected = np.einsum("odc,rdc->ro", weights, oven_log.steps.memory[-50:])
    actual = oven_log.features[-50:] @ oven_log.encoder.convert_weights(weights)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_the_clone_of_a_pi_controller_repeats_its_held_out_actions(oven_log):
    network = oven_log.create_network("model", np.random.default_rng(0))
    clone, rows = remove_correction(network, clone_controller(oven_log)), oven_log.held_out_rows
    errors = clone.compute_outputs(oven_log.features[rows]) - oven_log.steps.action[rows]
    assert np.abs(errors).max() * oven_log.action_units[1] < 0.005


def test_the_clone_of_a_dead_band_gets_a_correction():
    table = record_log(control_with_dead_band, 4_000).drop("reward")
    log = encode_log(table, ROLES, SignalRoles([0, 3], [0], [3], {0: 3}, [0, 3]), FULL_DEPTH)
    rng, rows = np.random.default_rng(0), log.held_out_rows
    linear = remove_correction(log.create_network("model", rng), clone_controller(log))
    errors = [
        np.abs(x.select_action(log.features[rows]) - log.steps.action[rows]).mean()
        for x in (linear, correct_nonlinear_law(log, linear, rng))
    ]
    assert errors[1] < errors[0] / 2


def test_both_model_classes_recover_the_step_response(oven_log):
    structure, rng = PlantStructure(oven_log), np.random.default_rng(0)
    arx = structure.sample_models(oven_log.split_row, 2, rng)
    expected = GAIN * (1 - 0.9 ** (np.arange(1, 61) - DEAD_TIME).clip(0))
    for models in (arx, sample_transfer_functions(structure, arx, oven_log.split_row, 2, rng)):
        response = models.compute_step_responses(1, 60)[0, :, 0]
        response = response * oven_log.signal_units[1][0] / oven_log.action_units[1]
        np.testing.assert_allclose(response, expected, atol=0.05)


def test_a_diverging_first_estimate_gives_finite_transfer_functions(oven_log):
    structure, rng = PlantStructure(oven_log), np.random.default_rng(0)
    arx = structure.sample_models(oven_log.split_row, 2, rng)
    unstable = arx._replace(weights=3 * arx.weights)
    models = sample_transfer_functions(structure, unstable, oven_log.split_row, 2, rng)
    assert np.isfinite(models.weights).all()


def test_the_interval_covers_the_mean_of_noisy_rows_and_members():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(300):
        rows = lfilter([0.3], [1, -0.9], rng.standard_normal(2_000))
        members = 0.05 * (rng.standard_normal() + rng.standard_normal((24, 1)))
        estimate = estimate_mean(1 + rows + members, np.ones(2_000), rng)
        covered_count += estimate.low < 1 < estimate.high
    assert 0.92 <= covered_count / 300 <= 0.995


def test_off_policy_dae_finds_the_gain_of_a_constant_action():
    # x' = x / 2 + u and the reward is x, so raising u by 0.5 gains gamma / (2 - gamma) a step.
    rng, gamma = np.random.default_rng(0), 0.9
    action = rng.uniform(-1, 1, 4_000)
    state = lfilter([0, 1], [1, -0.5], action)
    table = pl.DataFrame({"x": state, "u": action})
    roles = SignalRoles([0], [0], [], {}, [0])
    log = encode_log(table, {"action": "u", "reward": "1 * x"}, roles, 1, gamma=gamma)
    network, (offset, scale) = log.create_network("model", rng), log.action_units
    law = jax.device_put(LinearLaw(0 * network.law.weights, np.float32((0.5 - offset) / scale)))
    surprise, rows = np.zeros((len(state), 1), np.float32), log.training_rows
    advantages = estimate_advantages(log, remove_correction(network, law), surprise, rows, 600, rng)
    expected = (0.5 - action[log.held_out_rows].mean()) * gamma / (1 - gamma / 2)
    assert -advantages[log.held_out_rows].mean() == pytest.approx(expected, rel=0.1)
