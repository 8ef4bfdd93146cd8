"""Kill long commands at random times, resume them, and compare them with uninterrupted runs."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from commands import ENDORL_COMMAND
from harness import print_header, print_row

import endorl
from endorl.storage.files import read_arrays

PLAN = {"envs": ["CartPole-v1"], "seeds": [0, 1], "settings": {"steps": 60_000, "state": "all"}}
COMMANDS = {
    "train": ["train", "endorl/DistractedCartPole-v0", "--steps", "60000", "--resume"],
    "train, DQN": ["train", "CartPole-v1", "--algo", "dqn", "--steps", "30000", "--resume"],
    "fit": ["fit", "CartPole-v1", "--steps", "8000", "--resume"],
    "sweep": ["sweep", "plan.json", "--workers", "1"],
}


def read_logged_progress(out):
    """Return the total steps, or updates for `fit`, in the metrics files under `out`."""
    progress = 0
    for path in out.rglob("metrics.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        if records := [json.loads(line) for line in lines if line.endswith("\n")]:
            progress += records[-1].get("update", records[-1]["step"])
    return progress


def read_checkpoint_progress(out):
    """Return the total steps, or updates for `fit`, in the checkpoints under `out`."""
    headers = (read_arrays(path)[1] for path in out.rglob("checkpoint.safetensors"))
    return sum(fields.get("step", fields.get("updates")) for fields in headers)


def start_command(arguments, out):
    """Start endorl with `arguments` and `--out`, and discard its output."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": out.parent}
    return psutil.Popen([*ENDORL_COMMAND, *arguments, "--out", str(out)], **options)


def wait_for_progress(process, out, min_progress):
    """Wait until `process` exits, or has written metrics that reach `min_progress`."""
    start_time = time.time()
    while process.poll() is None:
        has_written = any(path.stat().st_mtime > start_time for path in out.rglob("metrics.jsonl"))
        if has_written and read_logged_progress(out) >= min_progress:
            return
        time.sleep(0.01)


def kill_and_count_orphans(process):
    """Kill `process`, and return how many of its descendants still run a second later."""
    children = process.children(recursive=True)
    process.kill()
    _, alive = psutil.wait_procs(children, timeout=1)
    return sum(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in alive)


def kill_and_resume(arguments, directory, kill_count, rng):
    """Kill and resume runs `kill_count` times in all, check the models, and return table cells."""
    reference = directory / "uninterrupted"
    assert start_command(arguments, reference).wait() == 0
    total_progress = read_logged_progress(reference)
    lost_fractions, orphan_count, run_count = [], 0, 0
    while len(lost_fractions) < kill_count:
        out = directory / f"interrupted-{run_count}"
        run_count += 1
        while True:
            # Most kills would otherwise occur during imports or compilation.
            min_progress = read_checkpoint_progress(out) + int(rng.random() < 0.8)
            process = start_command(arguments, out)
            wait_for_progress(process, out, min_progress)
            if len(lost_fractions) < kill_count:
                time.sleep(rng.exponential(0.5))
                if process.poll() is None:
                    orphan_count += kill_and_count_orphans(process)
            if process.wait() == 0:
                break
            assert process.returncode < 0
            lost_progress = read_logged_progress(out) - read_checkpoint_progress(out)
            lost_fractions.append(lost_progress / total_progress)
            for model_path in out.rglob("model.safetensors"):
                endorl.load(model_path.parent)
        for expected_path in reference.rglob("model.safetensors"):
            actual_path = out / expected_path.relative_to(reference)
            np.testing.assert_equal(read_arrays(actual_path), read_arrays(expected_path))
    return len(lost_fractions), run_count, f"{max(lost_fractions):.1%}", orphan_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=13, help="for each command")
    kill_count, rng = parser.parse_args().kills, np.random.default_rng(0)
    print_header("command", "kills", "runs, all identical", "most work lost", "orphan processes")
    for name, arguments in COMMANDS.items():
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "plan.json").write_text(json.dumps(PLAN))
            print_row(name, *kill_and_resume(arguments, Path(directory), kill_count, rng))
