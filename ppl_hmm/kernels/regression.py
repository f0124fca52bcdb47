"""Conjugate updates of Normal emissions: each group's coefficients given its covariance, and then the reverse."""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.emitters import read_only
from ppl_hmm.kernels.floats import KINDS
from ppl_hmm.kernels.gaussian import Gaussians, make_gaussians
from ppl_hmm.kernels.jit import Pointer, small
from ppl_hmm.kernels.matrices import (
    add_to,
    cholesky,
    cross,
    diagonalise,
    invert_lower,
    matrix_at,
    solve_lower,
    solve_upper,
    transposed,
)
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.transitions import Lanes

NO_DESIGN = np.zeros((0, 1, 1))


class Measurements(NamedTuple):
    """The data of `Gaussians`."""

    memory: np.ndarray
    kind: int
    groups: int
    size: int
    partial: bool | None
    design: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """(steps, G D), in their own type."""
        return self.memory.view(KINDS[self.kind])

    def __reduce__(self) -> tuple[Any, ...]:
        return measurements_of, (self.values, self.size, self.partial, self.design)

    def emitter(self, lanes: Lanes, theta: np.ndarray, column: int) -> Gaussians:
        return make_gaussians(lanes, self, theta, column)

    def statistics(self, emitter: Any, tallies: np.ndarray) -> np.ndarray:
        return tallies


