"""The training step: collect a rollout, subtract the exogenous reward, and update the agent.

The step is a function of its arguments alone. With a JAX environment and a `JaxGenerator` it is
traceable, so `lax.scan` repeats it and `vmap` adds a seed axis.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from endorl.builder import AgentState
from endorl.core.protocols import Algorithm, Env, PyTree
from endorl.core.trajectory import Array, Trajectory
from endorl.maths.jax_generator import JaxGenerator
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.representations.signal_selection import IdentityRepresentation, SelectedSignals
from endorl.rollout.collect import (
    Actor,
    RecurrentState,
    RolloutState,
    collect_rollout,
    compute_trajectory_features,
    reset_rollout,
)
from endorl.storage.serialization import cast_like

Metrics = dict[str, Any]


class StepState(NamedTuple):
    """What one training step passes to the next."""

    agent_state: AgentState
    rollout_state: RolloutState


class StepInput(NamedTuple):
    """The arguments that differ between training steps."""

    length_limit: Array
    """The number of time steps to collect. The rest of the rollout is padding."""
    progress: Array
    """The fraction of the step budget that is spent, as a float32 scalar."""


class StepOutput(NamedTuple):
    """What a training step reports."""

    trajectory: Trajectory
    exogenous_reward: Array
    """The reward model's prediction for each step of `trajectory`."""
    losses: Metrics


def predict_exogenous_reward(trajectory: Trajectory, model: ExogenousReward | None) -> Array:
    """Return the prediction of `model` for each step of `trajectory`, or zeros without a model."""
    if model is None:
        return np.zeros(trajectory.reward.shape, np.float32)
    return model(trajectory.obs[:-1], trajectory.obs[1:])


def compute_net_reward(trajectory: Trajectory, model: ExogenousReward | None) -> Array:
    """Return the rewards of `trajectory` minus the predictions of `model`, if there is one."""
    return trajectory.reward - predict_exogenous_reward(trajectory, model)


def preprocess_rollout(
    agent_state: AgentState, trajectory: Trajectory, recurrent_state: RecurrentState | None
) -> tuple[SelectedSignals, Trajectory, RecurrentState | None]:
    """Return the updated normaliser, the algorithm's input and the final recurrent state."""
    selection, representation = agent_state.selection, agent_state.representation
    # An encoder is frozen, so the normalisation of its inputs must be frozen too.
    if not agent_state.encoder:
        selection = _update_moments(selection, trajectory)
    if not representation.is_recurrent:
        return selection, trajectory, None
    # Recurrent features cannot be computed later from a single stored observation.
    final_state, features = _compute_features(representation, trajectory, recurrent_state)
    return selection, trajectory._replace(obs=features), final_state


_update_moments = eqx.filter_jit(SelectedSignals.update_moments)
_compute_features = eqx.filter_jit(compute_trajectory_features)


