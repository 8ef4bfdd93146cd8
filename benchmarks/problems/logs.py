"""A problem as a log: a behaviour policy, sensor noise and missing cells."""

import numpy as np
import polars as pl

from .environment import ProblemEnv
from .linear import LinearGaussianPlant
from .plant import clip

ROW_COUNT = 20_000


class BehaviourPolicy:
    """Feedback plus dither in two logs of three, and random held actions in the third."""

    def __init__(self, plant, rng):
        self.plant, self.rng = plant, rng
        self.has_feedback = rng.random() < 2 / 3
        self.dither_std, self.epsilon = rng.uniform(0.25, 0.5), rng.uniform(0.3, 0.6)
        self.redraw_probability = rng.choice([1, 0.5, 0.25])
        self.dither = self._draw_dither()

    def _draw_dither(self):
        plant, rng = self.plant, self.rng
        if plant.choice_count:
            is_random = not self.has_feedback or rng.random() < self.epsilon
            return int(rng.integers(plant.choice_count)) if is_random else None
        if self.has_feedback:
            return rng.normal(0, self.dither_std, plant.action_count).tolist()
        return rng.uniform(-1, 1, plant.action_count).tolist()

    def sample_action(self, values):
        if self.rng.random() < self.redraw_probability:
            self.dither = self._draw_dither()
        if self.plant.choice_count:
            return self.plant.compute_action(values) if self.dither is None else self.dither
        if not self.has_feedback:
            return self.dither
        # Feedback saturates before the dither is added, so that some excitation always remains.
        feedback = self.plant.compute_action(values)
        return [clip(clip(x) + dither) for x, dither in zip(feedback, self.dither, strict=True)]


def draw_missing_mask(rng, row_count, signal_count):
    """No missing cells, scattered ones, or outages of two sensors."""
    mask, pattern = np.zeros((row_count, signal_count), bool), rng.integers(3)
    if pattern == 1:
        mask = rng.random(mask.shape) < rng.uniform(0.001, 0.01)
    elif pattern == 2:
        for column in rng.choice(signal_count, 2, replace=False):
            for start in rng.integers(row_count, size=row_count // 500):
                mask[start : start + rng.integers(5, 40), column] = True
    return mask


def generate_log(problem, row_count=ROW_COUNT):
    """The frame, and the keywords that `discover` needs to read it."""
    rng, plant = np.random.default_rng([*problem.entropy, 1]), problem.plant
    # The closed-form effects assume exact measurements and the plant's own Gaussian policy.
    is_linear = isinstance(plant, LinearGaussianPlant)
    env = ProblemEnv(problem, 0.0 if is_linear else rng.choice([0, 0.01, 0.04]))
    policy = BehaviourPolicy(plant, rng)
    mask = draw_missing_mask(rng, row_count, len(problem.names)) & (not is_linear)

    (observation, _), episode, rows = env.reset(seed=int(rng.integers(2**31))), 0, []
    for _ in range(row_count):
        action = (
            plant.sample_action(env.measured, rng)
            if is_linear
            else policy.sample_action(env.measured)
        )
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((episode, observation, action, reward, terminated))
        observation = next_observation
        if terminated or truncated:
            (observation, _), episode = env.reset(), episode + 1

    episodes, observations, actions, rewards, terminations = map(np.array, zip(*rows, strict=True))
    observations = np.where(mask, np.nan, observations.astype(float))
    columns = {"episode": episodes, **dict(zip(problem.names, observations.T, strict=True))}
    columns |= dict(zip(problem.action_names, actions.reshape(row_count, -1).T, strict=True))
    columns["reward"] = rewards
    keywords = {"action": problem.action_names, "reward": "reward", "episode": "episode"}
    if terminations.any():
        columns["terminated"], keywords["terminated"] = terminations, "terminated"
    return pl.DataFrame(columns, nan_to_null=True), keywords
