"""PPO with DAE against PPO with GAE. Each is tuned over the same candidate hyperparameters."""

import argparse

import numpy as np
from harness import evaluate_agent, format_column, get_column, print_header, print_row, run_grid

import endorl
from endorl.config import read_preset

SEEDS = (51, 52, 53, 54, 55)
ESTIMATORS = {
    "GAE": ("gae", {}),
    "DAE": ("dae", {}),
    "DAE with no residual": ("dae", {"residual_weight": 0.0}),
}
# The training return is averaged over this final fraction of the steps.
FINAL_STEP_FRACTION = 0.05


def sample_candidates(search_space, count):
    """Return the defaults, then `count` samples stratified by the values of each setting."""
    rng = np.random.default_rng(0)
    columns = [rng.permutation(np.resize(x, count)).tolist() for x in search_space.values()]
    return [{}, *(dict(zip(search_space, row, strict=True)) for row in zip(*columns, strict=True))]


CANDIDATES = sample_candidates(
    {
        "learning_rate": [1e-3, 2e-3, 3e-3],
        "entropy": [0.003, 0.01, 0.03],
        "clip": [0.1, 0.2],
        "gamma": [0.98, 0.99, 0.999],
        "lam": [0.8, 0.9, 0.95],
        "segment_steps": [1, 4],
    },
    9,
)
MINATAR_CANDIDATES = [
    {"learning_rate": 2e-3, "entropy": 0.03, "lam": 0.9},
    {"learning_rate": 3e-3, "entropy": 0.01, "lam": 0.8},
    {"learning_rate": 3e-3, "entropy": 0.03, "lam": 0.7},
]
MINATAR_ENVS = ["Asterix-MinAtar", "SpaceInvaders-MinAtar"]
# name: (the environments that are tuned together, their settings, the candidates, the tuning seeds)
GROUPS = {
    "Pendulum": (["Pendulum-v1"], {"steps": 50_000, "ppo": {}}, CANDIDATES, (100, 101, 102)),
    "LunarLander": (["LunarLander-v3"], {"steps": 200_000, "ppo": {}}, CANDIDATES, (100, 101, 102)),
    "MinAtar": (MINATAR_ENVS, read_preset("minatar"), MINATAR_CANDIDATES, (100,)),
}


def run_estimator_trial(env, **settings):
    """Return the training return at the end of training, and that of deterministic actions."""
    import jax

    training_returns = []

    def callback(metrics, agent):
        if metrics["step"] >= (1 - FINAL_STEP_FRACTION) * settings["steps"]:
            training_returns.append(metrics["return"])

    agent = endorl.train(env, callback=callback, progress=False, **settings | {"state": "all"})
    # Evaluation synchronizes at every step, which is slow on a GPU that other trials share.
    with jax.default_device(jax.devices("cpu")[0]):
        final_return = evaluate_agent(agent, env)
    return {"training_return": float(np.mean(training_returns)), "final_return": final_return}


def build_case(env, settings, estimator, candidate):
    """Return the arguments of one trial."""
    advantage, estimator_settings = ESTIMATORS[estimator]
    ppo = settings["ppo"] | candidate | estimator_settings
    return settings | {"env": env, "advantage": advantage, "ppo": ppo}


def tune_estimators(estimators, envs, settings, candidates, seeds):
    """Return each estimator's best candidate, by mean return in units of each task's std."""
    cases = {
        (index, estimator, env): build_case(env, settings, estimator, candidate)
        for index, candidate in enumerate(candidates)
        for estimator in estimators
        for env in envs
    }
    mean_returns = [
        np.mean(get_column(results, "training_return") + get_column(results, "final_return"))
        for _, results in run_grid(run_estimator_trial, cases, seeds)
    ]
    scores = np.reshape(mean_returns, (len(candidates), len(estimators), len(envs)))
    best_indices = (scores / scores.std(axis=(0, 1))).mean(axis=2).argmax(axis=0)
    return {name: candidates[index] for name, index in zip(estimators, best_indices, strict=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args()
    print_header("task", "steps", "estimator", "sampled actions", "deterministic actions", "chosen")
    for envs, settings, candidates, tuning_seeds in map(GROUPS.get, arguments.groups):
        best = tune_estimators(arguments.estimators, envs, settings, candidates, tuning_seeds)
        cases = {
            (env, estimator): build_case(env, settings, estimator, best[estimator])
            for env in envs
            for estimator in arguments.estimators
        }
        for (env, estimator), results in run_grid(run_estimator_trial, cases, arguments.seeds):
            returns = (format_column(results, key) for key in ("training_return", "final_return"))
            print_row(env, f"{settings['steps']:,}", estimator, *returns, best[estimator])
