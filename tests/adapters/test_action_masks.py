from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from space_envs import CONTINUOUS_ACTIONS, DISCRETE_ACTIONS, MaskedEnv, NestedActionEnv

from endorl.adapters.action_repeat import EnvWrapperConfig
from endorl.adapters.factory import open_env
from endorl.core.action_masks import flatten_mask, replace_masked_actions
from endorl.core.actions import ActionLayout
from endorl.core.errors import SimulatorError, UsageError


def create_source(kind, factory):
    if kind == "factory":
        return lambda: gym.Wrapper(factory())
    if kind == "sb3":
        vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
        return vec_env.VecMonitor(vec_env.DummyVecEnv([factory] * 3))
    # Episodes of different lengths end at different steps.
    factories = [factory, factory, lambda: gym.wrappers.TimeLimit(factory(), 3)]
    return gym.vector.VectorWrapper(SyncVectorEnv(factories, autoreset_mode=kind))


def run_random_actions(source, step_count=12, **options):
    rng = np.random.default_rng(0)
    with closing(open_env(source, num_envs=3, seed=0, **options)) as env:
        _, step = env.reset()
        for _ in range(step_count):
            action = rng.integers(np.maximum(env.actions.levels, 1), size=(3, env.actions.size))
            if env.observations.mask_size:
                action = replace_masked_actions(action, step.obs, env.actions, rng)
            _, step = env.step(None, action)
    return env


KINDS = ["factory", "sb3", *AutoresetMode]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_rows_end_with_the_current_mask(kind, source):
    factory = partial(MaskedEnv, source, spaces.MultiDiscrete([2, 3]))
    env = run_random_actions(create_source(kind, factory))
    assert env.observations.names[2:] == tuple(f"action_mask[{x}]" for x in range(5))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("space", [DISCRETE_ACTIONS, CONTINUOUS_ACTIONS])
def test_nested_actions_belong_to_their_space(kind, space):
    env = run_random_actions(create_source(kind, partial(NestedActionEnv, space)))
    assert env.steps.min() > 0


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 0, 0, 0], "allows no action"),
        ([1, 1, 1], r"has 3 entries; expected shape \(4,\)"),
        ([1, 1, 1, -1], "holds -1"),
        (None, "returned no action mask"),
    ],
)
def test_invalid_mask_raises(mask, message):
    class InvalidMaskEnv(MaskedEnv):
        def sample_mask(self):
            return mask if self.step_count == 2 else super().sample_mask()

    with pytest.raises(SimulatorError, match=message):
        run_random_actions(InvalidMaskEnv)


def test_mask_that_only_step_returns_raises():
    class LateMaskEnv(MaskedEnv):
        def reset(self, **keywords):
            obs, _ = super().reset(**keywords)
            self.mask[:] = 1
            return obs, {}

    with pytest.raises(SimulatorError, match=r"but reset\(\) does not"):
        run_random_actions(LateMaskEnv)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"drop": ("action_mask",)}, "--drop"), ({"control": EnvWrapperConfig(repeat=2)}, "repeat=2")],
)
def test_option_that_bypasses_the_mask_raises(options, message):
    with pytest.raises(UsageError, match=message):
        run_random_actions(MaskedEnv, **options)


def test_masks_can_be_ignored():
    with pytest.raises(SimulatorError, match="is masked"):
        run_random_actions(MaskedEnv, action_masks=False)


def test_mask_detection_adds_no_reset_to_a_factory():
    seeds = []

    class RecordingEnv(NestedActionEnv):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    run_random_actions(partial(RecordingEnv, DISCRETE_ACTIONS), step_count=1)
    assert np.diff(seeds).tolist() == [1, 1]


def test_nested_mask_follows_the_order_of_the_action_space():
    mask = {"panel": ([1, 0, 0, 1], ([1, 1], [0, 0, 1, 0])), "gear": [0, 1, 0]}
    flat = flatten_mask(mask, ActionLayout.from_space(DISCRETE_ACTIONS), UsageError)
    assert flat.tolist() == [0, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0, 1, 0]


def test_mixed_action_space_raises():
    space = spaces.Dict(force=spaces.Box(-1, 1), gear=spaces.Discrete(3))
    with pytest.raises(UsageError, match=r"Box action\.force with the discrete action\.gear"):
        ActionLayout.from_space(space)


@pytest.mark.parametrize(
    ("source", "names", "message"),
    [
        ("CartPole-v1", ("a", "b"), "has 2 names; the observation has 4"),
        ("CartPole-v1", ("a", "b", "a", "c"), "'a' 2 times"),
        ("CartPole-v1", ("a", "b", "", "c"), "empty name"),
        ("FrozenLake-v1", ("a",), "got a Discrete space"),
    ],
)
def test_invalid_names_raise(source, names, message):
    with pytest.raises(UsageError, match=message):
        open_env(source, num_envs=1, seed=0, names=names)