@dataclass(frozen=True)
class TrainStep:
    """Trains an agent with any algorithm and representation on rollouts of `env`."""

    algorithm: Algorithm
    env: Env
    rollout_length: int
    max_reward: float | None = None
    subtracts: bool = True
    """Whether the agent trains on the reward less the exogenous reward."""

    def __call__(
        self,
        state: StepState,
        step_input: StepInput,
        reward_model: ExogenousReward | None,
        action_rng: Any,
        update_rng: Any,
    ) -> tuple[StepState, StepOutput]:
        """Collect one rollout of the behaviour policy, and update the agent on it.

        Args:
            state: The agent and the environments.
            step_input: The rollout's length and the run's progress.
            reward_model: Predicts the exogenous reward. None stands for zero.
            action_rng: Draws the policy's noise: a NumPy generator, or a `JaxGenerator`.
            update_rng: Draws the minibatches.
        """
        agent_state, start = state
        rollout_state, trajectory = self._collect_rollout(
            agent_state, agent_state.representation, start, step_input.length_limit, action_rng
        )
        exogenous_reward = predict_exogenous_reward(trajectory, reward_model)
        selection, batch, _ = preprocess_rollout(
            agent_state, self.transform_rewards(trajectory, exogenous_reward), start.recurrent_state
        )
        agent_state, losses = self._update_algorithm(
            agent_state._replace(selection=selection), batch, step_input.progress, update_rng
        )
        output = StepOutput(trajectory, exogenous_reward, losses)
        return StepState(agent_state, rollout_state), output

    def transform_rewards(self, trajectory: Trajectory, exogenous_reward: Array) -> Trajectory:
        """Return `trajectory` with the rewards that the agent trains on."""
        reward = trajectory.reward
        if self.max_reward is not None:
            reward = reward.clip(max=self.max_reward)
        return trajectory._replace(reward=reward - exogenous_reward if self.subtracts else reward)

    def update_on_rollouts(
        self,
        agent_state: AgentState,
        rollouts: Iterable[Trajectory],
        reward_model: ExogenousReward | None,
        progress: Array,
        rng: np.random.Generator,
    ) -> AgentState:
        """Return the agent after one update on each of the consecutive `rollouts`."""
        for selection, batch in self._preprocess_recording(agent_state, rollouts, reward_model):
            agent_state = agent_state._replace(selection=selection)
            agent_state, _ = self._update_algorithm(agent_state, batch, progress, rng)
        return agent_state

    def update_in_imagination(
        self, agent_state: AgentState, progress: Array, rng: np.random.Generator
    ) -> tuple[AgentState, Metrics]:
        """Update on one rollout of new episodes, where `env` observes the encoder's outputs."""
        representation = agent_state.add_temporal_features(
            IdentityRepresentation(len(self.env.observations.names))
        )
        start, limit = reset_rollout(self.env, representation), np.int32(self.rollout_length)
        _, batch = self._collect_rollout(agent_state, representation, start, limit, rng)
        if representation.is_recurrent:
            batch = batch._replace(obs=_compute_features(representation, batch, None)[1])
        return self._update_algorithm(agent_state, self.transform_rewards(batch, 0), progress, rng)

    def refill_replay_buffer(
        self,
        agent_state: AgentState,
        recordings: Iterable[Iterable[Trajectory]],
        reward_model: ExogenousReward | None,
    ) -> AgentState:
        """Return the agent with `recordings`, sequences of consecutive rollouts, in its buffer."""
        batches = (
            batch
            for rollouts in recordings
            for _, batch in self._preprocess_recording(agent_state, rollouts, reward_model)
        )
        algorithm_state = self.algorithm.refill_replay_buffer(agent_state.algorithm_state, batches)
        return agent_state._replace(algorithm_state=algorithm_state)

    def _collect_rollout(
        self, agent_state: AgentState, representation: Any, start: Any, limit: Array, rng: Any
    ) -> tuple[RolloutState, Trajectory]:
        shape = self.rollout_length, self.env.num_envs
        policy, noise = self.algorithm.get_behavior_policy(agent_state.algorithm_state, shape, rng)
        return collect_rollout(self.env, Actor(representation, policy), start, noise, limit)

    def _preprocess_recording(
        self, agent_state: AgentState, rollouts: Iterable[Trajectory], model: ExogenousReward | None
    ) -> Iterator[tuple[SelectedSignals, Trajectory]]:
        recurrent_state = None
        for rollout in rollouts:
            rollout = self.transform_rewards(rollout, predict_exogenous_reward(rollout, model))
            selection, batch, recurrent_state = preprocess_rollout(
                agent_state, rollout, recurrent_state
            )
            agent_state = agent_state._replace(selection=selection)
            yield selection, batch

    def _update_algorithm(
        self, agent_state: AgentState, batch: Trajectory, progress: Array, rng: Any
    ) -> tuple[AgentState, Metrics]:
        representation = agent_state.representation
        if representation.is_recurrent:
            # `batch.obs` already holds the features.
            representation = IdentityRepresentation(representation.size)
        algorithm_state, losses = self.algorithm.update(
            agent_state.algorithm_state, representation, batch, progress, rng
        )
        return agent_state._replace(algorithm_state=algorithm_state), losses


@eqx.filter_jit
def scan_train_steps(
    train_step: TrainStep,
    state: StepState,
    step_inputs: StepInput,
    reward_model: ExogenousReward | None,
    keys: Array,
) -> tuple[StepState, StepOutput]:
    """Run one training step for each of `keys`, as one program on the device.

    Args:
        train_step: A step on a JAX environment.
        state: The initial state, whose algorithm state comes from `Algorithm.to_device`.
        step_inputs: With a leading axis of steps. A step whose length limit is 0 is skipped.
        reward_model: Predicts the exogenous reward. None stands for zero.
        keys: The random key of each step.

    Returns:
        The final state, and the outputs with a leading axis of steps.
    """
    arrays, static = eqx.partition(state, eqx.is_array)

    @jax.jit
    def run_step(arrays: PyTree, step_input: StepInput, key: Array) -> tuple[PyTree, StepOutput]:
        rng = JaxGenerator(key)
        updated, output = train_step(
            eqx.combine(arrays, static), step_input, reward_model, rng, rng
        )
        return cast_like(eqx.filter(updated, eqx.is_array), arrays), output

    def skip_step(arrays: PyTree, *inputs: Any) -> tuple[PyTree, StepOutput]:
        _, shapes = run_step.eval_shape(arrays, *inputs)
        return arrays, jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), shapes)

    def run_or_skip(arrays: PyTree, inputs: tuple[StepInput, Array]) -> tuple[PyTree, StepOutput]:
        return jax.lax.cond(inputs[0].length_limit > 0, run_step, skip_step, arrays, *inputs)

    arrays, outputs = jax.lax.scan(run_or_skip, arrays, (step_inputs, keys))
    return eqx.combine(arrays, static), outputs
