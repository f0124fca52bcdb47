"""The few operations that NumPy and torch spell differently, so that a model's arithmetic is written once.

It runs on arrays where no gradient is wanted, as their calls cost a fraction of torch's, and otherwise on tensors.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ppl_hmm.chain.densities import safe_log

type Array = Any  # an array or a tensor: what goes in is what comes out
Arrays = dict[str, Array]
Values = dict[str, np.ndarray]  # by site, with a first dimension of draws, or of one for all of them
Coords = dict[str, list[Any]]  # the names along each dimension
Pick = tuple[Any, ...]  # for each thing to draw: its draw of the parameters, its row, its state, and any component


def library_of(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


def like(array: Array, constant: np.ndarray) -> Array:
    """The constant, in the library of `array`."""
    return torch.tensor(constant) if isinstance(array, Tensor) else constant


def as_tensors(values: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.tensor(value) for name, value in values.items()}


def log(probs: Array) -> Array:
    if isinstance(probs, Tensor):
        return safe_log(probs)
    with np.errstate(divide="ignore"):
        return np.log(probs)


def sigmoid(logits: Array) -> Array:
    """Never exactly 0 or 1."""
    probs = logits.sigmoid() if isinstance(logits, Tensor) else scipy.special.expit(logits)
    return probs.clip(np.finfo(float).tiny, 1 - np.finfo(float).eps)


def softmax(logits: Array, axis: int) -> Array:
    return logits.softmax(axis) if isinstance(logits, Tensor) else scipy.special.softmax(logits, axis)


def logsumexp(logs: Array) -> Array:
    """Over the last axis. It is short, and NumPy's own reductions are slow over those."""
    if isinstance(logs, Tensor):
        return logs.logsumexp(-1)
    peak = np.maximum(reduce(np.maximum, np.moveaxis(logs, -1, 0)), -1e300)
    return peak + log(np.einsum("...i->...", np.exp(logs - peak[..., None])))


def row_sums(numbers: np.ndarray) -> np.ndarray:
    """NumPy's `sum(1)` and `any(1)` are ten times slower over short rows."""
    return np.einsum("ij->i", numbers.reshape(len(numbers), -1))


def weighted_products(weights: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """(..., a, b): the sums of outer products of rows (rows, a) and (rows, b), under each of `weights` (..., rows)."""
    return np.stack([weights @ (column[:, None] * right) for column in left.T], -2)


def picked(argument: np.ndarray, pick: Pick) -> np.ndarray:
    """An argument (draws, rows, K, ...) for each thing to draw. A dimension of one serves all."""
    found = argument[tuple(index if size > 1 else 0 for index, size in zip(pick, argument.shape))]
    return np.broadcast_to(found, (len(pick[-1]), *argument.shape[len(pick) :]))


def flat_pick(argument: np.ndarray, pick: Pick) -> tuple[np.ndarray, np.ndarray]:
    """An argument as a table (entries, ...), and the entry that each thing to draw takes."""
    shape = argument.shape[: len(pick)]
    table = argument.reshape(-1, *argument.shape[len(pick) :])
    return table, picked(np.arange(len(table)).reshape(shape), pick)


def draw_categories(probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One from each row (rows, categories)."""
    totals = probs.cumsum(1)
    return row_sums((totals <= rng.random((len(probs), 1)) * totals[:, -1:]).astype(np.int64))


def prefixed(prefix: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in named.items()}


def under(prefix: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix}_"
    return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}


def merged(*groups: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for group in groups:
        if twice := group.keys() & found.keys():
            raise ValueError(
                f"model: two of its parts are both named {min(twice)!r}. Rename a column, or drop a wrapper."
            )
        found |= group
    return found


def packed(array: np.ndarray) -> np.ndarray:
    """Of the one type for which kernels are compiled."""
    return array if array.flags.carray and array.dtype == float else np.array(array, float, order="C")
