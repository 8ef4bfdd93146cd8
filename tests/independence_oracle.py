"""A test oracle: the conditional-independence criterion for ASRs, in linear-Gaussian systems."""

import numpy as np
import scipy

# Partial correlations below this are rounding error.
ZERO_TOLERANCE = 1e-7


def find_dependent_states(dynamics, control, reward, given, *, gamma=0.9):
    """Return a mask of the states s_i,t that depend on R_t+1, given a_t-1, a_t and s_t-1[given].

    The system is s_t+1 = s_t @ dynamics + a_t @ control + noise and r_t+1 = s_t @ reward + noise,
    with independent standard normal actions and noises. R is the discounted return. The ASRs are
    the fixed point: the mask `given` for which the result equals `given`.
    """
    size = len(dynamics)
    # Later actions and noises are independent of these variables, so the expected return suffices.
    value = np.linalg.solve(np.eye(size) - gamma * dynamics, reward)
    stationary = scipy.linalg.solve_discrete_lyapunov(
        dynamics.T, control.T @ control + np.eye(size)
    )
    conditional = stationary - stationary[:, given] @ np.linalg.solve(
        stationary[np.ix_(given, given)], stationary[given]
    )
    covariance = dynamics.T @ conditional @ dynamics + np.eye(size)
    std_product = np.sqrt(covariance.diagonal() * (1 + value @ covariance @ value))
    return np.abs(covariance @ value) > ZERO_TOLERANCE * std_product
