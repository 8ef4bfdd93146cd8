"""Train on a simulator of your own, whose signals have names."""

import gymnasium as gym
import numpy as np

import endorl


class Heater(gym.Env):
    """Hold a room at 21 °C. The weather matters; the rent does not depend on the heater."""

    observation_space = gym.spaces.Dict(
        {name: gym.spaces.Box(-np.inf, np.inf, ()) for name in ("room", "outside", "rent", "radio")}
    )
    action_space = gym.spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.drift = self.np_random.uniform(15, 27), self.np_random.standard_normal(3)
        return self.get_observation(), {}

    def step(self, power):
        obs = self.get_observation()
        self.room += 0.1 * (obs["outside"] - self.room) + 0.3 * power[0]
        self.drift = 0.95 * self.drift + 0.3 * self.np_random.standard_normal(3)
        reward = -abs(obs["room"] - 21) - obs["rent"]
        return self.get_observation(), reward, False, False, {}

    def get_observation(self):
        outside, rent, radio = np.array([8, 100, 0]) + np.array([3, 20, 1]) * self.drift
        signals = {"room": self.room, "outside": outside, "rent": rent, "radio": radio}
        return {name: np.array(value, np.float32) for name, value in signals.items()}


def make_heater():
    return gym.wrappers.TimeLimit(Heater(), 100)


if __name__ == "__main__":
    agent = endorl.train(make_heater, steps=50_000)
    for signal in agent.relevance.signals:
        print(f"{signal.name}: {signal.verdict}. {signal.reason}")

    env = make_heater()
    obs, _ = env.reset(seed=0)
    for _ in range(50):
        action, _ = agent.predict(obs)
        obs, *_ = env.step(action)
    print(f"The room is at {obs['room']:.0f} degrees.")
