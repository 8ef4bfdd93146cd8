import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("gymnax")

import gymnax
from gymnax.environments import environment, spaces
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

from endorl.adapters.factory import open_env
from endorl.adapters.gymnax_api import RawSimulator, create_simulator
from endorl.core.errors import SimulatorError, UsageError
from endorl.maths.distributions import create_distribution
from endorl.representations.signal_selection import IdentityRepresentation
from endorl.rollout.collect import Actor, check_trajectory, collect_rollout, reset_rollout
from endorl.rollout.exploration import RandomPolicy
from endorl.training.exploration import select_all_signals


class StepCounter(environment.Environment):
    """Observes the step count and rewards 1, until a truncation at step 2."""

    default_params = environment.EnvParams(max_steps_in_episode=2)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=jnp.int32(0))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return jnp.full(1, time, float), environment.EnvState(time=time), 1.0, False, {}

    def observation_space(self, params):
        return spaces.Box(0, 100, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)


class ScaleWrapper(GymnaxWrapper):
    """Multiplies the observation by 10 and negates the reward."""

    def __init__(self, env, scales_final_observation=True):
        super().__init__(env)
        self.final_scale = 10 if scales_final_observation else 1

    def step(self, key, state, action, params=None):
        obs, state, reward, *flags, info = self._env.step(key, state, action, params)
        info = info | {"final_observation": self.final_scale * info["final_observation"]}
        return 10 * obs, state, -reward, *flags, info


def collect_trajectory(source):
    env = open_env(source, num_envs=1, seed=0)
    policy = RandomPolicy(create_distribution(env.actions))
    noise = np.zeros((5, 1, policy.noise_size), np.float32)
    return env, collect_rollout(
        env,
        Actor(IdentityRepresentation(len(env.observations.names)), policy),
        reset_rollout(env, IdentityRepresentation(len(env.observations.names))),
        noise,
        5,
    )[1]


@pytest.mark.parametrize("outer_wrapper", [GymnaxWrapper, LogWrapper, LegacyStepAPIWrapper])
def test_applies_an_overridden_step_through_other_wrappers(outer_wrapper):
    _, trajectory = collect_trajectory(outer_wrapper(ScaleWrapper(StepCounter())))
    assert trajectory.obs.ravel().tolist() == [0, 10, 20, 0, 10, 20]
    assert trajectory.reward.ravel().tolist() == [-1, -1, 0, -1, -1]
    assert trajectory.truncated.ravel().tolist() == [0, 1, 0, 0, 1]
    assert not trajectory.terminated.any()


def test_never_uses_a_final_observation_that_the_wrapper_did_not_transform():
    with pytest.warns(UserWarning, match="final_observation"):
        _, trajectory = collect_trajectory(
            ScaleWrapper(StepCounter(), scales_final_observation=False)
        )
    assert trajectory.obs.ravel().tolist() == [0, 10, 10, 0, 10, 10]


def test_steps_an_environment_without_overrides_directly():
    for env in (GymnaxWrapper(StepCounter()), gymnax.make("DeepSea-bsuite")[0]):
        assert isinstance(create_simulator(env, env.default_params, 0), RawSimulator)


def test_rejects_a_category_outside_its_space():
    class TwoCategories(StepCounter):
        def observation_space(self, params):
            return spaces.Discrete(2)

    env, trajectory = collect_trajectory(TwoCategories())
    with pytest.raises(SimulatorError, match=r"obs is 2, .* 0 to 1"):
        check_trajectory(env, trajectory, 0)


@pytest.mark.parametrize(
    ("env_id", "keywords", "signal_count"),
    [("Catch-bsuite", {"rows": 6}, 30), ("endorl/DistractedCartPole-v0", {"drifting": 1}, None)],
)
def test_env_kwargs_set_both_params_and_constructor_arguments(env_id, keywords, signal_count):
    keywords = keywords | {"max_steps_in_episode": 1}
    env = open_env(env_id, num_envs=1, seed=0, backend="gymnax", keywords=keywords)
    assert env.step(env.reset()[0], np.zeros((1, 1), np.int32))[1].truncated.all()
    assert signal_count in (None, len(env.observations.names))


def test_names_an_unknown_env_kwarg():
    with pytest.raises(UsageError, match=r"'gravty'.*Did you mean 'gravity'"):
        open_env("CartPole-v1", num_envs=1, seed=0, backend="gymnax", keywords={"gravty": 1})


def test_applies_the_mask_of_a_dict_observation_to_dict_actions():
    class MaskedCounter(StepCounter):
        def add_mask(self, obs, *rest):
            return {"action_mask": jnp.array([0.0, 1.0]), "time": obs}, *rest

        def reset_env(self, key, params):
            return self.add_mask(*super().reset_env(key, params))

        def step_env(self, key, state, action, params):
            obs, state, _, *rest = super().step_env(key, state, action, params)
            return self.add_mask(obs, state, 1.0 * action["valve"], *rest)

        def observation_space(self, params):
            time = super().observation_space(params)
            return spaces.Dict({"action_mask": spaces.Box(0, 1, (2,)), "time": time})

        def action_space(self, params):
            return spaces.Dict({"valve": spaces.Discrete(2)})

    env = open_env(MaskedCounter(), num_envs=1, seed=0)
    selection = select_all_signals(env)
    actor = Actor(selection, RandomPolicy(create_distribution(env.actions, is_masked=True)))
    noise = np.zeros((2, 1, 2), np.float32)
    _, trajectory = collect_rollout(env, actor, reset_rollout(env, selection), noise, 2)
    assert trajectory.reward.ravel().tolist() == [1, 1]
