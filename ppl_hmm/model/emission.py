"""Emission: a family made of any torch or Pyro distribution."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_hmm.chain.running import bounded_log_prob, support_of
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import MOST_SYMBOLS
from ppl_hmm.model import multinomial
from ppl_hmm.model.family import EVERY, Family, row_sums
from ppl_hmm.model.normal import MOST_DIMENSIONS
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Coords, Tensors, Values
from ppl_hmm.model.priors import FlatInLogs, default_dirichlet
from ppl_hmm.model.scoring import WeightedFit, evenly_spaced
from ppl_hmm.model.values import Support


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Emission(Family):
    """The family of a distribution class. Its arguments are given by name, as for any family, or left out.

    Of alternatives, such as `probs` and `logits`, the one named is used, else the first. Whole numbers, such as a
    Binomial's `total_count`, must be given.

    >>> list(Emission(dist.StudentT, df=4).parameters)
    ['df', 'loc', 'scale']
    """

    kind: type[Distribution]
    settings: dict[str, Any]  # the arguments that are not parameters
    size: int | None  # of its vectors
    trials: int | None  # the largest total seen by a Multinomial that was given no `total_count`

    def __init__(self, distribution: type[Distribution], /, **arguments: Any) -> None:
        if not (isinstance(distribution, type) and issubclass(distribution, Distribution)):
            raise TypeError(
                f"Emission: expected a distribution's class, as in Emission(dist.Gamma), got {distribution!r}."
            )
        accepted, limits = inspect.signature(distribution.__init__).parameters, distribution.arg_constraints
        names = [name for name in list(accepted)[1:] if name != "validate_args"]
        for stray in arguments.keys() - set(names):
            raise ValueError(f"Emission: {distribution.__name__} has the arguments {names}, but not {stray!r}.")
        if not isinstance(limits, dict):  # they depend on each other
            limits = dict.fromkeys(names, constraints.dependent)
        alternatives = [name for name in names if name in limits and accepted[name].default is None]
        unused = set(alternatives) - (arguments.keys() & set(alternatives) or set(alternatives[:1]))
        parameters = {
            name: _parameter(distribution, name, limits[name], arguments.get(name))
            for name in names
            if name in limits and name not in unused
        }
        settings = {name: value for name, value in arguments.items() if name not in parameters}
        sizes = [p.last_size for p in parameters.values() if len(p.dims) > 1 and p.last_size]
        self._set(
            parameters=parameters, kind=distribution, settings=settings, size=sizes[0] if sizes else None, trials=None
        )

    @property
    def is_plain(self) -> bool:
        return False

    @cached_property
    def event_dim(self) -> int:  # type: ignore[override]
        return self._has_vectors and not issubclass(self.kind, torch.distributions.Categorical)

    @cached_property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return issubclass(self.kind, torch.distributions.Multinomial) or support_of(self._example()).is_discrete

    @cached_property
    def _has_vectors(self) -> int:
        return int(any(len(parameter.dims) > 1 for parameter in self.parameters.values()))

    def title(self) -> str:
        return self.kind.__name__

    def __repr__(self) -> str:
        return f"Emission({'; '.join([self.kind.__name__, *self.describe()])})"

    def dimensions(self) -> Coords:
        dims = {dim for parameter in self.parameters.values() for dim in parameter.dims[1:]}
        sizes = {dim: list(range(self.size)) for dim in sorted(dims)} if self.size else {}
        return sizes | ({} if self.trials is None else {"trials": [self.trials]})

    def with_coords(self, coords: Coords) -> Self:
        size = len(coords["feature"]) if self._has_vectors and "feature" in coords else self.size
        trials = int(coords["trials"][0]) if self._lacks_total and "trials" in coords else self.trials
        return self._sized(size, trials)

    def _sized(self, size: int | None, trials: int | None) -> Self:
        return self if (size, trials) == (self.size, self.trials) else self._with(size=size, trials=trials)

    def adapted(self, steps: Steps | None) -> Self:
        if steps is None or not self._has_vectors or (self.size and not self._lacks_total):
            return self
        numbers = as_numbers(steps.values, "data", steps.where)
        size = numbers.shape[1] if self.event_dim else int(np.nanmax(numbers, initial=1)) + 1
        if not self.size and size > MOST_SYMBOLS:
            raise ValueError(
                f"{steps.title('data')}: {self.kind.__name__} would need {size:,} categories, past the limit of "
                f"{MOST_SYMBOLS:,}. Use fewer, or ph.Categorical(), which takes only the values that occur."
            )
        trials = int(np.fmax.reduce(row_sums(numbers), initial=self.trials or 0)) if self._lacks_total else None
        return self._sized(self.size or size, trials or None)

    @property
    def _lacks_total(self) -> bool:
        return issubclass(self.kind, torch.distributions.Multinomial) and "total_count" not in self.settings

    def distribution(self, **values: Tensor) -> Distribution:
        total = {} if self.trials is None else {"total_count": self.trials}
        return self.kind(**values, **self.settings, **total, validate_args=False)

    def kept_from(self, columns: list[np.ndarray]) -> Values:
        """A Multinomial is scored given each step's own total. A missing step has `total_count`."""
        if not issubclass(self.kind, torch.distributions.Multinomial):
            return {}
        totals = row_sums(as_numbers(np.array(columns).T, "data", str))
        if (usual := self.settings.get("total_count", self.trials)) is None and np.isnan(totals).any():
            raise ValueError(
                "total_count: the number of trials to draw is not known. Give it, as in Emission(dist.Multinomial, "
                "total_count=10); or pass data, or params from a fit."
            )
        return {"totals": np.where(np.isnan(totals), usual or 0, totals).astype(np.int64)}

    def sample(self, values: Tensors) -> Tensor:
        if "totals" not in values:
            return super().sample(values)
        given = {name: values[name] for name in self.parameters}
        probs = (given["probs"] if "probs" in given else self.distribution(**given).probs).numpy()
        rng = np.random.default_rng(int(torch.randint(2**62, ())))  # torch has one total for all the rows
        totals = values["totals"].numpy().reshape(-1, *[1] * (probs.ndim - 2))
        return torch.from_numpy(rng.multinomial(totals, probs).astype(float))

    def _example(self) -> Distribution:
        """At values under which any legal observation has a finite density."""
        values = {}
        for name, parameter in self.parameters.items():
            shape = (self.size or 2,) * (len(parameter.dims) - 1)
            value = torch.full(shape, _ORDINARY.get(parameter.support, 1.3), dtype=torch.float64)
            if parameter.support == "whole":
                value = value.new_tensor(np.max(parameter.values))  # type: ignore[arg-type]
            values[name] = value * torch.eye(shape[0]) if parameter.support == "covariance" else value
        return self.distribution(**values)

    def read(self, steps: Steps) -> np.ndarray:
        numbers = as_numbers(steps.values, "data", steps.where)
        if self.event_dim and numbers.shape[1] != self.size:
            raise ValueError(f"data: expected {self.size} values a step, got shape {numbers.shape}.")
        is_missing = np.isnan(row_sums(numbers))
        gaps = is_missing.nonzero()[0]
        for step in gaps[~np.isnan(numbers.reshape(len(numbers), -1)[gaps]).all(1)][:1] if len(gaps) else ():
            raise ValueError(
                f"data, {steps.where(int(step))}: only part of this step is missing, which {self.kind.__name__} "
                "cannot score. Mark the whole step as missing."
            )
        if issubclass(self.kind, torch.distributions.VonMises):
            for step in np.flatnonzero(np.abs(numbers) > 6.3)[:1]:  # 2 pi, however it was rounded
                raise ValueError(
                    f"data, {steps.where(int(step))}: expected an angle in radians, from -2 pi to 2 pi, got "
                    f"{numbers[step]}. Convert degrees with np.radians, and wrap whole turns with % (2 * np.pi)."
                )
        if constraints.is_dependent(self.kind.support) and not self.is_discrete:
            return numbers  # what is possible depends on the parameters
        for step in (~(self._are_legal(numbers) | is_missing)).nonzero()[0][:1]:
            remedy = "For exact zeros use ZeroInflated(...)" if not numbers[step].any() else "NaN marks a missing value"
            if multinomial.is_one(self) and numbers[step].sum() > (most := self.settings.get("total_count", np.inf)):
                remedy = f"Its total is past total_count={most}: raise that, or leave it out"
            raise ValueError(
                f"data, {steps.where(int(step))}: expected a value inside the support of {self.kind.__name__}, "
                f"{support_of(self._example())}, got {numbers[step]}. {remedy}."
            )
        return numbers

    def _are_legal(self, numbers: np.ndarray) -> np.ndarray:
        if multinomial.is_one(self):
            return multinomial.is_legal(numbers, self.settings.get("total_count", np.inf))
        rows, codes = distinct_rows([numbers], len(numbers)) if self.is_discrete else (EVERY, EVERY)
        example, blocks = self._example(), np.array_split(numbers[rows], len(numbers[rows]) // _BLOCK + 1)
        return np.concatenate([_is_legal(example, torch.tensor(block), self.is_discrete) for block in blocks])[codes]

    @property
    def _is_in_logs(self) -> bool:
        return "loc" in self.parameters and self.kind.support is constraints.positive

    def _check_learnable(self) -> None:
        for name, parameter in self.parameters.items():
            if len(parameter.dims) > 1 and not parameter.is_fixed and (self.size or 0) > MOST_DIMENSIONS:
                raise ValueError(
                    f"{name}: {self.size:,} entries a state are past the limit of {MOST_DIMENSIONS:,} that an Emission "
                    "can learn. Check that the steps are the rows, or for symbols use ph.Categorical()."
                )

    def _pooled(self, sample: np.ndarray) -> tuple[WeightedFit, Tensor]:
        """One distribution, fitted to all the steps."""
        self._check_learnable()
        fit = WeightedFit(
            lambda values, seen: bounded_log_prob(self.distribution(**values), seen), self.parameters, self.size, sample
        )
        return fit, fit.climb(fit.first_guess(self._is_in_logs), np.full((1, len(sample)), 1 / len(sample)), 40)

    def priors_for(self, steps: Steps, count: int) -> dict[str, Distribution]:
        numbers = self.read(steps)
        seen = numbers[~np.isnan(numbers).reshape(len(numbers), -1).any(1)]
        if not len(seen):
            raise ValueError(f"data: nothing is observed by {self.kind.__name__}, so give its priors yourself.")
        self._check_learnable()
        half, priors = torch.tensor(0.5, dtype=torch.float64), dict[str, Distribution]()
        for name, parameter in self.parameters.items():
            if parameter.support in ("unit", "simplex"):
                priors[name] = (
                    dist.Beta(half, half) if parameter.support == "unit" else default_dirichlet(self.size or 1)
                )
        if all(name in priors or parameter.is_fixed for name, parameter in self.parameters.items()):
            return priors  # chances have no scale to find
        fit, point = self._pooled(evenly_spaced(seen, 1024))
        for (name, centre), width in zip(fit.values(point[0]).items(), fit.widths(point).values()):
            match self.parameters[name].support:
                case "real":
                    reach = np.ptp(seen) if name == "loc" and not self._is_in_logs else 0.0
                    priors[name] = dist.Normal(centre, (5 * width).clamp(min=reach))
                case "positive" if issubclass(self.kind, torch.distributions.VonMises):
                    # It has no units, and the likelihood stays flat towards zero, where a vaguer prior would pile up.
                    priors[name] = dist.LogNormal(centre.clamp(min=1).log(), 2.5 * half)
                case "positive" | "nonnegative":
                    priors[name] = FlatInLogs(centre)
                case "angle":
                    priors[name] = dist.VonMises(centre, half / 50)
        return priors

    def guess(self, sample: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        fit, point = self._pooled(sample)
        flat = 0.98 * weights.reshape(-1, len(sample)) + 0.02 / len(sample)  # so that none collapses onto one value
        values = fit.values(fit.climb(point.expand(len(flat), -1), flat, 12))
        return {name: value.numpy().reshape(*weights.shape[:2], *value.shape[1:]) for name, value in values.items()}


_ORDINARY = {"unit": 0.4, "simplex": 0.4}
_BLOCK = 2**15  # steps that are checked at a time


def _is_legal(example: Distribution, values: Tensor, is_discrete: bool) -> np.ndarray:
    is_legal = support_of(example).check(values) & ~values.isnan().reshape(len(values), -1)[:, 0]
    if is_discrete:
        is_legal &= (values == values.round()).reshape(len(values), -1).all(1)
    found = is_legal.numpy().copy()
    if found.any():  # a density may raise an error outside its support
        found[found] = np.isfinite(example.log_prob(values if found.all() else values[is_legal]).numpy(force=True))
    return found


def _parameter(kind: type[Distribution], name: str, limit: Any, given: Any) -> Parameter:
    depends = constraints.is_dependent(limit)
    dims = ("state", "feature", "other_feature")[: 1 + (0 if depends else limit.event_dim)]
    support = "real" if depends else _support(limit)
    if name == "loc" and issubclass(kind, torch.distributions.VonMises):
        support = "angle"
    parameter = Parameter(name, support or "real", dims).given(given)
    if support == "whole" and not (parameter.is_fixed and np.all(np.asarray(parameter.values) % 1 == 0)):
        raise ValueError(f"{name}: expected whole numbers, which cannot be learned, as in Emission(..., {name}=10).")
    if parameter.lacks_prior and (depends or support in (None, "covariance")):
        raise ValueError(
            f"{name}: there is no default prior for this argument of {kind.__name__}, whose constraint is {limit}. "
            "Give its values or a prior."
        )
    return parameter


def _support(limit: Any) -> Support | None:
    while isinstance(limit, constraints.independent):
        limit = limit.base_constraint
    if limit.is_discrete:
        return "whole"
    named: dict[Any, Support] = {
        constraints.real: "real",
        constraints.simplex: "simplex",
        constraints.positive_definite: "covariance",
    }
    bounds = (getattr(limit, "lower_bound", None), getattr(limit, "upper_bound", None))
    if bounds == (0, None):
        return "positive" if isinstance(limit, constraints.greater_than) else "nonnegative"
    return "unit" if bounds == (0, 1) else named.get(limit)
