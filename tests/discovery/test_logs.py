from functools import cache

import numpy as np
import polars as pl
import pytest
import synthetic_envs
from dataset_helpers import discover_from_table, generate_table, get_answers

import endorl


@cache
def get_distractor_table():
    return generate_table(synthetic_envs.ControllableDistractorEnv)


def discover_answers(table, **settings):
    _, signals = discover_from_table(table, **settings)
    return {name: get_answers(signal) for name, signal in signals.items()}


@pytest.mark.parametrize("env_class", synthetic_envs.ENV_CLASSES)
def test_retains_relevant_signals_and_drops_distractors(env_class):
    row_count = 16_000 if env_class is synthetic_envs.TerminatingExogenousRewardEnv else 8_000
    relevance, _ = discover_from_table(generate_table(env_class, rows=row_count))
    assert set(env_class.relevant_signals) <= set(relevance.keep)
    assert len(set(relevance.keep) - set(env_class.relevant_signals)) <= 1


def test_result_is_invariant_to_column_order():
    table = get_distractor_table()
    relevance, signals = discover_from_table(table)
    reversed_relevance, reversed_signals = discover_from_table(table[table.columns[::-1]])
    assert signals == reversed_signals
    assert get_answers(signals["lamp"]) == (True, False, False, "drop")
    assert list(reversed_signals) == list(signals)[::-1]
    rows = np.random.default_rng(0).standard_normal((50, 9))
    rewards = relevance.exogenous_reward(rows, rows)
    reversed_rewards = reversed_relevance.exogenous_reward(rows[:, ::-1], rows[:, ::-1])
    np.testing.assert_allclose(rewards, reversed_rewards, atol=1e-4)
    assert np.std(rewards - rows[:, 3:5] @ [5, -3]) < 0.1


def test_without_a_reward_only_controllable_is_answered():
    _, signals = discover_from_table(get_distractor_table().drop("r"), reward=None)
    assert get_answers(signals["x"]) == (True, None, None, "unsure")
    assert get_answers(signals["d5"]) == (False, None, None, "unsure")
    assert "--reward" in signals["x"].remedy
    table = generate_table(synthetic_envs.CollisionEnv).drop("r")
    relevance, _ = discover_from_table(table, reward=None)
    assert not relevance.get_verdict_mask("drop").any()


def test_a_reward_may_be_an_expression():
    relevance, _ = discover_from_table(get_distractor_table(), reward="-abs(X - 1)", ignore="r")
    assert relevance.keep == ["x", "v"]


POLICIES = {
    "linear": lambda obs, *_: -0.3 * obs["x"] - 0.5 * obs["v"] + 0.1 * obs["d0"],
    "saturating": lambda obs, *_: np.clip(-obs["x"] - 2 * obs["v"] + obs["d0"] + obs["d4"], -1, 1),
    "switching": lambda obs, *_: np.sign(-obs["x"] - 2 * obs["v"] + obs["d0"] + obs["d4"]),
    "integrating": lambda obs, previous, _: 0.9 * previous - 0.1 * obs["v"] + 0.1 * obs["d0"],
}


@pytest.mark.parametrize("policy_name", POLICIES)
def test_closed_loop_actions_make_every_signal_unsure(policy_name):
    relevance, signals = discover_from_table(
        generate_table(synthetic_envs.ExogenousRewardEnv, policy=POLICIES[policy_name])
    )
    assert set(map(get_answers, signals.values())) == {(None, None, None, "unsure")}
    assert "closed loop" in signals["d5"].reason
    assert "closed loop" in relevance.notes.warnings[-1]


@pytest.mark.parametrize("policy_name", ["linear", "switching"])
def test_feedback_with_some_random_actions_gives_verdicts(policy_name):
    def policy(obs, previous, rng):
        if rng.random() < 0.2:
            return rng.choice([-1, 1])
        return POLICIES[policy_name](obs, previous, rng)

    table = generate_table(synthetic_envs.ExogenousRewardEnv, policy=policy)
    assert discover_from_table(table)[0].keep == ["x", "v"]


