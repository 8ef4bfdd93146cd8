"""DAE's gradient steps per second on the toy ExoMDP, against plain PyTorch. Needs `.[peers]`."""

import tempfile
import time
from functools import partial

import numpy as np
from harness import compare_throughput

import endorl
from endorl.envs.toy import ACTION_COUNT, BLOCK_SIZE, HORIZON, STATE_SIZE, ToyConfig, ToySystem

WARMUP_STEPS, STEPS, EPISODES_PER_STEP = 50, 600, 64


def measure_step_rate(train):
    """Return the steps per second of `train(steps)` after a warm-up. Each step samples episodes."""
    train(WARMUP_STEPS)
    start_time = time.perf_counter()
    train(STEPS)
    return STEPS / (time.perf_counter() - start_time)


def measure_endorl(seed):
    """Return the step rate of one compiled training run."""
    import jax

    from endorl.experiments.endogenous_representation.training import ToyLearner
    from endorl.training.jax_setup import configure_jax

    configure_jax()
    system, key = ToySystem.from_config(ToyConfig(system_seed=seed)), jax.random.key(seed)
    learner = ToyLearner("dae", STEPS)
    state = learner.init_state(system, learner.init_networks(np.random.default_rng(seed)), key)
    train = jax.jit(learner.train)
    return measure_step_rate(
        lambda steps: jax.block_until_ready(train(system, state, key, 0, steps))
    )


def measure_experiment(seed):
    """Return the step rate of two runs at the paper's size, with compilation, scoring and plots."""
    with tempfile.TemporaryDirectory() as out:
        start_time = time.perf_counter()
        settings = {"runs": 2, "mixings": ["identity"], "objectives": ["dae"], "seed": seed}
        results = endorl.reproduce("endogenous-representation", out=out, progress=False, **settings)
        return 2 * results["steps"] / (time.perf_counter() - start_time)


def measure_pytorch(thread_count, seed):
    """Return the step rate of the same networks and loss in PyTorch."""
    import torch
    from torch import nn

    torch.set_num_threads(thread_count)
    torch.manual_seed(seed)
    system = ToySystem.from_config(ToyConfig(system_seed=seed))
    endogenous_matrices = torch.from_numpy(system.endogenous)
    exogenous_matrix = torch.from_numpy(system.exogenous)
    endogenous_weights = torch.from_numpy(system.endogenous_reward)
    exogenous_weights = torch.from_numpy(system.exogenous_reward)
    score_network, value_network = (
        nn.Sequential(
            nn.Linear(STATE_SIZE, 128),
            nn.Tanh(),
            nn.Linear(128, 128),
            nn.Tanh(),
            nn.Linear(128, output_size),
        )
        for output_size in (ACTION_COUNT, 1)
    )
    parameters = [*score_network.parameters(), *value_network.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=True)

    def train(steps):
        for _ in range(steps):
            actions = torch.randint(ACTION_COUNT, (HORIZON, EPISODES_PER_STEP))
            endogenous = [torch.randn(EPISODES_PER_STEP, BLOCK_SIZE)]
            exogenous = [torch.randn(EPISODES_PER_STEP, BLOCK_SIZE)]
            for action in actions[:-1]:
                matrices = endogenous_matrices[action]
                endogenous.append(torch.bmm(endogenous[-1][:, None], matrices)[:, 0])
                exogenous.append(exogenous[-1] @ exogenous_matrix)
            endogenous, exogenous = torch.stack(endogenous), torch.stack(exogenous)
            clean_rewards = (endogenous @ endogenous_weights).gather(-1, actions[..., None])[..., 0]
            rewards = clean_rewards + exogenous @ exogenous_weights
            obs = torch.cat([endogenous, exogenous], dim=-1)
            scores = score_network(obs)
            advantages = scores.gather(-1, actions[..., None])[..., 0] - scores.mean(-1)
            loss = ((rewards - advantages).sum(0) - value_network(obs[0])[:, 0]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return measure_step_rate(train)


PEER_BENCHMARKS = {
    "PyTorch, one thread": partial(measure_pytorch, 1),
    "PyTorch, two threads": partial(measure_pytorch, 2),
}
ENDORL_BENCHMARKS = {
    "endorl, one run": measure_endorl,
    "endorl, `reproduce` with two runs": measure_experiment,
}

if __name__ == "__main__":
    compare_throughput(PEER_BENCHMARKS, ENDORL_BENCHMARKS)
