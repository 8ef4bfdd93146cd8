"""Wall time of every command as a process: command line and API, cold and warm, small and large.

Run it on an idle Linux machine. `--only` selects rows by a substring of their name, and `--peers`
also runs the scripts that compare with other libraries, which need `.[peers]`.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import print_header, print_row
from plants import COLUMN_ROLES, generate_plant_log

import endorl
from endorl.training.run_metadata import flatten_settings, format_flag

ENDORL_COMMAND = [sys.executable, "-m", "endorl"]
ENV_ID = "endorl/DistractedPendulum-v0"
PEER_SCRIPTS = "cartpole", "throughput", "off_policy", "memory", "logs", "toy_speed", "image_speed"
API_FUNCTION_NAMES = {"report": "write_report"}
# Calls an API function twice. The duration of the second call ends its output.
API_PROGRAM = """
import time, endorl
endorl.{0}({1!r}, **{2!r})
start_time = time.perf_counter()
endorl.{0}({1!r}, **{3!r})
print(time.perf_counter() - start_time)
"""


class ProcessMeasurement(NamedTuple):
    """The wall time, the peak resident memory and the output of a process."""

    seconds: float
    peak_megabytes: float
    stdout: str


def measure_process(command, cache_directory=None):
    """Run `command`, with JAX's compilation cache in `cache_directory` if that is given."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    if cache_directory:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stdout:
        process = subprocess.Popen(command, env=variables, stdout=stdout, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            raise RuntimeError(f"{command} exited with code {os.waitstatus_to_exitcode(status)}.")
        stdout.seek(0)
        return ProcessMeasurement(seconds, usage.ru_maxrss * 1024 / 1e6, stdout.read())


def generate_cases(directory, seed):
    """Yield (name, command, source, settings). A name with 10× follows the row that it scales."""
    run_directory, structured_env_id = str(directory / "main"), "endorl/Structured-v0"

    def build_case(name, command, source, **settings):
        return name, command, str(source), {"seed": seed, **settings}

    yield build_case("train, the README's job", "train", ENV_ID)
    yield build_case("train, PPO", "train", "CartPole-v1", steps=100_000)
    yield build_case("train, PPO, 10× the steps", "train", "CartPole-v1", steps=1_000_000)
    for algo, env in {"dqn": "CartPole-v1", "ddpg": "Pendulum-v1", "cmaes": "CartPole-v1"}.items():
        yield build_case(f"train, {algo}", "train", env, algo=algo, steps=20_000)
    for state in ("all", "endogenous", "asr"):
        name = f"train, state {state}"
        yield build_case(name, "train", structured_env_id, algo="ppo", state=state, steps=12_000)
    yield build_case("discover, 35 signals", "discover", ENV_ID, steps=20_000)
    yield build_case("discover, 10× the steps", "discover", ENV_ID, steps=200_000)
    yield build_case(
        "discover, 10× the signals", "discover", ENV_ID, steps=20_000, env_kwargs={"drifting": 347}
    )
    for suffix in ("csv", "tsv", "parquet", "xlsx"):
        path = directory / f"log.{suffix}"
        yield build_case(f"discover, {suffix}", "discover", path, **COLUMN_ROLES)
    path = directory / "long.csv"
    yield build_case("discover, csv, 10× the rows", "discover", path, **COLUMN_ROLES)
    yield build_case("discover, Minari", "discover", directory / "dataset")
    yield build_case("fit", "fit", structured_env_id)
    yield build_case("fit, 10× the steps", "fit", structured_env_id, steps=250_000)
    yield "evaluate", "evaluate", run_directory, {"episodes": 20}
    yield "evaluate, 10× the episodes", "evaluate", run_directory, {"episodes": 200}
    yield "export", "export", run_directory, {}
    yield "report", "report", run_directory, {}


def write_inputs(directory, seed):
    """Write the tables, the Minari dataset and the run that the cases read."""
    table, _ = generate_plant_log(seed)
    table.write_csv(Path(directory, "log.csv"))
    table.write_csv(Path(directory, "log.tsv"), separator="\t")
    table.write_parquet(Path(directory, "log.parquet"))
    table.write_excel(Path(directory, "log.xlsx"))
    generate_plant_log(seed, row_count=200_000)[0].write_csv(Path(directory, "long.csv"))
    endorl.discover(ENV_ID, save_dataset=f"{directory}/dataset", progress=False)
    endorl.train(ENV_ID, algo="ppo", steps=10_000, out=f"{directory}/main", progress=False)


def measure_case(command, source, settings, output_directory):
    """Return the table cells of a case: cold and warm from the command line, then from the API."""
    suffix = {"export": ".onnx", "report": ".html"}.get(command, "")

    def build_settings(index):
        if command == "evaluate":
            return settings
        return settings | {"out": f"{output_directory}/{index}{suffix}"}

    def measure_command_line(index):
        items = flatten_settings(build_settings(index)).items()
        flags = shlex.split(" ".join(format_flag(name, value) for name, value in items))
        arguments = [*ENDORL_COMMAND, command, source, *flags]
        return measure_process(arguments, output_directory / "cache")

    cold, warm = measure_command_line(0), measure_command_line(1)
    function_name = API_FUNCTION_NAMES.get(command, command)
    program = API_PROGRAM.format(function_name, source, build_settings(2), build_settings(3))
    api = measure_process([sys.executable, "-c", program])
    warm_api_seconds = float(api.stdout.split()[-1])
    seconds = cold.seconds, warm.seconds, api.seconds - warm_api_seconds, warm_api_seconds
    return *(f"{x:.1f}" for x in seconds), f"{cold.peak_megabytes:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=61)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--peers", action="store_true")
    arguments, script_directory = parser.parse_args(), Path(__file__).parent
    print_header("seconds", "command, cold", "warm", "Python, cold", "warm", "peak memory, MB")
    help_seconds = measure_process([*ENDORL_COMMAND, "--help"]).seconds
    print_row("--help", f"{help_seconds:.2f}", "", "", "", "")
    with tempfile.TemporaryDirectory() as directory:
        # In a separate process, because a child's peak memory starts at its parent's.
        program = f"import commands; commands.write_inputs({directory!r}, {arguments.seed})"
        subprocess.run([sys.executable, "-c", program], cwd=script_directory, check=True)
        for index, (name, *case) in enumerate(generate_cases(Path(directory), arguments.seed)):
            if not arguments.only or any(substring in name for substring in arguments.only):
                print_row(name, *measure_case(*case, Path(directory, str(index))))
    scripts = [] if arguments.only else ["calls"]
    if arguments.peers:
        scripts += PEER_SCRIPTS
    for script in scripts:
        print(f"\n{script}.py", flush=True)
        subprocess.run([sys.executable, script_directory / f"{script}.py"], check=True)
