"""Measurements, one or several a step."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.conjugate import Measurements
from ppl_hmm.model.family import EVERY, Family, Rows, Values, scores_under, steps_by_state
from ppl_hmm.model.gaussian import Gaussian, defaults_for
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Coords, Tensors
from ppl_hmm.model.priors import InverseWishart, NotConjugate, RootInverseGamma, argument, is_exactly
from ppl_hmm.model.values import read_parameter

MOST_DIMENSIONS = 1000
_MOST_AS_FULL = 12  # dimensions; past them, a table of scores is quicker than a full matrix of mostly zeros


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Normal(Gaussian):
    """Measurements with a mean `loc` and a standard deviation `scale` in each state.

    The conjugate priors are a Normal on `loc`, and `variance=dist.InverseGamma(...)` in place of `scale`.
    """

    def __init__(self, loc: Any = None, scale: Any = None, *, variance: Any = None) -> None:
        if scale is not None and variance is not None:
            raise ValueError("Normal: scale and variance describe the same thing. Give only one of them.")
        name, spread = ("scale", scale) if variance is None else ("variance", variance)
        loc, spread = (
            Parameter("loc", "real", ("state",)).given(loc),
            Parameter(name, "positive", ("state",)).given(spread),
        )
        self._set(parameters={"loc": loc, name: spread})

    @classmethod
    def of(cls, distribution: Distribution) -> Self | None:
        is_plain = is_exactly(distribution, "Normal")
        return cls(as_numpy(distribution.loc), as_numpy(distribution.scale)) if is_plain else None

    def in_own_terms(self, values: dict[str, Any]) -> dict[str, Any]:
        own, other = ("scale", "variance") if "scale" in self.parameters else ("variance", "scale")
        if other not in values:
            return values
        converted = read_parameter(other, "positive", values[other])[0] ** (0.5 if own == "scale" else 2)
        if own in values and not np.allclose(read_parameter(own, "positive", values[own])[0], converted, 1e-5, 0):
            raise ValueError("params: scale and variance are both given, and disagree. Give only one of them.")
        return {own: converted} | {name: value for name, value in values.items() if name != other}

    def observe(self, steps: Steps) -> Measurements:
        return self._measurements(steps.values, steps)

    def numbers(self, observations: Measurements, rows: Rows = EVERY) -> np.ndarray:
        return np.asarray(observations.values[rows, 0], float)

    def default_priors(self, observations: Measurements, states: int) -> dict[str, Distribution]:
        middle, ranges, df, scatter = defaults_for(observations, states)
        loc, scale, power, rate = torch.from_numpy(np.concatenate([middle, ranges, [df / 2], scatter / 2]))
        kind = RootInverseGamma if "scale" in self.parameters else dist.InverseGamma
        return {
            "loc": dist.Normal(loc, scale, validate_args=False),
            self._spread.name: kind(power, rate, validate_args=False),
        }

    def _spread_prior(self, states: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        name, prior = self._spread.name, self._spread.prior
        if not (type(prior) is RootInverseGamma if name == "scale" else is_exactly(prior, "InverseGamma")):
            raise NotConjugate(name, prior, "given as variance=dist.InverseGamma(...)")
        df, scale = 2 * argument(prior, "concentration", (states,)), 2 * argument(prior, "rate", (states,))
        return df, scale[:, None, None]

    def pack(self, values: Values) -> np.ndarray:
        variance = values["variance"] if "variance" in self.parameters else values["scale"] ** 2
        return np.concatenate([values["loc"][..., None], variance[..., None]], -1)

    def unpack(self, columns: np.ndarray) -> Values:
        values = {"loc": columns[..., 0], "scale": np.sqrt(columns[..., 1])}
        return values | {"variance": columns[..., 1]} if "variance" in self.parameters else values

    def features(self, values: Values) -> np.ndarray:
        return np.stack([values["loc"], np.log(values["scale"])], -1)

    def distribution(self, **values: Tensor) -> Distribution:
        return dist.Normal(values["loc"], values["scale"] if "scale" in values else values["variance"].sqrt())

    def draw(self, values: Values, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(values["loc"][path], values["scale"][path])


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MultivariateNormal(Gaussian):
    """D measurements a step, with a mean `loc` (K, D) and a `covariance` (K, D, D). Any of them may be missing.

    The conjugate priors are a Normal or MultivariateNormal on `loc`, and `InverseWishart` on `covariance`.
    `covariance=Shared()` is one matrix for all states, and `covariance="diagonal"` makes a `DiagonalNormal`.
    """

    columns: tuple[Any, ...] | None  # a DataFrame's names, or else 0 to D - 1
    event_dim: ClassVar[int] = 1

    def __new__(cls, loc: Any = None, covariance: Any = None, **_: Any) -> Any:
        return object.__new__(DiagonalNormal if isinstance(covariance, str) and covariance == "diagonal" else cls)

    def __init__(self, loc: Any = None, covariance: Any = None) -> None:
        loc = Parameter("loc", "real", ("state", "feature")).given(loc)
        if (
            loc.values is not None
            and loc.values.ndim == 2
            and (np.isnan(loc.values) != np.isnan(loc.values[:, :1])).any()
        ):
            raise ValueError(
                "loc: a state's mean must be wholly fixed or wholly free. Give a row of numbers or of None."
            )
        covariance = Parameter("covariance", "covariance", ("state", "feature", "other_feature")).given(covariance)
        self._set(parameters={"loc": loc, "covariance": covariance}, columns=tuple(loc.column_names or ()) or None)

    @classmethod
    def of(cls, distribution: Distribution) -> Self | None:
        is_plain = is_exactly(distribution, "MultivariateNormal")
        return cls(as_numpy(distribution.loc), as_numpy(distribution.covariance_matrix)) if is_plain else None

    @property
    def _size(self) -> int | None:
        return len(self.columns) if self.columns else self.parameters["loc"].last_size or self._spread.last_size

    def shapes(self, states: int) -> dict[str, tuple[int, ...]] | None:
        size = self._size
        return None if size is None else {"loc": (states, size), "covariance": (states, size, size)}

    def coords(self) -> dict[str, list[Any]]:
        names = list(self.columns or range(self._size or 0))
        return {"feature": names, "other_feature": names}

    def with_coords(self, coords: dict[str, list[Any]]) -> Self:
        return self._with(columns=tuple(coords["feature"])) if "feature" in coords else self

    def adapted(self, steps: Steps | None) -> Self:
        if steps is None or self.columns or self._size not in (None, steps.values.shape[1]):
            return self
        if not 0 < (size := steps.values.shape[1]) <= MOST_DIMENSIONS:
            raise ValueError(
                f"data: expected from 1 to {MOST_DIMENSIONS} values a step, got {size}. Steps must be the rows."
            )
        return self._with(columns=steps.columns or tuple(range(size)))

    def observe(self, steps: Steps) -> Measurements:
        values = steps.values
        if values.shape[1] != self._size:
            raise ValueError(
                f"data: expected {self._size} values a step, got shape {values.shape}. Steps must be the rows."
            )
        if steps.columns and self.columns not in (None, steps.columns, tuple(range(values.shape[1]))):
            found, wanted = list(map(str, steps.columns)), list(map(str, self.columns or ()))
            if sorted(found) != sorted(wanted):
                raise ValueError(
                    f"data: the model was learned on the columns {wanted}, got {found}. Rename them to match."
                )
            values = values[:, [found.index(name) for name in wanted]]
        return self._measurements(values, steps)

    def numbers(self, observations: Measurements, rows: Rows = EVERY) -> np.ndarray:
        return np.asarray(observations.values[rows], float)

    def default_priors(self, observations: Measurements, states: int) -> dict[str, Distribution]:
        middle, ranges, df, scatter = defaults_for(observations, states)
        return {
            "loc": dist.Normal(torch.from_numpy(middle), torch.from_numpy(ranges), validate_args=False),
            "covariance": InverseWishart(df, torch.from_numpy(np.diag(scatter)), validate_args=False),
        }

    def _spread_prior(self, states: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        if type(prior := self._spread.prior) is not InverseWishart:
            raise NotConjugate("covariance", prior, "ph.InverseWishart")
        return argument(prior, "df", (states,)), argument(prior, "scale", (states, size, size))

    def pack(self, values: Values) -> np.ndarray:
        return np.concatenate([values["loc"], values["covariance"].reshape(*values["loc"].shape[:-1], -1)], -1)

    def unpack(self, columns: np.ndarray) -> Values:
        size = int(columns.shape[-1] ** 0.5)
        return {"loc": columns[..., :size], "covariance": columns[..., size:].reshape(*columns.shape[:-1], size, size)}

    def features(self, values: Values) -> np.ndarray:
        scales = np.sqrt(values["covariance"].diagonal(0, -2, -1))
        i, j = np.tril_indices(scales.shape[-1], -1)
        return np.concatenate(
            [values["loc"], np.log(scales), values["covariance"][..., i, j] / scales[..., i] / scales[..., j]], -1
        )

    def distribution(self, **values: Tensor) -> Distribution:
        return dist.MultivariateNormal(values["loc"], values["covariance"])

    def draw(self, values: Values, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        drawn = rng.standard_normal((len(path), values["loc"].shape[1]))
        lowers = np.linalg.cholesky(values["covariance"])
        for loc, lower, steps in zip(values["loc"], lowers, steps_by_state(path, len(lowers))):
            drawn[steps] = loc + drawn.take(steps, 0) @ lower.T
        return drawn

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        """Each pattern of seen columns has its own marginal."""
        seen, total = numbers == numbers, 0
        for pattern in seen[distinct_rows([seen], len(seen))[0]] if seen.any() else ~seen[:1]:
            if len(kept := np.flatnonzero(pattern)):
                lower = torch.linalg.cholesky(values["covariance"][..., kept[:, None], kept])
                marginal = dist.MultivariateNormal(values["loc"][..., kept], scale_tril=lower, validate_args=False)
                own = np.where((seen == pattern).all(1, keepdims=True), numbers[:, kept], np.nan)
                total = total + scores_under(marginal, own, depth)
        return total


@dataclass(frozen=True, init=False, eq=False, repr=False)
class DiagonalNormal(MultivariateNormal):
    """D independent measurements a step, with a `loc` and a standard deviation `scale`, both (K, D)."""

    def __init__(self, loc: Any = None, scale: Any = None, *, covariance: str = "diagonal") -> None:
        loc = Parameter("loc", "real", ("state", "feature")).given(loc)
        scale = Parameter("scale", "positive", loc.dims).given(None if str(scale) == covariance else scale)
        self._set(parameters={"loc": loc, "scale": scale}, columns=tuple(loc.column_names or ()) or None)

    @property
    def is_plain(self) -> bool:
        return False

    def plain_at(self, values: Values) -> Family | None:
        if (size := values["loc"].shape[1]) > _MOST_AS_FULL:
            return None
        return MultivariateNormal(values["loc"], np.eye(size) * values["scale"][..., None] ** 2)._with(
            columns=self.columns
        )

    def dimensions(self) -> Coords:
        return {dim: names for dim, names in super().dimensions().items() if dim == "feature"}

    def default_priors(self, observations: Measurements, states: int) -> dict[str, Distribution]:
        priors = super().default_priors(observations, states)
        return {"loc": priors["loc"], "scale": RootInverseGamma(1.0, priors["covariance"].scale.diagonal() / 2)}

    def unpack(self, columns: np.ndarray) -> Values:
        values = super().unpack(columns)
        return {"loc": values["loc"], "scale": np.sqrt(values["covariance"].diagonal(0, -2, -1))}

    def distribution(self, **values: Tensor) -> Distribution:
        return dist.Normal(values["loc"], values["scale"]).to_event(1)

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        laid_out = torch.tensor(numbers).reshape(len(numbers), *[1] * depth, -1)
        logs = dist.Normal(values["loc"], values["scale"]).log_prob(laid_out.nan_to_num())
        return torch.where(laid_out.isnan(), 0.0, logs).sum(-1)
