import jax
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import ProbeEnv, train_small_agent

import endorl
from endorl.config import PRESET_DIRECTORY
from endorl.networks.conv import convolve


def test_values_and_gradients_match_xla_convolution():
    def convolve_with_xla(grid, kernel):
        dimension_numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            grid[None], kernel, (1, 1), "VALID", None, None, dimension_numbers
        )[0]

    rng = np.random.default_rng(0)
    grid, kernel, cotangent = (rng.normal(size=s) for s in [(7, 5, 2), (3, 3, 2, 4), (5, 3, 4)])
    output, vjp = jax.vjp(convolve, grid, kernel)
    expected_output, expected_vjp = jax.vjp(convolve_with_xla, grid, kernel)
    np.testing.assert_allclose(output, expected_output, atol=1e-4)
    for gradient, expected in zip(vjp(cotangent), expected_vjp(cotangent), strict=True):
        np.testing.assert_allclose(gradient, expected, atol=1e-4)


class BarOrientationEnv(ProbeEnv):
    """Rewards classifying a bar at a random position as vertical or horizontal."""

    observation_space = spaces.Box(0, 255, (6, 6), np.uint8)

    def compute_observation(self):
        self.is_vertical, row, column = self.np_random.integers([2, 6, 4])
        grid = np.zeros((6, 6), np.uint8)
        grid[row, column : column + 3] = 255
        return grid.T if self.is_vertical else grid

    def compute_reward(self, action):
        return float(action == self.is_vertical)


@pytest.mark.parametrize("advantage", ["gae", "dae"])
def test_ppo_learns_from_a_grid_and_the_model_loads(advantage, tmp_path):
    ppo = {"channels": (4,), "gamma": 0.3}
    train_small_agent(
        BarOrientationEnv, steps=3_000, state="all", advantage=advantage, ppo=ppo, out=tmp_path
    )
    assert endorl.evaluate(tmp_path, BarOrientationEnv).returns.mean() > 9.5


@pytest.mark.parametrize(
    ("shape", "state", "message"),
    [
        ((9,), "all", "height × width × channels"),
        ((3, 8, 8), "all", "channels first"),
        ((4, 4, 2), "all", "too small"),
        ((8, 8, 2), "auto", "--state all"),
    ],
)
def test_rejects_unsupported_observation_shape_or_state(shape, state, message):
    with pytest.raises(endorl.EndorlError, match=message):
        train_small_agent(ProbeEnv(spaces.Box(0, 1, shape)), state=state, ppo={"channels": (4, 4)})


def test_a_preset_runs_on_minatar_and_keywords_override_it():
    ppo = {"round_steps": 64, "minibatch": 32, "epochs": 1}
    agent = endorl.train("Breakout-MinAtar", preset="minatar", steps=64, num_envs=4, ppo=ppo)
    assert (agent.config.ppo.channels, agent.config.ppo.epochs) == ((16,), 1)
    assert agent.predict(np.zeros((2, 10, 10, 4)))[0].shape == (2,)
    preset_names = ", ".join(sorted(path.stem for path in PRESET_DIRECTORY.iterdir()))
    with pytest.raises(
        endorl.EndorlError, match=f"Did you mean 'minatar'. Choose from {preset_names}"
    ):
        endorl.train("Breakout-MinAtar", preset="minatr")
