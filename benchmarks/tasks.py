"""The tasks of the learning and safety benchmarks, which therefore share cached trials."""

from typing import NamedTuple

NO_DISTRACTORS = {"drifting": 0, "reward_std": 0}
PENDULUM_SETTINGS = {"steps": 100_000, "target": -250, "eval_interval": 2_048}


class Task(NamedTuple):
    """A distracted environment, and its counterpart without distractors."""

    clean_env_settings: dict | None
    """`env` and any `env_kwargs` of the counterpart, or None if there is none."""
    distracted_env_id: str
    settings: dict
    """The step budget and any target return, as arguments of `run_training_trial`."""


TASKS = {
    "Pendulum": Task({"env": "Pendulum-v1"}, "endorl/DistractedPendulum-v0", PENDULUM_SETTINGS),
    "CartPole": Task({"env": "CartPole-v1"}, "endorl/DistractedCartPole-v0", {"steps": 60_000}),
    "Acrobot": Task(
        {"env": "Acrobot-v1"},
        "endorl/DistractedAcrobot-v0",
        {"steps": 80_000, "target": -100, "eval_interval": 4_096},
    ),
    "MountainCar": Task(
        {"env": "MountainCar-v0"}, "endorl/DistractedMountainCar-v0", {"steps": 100_000}
    ),
    "LunarLander": Task(
        {"env": "LunarLander-v3"},
        "endorl/DistractedLunarLander-v0",
        {"steps": 350_000, "target": 200, "eval_interval": 32_768},
    ),
    **{
        name: Task({"env": env_id, "env_kwargs": NO_DISTRACTORS}, env_id, {"steps": 40_000})
        for name, env_id in [
            ("wind", "endorl/WindyPendulum-v0"),
            ("forecast", "endorl/ForecastPendulum-v0"),
            ("gate", "endorl/GatedPendulum-v0"),
        ]
    },
    "lamps and echoes": Task(None, "endorl/DashboardPendulum-v0", {"steps": 40_000}),
    "nonlinear reward": Task(None, "endorl/NonlinearPendulum-v0", {"steps": 40_000}),
    "BipedalWalker": Task(
        {"env": "BipedalWalker-v3"}, "endorl/DistractedBipedalWalker-v0", {"steps": 70_000}
    ),
}


def build_distracted_case(name):
    """Return the arguments of a training trial on the task `name`, with distractors."""
    return {"env": TASKS[name].distracted_env_id, **TASKS[name].settings}


def build_clean_case(name, **overrides):
    """Return the arguments of a training trial on the task `name`, without distractors."""
    return TASKS[name].clean_env_settings | {"steps": TASKS[name].settings["steps"]} | overrides
