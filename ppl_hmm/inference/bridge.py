"""Bridge sampling (Meng and Wong, 1996): the mass of a density, from its own draws and those of a proposal like it."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logsumexp, ndtr, softmax

from ppl_hmm.inference.approximations import Gaussian
from ppl_hmm.inference.diagnostics import r_hat_and_ess

_KNOTS = np.linspace(-2.0, 2.0, 9)  # normal scores
_MOST_COMPONENTS = 32
_UPDATES = 12  # of EM, for each size of a mixture


class Bridged(NamedTuple):
    log_mass: float
    of_draws: float  # the variance of that, from the density's draws
    of_proposals: float
    overlap: float  # the effective number of the draws or of the proposals that count, whichever is less

    @property
    def error(self) -> float:
        return float(np.sqrt(self.of_draws + self.of_proposals))


def bridged(of_draws: np.ndarray, of_proposals: np.ndarray) -> Bridged:
    """From log(density / proposal) at the draws (chains, draws) of each."""
    if of_draws.size < 10 or of_proposals.max() == -np.inf or np.median(of_draws) == -np.inf:
        return Bridged(-np.inf, 0.0, 0.0, 0.0)
    is_long = of_draws.shape[1] >= 8 and np.ptp(finite := of_draws.clip(-1e300)) > 0
    effective = min(r_hat_and_ess(finite[None])[1][0], of_draws.size) if is_long else of_draws.size
    log_mass, log_odds = float(np.median(of_draws)), np.log(len(of_proposals) / effective)
    for _ in range(200):
        middle = log_mass + log_odds  # the ratio at which a point is as likely to be a draw as a proposal
        ahead, behind = -np.logaddexp(0, middle - of_proposals), -np.logaddexp(0, of_draws - middle)
        log_mass += (change := logsumexp(ahead) - logsumexp(behind) + np.log(of_draws.size / effective))
        if abs(change) < 1e-9:
            break
    terms = [(expit(middle - of_draws), effective), (expit(of_proposals - middle), len(of_proposals))]
    spreads = [(own.var() / (own.mean() ** 2 + 1e-300), count) for own, count in terms]
    overlap = min(count / (1 + spread) for spread, count in spreads)
    return Bridged(log_mass, spreads[0][0] / effective, spreads[1][0] / len(of_proposals), overlap)


class Warp(NamedTuple):
    """For each coordinate a rising broken line through its quantiles, under which it is nearly Normal."""

    knots: np.ndarray  # (knots, coordinates)
    images: np.ndarray

    @classmethod
    def fitted_to(cls, points: np.ndarray) -> Self:
        knots = np.quantile(points, ndtr(_KNOTS), 0) + np.outer(_KNOTS, 1e-3 * points.std(0) + 1e-12)
        return cls(knots, np.outer(_KNOTS, np.ones(points.shape[1])))

    @classmethod
    def none(cls, size: int) -> Self:
        return cls(ends := np.outer([0.0, 1.0], np.ones(size)), ends)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images of the points, and the log of the Jacobian at each."""
        piece = sum((points > knot for knot in self.knots[1:-1]), np.zeros(points.shape, np.int64))
        slope, knot, image = (
            np.take_along_axis(table, piece, 0)
            for table in (np.diff(self.images, axis=0) / np.diff(self.knots, axis=0), self.knots, self.images)
        )
        return image + slope * (points - knot), np.log(slope).sum(1)


class Proposal(NamedTuple):
    """A mixture of Gaussians, under a warp."""

    warp: Warp
    weights: np.ndarray
    components: list[Gaussian]

    @classmethod
    def fitted_to(cls, points: np.ndarray) -> Self:
        """A warp mends skewed margins, but bends modes that lie apart, so it is tried both ways."""
        fits = [cls._mixture(warp, points) for warp in (Warp.fitted_to(points), Warp.none(points.shape[1]))]
        return max(fits, key=lambda fit: fit._merit(points))

    @classmethod
    def _mixture(cls, warp: Warp, points: np.ndarray) -> Self:
        """Every component is split along its longest axis, for as long as that gains."""
        images, (count, size) = warp(points)[0], points.shape
        best, shares = cls(warp, np.ones(1), [Gaussian.fitted_to(images)]), np.ones((1, count))
        standard = (images - images.mean(0)) / (images.std(0) + 1e-12)
        while len(shares) < _MOST_COMPONENTS and count > 8 * len(shares) * (size + 2):
            sides = np.array([_beyond_the_middle(standard, own) for own in shares])
            shares = np.concatenate([shares * sides, shares * ~sides])
            for _ in range(_UPDATES):
                shares = shares[shares.sum(1) > size + 2]
                trial = cls(warp, shares.sum(1) / shares.sum(), [Gaussian.fitted_to(images, own) for own in shares])
                shares = softmax(trial._log_terms(images), 0)
            if len(shares) <= len(best.weights) or trial._merit(points) < best._merit(points):
                break
            best = trial
        return best

    def _merit(self, points: np.ndarray) -> float:
        """The log density to be expected of new points, by a charge for each parameter that suits correlated ones."""
        size = points.shape[1]
        parameters = len(self.weights) * (size + 1) * (size + 2) / 2 + self.warp.knots.size
        return float(self.log_density(points).sum() - 1.5 * parameters)

    def _log_terms(self, images: np.ndarray) -> np.ndarray:
        return np.log(self.weights)[:, None] + [own.log_density(images) for own in self.components]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        images, log_jacobians = self.warp(points)
        return logsumexp(self._log_terms(images), 0) + log_jacobians

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        each = zip(self.components, rng.multinomial(count, self.weights))
        return Warp(*self.warp[::-1])(np.concatenate([own.draw(number, rng)[0] for own, number in each]))[0]


def _beyond_the_middle(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centred = points - weights @ points / weights.sum()
    return centred @ np.linalg.eigh(centred.T * weights @ centred)[1][:, -1] > 0
