"""Standardization of the world model's observations, actions and rewards."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from endorl.core.actions import ActionLayout
from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Trajectory
from endorl.maths.chunks import apply_in_chunks
from endorl.maths.moments import Moments
from endorl.representations.signal_selection import SelectedSignals
from endorl.world_model.vision.image_encoder import ImageObservationEncoder


class InputNormalizer(eqx.Module):
    """Maps an environment's units to the model's, in which variances are about one."""

    signals: SelectedSignals
    delta_std: Float[Array, " features"]
    """The standard deviation of each feature's one-step difference. It rescales slow signals."""
    actions: SelectedSignals
    limits: Float[Array, "2 entries"]
    """The bounds to which the environment clips actions."""
    reward: Moments

    @staticmethod
    def create(
        observations: ObservationLayout,
        actions: ActionLayout,
        gains: np.ndarray,
        image_encoder: ImageObservationEncoder | None = None,
    ) -> InputNormalizer:
        """Create a normalizer with no statistics yet.

        With an `image_encoder`, both `gains` and the normalizer apply to that encoder's outputs.
        """
        counts = observations.levels
        if image_encoder is not None:
            counts = tuple(image_encoder.map_signal_values(counts, 0).tolist())
        signals = SelectedSignals.from_gains(list(map(int, counts)), gains)
        limits = [actions.from_env(np.array(bound)) for bound in (actions.low, actions.high)]
        return InputNormalizer(
            signals,
            jnp.ones(signals.size),
            SelectedSignals.from_gains(actions.levels, np.ones(actions.size)),
            jnp.asarray(np.array(limits, np.float32)),
            Moments.empty(),
        )

    @property
    def action_entries(self) -> Int[Array, " action_features"]:
        """For each action feature, the index of the action entry that it encodes."""
        return self.actions.signal

    def normalize_action(
        self, action: Float[Array, "*batch entries"]
    ) -> Float[Array, "*batch features"]:
        """Clip `action` to its bounds, and return its standardized or one-hot features."""
        return self.actions.features(jnp.clip(action, *self.limits))

    def fit_moments(self, trajectory: Trajectory) -> InputNormalizer:
        """Return a copy with the statistics of `trajectory`, which has a batch size of one."""
        obs, valid = trajectory.obs, trajectory.valid
        has_successor = valid & np.isfinite(obs[1:]).all(axis=-1)
        signals = self.signals.with_moments(_compute_moments(obs[:-1][valid]))
        features = apply_in_chunks(SelectedSignals.features, signals, obs[:, 0])
        delta_std = _compute_moments(np.diff(features, axis=0)[has_successor[:, 0]]).scale
        clipped_actions = np.clip(trajectory.action[valid], *np.asarray(self.limits))
        actions = self.actions.with_moments(_compute_moments(clipped_actions))
        reward = _compute_moments(trajectory.reward[valid])
        return InputNormalizer(signals, delta_std, actions, self.limits, reward)


def _compute_moments(samples: np.ndarray) -> Moments:
    mean = samples.mean(axis=0, dtype=float)
    variance = (samples - samples[0]).var(axis=0, dtype=float)
    return Moments(*(jnp.asarray(np.float32(x)) for x in (len(samples), mean, variance)))
