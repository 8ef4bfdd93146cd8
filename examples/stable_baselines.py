"""Train Stable-Baselines3's PPO on only the signals that matter. It needs stable-baselines3."""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import endorl

ENV_ID = "endorl/DistractedCartPole-v0"

if __name__ == "__main__":
    output_directory = sys.argv[1] if len(sys.argv) > 1 else "runs/signals"
    endorl.discover(ENV_ID, steps=8_000, out=output_directory)

    relevance = endorl.load(output_directory)
    envs = make_vec_env(lambda: relevance.wrap(ENV_ID), n_envs=8, seed=0)
    print(f"PPO sees {envs.observation_space.shape[0]} of {len(relevance.signals)} signals.")

    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=1e-3, seed=0)
    model.learn(10_000)
    _, lengths = evaluate_policy(model, envs, return_episode_rewards=True)
    print(f"The pole stays up for {sum(lengths) / len(lengths):.0f} steps.")
