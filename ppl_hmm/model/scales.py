"""The scales of the data, from which default priors take their units. Fill values and outliers do not move them."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.data.scans import middles_and_ranges
from ppl_hmm.model.observations import Sample

_WILD = 300  # median absolute deviations
_MOST_DIVISIONS = 50  # of the least gap between values, in search of their grid


def bounds_of(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Each column's middle and range. A constant column takes its own size as its range."""
    middle, ranges, least = middles_and_ranges(np.array(sample.extremes.reshape(2, -1), float, order="C"))
    if least < 1e-140:
        raise ValueError(f"data: expected a range of 1e-140 or more, got {least:g}. Use smaller units.")
    return middle, ranges


def middle_and_deviation(column: np.ndarray) -> tuple[float, float]:
    """The median of the distinct values, and their median distance from it. A repeated fill value counts once."""
    distinct = np.unique(column)
    if not len(distinct := distinct[: distinct.searchsorted(np.inf, "right")]):  # NaN comes last
        return 0.0, 0.0
    middle = distinct[len(distinct) // 2]
    return middle, np.partition(np.abs(distinct - middle), len(distinct) // 2)[len(distinct) // 2]


def is_ordinary(table: np.ndarray) -> np.ndarray:
    """Which rows hold no value that is wildly far from the rest of its column."""
    found = np.ones(len(table), bool)
    for column in table.reshape(len(table), -1).T.copy():
        middle, deviation = middle_and_deviation(column)
        found &= ~(np.abs(column - middle) > _WILD * deviation)
    return found if found.any() else ~found


class Basis(NamedTuple):
    """A design's terms, each made orthogonal to those before it and scaled to a mean square of one.

    In these coordinates calendar years and their squares behave as small numbers do.
    """

    root: np.ndarray  # upper triangular: the design is the orthonormal one times this

    @classmethod
    def of(cls, design: np.ndarray) -> "Basis":
        """A term that adds nothing to those before it keeps its own size."""
        design = design[is_ordinary(design)]
        sizes = np.sqrt(np.square(design).mean(0))
        sizes[sizes == 0] = 1.0

        def root_with(ridge: np.ndarray) -> np.ndarray:
            return np.asarray(np.linalg.qr(np.vstack([design / sizes / np.sqrt(len(design)), np.diag(ridge)]), "r"))

        root = root_with(np.full(len(sizes), 1e-15))
        if (is_redundant := np.abs(root.diagonal()) < 1e-11).any():
            root = root_with(is_redundant * 1.0)
        return cls(root * np.sign(root.diagonal())[:, None] * sizes)

    @property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.root)

    def orthonormal(self, design: np.ndarray) -> np.ndarray:
        return design @ self.inverse


def residuals_of(numbers: np.ndarray, design: np.ndarray | None) -> np.ndarray:
    """Of each column, from one regression over all the states or else from the mean. NaN where missing or wild."""
    terms, columns = np.ones((len(numbers), 1)) if design is None else design, numbers.reshape(len(numbers), -1).T
    is_used = (columns == columns) & np.array([is_ordinary(column) for column in columns]) & is_ordinary(terms)
    residuals, alike = np.where(is_used, columns, np.nan), dict[bytes, list[int]]()
    for place, rows in enumerate(is_used):
        alike.setdefault(rows.tobytes(), []).append(place)
    for places in alike.values():  # columns with the same rows share one factorisation
        if (rows := is_used[places[0]]).any():
            residuals[places] -= (terms @ np.linalg.lstsq(terms[rows], columns[places][:, rows].T)[0]).T
    return residuals.T.reshape(numbers.shape)


def _grid_of(distinct: np.ndarray) -> float:
    """The greatest common divisor of the gaps between sorted values, to within their rounding; or 0."""
    gaps, is_single = np.diff(distinct), (distinct.astype(np.float32) == distinct).all() and (distinct % 1).any()
    error = 4 * np.abs(distinct).max() * np.finfo(np.float32 if is_single else float).eps
    gaps = gaps[gaps > error]  # 0.1 + 0.2 is 0.3
    for divisions in range(1, _MOST_DIVISIONS + 1 if len(gaps) else 0):
        multiples = gaps / (step := gaps.min() / divisions)
        slack = 0.01 + multiples * error / gaps.min()
        if (np.abs(multiples - multiples.round()) < slack).all():
            return step
    return 0.0


def resolution_of(column: np.ndarray, residuals: np.ndarray, states: int) -> float:
    """The width that a repeated value stands for, or 0 if none repeats. Nothing narrower can be told from the data.

    It is the step of the values' grid, if they were rounded to one. A value that is far commoner than its neighbours
    counts as spread over the shortest stretch that holds as many of the others.
    """
    is_used = residuals == residuals
    if not 1 < len(np.unique(column[is_used])) < is_used.sum():
        return 0.0
    distinct, places, counts = np.unique(column[is_used], return_inverse=True, return_counts=True)
    padded = np.pad(counts, 1)
    is_atom = counts > 4 + 3 * np.maximum(padded[:-2], padded[2:])
    others = np.sort(residuals[is_used][~is_atom[places]])
    count = min(counts[is_atom].max(initial=0), len(others) // (4 * states))
    stretch = (others[count:] - others[:-count]).min() if count else 0.0
    gaps = np.diff(np.unique(residuals[is_used]))
    return max(_grid_of(distinct) or min(np.diff(distinct).min(), gaps.min(initial=np.inf)), stretch)


class Noise(NamedTuple):
    """How much Normal values vary about one regression over all the states, and how little they can in any one."""

    covariance: np.ndarray  # (D, D)
    floors: np.ndarray  # (D,): of each value's standard deviation, given the values before it

    @classmethod
    def of(cls, sample: Sample, design: np.ndarray | None, states: int, *, is_joint: bool) -> "Noise":
        """At its floor, a state gives a repeated value a probability of one. Any narrower, and it would give more."""
        columns, ranges = sample.numbers.reshape(len(sample.numbers), -1).T, bounds_of(sample)[1]
        design = None if design is None else Basis.of(design).orthonormal(design)
        residuals = residuals_of(columns.T, design).T
        scales = np.sqrt(np.nansum(residuals**2, 1) / np.maximum((residuals == residuals).sum(1), 1))
        floors = np.empty(len(columns))
        for place, (column, own) in enumerate(zip(columns, residuals)):
            middle, deviation = middle_and_deviation(column)
            floors[place] = max(resolution_of(column, own, states) / np.sqrt(2 * np.pi), 1e-8 * scales[place])
            if sample.is_alone and len(np.unique(column[column == column])) <= states:
                floors[place] /= 10  # each value can have a state of its own, so they are levels and not rounded
            if not deviation:  # a constant column has the same floor in every state, and so tells none apart
                floors[place] = ranges[place] / 10
            elif scales[place] < 1e-12 * max(abs(middle), deviation):
                floors[place] = 1e-6 * deviation
        covariance, whole = np.diag(scales**2), residuals[:, ~np.isnan(residuals).any(0)]
        if is_joint and whole.shape[1] > 2 * len(columns):
            covariance = whole @ whole.T / whole.shape[1]
            scales = np.sqrt(covariance.diagonal())
            given = np.linalg.cholesky(covariance + np.diag(1e-13 * scales**2 + 1e-300)).diagonal()
            floors = np.maximum(floors, np.where(given < 1e-6 * scales, 1e-4, 3e-7) * scales)  # if one repeats others
        return cls(covariance + np.diag((2 * floors) ** 2), floors)
