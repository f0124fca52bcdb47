"""Guesses at a chain's states from its observations alone. No one kind suits all data, so several take turns."""

import numpy as np
from torch.distributions import Categorical

from ppl_hmm.chain.declaration import Declaration, as_numpy

_MOST_SYMBOLS = 300


def guess_states(chain: Declaration, number: int, rng: np.random.Generator) -> np.ndarray:
    """A label for each step. Most guesses put the states in ascending order, for priors that order them."""
    states, steps, kind = chain.states, chain.observed.steps, number % 8
    points = as_numpy(chain.filled[0]).reshape(len(steps.values), -1)
    points = (points - points.mean(0)) / np.maximum(points.std(0), 1e-300)
    cuts = np.arange(1, states) / states if number == 0 else np.sort(rng.uniform(0.03, 0.97, states - 1))
    is_symbols = isinstance(chain.emission, Categorical)
    if kind == 3:  # by time
        sequence, step = steps.positions()
        labels = np.searchsorted(cuts, step / steps.lengths[sequence])
    elif kind in (1, 4) and not is_symbols:
        labels = _clusters(points, states, rng)
    else:
        key = points[:, 0] if number == 0 else points @ np.abs(rng.normal(size=points.shape[1]))
        if is_symbols and kind:
            key = _by_symbol(np.unique(key, return_inverse=True)[1], states if kind in (1, 2, 4) else 0, rng)
            cuts = (cuts + np.arange(1, states) / states) / 2
        elif kind == 6:  # by spread
            key = np.abs(key - np.median(key))
        if kind in (2, 5):  # long stays
            key = np.convolve(key, np.ones(min(int(rng.integers(3, 20)), len(key))), "same")
        key = key + rng.normal(0, (0.5 if is_symbols else 0.1) * key.std() + 1e-9, len(key))
        labels = np.searchsorted(np.quantile(key, cuts), key)
    if number % 3 == 2 and kind != 3:
        labels = rng.permutation(states)[labels]
    known = chain.observed.labels
    return (labels if known is None else np.where(known < 0, labels, known)).astype(np.int16)


def _clusters(points: np.ndarray, states: int, rng: np.random.Generator) -> np.ndarray:
    """Each point goes to the nearest of K seeds, which are drawn far apart so as to find small clusters."""
    nearest, labels = np.full(len(points), np.inf), np.zeros(len(points), np.int64)
    for state in range(states):
        chances = np.cumsum((np.sqrt(nearest) if state else np.ones(len(points))) + 1e-300)
        distances = np.square(points - points[np.searchsorted(chances, rng.random() * chances[-1])]).sum(1)
        labels[distances < nearest], nearest = state, np.minimum(nearest, distances)
    sizes = np.maximum(np.bincount(labels, minlength=states), 1)
    return np.argsort(np.argsort(np.bincount(labels, points[:, 0], states) / sizes))[labels]


def _by_symbol(codes: np.ndarray, patterns: int, rng: np.random.Generator) -> np.ndarray:
    """A number for each step's symbol: a mix of the strongest `patterns` in which follows which, or else random."""
    width = int(codes.max()) + 1
    if not patterns or not 1 < width <= _MOST_SYMBOLS:
        return rng.normal(size=width)[codes]
    pairs = np.bincount(codes[:-1] * width + codes[1:], minlength=width**2).reshape(width, width)
    roots = np.sqrt((pairs + pairs.T).sum(1))
    sizes, vectors = np.linalg.eigh((pairs + pairs.T) / roots / roots[:, None])
    strongest = np.argsort(-np.abs(sizes[:-1]))[:patterns]  # the last is only how common each symbol is
    return (vectors[:, strongest] @ (sizes[strongest] * rng.normal(size=len(strongest))) / roots)[codes]
