"""Training, discovery and inference with action masks, nested actions and named signals."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from space_envs import (
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    CountdownEnv,
    MaskedEnv,
    NestedActionEnv,
)

import endorl
from endorl.algorithms.dqn import compute_td_targets
from endorl.algorithms.replay_buffer import Transitions
from endorl.core.errors import UsageError
from endorl.maths.distributions import Categorical

train = partial(endorl.train, progress=False, steps=2048)
discover = partial(endorl.discover, progress=False)


@pytest.fixture(scope="module")
def masked_agent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("masked")
    train(MaskedEnv, steps=8192, out=directory)
    return endorl.load(directory)


def test_agent_takes_the_best_allowed_action(masked_agent):
    masks = np.array([[1, 1, 1, 1], [1, 0, 1, 0], [1, 0, 0, 0]], bool)
    action, _ = masked_agent.predict(np.zeros((3, 2)), action_masks=masks)
    assert action.tolist() == [3, 2, 0]


def test_sampled_actions_are_allowed(masked_agent):
    masks = np.tile([1, 1, 0, 0], (200, 1))
    action, _ = masked_agent.predict(np.zeros((200, 2)), deterministic=False, action_masks=masks)
    assert set(action) == {0, 1}


@pytest.mark.parametrize(
    ("masks", "message"),
    [(None, "action_masks is required"), ([0, 0, 0, 0], "allows no action"), ([1], "1 entries")],
)
def test_predict_rejects_an_invalid_mask(masked_agent, masks, message):
    with pytest.raises(UsageError, match=message):
        masked_agent.predict(np.zeros(2), action_masks=masks)


@pytest.mark.parametrize(
    ("source", "space", "settings"),
    [
        ("method", spaces.MultiDiscrete([2, 3]), {"advantage": "dae"}),
        ("observation", spaces.MultiBinary(2), {"algo": "dqn", "dqn": {"updates": 4}}),
        ("info", spaces.Discrete(4), {"algo": "cmaes"}),
    ],
)
def test_learners_take_no_masked_action(source, space, settings, tmp_path):
    pytest.importorskip("onnxruntime")
    factory = partial(MaskedEnv, source, space)
    agent = train(factory, state="all", **settings)
    assert endorl.evaluate(agent, factory, episodes=8).lengths.tolist() == [5] * 8
    wrapper = agent.wrap(factory())
    wrapper.reset(seed=0)
    assert wrapper.action_masks().tolist() == wrapper.unwrapped.mask.tolist()
    assert endorl.export(agent, tmp_path / "policy.onnx") == 0


def test_td_target_ignores_masked_actions():
    # The one-hot encoding of the mask [1, 0, 1].
    next_obs = jnp.array([[0.0, 1, 1, 0, 0, 1]])
    transitions = Transitions(None, next_obs, None, jnp.zeros(1), None, jnp.ones(1))

    def q_network(features):
        return jnp.array([1.0, 9.0, 2.0])

    distribution = Categorical((3,), is_masked=True)
    assert compute_td_targets(q_network, q_network, distribution, transitions).tolist() == [2.0]


def test_discovery_keeps_a_signal_that_only_predicts_the_mask():
    verdicts = [signal.verdict for signal in discover(CountdownEnv, steps=4096).signals]
    assert verdicts[0] == "keep" != verdicts[1]


def test_frontier_search_takes_no_masked_action():
    class MovingEnv(MaskedEnv):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs * 0.1 + action / 4, *rest

    relevance = discover(MovingEnv, steps=16_384, keep=["obs[0]"], significance=1e-6)
    assert relevance.signals[0].controllable


def test_controllers_take_no_masked_action(masked_agent):
    for policy in (masked_agent, lambda obs: 3):
        assert discover(MaskedEnv, policy=policy, steps=4096).steps > 2048


@pytest.mark.parametrize("settings", [{"state": "asr"}, {"state": "endogenous"}])
def test_learnt_state_rejects_masks(settings):
    with pytest.raises(UsageError, match="Action masks require --state all"):
        train(MaskedEnv, **settings)


@pytest.mark.parametrize("space", [DISCRETE_ACTIONS, CONTINUOUS_ACTIONS])
def test_agent_returns_nested_actions(space, tmp_path):
    pytest.importorskip("onnxruntime")
    factory = partial(NestedActionEnv, space)
    train(factory, algo="ppo", state="all", out=tmp_path)
    agent = endorl.load(tmp_path)
    assert agent.predict(np.zeros(2))[0] in space
    relevance = discover(factory, policy=agent, steps=4096)
    expected = "action.gear" if space is DISCRETE_ACTIONS else "action[0][0]"
    assert (expected, "the reward") in {(link.source, link.target) for link in relevance.links}
    assert endorl.export(agent, tmp_path / "policy.onnx") < 1e-4


def test_nested_actions_round_trip_through_minari(tmp_path):
    pytest.importorskip("minari")
    factory, path = partial(NestedActionEnv, DISCRETE_ACTIONS), str(tmp_path / "data")
    discover(factory, policy=lambda obs: DISCRETE_ACTIONS.sample(), steps=2048, save_dataset=path)
    assert "action.gear" in {link.source for link in discover(path).links}


def test_names_identify_signals(tmp_path):
    names = ["position", "noise"]
    relevance = discover(CountdownEnv, steps=2048, names=names, drop=["noise"], out=tmp_path / "a")
    assert relevance.wrap(CountdownEnv()).names[0] == "position"
    train(CountdownEnv, signals=str(tmp_path / "a"), out=tmp_path / "b")
    agent = train(CountdownEnv, out=tmp_path / "b", resume=True, steps=3072)
    assert agent.signals[:2] == ["position", "action_mask[0]"]
    assert len(endorl.evaluate(agent, CountdownEnv, episodes=2).returns) == 2
