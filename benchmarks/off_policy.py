"""DQN and DDPG against Stable-Baselines3, both at endorl's defaults. Needs `.[peers]`.

Each run has one core. Its time is the whole call, compilation included.
"""

import time
from functools import partial

import gymnasium as gym
import numpy as np
from harness import evaluate_policy, format_column, parse_seeds, print_header, print_row, run_grid

import endorl
from endorl.algorithms.config import DdpgConfig, DqnConfig

NUM_ENVS = 8
# algo: (environment id, steps)
TASKS = {"dqn": ("CartPole-v1", 50_000), "ddpg": ("Pendulum-v1", 20_000)}


def train_endorl(algo, seed):
    """Return endorl's agent and its training time."""
    import jax

    (env, steps), train = TASKS[algo], endorl.train
    jax.clear_caches()
    start_time = time.perf_counter()
    agent = train(env, algo=algo, steps=steps, state="all", seed=seed, progress=False)
    return agent, time.perf_counter() - start_time


def train_peer(algo, seed):
    """Return Stable-Baselines3's model with the same hyperparameters, and its training time."""
    import torch
    from stable_baselines3 import DQN, TD3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(1)
    (env_id, steps), config = TASKS[algo], DqnConfig() if algo == "dqn" else DdpgConfig()
    start_time = time.perf_counter()
    common_kwargs = {
        "env": make_vec_env(lambda: gym.make(env_id, disable_env_checker=True), NUM_ENVS, seed),
        "learning_rate": lambda remaining: config.learning_rate * max(remaining, 0),
        "buffer_size": config.capacity,
        "learning_starts": config.warm_up,
        "batch_size": config.minibatch,
        "gamma": config.gamma,
        "train_freq": config.round_steps // NUM_ENVS,
        "gradient_steps": config.updates,
        "n_steps": config.n_step,
        "policy_kwargs": {"net_arch": list(config.hidden)},
        "seed": seed,
    }
    if algo == "dqn":
        # Its target updates count environment steps, not gradient steps, so they are hard updates.
        model = DQN(
            "MlpPolicy",
            target_update_interval=config.round_steps,
            exploration_fraction=config.epsilon_share,
            exploration_final_eps=config.epsilon,
            **common_kwargs,
        )
    else:
        noise = NormalActionNoise(np.zeros(1), np.full(1, config.noise))
        model = TD3("MlpPolicy", tau=config.target_rate, action_noise=noise, **common_kwargs)
    return model.learn(steps), time.perf_counter() - start_time


def run_off_policy_trial(algo, trainer, seed):
    """Train once, and return the final return and the training time."""
    model, seconds = {"endorl": train_endorl, "Stable-Baselines3": train_peer}[trainer](algo, seed)
    final_return = evaluate_policy(partial(model.predict, deterministic=True), TASKS[algo][0])
    return {"final_return": final_return, "seconds": seconds}


if __name__ == "__main__":
    print_header("algorithm", "task", "steps", "trainer", "final return", "seconds")
    cases = {
        (algo, trainer): {"algo": algo, "trainer": trainer}
        for algo in TASKS
        for trainer in ("endorl", "Stable-Baselines3")
    }
    for (algo, trainer), results in run_grid(run_off_policy_trial, cases, parse_seeds()):
        cells = format_column(results, "final_return"), format_column(results, "seconds", 1)
        print_row(algo.upper(), TASKS[algo][0], f"{TASKS[algo][1]:,}", trainer, *cells)
