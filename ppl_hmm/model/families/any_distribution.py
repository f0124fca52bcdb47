"""The family of any torch or Pyro distribution's class, whose arguments are its parameters."""

import inspect
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import MOST_SYMBOLS
from ppl_hmm.kernels.gaussian import MOST_DIMENSIONS
from ppl_hmm.model.arrays import Array, Arrays, Coords, Values
from ppl_hmm.model.families.family import Family, in_torch
from ppl_hmm.model.families.generic import support_named
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.parameters import Parameter


class AnyDistribution(Family):
    """What `Emission` gives for a class that has no family of its own."""

    kind: type[Distribution]
    settings: dict[str, Any]  # the arguments that are not parameters
    size: int | None  # type: ignore[misc]

    def __init__(self, distribution: type[Distribution], /, **arguments: Any) -> None:
        accepted, limits = inspect.signature(distribution.__init__).parameters, distribution.arg_constraints
        names = [name for name in list(accepted)[1:] if name != "validate_args"]
        if strays := arguments.keys() - set(names):
            raise ValueError(f"Emission: {distribution.__name__} has the arguments {names}, but not {min(strays)!r}.")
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
        self._set(parameters=parameters, kind=distribution, settings=settings, size=_size_of(parameters))

    def distribution(self, **values: Tensor) -> Distribution:
        return self.kind(**values, **self.settings, validate_args=False)

    @cached_property
    def event_dim(self) -> int:  # type: ignore[override]
        return int(self._has_vectors and not issubclass(self.kind, torch.distributions.Categorical))

    @property
    def _has_vectors(self) -> bool:
        return any(len(parameter.dims) > 1 for parameter in self.parameters.values())

    def title(self) -> str:
        return self.kind.__name__

    def __repr__(self) -> str:
        return f"Emission({'; '.join([self.kind.__name__, *map(str, self.parameters.values())])})"

    def dimensions(self) -> Coords:
        dims = {dim for parameter in self.parameters.values() for dim in parameter.dims[1:]}
        return {dim: list(range(self.size)) for dim in sorted(dims)} if self.size else {}

    def with_coords(self, coords: Coords) -> Self:
        size = len(coords["feature"]) if self._has_vectors and "feature" in coords else self.size
        return self if size == self.size else self._with(size=size)

    def sized_by(self, steps: Steps | None) -> Self:
        if self.size or not self._has_vectors:
            return self
        if (size := _size_of(self.parameters)) or steps is None:
            return self._with(size=size) if size else self
        numbers = as_numbers(steps.values, "data", steps.where)
        if (size := numbers.shape[1] if self.event_dim else int(np.nanmax(numbers, initial=1)) + 1) > MOST_SYMBOLS:
            raise ValueError(
                f"{steps.title('data')}: {self.title()} would need {size:,} categories, past the limit of "
                f"{MOST_SYMBOLS:,}. Use fewer, or ph.Categorical(), which takes only the values that occur."
            )
        return self._with(size=size)

    def _vectors_in(self, steps: Steps) -> np.ndarray:
        if (numbers := as_numbers(steps.values, "data", steps.where)).shape[1] != self.size:
            raise ValueError(f"data: expected {self.size} values a step, got shape {numbers.shape}.")
        return numbers

    def observe(self, steps: Steps) -> Observations:
        if self.event_dim:
            self._vectors_in(steps)
        return super().observe(steps)

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        if not issubclass(self.kind, torch.distributions.Categorical):
            return super().expectation(arguments, depth)
        return in_torch(lambda values: (self.distribution(**values).probs * torch.arange(self.size)).sum(-1), arguments)

    def _check_learnable(self) -> None:
        for name, parameter in self.parameters.items():
            if len(parameter.dims) > 1 and not parameter.is_fixed and (self.size or 0) > MOST_DIMENSIONS:
                raise ValueError(
                    f"{name}: {self.size:,} entries a state are past the limit of {MOST_DIMENSIONS:,} that an Emission "
                    "can learn. Check that the steps are the rows, or for symbols use ph.Categorical()."
                )

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        if sample is not None:
            self._check_learnable()
        return super().default_priors(sample, count)

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        self._check_learnable()
        return super().guess(sample, weights, rng)


def _size_of(parameters: dict[str, Parameter]) -> int | None:
    return next((p.last_size for p in parameters.values() if len(p.dims) > 1 and p.last_size), None)


def _parameter(kind: type[Distribution], name: str, limit: Any, given: Any) -> Parameter:
    depends = constraints.is_dependent(limit)
    dims = ("state", "feature", "other_feature")[: 1 + (0 if depends else limit.event_dim)]
    support = "real" if depends else support_named(limit)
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
