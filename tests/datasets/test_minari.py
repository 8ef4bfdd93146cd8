import json

import numpy as np
import pytest
import synthetic_envs
from gymnasium import spaces
from probe_envs import CounterEnv, ProbeEnv

import endorl

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def isolate_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def discover_signals(source, **settings):
    return endorl.discover(source, progress=False, **settings)


def test_a_saved_dataset_gives_the_same_verdicts_by_id_by_path_and_as_an_object(tmp_path):
    direct = discover_signals(
        synthetic_envs.TerminatingExogenousRewardEnv, steps=8_000, save_dataset="lab/exit-v0"
    )
    dataset = minari.load_dataset("lab/exit-v0")
    assert (dataset.total_steps, dataset.env_spec) == (direct.steps, None)
    for source in ("lab/exit-v0", tmp_path / "minari/lab/exit-v0", dataset):
        assert discover_signals(source).keep == direct.keep == ["x", "v", "d0"]
    with pytest.raises(endorl.EndorlError, match="is in use"):
        discover_signals(synthetic_envs.ExogenousRewardEnv, save_dataset="lab/exit-v0")
    with pytest.raises(endorl.EndorlError, match="--reward describes a table"):
        discover_signals("lab/exit-v0", reward="r")


def test_saved_episodes_keep_final_observations_and_terminations(tmp_path):
    discover_signals(CounterEnv, steps=8, num_envs=2, save_dataset=tmp_path / "counts")
    episodes = list(minari.MinariDataset(tmp_path / "counts/data"))
    assert [x.observations.ravel().tolist() for x in episodes] == [[0, 1, 2, 3]] * 2
    assert episodes[0].rewards.tolist() == [1, 2, 3]
    assert episodes[0].terminations.tolist() == [False, False, True]


def test_nested_spaces_round_trip_and_a_dataset_without_spaces_is_rejected(tmp_path):
    pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2, 2), np.float64)])
    env = ProbeEnv(
        spaces.Dict([("z", pair), ("a", spaces.MultiBinary(2))]), spaces.Discrete(3, start=5)
    )
    direct = discover_signals(env, steps=200, save_dataset=tmp_path / "nested")
    for episode in minari.MinariDataset(tmp_path / "nested/data"):
        assert set(episode.observations["z"][0]) <= {-1, 0, 1}
        assert set(episode.actions) <= {5, 6, 7}
    assert sorted(discover_signals(tmp_path / "nested").keep) == sorted(direct.keep)
    metadata = tmp_path / "nested/data/metadata.json"
    stored = json.loads(metadata.read_text())
    metadata.write_text(json.dumps({k: x for k, x in stored.items() if k != "action_space"}))
    with pytest.raises(endorl.EndorlError, match="stores no spaces"):
        discover_signals(tmp_path / "nested")
