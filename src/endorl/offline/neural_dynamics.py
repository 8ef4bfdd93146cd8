"""Neural models of one step, and the estimate of a policy's return by simulation in them."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Scalar

from endorl.core.trajectory import Array
from endorl.networks.controller import ControllerNetwork
from endorl.networks.mlp import Mlp, MlpFactory, sample_key
from endorl.offline.encoded_log import MIN_SCALE, EncodedLog, LoggedSteps
from endorl.offline.optimization import minimize_loss, sample_batches
from endorl.representations.history_features import HistoryEncoder

HIDDEN_SIZES, LEARNING_RATE = (128, 128), 3e-3
MAX_EPISODE_ROWS, MAX_EPISODE_COUNT = 1_000, 128


class DynamicsModel(NamedTuple):
    """Predicts the signals' changes, the reward and the logit of termination."""

    mlp: Mlp
    linear: Array
    input_gain: Array
    center: Array
    scale: Array
    """With `center`, standardises the changes and the reward."""

    def predict_step(self, features: Array, action: Array) -> tuple[Array, Array]:
        """Return the standardised changes followed by the reward, and the logit."""
        inputs = jnp.concatenate([action, self.input_gain * features], axis=-1)
        outputs = self.mlp(inputs) + inputs @ self.linear
        return outputs[..., :-1], outputs[..., -1]

    def compute_errors(
        self, encoder: HistoryEncoder, steps: LoggedSteps, rows: Array
    ) -> tuple[Array, Array]:
        """Return the standardised residuals at `rows`, and the logits. Unlogged values give 0."""
        step, following = steps.take_rows(rows), steps.take_rows(rows + 1)
        predicted, logit = self.predict_step(encoder.features(step.memory), step.action)
        has_next = step.is_step & ~following.first & (rows + 1 < len(steps.first))
        observed = jnp.concatenate([following.signals - step.signals, step.reward[..., None]], -1)
        errors = (observed - self.center) / self.scale - predicted
        is_reward = np.arange(errors.shape[-1]) == errors.shape[-1] - 1
        return errors * jnp.where(is_reward, step.is_step[..., None], has_next[..., None]), logit


def fit_dynamics(
    log: EncodedLog, rows: np.ndarray, update_count: int, rng: np.random.Generator
) -> DynamicsModel:
    """Fit a model to the steps `rows`."""
    steps, inner = log.steps, log.training_rows[~log.dataset.last[log.training_rows]]
    targets = np.c_[steps.signals[inner + 1] - steps.signals[inner], steps.reward[inner]]
    shape = log.encoder.action_size + log.encoder.size, targets.shape[1] + 1
    mlp = MlpFactory(HIDDEN_SIZES, relu=True)(*shape, sample_key(rng))
    # Terminations start at their frequency, which is zero in most logs.
    rate = np.clip(steps.terminated[rows].mean(), MIN_SCALE**2, 0.5)
    mlp.biases[-1] = mlp.biases[-1].at[-1].set(np.log(rate))
    std = targets.std(axis=0, dtype=float)
    statistics = np.array(
        [targets.mean(axis=0, dtype=float), np.where(std > 0, std, 1)], np.float32
    )
    model = DynamicsModel(mlp, np.zeros(shape, np.float32), log.input_gain, *statistics)
    constants = model, log.encoder, log.device_steps
    batches = sample_batches(rows, update_count, rng)
    mlp, linear = minimize_loss(_compute_loss, model[:2], constants, batches, LEARNING_RATE)
    return jax.device_put(model._replace(mlp=mlp, linear=linear))


def _compute_loss(parameters: tuple[Mlp, Array], constants: tuple, rows: Array) -> Scalar:
    model, encoder, steps = constants
    errors, logit = DynamicsModel(*parameters, *model[2:]).compute_errors(encoder, steps, rows)
    termination = optax.sigmoid_binary_cross_entropy(logit, steps.terminated[rows])
    return jnp.sqrt(jnp.mean(errors**2, axis=0) + MIN_SCALE**2).sum() + 10 * termination.mean()


