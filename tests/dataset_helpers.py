"""Tables in the form that a data logger writes, without final observations."""

import numpy as np
import polars as pl

import endorl

COLUMN_ROLES = {"action": "a", "reward": "r", "episode": "e"}


def sample_sticky_action(obs, previous_action, rng):
    """Return a uniform action with probability 0.4, and otherwise `previous_action`."""
    return rng.uniform(-1, 1) if rng.random() < 0.4 else previous_action


def generate_table(env_class, rows=6_000, policy=sample_sticky_action, seed=0):
    """Return `rows` steps of `policy` in `env_class`, with a column "over" if any terminated."""
    env, rng, steps, episode = env_class(), np.random.default_rng(seed), [], 0
    (obs, _), action = env.reset(seed=seed), 0.0
    for _ in range(rows):
        action = float(policy(obs, action, rng))
        next_obs, reward, terminated, truncated, _ = env.step([action])
        steps.append((episode, *map(float, obs.values()), action, float(reward), bool(terminated)))
        obs = next_obs
        if terminated or truncated:
            obs, episode = env.reset()[0], episode + 1
    table = pl.DataFrame(steps, ["e", *obs, "a", "r", "over"], orient="row")
    return table if table["over"].any() else table.drop("over")


def discover_from_table(table, **settings):
    """Run discovery on `table`, and return the result and its signals by name."""
    roles = COLUMN_ROLES | (
        {"terminated": "over"} if "over" in getattr(table, "columns", ()) else {}
    )
    result = endorl.discover(table, progress=False, **roles | settings)
    return result, {signal.name: signal for signal in result.signals}


def get_answers(signal):
    """Return the three causal properties of `signal`, and its verdict."""
    return signal.controllable, signal.predicts_return, signal.affects_decision, signal.verdict
