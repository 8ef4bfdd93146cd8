"""`train` on episodic logs, which no linear model describes."""

import numpy as np
import polars as pl
import pytest

import endorl

pytestmark = pytest.mark.filterwarnings("ignore::endorl.OutOfRangeWarning")
ROW_COUNT = 3_000


def test_mixed_actions_learn_from_a_random_log_and_survive_a_reload(tmp_path):
    rng = np.random.default_rng(0)
    position, noise, push = rng.uniform(-1, 1, (3, ROW_COUNT))
    side, gear = rng.choice(["left", "right"], ROW_COUNT), rng.choice([0, 5, 20], ROW_COUNT)
    reward = (gear == np.where(side == "left", 5, 20)) - (push - position / 2) ** 2
    columns = {"position": position, "noise": noise, "side": side, "push": push, "gear": gear}
    table = pl.DataFrame(columns | {"reward": reward, "episode": np.arange(ROW_COUNT) // 10})
    roles = {
        "action": ("gear", "push"),
        "categorical": "gear",
        "episode": "episode",
        "check_order": False,
    }
    offline = {"updates": 1_000, "gamma": 0.5}
    endorl.train(table, reward="reward", offline=offline, out=tmp_path, progress=False, **roles)
    agent = endorl.load(tmp_path)
    actions, _ = agent.predict({"position": [0.8, -0.8], "side": ["Left", "right"], "noise": 0})
    np.testing.assert_allclose(actions, [[5, 0.4], [20, -0.4]], atol=0.15)
    evaluation = agent.offline_evaluation
    assert (evaluation.method, evaluation.verdict) == ("model-free", "better")
    # The best policy earns 1 in each step.
    assert evaluation.improvement == pytest.approx(1 - reward.mean(), abs=0.15)


@pytest.mark.slow
def test_a_minari_dataset_gives_an_agent_for_its_own_environment(tmp_path):
    pytest.importorskip("minari")
    pytest.importorskip("onnxruntime")
    dataset = str(tmp_path / "dataset")
    endorl.discover("CartPole-v1", steps=4_000, save_dataset=dataset, progress=False)
    agent = endorl.train(dataset, offline={"updates": 1_000, "departure": 1}, progress=False)
    # The logged episodes last about 20 steps.
    assert endorl.evaluate(agent, "CartPole-v1", episodes=8, max_steps=200).returns.mean() > 50
    assert endorl.export(agent, tmp_path / "policy.onnx") == 0
