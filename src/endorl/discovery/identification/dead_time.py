"""The dead time of a step response, from the best model with two lags and a delay."""

import numpy as np
import scipy

MAX_POINT_COUNT = 96
MIN_POINT_COUNT = 12


def estimate_dead_times(responses: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the dead time of each of `responses`, in rows.

    The first significant row would come late wherever a response starts slowly.

    Args:
        responses: Samples of one step response, with axes (sample, row). The first is the estimate.
        errors: Its standard error in each row.
    """
    # Later rows say nothing more about the start, and their errors are all alike.
    magnitude = np.abs(responses[0])
    rise_time = int(np.argmax(magnitude >= 0.7 * magnitude.max()))
    length = min(max(rise_time + 2, MIN_POINT_COUNT), len(magnitude))
    stride = -(-length // MAX_POINT_COUNT)
    responses, errors = responses[:, stride:length:stride], errors[stride:length:stride]
    weights = 1 / (errors**2 + (1e-3 * magnitude.max()) ** 2)
    templates = _create_templates(len(weights))
    norms = templates**2 @ scipy.linalg.hankel(weights)
    scores = [(templates @ scipy.linalg.hankel(weights * x)) ** 2 / norms for x in responses]
    return stride * np.argmax(np.max(scores, axis=1), axis=1)


def _create_templates(length: int) -> np.ndarray:
    """Return step responses of two lags in series, from their first row that is not zero."""
    first, second = np.geomspace(0.3, 8 * length, 48), np.geomspace(0.4, length, 16) * 1.01
    slow, fast = np.exp(-1 / first)[:, None, None], np.append(0, np.exp(-1 / second))[:, None]
    powers = np.arange(1, length + 1)
    return ((slow**powers - fast**powers) / (slow - fast)).cumsum(axis=-1).reshape(-1, length)
