"""The structured sequential VAE of Huang et al. (2022): its networks and their input masks."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from endorl.core.trajectory import Array
from endorl.maths.graph import StructuralMatrices
from endorl.networks.mlp import Mlp, create_uniform_mlp
from endorl.world_model.config import ModelConfig
from endorl.world_model.encoder import RecurrentEncoder
from endorl.world_model.transition import HALF_LOG_2PI, GaussianMixture, Transition

# In normalized units. Without a floor, the likelihood would reward precision that no policy needs.
MIN_STD = 0.02
SCALAR_HEAD_HIDDEN_SIZE = 32

States = Float[Array, "rows latent"]
Actions = Float[Array, "rows action_features"]


class Decoder(eqx.Module):
    """A linear map plus an MLP."""

    linear: Float[Array, "inputs outputs"]
    network: Mlp

    @staticmethod
    def create(sizes: list[int], bias_std: float, rng: np.random.Generator) -> Decoder:
        """Initialize to the zero function, with first-layer biases of scale `bias_std`."""
        network = create_uniform_mlp(sizes, rng)
        # Without a bias, tanh is odd and has no initial gradient towards a square or a product.
        network.biases[0] = rng.normal(0, bias_std, sizes[1]).astype(np.float32)
        last = network.weights[-1], network.biases[-1]
        network.weights[-1], network.biases[-1] = (np.zeros(x.shape, np.float32) for x in last)
        return Decoder(np.zeros((sizes[0], sizes[-1]), np.float32), network)

    def __call__(self, inputs: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        """Return the sum of both parts."""
        return inputs @ self.linear + self.network(inputs)


class LikelihoodLogStds(NamedTuple):
    """The logarithm of each Gaussian likelihood's standard deviation in excess of `MIN_STD`."""

    observation: Array
    reward: Array
    next_observation: Array
    next_reward: Array


def compute_gaussian_nll(error: Array, log_std: Array) -> Array:
    """Return the negative log-likelihood of each error, with a std of `MIN_STD + exp(log_std)`."""
    std = MIN_STD + jnp.exp(log_std)
    return (error / std) ** 2 / 2 + jnp.log(std) + HALF_LOG_2PI


class VaeNetworks(NamedTuple):
    """The trainable parts of the VAE."""

    encoder: RecurrentEncoder
    observation: Decoder
    reward: Decoder
    termination: Decoder
    transition: Transition
    log_stds: LikelihoodLogStds

    @staticmethod
    def create(
        config: ModelConfig,
        feature_count: int,
        action_size: int,
        latent_size: int,
        rng: np.random.Generator,
    ) -> VaeNetworks:
        """Initialize networks whose outputs are zero. `action_size` counts action features."""
        input_size, head_size = latent_size + action_size, SCALAR_HEAD_HIDDEN_SIZE
        encoder_input_size = 2 * feature_count + action_size + 1
        linear, offset = np.zeros((input_size, latent_size)), np.zeros(latent_size)
        std_shapes = [feature_count, (), feature_count, ()]
        return VaeNetworks(
            encoder=RecurrentEncoder.create(
                encoder_input_size, config.hidden, config.memory, latent_size, rng
            ),
            observation=Decoder.create([latent_size, config.hidden, feature_count], 0.2, rng),
            reward=Decoder.create([input_size, head_size, head_size, 1], 0.8, rng),
            termination=Decoder.create([input_size, head_size, 1], 0.8, rng),
            transition=Transition.create(
                linear, offset, np.ones(latent_size), config.components, rng
            ),
            log_stds=LikelihoodLogStds(*(np.zeros(shape, np.float32) for shape in std_shapes)),
        )


class Vae(NamedTuple):
    """The networks with their masks. A masked input has exactly no effect on an output."""

    networks: VaeNetworks
    masks: StructuralMatrices
    """Arrays of zeros and ones."""
    action_entries: Int[Array, " action_features"]
    """For each action feature, its row in the action masks."""

    @property
    def latent_size(self) -> int:
        """The number of latent coordinates."""
        return len(self.masks.state_to_state)

    @property
    def transition_mask(self) -> Float[Array, "inputs latent"]:
        """The mask of the transition's inputs: the state, then the action features."""
        action_mask = self.masks.action_to_state[self.action_entries]
        return jnp.concatenate([self.masks.state_to_state, action_mask])

    def predict_observation(self, states: States) -> Float[Array, "rows features"]:
        """Return the mean of the normalized observation."""
        return self.networks.observation(states * self.masks.state_to_observation)

    def predict_reward(self, states: States, actions: Actions) -> Float[Array, " rows"]:
        """Return the mean of the normalized reward."""
        return self.networks.reward(self._mask_reward_inputs(states, actions))[:, 0]

    def predict_termination(self, states: States, actions: Actions) -> Float[Array, " rows"]:
        """Return the logit of the probability that the step terminates the episode."""
        return self.networks.termination(self._mask_reward_inputs(states, actions))[:, 0]

    def predict_transition(self, states: States, actions: Actions) -> GaussianMixture:
        """Return the prior over the next state."""
        inputs = jnp.concatenate([states, actions], axis=-1)
        return self.networks.transition(inputs, self.transition_mask)

    def _mask_reward_inputs(self, states: States, actions: Actions) -> Array:
        masked_states = states * self.masks.state_to_reward
        masked_actions = actions * self.masks.action_to_reward[self.action_entries]
        return jnp.concatenate([masked_states, masked_actions], axis=-1)


def create_dense_masks(latent_size: int, action_entry_count: int) -> StructuralMatrices:
    """Return masks in which every edge is present."""
    return StructuralMatrices(
        state_to_state=np.ones((latent_size, latent_size), np.float32),
        action_to_state=np.ones((action_entry_count, latent_size), np.float32),
        state_to_reward=np.ones(latent_size, np.float32),
        action_to_reward=np.ones(action_entry_count, np.float32),
        state_to_observation=np.ones(latent_size, np.float32),
    )
