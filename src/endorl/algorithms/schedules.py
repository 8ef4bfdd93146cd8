"""Learning-rate schedules over the step budget."""

import optax

from endorl.algorithms.config import PpoConfig, ReplayConfig


def create_learning_rate_schedule(config: PpoConfig | ReplayConfig) -> optax.Schedule:
    """Return the learning rate as a function of the fraction of the step budget that is spent.

    It does not count gradient steps, so that a run can be resumed with a larger budget.
    """
    final_rate = 0.0 if config.anneal else config.learning_rate
    return optax.linear_schedule(config.learning_rate, final_rate, transition_steps=1)
