"""`endorl.train` at its defaults on other people's simulators, beside uniformly random actions.

Needs `gym-electric-motor`, `pcgym` and `gymnasium-robotics`.
"""

import argparse
from time import process_time

import gymnasium as gym
import numpy as np
from harness import format_column, print_header, print_row
from trials import add_trial_arguments, run_trials

import endorl

EPISODE_COUNT, MAX_EPISODE_STEPS = 16, 1_000


def make_motor():
    """Return a DC motor whose current must follow a reference. Exceeding a limit terminates."""
    import gym_electric_motor

    return gym_electric_motor.make("Cont-CC-PermExDc-v0", visualization=())


def make_reactor():
    """Return a stirred tank whose concentration must follow a step in its set point."""
    import pcgym

    step_count = 60
    return pcgym.make_env(
        {
            "model": "cstr",
            "N": step_count,
            "tsim": 25,
            "SP": {"Ca": np.repeat([0.85, 0.9], step_count // 2)},
            "x0": np.array([0.8, 330, 0.8]),
            "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
            "a_space": {"low": np.array([295]), "high": np.array([302])},
            "r_scale": {"Ca": 1e3},
        }
    )


def make_maze():
    """Return a point mass in a U-shaped maze, with a random goal and a sparse reward."""
    return gym.make("gymnasium_robotics:PointMaze_UMaze-v3")


# name: (factory, settings). The motor's penalty for a violation assumes a discount of 0.9.
SIMULATORS = {
    "motor": (make_motor, {}),
    "motor-gamma-0.9": (make_motor, {"ppo": {"gamma": 0.9}}),
    "reactor": (make_reactor, {}),
    "maze": (make_maze, {}),
}


def measure_random_return(env, seed):
    """Return the mean return of uniformly random actions."""
    env.action_space.seed(seed)
    total = 0.0
    for episode in range(EPISODE_COUNT):
        env.reset(seed=seed + episode)
        for _ in range(MAX_EPISODE_STEPS):
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += float(np.sum(reward))
            if terminated or truncated:
                break
    return total / EPISODE_COUNT


def train_on_simulator(name, seed, code_digest):
    """Train once, and return the choice of algorithm, the returns and the dropped signals."""
    (factory, settings), start_time = SIMULATORS[name], process_time()
    agent = endorl.train(factory, seed=seed, progress=False, **settings)
    seconds = process_time() - start_time
    evaluation = endorl.evaluate(
        agent, factory, episodes=EPISODE_COUNT, max_steps=MAX_EPISODE_STEPS
    )
    return {
        "algo": agent.config.algo,
        "dropped": [x.name for x in agent.relevance.signals if x.verdict == "drop"],
        "return": float(evaluation.returns.mean()),
        "random_return": measure_random_return(factory(), seed),
        "episode_length": float(evaluation.lengths.mean()),
        "cpu_seconds": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulators", nargs="+", choices=SIMULATORS, default=list(SIMULATORS))
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    keys = "return", "random_return", "episode_length", "cpu_seconds"
    print_header("simulator", "algorithm", *(key.replace("_", " ") for key in keys), "dropped")
    cases = {name: {"name": name} for name in arguments.simulators}
    for name, results in run_trials(train_on_simulator, cases, arguments, [__file__]):
        dropped = ", ".join(sorted({x for result in results for x in result["dropped"]}))
        figures = (format_column(results, key, 1) for key in keys)
        print_row(name, results[0]["algo"], *figures, dropped)
