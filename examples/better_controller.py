"""From a historian's export of a sluggish loop to a better controller in an ONNX file."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import onnxruntime

import endorl

DIRECTORY = Path("runs/dryer")


def run_dryer(control, row_count, seed):
    """Return rows of (moisture, feed, set point, steam). Steam acts three rows late."""
    rng, rows, state = np.random.default_rng(seed), [], None
    moisture, feed, setpoint, steam = 12.0, 30.0, 12.0, [40.0] * 3
    for index in range(row_count):
        if index % 100 == 99:
            setpoint = round(rng.uniform(10, 14), 1)
        readings = [moisture + rng.normal(0, 0.05), feed, setpoint]
        valve, state = control(readings, state)
        rows.append([*readings, valve])
        steam.append(valve)
        moisture += (12 - 0.3 * (steam.pop(0) - 40) + 0.5 * (feed - 30) - moisture) / 15
        feed += 0.02 * (30 - feed) + rng.normal(0, 0.4)
    return np.array(rows)


def control_as_today(readings, integral):
    error = readings[0] - readings[2]
    integral = (integral or 0) + error / 30
    return 40 + 1.5 * (error + integral), integral


def write_export(path):
    lines = ["Time;Moisture %;Feed t/h;Moisture SP;Steam valve"]
    for index, row in enumerate(run_dryer(control_as_today, 8_000, seed=0)):
        time = datetime(2027, 1, 4) + timedelta(seconds=10 * index)
        lines.append(";".join([str(time), *(f"{x:.2f}".replace(".", ",") for x in row)]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), "utf-8")


def control_with_onnx(readings, state):
    if state is None:
        state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    action, state = session.run(None, {"obs": np.array([readings]), "state": state})
    return action[0, 0], state


if __name__ == "__main__":
    write_export(DIRECTORY / "export.csv")
    agent = endorl.train(
        DIRECTORY / "export.csv",
        action="Steam valve",
        setpoint="Moisture SP",
        reward='-abs("Moisture %" - "Moisture SP")',
        offline={"updates": 150},
        out=DIRECTORY / "controller",
    )
    evidence = agent.offline_evaluation
    print(f"Verdict: {evidence.verdict}, by {evidence.low:.2f} to {evidence.high:.2f} per row.")

    endorl.export(agent, DIRECTORY / "controller.onnx")
    session = onnxruntime.InferenceSession(DIRECTORY / "controller.onnx")
    for name, control in (("today's controller", control_as_today), ("ONNX", control_with_onnx)):
        moisture, _, setpoint, _ = run_dryer(control, 4_000, seed=1).T
        print(f"Mean error with {name}: {np.abs(moisture - setpoint).mean():.2f}")
