"""What a verb's `params` may be: a dict of values, a Fit, or a posterior."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ppl_hmm.data.names import as_given
from ppl_hmm.data.symbols import plain
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Params

OVER_DRAWS = ("chain", "draw", "sample")  # ArviZ's dimensions; az.extract joins the first two into the third
FITTED_PARAMS = "fitted_params"  # the coordinate that holds, as JSON, the `pyro.param`s fitted before sampling


@dataclass(frozen=True)
class Draws:
    """A posterior, with its chains joined."""

    values: dict[str, np.ndarray]  # (draws, ...)
    coords: dict[str, list[Any]]
    count: int
    record: dict[str, Any] = field(default_factory=dict)  # how it was made

    def each(self) -> Iterator[Params]:
        return (self.one(number) for number in range(self.count))

    def one(self, number: int) -> Params:
        return Params({name: draws[number] for name, draws in self.values.items()}, self.coords)

    @property
    def sampled(self) -> set[str]:
        """The variables that had priors, if `sample_posterior` made it."""
        return json.loads(self.record.get("priors", "{}")).keys() & self.values.keys()

    def check_is_of(self, model: HMM) -> None:
        """Refuse the posterior of another model. Its states and symbols are checked as its values are read."""
        for role, family in model.families().items() if "emission" in self.record else ():
            if (recorded := self.record.get(role, "none")) != (title := family.title()):
                raise foreign(f"its {role} {'is' if role == 'emission' else 'are'} {recorded}, and this one's {title}")
        parameters = model.parameters
        aliases = {p.alias.name: p for p in parameters.values() if p.alias}
        if all(parameter.is_fixed for parameter in parameters.values()):
            return  # the model of a fit, whose values are all to be replaced
        for name in sorted(self.sampled):
            own = parameters.get(name) or aliases.get(name)
            if own is None or own.is_fixed:
                raise foreign(f"it learned {name!r}, which this one {'fixes' if own else 'lacks'}")
            drawn = self.values[name]
            is_alike = own.name == name and own.values is not None and own.values.shape == drawn.shape[1:]
            is_diagonal = own.support == "rates" and np.eye(drawn.shape[-1], dtype=bool)
            if is_alike and not (np.isclose(drawn, own.values) | np.isnan(own.values) | is_diagonal).all():  # type: ignore[arg-type]
                raise foreign(f"it learned entries of {name!r} that this one fixes")

    def take(self, numbers: np.ndarray) -> "Draws":
        return replace(self, values={name: draws[numbers] for name, draws in self.values.items()}, count=len(numbers))

    def shared_among(self, count: int, rng: np.random.Generator) -> tuple["Draws", np.ndarray]:
        """The draws from which to make `count` things, as evenly as can be, and how many to make from each."""
        picked = rng.permutation(self.count)[:count]
        return self.take(picked), count // self.count + (np.arange(len(picked)) < count % self.count)


def first_of(params: Params | Draws) -> Params:
    return params.one(0) if isinstance(params, Draws) else params


def count_of(params: Params | Draws) -> int:
    return params.count if isinstance(params, Draws) else 1


def foreign(cause: str) -> ValueError:
    return ValueError(f"params: this posterior is of another model, as {cause}. Pass the model that it was drawn for.")


def read_params(params: Any) -> Params | Draws:
    if params is None:
        return Params()
    if isinstance(getattr(params, "params", params), Params | Draws):
        return getattr(params, "params", params)
    if hasattr(params, "posterior") or hasattr(params, "data_vars"):
        posterior = getattr(params, "posterior", params)
        # A selection or a mean of draws has lost some of these.
        over = [dim for dim in OVER_DRAWS if dim in posterior.dims]
        if over[1:] and over[-1] == "sample":  # beside chain or draw, it is some variable's own
            over.pop()
        arrays = {str(name): array.transpose(*over, ...).to_numpy() for name, array in posterior.data_vars.items()}
        coords = {
            str(name): list(map(plain, coord.to_numpy().flat))
            for name, coord in posterior.coords.items()
            if name not in OVER_DRAWS
        }
        fitted = {
            name: np.array(value, float) for name, value in json.loads(coords.pop(FITTED_PARAMS, ["{}"])[0]).items()
        }
        arrays, coords, record = as_given(arrays, coords, posterior.attrs)
        if not over:
            return Params(fitted | arrays, coords)
        count = math.prod(posterior.sizes[dim] for dim in over)
        values = {name: array.reshape(count, *array.shape[len(over) :]) for name, array in arrays.items()}
        values = {name: np.broadcast_to(value, (count, *value.shape)) for name, value in fitted.items()} | values
        return Draws(values, coords, count, record)
    if isinstance(params, Mapping):
        return Params(params)
    raise TypeError(f"params: expected a dict of values by name, a Fit or a posterior, got {type(params).__name__}.")
