"""Several streams of observations, each with a family of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.emitters import Emitter
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, merged, prefixed, under
from ppl_hmm.model.blocks.block import Block, Given
from ppl_hmm.model.blocks.streams_block import StreamsBlock
from ppl_hmm.model.families.each_column import EachColumn
from ppl_hmm.model.families.family import Family, Measure, check_family
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Column, Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Independent(Family):
    """Several measurements a step, independent given the state, each missing on its own.

    `Independent(family)` is that family in every column of a (T, D) array or frame, for up to 5,000 columns. Its
    parameters keep their names, as (K, D) over the dimension `feature`.

    >>> import ppl_hmm as ph
    >>> spikes = [[0, 3, 1], [1, 4, None], [7, 0, 2], [9, 1, 1]]
    >>> ph.fit(ph.HMM(2, emission=Independent(ph.Poisson())), spikes, seed=0).params["rate"].shape
    (2, 3)

    Or each family is keyed by its column, which also prefixes its parameters. An array's columns are taken in order.

    >>> list(ph.HMM(2, emission=Independent(rt=ph.Normal(), errors=ph.Poisson())).parameters)
    ['pi', 'A', 'rt_loc', 'rt_scale', 'errors_rate']
    """

    streams: dict[str, Family]
    event_dim = 1

    def __new__(cls, streams: Any = None, /, **named: Any) -> Any:
        if streams is None or isinstance(streams, Mapping):
            return super().__new__(cls)
        if named:
            raise ValueError(f"Independent: give one family for all the columns, or one for each of {list(named)}.")
        return EachColumn(streams)

    def __init__(self, streams: Any = None, /, **named: Family) -> None:
        if not (streams := {**(streams or {}), **named}):
            raise ValueError(
                "Independent: expected one family for all the columns, as in Independent(ph.Poisson()), or one for "
                "each, as in Independent(rt=ph.Normal(), errors=ph.Poisson())."
            )
        streams = {str(key): check_family(str(key), family, scalar=True) for key, family in streams.items()}
        self._set(streams=streams, parameters={})

    def title(self) -> str:
        return f"Independent({', '.join(f'{key}={family.title()}' for key, family in self.streams.items())})"

    def __repr__(self) -> str:
        return f"Independent({', '.join(f'{key}={family!r}' for key, family in self.streams.items())})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        each = [
            [p.under(key, len(lead)) for p in family.arguments(lead).values()] for key, family in self.streams.items()
        ]
        return merged(*[{parameter.name: parameter for parameter in own} for own in each])

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        return {key: list(family.arguments(("state",))) for key, family in self.streams.items()}

    def _own(self, key: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[f"{key}_{name}"] for name in self._names[key] if f"{key}_{name}" in arguments}

    def _of(self, streams: dict[str, Family]) -> Self:
        return self if streams == self.streams else self._with(streams=streams)

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        return self._of({key: family.holding(self._own(key, sites)) for key, family in self.streams.items()})

    def dimensions(self) -> Coords:
        return merged(*[prefixed(key, family.dimensions()) for key, family in self.streams.items()])

    def with_coords(self, coords: Coords) -> Self:
        return self._of({key: family.with_coords(under(key, coords)) for key, family in self.streams.items()})

    def sized_by(self, steps: Steps | None) -> Self:
        each = self._steps_of(steps) if steps else [None] * len(self.streams)
        return self._of({key: family.sized_by(own) for (key, family), own in zip(self.streams.items(), each)})

    @cached_property
    def is_discrete(self) -> bool:
        return all(family.is_discrete for family in self.streams.values())

    def column_kinds(self) -> list[Column]:
        return [family.column_kinds()[0]._replace(name=key) for key, family in self.streams.items()]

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

    def _steps_of(self, steps: Steps) -> list[Steps]:
        return [replace(steps, values=own, columns=(key,), stream=key) for key, own in self.columns_in(steps).items()]

    def observe(self, steps: Steps) -> Observations:
        each = [family.observe(own) for family, own in zip(self.streams.values(), self._steps_of(steps))]
        if len(each) == 1:
            return Observations(each[0].rows[:, None], each[0].codes)
        return Observations(np.stack([own.numbers() for own in each], 1))

    def check(self, observations: Observations, designs: Designs, steps: Steps) -> None:
        for place, ((key, family), own) in enumerate(zip(self.streams.items(), self._steps_of(steps))):
            family.check(observations.column(place), self._own(key, designs), own)

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        columns = [family.shown(column) for family, column in zip(self.streams.values(), numbers.T)]
        return np.stack(columns, 1, dtype=None if all(column.dtype.kind in "iuf" for column in columns) else object)

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        each = zip(self.streams.items(), numbers.T)
        return reduce(add, (family.log_probs(self._own(key, arguments), own, depth) for (key, family), own in each))

    def emitter(self, arguments: Values, observations: Observations) -> Emitter | None:
        (key, family), *others = self.streams.items()
        return None if others else family.emitter(self._own(key, arguments), observations.column(0))

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        key, family = next(iter(self.streams.items()))
        return family.expectation(self._own(key, arguments), depth)

    def measured(self, arguments: dict[str, Tensor], numbers: Tensor, measure: Measure) -> Tensor:
        each = zip(self.streams.items(), numbers.unbind(-1))
        return torch.stack(
            [family.measured(self._own(key, arguments), own, measure) for (key, family), own in each], -1
        )

    def sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        each = [family.sample(self._own(key, arguments), pick, rng) for key, family in self.streams.items()]
        return np.stack(each, -1, dtype=float)

    def _samples_of(self, sample: Sample | None) -> Iterator[tuple[str, Family, Any]]:
        for place, (key, family) in enumerate(self.streams.items()):
            yield key, family, sample and sample.column(place, key)

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        return merged(
            *[prefixed(key, family.default_priors(own, count)) for key, family, own in self._samples_of(sample)]
        )

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        return [family.resolutions(own, count)[0] for _, family, own in self._samples_of(sample)]

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        return merged(
            *[prefixed(key, family.guess(own, weights, rng)) for key, family, own in self._samples_of(sample)]
        )

    def block(self, given: Given) -> Block:
        blocks = {}
        for place, (key, family) in enumerate(self.streams.items()):
            own = given.column(place, key)._replace(arguments=self._own(key, given.arguments))
            blocks[key] = family.block(own._replace(designs=self._own(key, given.designs)))
        return StreamsBlock(blocks)
