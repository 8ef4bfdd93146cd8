"""λ-returns: the backward recursion shared by GAE, DAE and n-step targets."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def compute_lambda_returns(
    reward: Float[Array, "time *batch"],
    next_value: Float[Array, "time *batch"],
    terminated: Bool[Array, "time *batch"],
    valid: Bool[Array, "time *batch"],
    *,
    gamma: float,
    lam: float,
) -> Float[Array, "time *batch"]:
    """Compute G_t = r_t + gamma * ((1 - lam) * V(s_t+1) + lam * G_t+1).

    Args:
        reward: r_t.
        next_value: V(s_t+1).
        terminated: True where the step ends in a terminal state, so that G_t = r_t.
        valid: False for resets and padding. Where the next step is invalid or missing, as at a
            truncation, the return bootstraps from V(s_t+1) in place of G_t+1.
        gamma: The discount factor.
        lam: The trace decay, from 0 for one-step targets to 1 for Monte Carlo returns.
    """
    next_valid = jnp.concatenate([valid[1:], jnp.zeros_like(valid[:1])])
    discount = gamma * ~terminated
    trace = lam * next_valid

    def step_backward(next_return: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        offset, weight = terms
        current_return = offset + weight * next_return
        return current_return, current_return

    terms = (reward + discount * (1 - trace) * next_value, discount * trace)
    return jax.lax.scan(step_backward, jnp.zeros_like(reward[0]), terms, reverse=True)[1]
