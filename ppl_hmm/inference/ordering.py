"""The order of interchangeable states: by their means where those tell them apart, and else by their spreads."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

_APART = 0.6  # standard deviations between two means, past which they always decide


def moments(emission: Distribution | None, values: Tensor) -> Tensor:
    """The mean and the mean square about `values`, as a `Measure`. Where there is no variance, the scale stands in."""
    if emission is None:
        return torch.stack([-values, values**2])
    mean = variance = torch.full(emission.batch_shape + emission.event_shape, torch.nan, dtype=torch.float64)
    with suppress(NotImplementedError):
        mean, variance = emission.mean, emission.variance
    if not variance.isfinite().all() and hasattr(emission, "loc") and hasattr(emission, "scale"):
        mean, variance = emission.loc, emission.scale**2
    return torch.stack(torch.broadcast_tensors(mean - values, variance + (mean - values) ** 2))


def default_keys(means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, str]:
    """What to sort the states by (K, keys), and its name."""
    if not np.isfinite(means).all():
        return np.zeros((len(means), 0)), "their parameters"
    if not (np.isfinite(spreads).all() and spreads.min() > 0):
        return means[:, None], "mean"
    order = np.lexsort([spreads, means])
    lower, upper = spreads[order[:-1]], spreads[order[1:]]
    gaps = np.diff(means[order]) / np.sqrt((lower**2 + upper**2) / 2)
    are_apart = gaps >= np.minimum(_APART, 2 * np.abs(np.log(upper / lower)))
    keys = np.column_stack([np.append(0, are_apart.cumsum())[np.argsort(order)], spreads])
    if are_apart.any() and np.array_equal(np.lexsort(keys.T[::-1]), order):
        return keys, "mean"
    return keys, "mean, and of spread where the means are close" if are_apart.any() else "spread"
