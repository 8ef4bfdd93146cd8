"""Write an ONNX file after verifying its outputs in onnxruntime."""

import warnings
from pathlib import Path

import numpy as np
import onnxruntime

from endorl.agent import Agent
from endorl.core.actions import ActionLayout
from endorl.core.errors import EndorlError, OutOfRangeWarning
from endorl.onnx_export.graphs import convert_to_onnx
from endorl.storage.files import write_bytes
from endorl.world_model.world_model import WorldModel

TEST_STEPS, BATCH_SIZE = 8, 16
TOLERANCE = 1e-4


def export_onnx(result: Agent | WorldModel, path: Path) -> float:
    """Write an agent's policy or a world model's encoder to `path`.

    Returns:
        The largest absolute error on sampled inputs. An action's error is divided by half of its
        range, if that exceeds 1.

    Raises:
        EndorlError: If the network is unsupported, or the error exceeds `TOLERANCE`.
    """
    content, rng = convert_to_onnx(result).SerializeToString(), np.random.default_rng(0)
    if isinstance(result, Agent):
        error = _measure_policy_error(result, content, rng)
    else:
        error = _measure_encoder_error(result, content, rng)
    if not error <= TOLERANCE:
        raise EndorlError(
            f"The ONNX graph differs from the original by {error:.2g} (tolerance {TOLERANCE:g}), "
            f"so {path} was not written."
        )
    write_bytes(path, content)
    return error


def _run_steps(content: bytes, inputs_by_step: list[list[np.ndarray]]) -> np.ndarray:
    """Return the ONNX model's flattened outputs at each step. A state starts as zeros."""
    outputs = []
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        shapes = {x.name: x.shape[1:] for x in session.get_inputs()}
        state = [np.zeros((BATCH_SIZE, *shapes["state"]), np.float32)] if "state" in shapes else []
        for inputs in inputs_by_step:
            results = session.run(None, dict(zip(shapes, [*inputs, *state], strict=True)))
            state = [results.pop()] if state else []
            outputs.append(np.hstack([x.reshape(BATCH_SIZE, -1) for x in results]))
    except Exception as error:  # Its exceptions share no other base class.
        raise EndorlError(f"onnxruntime cannot run this network: {error}") from error
    return np.array(outputs, float)


def _sample_observations(result: Agent | WorldModel, rng: np.random.Generator) -> np.ndarray:
    """Sample (step, env, signal) values with the scale and step size of the training data."""
    model = result.model if isinstance(result, Agent) else result
    if model is not None and model.segment is not None:
        return rng.choice(model.segment.obs, (TEST_STEPS, BATCH_SIZE))
    if model is not None:
        layout, moments = model.observations, model.normalizer.signals.moments
        step_scale = min(1.0, float(model.normalizer.delta_std.min()))
    else:
        assert isinstance(result, Agent)
        layout, moments, step_scale = result.relevance.observations, result.selection.moments, 1.0
    noise = rng.standard_normal((TEST_STEPS, BATCH_SIZE, len(layout.names)))
    rows = np.asarray(moments.mean) + np.asarray(moments.scale) * (noise[0] + step_scale * noise)
    category_counts = np.array(layout.levels)
    categories = rng.integers(category_counts.clip(1), size=noise.shape)
    return np.where(category_counts > 0, categories, rows)


def _measure_policy_error(agent: Agent, content: bytes, rng: np.random.Generator) -> float:
    layout, actions = agent.relevance.observations, agent.actions
    interface, state, inputs, expected = agent.table_interface, None, [], []
    for rows in _sample_observations(agent, rng):
        if layout.mask_size:
            # Every dimension must allow a category.
            allowed = actions.mask_offsets + rng.integers(actions.levels) - layout.mask_size
            rows[:, allowed] = 1
        obs = layout.unflatten_rows(rows)
        masks = [rows[:, -layout.mask_size :] > 0] if layout.has_separate_mask else []
        labelled = obs if interface is None else interface.label_observation(obs)
        with warnings.catch_warnings(action="ignore", category=OutOfRangeWarning):
            action, state = agent.predict(labelled, state, np.zeros(BATCH_SIZE, bool), True, *masks)
        if interface is not None:
            obs = interface.encode_observation(labelled)
            action = interface.decode_action(interface.encode_action(action))
        inputs.append([*(part.get_leaf(obs) for part in layout.parts), *masks])
        expected.append(actions.flatten(action, (BATCH_SIZE,)))
    low, high = (actions.to_env(np.full(actions.size, x)).astype(float).ravel() for x in (-1, 1))
    errors = np.abs(_run_steps(content, inputs) - expected)
    return float(np.max(errors / np.maximum((high - low) / 2, 1)))


def _measure_encoder_error(model: WorldModel, content: bytes, rng: np.random.Generator) -> float:
    layout, rows = model.observations, _sample_observations(model, rng)
    actions = np.array([_sample_actions(model.actions, rng) for _ in rows])
    expected = [
        model.encode_codes(layout.unflatten_rows(rows[:, index]), actions[:, index])
        for index in range(BATCH_SIZE)
    ]
    inputs = [
        [*(part.get_leaf(obs) for part in layout.parts), actions[step - 1]]
        for step, obs in enumerate(map(layout.unflatten_rows, rows))
    ]
    errors = np.abs(_run_steps(content, inputs).swapaxes(0, 1) - expected)
    return float(errors.max())


def _sample_actions(actions: ActionLayout, rng: np.random.Generator) -> np.ndarray:
    samples = actions.to_env(rng.uniform(-1, 1, (BATCH_SIZE, actions.size))).reshape(BATCH_SIZE, -1)
    for dimension in np.flatnonzero(actions.levels).tolist():
        samples[:, dimension] = rng.choice(actions.get_category_values(dimension), BATCH_SIZE)
    return samples.reshape(BATCH_SIZE, *actions.shape)
