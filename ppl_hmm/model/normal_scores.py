"""Normals and their mixtures scored in one compiled pass, for when no gradient is wanted."""

from typing import TYPE_CHECKING

import numpy as np

from ppl_hmm.kernels.jit import inlined, kernel
from ppl_hmm.kernels.simd import exp, load, log, maximum, splat, store
from ppl_hmm.model.composite import Mixture
from ppl_hmm.model.gaussian import Gaussian
from ppl_hmm.model.part import Values

if TYPE_CHECKING:
    from ppl_hmm.model.structured import StructuredHMM

_BLOCK = 256
_LANES = (0,) * 8


def has_normal_scores(model: "StructuredHMM", numbers: np.ndarray) -> bool:
    """Only the means may change by step, and no step may be partly missing."""
    emission, rows = model.emission, numbers.reshape(len(numbers), -1)
    return (
        isinstance(emission.family if isinstance(emission, Mixture) else emission, Gaussian)
        and not any(name in model.formulas for name in model.emitted if name != "loc")
        and not (rows.shape[1] > 1 and np.isnan(rows.sum()) and (np.isnan(rows) != np.isnan(rows[:, :1])).any())
    )


def whitening(values: Values, event_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Each component's whitener (draws, K, components, D, D), and its weighted log density at its mean."""
    steady = {name: value[:, 0] for name, value in values.items()}
    if "covariance" in steady:
        whiteners = np.linalg.inv(np.linalg.cholesky(steady["covariance"]))
    else:
        scales = steady["scale"] if "scale" in steady else np.sqrt(steady["variance"])
        whiteners = np.eye(scales.shape[-1]) / scales[..., None] if event_dim else 1 / scales[..., None, None]
    whiteners = whiteners.reshape(*whiteners.shape[:2], -1, *whiteners.shape[-2:])
    with np.errstate(divide="ignore"):
        heights = np.log(whiteners.diagonal(0, -2, -1) / np.sqrt(2 * np.pi)).sum(-1)
        return packed(whiteners), packed(heights + np.log(steady.get("mixture_weights", 1.0)))


def normal_scores(
    values: Values, numbers: np.ndarray, known: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """(draws, steps, K), from the emission's arguments (draws, 1 or steps, K, ...), or their `whitening` and means."""
    loc = values["loc"]
    whiteners, heights = known or whitening(values, numbers.ndim - 1)
    means = loc.reshape(*loc.shape[:2], -1).mT.reshape(*whiteners.shape[:-1], -1)
    return _scored(packed(numbers.reshape(len(numbers), -1)), packed(means), whiteners, heights)


def packed(array: np.ndarray) -> np.ndarray:
    """Of the one type for which kernels are compiled."""
    return array if array.flags.carray and array.dtype == float else np.array(array, float, order="C")


@inlined
def _sum_into_first(logs: np.ndarray) -> None:
    for step in range(0, _BLOCK, len(_LANES)):
        peak, total = splat(_LANES, -1e300), splat(_LANES, 0.0)
        for part in range(len(logs)):
            peak = maximum(peak, load(_LANES, logs, part * _BLOCK + step))
        for part in range(len(logs)):
            total += exp(load(_LANES, logs, part * _BLOCK + step) - peak)
        store(logs, step, peak + log(total))


@kernel
def _scored(rows: np.ndarray, means: np.ndarray, whiteners: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The innermost loops run along a block of steps, so that they fill vectors however few the dimensions."""
    draws, states, components, size, varying = means.shape
    scores, columns, centred = np.empty((draws, len(rows), states)), np.zeros((size, _BLOCK)), np.zeros((size, _BLOCK))
    logs, whitened = np.zeros((components, _BLOCK)), np.empty(_BLOCK)
    for start in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - start)
        for step in range(count):
            for a in range(size):
                columns[a, step] = rows[start + step, a]
        for both in range(draws * states):
            draw, state = divmod(both, states)
            for part in range(components):
                logs[part] = heights[draw, state, part]
                for a in range(size):
                    mean = means[draw, state, part, a, start if varying > 1 else 0 :]
                    for step in range(count):
                        centred[a, step] = columns[a, step] - (mean[step] if varying > 1 else mean[0])
                    whitened[:] = 0.0
                    for b in range(a + 1):
                        factor = whiteners[draw, state, part, a, b]
                        for step in range(count if factor else 0):
                            whitened[step] += factor * centred[b, step]
                    for step in range(count):
                        logs[part, step] -= 0.5 * whitened[step] * whitened[step]
            if components > 1:
                _sum_into_first(logs)
            own = scores[draw, start:]
            for step in range(count):
                own[step, state] = 0.0 if np.isnan(columns[0, step]) else logs[0, step]
    return scores
