import pytest
from probe_envs import SignMatchingEnv, train_small_agent

from endorl.training import advantage_monitor


@pytest.mark.parametrize("repeat", [1, 4])
def test_threshold_allows_for_as_many_looks_as_the_run_takes(repeat, mock_discovery, monkeypatch):
    look_counts = []

    def record_look_count(significance, test_count, look_count):
        look_counts.append(look_count)
        return float("inf")

    monkeypatch.setattr(advantage_monitor, "compute_z_threshold", record_look_count)
    mock_discovery("kdd")
    train_small_agent(
        lambda: SignMatchingEnv(length=1_000),
        steps=4_096 * repeat,
        explore_steps=512,
        control={"repeat": repeat},
    )
    assert len(look_counts) <= look_counts[0] < 2 * len(look_counts)
