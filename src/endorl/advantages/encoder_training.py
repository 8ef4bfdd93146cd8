"""Train the endogenous encoder φ on the transitions of a random policy."""

from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from endorl.advantages.config import EncoderConfig
from endorl.advantages.controllability_loss import ControllabilityHead
from endorl.advantages.critic import build_random_policy_experience
from endorl.advantages.estimators import Dae, DaeTargets, Gae, compute_action_advantages
from endorl.advantages.optimization import StagedAdamW, StageIndices
from endorl.core.errors import UsageError
from endorl.core.protocols import Experience
from endorl.core.trajectory import Trajectory
from endorl.maths.distributions import Distribution
from endorl.maths.moments import compute_masked_mean
from endorl.networks.mlp import Mlp, create_uniform_mlp
from endorl.representations.endogenous_encoder import EndogenousEncoder, compute_whitening_matrix

STAGE_COUNT = 50
SEGMENT_STEPS = 16
# Whitening takes cubic time in the number of inputs.
MAX_INPUTS = 2_048


class _Networks(NamedTuple):
    encoder_network: Mlp
    """Its head outputs a value, which only the q objective uses, then the advantage scores."""
    value_network: Mlp
    """V depends on the exogenous state, so it must not share φ."""
    controllability_head: ControllabilityHead


@dataclass(frozen=True, kw_only=True)
class EncoderLearner:
    """Creates and fits an `EndogenousEncoder`, with the objective that `config` names.

    Attributes:
        config: The objective, the encoder's layer sizes and the optimizer's settings.
        distribution: The action distribution.
        gamma: Discount factor.
        lam: The λ of the returns.
        value_hidden_sizes: Hidden layer sizes of the value network, which is used only in `fit`.
    """

    config: EncoderConfig
    distribution: Distribution
    gamma: float
    lam: float
    value_hidden_sizes: tuple[int, ...]

    @property
    def _dae(self) -> Dae:
        return Dae(
            distribution=self.distribution,
            gamma=self.gamma,
            lam=self.lam,
            segment_steps=SEGMENT_STEPS,
            max_cross_terms=0,
        )

    @property
    def _optimizer(self) -> StagedAdamW:
        return StagedAdamW(
            stage_count=STAGE_COUNT,
            update_count=self.config.updates,
            learning_rate=self.config.learning_rate,
            weight_decay=self.config.weight_decay,
            minibatch_size=self.config.minibatch,
        )

    def init(self, input_count: int, rng: np.random.Generator) -> EndogenousEncoder:
        """Return an untrained encoder.

        Args:
            input_count: Number of inputs, after one-hot encoding.
            rng: Source of the initial weights.

        Raises:
            UsageError: If `input_count` exceeds `MAX_INPUTS`.
        """
        if input_count > MAX_INPUTS:
            raise UsageError(
                f"--state endogenous takes up to {MAX_INPUTS:,} inputs after one-hot encoding; "
                f"got {input_count:,}. Use --drop, or --state all."
            )
        sizes = [input_count, *self.config.hidden, self._dae.critic_output_count]
        return EndogenousEncoder(jnp.eye(input_count), create_uniform_mlp(sizes, rng))

    def fit(
        self, encoder: EndogenousEncoder, trajectory: Trajectory, rng: np.random.Generator
    ) -> EndogenousEncoder:
        """Return `encoder` after training on `trajectory`.

        Args:
            encoder: The initial weights.
            trajectory: Its observations are the encoder's inputs. Its actions must be i.i.d.
                samples of `distribution` at zero parameters.
            rng: Source of the auxiliary networks' weights and of the minibatch indices.
        """
        networks = _Networks(
            encoder.network,
            create_uniform_mlp([trajectory.obs.shape[-1], *self.value_hidden_sizes, 1], rng),
            ControllabilityHead.create(encoder.size, self.distribution.size, rng),
        )
        indices = self._optimizer.sample_indices(trajectory.valid.shape, SEGMENT_STEPS, rng)
        return self._fit_networks(networks, trajectory, indices)

    @eqx.filter_jit
    def _fit_networks(
        self, networks: _Networks, trajectory: Trajectory, indices: StageIndices
    ) -> EndogenousEncoder:
        whitening = compute_whitening_matrix(trajectory.obs[:-1], trajectory.valid)
        trajectory = trajectory._replace(obs=trajectory.obs @ whitening)
        experience = build_random_policy_experience(trajectory, self._dae)

        def prepare_data(networks: _Networks) -> tuple[Experience, DaeTargets, Array]:
            _, outputs = self._apply_networks(networks, trajectory.obs)
            _, q_targets = Gae(gamma=self.gamma, lam=self.lam).compute_targets(outputs, experience)
            return experience, self._dae.compute_targets(outputs, experience), q_targets

        fitted = self._optimizer.minimize_loss(networks, prepare_data, self._compute_loss, indices)
        return EndogenousEncoder(whitening, fitted.encoder_network)

    def _apply_networks(self, networks: _Networks, inputs: Array) -> tuple[Array, Array]:
        """Return φ, and the critic outputs: the value followed by the advantage scores."""
        phi = networks.encoder_network.hidden(inputs)
        outputs = networks.encoder_network.head(phi)
        if self.config.objective != "q":
            outputs = outputs.at[..., :1].set(networks.value_network(inputs))
        return phi, outputs

    def _compute_loss(
        self, networks: _Networks, batch: Experience, targets: DaeTargets, q_targets: Array
    ) -> Scalar:
        phi, outputs = self._apply_networks(networks, batch.features)
        if self.config.objective == "q":
            advantages = compute_action_advantages(outputs[..., 1:], targets.action_features)
            return compute_masked_mean((outputs[..., 0] + advantages - q_targets) ** 2, batch.valid)
        _, dae_loss = self._dae.compute_advantages_and_loss(outputs, batch, targets)
        if self.config.objective == "dae":
            return dae_loss
        penalty = networks.controllability_head.compute_penalty(
            phi, targets.action_features, batch.valid, self.config.crowding_weight
        )
        return dae_loss + self.config.effects_weight * penalty
