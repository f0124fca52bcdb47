"""Varied guesses at the states, to start from. No one kind suits all data, so several take turns."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.scales import is_ordinary

_MOST_SYMBOLS = 300  # whose neighbours are counted


class Points(NamedTuple):
    """Some steps in order, as the guesses see them."""

    values: np.ndarray  # (steps, D), standardised; or symbols' codes
    residuals: np.ndarray  # from one regression on any covariates
    design: np.ndarray  # (steps, terms) of that regression
    is_seen: np.ndarray
    progress: np.ndarray  # through its sequence, from 0 to 1
    labels: np.ndarray  # or -1
    is_ordinary: np.ndarray  # whether it is no fill value
    patterns: np.ndarray | None  # (symbols, patterns): which follows which, the strongest first; None for numbers

    @classmethod
    def of(
        cls,
        numbers: np.ndarray,
        design: np.ndarray | None,
        labels: np.ndarray,
        rows: np.ndarray,
        steps: Steps,
        *,
        are_symbols: bool,
    ) -> "Points":
        values, sequence = numbers.reshape(len(rows), -1), np.searchsorted(steps.offsets, rows, "right") - 1
        progress, kept = (rows - steps.offsets[sequence]) / steps.lengths[sequence], is_ordinary(values)
        is_seen, terms = (values == values).any(1), np.zeros((len(rows), 0)) if design is None else design
        if are_symbols:
            codes = np.unique(values[:, 0], return_inverse=True)[1]
            return cls(codes, codes, terms, is_seen, progress, labels, kept, _patterns_in(codes))
        values = np.nan_to_num(values - np.nansum(values[kept], 0) / np.maximum((values == values)[kept].sum(0), 1))
        residuals = values if design is None else values - design @ np.linalg.lstsq(design[kept], values[kept])[0]
        values, residuals = (each / np.where((s := each[kept].std(0)) > 0, s, 1.0) for each in (values, residuals))
        return cls(values, residuals, terms, is_seen, progress, labels, kept, None)

    def take(self, rows: np.ndarray) -> "Points":
        return Points(*[each[rows] for each in self[:-1]], self.patterns)  # type: ignore[call-arg, index]


def _patterns_in(codes: np.ndarray) -> np.ndarray:
    if not 1 < (width := int(codes.max()) + 1) <= _MOST_SYMBOLS:
        return np.zeros((width, 0))
    pairs = np.bincount(codes[:-1] * width + codes[1:], minlength=width**2).reshape(width, width)
    roots = np.sqrt((pairs + pairs.T).sum(1))
    sizes, vectors = np.linalg.eigh((pairs + pairs.T) / roots / roots[:, None])
    strongest = np.argsort(-np.abs(sizes[:-1]))  # the last is only how common each symbol is
    return vectors[:, strongest] * sizes[strongest] / roots[:, None]


def _cut(key: np.ndarray, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    """Each state takes a band of the key's quantiles. The first guess has equal bands."""
    cuts = np.arange(1, states) / states
    cuts = (cuts + np.sort(rng.uniform(0.03, 0.97, states - 1))) / 2 if number else cuts
    return np.searchsorted(np.quantile(key, cuts), key) == np.arange(states)[:, None]


def _by_level(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    if points.patterns is not None and points.patterns.size:
        strongest = points.patterns[:, :states]
        key = (strongest @ rng.normal(size=strongest.shape[1]))[points.values]
        return _cut(key + rng.normal(0, 0.5 * key.std() + 1e-9, len(key)), states, number, rng)
    if points.patterns is not None:
        return _by_cluster(points, states, number, rng)
    key = points.values @ np.abs(rng.normal(size=points.values.shape[1]))
    return _cut(key + rng.normal(0, 1e-3, len(key)), states, number, rng)


def _by_cluster(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    """Each point goes to the nearest of K seeds. Half the time, seeds are drawn far apart, to find small clusters.

    With symbols, each state favours some, mildly or almost to the exclusion of the rest.
    """
    if points.patterns is not None:
        return np.exp(rng.normal(0, 0.5 + number % 7 / 2, (states, len(points.patterns))))[:, points.values]
    values, is_far = points.residuals if number % 3 == 2 else points.values, number % 8 < 4 or number % 16 > 12
    distances, nearest = np.empty((states, len(values))), np.ones(len(values))
    for state in range(states):
        probs = np.cumsum((nearest if is_far else nearest > 0) + 1e-300)
        distances[state] = np.square(values - values[np.searchsorted(probs, rng.random() * probs[-1])]).sum(1)
        nearest = np.minimum(nearest, distances[state]) if state else distances[0]
    return (distances == nearest)[rng.permutation(states)]


def _by_window(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    size = len(points.values)
    reach = max(size / states / 2, 2) ** rng.uniform(0.3, 1, (states, 1))
    return np.abs(np.arange(size) - rng.integers(size, size=(states, 1))) <= reach


def _by_progress(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    return np.searchsorted(np.sort(rng.random(states - 1)), points.progress) == np.arange(states)[:, None]


def _by_spread(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    if points.patterns is not None or number % 16 > 8:
        return _at_random(points, states, number, rng)
    return _cut(np.square(points.residuals).sum(1), states, number, rng)


def _at_random(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    return rng.random((states, len(points.values))) < rng.uniform(2, 20) / len(points.values)


# Each kind of guess, and the extra chances of staying to go with it. A negative one makes staying rare.
_KINDS = [
    (_by_level, (0.5, 0.8)),
    (_by_cluster, (0.5, 0.8, 0.9)),
    (_by_cluster, (-1, 0, 0.5)),
    (_by_progress, (0.9, 0.99)),
    (_by_window, (0.9, 0.99, 0.999)),
    (_by_spread, (0.8, 0.95, 0.999)),
    (_by_cluster, (-1, 0, 0.8)),
    (_at_random, (-1, 0, 0.5)),
]


def guess_states(points: Points, states: int, number: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The guess of this number: each step's weight (K, steps) in each state, and an extra chance of staying."""
    kind, stays = _KINDS[number % len(_KINDS)]
    weights = np.where(
        points.labels < 0, kind(points, states, number, rng), 1e3 * (points.labels == np.arange(states)[:, None])
    )
    return weights, stays[rng.integers(len(stays))]


def guess_labels(points: Points, states: int, number: int, rng: np.random.Generator) -> np.ndarray:
    """The same as a state for each step, or -1. Most put the states in ascending order, for priors that order them."""
    weights = guess_states(points, states, number, rng)[0]
    if number % 3 != 2 and points.patterns is None and points.labels.max() < 0 and _KINDS[number % 8][0] is _by_cluster:
        weights = weights[np.argsort(weights @ points.values[:, 0] / (weights.sum(1) + 1e-9))]
    labels = (weights.cumsum(0) <= rng.random(weights.shape[1]) * weights.sum(0)).sum(0)
    return np.where(labels < states, labels, -1).astype(np.int16)
