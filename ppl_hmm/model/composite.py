"""Families made of other families."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.running import safe_log
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import MOST_SYMBOLS
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Coords, Part, Tensors, Values, check_part
from ppl_hmm.model.priors import default_dirichlet


def prefixed(prefix: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in named.items()}


def under(prefix: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(f"{prefix}_"): value for name, value in named.items() if name.startswith(f"{prefix}_")}


def arguments_under(prefix: Any, part: Part, lead: tuple[str, ...]) -> dict[str, Parameter]:
    """A part's arguments, with the prefix on their names and on the part's own dimensions."""
    return {
        name: p._replace(name=name, dims=(*lead, *[f"{prefix}_{dim}" for dim in p.dims[len(lead) :]]))
        for name, p in prefixed(prefix, part.arguments(lead)).items()
    }


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Independent(Part):
    """Several measurements a step, independent given the state, each missing on its own.

    Each family is keyed by its column, which also prefixes its parameters. An array's columns are taken in order.

    >>> import ppl_hmm as ph
    >>> list(ph.HMM(2, emission=Independent(rt=ph.Normal(), errors=ph.Poisson())).parameters)
    ['pi', 'A', 'rt_loc', 'rt_scale', 'errors_rate']
    """

    streams: dict[str, Part]
    event_dim: ClassVar[int] = 1

    def __init__(self, streams: Mapping[str, Part] | None = None, /, **named: Part) -> None:
        if not (streams := {**(streams or {}), **named}):
            raise ValueError("Independent: expected a family for each column, as in Independent(rt=ph.Normal()).")
        self._set(streams={str(key): check_part(str(key), part, scalar=True) for key, part in streams.items()})

    def title(self) -> str:
        return f"Independent({', '.join(f'{key}={part.title()}' for key, part in self.streams.items())})"

    def __repr__(self) -> str:
        return f"Independent({', '.join(f'{key}={part!r}' for key, part in self.streams.items())})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        return merged(*[arguments_under(key, part, lead) for key, part in self.streams.items()])

    def dimensions(self) -> Coords:
        return merged(*[prefixed(key, part.dimensions()) for key, part in self.streams.items()])

    def with_coords(self, coords: Coords) -> Self:
        return self._of({key: part.with_coords(under(key, coords)) for key, part in self.streams.items()})

    def _of(self, streams: dict[str, Part]) -> Self:
        return self if streams == self.streams else self._with(streams=streams)

    def columns_in(self, steps: Steps) -> dict[Any, np.ndarray]:
        names, width = [str(name) for name in steps.columns or ()], steps.values.shape[1]
        if names in ([], list(map(str, range(width)))) and width == len(self.streams):
            return dict(zip(self.streams, steps.values.T))
        for key in self.streams:
            if key not in names:
                raise ValueError(
                    f"data: expected the columns {list(self.streams)}, but {key!r} is not among {names or width}. "
                    "Rename the column, or the key in Independent(...)."
                )
        return {key: steps.values[:, names.index(key)] for key in self.streams}

    def _each(self, steps: Steps) -> list[tuple[str, Part, Steps]]:
        return [
            (key, self.streams[key], replace(steps, values=values, columns=(key,), stream=key))
            for key, values in self.columns_in(steps).items()
        ]

    def adapted(self, steps: Steps | None) -> Self:
        each: Any = self._each(steps) if steps else [(key, part, None) for key, part in self.streams.items()]
        return self._of({key: part.adapted(own) for key, part, own in each})

    def read(self, steps: Steps) -> np.ndarray:
        return np.stack([part.read(own) for _, part, own in self._each(steps)], 1)

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        columns = [part.shown(column) for part, column in zip(self.streams.values(), numbers.T)]
        return np.stack(columns, 1, dtype=None if all(column.dtype.kind in "iuf" for column in columns) else object)

    def priors_for(self, steps: Steps, count: int) -> dict[str, Distribution]:
        return merged(*[prefixed(key, part.priors_for(own, count)) for key, part, own in self._each(steps)])

    def start(self, numbers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        streams = zip(self.streams.items(), numbers.T)
        return merged(*[prefixed(key, part.start(column, weights, rng)) for (key, part), column in streams])

    def _own(self, key: str, values: Tensors) -> Tensors:
        return {name: values[f"{key}_{name}"] for name in self.streams[key].arguments(("state",))}

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        streams = zip(self.streams.items(), numbers.T)
        return sum(part.scores(self._own(key, values), column, depth) for (key, part), column in streams)

    def sample(self, values: Tensors) -> Tensor:
        return torch.stack([part.sample(self._own(key, values)) for key, part in self.streams.items()], -1)

    def mean(self, values: Tensors, depth: int) -> Tensor:
        key, part = next(iter(self.streams.items()))
        return part.mean(self._own(key, values), depth)


def merged(*groups: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for group in groups:
        for name in group.keys() & found.keys():
            raise ValueError(f"model: two of its parts are both named {name!r}. Rename a column, or drop a wrapper.")
        found |= group
    return found


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _Wrapper(Part):
    """A family with one parameter more. The family's own keep their names."""

    family: Part
    parameter: Parameter

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return self.family.event_dim

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.family.is_discrete

    def title(self) -> str:
        return f"{type(self).__name__}({self.family.title()})"

    def dimensions(self) -> Coords:
        return self.family.dimensions()

    def with_coords(self, coords: Coords) -> Self:
        return self._of(self.family.with_coords(coords))

    def adapted(self, steps: Steps | None) -> Self:
        return self._of(self.family.adapted(steps))

    def _of(self, family: Part) -> Self:
        return self if family is self.family else self._with(family=family)

    def columns_in(self, steps: Steps) -> dict[Any, np.ndarray]:
        return self.family.columns_in(steps)

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return self.family.shown(numbers)

    def kept_from(self, columns: list[np.ndarray]) -> Values:
        return self.family.kept_from(columns)

    def _split(self, values: Tensors) -> tuple[Tensor, Tensors]:
        name = self.parameter.name
        return values[name], {other: value for other, value in values.items() if other != name}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Mixture(_Wrapper):
    """In each state, a mixture of `components` copies of a family. Its parameters become (K, components, ...).

    `weights` (K, components) is the parameter `mixture_weights`.
    """

    components: int

    def __init__(self, family: Part, components: int = 2, weights: Any = None) -> None:
        if not isinstance(components, int | np.integer) or isinstance(components, bool) or components < 2:
            raise ValueError(f"components: expected a whole number of 2 or more, got {components!r}.")
        if components > MOST_SYMBOLS:
            raise ValueError(f"components: {components:,} are past the limit of {MOST_SYMBOLS:,}. Use fewer.")
        parameter = Parameter("mixture_weights", "simplex", ("state", "component")).given(weights)
        self._set(family=check_part("Mixture", family), parameter=parameter, components=int(components))

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, components={self.components}; {self.parameter})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        return merged({"mixture_weights": self.parameter.over(lead)}, self.family.arguments((*lead, "component")))

    def dimensions(self) -> Coords:
        return self.family.dimensions() | {"component": list(range(self.components))}

    def read(self, steps: Steps) -> np.ndarray:
        return self.family.read(steps)

    def priors_for(self, steps: Steps, count: int) -> dict[str, Distribution]:
        priors = self.family.priors_for(steps, count * self.components)
        return priors | {"mixture_weights": default_dirichlet(self.components)}

    def start(self, numbers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        split = self.divided(numbers, weights, rng).reshape(len(weights), -1, len(numbers))
        values = self.family.start(numbers, split / split.sum(-1, keepdims=True), rng)
        return values | {"mixture_weights": np.ones((*weights.shape[:2], self.components))}

    def divided(self, numbers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each state's weights (starts, copies, components, steps), most going to the nearest of some of its steps."""
        points = np.nan_to_num(numbers.reshape(len(numbers), -1))
        points = points / np.where((spreads := points.std(0)) > 0, spreads, 1.0)
        totals = weights.cumsum(-1)[..., None, :]
        marks = rng.random((*weights.shape[:2], self.components, 1)) * totals[..., -1:]
        seeds = points[(totals < marks).sum(-1)]
        distances = np.square(seeds).sum(-1, keepdims=True) - 2 * seeds @ points.T
        is_nearest = distances == distances.min(2, keepdims=True)
        return weights[:, :, None] * (is_nearest + rng.uniform(0.01, 0.05, is_nearest.shape))

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        weights, inner = self._split(values)
        return (safe_log(weights) + self.family.scores(inner, numbers, depth + 1)).logsumexp(-1)

    def sample(self, values: Tensors) -> Tensor:
        weights, inner = self._split(values)
        drawn, chosen = self.family.sample(inner), dist.Categorical(logits=safe_log(weights)).sample()
        index = chosen.reshape(*chosen.shape, *[1] * (drawn.dim() - chosen.dim()))
        return drawn.take_along_dim(index, chosen.dim()).squeeze(chosen.dim())

    def mean(self, values: Tensors, depth: int) -> Tensor:
        weights, inner = self._split(values)
        return (weights * self.family.mean(inner, depth + 1)).sum(-1)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ZeroInflated(_Wrapper):
    """Exactly zero with the chance `zero_mass` (K,), and otherwise a draw from a family of counts or measurements."""

    def __init__(self, family: Part, zero_mass: Any = None) -> None:
        if hasattr(check_part("ZeroInflated", family, scalar=True), "symbols"):
            raise ValueError("ZeroInflated: a Categorical already gives each symbol its own chance. Use it as it is.")
        self._set(family=family, parameter=Parameter("zero_mass", "unit", ("state",)).given(zero_mass))

    def __repr__(self) -> str:
        return f"ZeroInflated({self.family!r}; {self.parameter})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        return merged(self.family.arguments(lead), {"zero_mass": self.parameter.over(lead)})

    def _passed_on(self, numbers: np.ndarray) -> np.ndarray:
        """A density gives an exact zero no chance, so it never sees one."""
        return numbers if self.is_discrete else np.where(numbers == 0, np.nan, numbers)

    def _inner(self, steps: Steps) -> Steps:
        return replace(steps, values=self._passed_on(as_numbers(steps.values, "data", steps.where)))

    def read(self, steps: Steps) -> np.ndarray:
        self.family.read(self._inner(steps))
        return as_numbers(steps.values, "data", steps.where)

    def priors_for(self, steps: Steps, count: int) -> dict[str, Distribution]:
        half = torch.tensor(0.5, dtype=torch.float64)
        return self.family.priors_for(self._inner(steps), count) | {"zero_mass": dist.Beta(half, half)}

    def start(self, numbers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        mass = np.clip(weights @ (numbers == 0) / (1 + self.is_discrete), 0.01, 0.9)
        return self.family.start(self._passed_on(numbers), weights, rng) | {"zero_mass": mass}

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        mass, inner = self._split(values)
        is_zero, is_seen = (torch.tensor(m.reshape(-1, *[1] * depth)) for m in (numbers == 0, numbers == numbers))
        drawn = safe_log(1 - mass) + self.family.scores(inner, self._passed_on(numbers), depth)
        zero = safe_log(mass + torch.where(is_zero, drawn, 0.0).exp() if self.is_discrete else mass)
        return torch.where(is_zero, zero, torch.where(is_seen, drawn, 0.0))

    def sample(self, values: Tensors) -> Tensor:
        mass, inner = self._split(values)
        return self.family.sample(inner) * (torch.rand_like(mass) >= mass)

    def mean(self, values: Tensors, depth: int) -> Tensor:
        mass, inner = self._split(values)
        return (1 - mass) * self.family.mean(inner, depth)
