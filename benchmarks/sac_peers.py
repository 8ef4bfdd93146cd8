"""endorl's defaults against SBX's SAC, TQC and CrossQ at theirs. Needs `.[mujoco,peers]`.

Each run has one core. Times are CPU seconds, without those of the evaluations.
"""

import argparse
import math
from time import process_time

import gymnasium as gym
from harness import evaluate_policy, format_column, print_header, print_row
from trials import add_trial_arguments, run_trials

import endorl

TRAINERS = ("endorl", "SAC", "TQC", "CrossQ")
THROUGHPUT_ENV_ID = "endorl/NoisyHalfCheetah-v0"
THROUGHPUT_SECONDS = 15
# Past every trainer's warm-up and compilation.
WARM_UP_STEPS = {"endorl": 5_000, "SAC": 300, "TQC": 300, "CrossQ": 300}
NOISY_ENV_ID, TARGET_RETURN = "NoisyPendulum-v0", -250
NOISY_BUDGET, EVALUATION_INTERVAL, EVALUATION_EPISODES = 40_000, 1_000, 16

# 90% of the signals are white noise, and the reward is clean.
gym.register(
    NOISY_ENV_ID, lambda: endorl.Distracted(gym.make("Pendulum-v1"), drifting=27, rho=(0, 0))
)


def train_until(trainer, env_id, budget, seed, should_stop):
    """Train, calling `should_stop(step, model)` after each rollout."""
    if trainer == "endorl":
        endorl.train(
            env_id,
            steps=budget,
            seed=seed,
            progress=False,
            callback=lambda metrics, agent: not should_stop(metrics["step"], agent),
        )
    else:
        import sbx

        model = getattr(sbx, trainer)("MlpPolicy", gym.make(env_id), seed=seed)
        model.learn(budget, lambda *_: not should_stop(model.num_timesteps, model))


def measure_throughput(trainer, seed, code_digest):
    """Return the steps per second after the warm-up."""
    samples = []

    def should_stop(step, model):
        if step >= WARM_UP_STEPS[trainer]:
            samples.append((step, process_time()))
        return bool(samples) and samples[-1][1] - samples[0][1] > THROUGHPUT_SECONDS

    train_until(trainer, THROUGHPUT_ENV_ID, 100_000, seed, should_stop)
    (first_step, first_time), (last_step, last_time) = samples[0], samples[-1]
    return {"steps_per_second": (last_step - first_step) / (last_time - first_time)}


def measure_time_to_target(trainer, timeout, seed, code_digest):
    """Return the seconds to `TARGET_RETURN`, from the call on, or infinity after `timeout`."""
    result = {"seconds": math.inf, "steps": 0, "return": -math.inf}
    start_time = process_time()

    def should_stop(step, model):
        nonlocal start_time
        if step // EVALUATION_INTERVAL == result["steps"] // EVALUATION_INTERVAL:
            return False
        seconds = process_time() - start_time
        result["steps"] = step
        result["return"] = evaluate_policy(
            lambda obs, state: model.predict(obs, state, deterministic=True),
            NOISY_ENV_ID,
            EVALUATION_EPISODES,
        )
        start_time = process_time() - seconds
        if result["return"] >= TARGET_RETURN:
            result["seconds"] = seconds
        return result["return"] >= TARGET_RETURN or seconds > timeout

    train_until(trainer, NOISY_ENV_ID, NOISY_BUDGET, seed, should_stop)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for the noisy task")
    parser.add_argument("--noisy-trainers", nargs="*", choices=TRAINERS, default=TRAINERS)
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    print_header("trainer", "steps per second")
    cases = {name: {"trainer": name} for name in TRAINERS}
    for name, results in run_trials(measure_throughput, cases, arguments, [__file__]):
        print_row(name, format_column(results, "steps_per_second"))
    print()
    print_header("trainer", f"seconds to {TARGET_RETURN}", "steps", "last return")
    cases = {x: {"trainer": x, "timeout": arguments.timeout} for x in arguments.noisy_trainers}
    for name, results in run_trials(measure_time_to_target, cases, arguments, [__file__]):
        print_row(name, *(format_column(results, key) for key in ("seconds", "steps", "return")))
