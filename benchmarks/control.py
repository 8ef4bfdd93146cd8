"""PPO on each representation of the mixed toy ExoMDP, also under shifted exogenous dynamics."""

import math

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
from harness import (
    format_column,
    format_median_range,
    get_column,
    parse_seeds,
    print_header,
    print_row,
    run_grid,
)

import endorl
from endorl.envs.toy import ACTION_COUNT, BLOCK_SIZE, HORIZON, STATE_SIZE
from endorl.envs.toy_jax import ToyJaxEnv

STEPS = 50_000
EVAL_EPISODES = 2_048
TUNING_SEEDS = (100, 101)
# Of the final return on the raw observation.
TARGET_FRACTIONS = (0.95, 0.99)

ENCODER_AGENT = {"state": "endogenous", "explore_steps": 4_096}
AGENTS = {
    "raw observation": {"state": "all"},
    "whitened observation": ENCODER_AGENT
    | {"encoder": {"objective": "dae", "hidden": [], "updates": 1}},
    "φ from Q": ENCODER_AGENT | {"encoder": {"objective": "q"}},
    "φ from DAE": ENCODER_AGENT | {"encoder": {"objective": "dae"}},
    "φ from DAE + effects": ENCODER_AGENT,
    "true endogenous state": {"state": "all", "oracle": True},
}
PPO_CANDIDATES = [
    {"gamma": gamma, "lam": 0.7, "learning_rate": learning_rate}
    for gamma in (0.5, 0.8)
    for learning_rate in (3e-4, 1.5e-3, 5e-3)
]
# A new rotation alone leaves each step's observations distributed as before; growth does not.
DYNAMICS_SHIFTS = {
    "new transition": {"exogenous_seed": 1},
    "new and growing": {"exogenous_seed": 1, "exogenous_growth": 1.1},
}


class OracleToyEnv(ToyJaxEnv):
    """Observes the true endogenous state, which gives an upper bound for the other agents."""

    def __init__(self, **settings):
        super().__init__(**settings)
        mixing = (np.eye(STATE_SIZE, BLOCK_SIZE, dtype=np.float32),)
        self.default_params = self.default_params._replace(mixing=mixing)

    def observation_space(self, params):
        return gym.spaces.Box(-np.inf, np.inf, (BLOCK_SIZE,), np.float32)


@eqx.filter_jit
def compute_clean_return(system, actor):
    """Return the mean endogenous return of deterministic actions, from fixed held-out states."""

    def step(state, _):
        features = jax.vmap(actor.representation.features)(system.compute_observation(state))
        logits = jax.vmap(actor.policy.compute_distribution_parameters)(features)
        action = jax.nn.one_hot(logits.argmax(-1), ACTION_COUNT)
        return system.compute_next_state(state, action), system.compute_rewards(state, action)[0]

    initial_states = jax.random.normal(jax.random.key(0), (EVAL_EPISODES, STATE_SIZE))
    return jax.lax.scan(step, initial_states, length=HORIZON)[1].sum(axis=0).mean()


def run_control_trial(mixing, seed, oracle=False, **settings):
    """Return the learning curve, and the percentage of the final return under each shift."""

    def make_env(**shift):
        return (OracleToyEnv if oracle else ToyJaxEnv)(mixing=mixing, system_seed=seed, **shift)

    def evaluate_agent(agent, env):
        return float(compute_clean_return(env.default_params, agent.actor))

    env, steps, curve = make_env(), [], []

    def callback(metrics, agent):
        steps.append(metrics["step"])
        curve.append(evaluate_agent(agent, env))

    agent = endorl.train(env, steps=STEPS, seed=seed, callback=callback, progress=False, **settings)
    retained_percentages = {
        name: 100 * evaluate_agent(agent, make_env(**shift)) / curve[-1]
        for name, shift in DYNAMICS_SHIFTS.items()
    }
    return {"steps": steps, "curve": curve, "final_return": curve[-1]} | retained_percentages


def tune_ppo():
    """Return each agent's best candidate under linear mixing, by mean return after exploration."""
    cases = {
        (name, index): settings | {"mixing": "linear", "ppo": ppo}
        for name, settings in AGENTS.items()
        for index, ppo in enumerate(PPO_CANDIDATES)
    }
    mean_returns = [
        np.mean([np.mean(result["curve"][4:]) for result in results])
        for _, results in run_grid(run_control_trial, cases, TUNING_SEEDS)
    ]
    best_indices = np.reshape(mean_returns, (len(AGENTS), -1)).argmax(axis=1)
    return {name: PPO_CANDIDATES[index] for name, index in zip(AGENTS, best_indices, strict=True)}


def find_steps_to_target(result, target):
    """Return the first step at which the learning curve reaches `target`, or infinity."""
    points = zip(result["steps"], result["curve"], strict=True)
    return next((step for step, value in points if value >= target), math.inf)


if __name__ == "__main__":
    best_ppo = tune_ppo()
    cases = {
        (mixing, name): settings | {"mixing": mixing, "ppo": best_ppo[name]}
        for mixing in ("linear", "nonlinear")
        for name, settings in AGENTS.items()
    }
    results_by_case = dict(run_grid(run_control_trial, cases, parse_seeds()))
    target_headings = (f"steps to {fraction:.0%}" for fraction in TARGET_FRACTIONS)
    shift_headings = (f"% kept, {shift}" for shift in DYNAMICS_SHIFTS)
    print_header("mixing", "input", *target_headings, "final return", *shift_headings)
    for (mixing, name), results in results_by_case.items():
        baselines = get_column(results_by_case[mixing, "raw observation"], "final_return")
        pairs = list(zip(results, baselines, strict=True))
        steps_to_targets = (
            [find_steps_to_target(result, fraction * baseline) for result, baseline in pairs]
            for fraction in TARGET_FRACTIONS
        )
        print_row(
            mixing,
            name,
            *map(format_median_range, steps_to_targets),
            format_column(results, "final_return", 1),
            *(format_column(results, shift) for shift in DYNAMICS_SHIFTS),
        )
    print(best_ppo)
