"""`train` on logs of a medium policy with 90% noise signals, against d3rlpy's TD3+BC and IQL.

Needs `.[mujoco]`, and d3rlpy installed with `--no-deps` for Gymnasium, which it pins to 1.0.
"""

import argparse
import itertools
import time

import gymnasium as gym
import numpy as np
import polars as pl
from harness import CACHE_DIRECTORY, format_column, print_header, print_row
from trials import add_trial_arguments, run_trials

import endorl

NOISE_RATIO, EPISODE_COUNT, SCORING_SEED = 9, 20, 10_000
# id: (the return at which the logged policy stops training, rollouts between its checks, rows)
TASKS = {"Pendulum-v1": (-900, 1, 20_000), "Hopper-v5": (1_000, 4, 50_000)}
PEER_UPDATE_COUNT = 30_000
LEARNERS = ("endorl", "TD3+BC", "IQL")


def make_noisy_env(env_id, seed):
    env, rng = gym.make(env_id), np.random.default_rng(seed)
    size = env.observation_space.shape[0]
    space = gym.spaces.Box(-np.inf, np.inf, ((1 + NOISE_RATIO) * size,))
    return gym.wrappers.TransformObservation(
        env, lambda x: np.float32([*x, *rng.standard_normal(NOISE_RATIO * size)]), space
    )


def record_log(env_id, seed):
    """Return the rows of a half-trained SAC's sampled actions. They are cached."""
    path = CACHE_DIRECTORY / f"medium-{env_id}-{seed}.parquet"
    if not path.exists():
        target, interval, row_count = TASKS[env_id]
        iterations = itertools.count()

        def is_below_target(_, agent):
            is_due = next(iterations) % interval == interval - 1
            settings = {"episodes": 8, "deterministic": False}
            return not is_due or endorl.evaluate(agent, **settings).returns.mean() < target

        agent = endorl.train(
            env_id, algo="sac", state="all", seed=seed, progress=False, callback=is_below_target
        )
        env, rows, episode = make_noisy_env(env_id, seed), [], 0
        while len(rows) < row_count:
            (obs, _), has_ended, episode = (
                env.reset(seed=1_000 * seed + episode),
                False,
                episode + 1,
            )
            while not has_ended:
                action, _ = agent.predict(obs[: len(obs) // (1 + NOISE_RATIO)], deterministic=False)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                rows.append([*obs, *action, reward, terminated, episode])
                obs, has_ended = next_obs, terminated or truncated
        names = [f"obs[{x}]" for x in range(len(obs))] + [f"u{x}" for x in range(len(action))]
        frame = pl.DataFrame(np.array(rows), [*names, "reward", "terminated", "episode"])
        frame.write_parquet(path)
    return pl.read_parquet(path)


def train_endorl(log, actions, seed, **settings):
    roles = {"reward": "reward", "terminated": "terminated", "episode": "episode"}
    return endorl.train(log, action=actions, seed=seed, progress=False, **roles, **settings)


def train_peer(log, actions, seed, learner):
    """Return the `predict` of d3rlpy's learner, with the scalers of its own reproductions."""
    import d3rlpy
    from d3rlpy import preprocessing

    d3rlpy.seed(seed)
    terminated = log["terminated"].to_numpy() > 0
    is_last = np.diff(log["episode"].to_numpy(), append=0) != 0
    arrays = log.select("^obs.*$"), log.select(actions), log["reward"]
    dataset = d3rlpy.dataset.MDPDataset(
        *(x.to_numpy().astype("f") for x in arrays), terminated, is_last & ~terminated
    )
    scalers = {
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "action_scaler": preprocessing.MinMaxActionScaler(),
    }
    config = d3rlpy.algos.TD3PlusBCConfig(**scalers)
    if learner == "IQL":
        reward_scaler = preprocessing.ReturnBasedRewardScaler(multiplier=1_000.0)
        config = d3rlpy.algos.IQLConfig(reward_scaler=reward_scaler, **scalers)
    algorithm = config.create()
    algorithm.fit(
        dataset,
        PEER_UPDATE_COUNT,
        PEER_UPDATE_COUNT,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
    )
    return lambda obs, state: (algorithm.predict(obs[None])[0], None)


def score_policy(predict, env_id):
    env, total = make_noisy_env(env_id, SCORING_SEED), 0.0
    for episode in range(EPISODE_COUNT):
        (obs, _), state, has_ended = env.reset(seed=SCORING_SEED + episode), None, False
        while not has_ended:
            action, state = predict(obs, state)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, has_ended = total + reward, terminated or truncated
    return total / EPISODE_COUNT


def run_trial(env_id, learner, seed, code_digest):
    log, result = record_log(env_id, seed), {"verdict": ""}
    actions = [name for name in log.columns if name.startswith("u")]
    start_time = time.process_time()
    if learner == "endorl":
        agent = train_endorl(log, actions, seed)
        predict, evaluation = agent.predict, agent.offline_evaluation
        bounds = (x * len(log) / log["episode"].max() for x in (evaluation.low, evaluation.high))
        result["verdict"] = "{}: {:,.0f} to {:,.0f}".format(evaluation.verdict, *bounds)
    else:
        predict = train_peer(log, actions, seed, learner)
    result["seconds"] = time.process_time() - start_time
    result["logged"] = log["reward"].sum() / log["episode"].max()
    return result | {"gain": score_policy(predict, env_id) - result["logged"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    cases = {
        (task, learner): {"env_id": task, "learner": learner}
        for task in arguments.tasks
        for learner in arguments.learners
    }
    print_header("task", "learner", "logged return", "gain", "CPU seconds", "estimated gain")
    for case, results in run_trials(run_trial, cases, arguments, [__file__]):
        columns = (format_column(results, key) for key in ("logged", "gain", "seconds"))
        print_row(*case, *columns, "; ".join(x["verdict"] for x in results))
