"""AdamW on a fixed set of transitions, with targets that are recomputed at each stage."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import optax
from jaxtyping import Array, Int

from endorl.core.protocols import PyTree
from endorl.maths.minibatches import gather_steps, sample_minibatch_indices

StageIndices = Int[np.ndarray, "stages minibatches segment_steps segments"]


@dataclass(frozen=True, kw_only=True)
class StagedAdamW:
    """Minimizes a loss in stages of equal length, each with fixed targets.

    Attributes:
        stage_count: Number of stages.
        update_count: Number of gradient steps. It is rounded up to a multiple of `stage_count`.
        learning_rate: The initial learning rate, which decays linearly to zero.
        weight_decay: AdamW's weight decay.
        minibatch_size: Approximate number of steps in a minibatch.
    """

    stage_count: int
    update_count: int
    learning_rate: float
    weight_decay: float
    minibatch_size: int = 256

    def sample_indices(
        self, shape: tuple[int, int], segment_steps: int, rng: np.random.Generator
    ) -> StageIndices:
        """Return the minibatch indices of every stage.

        Args:
            shape: The (time, batch) shape of the transitions.
            segment_steps: Number of consecutive steps that a minibatch keeps together.
            rng: Source of the permutations.
        """
        update_count = self.stage_count * math.ceil(self.update_count / self.stage_count)
        # A lower bound, since the sampler rounds an epoch's minibatch count to the nearest integer.
        epochs = math.ceil(update_count / max(1, math.prod(shape) // self.minibatch_size))
        indices = sample_minibatch_indices(
            shape, rng, length=segment_steps, minibatch=self.minibatch_size, epochs=epochs
        )
        return indices[:update_count].reshape(self.stage_count, -1, *indices.shape[1:])

    def minimize_loss(
        self, model: PyTree, prepare_data: Callable, compute_loss: Callable, indices: StageIndices
    ) -> PyTree:
        """Return `model` after one AdamW step on each minibatch.

        Args:
            model: The initial parameters.
            prepare_data: Maps the model at the start of a stage to a tuple of pytrees, whose arrays
                have the leading axes (time, batch).
            compute_loss: Maps the model and a minibatch of each of those pytrees to the loss.
            indices: The result of `sample_indices`.
        """
        schedule = optax.linear_schedule(self.learning_rate, 0, math.prod(indices.shape[:2]))
        optimizer = optax.flatten(optax.adamw(schedule, weight_decay=self.weight_decay))

        def run_stage(carry: PyTree, stage_indices: PyTree) -> tuple[PyTree, None]:
            stage_model, _ = carry
            data = prepare_data(stage_model)

            def update_model(carry: PyTree, minibatch_indices: Array) -> tuple[PyTree, None]:
                model, opt_state = carry
                minibatch = jax.tree.map(lambda x: gather_steps(x, minibatch_indices), data)
                gradients = jax.grad(compute_loss)(model, *minibatch)
                updates, opt_state = optimizer.update(gradients, opt_state, model)
                return (optax.apply_updates(model, updates), opt_state), None

            return jax.lax.scan(update_model, carry, stage_indices)

        (model, _), _ = jax.lax.scan(run_stage, (model, optimizer.init(model)), indices)
        return model
