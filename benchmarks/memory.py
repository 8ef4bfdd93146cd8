"""CartPole with its velocities hidden: `--state asr` against recurrent PPO. Needs `.[peers]`.

Each run has one core, and starts with no compiled programs. Imports and evaluation are not timed.
"""

import math
import time

import gymnasium as gym
from harness import (
    PERIODIC_EVAL_EPISODES,
    evaluate_policy,
    format_column,
    parse_seeds,
    print_header,
    print_row,
    run_grid,
)

import endorl

ENV_ID = "endorl/HiddenCartPole-v0"
TARGET_RETURN, MAX_STEPS, PEER_MAX_STEPS, EVAL_INTERVAL = 450, 500_000, 100_000, 2_048


class PeriodicEvaluator:
    """Records the steps and the training time until the return reaches the target."""

    def __init__(self):
        self.start_time, self.last_eval_step = time.perf_counter(), 0
        self.result = {"steps": math.inf, "seconds": math.inf}

    def should_continue(self, step, predict):
        """Evaluate `predict` if that is due, and return whether the target is still unreached."""
        if step >= self.last_eval_step + 0.9 * EVAL_INTERVAL:
            now, self.last_eval_step = time.perf_counter(), step
            if evaluate_policy(predict, ENV_ID, PERIODIC_EVAL_EPISODES, seed=step) >= TARGET_RETURN:
                self.result = {"steps": step, "seconds": now - self.start_time}
            self.start_time += time.perf_counter() - now
        return math.isinf(self.result["steps"])


def train_endorl(seed):
    """Return the steps and seconds that `--state asr` takes to reach the target."""
    import jax

    # The attribute imports the API, which is not part of the time.
    train = endorl.train
    jax.clear_caches()
    evaluator = PeriodicEvaluator()

    def callback(metrics, agent):
        return evaluator.should_continue(metrics["step"], agent.predict)

    train(ENV_ID, state="asr", steps=MAX_STEPS, seed=seed, callback=callback, progress=False)
    return evaluator.result


def train_peer(seed):
    """Return the same for recurrent PPO, with RL Zoo's settings and step budget for this task."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    evaluator = PeriodicEvaluator()
    env = VecNormalize(make_vec_env(lambda: gym.make(ENV_ID), 8, seed), gamma=0.98)
    policy_kwargs = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        env,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda remaining: 1e-3 * max(remaining, 0),
        clip_range=lambda remaining: 0.2 * max(remaining, 0),
        policy_kwargs=policy_kwargs | {"net_arch": {"pi": [64], "vf": [64]}},
        seed=seed,
    )

    def predict(obs, state):
        return model.predict(env.normalize_obs(obs), state, deterministic=True)

    model.learn(PEER_MAX_STEPS, lambda *_: evaluator.should_continue(model.num_timesteps, predict))
    return evaluator.result


def run_memory_trial(trainer, seed):
    """Run `trainer` once."""
    return {"endorl": train_endorl, "sb3-contrib": train_peer}[trainer](seed)


if __name__ == "__main__":
    print_header("trainer", f"steps to {TARGET_RETURN}", "seconds")
    cases = {name: {"trainer": name} for name in ("endorl", "sb3-contrib")}
    for name, results in run_grid(run_memory_trial, cases, parse_seeds()):
        print_row(name, *(format_column(results, x) for x in ("steps", "seconds")))
