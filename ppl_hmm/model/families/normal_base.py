"""What the Normal families share: a mean `loc` that may be a regression, and a spread about it."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.conjugate import emitter_at, score_each
from ppl_hmm.kernels.emitters import Emitter
from ppl_hmm.kernels.floats import KINDS, ROOM
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.kernels.transitions import lanes_for
from ppl_hmm.model.arrays import Array, Arrays, Values, weighted_products
from ppl_hmm.model.blocks.block import Block, Given, side_by_side
from ppl_hmm.model.blocks.gaussian_block import GaussianBlock, as_covariances, is_conjugate, measured
from ppl_hmm.model.default_priors import HalfStudentT, MatrixF
from ppl_hmm.model.families.family import Family, seen_in
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.scales import Basis, Noise, bounds_of, is_ordinary


class Gaussian(Family):
    """Its second parameter is a `scale` or `variance` of each value, or a `covariance` of them all."""

    is_discrete = False

    @property
    def _spread(self) -> str:
        return list(self.parameters)[1]

    @property
    def _is_built_in(self) -> bool:
        """Whether its distribution is the one that the kernels know, and no subclass's own."""
        return self.defines("quick_sample")

    @property
    def is_additive(self) -> bool:  # type: ignore[override]
        return self._is_built_in

    def takes_columns(self, rows: np.ndarray) -> bool:
        return self._is_built_in

    def _together(self, width: int) -> int:
        """How many of a step's values share a covariance."""
        return width if self._spread == "covariance" else 1

    def _observed(self, values: np.ndarray, steps: Steps) -> Observations:
        """Narrow types are kept, as the kernels read them where they lie."""
        return Observations(as_numbers(values, "data", steps.where, KINDS * (values[:1].size <= ROOM)))

    def _thetas(self, arguments: Values, width: int) -> np.ndarray:
        """Arguments that are the same at every step, as the kernels take them: (draws, copies, columns)."""
        loc, spread = arguments["loc"], as_covariances(self._spread, arguments[self._spread])
        size, copies = self._together(width), loc[0].size // width
        parts = [loc.reshape(len(loc), copies, -1, size), spread.reshape(len(spread), copies, -1, size * size)]
        return (thetas := side_by_side(parts)).reshape(len(thetas), copies, -1)

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        is_steady = all(isinstance(each, np.ndarray) and each.shape[1] == 1 for each in arguments.values())
        if not (is_steady and self._is_built_in):
            return self._log_probs_by_step(arguments, numbers, depth)
        thetas = self._thetas(arguments, width := numbers[:1].size)
        data, log_probs = (
            measured(numbers, self._together(width)),
            np.empty((len(thetas), len(numbers), thetas.shape[1])),
        )
        shares = min(len(thetas), log_probs.size // 2**16 + 1)

        def score(share: int) -> None:
            own = slice(share * len(thetas) // shares, (share + 1) * len(thetas) // shares)
            score_each(data, lanes_for(thetas.shape[1]), thetas[own], log_probs[own])

        in_parallel(score, shares)
        return log_probs.reshape(*log_probs.shape[:2], *arguments["loc"].shape[2 : 2 + depth])

    def _log_probs_by_step(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        return super().log_probs(arguments, numbers, depth)

    def emitter(self, arguments: Values, observations: Observations) -> Emitter | None:
        if not self._is_built_in:
            return None
        theta = self._thetas(arguments, width := observations.rows[:1].size)[0]
        return emitter_at(measured(observations.rows, self._together(width)), lanes_for(len(theta)), theta)

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        return arguments["loc"][(..., *[0] * self.event_dim)]

    def _noise_in(self, sample: Sample, count: int) -> Noise:
        return Noise.of(sample, sample.designs.get("loc"), count, is_joint=self._spread == "covariance")

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        """The mean is nearly flat over the data, and the spread flat up to theirs about one regression."""
        if sample is None:
            return {}
        (middle, ranges), (covariance, floors) = bounds_of(sample), self._noise_in(sample, count)
        df = 3.0 + (sample.designs["loc"].shape[1] if "loc" in sample.designs else 1)

        def by_column(values: np.ndarray) -> torch.Tensor:
            return torch.tensor(values if sample.numbers.ndim > 1 else values[0])

        if self._spread == "covariance":
            spread: Distribution = MatrixF(df, covariance, floors, validate_args=False)
        else:
            scales, squared = by_column(np.sqrt(covariance.diagonal())), self._spread == "variance"
            spread = HalfStudentT(df, scales, by_column(floors), squared, validate_args=False)
        return {"loc": dist.Normal(by_column(middle), by_column(ranges), validate_args=False), self._spread: spread}

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        """The default prior has a floor of its own, unless the spread has a formula."""
        if self._spread not in sample.designs:
            return [0.0] * sample.numbers[:1].size
        return (np.sqrt(2 * np.pi) * self._noise_in(sample, count).floors).tolist()

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        """By weighted least squares, drawn a little towards one regression over all the steps."""
        if not sample.is_seen.any():
            return {}
        sample, weights = seen_in(sample, weights)
        y, lead, design = sample.numbers.reshape(len(sample.numbers), -1), weights.shape[:2], sample.designs.get("loc")
        basis = Basis(np.ones((1, 1))) if design is None else Basis.of(design)
        x = np.ones((len(y), 1)) if design is None else basis.orthonormal(design)
        kept, terms = is_ordinary(np.column_stack([y, x])), x.shape[1]
        pooled = np.linalg.lstsq(x[kept], y[kept])[0]
        y = y - x @ pooled
        gram, pull = (weighted_products(weights, x, other) for other in (x, y))
        ridge = 1e-4 * (terms > 1) + 1e-12 * gram.diagonal(0, -2, -1)[..., None]
        shifts = np.linalg.solve(gram + ridge * np.eye(terms), pull)
        variances = np.maximum(weights @ y**2 - (shifts * pull).sum(-2), 0) + _narrowest(y[kept], lead[1], sample) ** 2
        coefficients, event = (basis.inverse @ (pooled + shifts)).mT, sample.numbers.shape[1:]
        spreads = {
            "covariance": variances[..., None] * np.eye(y.shape[1]) if self._spread == "covariance" else None,
            "variance": variances.reshape(*lead, *event),
            "scale": np.sqrt(variances).reshape(*lead, *event),
        }
        means = {"loc": coefficients.reshape(*lead, *event)} if design is None else {}
        return (means or {"loc_coef": coefficients.reshape(*lead, *event, terms)}) | {
            self._spread: spreads[self._spread]
        }

    def block(self, given: Given) -> Block:
        event: Any = given.observations.rows.shape[1:]
        size = self._together(int(np.prod(event)))
        if self._is_built_in and is_conjugate(given, self._spread, size):
            return GaussianBlock(given, self._spread, event, size)
        return super().block(given)


def _narrowest(residuals: np.ndarray, count: int, sample: Sample) -> np.ndarray:
    """For each column, a width that even a narrow state is likely to exceed: half the least gap between quantiles."""
    widths = bounds_of(sample)[1] / 20
    for place, column in enumerate(residuals.T):
        distinct = np.unique(column)
        edges = distinct[np.linspace(0, len(distinct) - 1, min(4 * count, 32, len(distinct) - 1) + 1).astype(int)]
        if len(gaps := np.diff(edges)):
            widths[place] = min(widths[place], max(gaps.min(), 1e-6 * np.median(gaps)) / 2)
    return np.maximum(widths, 1e-15 * np.abs(np.median(sample.numbers, 0)))
