"""What the Normal families share: their priors as the kernels take them, and the data's own scale."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.scans import any_partly_missing, extremes_of, middles_and_ranges
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.conjugate import FIXED, GaussianPrior, Measurements, measurements_of
from ppl_hmm.kernels.emitters import read_only
from ppl_hmm.kernels.floats import KINDS, ROOM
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
    spreads = ranges / 10
    for number, column in enumerate(values.T):
        distinct = np.unique(column[column == column])
        if (bins := min(4 * states, 32, len(distinct) - 1)) > 0:
            edges = distinct[np.arange(bins + 1) * (len(distinct) - 1) // bins]
            gaps = np.sort(edges[1:] - edges[:-1])
            # Values that differ only by rounding must not set the width, and nor must one far outlier.
            least = min(max(gaps[bins // 2], 1e-12 * ranges[number]), 1e-6 * ranges[number])
            spreads[number] = min(spreads[number], max(gaps[0], least))
    return spreads


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Gaussian(Family):
    """To the kernels, a Normal is a MultivariateNormal of one dimension."""

    def _spread_prior(self, states: int, size: int) -> tuple[np.ndarray, np.ndarray, float, float]:
        """As an inverse Wishart: degrees of freedom (K,), scale (K, D, D), and what the declared coordinates add to
        the degrees of freedom of its density and to its log."""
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
        size, loc, log_constant = observations.size, self.parameters["loc"], 0.0
        free_mean, free_spread = _free_states(loc, states), _free_states(self._spread, states)
        mean, precision = np.zeros((states, size)), np.zeros((states, size, size))
        if use != "mle" and loc.prior is not None:
            shape = (states, size)[: 1 + self.event_dim]
            if is_exactly(loc.prior, "Normal"):
                scales = argument(loc.prior, "scale", shape).reshape(states, size)
                precision, log_determinant = np.eye(size) / scales[..., None] ** 2, -2 * np.log(scales).sum(-1)
            elif self.event_dim and is_exactly(loc.prior, "MultivariateNormal"):
                precision = np.linalg.inv(argument(loc.prior, "covariance_matrix", precision.shape))
                log_determinant = np.linalg.slogdet(precision)[1]
            else:
                raise NotConjugate("loc", loc.prior, "Normal")
            mean, precision = (
                argument(loc.prior, "loc", shape).reshape(states, size),
                precision * free_mean[:, None, None],
            )
            log_constant += float((log_determinant - size * np.log(2 * np.pi)) @ free_mean) / 2

        count, scatter, least_scale = np.zeros(states), np.zeros((states, size, size)), np.zeros(size)
        uncounted = 0.0
        if use == "mle":
            least_scale = 1e-10 * bounds_of(observations.values)[1]
        elif self._spread.prior is not None:
            df, scatter, more_df, more_log = self._spread_prior(states, size)
            log_gamma = gammaln((df[:, None] - np.arange(size)) / 2).sum(-1) + size * (size - 1) / 4 * np.log(np.pi)
            log_constant += float(
                (df / 2 * (np.linalg.slogdet(scatter)[1] - size * np.log(2)) - log_gamma + more_log) @ free_spread
            )
            count, uncounted = (df + more_df, 0.0) if use == "map" else (df, float(more_df))
        prior = GaussianPrior(
            free_mean, mean, precision, np.where(free_spread, count, FIXED), scatter, least_scale, uncounted
        )
        return Added(prior, log_constant)

    def guess(self, sample: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        sample = sample.reshape(len(sample), -1)
        middle, ranges = bounds_of(sample)
        centred = sample - middle
        mean = weights @ centred
        variance = np.maximum(weights @ centred**2 - mean**2, 0) + spreads_of(sample, ranges, weights.shape[1]) ** 2 / 4
        covariance = variance[..., None] * np.eye(sample.shape[1])
        return self.unpack(np.concatenate([mean + middle, covariance.reshape(*mean.shape[:2], -1)], -1))
