"""Gaussian approximations to a density, in its unconstrained coordinates, and how far to trust them."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax

from ppl_hmm.inference.lbfgs import Evaluator, checked

_PAIRS = 8


class Gaussian(NamedTuple):
    mean: np.ndarray
    root: np.ndarray  # the covariance is root @ root.T

    @classmethod
    def fitted_to(cls, points: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """With the correlations shrunk as far as so few points call for."""
        weights = np.ones(len(points)) if weights is None else weights
        count, size = weights.sum(), points.shape[1]
        mean = weights @ points / count
        deviations = np.sqrt(weights @ np.square(points - mean) / count) + 1e-12
        standard, shrinkage = (points - mean) / deviations, size / (size + count)
        correlations = (1 - shrinkage) * (standard.T * weights) @ standard / count + shrinkage * np.eye(size)
        return cls(mean, deviations[:, None] * np.linalg.cholesky(correlations))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self._log_density_of(np.linalg.solve(self.root, (points - self.mean).T).T)

    def _log_density_of(self, noise: np.ndarray) -> np.ndarray:
        constant = np.linalg.slogdet(self.root)[1] + len(self.mean) / 2 * np.log(2 * np.pi)
        return -np.square(noise).sum(1) / 2 - constant

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points, and their log densities."""
        noise = rng.standard_normal((count, len(self.mean)))
        return self.mean + noise @ self.root.T, self._log_density_of(noise)


def variational(evaluate: Evaluator, start: Gaussian, steps: int, rng: np.random.Generator) -> Gaussian:
    """Raise the ELBO by stochastic natural gradients. Their noise vanishes as the fit becomes exact."""
    mean, root, size = start.mean.copy(), start.root.copy(), len(start.mean)
    for step in range(steps):
        noise = rng.standard_normal((_PAIRS, size))
        noise = np.concatenate([noise, -noise])
        heights, slopes = map(np.array, zip(*[checked(evaluate, point) for point in mean + noise @ root.T]))
        misfit = np.where(heights[:, None] > -np.inf, slopes @ root + noise, -noise)  # zero where the two agree
        rate = min(0.3, 2 * _PAIRS / size) * min(1.0, 0.03 + 1.5 * (1 - step / steps) ** 2) / len(noise)
        shift, stretch = rate * misfit.sum(0), rate * misfit.T @ noise / 4
        stretch += stretch.T
        mean += root @ shift / max(1.0, float(np.linalg.norm(shift)))
        root += root @ stretch / max(1.0, 2 * float(np.linalg.norm(stretch)))
    return Gaussian(mean, root)


def divergence(log_weights: np.ndarray) -> float:
    """KL(approximation || posterior). Pareto k sees an approximation that is too narrow, and this one too wide."""
    if log_weights.min() == -np.inf:
        return np.inf
    return float(logsumexp(log_weights - log_weights.mean()) - np.log(len(log_weights)))


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the importance weights' tail, as PSIS estimates it (Zhang and Stephens, 2009)."""
    size = int(np.ceil(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights)))))
    if size < 5 or not np.isfinite(log_weights.max()):
        return np.inf
    largest = np.exp(np.sort(log_weights)[-size - 1 :] - log_weights.max())
    tail = largest[1:] - largest[0]
    if largest[0] > 0.99:  # there is no tail, and an exact fit leaves only rounding
        return 0.0
    if (quartile := tail[int(size / 4 + 0.5) - 1]) <= 0:
        return np.inf
    points = 30 + int(np.sqrt(size))
    rates = 1 / tail[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * tail).mean(1)
    shape = np.log1p(-(softmax(size * (np.log(-rates / shapes) - shapes - 1)) @ rates) * tail).mean()
    return float((size * shape + 5) / (size + 10))
