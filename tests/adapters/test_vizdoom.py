import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from endorl.adapters.factory import make_gymnasium, open_env
from endorl.adapters.vizdoom import register_vizdoom_envs
from endorl.core.image_preprocessing import ImageConfig

SCRIPT = """
import sys
from endorl.adapters.factory import make_gymnasium
env = make_gymnasium("VizdoomTakeCover-v1")
env.reset(seed=0)
print(env.step(0)[1], env.unwrapped.game.get_instance_id(), flush=True)
sys.stdin.read()
env.close()
"""


@pytest.mark.parametrize("signal_number", [None, signal.SIGTERM, signal.SIGKILL])
def test_leaves_no_file_or_process_after_exit_or_signal(signal_number, tmp_path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    command, environ = [sys.executable, "-c", SCRIPT], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environ, **options) as process:
        reward, instance_id = process.stdout.readline().split()
        children = psutil.Process(process.pid).children(recursive=True)
        assert (reward, len(children)) == ("1.0", 2)
        if signal_number:
            process.send_signal(signal_number)
        # stdout reaches EOF only after every process that inherited it has exited.
        process.communicate(timeout=30)
    assert not list(tmp_path.iterdir())
    assert not list(Path("/dev/shm").glob(f"*{instance_id}"))


@pytest.mark.parametrize("is_factory", [False, True])
def test_episode_timeout_truncates_with_the_last_frame(is_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    register_vizdoom_envs()
    env_id, keywords = "VizdoomBasic-v1", {"episode_timeout": 3, "screen_resolution": "RES_160X120"}
    source = (lambda: gym.make(env_id, **keywords)) if is_factory else env_id
    options = {"keywords": None if is_factory else keywords, "image": ImageConfig()}
    with closing(open_env(source, num_envs=1, seed=0, **options)) as env:
        _, step = env.reset()
        while not (step.terminated | step.truncated).any():
            previous_obs, (_, step) = step.obs, env.step(None, np.zeros((1, 1), int))
    assert (step.terminated[0], step.truncated[0]) == (False, True)
    assert step.obs.any()
    np.testing.assert_array_equal(step.obs, previous_obs)


@pytest.mark.parametrize(
    "keywords",
    [{"scenario_config_file": "custom/basic.cfg"}, {"doom_scenario_path": "custom/basic.wad"}],
)
def test_resolves_a_scenario_path_against_the_working_directory(keywords, tmp_path, monkeypatch):
    scenarios = Path(pytest.importorskip("vizdoom").scenarios_path)
    monkeypatch.chdir(tmp_path)
    Path("custom").mkdir()
    for name in ("basic.cfg", "basic.wad"):
        shutil.copy(scenarios / name, "custom")
    with make_gymnasium("VizdoomBasic-v1", **keywords) as env:
        env.reset(seed=0)
        assert Path(env.unwrapped.game.get_doom_scenario_path()).samefile("custom/basic.wad")
