"""One family for every column of the data. Users write it as Independent(family)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.columns import MOST_COLUMNS
from ppl_hmm.kernels.emitters import Emitter
from ppl_hmm.kernels.floats import KINDS, ROOM
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values
from ppl_hmm.model.blocks.block import Block, Given, side_by_side
from ppl_hmm.model.blocks.streams_block import StreamsBlock
from ppl_hmm.model.families.family import Family, Measure, check_family
from ppl_hmm.model.families.features import Features
from ppl_hmm.model.families.wrapper import Wrapper
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Column, Observations, Sample
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import is_exactly


class EachColumn(Features, Wrapper):
    """The family's parameters keep their names, and gain the dimension `feature` after the state.

    A family that `takes_columns` is given them all at once, and any other one at a time.
    """

    most_columns = MOST_COLUMNS

    def __init__(self, family: Family) -> None:
        own = check_family("Independent", family, scalar=True).arguments(("state",)).values()
        if any("feature" in p.dims or p.shared > 1 for p in own):
            raise ValueError(
                f"Independent: {family!r:.200} cannot be repeated over the columns. For symbols use ph.Categorical(), "
                "and to share a mixture's parameter give each column its own family, as in Independent(a=..., b=...)."
            )
        # Whole numbers, such as a Binomial's trials, belong to the column, so one for each needs no row for each state.
        by_column = [p for p in family.parameters.values() if p.support == "whole" and len(p.given_shape) == 1]
        family = family._with(parameters=family.parameters | {p.name: p._replace(shared=1) for p in by_column})
        names = next((p.column_names for p in own if len(p.dims) == 1 and p.column_names), ())
        self._set(family=family, parameters={}, columns=tuple(names) or None)

    def title(self) -> str:
        return f"Independent({self.family.title()})"

    def __repr__(self) -> str:
        return f"Independent({self.family!r})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        """What the states share is still each column's own."""
        own = self.family.arguments((*lead, "feature"))
        return {name: p._replace(shared=len(lead)) if p.shared else p for name, p in own.items()}

    @cached_property
    def _after(self) -> dict[str, int]:
        """How many dimensions each parameter has after `feature`."""
        return {name: len(p.dims) - 1 for name, p in self.family.arguments(("state",)).items()}

    def _size_in(self, shape_of: Callable[[Parameter], tuple[int, ...]]) -> int | None:
        for name, parameter in self.family.arguments(("state",)).items():
            if len(shape := shape_of(parameter)) > self._after[name] + (not parameter.shared):
                return shape[-1 - self._after[name]]
        return None

    @cached_property
    def size(self) -> int | None:  # type: ignore[override]
        return len(self.columns) if self.columns else self._size_in(lambda p: p.given_shape)

    @property
    def is_additive(self) -> bool:  # type: ignore[override]
        return self.family.is_additive

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        return self._of(self.family.holding(sites))

    def dimensions(self) -> Coords:
        return self.family.dimensions() | ({"feature": self._features} if self.size else {})

    def with_coords(self, coords: Coords) -> Self:
        return super().with_coords(coords)._of(self.family.with_coords(coords))

    def sized_by(self, steps: Steps | None) -> Self:
        sized = super().sized_by(steps)
        if not sized.size and (size := self._size_in(lambda p: p.prior.shape() if p.prior else ())):
            sized = self._with(columns=tuple(range(size)))
        return sized._of(self.family.sized_by(steps and _end_to_end(steps.values)))

    # What it observes.

    def column_kinds(self) -> list[Column]:
        return self._named(self.family.column_kinds()[0])

    def columns_in(self, steps: Steps) -> dict[Any, np.ndarray]:
        return Family.columns_in(self, steps)

    def _steps_of(self, steps: Steps) -> Iterator[Steps]:
        for name, values in zip(self._features, self._in_order(steps).T):
            yield replace(steps, values=values, columns=(name,), stream=name)

    @property
    def _most_trials(self) -> Any:
        """Of each column, where they are given so; or else None."""
        trials = self.family.parameters.get("total_count")
        return trials.values if trials and trials.shared and trials.given_shape == (self.size,) else None

    def observe(self, steps: Steps) -> Observations:
        values = self._in_order(steps)
        try:
            flat = self.family.observe(_end_to_end(values))
        except ValueError:
            for own in self._steps_of(steps):  # which names the column and the step
                self.family.observe(own)
            raise
        if values.dtype.kind not in "biuf" or self.family.column_kinds()[0].symbols:
            values = flat.numbers().reshape(values.shape, order=_order_of(values))
        if np.ndim(most := self._most_trials) and (values > most).any():
            step, place = np.argwhere(values > most)[0].tolist()
            raise ValueError(
                f"data, {list(self._steps_of(steps))[place].where(step)}: expected at most the column's "
                f"total_count of {most[place]:g}, got {values[step, place]:g}. NaN marks a missing value."
            )
        if not self.is_discrete:
            return Observations(np.ascontiguousarray(values, values.dtype if _is_read_in_place(values) else float))
        return Observations(_narrowed(values, np.fmax.reduce(flat.rows, initial=0)))

    def check(self, observations: Observations, designs: Designs, steps: Steps) -> None:
        for place, own in enumerate(self._steps_of(steps)):
            self.family.check(observations.column(place), designs, own)

    # Its arithmetic.

    def _own(self, place: int, arguments: Arrays) -> Arrays:
        return {name: arguments[name][(..., place, *[slice(None)] * after)] for name, after in self._after.items()}

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        is_steady = all(isinstance(each, np.ndarray) and each.shape[1] == 1 for each in arguments.values())
        if is_steady and self.family.takes_columns(numbers):
            return self.family.log_probs(arguments, numbers, depth)
        each = (self.family.log_probs(self._own(d, arguments), own, depth) for d, own in enumerate(numbers.T))
        return reduce(add, each)

    def emitter(self, arguments: Values, observations: Observations) -> Emitter | None:
        return self.family.emitter(arguments, observations) if self.family.takes_columns(observations.rows) else None

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        return self.family.expectation(self._own(0, arguments), depth)

    def measured(self, arguments: dict[str, Tensor], numbers: Tensor, measure: Measure) -> Tensor:
        return self.family.measured(arguments, numbers, measure)

    def sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        each = [self.family.sample(self._own(place, arguments), pick, rng) for place in range(self.size or 0)]
        return np.stack(each, -1, dtype=float)

    # How it is learned.

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        if sample is None or self.family.takes_columns(sample.extremes):
            return self.family.default_priors(sample, count)
        each = [self.family.default_priors(own, count) for own in sample.columns()]
        return {name: _stacked([own[name] for own in each], self._after[name]) for name in each[0]}

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        if self.is_discrete:
            return [0.0] * len(sample.extremes[0])
        return [self.family.resolutions(own, count)[0] for own in sample.columns()]

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        if self.family.takes_columns(sample.extremes):
            return self.family.guess(sample, weights, rng)
        each = [self.family.guess(own, weights, rng) for own in sample.columns()]
        usual, lead = max(each, key=len), weights.shape[:2]  # a column with no value has no guess
        return {name: np.stack([own.get(name, usual[name]).reshape(*lead, -1) for own in each], 2) for name in usual}

    def block(self, given: Given) -> Block:
        if self.family.takes_columns(given.sample().extremes):
            if (block := self.family.block(given)).sites:
                return block
        elif not given.designs:
            blocks = [self.family.block(self._given_of(place, given)) for place in range(self.size or 0)]
            if all(self._after.keys() == set(block.sites) for block in blocks):
                return _ColumnBlocks(blocks, self._after)
        return Family.block(self, given)

    def _given_of(self, place: int, given: Given) -> Given:
        sites = {}
        for name, after in self._after.items():
            site = given.sites[name]
            sites[name] = site._replace(
                dims=tuple(dim for dim in site.dims if dim != "feature"),
                values=None if site.values is None else site.values.take(place, -1 - after),
                prior=site.prior and _sliced(site.prior, place, after),
            )
        return given._replace(
            sites=sites,
            observations=given.observations.column(place),
            sample=lambda: given.sample().column(place),
            resolutions=given.resolutions[place : place + 1],
        )


