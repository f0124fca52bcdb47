"""A few thousand steps that stand for all, and the default priors and starting values that come from them."""

from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.default_priors import default_dirichlet
from ppl_hmm.model.layout import Excerpt, taken
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Sample, evenly_spaced
from ppl_hmm.model.structure import Structure

_ENOUGH_STEPS = 5000
_GOLDEN = (np.sqrt(5) - 1) / 2


class Source(Protocol):
    """Data in memory or on a cluster."""

    steps: Steps
    starting: Designs

    def excerpt(self, rows: np.ndarray) -> Excerpt: ...

    def extremes(self) -> np.ndarray: ...


class Outline(NamedTuple):
    """Steps that hold a value, if any does, evenly spread but in no rhythm that the data could share."""

    rows: np.ndarray
    excerpt: Excerpt
    starting: Designs
    extremes: np.ndarray
    longest: int  # of the sequences

    @classmethod
    def of(cls, source: Source) -> "Outline":
        steps, size = len(source.steps.values), _ENOUGH_STEPS
        while True:
            spread = (
                np.arange(steps) if size >= steps else np.unique((np.arange(size) * _GOLDEN % 1 * steps).astype(int))
            )
            numbers, labels, designs = source.excerpt(spread)
            kept = np.flatnonzero((numbers == numbers).reshape(len(spread), -1).any(1))
            if size >= steps or len(kept) > _ENOUGH_STEPS / 5:
                break
            size *= 8
        if 0 < len(kept) < len(spread):
            kept = evenly_spaced(kept, _ENOUGH_STEPS)
            spread, numbers, labels, designs = spread[kept], numbers[kept], labels[kept], taken(designs, kept)
        longest = int(source.steps.lengths.max())
        return cls(spread, Excerpt(numbers, labels, designs), source.starting, source.extremes(), longest)

    @property
    def sample(self) -> Sample:
        numbers, _, designs = self.excerpt
        return Sample(
            numbers, {name: each[0].matrix for name, each in designs.items()}, self.extremes, numbers[0].size == 1
        )

    @property
    def designs(self) -> Designs:
        return self.starting | self.excerpt.designs


def guessed_arguments(
    model: Structure, sample: Sample, weights: np.ndarray, stays: np.ndarray, longest: int, rng: np.random.Generator
) -> Values:
    """Each (starts, ...), from weights (starts, K, steps) on the sample, and each start's extra chance of staying."""
    found = model.transitions.guess(stays, longest, rng) | {"pi": np.ones(weights.shape[:2])}
    found |= model.emission.guess(sample, weights / weights.sum(-1, keepdims=True), rng)
    shapes = {name: model.shape_of(link.argument) for name, link in model.links.items()}
    shapes |= {f"{name}_coef": (*shape, -1) for name, shape in shapes.items()}
    return {name: value.reshape(len(weights), *shapes[name]) for name, value in found.items() if name in shapes}


def with_default_priors[Model: Structure](
    model: Model, outline: Outline | None, observed: frozenset[tuple[str, int]] = frozenset()
) -> Model:
    """Fill in the priors that it lacks; without data, only those that do not depend on them.

    `observed` are the columns and lags that its formulas read from its own observations.
    """
    sites, count, sample = model.parameters, len(model.states), outline and outline.sample
    lacking = [name for name, link in model.links.items() if any(sites[site].lacks_prior for site in link.sites())]
    if not lacking:
        return model
    priors = {"pi": default_dirichlet(count)} | model.transitions.default_priors(outline and outline.longest)
    if is_emitted := not model.emitted.keys().isdisjoint(lacking):
        priors |= model.emission.default_priors(sample, count)

    @cache
    def typical() -> Values:
        assert outline and sample
        some = sample.take(evenly_spaced(np.arange(len(sample.numbers)), 1024))
        weights, rng = np.ones((1, count, len(some.numbers))), np.random.default_rng(0)
        return guessed_arguments(model, some, weights, np.array([0.8]), outline.longest, rng)

    found: dict[str, Distribution] = {}
    for name in lacking:
        if outline or not model.links[name].varies:
            designs = outline.designs.get(name, []) if outline else []
            found |= model.links[name].default_priors(
                priors.get(name), typical, designs, lambda *read: read in observed
            )
    model = model.holding({name: sites[name]._replace(prior=p) for name, p in found.items() if sites[name].lacks_prior})
    if sample and is_emitted and any(resolutions := model.emission.resolutions(sample, count)):
        return model._with(resolutions=tuple(map(float, resolutions)))
    return model
