"""The toy ExoMDP in JAX: as an environment, and as whole episodes of the uniform policy."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from endorl.envs.latent_jax_env import LatentJaxEnv
from endorl.envs.toy import ACTION_COUNT, HORIZON, STATE_SIZE, ToyEnv, ToySystem


class ToyJaxEnv(LatentJaxEnv):
    """The toy ExoMDP with gymnax's signatures. `settings` are fields of `ToyConfig`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(ToyEnv(**settings))


class Episodes(NamedTuple):
    """A batch of episodes without their latent states. Actions are one-hot."""

    obs: Float[Array, "time episodes signals"]
    one_hot_action: Float[Array, "time episodes actions"]
    reward: Float[Array, "time episodes"]

    @property
    def centred_action(self) -> Float[Array, "time episodes actions"]:
        """The one-hot action minus its mean under the uniform policy."""
        return self.one_hot_action - 1 / ACTION_COUNT


def sample_uniform_episodes(
    system: ToySystem, key: PRNGKeyArray, count: int
) -> tuple[Episodes, Float[Array, "time episodes state"]]:
    """Sample `count` episodes of the uniform policy. Also return their latent states."""
    start_key, action_key = jax.random.split(key)
    action_indices = jax.random.bits(action_key, (HORIZON, count)) % ACTION_COUNT
    actions = jax.nn.one_hot(action_indices, ACTION_COUNT)
    _, states = jax.lax.scan(
        lambda state, action: (system.compute_next_state(state, action), state),
        jax.random.normal(start_key, (count, STATE_SIZE)),
        actions,
    )
    clean_reward, exogenous_reward = system.compute_rewards(states, actions)
    return Episodes(
        system.compute_observation(states), actions, clean_reward + exogenous_reward
    ), states
