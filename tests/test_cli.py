"""The command line, and the process-wide settings that only it may change."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from probe_envs import train_small_agent

import endorl
from endorl.cli import main, parse_arguments

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-P", "-m", "endorl"]


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    task = ["endorl/DistractedPendulum-v0", "--env-kwargs", '{"drifting": 3}']
    main(["train", *task, "--steps", "4096", "--out", str(directory)])
    return directory


def test_train_writes_the_documented_files(run_directory):
    assert json.loads((run_directory / "config.json").read_text())["settings"]["steps"] == 4096
    verdicts = json.loads((run_directory / "signals.json").read_text())
    assert verdicts["format_version"] == 5
    assert [signal["name"] for signal in verdicts["signals"]] == [f"obs[{i}]" for i in range(6)]
    expected_keys = {
        "verdict",
        "controllable",
        "predicts_return",
        "affects_decision",
        "reason",
        "evidence",
    }
    assert expected_keys <= verdicts["signals"][0].keys()
    last_metrics = json.loads((run_directory / "metrics.jsonl").read_text().splitlines()[-1])
    assert {"step", "return", "net_return"} <= last_metrics.keys()


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif"])
def test_evaluate_prints_json_and_records_a_video(suffix, run_directory, tmp_path, capsys):
    video = tmp_path / f"episode.{suffix}"
    flags = ["--episodes", "3", "--max-steps", "9", "--json", "--video", str(video)]
    main(["evaluate", str(run_directory), *flags])
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["lengths"], result["cut_short"]) == (3, [9] * 3, 3)
    assert result["mean_clean_return"] == pytest.approx(np.mean(result["clean_returns"]))
    assert imageio_ffmpeg.count_frames_and_secs(video)[0] == 9


def test_evaluate_explains_each_return(run_directory, capsys):
    argv = ["evaluate", str(run_directory), "--explain", "--explain-steps", "1", "--max-steps", "9"]
    main([*argv, "--json"])
    result = json.loads(capsys.readouterr().out)
    totals = [x["start_value"] + sum(x["skill"]) + sum(x["luck"]) for x in result["explanations"]]
    assert totals == pytest.approx(result["returns"], abs=1e-3)
    main(argv)
    expected_text = f"{result['explanations'][-1]['start_value']:.4g} ± "
    assert expected_text in capsys.readouterr().out
    assert expected_text in (run_directory / "report.html").read_text("utf-8")


def test_a_file_and_flags_override_a_preset(tmp_path):
    (tmp_path / "settings.toml").write_text("[ppo]\nepochs = 3\nminibatch = 7")
    argv = ["train", "X", "--out", "x", "--preset", "minatar", "--ppo.minibatch", "9"]
    ppo = parse_arguments([*argv, "--config", str(tmp_path / "settings.toml")]).settings.ppo
    assert (ppo.channels, ppo.epochs, ppo.minibatch) == ((16,), 3, 9)


def test_discover_prints_a_row_for_each_signal(tmp_path, capsys):
    main(["discover", "probe_envs:SignMatching-v0", "--steps", "2000", "--out", str(tmp_path)])
    rows = [
        line.split()[:2]
        for line in capsys.readouterr().out.splitlines()
        if line.startswith(" obs[")
    ]
    assert sorted(rows) == [["obs[0]", "keep"], ["obs[1]", "drop"], ["obs[2]", "drop"]]


def test_flags_override_the_file_which_overrides_the_defaults(run_directory, tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text("steps = 7\nseed = 5\n[ppo]\ngamma = 0.5\nlam = 0.5\n")
    flags = ["--config", str(file), "--seed", "0", "--ppo.lam", "0.25"]
    settings = parse_arguments(["train", "Any-v0", "--out", "new", *flags]).settings
    assert (settings.steps, settings.seed) == (7, 0)
    assert (settings.ppo.gamma, settings.ppo.lam) == (0.5, 0.25)
    for reuse_flags in (
        ["--out", str(run_directory), "--resume"],
        ["--out", "new", "--config", str(run_directory / "config.json")],
    ):
        assert (
            parse_arguments(["train", "Any-v0", *reuse_flags]).settings
            == endorl.load(run_directory).config
        )


@pytest.mark.parametrize(
    ("command_line", "missing_module", "remedy"),
    [
        ("train Pendulun-v1", None, "Did you mean"),
        ("train nowhere:Thing-v0", None, "module:Id"),
        ("train probe_envs:Words-v0", None, "FilterObservation"),
        ("train probe_envs:BrokenSensor-v0", None, "obs[1] is nan at step 37"),
        ("train CartPole-v1 --backend envpool", "envpool", 'pip install ".[envpool]"'),
        ("train CartPole-v1 --backend gymnax", "gymnax", 'pip install ".[gymnax]"'),
        ("train CartPole-v1 --steps 0", None, "at least 1"),
        ("train CartPole-v1 --config absent.toml", None, "absent.toml"),
        ("train CartPole-v1 --signals absent", None, "does not exist"),
        ("discover CartPole-v1 --keep obs[9]", None, "no signal 'obs[9]'"),
        ("discover CartPole-v1 --steps 1000000000000 --save-dataset data", None, "GB"),
    ],
)
def test_a_usage_error_exits_with_2_and_prints_the_remedy(
    command_line, missing_module, remedy, tmp_path, capsys, monkeypatch
):
    if missing_module:
        monkeypatch.setitem(sys.modules, missing_module, None)
    with pytest.raises(SystemExit) as exit_info:
        main([*command_line.split(), "--out", str(tmp_path)])
    assert exit_info.value.code == 2
    assert remedy in capsys.readouterr().err
    # The corrected command must be able to use the same directory.
    assert not (tmp_path / "config.json").exists()


def test_missing_box2d_names_its_extra(tmp_path):
    code = f"""
