"""A mixture within each state."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import MOST_SYMBOLS
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, draw_categories, log, logsumexp, merged, picked
from ppl_hmm.model.blocks.block import Block, Given
from ppl_hmm.model.blocks.count_block import CountBlock, is_conjugate
from ppl_hmm.model.default_priors import default_dirichlet
from ppl_hmm.model.families.family import Family, Measure, check_family
from ppl_hmm.model.families.wrapper import ChoiceBlock, Wrapper
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Mixture(Wrapper):
    """In each state, a mixture of `components` copies of a family. Its parameters become (K, components, ...).

    `weights` (K, components) is the parameter `mixture_weights`.
    """

    components: int

    def __init__(self, family: Family, components: int = 2, weights: Any = None) -> None:
        if not isinstance(components, int | np.integer) or isinstance(components, bool) or components < 2:
            raise ValueError(f"components: expected a whole number of 2 or more, got {components!r}.")
        if components > MOST_SYMBOLS:
            raise ValueError(f"components: {components:,} are past the limit of {MOST_SYMBOLS:,}. Use fewer.")
        parameters = {"mixture_weights": Parameter("mixture_weights", "simplex", ("state", "component")).given(weights)}
        self._set(family=check_family("Mixture", family), parameters=parameters, components=int(components))

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, components={self.components}; {self.parameter})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        return merged(super().arguments(lead), self.family.arguments((*lead, "component")))

    def dimensions(self) -> Coords:
        return self.family.dimensions() | {"component": list(range(self.components))}

    def observe(self, steps: Steps) -> Observations:
        return self.family.observe(steps)

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        weights, inner = self._split(arguments)
        return logsumexp(log(weights) + self.family.log_probs(inner, numbers, depth + 1))

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        weights, inner = self._split(arguments)
        return (weights * self.family.expectation(inner, depth + 1)).sum(-1)

    def measured(self, arguments: dict[str, Tensor], numbers: Tensor, measure: Measure) -> Tensor:
        (weights, inner), axis = self._split(arguments), -1 - self.event_dim
        each = self.family.measured(inner, numbers.unsqueeze(axis), measure)
        return (weights[(..., *[None] * self.event_dim)] * each).sum(axis)

    def sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        weights, inner = self._split(arguments)
        return self.family.sample(inner, (*pick, draw_categories(picked(weights, pick), rng)), rng)

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        priors = self.family.default_priors(sample, count * self.components)
        return priors | {"mixture_weights": default_dirichlet(self.components)}

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        return self.family.resolutions(sample, count * self.components)

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        """Most of each state's weight on a step goes to the component whose seed, one of its steps, is nearest."""
        points = np.nan_to_num(sample.numbers.reshape(len(sample.numbers), -1))
        points = points / np.where((spreads := points.std(0)) > 0, spreads, 1.0)
        totals = weights.cumsum(-1)[..., None, :]
        seeds = points[(totals < rng.random((*weights.shape[:2], self.components, 1)) * totals[..., -1:]).sum(-1)]
        distances = np.square(seeds).sum(-1, keepdims=True) - 2 * seeds @ points.T
        is_nearest = distances == distances.min(2, keepdims=True)
        split = weights[:, :, None] * (is_nearest + rng.uniform(0.01, 0.05, is_nearest.shape))
        split = split.reshape(len(weights), -1, len(points))
        values = self.family.guess(sample, split / split.sum(-1, keepdims=True), rng)
        return values | {"mixture_weights": np.ones((*weights.shape[:2], self.components))}

    def block(self, given: Given) -> Block:
        if not is_conjugate(given, "mixture_weights"):
            return super().block(given)
        inner = given._replace(lead=(*given.lead, self.components), arguments=self._inner(given.arguments))
        choice, rows = CountBlock(given, "mixture_weights", self.components), given.observations.rows
        is_seen = (rows == rows).reshape(len(rows), -1).any(1)
        return _Components(choice, self.family.block(inner), self.components, is_seen)


class _Components(ChoiceBlock):
    def _by_choice(self, inner_log_probs: np.ndarray) -> np.ndarray:
        return inner_log_probs.reshape(len(inner_log_probs), -1, self._copies)

    def _inner_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights.reshape(len(weights), -1)
