"""A policy for a log whose dynamics no linear model describes, and its evidence."""

from collections.abc import Callable

import numpy as np

from endorl.discovery.result import Relevance
from endorl.offline.encoded_log import EncodedLog, resample_blocks
from endorl.offline.imitation import imitate_actions
from endorl.offline.intervals import estimate_mean
from endorl.offline.neural_dynamics import (
    Episodes,
    compute_residuals,
    fit_dynamics,
    simulate_episodes,
)
from endorl.offline.off_policy_dae import estimate_advantages
from endorl.offline.outcome import TrainingOutcome, describe_replays
from endorl.offline.rebrac import train_rebrac

DEFAULT_UPDATE_COUNT = 20_000
MEMBER_COUNT = 4
DYNAMICS_UPDATE_FRACTION, DAE_UPDATE_FRACTION = 0.3, 0.15


def train_model_free(
    log: EncodedLog, relevance: Relevance, rng: np.random.Generator, notify: Callable[[str], None]
) -> TrainingOutcome:
    """Return ReBRAC's policy, or a clone of the logged one.

    The clone is returned if an action was never excited, or if both estimators expect a loss.

    Args:
        log: The log.
        relevance: Says which actions were excited.
        rng: The source of all randomness.
        notify: Receives the name of each stage.
    """
    clone = imitate_actions(log, log.create_network("model-free", rng), rng)
    if any(x.deficiency for x in relevance.excitation):
        return TrainingOutcome(clone, True, {})
    notify("Training the policy by ReBRAC.")
    update_count = log.config.updates or DEFAULT_UPDATE_COUNT
    network = train_rebrac(log, clone, update_count, rng)
    notify("Estimating the improvement on the held-out rows.")
    episodes, simulations, advantages = Episodes.from_log(log), [], []
    for _ in range(MEMBER_COUNT):
        rows = resample_blocks(log.training_rows, rng)
        model = fit_dynamics(log, rows, 1 + int(DYNAMICS_UPDATE_FRACTION * update_count), rng)
        simulations.append(simulate_episodes(log, model, network, episodes))
        surprise = compute_residuals(log, model)[:, :-1]
        dae_updates = 1 + int(DAE_UPDATE_FRACTION * update_count)
        advantages.append(estimate_advantages(log, network, surprise, rows, dae_updates, rng))
    rewards, actions, signals = map(np.array, zip(*simulations, strict=True))
    gains, rows = rewards.sum(axis=1) - episodes.returns, log.held_out_rows
    estimators = {
        "neural models": estimate_mean(gains, episodes.lengths, rng),
        "off-policy DAE": estimate_mean(-np.array(advantages)[:, rows], np.ones(len(rows)), rng),
    }
    if all(x.improvement < 0 for x in estimators.values()):
        return TrainingOutcome(clone, True, {})
    longest = episodes.lengths.argmax()
    rows = episodes.starts[longest] + np.arange(episodes.lengths[longest])
    changes = (
        simulated[0, : len(rows), longest] - logged[rows]
        for simulated, logged in ((actions, log.steps.action), (signals, log.steps.signals))
    )
    return TrainingOutcome(network, False, estimators, describe_replays(log, rows, *changes))
