"""A parameter of an HMM: fixed, unknown, or some of each."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.model.arrays import Coords
from ppl_hmm.model.priors import describe, is_exactly
from ppl_hmm.model.values import Axes, Support, brief, read_parameter

MOST_UNKNOWNS = 2**25  # entries of one parameter


class Partial(NamedTuple):
    """Values with None for the free entries, and the prior of those."""

    values: Any
    prior: Any = None  # for A, it may be a Formula


class Shared(NamedTuple):
    """One value for all the states. `prior` is its prior, or a Formula."""

    prior: Any = None


@cache
def _worked_out(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if type(getattr(kind, name)) is cached_property)


class Immutable:
    """What a model is made of. It is sealed by `_set`, and after that a change makes a copy."""

    def _set(self, **values: Any) -> Self:
        vars(self).update(values, _is_sealed=True)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_sealed" in vars(self):
            raise AttributeError(f"{name}: a {type(self).__name__} cannot be changed. Make a new one.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Without what it has worked out, which a copy works out again."""
        skipped = _worked_out(self.__class__)  # type: ignore[arg-type]
        return {name: held for name, held in vars(self).items() if name not in skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickling and copying hand back arrays that can be written to.
        for held in (*state.values(), *state.get("parameters", {}).values(), *state.get("coefficients", {}).values()):
            if isinstance(held, Parameter) and held.values is not None:
                held.values.flags.writeable = False
        self._set(**state)

    def _with(self, **changes: Any) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(self.__getstate__(), **changes)
        return copy


class Form(Immutable):
    """A parameter that is given as a function of the data's columns."""

    def link(self, argument: "Parameter", coords: Coords, codings: Any) -> Any:
        """The `Link` that works it out."""
        raise NotImplementedError


class Alias(NamedTuple):
    """Another name under which a parameter may be given: it is the parameter to this `power`."""

    name: str
    power: float
    is_reported: bool = False  # whether results hold it too


class Parameter(NamedTuple):
    """A named array of a model, with its fixed entries and its prior. Its first dimension is as a rule the state."""

    name: str
    support: Support
    dims: tuple[str, ...]
    values: np.ndarray | None = None  # NaN where free; None if all are
    prior: Distribution | None = None
    is_fixed: bool = False
    axes: Axes = ()
    shared: int = 0  # along how many of its first dimensions
    formula: Any = None  # a Form
    alias: Alias | None = None

    def given(self, given: Any) -> "Parameter":
        """With what the user passed: values, a prior, a Partial, Shared, a Formula or None."""
        if type(given) is np.ndarray and given.dtype.kind == "f":  # the commonest case, and one with no free entry
            checked = read_parameter(self.name, self.support, given)[0]
            return Parameter(self.name, self.support, self.dims, checked, None, True, (), 0, None, self.alias)
        if isinstance(given, Shared):
            return self.given(given.prior)._replace(shared=1)
        if isinstance(given, Distribution | Form):
            given = Partial(None, given)
        values, prior = given if isinstance(given, Partial) else (given, None)
        while isinstance(prior, Independent):
            prior = prior.base_dist
        values, axes = (None, ()) if values is None else read_parameter(self.name, self.support, values)
        is_fixed = values is not None and not np.count_nonzero(np.isnan(values))
        formula, prior = (prior, None) if isinstance(prior, Form) else (None, None if is_fixed else prior)
        return Parameter(self.name, self.support, self.dims, values, prior, is_fixed, axes, 0, formula, self.alias)

    def as_given(self) -> Any:
        """Its formula or its values, else its prior, else None."""
        return self.formula or (self.prior if self.values is None else self.values)

    def holding(self, site: "Parameter") -> "Parameter":
        """With the values and the prior of the site that stands behind it."""
        return self._replace(values=site.values, prior=site.prior, is_fixed=site.is_fixed, axes=site.axes, formula=None)

    def under(self, prefix: str, lead: int) -> "Parameter":
        """With a prefix on its names, and on its dimensions after the `lead` ones."""
        dims = (*self.dims[:lead], *[f"{prefix}_{dim}" for dim in self.dims[lead:]])
        alias = self.alias and self.alias._replace(name=f"{prefix}_{self.alias.name}")
        return self._replace(name=f"{prefix}_{self.name}", dims=dims, alias=alias)

    def over(self, lead: tuple[str, ...]) -> "Parameter":
        """With these dimensions in place of the state."""
        if lead == self.dims[:1]:
            return self
        return self._replace(dims=(*lead, *self.dims[1:]), shared=self.shared * len(lead))

    @property
    def given_shape(self) -> tuple[int, ...]:
        return () if self.values is None else self.values.shape

    @property
    def column_names(self) -> list[Any] | None:
        return self.axes[1] if len(self.axes) == 2 else None

    def in_order_of(self, coords: Mapping[str, Sequence[Any]]) -> "Parameter":
        """With values that came under names, from pandas or a dict, put in the order of the model's names."""
        if self.values is None or len(self.axes) != len(self.dims):
            return self
        values = self.values
        for axis, (dim, given) in enumerate(zip(self.dims, self.axes)):
            if given is not None and dim in coords:
                values = values.take(Alphabet(coords[dim]).places_among(given, f"{self.name}, along {dim}"), axis)
        values.flags.writeable = False
        return self._replace(values=values, axes=())

    def shaped(self, shape: tuple[int, ...]) -> "Parameter":
        """Checked against its shape, with a single number repeated for every state."""
        if not self.is_fixed and math.prod(shape) > MOST_UNKNOWNS:
            raise ValueError(
                f"{self.name}: its shape {shape}, over {self.dims}, is past the limit of {MOST_UNKNOWNS:,} unknown "
                "entries. Use fewer states, or merge rare symbols."
            )
        if len(shape) > 1 and self.dims[1].endswith("component") and (len(shape) > 2 or self.support != "simplex"):
            self = self._by_state_and_component(shape)
        if self.prior is not None:
            full, event = (*self.prior.batch_shape, *self.prior.event_shape), len(self.prior.event_shape)
            least = {"simplex": 1, "covariance": 2}.get(self.support, 0)
            fits = len(full) <= len(shape) and all(n in (1, m) for n, m in zip(full[::-1], shape[::-1]))
            if not fits or event < least or full[len(full) - event :] != shape[len(shape) - event :]:
                raise ValueError(
                    f"{self.name}: expected a prior that broadcasts to shape {shape}, over {self.dims}, got "
                    f"{type(self.prior).__name__} of shape {full}." + (" A Dirichlet suits it." if least == 1 else "")
                )
        if self.values is None or self.values.shape == shape:
            return self
        if self.support != "simplex" and self.values.shape == shape[1:] and (self.values.ndim != 1):
            return self._replace(values=np.broadcast_to(self.values, shape))
        raise ValueError(f"{self.name}: expected shape {shape}, over {self.dims}, got {self.values.shape}.")

    def _by_state_and_component(self, shape: tuple[int, ...]) -> "Parameter":
        """One of those two dimensions could be either, so both are asked for, and either may have size one."""
        if self.values is not None and (given := self.values.shape) != shape:
            if len(given) == len(shape) and given[2:] == shape[2:] and all(n in (1, m) for n, m in zip(given, shape)):
                return self._replace(values=np.broadcast_to(self.values, shape))
            is_unclear = len(given) == len(shape) - 1 and given[1:] == shape[2:] and given[0] in shape[:2]
        else:
            given = (*self.prior.batch_shape, *self.prior.event_shape) if self.prior is not None else ()
            is_unclear = len(given) == len(shape) - 1 and given[0] == shape[0] == shape[1] and self.shared == 0
        if is_unclear:
            raise ValueError(
                f"{self.name}: expected shape {shape}, over {self.dims}, got {given}, which could be by state or by "
                "component. Index it with [:, None] for one a state, or [None] for one a component."
            )
        return self

    @property
    def last_size(self) -> int | None:
        """The size of the last dimension, where the values or the prior tell it."""
        if self.values is not None:
            return self.values.shape[-1] if self.values.ndim else None
        return self.prior.event_shape[-1] if self.prior is not None and self.prior.event_shape else None

    @property
    def lacks_prior(self) -> bool:
        return not self.is_fixed and self.prior is None

    def free(self, shape: tuple[int, ...]) -> np.ndarray:
        return ~np.zeros(shape, bool) if self.values is None else np.isnan(self.values)  # np.ones is twice as slow

    def degrees_of_freedom(self, shape: tuple[int, ...]) -> int:
        free = self.free(shape)
        if self.support == "simplex":
            return int(free.sum() - free.any(-1).sum())
        return int((np.tril(free) if self.support == "covariance" else free).sum())

    def ordinary(self, shape: tuple[int, ...]) -> np.ndarray:
        """A value inside its support, to start from where nothing suggests a better."""
        if self.support == "covariance":
            return np.eye(shape[-1])
        return np.full(shape, 0.0 if self.support in ("real", "angle") else 0.5)

    def keep_fixed(self, guess: np.ndarray) -> np.ndarray:
        """A guess with the fixed entries put in. Probabilities need not be normalised."""
        if self.values is None:
            return (
                guess / np.maximum(guess.sum(-1, keepdims=True), 1e-300) if self.support == "simplex" else guess.copy()
            )
        free = np.isnan(self.values)
        known = np.where(free, 0.0, self.values)
        if self.support != "simplex":
            return np.where(free, guess, known)
        guess, left = guess * free, 1 - known.sum(-1, keepdims=True)
        return known + guess * (left / np.maximum(guess.sum(-1, keepdims=True), 1e-300)) * free

    def sample(self, shape: tuple[int, ...], **hints: Any) -> Tensor:
        """Its value in a run of the model as a Pyro program. The `hints` are for inference."""
        if self.is_fixed:
            return torch.tensor(self.values)
        assert self.prior is not None
        prior = self.prior.expand(shape[: len(shape) - len(self.prior.event_shape)])
        if self.values is None:
            return pyro.sample(self.name, dist.Independent(prior, len(prior.batch_shape)), infer=hints).double()
        values, free = torch.tensor(self.values).nan_to_num(), torch.tensor(self.free(shape))
        if self.support == "simplex":
            if not is_exactly(prior, "Dirichlet"):
                raise ValueError(f"{self.name}: with some entries fixed, the prior of the others must be a Dirichlet.")
            rows, width = [], shape[-1]
            for number, (row, places, alpha) in enumerate(
                zip(*[t.reshape(-1, width) for t in (values, free, prior.concentration)])
            ):
                if places.any():
                    share = pyro.sample(f"{self.name}_{number}", dist.Dirichlet(alpha[places])).double()
                    row = row.index_put((places.nonzero()[:, 0],), share * (1 - row.sum()))
                rows.append(row)
            return pyro.deterministic(self.name, torch.stack(rows).reshape(shape))
        if self._is_packed:
            drawn = pyro.sample(f"{self.name}_free", dist.Independent(self.prior.expand([int(free.sum())]), 1))
            return pyro.deterministic(self.name, values.masked_scatter(free, drawn.double()))
        # The fixed entries are drawn too and then ignored, which leaves the others' posterior as it is.
        drawn = pyro.sample(f"{self.name}_free", dist.Independent(prior, len(prior.batch_shape)), infer={"used": free})
        return pyro.deterministic(self.name, torch.where(free, drawn.double(), values))

    @property
    def _is_packed(self) -> bool:
        """Whether only its free entries are drawn. Most of a matrix of rates is fixed."""
        return self.support == "rates" and (self.prior is None or not self.prior.shape())

    def as_sampled(self, value: np.ndarray) -> dict[str, np.ndarray]:
        """A value under the names of the Pyro sites that `sample` declares. NaN marks an entry that is ignored."""
        if self.values is None or self.is_fixed:
            return {} if self.is_fixed else {self.name: value}
        if self._is_packed:
            return {f"{self.name}_free": value[np.isnan(self.values)]}
        if self.support != "simplex":
            return {f"{self.name}_free": np.where(np.isnan(self.values), value, np.nan)}
        rows, are_free = (each.reshape(-1, each.shape[-1]) for each in (value, np.isnan(self.values)))
        shares = {number: row[free] + 1e-15 for number, (row, free) in enumerate(zip(rows, are_free)) if free.any()}
        return {f"{self.name}_{number}": share / share.sum() for number, share in shares.items()}

    def __str__(self) -> str:
        if self.formula is not None:
            return f"{self.name} = {self.formula!r}"
        parts = [] if self.values is None else [f"= {brief(self.values).replace('nan', 'free')}"]
        if self.prior is not None:
            arguments = describe(self.prior)
            name = arguments.pop("distribution")
            parts.append(f"~ {name}({', '.join(f'{key}={brief(value)}' for key, value in arguments.items())})")
        elif not self.is_fixed:
            parts.append("~ a default prior, scaled to the data")
        return f"{self.name} {', '.join(parts)}" + ", shared" * bool(self.shared)


class Params(dict[str, Any]):
    """Values by name, which remember the symbols, columns and terms that their entries stand for."""

    def __init__(self, values: Mapping[str, Any] = {}, coords: Coords | None = None) -> None:
        super().__init__(values)
        self.coords = coords or {}

    def copy(self) -> "Params":
        return Params(self, self.coords)

    def __or__(self, changes: Mapping[str, Any]) -> "Params":  # type: ignore[override]
        return Params({**self, **changes}, self.coords)
