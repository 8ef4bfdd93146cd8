import os
import subprocess
import sys
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import psutil
import pytest
from probe_envs import create_crash_callback, read_run_metrics, train_small_agent
from subprocess_envs import MaskedRandomWalkEnv, RandomWalkEnv

import endorl
from endorl.adapters.factory import open_env
from endorl.core.errors import SimulatorError, UsageError
from endorl.core.processes import wait_for_exit
from endorl.storage.files import read_arrays

UNGUARDED_SCRIPT = """
import time
import gymnasium as gym
from endorl.adapters.factory import open_env

class BlockingEnv(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        import os
        print(os.getpid(), flush=True)
        time.sleep(600)

gym.register("Blocking-v0", BlockingEnv)
open_env("Blocking-v0", num_envs=1, seed=0, subprocesses=True).reset()
"""


def list_worker_pids():
    children = psutil.Process().children()
    return {x.pid for x in children if x.status() != "zombie" and "--pipe" in x.cmdline()}


def test_resumed_run_in_subprocesses_equals_the_in_process_run(tmp_path):
    env_id, settings = "subprocess_envs:RandomWalk-v0", {"num_envs": 2, "steps": 2048}
    settings |= {"state": "all", "control": {"repeat": 2}}
    train_small_agent(env_id, out=tmp_path / "expected", **settings)
    settings |= {"out": tmp_path / "actual", "subprocesses": True}
    with pytest.raises(RuntimeError):
        train_small_agent(env_id, callback=create_crash_callback(1000), **settings)
    train_small_agent(env_id, resume=True, **settings)
    runs = tmp_path / "actual", tmp_path / "expected"
    np.testing.assert_equal(*map(read_run_metrics, runs))
    np.testing.assert_equal(*(read_arrays(run / "model.safetensors")[0] for run in runs))


def test_workers_overlap_repeat_seeds_and_forward_attributes():
    env = open_env(lambda: RandomWalkEnv(step_seconds=0.5), num_envs=2, seed=0, subprocesses=True)
    with closing(env):
        first_obs = env.reset()[1].obs
        env.step(None, np.zeros((2, 1), int))
        assert max(x["start_time"] for x in env.infos) < min(x["end_time"] for x in env.infos)
        env.rewind_seeds()
        np.testing.assert_array_equal(env.reset()[1].obs, first_obs)
        proxy = env.envs[0]
        assert proxy.get_wrapper_attr("step_count") == 1 and not proxy.has_wrapper_attr("absent")
        pid, has_jax = proxy.get_wrapper_attr("get_process_status")()
        assert pid in list_worker_pids() and not has_jax
    assert not psutil.pid_exists(pid)


def test_action_masks_equal_those_in_process():
    observations = []
    for subprocesses in (False, True):
        env = open_env(MaskedRandomWalkEnv, num_envs=2, seed=0, subprocesses=subprocesses)
        with closing(env):
            env.reset()
            observations.append([env.step(None, np.zeros((2, 1), int))[1].obs for _ in range(20)])
    np.testing.assert_array_equal(*observations)
    assert set(np.array(observations)[..., -1].flat) == {0, 1}


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "raised RuntimeError.'overheated'"), ("kill", "signal 15")]
)
def test_failing_worker_is_named_and_leaves_a_checkpoint_and_no_process(fault, cause, tmp_path):
    if fault == "kill" and os.name == "nt":
        pytest.skip("Windows reports no signal")
    pids_before, settings = list_worker_pids(), {"num_envs": 2, "state": "all", "out": tmp_path}
    with pytest.raises(
        SimulatorError, match=rf"step 300. The subprocess of environment \d.*{cause}"
    ):
        train_small_agent(lambda: RandomWalkEnv(fault, 300), subprocesses=True, **settings)
    assert list_worker_pids() <= pids_before
    train_small_agent(RandomWalkEnv, resume=True, **settings)
    assert endorl.load(tmp_path).signals


def test_busy_worker_of_an_unguarded_script_exits_when_its_parent_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        worker_pid = int(parent.stdout.readline())
        parent.kill()
    watcher = threading.Thread(target=wait_for_exit, args=(worker_pid,), daemon=True)
    watcher.start()
    watcher.join(10)
    assert not watcher.is_alive()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (gym.make("CartPole-v1"), "an id or a factory"),
        (lambda lock=threading.Lock(): lock, "can be pickled"),  # noqa: B008
        ("CartPole-v9", "Cannot make the environment"),
    ],
    ids=["object", "unpicklable", "unknown"],
)
def test_unsupported_source_is_rejected(source, message):
    with pytest.raises(UsageError, match=message):
        open_env(source, num_envs=1, seed=0, subprocesses=True)
