"""The policy network of an agent that was trained on a log: a linear law with a correction."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Array
from endorl.networks.mlp import Mlp, MlpFactory

Encoded = Float[Array, "*batch encoded"]
"""For a continuous action its standardised value, and for a discrete one an entry per category."""
Features = Float[Array, "*batch features"]

HIDDEN_SIZES = {"model": (32,), "model-free": (128, 128)}
"""Of the correction, by `OfflineConfig.method`."""


class ActionLimits(NamedTuple):
    """Bounds on each encoded action. Those of a category's entry are not used."""

    low: Encoded
    high: Encoded
    max_rate: Encoded


class LinearLaw(NamedTuple):
    """An affine map from the features to the encoded action."""

    weights: Float[Array, "features encoded"]
    bias: Encoded


class Correction(NamedTuple):
    """The part of a controller that gradient steps change."""

    weights: Float[Array, "features encoded"]
    mlp: Mlp


class ControllerNetwork(eqx.Module):
    """Maps features, which start with the last encoded action, to the next action within limits."""

    law: LinearLaw
    correction: Correction
    input_gain: Float[Array, " features"]
    """Scales the correction's inputs. It is zero for those that the log cannot support."""
    output_gain: Encoded
    limits: ActionLimits
    center: Encoded
    scale: Encoded
    """With `center`, converts a standardised action to a normalised one."""
    category_counts: tuple[int, ...] = eqx.field(static=True)
    """Of each action dimension; 0 for a continuous one."""

    @staticmethod
    def create_untrained(
        feature_count: int, category_counts: tuple[int, ...], method: str, key: Array
    ) -> ControllerNetwork:
        """Return a controller whose law is zero, with the correction that `method` trains."""
        size = sum(count or 1 for count in category_counts)
        weights, ones = np.zeros((feature_count, size), np.float32), np.ones(size, np.float32)
        mlp = MlpFactory(HIDDEN_SIZES[method], relu=method != "model")(feature_count, size, key)
        network = ControllerNetwork(
            LinearLaw(weights, 0 * ones),
            Correction(weights, mlp),
            np.ones(feature_count, np.float32),
            ones,
            ActionLimits(-ones, ones, ones),
            0 * ones,
            ones,
            category_counts,
        )
        return jax.device_put(network)

    def replace_parts(self, **parts: Any) -> ControllerNetwork:
        """Return a copy with the fields `parts` replaced."""
        return eqx.tree_at(lambda x: [getattr(x, name) for name in parts], self, [*parts.values()])

    def split_dimensions(self, encoded: Encoded) -> list[Array]:
        """Return the entries of `encoded` that belong to each action dimension."""
        ends = np.cumsum([count or 1 for count in self.category_counts])
        return jnp.split(encoded, ends[:-1], axis=-1)

    @property
    def is_continuous(self) -> np.ndarray:
        """Marks the entries of an encoded action that are continuous."""
        counts = np.array(self.category_counts)
        return np.repeat(counts == 0, counts.clip(1))

    def compute_outputs(self, features: Features) -> Encoded:
        """Return the continuous actions before their limits, and the logits of the others."""
        inputs = self.input_gain * features
        correction = inputs @ self.correction.weights + self.correction.mlp(inputs)
        return features @ self.law.weights + self.law.bias + self.output_gain * correction

    def apply_limits(self, outputs: Encoded, features: Features) -> Encoded:
        """Return `outputs` with each continuous action within its range and its rate."""
        last, (low, high, max_rate) = features[..., : outputs.shape[-1]], self.limits
        limited = outputs.clip(last - max_rate, last + max_rate).clip(low, high)
        return jnp.where(self.is_continuous, limited, outputs)

    def compute_probabilities(self, outputs: Encoded) -> Encoded:
        """Return `outputs` with the logits of each discrete action replaced by probabilities."""
        parts = zip(self.split_dimensions(outputs), self.category_counts, strict=True)
        return jnp.concatenate([jax.nn.softmax(x) if count else x for x, count in parts], axis=-1)

    def select_action(self, features: Features) -> Encoded:
        """Return the encoded action that the controller takes."""
        return self.convert_outputs(self.compute_outputs(features), features)

    def convert_outputs(self, outputs: Encoded, features: Features) -> Encoded:
        """Return the encoded action for the result of `compute_outputs`."""
        outputs = self.apply_limits(outputs, features)
        parts = zip(self.split_dimensions(outputs), self.category_counts, strict=True)
        encoded = [jax.nn.one_hot(x.argmax(-1), count) if count else x for x, count in parts]
        return jnp.concatenate(encoded, axis=-1)

    def __call__(self, features: Float[Array, " features"]) -> Array:
        """Return a `Categorical`'s logits if every action is discrete, or the normalised action."""
        # Fine-tuning must change neither the limits nor the law, whose weights nearly cancel.
        frozen = jax.lax.stop_gradient(self).replace_parts(correction=self.correction)
        outputs = frozen.apply_limits(frozen.compute_outputs(features), features)
        counts = self.category_counts
        if all(counts):
            logits = self.split_dimensions(outputs)
            return jnp.concatenate([jnp.pad(x, (0, max(counts) - len(x))) for x in logits])
        values = jnp.where(self.is_continuous, frozen.center + frozen.scale * outputs, outputs)
        parts = zip(self.split_dimensions(values), counts, strict=True)
        return jnp.concatenate([x.argmax()[None].astype(x.dtype) if n else x for x, n in parts])
