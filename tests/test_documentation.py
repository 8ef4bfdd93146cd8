"""The documentation's examples. Commands are only parsed, since each feature's tests run them."""

import re
import shlex
import shutil
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest

import endorl
from endorl.cli import main, parse_arguments
from endorl.config import TrainConfig
from endorl.core.validation import apply_overrides
from endorl.sweeps.plan import Plan

ROOT = Path(__file__).parents[1]
PAGES = {x.stem: x.read_text("utf-8") for x in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def find_code_blocks(page, language):
    return [textwrap.dedent(x) for x in re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)]


def find_commands():
    """Return the arguments of every documented `endorl` command that is not a synopsis."""
    lines = [
        x
        for page in sorted(PAGES)
        for block in find_code_blocks(page, "sh")
        for x in block.splitlines()
    ]
    lines += re.findall(r"^`(endorl .*?)`", PAGES["results"], re.M)
    matches = [re.search(r"\bendorl (.*)", line) for line in lines]
    return [x[1] for x in matches if x and not re.search(r"DIR\.\.\.|\[|FILE", x[1])]


@pytest.mark.parametrize("command", find_commands())
def test_a_documented_command_parses(command):
    argv = shlex.split(command, comments=True)
    if "--init-from" in argv:
        # The parser reads the source's settings.
        argv[argv.index("--init-from") + 1] = str(ROOT / "tests/store/format_1")
    if argv[0] == "reproduce" and "--out" not in argv:
        argv += ["--out", "DIR"]
    assert type(parse_arguments(argv)).__name__.lower() == argv[0]


@pytest.mark.parametrize(
    ("page", "check"),
    [
        ("advantage", lambda x: (x["per_input"].shape, x["heat_map"].shape) == ((5,), (16, 5))),
        ("README", lambda x: len(x["agent"].signals) in (4, 5)),
        ("tasks", lambda x: x["env"].reset(seed=0)[0].shape == (96, 96, 3)),
        ("usage", lambda x: x["returns"].mean() > 100 and x["agent"].signals),
    ],
)
def test_the_python_blocks_of_a_page_run(page, check, tmp_path, monkeypatch):
    if page == "tasks":
        pytest.importorskip("Box2D")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for program in find_code_blocks(page, "python"):
        exec(program, namespace)
    assert check(namespace)


def test_the_onnx_example_matches_predict(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/store/format_1", "runs/pendulum")
    ((command,), (program,)) = (find_code_blocks("other-stacks", x) for x in ("sh", "python"))
    main(command.split()[1:])
    observations = np.random.default_rng(0).standard_normal((20, 3), np.float32)
    namespace = {"onnxruntime": onnxruntime, "observations": observations}
    exec(program, namespace)
    assert (namespace["actions"] == endorl.load("runs/pendulum").predict(observations)[0]).all()


def test_the_documented_settings_files_are_valid(tmp_path):
    (settings,), (plan,) = (
        map(tomllib.loads, find_code_blocks(x, "toml")) for x in ("usage", "sweeps")
    )
    assert apply_overrides(TrainConfig(), settings).ppo.hidden == (128, 128)
    assert len(apply_overrides(Plan(), plan).create_jobs(tmp_path)) == 2 * 5 * 2 * 2


@pytest.mark.parametrize("page", sorted(PAGES))
def test_relative_links_and_anchors_resolve(page):
    directory = ROOT if page == "README" else ROOT / "docs"
    for file, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", PAGES[page]):
        assert (directory / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[Path(file).stem or page], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
