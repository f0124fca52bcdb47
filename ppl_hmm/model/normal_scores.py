"""Normals and their mixtures scored in one compiled pass, for when no gradient is wanted."""

import numba
import numpy as np

from ppl_hmm.model.composite import Mixture
from ppl_hmm.model.gaussian import Gaussian
from ppl_hmm.model.part import Part, Tensors

_BLOCK = 256


def normal_scores(emission: Part, values: Tensors, numbers: np.ndarray) -> np.ndarray | None:
    """(steps, K); or None for another family, for one that changes by step, or if a step is partly missing."""
    family = emission.family if isinstance(emission, Mixture) else emission
    if not isinstance(family, Gaussian) or any(len(value) > 1 for value in values.values()):
        return None
    rows, arrays = numbers.reshape(len(numbers), -1), {name: value[0].numpy() for name, value in values.items()}
    if np.isnan(rows.sum()) and (np.isnan(rows) != np.isnan(rows[:, :1])).any():
        return None
    weights = arrays.get("mixture_weights", np.ones((len(arrays["loc"]), 1)))
    shape = (*weights.shape, size := rows.shape[1])
    if "covariance" in arrays:
        whiteners = np.linalg.inv(np.linalg.cholesky(arrays["covariance"])).reshape(*shape, size)
    else:
        scales = arrays["scale"] if "scale" in arrays else np.sqrt(arrays["variance"])
        whiteners = np.eye(size) / scales.reshape(*shape, 1)
    with np.errstate(divide="ignore"):
        heights = np.log(weights) + np.log(whiteners.diagonal(0, -2, -1) / np.sqrt(2 * np.pi)).sum(-1)
    return _scored(
        *(np.require(a, float, ["C", "W"]) for a in (rows, arrays["loc"].reshape(shape), whiteners, heights))
    )


@numba.njit(cache=True, error_model="numpy", _nrt=False, forceinline=True)
def _log_sum(logs: np.ndarray, step: int) -> float:
    peak, total = logs[0, step], 1.0
    for part in range(1, len(logs)):
        log = logs[part, step]
        if log > peak:
            total = 1 + total * np.exp(peak - log)
            peak = log
        elif log > -np.inf:
            total += np.exp(log - peak)
    return peak + np.log(total) if total > 1 else peak


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _scored(rows: np.ndarray, means: np.ndarray, whiteners: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The innermost loops run along a block of steps, so that they fill vectors however few the dimensions."""
    states, components, size = means.shape
    scores, columns = np.empty((len(rows), states)), np.zeros((size, _BLOCK))
    logs, whitened = np.empty((components, _BLOCK)), np.empty(_BLOCK)
    for start in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - start)
        for step in range(count):
            for a in range(size):
                columns[a, step] = rows[start + step, a]
        for state in range(states):
            for part in range(components):
                logs[part] = heights[state, part]
                for a in range(size):
                    whitened[:] = 0.0
                    for b in range(a + 1):
                        factor, mean = whiteners[state, part, a, b], means[state, part, b]
                        for step in range(count if factor else 0):
                            whitened[step] += factor * (columns[b, step] - mean)
                    for step in range(count):
                        logs[part, step] -= 0.5 * whitened[step] * whitened[step]
            for step in range(count):
                scores[start + step, state] = 0.0 if np.isnan(columns[0, step]) else _log_sum(logs, step)
    return scores
