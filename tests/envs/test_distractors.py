import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import endorl
from endorl.core.actions import ActionLayout
from endorl.envs.distractors import FORECAST_LEAD_STEPS, Distraction, Distractor
from endorl.envs.registry import DISTRACTED_TASKS

ALL_DISTRACTORS = {"drifting": 4, "reward_std": 2, "nonlinear": True, "lamps": 2, "echoes": 2}
ALL_DISTRACTORS |= {"wind": 0.5, "forecast": True, "gate": 1}


def run_constant_action(env, steps, action=0.5):
    obs, info = env.reset(seed=0)
    rows = [(obs, 0.0, 0.0)]
    for _ in range(steps):
        obs, reward, _, _, info = env.step(np.float32([action]))
        rows.append((obs, reward, info.get(endorl.TRUTH_KEY, {}).get("clean_reward", reward)))
    roles = np.array(info.get(endorl.TRUTH_KEY, {}).get("roles", ()))
    return *map(np.array, zip(*rows, strict=True)), roles


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", DISTRACTED_TASKS)
def test_every_task_passes_gymnasiums_checker(task):
    if "Lunar" in task or "Bipedal" in task:
        pytest.importorskip("Box2D")
    check_env(gym.make(task), skip_render_check=True)


def test_distracted_pendulum_has_the_documented_distractors():
    obs, reward, clean_reward, roles = run_constant_action(
        gym.make("endorl/DistractedPendulum-v0"), 20_000
    )
    base_obs, base_reward, _, _ = run_constant_action(gym.make("Pendulum-v1"), 20_000)
    np.testing.assert_array_equal(np.sort(obs[:, roles == "plant"]), np.sort(base_obs))
    np.testing.assert_allclose(clean_reward, base_reward)
    assert (reward - clean_reward).std() == pytest.approx(10, rel=0.1)
    rho = sorted(np.corrcoef(x[1:], x[:-1])[0, 1] for x in obs[:, roles != "plant"].T)
    np.testing.assert_allclose(rho, np.linspace(0.85, 0.98, 32), atol=0.015)


def test_forecast_leads_the_wind_that_perturbs_the_action():
    obs, _, _, roles = run_constant_action(gym.make("endorl/ForecastPendulum-v0"), 50)
    wind, forecast = obs[:, roles == "wind"], obs[:, roles == "forecast"]
    np.testing.assert_array_equal(wind[FORECAST_LEAD_STEPS:], forecast[:-FORECAST_LEAD_STEPS])
    base_env = gym.make("Pendulum-v1")
    base_env.reset(seed=0)
    for disturbance in wind[:-1]:
        expected = base_env.step(0.5 + 2 * 0.4 * disturbance)[0]
    np.testing.assert_allclose(np.sort(obs[-1, roles == "plant"]), np.sort(expected), atol=1e-3)


def test_gate_sets_the_sign_of_the_action_reward():
    obs, _, clean_reward, roles = run_constant_action(
        gym.make("endorl/GatedPendulum-v0"), 50, action=2
    )
    _, base_reward, _, _ = run_constant_action(gym.make("Pendulum-v1"), 50, action=2)
    np.testing.assert_allclose(
        (clean_reward - base_reward)[1:], np.sign(obs[:-1, roles == "gate"][:, 0])
    )


def test_numpy_and_jax_dynamics_agree():
    actions = ActionLayout.from_space(gym.spaces.Box(-2, 2, (1,)))
    distractor = Distractor(Distraction(**ALL_DISTRACTORS), 3, actions)

    def compute_outputs(xp):
        rng, outputs = np.random.default_rng(0), []

        def sample_normal(size):
            return xp.asarray(rng.standard_normal(size))

        state, obs = distractor.reset(sample_normal(3), sample_normal(distractor.noise_size), xp)
        for action in sample_normal((8, 1)):
            outputs += [
                *obs,
                *distractor.compute_rewards(state, action, xp),
                *distractor.perturb_action(state, action, xp),
            ]
            state, obs = distractor.step(
                state, action, sample_normal(3), sample_normal(distractor.noise_size), xp
            )
        return np.array(outputs)

    np.testing.assert_allclose(compute_outputs(np), compute_outputs(jnp), atol=1e-4)


def test_discovery_on_the_jax_task_keeps_the_relevant_roles():
    task = "endorl/ForecastPendulum-v0"
    relevance = endorl.discover(task, backend="gymnax", steps=4_096, progress=False)
    roles = run_constant_action(gym.make(task), 1)[-1]
    assert sorted(roles[~relevance.get_verdict_mask("drop")]) == [
        "forecast",
        "plant",
        "plant",
        "plant",
        "wind",
    ]


class ClearInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}


def test_training_does_not_depend_on_the_ground_truth():
    def make_task():
        return gym.make("endorl/DistractedPendulum-v0", drifting=3)

    with_truth, without_truth = (
        endorl.train(env, algo="ppo", steps=4_096, progress=False)
        for env in (make_task, lambda: ClearInfo(make_task()))
    )
    assert with_truth.relevance.signals == without_truth.relevance.signals
    assert with_truth.value(np.ones(6)) == without_truth.value(np.ones(6))
