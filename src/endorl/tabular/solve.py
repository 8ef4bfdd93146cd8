"""Q, V and A by dynamic programming."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from endorl.core.errors import UsageError
from endorl.core.memory import check_memory_limit
from endorl.maths.graph import find_ancestors
from endorl.tabular.mdp import Mdp, to_probabilities

StateActionArray = Float[np.ndarray, "*time states actions"]


class Values(NamedTuple):
    """A policy and its Q, V and A. With a horizon, each has a leading time axis."""

    policy: StateActionArray
    q: StateActionArray

    @property
    def v(self) -> Float[np.ndarray, "*time states"]:
        """The state values."""
        return np.sum(self.policy * self.q, axis=-1)

    @property
    def advantage(self) -> StateActionArray:
        """Q - V."""
        return self.q - self.v[..., None]


def solve(
    mdp: Mdp, policy: Any = None, *, gamma: float = 1.0, horizon: int | None = None
) -> Values:
    """Compute the exact values of `policy`, or of an optimal policy.

    Args:
        mdp: The MDP.
        policy: Probabilities with axes (state, action), or None for an optimal policy. With a
            horizon, it may have a leading time axis.
        gamma: Discount factor.
        horizon: Episode length, or None for an infinite horizon.

    Raises:
        UsageError: An argument is invalid, or an undiscounted episode may never terminate.
    """
    if not 0 <= gamma <= 1:
        raise UsageError(f"gamma must be between 0 and 1, not {gamma}.")
    shape = mdp.rewards.shape
    if horizon is None:
        if policy is None:
            return _run_policy_iteration(mdp, gamma)
        return _evaluate_policy(mdp, to_probabilities("policy", policy, shape), gamma)
    check_horizon(horizon)
    byte_count, timed_shape = 32 * horizon * mdp.rewards.size, (horizon, *shape)
    check_memory_limit(byte_count, f"A horizon of {horizon:,}", "Reduce horizon.")
    if policy is not None:
        policy = to_probabilities("policy", policy, shape, timed_shape)
        policy = np.broadcast_to(policy, timed_shape)
    next_value, step_values = np.zeros(len(mdp.start)), []
    for time in reversed(range(horizon)):
        q = _compute_q(mdp, next_value, gamma)
        step_values.append(Values(_compute_greedy_policy(q) if policy is None else policy[time], q))
        next_value = step_values[-1].v
    return Values(*map(np.array, zip(*reversed(step_values), strict=True)))


def check_horizon(horizon: Any) -> None:
    """Raise `UsageError` unless `horizon` is a positive integer."""
    if not isinstance(horizon, Integral) or int(horizon) < 1:
        raise UsageError(f"horizon must be an integer of at least 1, not {horizon!r}.")


def _compute_q(mdp: Mdp, next_value: np.ndarray, gamma: float) -> StateActionArray:
    return mdp.rewards + gamma * (1 - mdp.ends) * (mdp.transitions @ next_value)


def _compute_greedy_policy(q: StateActionArray) -> StateActionArray:
    return np.eye(q.shape[-1])[q.argmax(axis=-1)]


def _evaluate_policy(mdp: Mdp, policy: StateActionArray, gamma: float) -> Values:
    """Solve V = r + gamma * P V."""
    state_transitions = np.einsum("sa,sat->st", policy * (1 - mdp.ends), mdp.transitions)
    if gamma == 1:
        can_terminate = find_ancestors(state_transitions > 0, (policy * mdp.ends).any(axis=1))
        if not can_terminate.all():
            raise UsageError(
                f"An episode never terminates from state {can_terminate.argmin()}, so its return "
                "may not be finite with gamma=1. Set horizon, or gamma < 1."
            )
    state_rewards = np.sum(policy * mdp.rewards, axis=1)
    v = np.linalg.solve(np.eye(len(state_rewards)) - gamma * state_transitions, state_rewards)
    return Values(policy, _compute_q(mdp, v, gamma))


def _run_policy_iteration(mdp: Mdp, gamma: float) -> Values:
    values = _evaluate_policy(mdp, np.full_like(mdp.rewards, 1 / mdp.rewards.shape[1]), gamma)
    while True:
        # Without a tolerance, rounding errors could make the policy cycle indefinitely.
        is_improvable = values.advantage.max(axis=1, keepdims=True) > 1e-12 * abs(values.q).max()
        if not is_improvable.any():
            return values
        policy = np.where(is_improvable, _compute_greedy_policy(values.q), values.policy)
        values = _evaluate_policy(mdp, policy, gamma)
