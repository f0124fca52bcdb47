"""Varied starting points for EM. No one kind of start suits all data, so several kinds take turns."""

import numpy as np

from ppl_hmm.inference.problem import Problem
from ppl_hmm.kernels.conjugate import Symbols


def varied_starts(problem: Problem, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, K, columns). Each state is fitted to some steps, chosen by value, by time or at random."""
    states, emission, steps = problem.states, problem.model.emission, problem.steps
    rows, sample, labels = _some_steps(problem, rng)
    points = sample.reshape(len(rows), -1)
    means = np.nansum(points, 0) / np.maximum((points == points).sum(0), 1)
    points[...] = np.where(points == points, points, means if emission.event_dim else 0.0)
    sequence = np.searchsorted(steps.offsets, rows, "right") - 1
    progress = (rows - steps.offsets[sequence]) / steps.lengths[sequence]
    is_symbols = isinstance(problem.evidence.observations, Symbols)

    weights, stays = np.empty((count, states, len(rows))), np.empty(count)
    for start in range(count):
        kind, stays[start] = start % 8, rng.choice(_STAYS[start % 8])
        if kind in (0, 2, 4, 6):
            weights[start] = (
                _by_symbol(sample, states, kind, rng) if is_symbols else _clusters(points, states, kind, rng)
            )
        elif kind == 1:
            weights[start] = _windows(len(rows), states, rng)
        elif kind == 3:
            weights[start] = np.searchsorted(np.sort(rng.random(states - 1)), progress) == np.arange(states)[:, None]
        else:
            weights[start] = rng.random((states, len(rows))) < rng.uniform(2, 20) / len(rows)
    if len(labels):
        weights = np.where(labels < 0, weights, 1e3 * (labels == np.arange(states)[:, None]))
    weights += 1e-9
    weights /= weights.sum(-1, keepdims=True)

    moves = rng.dirichlet(np.ones(states), (count, states)) + 0.02 / states
    A = np.where(stays[:, None, None] < 0, moves * (1 - 0.9 * np.eye(states)), (1 - stays[:, None, None]) * moves)
    A += np.maximum(stays, 0)[:, None, None] * np.eye(states)
    return problem.theta_from({"pi": np.ones((count, states)), "A": A, **emission.guess(sample, weights, rng)})


# For each kind of start, the extra chances of staying to choose from. A negative one makes staying rare.
_STAYS = [
    (0.5, 0.8),
    (0.9, 0.99, 0.999),
    (-1, 0),
    (0.9, 0.99),
    (0, 0.5, 0.9),
    (0.8, 0.95, 0.999),
    (-1, 0, 0.8),
    (-1, 0, 0.5),
]


def _some_steps(problem: Problem, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some steps that are not wholly missing, in order: their rows, numbers and labels."""
    steps, size = len(problem.steps.values), max(512, 8 * problem.states)
    rows = np.arange(steps) if steps <= 16 * size else np.sort(rng.integers(steps, size=16 * size))
    numbers, labels = problem.at(rows)
    seen = np.flatnonzero((numbers == numbers).reshape(len(rows), -1).any(1))
    kept = seen if len(seen) else np.arange(len(rows))
    kept = kept if len(kept) <= size else np.sort(rng.choice(kept, size, replace=False))
    return rows[kept], numbers[kept], labels[kept] if len(labels) else labels


def _clusters(points: np.ndarray, states: int, kind: int, rng: np.random.Generator) -> np.ndarray:
    """Each point goes to the nearest of K seeds. Half the time, seeds are drawn far apart, to find small clusters."""
    points = points / np.maximum(points.std(0), 1e-300)
    distances, nearest = np.empty((states, len(points))), np.ones(len(points))
    for state in range(states):
        chances = np.cumsum((nearest if kind in (0, 2) else nearest > 0) + 1e-300)
        distances[state] = np.square(points - points[np.searchsorted(chances, rng.random() * chances[-1])]).sum(1)
        nearest = np.minimum(nearest, distances[state]) if state else distances[0]
    return (distances == nearest)[rng.permutation(states)]


def _by_symbol(codes: np.ndarray, states: int, kind: int, rng: np.random.Generator) -> np.ndarray:
    """Each state favours some symbols, mildly or almost to the exclusion of the rest."""
    return np.exp(rng.normal(0, 0.5 + kind / 2, (states, int(codes.max()) + 1)))[:, codes.astype(np.int64)]


def _windows(size: int, states: int, rng: np.random.Generator) -> np.ndarray:
    reach = max(size / states / 2, 2) ** rng.uniform(0.3, 1, (states, 1))
    return np.abs(np.arange(size) - rng.integers(size, size=(states, 1))) <= reach


def variations(problem: Problem, best: np.ndarray, fresh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Starts near an optimum: its small probabilities revived, and one state moved elsewhere or onto another."""
    states, count = problem.states, len(fresh)
    values = problem.model.unpack(np.repeat(best[None], count, 0))
    others = problem.model.unpack(fresh)
    moved, source = np.arange(count) % states, rng.integers(states, size=count)
    # A fresh start's state is taken whole, or blended into a copy of another state so as to split that one.
    share = np.where(np.arange(count) // states % 2, 0.2, 1.0) * (np.arange(count) > 0)
    source[0], every = moved[0], np.arange(count)
    for name, value in values.items():
        if name not in ("pi", "A"):
            part = share.reshape(-1, *[1] * (value.ndim - 2))
            value[every, moved] = part * others[name][every, moved] + (1 - part) * value[every, source]
    A, split = values["A"], (share < 1) & (source != moved)
    A[every[split], moved[split]] = A[every[split], source[split]]
    A[every[split], :, moved[split]] = A[every[split], :, source[split]] = A[every[split], :, source[split]] / 2
    A[share == 1, moved[share == 1]] = others["A"][share == 1, moved[share == 1]]
    blended = {
        name: value if name in ("loc", "scale", "variance", "covariance") else 0.98 * value + 0.02 * others[name]
        for name, value in values.items()
    }
    return problem.theta_from(blended | {"pi": others["pi"]})
