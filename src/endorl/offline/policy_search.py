"""Optimisation of a controller inside an ensemble of plant models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Scalar

from endorl.core.trajectory import Array
from endorl.networks.controller import ControllerNetwork, Correction, LinearLaw
from endorl.offline.optimization import minimize_loss, sample_batches
from endorl.offline.pid import PidLoops, PidParameters
from endorl.offline.plant_simulation import PlantSimulator

STRETCH_COUNT = 16
"""In one minibatch. Each has a model of its own."""
PID_LEARNING_RATE, NETWORK_LEARNING_RATE, SEARCH_LEARNING_RATE = 0.1, 3e-3, 0.05
EXCESS_PENALTY = 0.1
"""Without it, gains grow until only the limits keep the loop from diverging."""
PERTURBATION_COUNT, PERTURBATION_STD = 4, 0.15
"""Antithetic pairs in one minibatch of the search without gradients."""


@dataclass(frozen=True)
class PolicySearch:
    """Maximises the mean reward of replays that start at `rows` and last `horizon` rows."""

    simulator: PlantSimulator
    rows: np.ndarray
    horizon: int
    rng: np.random.Generator

    def _minimize_loss(
        self,
        loss: Callable,
        start: Any,
        constants: tuple,
        update_count: int,
        rate: float,
        *extra: Any,
    ) -> Any:
        members = np.arange(len(self.simulator.models.weights))
        batches = [
            sample_batches(x, update_count, self.rng, STRETCH_COUNT) for x in (self.rows, members)
        ]
        offsets = np.arange(self.horizon, dtype=np.int32)[:, None]
        constants = self.simulator, offsets, *constants
        # Where a loop oscillates, its gradient is large and says nothing.
        return minimize_loss(
            loss, start, constants, (*batches, *extra), rate, clip_samples=not extra
        )

    def tune_pid(
        self, clone: ControllerNetwork, loops: PidLoops, start: PidParameters, update_count: int
    ) -> PidParameters:
        """Return the best settings of `loops`. Other actions follow `clone`."""
        return self._minimize_loss(
            _compute_pid_loss, start, (clone, loops), update_count, PID_LEARNING_RATE
        )

    def train_correction(self, network: ControllerNetwork, update_count: int) -> ControllerNetwork:
        """Return `network` with a correction that was trained by backpropagation through time."""
        correction = self._minimize_loss(
            _compute_network_loss,
            network.correction,
            (network,),
            update_count,
            NETWORK_LEARNING_RATE,
        )
        return network.replace_parts(correction=correction)

    def search_law(self, network: ControllerNetwork, update_count: int) -> ControllerNetwork:
        """Return `network` with a law that an evolution strategy found, for discrete actions."""
        start = jax.tree.map(jnp.zeros_like, network.law)
        noise = jax.tree.map(
            lambda x: self.rng.standard_normal((update_count, PERTURBATION_COUNT, *x.shape), "f"),
            start,
        )
        offset = self._minimize_loss(
            _compute_search_loss, start, (network,), update_count, SEARCH_LEARNING_RATE, noise
        )
        return _shift_law(network, offset)


def _compute_replay_loss(
    network: ControllerNetwork, simulator: PlantSimulator, offsets: Array, batch: tuple
) -> Scalar:
    starts, members = batch[:2]
    replay = simulator.replay_rows(network, starts + offsets, jnp.atleast_1d(members))
    return EXCESS_PENALTY * replay.excess.mean() - replay.reward.mean()


def _compute_pid_loss(parameters: PidParameters, constants: tuple, batch: tuple) -> Scalar:
    simulator, offsets, clone, loops = constants
    law = loops.build_law(parameters, simulator.encoder, clone.law)
    return _compute_replay_loss(remove_correction(clone, law), simulator, offsets, batch)


def _compute_network_loss(correction: Correction, constants: tuple, batch: tuple) -> Scalar:
    simulator, offsets, network = constants
    network = network.replace_parts(correction=correction)
    return _compute_replay_loss(network, simulator, offsets, batch)


def remove_correction(network: ControllerNetwork, law: LinearLaw) -> ControllerNetwork:
    """Return a controller with the limits of `network` that follows `law` alone."""
    return network.replace_parts(law=law, output_gain=0 * network.output_gain)


def _shift_law(network: ControllerNetwork, offset: LinearLaw) -> ControllerNetwork:
    weights = network.input_gain[:, None] * offset.weights
    change = LinearLaw(network.output_gain * weights, network.output_gain * offset.bias)
    return remove_correction(network, eqx.apply_updates(network.law, change))


def _compute_search_loss(offset: LinearLaw, constants: tuple, batch: tuple) -> Scalar:
    """Return a linear function of `offset` whose gradient is the evolution strategy's estimate."""
    simulator, offsets, network = constants
    noise = jax.tree.map(lambda x: jnp.concatenate([x, -x]), batch[2])

    def evaluate_perturbation(direction: LinearLaw) -> tuple[Scalar, Scalar]:
        moved = jax.tree.map(lambda x, y: x + PERTURBATION_STD * y, offset, direction)
        perturbed = _shift_law(network, jax.lax.stop_gradient(moved))
        projection = optax.tree.vdot(offset, direction)
        return _compute_replay_loss(perturbed, simulator, offsets, batch), projection

    losses, projections = jax.vmap(evaluate_perturbation)(noise)
    return jnp.mean(losses / (losses.std() + 1e-12) * projections)