def measurements_of(values: np.ndarray, size: int, partial: bool | None, design: np.ndarray) -> Measurements:
    memory = read_only(np.ascontiguousarray(values).view(np.uint8))
    return Measurements(memory, KINDS.index(values.dtype), values.shape[1] // size, size, partial or None, design)


class GaussianPrior(NamedTuple):
    """A Normal prior on each state's coefficients, and an inverse Wishart or matrix-F prior on its covariance.

    A matrix-F is an inverse Wishart whose scale is Wishart. EM takes that scale's mean, and Gibbs a draw.
    """

    is_free: np.ndarray  # (G, K, 2): the coefficients, the covariance
    is_shared: np.ndarray  # (G, 2)
    mean: np.ndarray  # (G, K, D P)
    precision: np.ndarray  # (G, K, D P, D P); or (G, K, P, P), where each value's coefficients have a multiple of it
    multiples: np.ndarray  # (G, K, 1); or (G, K, D)
    degrees: np.ndarray  # (G, K) of freedom, added to the count of steps
    uncounted: np.ndarray  # (G,): what the density's power has beyond `degrees`
    scatter: np.ndarray  # (G, K, D, D): an inverse Wishart's scale, or the inverse of a matrix-F's
    mixing: np.ndarray  # (G, K): the degrees of freedom of a matrix-F's Wishart given the covariance, or else 0
    floors: np.ndarray  # (G, K, D): the least standard deviation of each value, given those before it
    collapses: np.ndarray  # (G, D): one below this has collapsed

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        groups, states, size = self.floors.shape
        slopes, collapsed = self.mean.shape[2], 0.0
        for group in range(groups):
            own = sums[group * len(sums) // groups : (group + 1) * len(sums) // groups]
            first, shifts = column + group * (slopes + size * size), np.zeros((states, slopes))
            together = states if self.is_shared[group, 0] else 1
            for state in range(0, states, together):
                if self.is_free[group, state, 0] and self.multiples.shape[2] > 1:
                    _shift_rotated_means(self, group, own, at(theta[state], first), state, shifts[state], rng, relax)
                elif self.is_free[group, state, 0]:
                    _shift_means(self, group, own, theta, first, state, together, shifts, rng, relax)
            together = states if self.is_shared[group, 1] else 1
            for state in range(0, states, together):
                if self.is_free[group, state, 1]:
                    lost = _update_covariances(self, group, own, theta, first + slopes, state, together, shifts, rng)
                    collapsed = max(collapsed, lost)
            for state in range(states):
                for index in range(slopes):
                    theta[state, first + index] += shifts[state, index]
        return collapsed

    def log_density(self, theta: np.ndarray, column: int) -> float:
        groups, states, size = self.floors.shape
        slopes, order, total = self.mean.shape[2], self.precision.shape[2], 0.0
        for group in range(groups):
            for state in range(states):
                row, mean = at(theta[state], column + group * (slopes + size * size)), self.mean[group, state]
                for a in range(0 if state and self.is_shared[group, 0] else slopes):
                    first, precision = a - a % order, self.precision[group, state, a % order]
                    factor = 0.5 * self.multiples[group, state, a // order] * (row[a] - mean[a])
                    for b in range(order):
                        total -= factor * precision[b] * (row[first + b] - mean[first + b])
                if self.degrees[group, state] > 0 and not (state and self.is_shared[group, 1]):
                    total += _log_density_of_covariance(self, group, state, at(row, slopes))
        return total


@small
def _whitener(covariance: Pointer, size: int) -> np.ndarray:
    return invert_lower(cholesky(matrix_at(covariance, size, size, size)))


@small
def _log_density_of_covariance(prior: GaussianPrior, group: int, state: int, covariance: Pointer) -> float:
    size, scatter, mixing = prior.floors.shape[2], prior.scatter[group, state], prior.mixing[group, state]
    whitener, total = _whitener(covariance, size), 0.0
    precision = cross(whitener, whitener)
    if mixing:
        add_to(precision, scatter)
        precision = cholesky(precision)
    for a in range(size):
        total += (prior.degrees[group, state] + prior.uncounted[group]) * np.log(whitener[a, a])
        total -= mixing * np.log(precision[a, a])
        for b in range(0 if mixing else size):
            total -= 0.5 * scatter[a, b] * precision[a, b]
    return total


@small
def _gram(sums: np.ndarray, state: int, size: int, terms: int) -> np.ndarray:
    """The weighted sum of x x'. Without a design it is the weight."""
    gram, first = np.zeros((terms, terms)), 1 + size * terms + size * size
    for p in range(terms):
        for q in range(p + 1):
            gram[p, q] = gram[q, p] = sums[first + p * terms + q if len(sums) > first else 0, state]
    return gram


@small
def _shift_means(
    prior: GaussianPrior,
    group: int,
    sums: np.ndarray,
    theta: np.ndarray,
    column: int,
    first: int,
    count: int,
    shifts: np.ndarray,
    rng: Random,
    relax: float,
) -> None:
    """Write the new coefficients less the old, about which the sums were taken, for `count` states that share them."""
    size, slopes = prior.floors.shape[2], shifts.shape[1]
    terms, pull = slopes // size, np.zeros(slopes)
    system = matrix_at(at(prior.precision[group, first], 0), slopes, slopes, slopes)
    for a in range(slopes):
        for b in range(slopes):
            pull[a] += system[a, b] * (prior.mean[group, first, b] - theta[first, column + b])
    weight = 0.0
    for state in range(first, first + count):
        whitener, gram = _whitener(at(theta[state], column + slopes), size), _gram(sums, state, size, terms)
        precision = cross(whitener, whitener)
        weight += sums[0, state] * precision[0, 0] * (size == 1)
        for a in range(size):
            for b in range(size):
                for p in range(terms):
                    pull[a * terms + p] += precision[a, b] * sums[1 + b * terms + p, state]
                    for q in range(terms):
                        system[a * terms + p, b * terms + q] += precision[a, b] * gram[p, q]
    _solve(system, pull, weight * (prior.precision[group, first, 0, 0] == 0), rng, relax)
    for state in range(first, first + count if np.isfinite(pull[0]) else 0):
        for a in range(slopes):
            shifts[state, a] = pull[a]


@small
def _shift_rotated_means(
    prior: GaussianPrior,
    group: int,
    sums: np.ndarray,
    row: Pointer,
    state: int,
    shift: np.ndarray,
    rng: Random,
    relax: float,
) -> None:
    """The same for one state. Some rotation of the values has both independent noise and independent priors, and that
    leaves D systems of P terms in place of one of D P."""
    size, terms, precision = prior.floors.shape[2], prior.precision.shape[2], prior.precision[group, state]
    lower, gram = cholesky(matrix_at(at(row, size * terms), size, size, size)), _gram(sums, state, size, terms)
    scaled, pulls, gaps = np.zeros((size, size)), np.zeros((size, terms)), np.zeros((size, terms))
    for a in range(size):
        for b in range(size):
            scaled[a, b] = lower[a, b] * np.sqrt(prior.multiples[group, state, a])
        for p in range(terms):
            pulls[a, p] = sums[1 + a * terms + p, state]
            gaps[a, p] = prior.mean[group, state, a * terms + p] - row[a * terms + p]
    multiples = cross(scaled, scaled)
    rotation = transposed(diagonalise(multiples))
    whitener, system = cross(invert_lower(lower), rotation), np.zeros((terms, terms))
    pulls, gaps = cross(whitener, pulls), cross(whitener, gaps)
    for a in range(size):
        for p in range(terms):
            for q in range(terms):
                system[p, q] = gram[p, q] + multiples[a, a] * precision[p, q]
                pulls[a, p] += multiples[a, a] * precision[p, q] * gaps[a, q]
        _solve(system, pulls[a], sums[0, state] * (precision[0, 0] == 0), rng, relax)
    found = cross(cross(rotation, transposed(lower)), pulls)
    for index in range(len(shift) if np.isfinite(found[0, 0]) else 0):
        shift[index] = at(found, index)[0]


@small
def _solve(system: np.ndarray, pull: np.ndarray, weight: float, rng: Random, relax: float) -> None:
    """Overwrite `pull` with the mean of the Normal that has this precision, or with a draw. It is a shift from zero.

    A term that the steps leave open keeps its coefficient, by a ridge: their `weight` gives its size if no prior does.
    """
    for a in range(len(pull)):
        system[a, a] += 1e-13 * (system[a, a] + weight) + 1e-300
    lower = cholesky(system)
    solve_lower(lower, pull)
    if rng is not None:
        for a in range(len(pull)):
            pull[a] += relax * pull[a] + np.sqrt(1 - relax * relax) * rng.standard_normal()
    solve_upper(lower, pull)


@small
def _scatter(sums: np.ndarray, state: int, size: int, shift: np.ndarray) -> np.ndarray:
    """The weighted sum of the squared residuals from the shifted coefficients."""
    terms, scatter = len(shift) // size, np.zeros((size, size))
    gram, moved = _gram(sums, state, size, terms), np.zeros(terms)
    for a in range(size):
        for p in range(terms):
            moved[p] = -sums[1 + a * terms + p, state]
            for q in range(terms):
                moved[p] += gram[p, q] * shift[a * terms + q]
        for b in range(a + 1):
            total = sums[1 + size * terms + a * size + b, state]
            for p in range(terms):
                total += moved[p] * shift[b * terms + p] - shift[a * terms + p] * sums[1 + b * terms + p, state]
            scatter[a, b] = scatter[b, a] = total
    return scatter


@small
def _gamma_below(shape: float, most: float, rng: np.random.Generator) -> float:
    """A draw from Gamma(shape) that is at most `most`. Far out in the tail, it is drawn from under a tangent."""
    is_far, draw = shape > 1 and most < shape - np.sqrt(shape), np.inf
    while draw > most or draw == np.inf:
        if is_far:
            short = -np.log1p(-rng.random()) / (shape - 1 - most)
            is_kept = np.log(rng.random()) < (shape - 1) * (np.log1p(-short) + short)
            draw = most * (1 - short) if is_kept else np.inf
        else:
            draw = rng.standard_gamma(shape)
    return draw


@small
def _bartlett(degrees: float, lower: np.ndarray, floors: np.ndarray, rng: Random) -> np.ndarray:
    """A lower triangle B for which B'B is a standard Wishart, or is its mean, and `lower` / B keeps to the floors."""
    size, factor = len(lower), np.zeros(lower.shape)
    for a in range(size):
        most = (lower[a, a] / floors[a]) ** 2
        factor[a, a] = np.sqrt(min(degrees, most))
        if rng is not None:
            factor[a, a] = max(np.sqrt(2 * _gamma_below((degrees - size + a + 1) / 2, most / 2, rng)), 1e-100)
            for b in range(a):
                factor[a, b] = rng.standard_normal()
    return factor


@small
def _update_covariances(
    prior: GaussianPrior,
    group: int,
    sums: np.ndarray,
    theta: np.ndarray,
    column: int,
    first: int,
    count: int,
    shifts: np.ndarray,
    rng: Random,
) -> float:
    """For `count` states that share one. If it would be singular, leave it as it was and return their weight."""
    size, weight = prior.floors.shape[2], 0.0
    scatter = matrix_at(at(prior.scatter[group, first], 0), size, size, size)
    if prior.mixing[group, first]:
        whitener = _whitener(at(theta[first], column), size)
        add_to(scatter, cross(whitener, whitener))
        lower = cholesky(scatter)
        root = cross(transposed(_bartlett(prior.mixing[group, first], lower, np.zeros(size), rng)), invert_lower(lower))
        scatter = cross(root, root)
    for state in range(first, first + count):
        add_to(scatter, _scatter(sums, state, size, shifts[state]))
        weight += sums[0, state]
    degrees, lower = weight + prior.degrees[group, first], cholesky(scatter)
    if degrees < 1e-12:
        return 0.0
    for a in range(size):
        if not lower[a, a] ** 2 > max(degrees * prior.collapses[group, a] ** 2, 1e-14 * scatter[a, a]):
            return 0.0 if prior.mixing[group, first] else weight  # a matrix-F has a floor, so that was only rounding
    root = cross(invert_lower(_bartlett(degrees, lower, prior.floors[group, first], rng)), transposed(lower))
    covariance = cross(root, root)
    for state in range(first, first + count):
        for index in range(size * size):
            theta[state, column + index] = at(covariance, index)[0]
    return 0.0