def compute_residuals(log: EncodedLog, model: DynamicsModel) -> np.ndarray:
    """Return the standardised errors of the next signals and then of the reward, in every row."""
    rows = np.arange(len(log.steps.first), dtype=np.int32)
    return np.asarray(_compute_errors(model, log.encoder, log.device_steps, rows)[0])


_compute_errors = eqx.filter_jit(DynamicsModel.compute_errors)


class Episodes(NamedTuple):
    """Held-out stretches of a log that start at a sequence's first row, or continue a long one."""

    starts: np.ndarray
    lengths: np.ndarray
    """In logged steps."""
    horizons: np.ndarray
    """The logged length, or for an episode that terminated, that of the longest one."""
    returns: np.ndarray

    @staticmethod
    def from_log(log: EncodedLog) -> Episodes:
        """Return up to `MAX_EPISODE_COUNT` stretches, evenly spread over the held-out rows."""
        rows = log.held_out_rows
        runs = np.split(rows, np.flatnonzero((np.diff(rows) > 1) | log.steps.first[rows[1:]]) + 1)
        # At least ten stretches, since their differences show the uncertainty.
        size = max(len(rows) // 10, 1) if len(runs) < 10 else MAX_EPISODE_ROWS
        size = min(size, MAX_EPISODE_ROWS)
        runs = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        runs = runs[:: 1 + (len(runs) - 1) // MAX_EPISODE_COUNT]
        starts, lengths = np.array([(run[0], len(run)) for run in runs], np.int32).T
        longest = min(int(np.bincount(log.steps.first.cumsum()[log.steps.is_step]).max()), size)
        horizons = np.where(log.steps.terminated[starts + lengths - 1], longest, lengths)
        returns = np.array([log.steps.reward[run].sum(dtype=float) for run in runs])
        return Episodes(starts, lengths, horizons, returns)


def simulate_episodes(
    log: EncodedLog, model: DynamicsModel, network: ControllerNetwork, episodes: Episodes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rewards, the actions and the signals of `network`, with axes (row, episode, ...).

    The model's residuals on the logged rows are added again, as the disturbances that occurred.
    Each reward is weighted by the probability that its episode has lasted so long.
    """
    offsets = np.arange(episodes.horizons.max(), dtype=np.int32)[:, None]
    rows = episodes.starts + offsets % episodes.lengths
    reward, action, signals = jax.device_get(
        _simulate_rows(model, network, log.encoder, log.device_steps, rows)
    )
    return reward * (offsets < episodes.horizons), action, signals


@eqx.filter_jit
def _simulate_rows(
    model: DynamicsModel,
    network: ControllerNetwork,
    encoder: HistoryEncoder,
    steps: LoggedSteps,
    rows: Array,
) -> tuple[Array, Array, Array]:
    low, high = (
        jnp.append(extreme(steps.signals, axis=0), extreme(steps.reward))
        for extreme in (jnp.min, jnp.max)
    )

    def simulate_row(state: tuple, row: Array) -> tuple[tuple, tuple]:
        memory, signals, survival = state
        features = encoder.features(memory)
        action = network.select_action(features)
        predicted, logit = model.predict_step(features, action)
        predicted += model.compute_errors(encoder, steps, row)[0]
        outputs = model.center + model.scale * predicted + jnp.pad(signals, ((0, 0), (0, 1)))
        # Outside the logged range, the model has no support.
        outputs = outputs.clip(low, high)
        memory = encoder.push_columns(memory, action, outputs[:, :-1])
        next_state = memory, outputs[:, :-1], survival * jax.nn.sigmoid(-logit)
        return next_state, (survival * outputs[:, -1], action, signals)

    start = steps.take_rows(rows[0])
    state = start.memory, start.signals, jnp.ones_like(start.reward)
    return jax.lax.scan(simulate_row, state, rows)[1]
