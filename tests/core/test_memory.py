import pytest

from endorl.core import memory
from endorl.core.errors import UsageError


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": "200000000"}),
        ("0::/pod/job", {"pod/memory.max": "200000000", "pod/job/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "200000000"}),
    ],
)
def test_applies_the_lowest_cgroup_limit(membership, limits, tmp_path, monkeypatch):
    for name, content in (limits | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    memory.check_memory_limit(200_000_000, "A replay buffer", "")
    with pytest.raises(UsageError, match=r"memory limit is 0\.2 GB"):
        memory.check_memory_limit(200_000_001, "A replay buffer", "")


def test_uses_physical_memory_without_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "missing")
    with pytest.raises(UsageError, match="this machine has"):
        memory.check_memory_limit(10**18, "A replay buffer", "")
