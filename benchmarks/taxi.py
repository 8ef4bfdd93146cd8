"""The default agent on Taxi, whose `info` has an action mask, after 100,000 steps."""

import time

import gymnasium as gym
from harness import evaluate_agent, format_column, parse_seeds, print_header, print_row

import endorl

ENV_ID, STEPS = "Taxi-v4", 100_000


class MaskedActionCounter(gym.Wrapper):
    """Appends each action that the latest mask did not allow to `masked_actions`."""

    def __init__(self, env, masked_actions):
        super().__init__(env)
        self._masked_actions = masked_actions

    def reset(self, **keywords):
        obs, self._info = self.env.reset(**keywords)
        return obs, self._info

    def step(self, action):
        if not self._info["action_mask"][action]:
            self._masked_actions.append(action)
        *results, self._info = self.env.step(action)
        return *results, self._info


def run_trial(seed):
    """Train and evaluate once, and count the masked actions of both."""
    masked_actions = []

    def create_env():
        return MaskedActionCounter(gym.make(ENV_ID), masked_actions)

    start_time = time.process_time()
    agent = endorl.train(create_env, steps=STEPS, seed=seed, progress=False)
    seconds = time.process_time() - start_time
    mean_return = evaluate_agent(agent, create_env)
    return {"return": mean_return, "masked": len(masked_actions), "seconds": seconds}


if __name__ == "__main__":
    results = [run_trial(seed) for seed in parse_seeds()]
    print_header("task", "final return", "masked actions", "CPU seconds")
    columns = ("return", 1), ("masked", 0), ("seconds", 0)
    print_row(ENV_ID, *(format_column(results, *column) for column in columns))
