"""How `cases.py` generates and reads each plant log, and the ground truth of its signals."""

from collections.abc import Callable
from typing import NamedTuple

from problems.plant import Truth

TANK_REWARD = "-abs(temp - setpoint)"


class LogCase(NamedTuple):
    """A log simulator, the arguments of `discover` for it, and the ground truth by signal name."""

    simulate: Callable
    """`simulate(module, seed)` returns a pandas frame. `module` is the directory's `logs.py`."""
    action: str
    reward: str
    truths: dict


def build_truths(needed, irrelevant, controllable):
    """Return the ground truth by signal name, from the names in each category."""
    roles = dict.fromkeys(needed, "needed") | dict.fromkeys(irrelevant, "irrelevant")
    return {name: Truth(name, role, name in controllable) for name, role in roles.items()}


def build_tank_log(simulate, action="valve"):
    """Return a case of the heated tank, whose action is the valve or the set point."""
    # Whichever of the valve and the set point is not the action is a needed signal.
    other_input = "setpoint" if action == "valve" else "valve"
    truths = build_truths(
        needed=("temp", "steam_flow", "feed_flow", "feed_temp", other_input),
        irrelevant=("casing_temp", "ambient", "vibration", "other_unit"),
        controllable=("temp", "steam_flow", "casing_temp", "valve"),
    )
    return LogCase(simulate, action, TANK_REWARD, truths)


def simulate_closed_loop(module, seed):
    return module.simulate_tank(seed)


def simulate_dithered(module, seed):
    return module.simulate_tank(seed, dither_std=1)


def simulate_oversampled(module, seed):
    return module.simulate_tank(seed, 40_000, dither_std=3, dither_hold=20, rows_per_minute=20)


def simulate_upstream(module, seed):
    frame = simulate_dithered(module, seed)
    return frame.assign(feed_flow=frame.feed_flow.shift(-120)).dropna()


LOGS = {
    "closed_loop": build_tank_log(simulate_closed_loop),
    "closed_loop_setpoint": build_tank_log(simulate_closed_loop, action="setpoint"),
    "dithered": build_tank_log(simulate_dithered),
    "oversampled": build_tank_log(simulate_oversampled),
    "upstream_120": build_tank_log(simulate_upstream),
    # No data can tell whether the dose moves purity or feed_color, so neither is scored.
    "confounded": LogCase(
        lambda module, seed: module.simulate_confounded(seed),
        "dose",
        "-abs(purity - 90)",
        build_truths(needed=(), irrelevant=("ambient",), controllable=()),
    ),
    "rare_bypass": LogCase(
        lambda module, seed: module.simulate_rare_bypass(seed),
        "heater",
        "-abs(temp - 50)",
        build_truths(needed=("temp", "bypass"), irrelevant=(), controllable=("temp",)),
    ),
    "range_finder": LogCase(
        lambda module, seed: module.simulate_range_finder(seed),
        "action",
        "reward",
        build_truths(needed=("level", "distance"), irrelevant=(), controllable=("level",)),
    ),
}
