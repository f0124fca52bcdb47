"""Normal emissions as mixtures of regressions, whose updates have a closed form.

Log densities are linear in the products of the covariates and observations, so scoring and tallying are one matrix
product each. Those are first whitened, which keeps that exact to about 1e-16 over a state's whitened variance.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ppl_hmm.inference.subject import NoClosedForm
from ppl_hmm.model.composite import Mixture
from ppl_hmm.model.gaussian import Gaussian
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.part import Values
from ppl_hmm.model.priors import InverseWishart, RootInverseGamma, Use, argument, is_exactly
from ppl_hmm.model.structured import StructuredHMM

LEAST_VARIANCE = 1e-7  # whitened
_MOST_PRODUCTS = 2**26
_ROOT = np.sqrt(2 * np.pi)


def require(holds: Any) -> None:
    if not holds:
        raise NoClosedForm("model: it has no closed-form updates.")


@lru_cache(maxsize=32)
def _pairs(terms: int, size: int, is_full: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns whose products are needed, and each product's share of a quadratic form's log density."""
    first, second = np.triu_indices(terms + size)
    is_needed = is_full | (first < terms) | (first == second)
    return first[is_needed], second[is_needed], np.where(first == second, -0.5, -1.0)[is_needed]


class Regressions:
    """A unit is one component of one state. `units` hold their "coef" (starts, units, D, terms) and "covariance"
    (starts, units or 1, D, D), both whitened."""

    chances = ()  # the sites that EM updates as it does A

    def __init__(self, model: StructuredHMM, layout: Layout, use: Use) -> None:
        family: Any = model.emission.family if isinstance(model.emission, Mixture) else model.emission
        require(
            isinstance(family, Gaussian) and layout.emitting.keys() <= {"loc"} and not model.arguments["loc"].shared
        )
        designs = layout.emitting.get("loc", [])
        self._model, self._loc, self._spread = model, "loc_coef" if designs else "loc", list(family.parameters)[1]
        self._sites: list[Any] = [model.parameters[name] for name in (self._loc, self._spread)]
        require(len(designs) < 2 and all(site.values is None for site in self._sites))
        seen, self._is_shared = layout.is_seen, bool(model.arguments[self._spread].shared)
        Y = layout.numbers.reshape(len(seen), -1)[seen]
        X = designs[0].matrix[seen] if designs else np.ones((len(Y), 1))
        self.size, self.terms = Y.shape[1], X.shape[1]
        require(len(Y) > self.terms and not np.isnan(Y.sum()))
        self.units = len(model.states) * getattr(model.emission, "components", 1)
        self._eye = np.eye(self.size)
        self._kept = np.ones_like(self._eye) if self._spread == "covariance" else self._eye
        self.products = self._products(self._whitened(X, Y), seen)
        self._read_priors(use)

    def _whitened(self, X: np.ndarray, Y: np.ndarray) -> np.ndarray:
        """(terms + D, steps): orthonormal covariates, and the standardised residuals of one regression on them."""
        sizes = np.sqrt(np.einsum("np,np->p", X, X))
        require(sizes.all())
        values, vectors = np.linalg.eigh((scaled := X / sizes).T @ scaled)
        require(values[0] > 1e-10)
        self._basis = vectors / sizes[:, None] * np.sqrt(len(X) / values)
        X = self._basis.T @ X.T
        pooled = (X @ Y).T / len(Y)
        residuals = Y.T - pooled @ X
        self._pooled, self._scales = pooled @ self._basis.T, np.sqrt(np.square(residuals).sum(1) / len(Y))
        require((self._scales > 1e-10 * np.abs(Y).max(0)).all())
        self._squares, self._log_scale = self._scales[:, None] * self._scales, np.log(_ROOT * self._scales).sum()
        return np.concatenate([X, residuals / self._scales[:, None]])

    def _products(self, columns: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """(pairs + 1, steps), the last all ones. A missing step's are zero."""
        self._first, self._second, self._halves = first, second, _ = _pairs(
            self.terms, self.size, self._spread == "covariance"
        )
        require(len(first) * len(seen) < _MOST_PRODUCTS)
        products, places = np.zeros((len(first) + 1, len(seen))), slice(None) if seen.all() else seen
        for row, a, b in zip(products, first, second):
            row[places] = columns[a] * columns[b]
        products[-1] = seen
        return products

    def _read_priors(self, use: Use) -> None:
        units, size, terms = self.units, self.size, self.terms
        self._mean, self._precision = np.zeros((units, size * terms, 1)), np.zeros((units, size * terms, size * terms))
        self._count, self._scatter, self._has_priors = np.zeros((1, 1, 1)), np.zeros((1, size, size)), use != "mle"
        if not self._has_priors:
            return
        (loc, spread), (shape, spread_shape) = (
            [site.prior for site in self._sites],
            map(self._model.shape_of, self._sites),
        )
        require(is_exactly(loc, "Normal"))
        mean, scale = (argument(loc, name, shape).reshape(units, size, terms) for name in ("loc", "scale"))
        self._mean = self._to_whitened(mean).reshape(units, -1, 1)
        roots = (self._scales[:, None] / scale)[..., None] * self._basis
        self._precision = np.einsum("udap,udaq,de->udpeq", roots, roots, np.eye(size)).reshape(self._precision.shape)
        if type(spread) is InverseWishart:
            self._count = argument(spread, "df", spread_shape[:-2]).reshape(-1, 1, 1) + size + 1
            scatter = argument(spread, "scale", spread_shape).reshape(-1, size, size)
        else:
            require(type(spread) is RootInverseGamma if self._spread == "scale" else is_exactly(spread, "InverseGamma"))
            power, rate = (argument(spread, n, spread_shape).reshape(-1, size, 1) for n in ("concentration", "rate"))
            self._count, scatter = 2 * power + 1 + (self._spread == "variance"), 2 * rate * np.eye(size)
        self._scatter = scatter / self._squares

    def _to_whitened(self, coef: np.ndarray) -> np.ndarray:
        return (coef - self._pooled) @ np.linalg.inv(self._basis).T / self._scales[:, None]

    def started(self, sums: np.ndarray) -> Values:
        coef, covariance = self._maximised(sums, self._eye)
        return {"coef": coef, "covariance": covariance + 1e-3 * self._eye}

    def units_of(self, values: Values) -> Values:
        spread = values[self._spread] ** (2 if self._spread == "scale" else 1)
        covariance = spread if self._spread == "covariance" else spread.reshape(-1, self.size, 1) * self._eye
        return {
            "coef": self._to_whitened(values[self._loc].reshape(1, self.units, self.size, self.terms)),
            "covariance": covariance.reshape(1, -1, self.size, self.size) / self._squares,
        }

    def values_of(self, units: Values) -> Values:
        coef = self._pooled + self._scales[:, None] * units["coef"][0] @ self._basis.T
        spread = units["covariance"][0] * self._squares
        if self._spread != "covariance":
            spread = spread.diagonal(0, 1, 2) ** (0.5 if self._spread == "scale" else 1)
        return {
            site.name: value.reshape(self._model.shape_of(site)) for site, value in zip(self._sites, (coef, spread))
        }

    def prepared(self, units: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each unit's weight on each product (starts, units, pairs + 1), its precision, and the log prior."""
        precision = np.linalg.inv(units["covariance"])
        logs = np.log(np.linalg.cholesky(units["covariance"]).diagonal(0, -2, -1))
        residual = self._residual_map(units["coef"])
        form = (residual.mT @ precision @ residual)[..., self._first, self._second] * self._halves
        weights = np.empty((*form.shape[:2], form.shape[2] + 1))
        weights[..., :-1], weights[..., -1] = form, -logs.sum(-1) - self._log_scale
        if not self._has_priors:
            return weights, precision, np.zeros(len(weights))
        away = units["coef"].reshape(*form.shape[:2], -1, 1) - self._mean
        squares = (away.mT @ self._precision @ away).sum((1, 2, 3)) + (precision * self._scatter).sum((1, 2, 3))
        return weights, precision, -squares / 2 - (self._count[..., 0] * logs).sum((1, 2))

    def _residual_map(self, coef: np.ndarray) -> np.ndarray:
        residual = np.empty((*coef.shape[:-1], self.terms + self.size))
        residual[..., : self.terms], residual[..., self.terms :] = -coef, self._eye
        return residual

    def updated(self, sums: np.ndarray, precision: np.ndarray) -> tuple[Values, Any]:
        """The new units, and which starts have collapsed."""
        coef, covariance = self._maximised(sums, precision)
        is_narrow = ~(np.linalg.eigvalsh(covariance)[..., 0] > LEAST_VARIANCE)
        if np.count_nonzero(is_narrow):
            # On a few steps it has collapsed, and that start is given up. On many it may be real.
            require(not (is_narrow & (sums[..., -1] > self.size + self.terms + 8)).any())
            covariance[is_narrow] = self._eye
        return {"coef": coef, "covariance": covariance}, is_narrow.any(1)

    def _maximised(self, sums: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the products' sums (starts, units, pairs + 1): the coefficients given the covariance, then that."""
        terms, first, second, lead = self.terms, self._first, self._second, sums.shape[:2]
        moments = np.zeros((*lead, terms + self.size, terms + self.size))
        moments[..., first, second] = moments[..., second, first] = sums[..., :-1]
        system = (precision[..., None, :, None] * moments[..., None, :terms, None, :terms]).reshape(
            *lead, *self._precision.shape[1:]
        )
        pull = (precision @ moments[..., terms:, :terms]).reshape(*lead, -1, 1)
        if self._has_priors:
            system, pull = system + self._precision, pull + self._precision @ self._mean
        coef = np.linalg.solve(system + 1e-13 * np.eye(system.shape[-1]), pull).reshape(*lead, self.size, terms)
        residual = self._residual_map(coef)
        scatter, count = residual @ moments @ residual.mT * self._kept, sums[..., -1, None, None]
        if self._is_shared:
            scatter, count = scatter.sum(1, keepdims=True), count.sum(1, keepdims=True)
        return coef, ((scatter + scatter.mT) / 2 + self._scatter) / (count + self._count + 1e-300)

    def log_prior_left(self, units: Values, values: Values) -> float:
        """The constant that `prepared` leaves out of the log prior."""
        if not self._has_priors:
            return 0.0
        whole = sum(float(site.prior.log_prob(torch.tensor(values[site.name])).sum()) for site in self._sites)
        return whole - self.prepared(units)[2][0]
