"""PPO's steps per second on CartPole, against its peers at equal settings. Needs `.[peers]`."""

import time
from functools import partial
from importlib import import_module

from harness import compare_throughput

import endorl

ENV_ID = "CartPole-v1"
NUM_ENVS, ROLLOUT_LENGTH, EPOCHS, MINIBATCH_SIZE = 32, 64, 6, 256
ROLLOUT_STEPS = NUM_ENVS * ROLLOUT_LENGTH
WARMUP_ITERATIONS, TIMED_ITERATIONS = 5, 40
STEPS = (WARMUP_ITERATIONS + TIMED_ITERATIONS) * ROLLOUT_STEPS


def compute_step_rate(timings):
    """Return the steps per second after the warm-up, from each iteration's final (time, step)."""
    (start_time, start_step), (end_time, end_step) = timings[WARMUP_ITERATIONS - 1], timings[-1]
    return (end_step - start_step) / (end_time - start_time)


def measure_endorl(backend, seed):
    """Return the step rate of endorl's PPO on `backend`."""
    timings = []
    endorl.train(
        ENV_ID,
        steps=STEPS,
        seed=seed,
        state="all",
        backend=backend,
        num_envs=NUM_ENVS,
        ppo={"round_steps": ROLLOUT_STEPS, "epochs": EPOCHS, "minibatch": MINIBATCH_SIZE},
        callback=lambda metrics, _: timings.append((time.perf_counter(), metrics["step"])),
        progress=False,
    )
    return compute_step_rate(timings)


def measure_peer(module, thread_count, seed):
    """Return the step rate of the class `PPO` in `module`."""
    import gymnasium as gym
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(thread_count)
    env = DummyVecEnv([partial(gym.make, ENV_ID, disable_env_checker=True)] * NUM_ENVS)
    model = import_module(module).PPO(
        "MlpPolicy",
        env,
        n_steps=ROLLOUT_LENGTH,
        n_epochs=EPOCHS,
        batch_size=MINIBATCH_SIZE,
        seed=seed,
    )
    timings = []

    def record_timing(*_):
        if model.num_timesteps % ROLLOUT_STEPS == 0:
            timings.append((time.perf_counter(), model.num_timesteps))
        return True

    model.learn(STEPS, callback=record_timing)
    return compute_step_rate(timings)


PEER_BENCHMARKS = {
    "Stable-Baselines3, one thread": partial(measure_peer, "stable_baselines3", 1),
    "Stable-Baselines3, two threads": partial(measure_peer, "stable_baselines3", 2),
    "SBX": partial(measure_peer, "sbx", 1),
}
ENDORL_BENCHMARKS = {
    f"endorl, {name}": partial(measure_endorl, name) for name in ("gymnasium", "envpool", "gymnax")
}

if __name__ == "__main__":
    compare_throughput(PEER_BENCHMARKS, ENDORL_BENCHMARKS)