import sys
sys.modules["Box2D"], sys.stderr = None, sys.stdout
from endorl.cli import main
try:
    main(["train", "endorl/DistractedLunarLander-v0", "--out", {str(tmp_path)!r}])
except SystemExit as exit:
    print(exit.code)
"""
    assert run_python(code).endswith('pip install ".[box2d]"\n2\n')


def test_parsing_does_not_import_jax():
    statements = [
        "import sys, endorl.cli",
        "endorl.cli.parse_arguments(['train', 'Any-v0', '--out', 'new'])",
        "print('jax' in sys.modules)",
    ]
    assert run_python("\n".join(statements)) == "False\n"


def test_importing_the_library_changes_no_global_state():
    # The dependencies come first, since their imports add warning filters and variables.
    code = """
import gc, logging, os, signal, sys, warnings
import equinox, gymnasium, jax, optax, scipy.linalg, scipy.special, scipy.stats, threadpoolctl
from jax._src import compilation_cache, xla_bridge

def get_global_state():
    return {
        "jax config": dict(jax.config.values),
        "jax backends": xla_bridge.backends_are_initialized(),
        "jax cache": compilation_cache.get_executable_and_time,
        "warnings": (list(warnings.filters), warnings.formatwarning, warnings.showwarning),
        "environment": dict(os.environ),
        "path": (list(sys.path), os.getcwd()),
        "gc": (gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)],
        "logging": (list(logging.root.handlers), logging.root.level),
    }

expected = get_global_state()
from endorl import *
import endorl.cli
print([name for name, value in get_global_state().items() if value != expected[name]])
"""
    assert run_python(code) == "[]\n"


def test_a_command_disables_asynchronous_dispatch(tmp_path):
    code = f"""
import contextlib, sys, jax
from endorl.cli import main
sys.argv = ["endorl", "evaluate", {str(tmp_path)!r}]
with contextlib.suppress(SystemExit):
    main()
print(jax.config.values["jax_cpu_enable_async_dispatch"])
"""
    assert run_python(code) == "False\n"


def test_a_new_process_predicts_the_same_actions(tmp_path):
    agent = train_small_agent("endorl/DistractedPendulum-v0", steps=4_096, out=tmp_path)
    obs = np.random.default_rng(0).standard_normal((4, 35)).tolist()
    code = f"import endorl; print(endorl.load({str(tmp_path)!r}).predict({obs})[0].tolist())"
    assert json.loads(run_python(code)) == agent.predict(obs)[0].tolist()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_command_stopped_by_a_signal_resumes(signal_number, tmp_path):
    argv = ["train", "probe_envs:SignMatching-v0", "--steps", "200000", "--out", str(tmp_path)]
    with subprocess.Popen(
        [*COMMAND, *argv], cwd=TESTS, stderr=subprocess.PIPE, text=True
    ) as process:
        while not (tmp_path / "checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (
        -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
    )
    steps = []
    endorl.train(
        "probe_envs:SignMatching-v0",
        out=tmp_path,
        resume=True,
        callback=lambda metrics, _: bool(steps.append(metrics["step"])),
    )
    logged_steps = [
        json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    assert logged_steps == sorted(set(logged_steps))
    assert logged_steps[-1] == steps[0] > 9_000
