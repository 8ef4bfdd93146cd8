"""The choice behind `--algo auto`. It never depends on timing, so that runs are reproducible."""

from collections.abc import Collection

from endorl.algorithms.registry import ALGORITHMS, ActionSpace, classify_action_space
from endorl.core.protocols import Env

PPO_STEPS_PER_SQUARED_DIMENSION = 50_000
"""PPO needs about this many steps, times the square of the number of continuous actions."""


def select_algorithm(env: Env, budget: int, configured: Collection[str]) -> str:
    """Return the name of the algorithm to train on `env`.

    SAC learns from far fewer steps than PPO, and PPO takes far less time for each step. So SAC is
    chosen where it applies, unless `budget` is enough for PPO or steps cost almost nothing.

    Args:
        env: The environment.
        budget: The number of environment steps.
        configured: The algorithms whose settings the user gave. If there are any, one of them is
            chosen.
    """
    action_space = classify_action_space(env.actions)
    needs_sac = (
        action_space is ActionSpace.BOUNDED_BOX
        and budget < PPO_STEPS_PER_SQUARED_DIMENSION * env.actions.size**2
        and not (env.is_jittable or env.observations.images)
    )
    ranking = ["sac" if needs_sac else "ppo", *ALGORITHMS]
    return min(
        configured or ranking,
        key=lambda name: (action_space not in ALGORITHMS[name].action_spaces, ranking.index(name)),
    )
