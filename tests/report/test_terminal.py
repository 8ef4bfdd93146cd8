from gymnasium import spaces
from probe_envs import ProbeEnv
from rich.console import Console

import endorl
from endorl.discovery.result import NEVER_VARIED, Signal
from endorl.report.formatting import merge_constant_signals
from endorl.report.terminal import format_signal_verdicts

NAMES = ["[bold]x[/bold]", "\x1b[2J", ":smile:"]


def render_signals(width):
    space = spaces.Dict({name: spaces.Discrete(2) for name in NAMES})
    relevance = endorl.discover(lambda: ProbeEnv(space), steps=64, progress=False)
    console = Console(width=width, force_terminal=False)
    with console.capture() as capture:
        console.print(format_signal_verdicts(relevance, width=width))
    return capture.get()


def test_escapes_markup_and_control_codes_in_names():
    text = render_signals(200)
    assert all(name in text for name in ("[bold]x[/bold]", r"\x1b[2J", ":smile:"))
    assert "\x1b" not in text


def test_narrow_terminal_omits_repeated_reasons():
    assert (render_signals(200).count("As above"), render_signals(80).count("As above")) == (0, 2)


def test_merges_constant_signals_into_one_row():
    names = [f"stuck_{index}" for index in range(3)]
    signals = [Signal(name, "unsure", NEVER_VARIED) for name in names]
    merged = merge_constant_signals([*signals, Signal("level", "keep", "It matters.")])
    assert [signal.name for signal in merged] == ["level", ", ".join(names)]
