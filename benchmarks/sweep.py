"""Wall time of a sweep on one and on two single-core workers. Needs two idle cores."""

import json
import os
import tempfile
from pathlib import Path

from commands import ENDORL_COMMAND, measure_process
from harness import print_header, print_row

PLAN = {
    "envs": ["CartPole-v1", "Pendulum-v1"],
    "seeds": [61, 62, 63, 64],
    "settings": {"state": "all"},
}

if __name__ == "__main__":
    cores, seconds = sorted(os.sched_getaffinity(0)), []
    print_header("workers", "seconds", "speedup")
    for worker_count in (1, 2):
        os.sched_setaffinity(0, cores[:worker_count])
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "plan.json").write_text(json.dumps(PLAN))
            flags = "--workers", str(worker_count), "--out", f"{directory}/sweep"
            command = [*ENDORL_COMMAND, "sweep", f"{directory}/plan.json", *flags]
            seconds.append(measure_process(command, directory).seconds)
        print_row(worker_count, f"{seconds[-1]:.1f}", f"{seconds[0] / seconds[-1]:.2f}×")
