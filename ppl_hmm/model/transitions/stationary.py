"""The long-run distribution of a Markov chain."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from ppl_hmm.model.arrays import Array, library_of, like


def recurrent_states(allowed: np.ndarray) -> np.ndarray:
    """Which states the chain keeps returning to. They must be one class, or the long run depends on the start."""
    if allowed.all():
        return allowed[0]
    count, classes = connected_components(allowed, connection="strong")
    closed = np.setdiff1d(np.arange(count), classes[(allowed & (classes[:, None] != classes)).any(1)])
    if len(closed) > 1:
        groups = [np.flatnonzero(classes == number).tolist() for number in closed]
        raise ValueError(
            f'pi="stationary": A has no unique stationary distribution, as the chain can never leave any of the sets '
            f"of states {groups}. Allow a move between them, or give pi its own values or prior."
        )
    return classes == closed[0]


def stationary(A: Array, recurrent: np.ndarray) -> Array:
    """(..., K), by Grassmann, Taksar and Heyman's elimination. It never subtracts, so small chances keep digits."""
    xp, kept, ratios = library_of(A), like(A, np.flatnonzero(recurrent)), []
    A = A[..., kept[:, None], kept]
    for last in range(len(kept) - 1, 0, -1):
        ratios.append(A[..., :last, last] / (A[..., last, :last].sum(-1)[..., None] + 1e-300))
        A = A[..., :last, :last] + ratios[-1][..., None] * A[..., last : last + 1, :last]
    shares = xp.ones_like(A[..., 0])
    for ratio in reversed(ratios):
        shares = xp.concatenate([shares, (shares * ratio).sum(-1)[..., None]], -1)
        shares = shares / shares.sum(-1)[..., None]
    return xp.concatenate([xp.zeros_like(shares[..., :1]), shares], -1)[..., like(A, recurrent.cumsum() * recurrent)]