class _ColumnBlocks(StreamsBlock):
    """Each column's block has a slice of the sites."""

    def __init__(self, blocks: list[Block], after: dict[str, int]) -> None:
        super().__init__({str(place): block for place, block in enumerate(blocks)})
        self._after, self.sites = after, tuple(after)

    def pack(self, values: Values) -> np.ndarray:
        def own(place: int) -> Values:
            return {name: values[name].take(place, -1 - after) for name, after in self._after.items()}

        return side_by_side([block.pack(own(int(key))) for key, block in self._blocks.items()])

    def unpack(self, columns: np.ndarray) -> Values:
        each = [block.unpack(columns[..., own]) for _, block, own in self._each]
        return {name: np.stack([own[name] for own in each], -1 - after) for name, after in self._after.items()}


def of_one_column(emission: Distribution) -> Distribution:
    """The distribution under `.to_event(1)`, or else the emission itself."""
    is_wide = (
        is_exactly(emission, "Independent") and len(emission.event_shape) == 1 == emission.reinterpreted_batch_ndims
    )
    return emission.base_dist if is_wide else emission


def _order_of(values: np.ndarray) -> Any:
    return "F" if values.flags.f_contiguous else "C"


def _end_to_end(values: np.ndarray) -> Steps:
    """All the columns as one, and as a rule not copied."""
    return Steps(values.ravel(_order_of(values)), np.array([0, values.size]), False)


