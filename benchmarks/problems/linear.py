"""Linear-Gaussian plants, whose effects and optimal policy have closed forms."""

import numpy as np
from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov

from .plant import Plant, Truth

ACTION_COST = 0.1
DISCOUNT = 0.99
# A state is needed if it adds this fraction of the optimal action's standard deviation.
MIN_ACTION_EFFECT = 0.15


def compute_added_std(covariance, weights, sources, others):
    """The standard deviation of the weighted `sources`, conditional on `others`."""
    cross = covariance[np.ix_(sources, others)]
    explained = cross @ np.linalg.solve(covariance[np.ix_(others, others)], cross.T)
    conditional = covariance[np.ix_(sources, sources)] - explained
    weights = np.atleast_2d(weights)[:, sources]
    return float(np.sqrt(np.trace(weights @ conditional @ weights.T)))


class LinearGaussianPlant(Plant):
    """x' = A x + B u + noise, with reward -|C x|^2 - ACTION_COST |u|^2."""

    kinds = ("log",)
    horizon = 500

    def __init__(self, transition, inputs, noise_stds, outputs, feedback_fraction, dither_std):
        state_count, self.action_count = inputs.shape
        self.noise_count, self.noise_stds, self.outputs = state_count, noise_stds, outputs
        self.weights, self.dither_std = np.hstack([transition, inputs]), dither_std

        a, b = np.sqrt(DISCOUNT) * transition, np.sqrt(DISCOUNT) * inputs
        action_cost = ACTION_COST * np.eye(self.action_count)
        value = solve_discrete_are(a, b, outputs.T @ outputs, action_cost)
        self.optimal_gain = -np.linalg.solve(action_cost + b.T @ value @ b, b.T @ value @ a)
        self.gain = feedback_fraction * self.optimal_gain

        innovation = np.diag(noise_stds**2) + dither_std**2 * inputs @ inputs.T
        self.state_covariance = solve_discrete_lyapunov(transition + inputs @ self.gain, innovation)
        # The stationary covariance of (x, u) under the behaviour policy.
        stacked = np.vstack([np.eye(state_count), self.gain])
        self.covariance = stacked @ self.state_covariance @ stacked.T
        self.covariance[state_count:, state_count:] += dither_std**2 * np.eye(self.action_count)

        reachable = np.linalg.matrix_power(abs(transition), state_count) @ abs(inputs).sum(1) > 0
        self.signals = [
            Truth(f"state_{index}", self._compute_role(index), bool(reachable[index]))
            for index in range(state_count)
        ]

    def _compute_role(self, index):
        gain, covariance = self.optimal_gain, self.state_covariance
        others = [other for other in range(len(covariance)) if other != index]
        added_std = compute_added_std(covariance, gain, [index], others)
        total_std = np.sqrt(np.trace(gain @ covariance @ gain.T))
        return "needed" if added_std >= MIN_ACTION_EFFECT * total_std else "either"

    def compute_effect(self, sources, target):
        """`sources` index (x, u). The result is 0 if none is a parent of the state `target`."""
        weights = self.weights[target]
        others = [index for index in np.flatnonzero(weights) if index not in sources]
        change = weights - np.eye(len(weights))[target]
        change_std = np.sqrt(change @ self.covariance @ change + self.noise_stds[target] ** 2)
        return float(compute_added_std(self.covariance, weights, sources, others) / change_std)

    def reset(self, rng):
        covariance = self.state_covariance
        self.values = rng.multivariate_normal(np.zeros(len(covariance)), covariance).tolist()

    def step(self, action, noise):
        errors = self.outputs @ self.values
        self.values = (self.weights @ [*self.values, *action] + self.noise_stds * noise).tolist()
        return -float(errors @ errors) - ACTION_COST * sum(x * x for x in action)

    def compute_action(self, values):
        return (self.optimal_gain @ values).tolist()

    def sample_action(self, values, rng):
        return (self.gain @ values + rng.normal(0, self.dither_std, self.action_count)).tolist()
