"""Stable-Baselines3's PPO on `relevance.wrap` of the distracted Pendulum. Needs `.[peers]`."""

import math

import gymnasium as gym
import numpy as np
from harness import format_column, parse_seeds, print_header, print_row, run_grid

import endorl

ENV_ID, EPISODE_LENGTH = "endorl/DistractedPendulum-v0", 200
TARGET_RETURN, MAX_STEPS, DISCOVERY_STEPS = -250, 100_000, 4_096
NUM_ENVS, ROLLOUT_STEPS, EVAL_EPISODES = 4, 4_096, 16


def compute_clean_return(model, make_env):
    """Return the mean return of deterministic actions, without the exogenous reward."""
    envs = gym.vector.SyncVectorEnv([make_env] * EVAL_EPISODES)
    (obs, _), returns = envs.reset(seed=model.num_timesteps), 0
    for _ in range(EPISODE_LENGTH):
        obs, reward, _, _, info = envs.step(model.predict(obs, deterministic=True)[0])
        returns += info[endorl.TRUTH_KEY]["clean_reward"] if endorl.TRUTH_KEY in info else reward
    return float(np.mean(returns))


def run_wrapper_trial(task, seed):
    """Train with RL Zoo's settings for Pendulum until the return reaches the target."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    relevance = endorl.discover(ENV_ID, steps=DISCOVERY_STEPS, seed=seed, progress=False)
    make_env = {
        "clean": lambda: gym.make("Pendulum-v1"),
        "distracted": lambda: gym.make(ENV_ID),
        "wrapped": lambda: relevance.wrap(ENV_ID),
    }[task]
    settings = {"gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
    envs = make_vec_env(make_env, NUM_ENVS, seed)
    model = PPO("MlpPolicy", envs, n_steps=ROLLOUT_STEPS // NUM_ENVS, seed=seed, **settings)
    while model.num_timesteps < MAX_STEPS:
        model.learn(ROLLOUT_STEPS, reset_num_timesteps=False)
        if (mean_return := compute_clean_return(model, make_env)) >= TARGET_RETURN:
            steps = model.num_timesteps + (DISCOVERY_STEPS if task == "wrapped" else 0)
            return {"steps": steps, "return": mean_return}
    return {"steps": math.inf, "return": mean_return}


if __name__ == "__main__":
    print_header("task", f"steps to {TARGET_RETURN}, discovery included", "last return")
    cases = {name: {"task": name} for name in ("clean", "wrapped", "distracted")}
    for name, results in run_grid(run_wrapper_trial, cases, parse_seeds()):
        print_row(name, *(format_column(results, x) for x in ("steps", "return")))