def _is_read_in_place(values: np.ndarray) -> bool:
    return values.dtype in KINDS and values.shape[1] <= ROOM


def _narrowed(counts: np.ndarray, largest: float) -> np.ndarray:
    """As the kernels read them: where they lie, or else in the least room that holds them."""
    counts = counts.view(np.uint8) if counts.dtype == bool else counts
    if counts.dtype in KINDS and counts.flags.c_contiguous:
        return counts
    if largest < 2**16 and counts.min() >= 0:  # NaN is not
        return counts.astype(np.min_scalar_type(int(largest)), order="C")
    return counts.astype(np.float32 if largest < 2**24 and not counts.min() < 0 else float, order="C")


def _rebuilt(prior: Distribution, value_of: Callable[[str], Tensor]) -> Distribution:
    """One of the same kind, with other values of its arguments."""
    settings = {"squared": prior.squared} if hasattr(prior, "squared") else {}
    return type(prior)(**{name: value_of(name) for name in prior.arg_constraints}, **settings, validate_args=False)


def _stacked(priors: list[Distribution], after: int) -> Distribution:
    """Each column's default prior, along `feature`. That of a vector never depends on the data."""
    if priors[0].event_shape or all(prior is priors[0] for prior in priors):
        return priors[0]
    return _rebuilt(priors[0], lambda name: torch.stack([getattr(p, name) for p in priors]).reshape(-1, *[1] * after))


_SLICED = ("Beta", "Dirichlet", "Exponential", "Gamma", "HalfStudentT", "InverseGamma", "Normal", "RootInverseGamma")


def _sliced(prior: Distribution, place: int, after: int) -> Distribution:
    """One column's. A prior that no block has a closed form for stays as it is."""
    if type(prior).__name__ not in _SLICED or "log_prob" in vars(prior) or len(prior.shape()) <= after:
        return prior
    own = (..., place % prior.shape()[-1 - after], *[slice(None)] * after)
    return _rebuilt(prior, lambda name: getattr(prior, name)[own])