def test_too_few_action_changes_are_inconclusive():
    table = get_distractor_table().with_columns(a=(pl.col("e") // 20).cast(float), e=0)
    assert all(
        "too few independent moves" in x.reason for x in discover_from_table(table)[0].signals
    )


class DeadTimeEnv(synthetic_envs.ExogenousRewardEnv):
    """The force is the square of an action from 20 steps ago."""

    length = 1_000

    def reset(self, *, seed=None, options=None):
        self.queue = [0.0] * 20
        return super().reset(seed=seed)

    def compute_force(self, state, action):
        self.queue.append(action)
        return 3 * self.queue.pop(0) ** 2 - 1


def test_a_delayed_nonlinear_effect_is_found():
    relevance, signals = discover_from_table(
        generate_table(DeadTimeEnv, policy=lambda obs, previous, rng: rng.uniform(-1, 1))
    )
    assert relevance.keep == ["x", "v"]
    assert get_answers(signals["v"]) == (True, True, True, "keep")


class DelayedCostEnv(synthetic_envs.DampedMassEnv):
    """The cost of `x` reaches the reward three steps later, through a delay line."""

    extra_signals = ("cost0", "cost1", "cost2")

    def update_state(self, previous, action):
        self.state |= {
            "cost0": abs(previous["x"]),
            "cost1": previous["cost0"],
            "cost2": previous["cost1"],
        }

    def compute_reward(self, state, action):
        return -state["cost2"] - 0.1 * action**2


class ActionDependentDelayedCostEnv(DelayedCostEnv):
    def compute_reward(self, state, action):
        return -state["cost2"] * (1 + 0.5 * action)


def test_costs_already_incurred_are_dropped_unless_an_action_can_change_them():
    relevance, signals = discover_from_table(generate_table(DelayedCostEnv))
    assert {"x", "v"} <= set(relevance.keep)
    for name in ("cost1", "cost2"):
        assert get_answers(signals[name]) == (True, True, False, "drop")
    relevance, _ = discover_from_table(generate_table(ActionDependentDelayedCostEnv))
    assert {"cost0", "cost1", "cost2"} <= set(relevance.keep)


def test_a_shared_drift_creates_no_established_edge():
    table = generate_table(synthetic_envs.DampedMassEnv, rows=12_000)
    drift = np.cumsum(np.random.default_rng(1).normal(0, 0.05, len(table)))
    _, signals = discover_from_table(table.with_columns(pl.col("v", "d0", "d1", "r") + 2 * drift))
    assert signals["v"].verdict == "keep"
    for signal in (signals["d0"], signals["d1"]):
        assert True not in get_answers(signal)
    assert "drift" in signals["d0"].reason + signals["d1"].reason


def test_redundant_signals_are_grouped_and_a_constant_is_retained():
    table = get_distractor_table().with_columns(
        copy=2 * pl.col("x"), cubed=pl.col("v") ** 3, stuck=4.2
    )
    relevance, signals = discover_from_table(table)
    assert {"x", "copy", "v", "cubed", "stuck"} <= set(relevance.keep)
    assert (signals["x"].stand_ins, signals["copy"].stand_ins) == (("copy",), ("x",))
    assert all(bool(x.remedy) == (x.verdict == "unsure") for x in relevance.signals)


def test_missing_cells_change_no_answer_unless_most_of_a_signal_is_missing():
    rng, table = np.random.default_rng(0), get_distractor_table()
    incomplete = table.with_columns(
        pl.when(pl.Series(rng.random(len(table)) > missing_fraction)).then(name).alias(name)
        for name, missing_fraction in (dict.fromkeys(table.columns[1:], 0.02) | {"d5": 0.9}).items()
    )
    expected = discover_answers(table) | {"d5": (False, None, None, "unsure")}
    assert discover_answers(incomplete) == expected


def test_a_late_reward_is_rejected_unless_declared():
    table = generate_table(synthetic_envs.ActionPriceEnv)
    delayed = table.with_columns(pl.col("r").shift(1).over("e"))
    with pytest.raises(endorl.EndorlError, match="Add --late-reward"):
        discover_from_table(delayed)
    with pytest.raises(endorl.EndorlError, match="Leave out --late-reward"):
        discover_from_table(table, late_reward=True)
    assert discover_answers(delayed, late_reward=True) == discover_answers(table)
    assert "x" in discover_from_table(delayed, check_reward=False)[0].keep


def test_subsampling_retains_rare_events():
    table = generate_table(synthetic_envs.ExogenousRewardEnv, rows=40_000)
    is_event = np.isin(np.arange(len(table)) // 40, [130, 333, 610, 777])
    table = table.with_columns(
        d5=pl.col("d5") + 30 * is_event, r=pl.col("r") + pl.col("a") * 9 * is_event
    )
    relevance, _ = discover_from_table(table, max_rows=6_000)
    assert relevance.steps < 6_000
    assert "d5" in relevance.keep
    assert "d4" not in relevance.keep


@pytest.mark.parametrize("length", [2, 7])
def test_transitions_do_not_cross_short_episodes(length):
    table = (
        generate_table(synthetic_envs.ExogenousRewardEnv)
        .with_row_index()
        .with_columns(e=pl.col("index") // length)
    )
    relevance, _ = discover_from_table(
        table.drop("index").sort(pl.col("e").hash(), maintain_order=True)
    )
    assert {"x", "v"} <= set(relevance.keep)
    assert relevance.steps <= 6_000 * (length - 1) / length + 1


def test_episodes_of_one_row_are_rejected():
    with pytest.raises(endorl.EndorlError, match="Check --episode"):
        discover_from_table(get_distractor_table().with_columns(e=pl.int_range(pl.len())))
