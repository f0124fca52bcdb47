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
from ppl_hmm.kernels.conjugate import MixedObservations, MixedPrior
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.emitters import Emitter
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, merged, prefixed, under
from ppl_hmm.model.blocks.block import Block, Given, side_by_side
from ppl_hmm.model.blocks.count_block import CountBlock, joined_counts
from ppl_hmm.model.blocks.gaussian_block import GaussianBlock, joined_gaussians
from ppl_hmm.model.families.family import Family, Measure, check_family
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Column, Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Independent(Family):
    """Several measurements a step, independent given the state, each missing on its own.

    Each family is keyed by its column, which also prefixes its parameters. An array's columns are taken in order.

    >>> import ppl_hmm as ph
    >>> list(ph.HMM(2, emission=Independent(rt=ph.Normal(), errors=ph.Poisson())).parameters)
    ['pi', 'A', 'rt_loc', 'rt_scale', 'errors_rate']
    """

    streams: dict[str, Family]
    event_dim = 1

    def __init__(self, streams: Mapping[str, Family] | None = None, /, **named: Family) -> None:
        if not (streams := {**(streams or {}), **named}):
            raise ValueError("Independent: expected a family for each column, as in Independent(rt=ph.Normal()).")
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
        return _Streams(blocks)


class _Streams(Block):
    """Its streams' blocks side by side. Normal ones come first, as the kernels want them."""

    def __init__(self, blocks: dict[str, Block]) -> None:
        self._blocks = dict(sorted(blocks.items(), key=lambda item: not isinstance(item[1], GaussianBlock)))
        ends = np.cumsum([0, *[block.width for block in self._blocks.values()]]).tolist()
        self._each = [(*item, slice(*ends[place : place + 2])) for place, item in enumerate(self._blocks.items())]
        self.sites = tuple(f"{key}_{name}" for key, block in blocks.items() for name in block.sites)
        self.work = sum(block.work for block in blocks.values())
        self.width, self.log_constant = ends[-1], sum(block.log_constant for block in blocks.values())

    @cached_property
    def compiled(self) -> tuple[Any, Any] | None:  # type: ignore[override]
        normal, counted = (
            [b.compiled for b in self._blocks.values() if type(b) is kind] for kind in (GaussianBlock, CountBlock)
        )
        measured = joined_gaussians(normal) if normal else None
        if len(normal) * bool(measured) + len(counted) < len(self._blocks):
            return None
        counts = joined_counts(counted) if counted else None
        if not (measured and counts):
            return measured or counts
        return MixedObservations(measured[0], counts[0]), MixedPrior(measured[1], counts[1])

    def pack(self, values: Values) -> np.ndarray:
        return side_by_side([block.pack(under(key, values)) for key, block in self._blocks.items()])

    def unpack(self, columns: np.ndarray) -> Values:
        return merged(*[prefixed(key, block.unpack(columns[..., own])) for key, block, own in self._each])

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        return reduce(
            add, (block.log_probs(columns[:, own].copy(), under(key, arguments)) for key, block, own in self._each)
        )

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        each = (b.statistics(columns[:, own].copy(), under(key, arguments), weights, rng) for key, b, own in self._each)
        return [part for parts in each for part in parts]

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        collapsed = 0.0
        for _, block, own in self._each:
            collapsed = max(collapsed, block.update(statistics, part := columns[:, own].copy(), rng, relax))
            columns[:, own] = part
        return collapsed

    def log_prior(self, columns: np.ndarray) -> float:
        return sum(block.log_prior(columns[:, own].copy()) for _, block, own in self._each)
