"""MuJoCo robots among irrelevant signals, with the ground truth that their source implies."""

import logging

import gymnasium as gym
import mujoco
import numpy as np
from problems.plant import Truth

import endorl

HALF_CHEETAH = "HalfCheetah-v5"
# Independent of the robot's own stream, which `reset(seed)` starts from the same seed.
DISTRACTOR_STREAM = 1

ROBOT_TRUTHS = {
    HALF_CHEETAH: [Truth("body", controllable=True)] * 17,
    "Hopper-v5": [Truth("body", controllable=True)] * 11,
    # The fingertip's offset and the angles determine the target, and with the target the offset
    # and the elbow determine the shoulder. The target is constant within an episode.
    "Reacher-v5": [
        Truth("cos_shoulder", "either", controllable=True),
        Truth("cos_elbow", "either", controllable=True, group="elbow"),
        Truth("sin_shoulder", "either", controllable=True),
        Truth("sin_elbow", "either", controllable=True, group="elbow"),
        Truth("target_x", "either", group="x"),
        Truth("target_y", "either", group="y"),
        Truth("shoulder_velocity", controllable=True),
        Truth("elbow_velocity", controllable=True),
        Truth("offset_x", "either", controllable=True, group="x"),
        Truth("offset_y", "either", controllable=True, group="y"),
    ],
    # The cart affects the pole only at the ends of the rail, and through slight damping.
    "InvertedPendulum-v5": [
        Truth("cart_position", "either", controllable=True),
        Truth("angle", controllable=True),
        Truth("cart_velocity", "either", controllable=True),
        Truth("angular_velocity", controllable=True),
    ],
}


def log_mujoco_warning(message):
    # Gymnasium's HalfCheetah model uses this deprecated attribute, once for each instance.
    if "settotalmass" not in message:
        logging.warning(message)


# The default handler also writes MUJOCO_LOG.TXT to the working directory.
mujoco.set_mju_user_warning(log_mujoco_warning)


class DistractedRobot(gym.Wrapper):
    """Appends randomly driven HalfCheetahs, whose speeds add to the reward, and white noise."""

    def __init__(self, env_id, noise_count=0, neighbour_count=0):
        super().__init__(gym.make(env_id, disable_env_checker=True))
        self.noise_count, self._rng = noise_count, np.random.default_rng()
        self.neighbours = [gym.make(HALF_CHEETAH).unwrapped for _ in range(neighbour_count)]
        neighbour_size = sum(env.observation_space.shape[0] for env in self.neighbours)
        self.truths = [
            *ROBOT_TRUTHS[env_id],
            *[Truth("neighbour", "irrelevant")] * neighbour_size,
            *[Truth("white_noise", "irrelevant")] * noise_count,
        ]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.truths),))

    def _concatenate(self, observations):
        noise = self._rng.standard_normal(self.noise_count)
        return np.concatenate([*observations, noise], dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng([seed, DISTRACTOR_STREAM])
        observation, info = self.env.reset(seed=seed, options=options)
        others = [env.reset(seed=int(self._rng.integers(2**31)))[0] for env in self.neighbours]
        return self._concatenate([observation, *others]), info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        observations, info[endorl.TRUTH_KEY] = [observation], {"clean_reward": reward}
        for env in self.neighbours:
            other, *_, other_info = env.step(self._rng.uniform(-1, 1, env.action_space.shape))
            observations.append(other)
            reward += other_info["x_velocity"]
        return self._concatenate(observations), reward, terminated, truncated, info

    def close(self):
        for env in self.neighbours:
            env.close()
        super().close()


def make_clean_cheetah():
    return DistractedRobot(HALF_CHEETAH)


def make_noisy_cheetah():
    return DistractedRobot(HALF_CHEETAH, noise_count=153)


def make_cheetah_with_neighbours():
    return DistractedRobot(HALF_CHEETAH, neighbour_count=2)


ROBOTS = {
    "cheetah_clean": make_clean_cheetah,
    "cheetah_noisy": make_noisy_cheetah,
    "cheetah_neighbours": make_cheetah_with_neighbours,
    "hopper_noisy": lambda: DistractedRobot("Hopper-v5", noise_count=20),
    "reacher_noisy": lambda: DistractedRobot("Reacher-v5", noise_count=20),
    "inverted_pendulum_noisy": lambda: DistractedRobot("InvertedPendulum-v5", noise_count=20),
}
