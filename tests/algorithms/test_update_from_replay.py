"""Off-policy gradient steps on a fixed replay buffer, with no environment."""

import numpy as np
import pytest

from endorl.algorithms.config import DdpgConfig, DqnConfig
from endorl.algorithms.ddpg import build_ddpg
from endorl.algorithms.dqn import build_dqn
from endorl.core.trajectory import Trajectory
from endorl.maths.distributions import Categorical, Gaussian
from endorl.networks.mlp import MlpFactory
from endorl.representations.signal_selection import IdentityRepresentation

STEP_COUNT = 256
# The warm-up exceeds the data, since only the online `update` waits for it.
SETTINGS = {"gamma": 0.0, "updates": 64, "minibatch": 64, "learning_rate": 3e-3, "warm_up": 10**4}


def create_sign_matching_data(rng, *, is_discrete):
    """Return random actions, each rewarded if it has the sign of the observation."""
    obs = rng.choice(np.float32([-1, 1]), (STEP_COUNT + 1, 1, 1))
    signed_action = rng.uniform(-1, 1, (STEP_COUNT, 1, 1)).astype(np.float32)
    has_ended = np.zeros((STEP_COUNT, 1), bool)
    return Trajectory(
        obs=obs,
        first=np.arange(STEP_COUNT + 1)[:, None] == 0,
        action=np.int32(signed_action > 0) if is_discrete else signed_action,
        reward=(signed_action * obs[:-1])[..., 0],
        terminated=has_ended,
        truncated=has_ended,
    )


@pytest.mark.parametrize(
    ("build_algorithm", "config_class", "distribution"),
    [(build_dqn, DqnConfig, Categorical((2,))), (build_ddpg, DdpgConfig, Gaussian(1))],
)
def test_learns_from_a_fixed_buffer(build_algorithm, config_class, distribution):
    rng = np.random.default_rng(0)
    algorithm = build_algorithm(
        config_class(**SETTINGS), distribution, MlpFactory((32,), relu=True)
    )
    data = create_sign_matching_data(rng, is_discrete=config_class is DqnConfig)
    state = algorithm.add_experience(algorithm.init(1, rng), data)
    for progress in np.linspace(0, 0.9, 16):
        state, _ = algorithm.update_from_replay(state, IdentityRepresentation(1), progress, rng)
    assert state.replay.inserted_count == STEP_COUNT
    policy = algorithm.get_networks(state).policy
    actions = [policy(np.float32([x]), np.zeros(policy.noise_size))[0] for x in (-1, 1)]
    assert actions[0] <= 0 < actions[1]
