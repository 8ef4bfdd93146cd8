"""One random problem: a plant, its distractors, and the units and order of its signals."""

import zlib

import numpy as np

from .distractors import draw_follower, draw_processes
from .plant import Truth

TERMINATION = "termination"
ALL_ACTIONS = "the action"


class Problem:
    """Internal order is plant, followers, processes. `order` maps it to that of `names`."""

    def __init__(self, family, plant_class, seed):
        self.entropy = [zlib.crc32(family.encode()), seed]
        rng = np.random.default_rng(self.entropy)
        self.plant = plant = plant_class(rng)
        self.followers = [draw_follower(rng, plant) for _ in range(rng.integers(1, 4))]
        truths = [*plant.signals, *(follower.truth for follower in self.followers)]
        self.processes = draw_processes(rng, plant, max(3, rng.integers(8, 21) - len(truths)))
        process_indices = [None] * len(truths)
        for index, process in enumerate(self.processes):
            truths += [Truth(process.label, "irrelevant")] * process.width
            process_indices += [index] * process.width

        count = len(truths)
        self.order = rng.permutation(count)
        self.scales = 10 ** rng.uniform(-2, 3, count) * rng.choice([1, 1, 1, -1], count)
        self.offsets = self.scales * rng.choice([0, 3, 100], count) * rng.standard_normal(count)
        self.reward_scale = float(10 ** rng.uniform(-1, 1))
        # Neutral names, so that discovery cannot infer a role from one.
        self.names = [f"x{index}" for index in range(count)]
        self.action_names = [f"u{index}" for index in range(plant.action_count)]
        named_indices = list(zip(self.names, self.order, strict=True))
        self.truths = {name: truths[index] for name, index in named_indices}
        self._process_indices = {name: process_indices[index] for name, index in named_indices}

    def has_zero_effect(self, source, target):
        """Whether `source` is an exogenous distractor that is independent of `target`."""
        index = self._process_indices.get(source)
        if index is None:
            return False
        if target in self._process_indices:
            return self._process_indices[target] != index
        return target == TERMINATION or not self.processes[index].reward_weight

    def compute_effect(self, source, target):
        """The population effect of a direct cause in a linear-Gaussian log, otherwise None."""
        if not hasattr(self.plant, "compute_effect"):
            return None
        state_count = len(self.plant.signals)
        states = {
            name: index
            for name, index in zip(self.names, self.order, strict=True)
            if index < state_count
        }
        actions = {name: state_count + index for index, name in enumerate(self.action_names)}
        sources = {name: [index] for name, index in (states | actions).items()}
        sources[ALL_ACTIONS] = list(actions.values())
        if source not in sources or target not in states or source == target:
            return None
        return self.plant.compute_effect(sources[source], states[target]) or None
