"""The generated benchmark problems are reproducible, and their ground truth is right."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))

from problems import FAMILIES, SPLITS, ProblemEnv, generate_log, generate_problem, operations
from problems.plant import clip

# Their roles follow from the optimal gain, so they need no ablation.
LINEAR_FAMILIES = [x for x in FAMILIES if hasattr(FAMILIES[x], "compute_effect")]
ABLATED_FAMILIES = [x for x in operations.FAMILIES | SPLITS["held-out"] if x not in LINEAR_FAMILIES]
# The minimum loss of return, as a fraction of the reference policy's gain over random actions.
MIN_LOSS_FRACTION = 0.03


def sample_actions(plant, seed):
    """One episode of uniform actions, drawn at once because `Space.sample` is slow."""
    rng = np.random.default_rng([seed, 1])
    if plant.choice_count:
        return rng.integers(plant.choice_count, size=plant.horizon).tolist()
    return rng.uniform(-1, 1, (plant.horizon, plant.action_count)).tolist()


def compute_reference_action(plant, values):
    action = plant.compute_action(values)
    return action if plant.choice_count else [clip(x) for x in action]


def record_episode(problem, seed, action_seed=None):
    """The observations under random actions, or without `action_seed` the reference policy."""
    env = ProblemEnv(problem)
    actions = None if action_seed is None else sample_actions(env.plant, action_seed)
    observations, is_done = [env.reset(seed=seed)[0]], False
    while not is_done:
        if actions is None:
            action = compute_reference_action(env.plant, env.measured)
        else:
            action = actions[env.plant.step_index]
        observation, reward, terminated, truncated, _ = env.step(action)
        assert math.isfinite(reward)
        observations.append(observation)
        is_done = terminated or truncated
    assert env.observation_space.contains(observations[-1])
    return np.array(observations)


def evaluate_policy(plant, replacements=None, is_random=False, step_count=3000):
    """The mean return and the visited `values`. The policy reads `replacements[index]` if set."""
    returns, rows, replacements = [], [], replacements or {}
    for episode in range(step_count // plant.horizon):
        rng, random_actions = np.random.default_rng(episode), sample_actions(plant, episode)
        noise = rng.standard_normal((plant.horizon, plant.noise_count)).tolist()
        plant.step_index, plant.terminated = 0, False
        plant.reset(rng)
        returns.append(0.0)
        while plant.step_index < plant.horizon and not plant.terminated:
            rows.append(plant.values)
            if is_random:
                action = random_actions[plant.step_index]
            else:
                values = [replacements.get(index, x) for index, x in enumerate(plant.values)]
                action = compute_reference_action(plant, values)
            plant.step_index += 1
            returns[-1] += plant.step(action, noise[plant.step_index - 1])
    return np.mean(returns), np.array(rows)


def test_the_splits_share_no_family():
    assert len(FAMILIES) == sum(map(len, SPLITS.values()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_seed_determines_the_problem(family):
    first, second, other = (generate_problem(family, seed) for seed in (3, 3, 4))
    assert first.truths == second.truths
    assert np.array_equal(record_episode(first, 0, 0), record_episode(second, 0, 0))
    assert not np.array_equal(record_episode(first, 0, 0), record_episode(other, 0, 0))
    assert generate_log(first, 300)[0].equals(generate_log(second, 300)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_other_actions_change_exactly_the_controllable_signals(family):
    for seed in range(2):
        problem = generate_problem(family, seed)
        assert 8 <= len(problem.names) <= 20
        has_changed = np.zeros(len(problem.names), bool)
        for episode in range(max(2, min(8, 800 // problem.plant.horizon))):
            first, second = (record_episode(problem, episode, x) for x in (None, episode))
            length = min(len(first), len(second))
            has_changed |= (first[:length] != second[:length]).any(0)
        assert has_changed.tolist() == [truth.controllable for truth in problem.truths.values()]


@pytest.mark.parametrize("family", ABLATED_FAMILIES)
def test_replacing_a_needed_signal_by_its_mean_lowers_the_return(family):
    plant = generate_problem(family, 0).plant
    reference_return, rows = evaluate_policy(plant)
    gain_over_random = reference_return - evaluate_policy(plant, is_random=True)[0]
    assert gain_over_random > 0
    groups = {}
    for index, truth in enumerate(plant.signals):
        if truth.role == "needed" or truth.group:
            groups.setdefault(truth.group or truth.label, {})[index] = rows[:, index].mean().item()
    for label, means in groups.items():
        loss = reference_return - evaluate_policy(plant, means)[0]
        assert loss > MIN_LOSS_FRACTION * gain_over_random, label


@pytest.mark.parametrize("family", LINEAR_FAMILIES)
def test_closed_form_effects_match_least_squares(family):
    problem = generate_problem(family, 0)
    frame, _ = generate_log(problem)
    is_transition = np.diff(frame["episode"]) == 0
    edge_count = 0
    for target in problem.names:
        sources = [*problem.names, *problem.action_names]
        effects = {x: effect for x in sources if (effect := problem.compute_effect(x, target))}
        change = np.diff(frame[target])[is_transition]
        for source, expected in effects.items():
            residual_variances = []
            for parents in (effects.keys() - {source}, effects):
                inputs = frame.select(target, *parents).to_numpy()[:-1][is_transition]
                inputs = inputs - inputs.mean(0)
                residual_variances.append(
                    np.var(change - inputs @ np.linalg.lstsq(inputs, change)[0])
                )
            measured = np.sqrt(-np.diff(residual_variances).item()) / change.std()
            assert measured == pytest.approx(expected, abs=0.025)
            edge_count += 1
    assert edge_count >= 4
