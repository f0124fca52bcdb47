"""Ways to split the steps of one state in two, each with a rough gain in the log-likelihood."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ppl_hmm.inference.initialize import Points

_MOST_FEATURES = 128
_MOST_FITTED = 2000  # steps from which a direction is learned
_WINDOW = 4  # steps on each side
_SPLIT_NORMAL = -0.15  # the gain a step from halving one Normal cloud, near enough


class Split(NamedTuple):
    gain: float
    steps: np.ndarray  # those that leave


def splits_of(points: Points, path: np.ndarray, state: int) -> list[Split]:
    """By what the neighbouring steps predict, and for numbers by a gap among the residuals too."""
    steps = np.flatnonzero((path == state) & points.is_seen)
    if len(steps) < 6:
        return []
    found = []
    if points.patterns is None:
        residuals, design = _residuals(points, steps)
        # A regression through two clusters hides the gap between them, which its raw values still show.
        for cloud in (residuals, points.values[steps] - points.values[steps].mean(0))[: 1 + (design.shape[1] > 1)]:
            gain, is_upper = _halves(cloud @ np.linalg.eigh(cloud.T @ cloud)[1][:, -1])
            found.append(Split(len(steps) * (gain - _SPLIT_NORMAL * 4 * is_upper.var()), steps[is_upper]))
        slopes = (residuals[:, :, None] * design[:, None, 1:].clip(-3, 3)).reshape(len(steps), -1)
        features = np.column_stack([residuals, np.abs(residuals), slopes])[:, :_MOST_FEATURES]
    else:
        features = _indicators(points.values[steps]) * 1.0
    neighbours = [_indicators(path[(steps + shift) % len(path)]) for shift in (-1, 1)]
    gain, key = _most_predictable(features - features.mean(0), neighbours)
    share = (is_upper := _halves(key)[1]).mean()
    # No more can be gained than the halves' entropy, however well a few wild steps predict each other.
    found.append(Split(min(gain, len(steps) * (entr(share) + entr(1 - share))), steps[is_upper]))
    return [split for split in found if 0 < len(split.steps) < len(steps)]


def _residuals(points: Points, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From these steps' own regression, standardised and with the wildest drawn in; and its design."""
    design = np.column_stack([np.ones(len(steps)), _standardised(points.design[steps])])
    values, ridge = points.values[steps], 1e-9 * len(steps) * np.eye(design.shape[1])
    residuals = values - design @ np.linalg.solve(design.T @ design + ridge, design.T @ values)
    return _standardised(residuals).clip(-6, 6), design


def _standardised(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(0)) / np.maximum(columns.std(0), 1e-9)


def _indicators(codes: np.ndarray) -> np.ndarray:
    """Of the commonest."""
    counts = np.bincount(codes)
    return codes[:, None] == np.argsort(-counts)[: min(np.count_nonzero(counts), 32)]


def _halves(key: np.ndarray) -> tuple[float, np.ndarray]:
    """Two-means on a line: the gain a step from two Normals in place of one, and which lie in the upper half."""
    key = _standardised(key).clip(-4, 4)
    ordered, shares = np.sort(key - key.mean()), np.arange(1, len(key)) / len(key)
    between = (ordered.cumsum()[:-1] / len(key)) ** 2 / (shares * (1 - shares)) / (key.var() + 1e-300)
    share = shares[cut := int(between.argmax())]
    gain = -np.log(max(1 - between[cut], 1e-3)) / 2 - entr(share) - entr(1 - share)
    return gain, key - key.mean() > ordered[cut]


def _most_predictable(features: np.ndarray, others: list[np.ndarray]) -> tuple[float, np.ndarray]:
    """Within a true state, a step says nothing of those around it. This finds what it says most, by canonical
    correlation with the features nearby and with `others`, and returns the gain from that and each step's score."""
    count, padded = len(features), np.pad(features, ((_WINDOW, _WINDOW), (0, 0)))
    near, *far = (padded[_WINDOW - lag :][:count] + padded[_WINDOW + lag :][:count] for lag in range(1, _WINDOW + 1))
    context = np.column_stack([near + sum(far), *[near] * (features.shape[1] <= 32), *others])
    context -= context.mean(0)
    some = slice(None, None, count // _MOST_FITTED + 1)
    own, around = _whitening(features[some]), _whitening(context[some])
    if not (own.size and around.size):
        return -np.inf, np.zeros(count)
    left, sizes, right = np.linalg.svd(own.T @ (features[some].T @ context[some]) @ around, full_matrices=False)
    by_chance = (np.sqrt(own.shape[1]) + np.sqrt(around.shape[1])) ** 2 / len(features[some])
    gain = -count / 2 * (np.log(max(1 - sizes[0] ** 2, 1e-3)) - np.log(max(1 - by_chance, 1e-3)))
    return gain, features @ (own @ left[:, 0]) + context @ (around @ right[0])


def _whitening(columns: np.ndarray) -> np.ndarray:
    sizes, directions = np.linalg.eigh(columns.T @ columns)
    return directions[:, kept := sizes > 1e-8 * max(sizes[-1], 1.0)] / np.sqrt(sizes[kept])
