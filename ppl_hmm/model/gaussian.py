"""What the Normal families share: their priors as the kernels take them, and the data's own scale."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln

from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.scans import any_partly_missing, extremes_of, middles_and_ranges
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.conjugate import FIXED, GaussianPrior, Measurements, measurements_of
from ppl_hmm.kernels.emitters import read_only
from ppl_hmm.kernels.floats import KINDS, ROOM
from ppl_hmm.kernels.jit import kernel
from ppl_hmm.model.family import Family, Values
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import Added, NotConjugate, Use, argument, is_exactly


def _free_states(parameter: Parameter, states: int) -> np.ndarray:
    free = parameter.free((states,))
    return free if free.ndim == 1 else free.reshape(states, -1)[:, 0].copy()


def outline_stride(steps: int) -> int:
    return 1 if steps <= 5000 else steps // 4096 + 1


def outline_of(values: np.ndarray) -> np.ndarray:
    """A few thousand rows that stand for all in the default priors: an even sample, and each column's extremes."""
    stride = outline_stride(len(values))
    return np.asarray(values, float) if stride == 1 else np.concatenate([values[::stride], extremes_of(values)])


def bounds_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's middle and range. A constant column takes its own size as its range."""
    middle, ranges, least = middles_and_ranges(extremes_of(read_only(np.ascontiguousarray(values))))
    if least < 1e-140:
        raise ValueError(f"data: expected a range of 1e-140 or more, got {least:g}. Use smaller units.")
    return middle, ranges


def spreads_of(values: np.ndarray, ranges: np.ndarray, states: int) -> np.ndarray:
    """For each column, a width that even a narrow state is likely to exceed: the least gap between quantiles.

    The standard deviation would not do. It measures how far apart the states are, and would swamp narrow ones.
    """
    return _spreads_of_sorted(np.sort(np.array(values.T, float, order="C")), ranges, states)


@kernel
def _spreads_of_sorted(columns: np.ndarray, ranges: np.ndarray, states: int) -> np.ndarray:
    spreads, gaps = np.empty(len(columns)), np.empty(32)
    for number in range(len(columns)):
        column, distinct, spreads[number] = columns[number], 0, ranges[number] / 10
        for value in column:  # each is gathered to the front
            if value == value and (distinct == 0 or value > column[distinct - 1]):
                column[distinct], distinct = value, distinct + 1
        bins = min(4 * states, len(gaps), distinct - 1)
        if bins <= 0:
            continue
        for new in range(bins):
            gaps[new] = column[(new + 1) * (distinct - 1) // bins] - column[new * (distinct - 1) // bins]
            for place in range(new, 0, -1):  # into order; Numba's own sort takes seconds to compile
                gaps[place - 1], gaps[place] = min(gaps[place - 1], gaps[place]), max(gaps[place - 1], gaps[place])
        # Values that differ only by rounding must not set the width, and nor must one far outlier.
        least = min(max(gaps[bins // 2], 1e-12 * ranges[number]), 1e-6 * ranges[number])
        spreads[number] = min(spreads[number], max(gaps[0], least))
    return spreads


def defaults_for(observations: Measurements, states: int) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
    """The default priors: each column's Normal, and an inverse Wishart's degrees of freedom and diagonal scale."""
    middle, ranges = bounds_of(outline := outline_of(observations.values))
    return middle, ranges, len(middle) + 1.0, 2 * spreads_of(outline, ranges, states) ** 2


def _diagonals(matrices: np.ndarray) -> np.ndarray:
    """A view that can be written."""
    return matrices.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Gaussian(Family):
    """To the kernels, a Normal is a MultivariateNormal of one dimension."""

    def _spread_prior(self, states: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """As an inverse Wishart: degrees of freedom (K,), and scale (K, D, D)."""
        raise NotImplementedError

    @property
    def _spread(self) -> Parameter:
        return list(self.parameters.values())[1]

    def _measurements(self, values: np.ndarray, steps: Steps) -> Measurements:
        values = read_only(
            as_numbers(values, "data", steps.where, KINDS * (values[0:1].size <= ROOM)).reshape(len(values), -1)
        )
        is_partial = values.shape[1] > 1 and values.dtype.kind == "f" and any_partly_missing(values)
        return measurements_of(values, is_partial or None)

    def prior_counts(self, observations: Measurements, states: int, use: Use) -> Added:
        size, (loc, spread), log_constant = observations.size, self.parameters.values(), 0.0
        free_mean, free_spread = _free_states(loc, states), _free_states(spread, states)
        mean, precision = np.zeros((states, size)), np.zeros((states, size, size))
        count, scatter, least_scale, uncounted = np.zeros(states), np.zeros((states, size, size)), np.zeros(size), 0.0
        if use == "mle":
            least_scale = 1e-10 * bounds_of(observations.values)[1]
        elif loc.lacks_prior or spread.lacks_prior:
            middle, ranges, default_df, default_scatter = defaults_for(observations, states)

        if use != "mle" and not loc.is_fixed:
            if loc.prior is None:
                mean[:], _diagonals(precision)[:], log_determinant = middle, ranges**-2, -2 * np.log(ranges).sum()
            else:
                mean, precision, log_determinant = self._mean_prior(states, size)
            precision *= free_mean[:, None, None]
            log_constant += float(((log_determinant - size * math.log(2 * math.pi)) * free_mean).sum()) / 2

        if use != "mle" and not spread.is_fixed:
            df: Any
            if spread.prior is None:
                df, _diagonals(scatter)[:], log_determinant = default_df, default_scatter, np.log(default_scatter).sum()
            else:
                df, scatter = self._spread_prior(states, size)
                log_determinant = np.linalg.slogdet(scatter)[1]
            # What the declared coordinates add to the degrees of freedom of the density, and to its log.
            more_df, more_log = (1, math.log(2)) if spread.name == "scale" else (size + 1, 0.0)
            log_gamma = sum(gammaln((df - axis) / 2) for axis in range(size)) + size * (size - 1) / 4 * math.log(
                math.pi
            )
            each = df / 2 * (log_determinant - size * math.log(2)) - log_gamma + more_log
            log_constant += float((each * free_spread).sum())
            count, uncounted = (df + more_df, 0.0) if use == "map" else (df, float(more_df))
        prior = GaussianPrior(
            free_mean, mean, precision, np.where(free_spread, count, FIXED), scatter, least_scale, uncounted
        )
        return Added(prior, log_constant)

    def _mean_prior(self, states: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its mean (K, D), its precision (K, D, D), and that one's log determinant."""
        prior, shape = self.parameters["loc"].prior, (states, size)[: 1 + self.event_dim]
        if is_exactly(prior, "Normal"):
            precision = np.eye(size) / argument(prior, "scale", shape).reshape(states, size, 1) ** 2
        elif self.event_dim and is_exactly(prior, "MultivariateNormal"):
            precision = np.linalg.inv(argument(prior, "covariance_matrix", (states, size, size)))
        else:
            raise NotConjugate("loc", prior, "Normal")
        return argument(prior, "loc", shape).reshape(states, size), precision, np.linalg.slogdet(precision)[1]

    def guess(self, sample: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        sample = sample.reshape(len(sample), -1)
        middle, ranges = bounds_of(sample)
        centred = sample - middle
        mean = weights @ centred
        variance = np.maximum(weights @ centred**2 - mean**2, 0) + spreads_of(sample, ranges, weights.shape[1]) ** 2 / 4
        covariance = variance[..., None] * np.eye(sample.shape[1])
        return self.unpack(np.concatenate([mean + middle, covariance.reshape(*mean.shape[:2], -1)], -1))
