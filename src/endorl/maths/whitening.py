"""Sample covariance, and the linear map that turns a covariance into the identity."""

import numpy as np

from endorl.core.trajectory import Array
from endorl.maths.least_squares import Matrix

# Added to each eigenvalue, as a fraction of their mean.
EIGENVALUE_FLOOR = 1e-3


def compute_covariance(samples: Matrix) -> Matrix:
    """Return the covariance of the columns of `samples`, as a matrix even for one column."""
    return np.atleast_2d(np.cov(samples.T))


def compute_whitening(covariance: Array) -> Array:
    """Return the symmetric (ZCA) whitening matrix of `covariance`, which may be singular.

    A NumPy array is processed on the host in its own precision. A JAX array can be traced.
    """
    xp = covariance.__array_namespace__()
    variances, directions = xp.linalg.eigh(covariance)
    floor = EIGENVALUE_FLOOR * xp.where(variances.mean() > 0, variances.mean(), 1.0)
    return directions / xp.sqrt(xp.maximum(variances, 0) + floor) @ directions.T
