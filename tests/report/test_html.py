import json
import os
import shlex
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import synthetic_envs
from dataset_helpers import discover_from_table, generate_table
from plant_logs import ROLES, simulate_heater
from selenium import webdriver

import endorl
from endorl.cli import main, parse_arguments
from endorl.discovery.result import Link, Signal
from endorl.report import graph_layout
from endorl.report.run_reader import RunReader

RELEASED_RUNS = Path(__file__).parents[1] / "store"
UNSAFE_NAMES = {"x": "<script>document.title=1</script>", "d0": '=1+1"><img src=x>' + "w" * 200}
CHROMIUM_FLAGS = (
    "headless disable-gpu no-first-run disable-background-networking disable-component-update"
)


@pytest.fixture
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in CHROMIUM_FLAGS.split() + (["no-sandbox"] if as_root else []):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def test_page_is_escaped_sortable_responsive_and_offline_in_a_browser(browser, tmp_path):
    discover_from_table(
        generate_table(synthetic_envs.ControllableDistractorEnv).rename(UNSAFE_NAMES), out=tmp_path
    )
    browser.get((tmp_path / "report.html").as_uri())

    def get_column(index):
        cells = browser.find_elements("css selector", f"#verdicts td:nth-child({index})")
        return [cell.text for cell in cells]

    assert browser.title == browser.find_element("tag name", "h1").text == "2 of 9 signals matter"
    assert set(UNSAFE_NAMES.values()) < set(get_column(1))
    assert get_column(2) == ["keep"] * 2 + ["drop"] * 7
    for descending in (False, True):
        browser.find_element("xpath", "//button[.='effect']").click()
        effects = [float(text.split()[0]) for text in get_column(6)]
        assert effects == sorted(effects, reverse=descending)
    for width in (1_280, 360):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []
    reason = browser.find_element("id", "reason-1").text.removeprefix("Reason 1. ")
    assert browser.find_element("tag name", "body").text.count(reason) == 1


def test_a_plant_report_opens_with_the_answer_and_traces_arrows(browser, tmp_path):
    table = simulate_heater().rename({"draft": UNSAFE_NAMES["x"]}).with_columns(idle=1.5)
    endorl.discover(table, setpoint="target", out=tmp_path, **ROLES | {"action": ["power", "idle"]})
    browser.get((tmp_path / "report.html").as_uri())
    opening = browser.find_element("tag name", "body").text[:1_000]
    assert f"make {ROLES['reward']} as high as possible" in opening
    assert f"One more unit of {UNSAFE_NAMES['x']} lowers temp" in opening
    titles = [x.text for x in browser.find_elements("css selector", "figure strong")]
    assert "temp, after +1 in power" in titles
    assert "to idle" in browser.find_element("css selector", "#test-plan + ul").text
    nodes = {x.text: x for x in browser.find_elements("css selector", ".node")}
    assert {"power", "idle"} < set(nodes)
    browser.execute_script("arguments[0].dispatchEvent(new Event('focus'))", nodes["element"])
    traced = {x.text for x in browser.find_elements("css selector", ".node.traced")}
    assert traced == {"power", "element", "temp"}


def test_notebook_table_escapes_signal_names():
    frame = generate_table(synthetic_envs.ExogenousRewardEnv, rows=50).rename(UNSAFE_NAMES)
    html = discover_from_table(frame)[0]._repr_html_()
    assert (html.count("<tr>"), html.count("<script"), html.count("&lt;script")) == (9, 0, 1)


def test_command_line_round_trips_the_settings(tmp_path):
    generate_table(synthetic_envs.ExogenousRewardEnv, rows=50).write_csv(tmp_path / "my log.csv")
    argv = ["discover", str(tmp_path / "my log.csv"), "--action", "a", "--out", str(tmp_path)]
    argv += ["--reward", "-abs(x - 1)", "--ignore", "r", "d0", "--no-check-reward"]
    main(argv)
    parsed = parse_arguments(shlex.split(RunReader(tmp_path).command_line)[1:])
    assert (parsed.env, parsed.settings) == (argv[1], parse_arguments(argv).settings)


@pytest.mark.parametrize(
    ("run_name", "heading"),
    [("format_1", "From actions to reward"), ("format_1_asr", "Structural")],
)
def test_renders_runs_of_earlier_releases(run_name, heading, tmp_path):
    page = endorl.write_report(RELEASED_RUNS / run_name, out=tmp_path / "page.html").read_text(
        "utf-8"
    )
    assert heading in page
    assert "<polyline" in page


def test_comparison_pools_seeds_into_an_interval(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (seed, algo, final_return) in enumerate(
        [(1, "ppo", 1), (2, "ppo", 3), (1, "dqn", 7)]
    ):
        run = shutil.copytree(RELEASED_RUNS / "format_1", Path(str(name)))
        config = json.loads((run / "config.json").read_text())
        config["settings"] |= {"seed": seed, "algo": algo}
        (run / "config.json").write_text(json.dumps(config))
        lines = [{"step": step, "reward": 0, "return": step * final_return} for step in (0, 1)]
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    main(["report", "0", "1", "2"])
    page = Path("comparison.html").read_text("utf-8")
    # Student's t with one degree of freedom is 12.7, and the standard error is 1.
    assert "<td>2</td><td>2 ± 12.7</td>" in page
    assert "<td>--algo dqn</td><td>1</td><td>7</td>" in page


def test_does_not_overwrite_an_unrelated_file(tmp_path):
    (path := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(endorl.EndorlError, match="not a report"):
        endorl.write_report(RELEASED_RUNS / "format_1", out=path)
    assert path.read_text() == "mine"


def test_rejects_a_directory_without_a_run(tmp_path):
    with pytest.raises(endorl.EndorlError, match="contains no run"):
        endorl.write_report(RELEASED_RUNS / "format_1", tmp_path / "absent")


def test_nodes_do_not_overlap_with_200_signals():
    rng, names = np.random.default_rng(0), [f"s{index}" for index in range(200)]
    signals = [Signal(x, "keep" if i < 80 else "drop", "") for i, x in enumerate(names)]
    links = [
        Link(source, str(target), rng.random(), True)
        for index, source in enumerate([*names[:80], "valve"])
        for target in rng.choice(["the reward", *names[:index]], 3)
    ]
    layout = graph_layout.compute_layout(signals, links)
    assert {*names[:80], "valve", "the reward", "120 lead nowhere"} == {
        x.label for x in layout.nodes
    }
    assert 80 < len(layout.edges) < 90
    for a, b in combinations(layout.nodes, 2):
        assert abs(a.x - b.x) > graph_layout.NODE_WIDTH or abs(a.y - b.y) > graph_layout.NODE_HEIGHT


def test_run_warns_instead_of_overwriting_an_unrelated_report(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.warns(UserWarning, match="no report was written"):
        discover_from_table(
            generate_table(synthetic_envs.ExogenousRewardEnv, rows=50), out=tmp_path
        )
    assert (tmp_path / "report.html").read_text() == "mine"
