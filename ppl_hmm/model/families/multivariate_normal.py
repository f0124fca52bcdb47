"""Several measurements a step."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.gaussian import MOST_DIMENSIONS
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, flat_pick, picked
from ppl_hmm.model.families.family import in_torch, log_probs_under
from ppl_hmm.model.families.features import Features
from ppl_hmm.model.families.normal_base import Gaussian
from ppl_hmm.model.observations import Column, Observations
from ppl_hmm.model.parameters import Parameter

_BLOCK = 2**20  # entries of the factors that are gathered at a time


class MultivariateNormal(Features, Gaussian):
    """D measurements a step, with a mean `loc` (K, D) and a `covariance` (K, D, D). Any of them may be missing.

    The conjugate priors are a Normal or MultivariateNormal on `loc`, and `InverseWishart` on `covariance`.
    `covariance=Shared()` is one matrix for all states, and `covariance="diagonal"` makes a `DiagonalNormal`.
    """

    most_columns = MOST_DIMENSIONS

    def __new__(cls, loc: Any = None, covariance: Any = None, **_: Any) -> Any:
        return object.__new__(DiagonalNormal if isinstance(covariance, str) and covariance == "diagonal" else cls)

    def __init__(self, loc: Any = None, covariance: Any = None) -> None:
        loc = Parameter("loc", "real", ("state", "feature")).given(loc)
        is_free = np.isnan(loc.values) if np.ndim(loc.values) == 2 else np.ones((1, 1), bool)
        if (is_free != is_free[:, :1]).any():
            raise ValueError(
                "loc: a state's mean must be wholly fixed or wholly free. Give a row of numbers or of None."
            )
        covariance = Parameter("covariance", "covariance", ("state", "feature", "other_feature")).given(covariance)
        self._set(parameters={"loc": loc, "covariance": covariance}, columns=tuple(loc.column_names or ()) or None)

    def distribution(self, loc: Tensor, covariance: Tensor) -> Distribution:
        return dist.MultivariateNormal(loc, covariance)

    @property
    def size(self) -> int | None:  # type: ignore[override]
        loc, spread = self.parameters.values()
        return len(self.columns) if self.columns else loc.last_size or spread.last_size

    def dimensions(self) -> Coords:
        return dict.fromkeys(self.parameters[self._spread].dims[1:], self._features) if self.size else {}

    def column_kinds(self) -> list[Column]:
        return self._named(Column())

    def observe(self, steps: Steps) -> Observations:
        return self._observed(self._in_order(steps), steps)

    def _log_probs_by_step(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        """Each pattern of seen columns has its own marginal."""
        if not self._is_built_in:
            return super()._log_probs_by_step(arguments, numbers, depth)
        seen, loc, covariance = numbers == numbers, arguments["loc"], arguments["covariance"]
        is_whole = seen.all(1)
        if isinstance(loc, np.ndarray) and covariance.shape[1] == 1 and (is_whole == seen.any(1)).all():
            # One product for each state, where torch would solve a system for each step.
            whitener = np.linalg.inv(np.linalg.cholesky(covariance[:, 0]))
            residuals = np.moveaxis(numbers.reshape(len(numbers), *[1] * depth, -1) - loc, 1, -2)
            whitened = residuals @ whitener.mT
            constants = np.log(whitener.diagonal(0, -2, -1) / np.sqrt(2 * np.pi)).sum(-1)[..., None]
            logs = constants - np.einsum("...d,...d", whitened, whitened) / 2
            return np.moveaxis(np.where(is_whole, logs, 0.0), -1, 1)

        def of_pattern(values: dict[str, Tensor], pattern: np.ndarray) -> Tensor:
            kept = torch.from_numpy(np.flatnonzero(pattern))
            lower = torch.linalg.cholesky(values["covariance"][..., kept[:, None], kept])
            marginal = dist.MultivariateNormal(values["loc"][..., kept], scale_tril=lower, validate_args=False)
            is_own = (seen == pattern).all(1, keepdims=True)
            return log_probs_under(marginal, np.where(is_own, numbers[:, pattern], np.nan), depth)

        patterns = [each for each in seen[distinct_rows([seen], len(seen))[0]] if each.any()] or [~seen[0]]
        return in_torch(lambda values: sum(of_pattern(values, pattern) for pattern in patterns), arguments)

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        lowers, rows = flat_pick(np.linalg.cholesky(arguments["covariance"]), pick)
        drawn, size = rng.standard_normal((len(rows), lowers.shape[-1])), max(1, _BLOCK // lowers[0].size)
        for start in range(0, len(rows), size):
            own = drawn[start : start + size]
            own[:] = np.einsum("nab,nb->na", lowers[rows[start : start + size]], own)
        return picked(arguments["loc"], pick) + drawn


class DiagonalNormal(MultivariateNormal):
    """D independent measurements a step, with a `loc` and a standard deviation `scale`, both (K, D)."""

    def __init__(self, loc: Any = None, scale: Any = None, *, covariance: str = "diagonal") -> None:
        loc = Parameter("loc", "real", ("state", "feature")).given(loc)
        scale = Parameter("scale", "positive", loc.dims).given(None if str(scale) == covariance else scale)
        self._set(parameters={"loc": loc, "scale": scale}, columns=tuple(loc.column_names or ()) or None)

    def distribution(self, loc: Tensor, scale: Tensor) -> Distribution:  # type: ignore[override]
        return dist.Normal(loc, scale).to_event(1)

    def _log_probs_by_step(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        if not self._is_built_in:
            return super()._log_probs_by_step(arguments, numbers, depth)
        laid_out = torch.tensor(numbers).reshape(len(numbers), *[1] * depth, -1)

        def log_probs(values: dict[str, Tensor]) -> Tensor:
            logs = dist.Normal(values["loc"], values["scale"]).log_prob(laid_out.nan_to_num())
            return torch.where(laid_out.isnan(), 0.0, logs).sum(-1)

        return in_torch(log_probs, arguments)

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(picked(arguments["loc"], pick), picked(arguments["scale"], pick))
