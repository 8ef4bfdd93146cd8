"""What `discover` says of public plant logs. The argument is the directory that holds them."""

import sys
from pathlib import Path

from harness import print_header, print_row

import endorl

LOGS = {
    "open_fdd/AHU7.csv": {
        "action": ["Clg Vlv Cmd (%)", "Prht Vlv Cmd (%)", "OA Damper Cmd (%)"],
        "setpoint": "Eff SAT Sp (°F)",
        "reward": '-abs("SAT (°F)" - "Eff SAT Sp (°F)")',
    },
    "cascaded_tanks/dataBenchmark.csv": {"action": "uEst", "reward": "-abs(yEst - 5)"},
    "quadrotor/quadrotor_model.csv": {"action": ["u0", "u1", "u2", "u3"], "reward": "-abs(vz)"},
    "tennessee_eastman/tep_d00_te.csv": {
        "action": [f"XMV{number}" for number in range(1, 12)],
        "reward": "-abs(XMEAS9 - 120.4)",
    },
}


def list_signals(relevance, field, value):
    """Return the names of the signals whose `field` is `value`, with commas."""
    return ", ".join(x.name for x in relevance.signals if getattr(x, field) == value) or "none"


if __name__ == "__main__":
    print_header("log", "moved", "not moved", "dropped", "responses", "actions to test")
    for relative_path, settings in LOGS.items():
        result = endorl.discover(Path(sys.argv[1], relative_path), progress=False, **settings)
        print_row(
            relative_path,
            list_signals(result, "controllable", True),
            list_signals(result, "controllable", False),
            list_signals(result, "verdict", "drop"),
            len(result.responses),
            len(result.test_plan),
        )
