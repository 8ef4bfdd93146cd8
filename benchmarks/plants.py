"""Logs of random nonlinear plants in which every signal's role is known."""

from typing import NamedTuple

import numpy as np
import polars as pl


class Answers(NamedTuple):
    """The true causal properties of a signal."""

    controllable: bool
    predicts_return: bool
    affects_decision: bool


ROLE_ANSWERS = {
    # A cascade of first-order lags from the valve to the reward.
    "chain": Answers(True, True, True),
    # Multiplies an action, in the dynamics or in the reward.
    "gate": Answers(False, True, True),
    "disturbance": Answers(False, True, True),
    # Drives the disturbance.
    "forecast": Answers(False, True, True),
    "exogenous_reward": Answers(False, True, False),
    "controllable_distractor": Answers(True, False, False),
    "delayed_copy": Answers(True, False, False),
    "noise": Answers(False, False, False),
}
COLUMN_ROLES = {"action": ["valve", "pump"], "reward": "profit", "episode": "batch"}
NONLINEARITIES = (
    np.tanh,
    np.sin,
    lambda x: x,
    lambda x: x / (1 + abs(x)),
    lambda x: np.clip(x, -1, 1),
)


def generate_plant_log(seed, signal_count=33, row_count=20_000, episode_length=200):
    """Return a table of random, partly repeated actions, and each signal's role by column name."""
    rng, episode_count = np.random.default_rng(seed), row_count // episode_length
    counts = {"chain": rng.integers(3, 6), "gate": 1, "disturbance": 1, "forecast": 1}
    counts["exogenous_reward"] = rng.integers(2, 6)
    counts["controllable_distractor"] = rng.integers(2, 5)
    counts["delayed_copy"] = rng.integers(1, 4)
    counts["noise"] = signal_count - sum(counts.values())
    roles = np.repeat(list(counts), list(counts.values()))
    chain, (gate,), (disturbance,), (forecast,), reward_signals, distractors, copies, _ = (
        np.flatnonzero(roles == role) for role in counts
    )
    pole = rng.uniform(0.5, 0.97, signal_count)
    pole[chain] = rng.uniform(0.5, 0.92, len(chain))
    pole[distractors] = rng.uniform(0, 0.9, len(distractors))
    nonlinearity = rng.choice(NONLINEARITIES, signal_count)
    gain = rng.uniform(0.4, 0.9, signal_count)
    parent, delay = rng.choice(chain, signal_count), rng.integers(1, 4, signal_count)
    noise_std, disturbed_signal = rng.choice([0.02, 0.05, 0.1, 0.2]), rng.choice(chain)
    repeat_probability = rng.choice([0, 0.5, 0.8])
    gate_is_in_reward = rng.random() < 0.5
    copy_noise_std = rng.choice([0, noise_std])

    states = rng.standard_normal((episode_length + 1, episode_count, signal_count))
    actions = rng.uniform(-1, 1, (episode_length, episode_count, 2))
    rewards = np.zeros((episode_length, episode_count))
    for t in range(episode_length):
        # Transposed views, so that an index selects one signal in all episodes.
        state, next_state, noise = states[t].T, states[t + 1].T, states[t + 1].T.copy()
        is_repeated = (rng.random((episode_count, 2)) < repeat_probability) & (t > 0)
        actions[t] = np.where(is_repeated, actions[t - 1], actions[t])
        valve, pump = actions[t].T
        states[t + 1] = pole * states[t] + np.sqrt(1 - pole**2) * states[t + 1]
        next_state[disturbance] = (
            0.5 * state[disturbance] + 0.6 * state[forecast] + 0.3 * noise[disturbance]
        )
        gate_value = np.tanh(2 * state[gate])
        drives = [valve * (1 if gate_is_in_reward else 1 + 0.8 * gate_value), *state[chain[:-1]]]
        for i, drive in zip(chain, drives, strict=True):
            forcing = gain[i] * nonlinearity[i](drive)
            if i == disturbed_signal:
                forcing += 0.3 * state[disturbance]
            next_state[i] = pole[i] * state[i] + 0.6 * forcing + noise_std * noise[i]
        for position, i in enumerate(distractors):
            drive = (valve, state[parent[i]], pump)[position % 3]
            next_state[i] = pole[i] * state[i] + nonlinearity[i](drive) + noise_std * noise[i]
        for i in copies:
            delayed = states[max(0, t + 1 - delay[i]), :, parent[i]]
            next_state[i] = delayed + copy_noise_std * noise[i]
        output = state[chain[-1]]
        rewards[t] = -(np.tanh(output / 2 - 0.3) ** 2 if seed % 2 else 0.3 * abs(output - 0.5))
        rewards[t] += (0.3 * gate_value * pump if gate_is_in_reward else 0) - 0.05 * valve**2
        rewards[t] += sum(gain[i] * nonlinearity[i](state[i]) for i in reward_signals)
    rewards += noise_std * rng.standard_normal(rewards.shape)

    signal_indices = {f"x{column}": i for column, i in enumerate(rng.permutation(signal_count))}
    columns = {"batch": np.broadcast_to(np.arange(episode_count), rewards.shape)}
    columns |= {name: states[:-1, :, i] for name, i in signal_indices.items()}
    columns |= {"valve": actions[..., 0], "pump": actions[..., 1], "profit": rewards}
    table = pl.DataFrame({name: values.T.ravel() for name, values in columns.items()})
    return table, {name: str(roles[i]) for name, i in signal_indices.items()}
