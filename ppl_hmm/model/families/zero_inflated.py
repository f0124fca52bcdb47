"""Extra zeros."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Array, Arrays, Pick, Values, library_of, like, log, merged, picked
from ppl_hmm.model.blocks.block import Block, Given
from ppl_hmm.model.blocks.count_block import CountBlock, is_conjugate
from ppl_hmm.model.default_priors import default_beta
from ppl_hmm.model.families.family import Family, Measure, check_family
from ppl_hmm.model.families.wrapper import ChoiceBlock, Wrapper
from ppl_hmm.model.observations import Column, Observations, Sample
from ppl_hmm.model.parameters import Parameter


class ZeroInflated(Wrapper):
    """Exactly zero with the chance `zero_mass` (K,), and otherwise a draw from a family of counts or measurements."""

    def __init__(self, family: Family, zero_mass: Any = None) -> None:
        if check_family("ZeroInflated", family, scalar=True).column_kinds()[0].symbols is not None:
            raise ValueError("ZeroInflated: a Categorical already gives each symbol its own chance. Use it as it is.")
        self._set(family=family, parameters={"zero_mass": Parameter("zero_mass", "unit", ("state",)).given(zero_mass)})

    def __repr__(self) -> str:
        return f"ZeroInflated({self.family!r}; {self.parameter})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        return merged(self.family.arguments(lead), super().arguments(lead))

    def column_kinds(self) -> list[Column]:
        return [self.family.column_kinds()[0]._replace(has_zero_mass=not self.is_discrete)]

    def _passed_on(self, numbers: np.ndarray) -> np.ndarray:
        """A density gives an exact zero no chance, so it never sees one."""
        return numbers if self.is_discrete else np.where(numbers == 0, np.nan, numbers)

    def _inner_sample(self, sample: Sample) -> Sample:
        numbers = self._passed_on(sample.numbers)
        least = np.fmin.reduce(numbers, initial=np.inf) if sample.extremes[0] == 0 else sample.extremes[0]
        return sample._replace(numbers=numbers, extremes=np.array([min(least, sample.extremes[1]), sample.extremes[1]]))

    def observe(self, steps: Steps) -> Observations:
        if self.is_discrete:
            return self.family.observe(steps)
        numbers = as_numbers(steps.values, "data", steps.where)
        self.family.observe(replace(steps, values=self._passed_on(numbers)))
        return Observations(numbers)

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        mass, inner = self._split(arguments)
        xp = library_of(mass)
        is_zero, is_seen = (like(mass, each.reshape(-1, *[1] * depth)) for each in (numbers == 0, numbers == numbers))
        drawn = log(1 - mass) + self.family.log_probs(inner, self._passed_on(numbers), depth)
        zero = log(mass + xp.exp(xp.where(is_zero, drawn, 0.0)) if self.is_discrete else mass)
        return xp.where(is_zero, zero, xp.where(is_seen, drawn, 0.0))

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        mass, inner = self._split(arguments)
        return (1 - mass) * self.family.expectation(inner, depth)

    def measured(self, arguments: dict[str, Tensor], numbers: Tensor, measure: Measure) -> Tensor:
        mass, inner = self._split(arguments)
        return mass * measure(None, numbers) + (1 - mass) * self.family.measured(inner, numbers, measure)

    def sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        mass, inner = self._split(arguments)
        return self.family.sample(inner, pick, rng) * (rng.random(len(pick[-1])) >= picked(mass, pick))

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        return self.family.default_priors(sample and self._inner_sample(sample), count) | {"zero_mass": default_beta()}

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        return self.family.resolutions(self._inner_sample(sample), count)

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        mass = np.clip(weights @ (sample.numbers == 0) / (1 + self.is_discrete), 0.01, 0.9)
        return self.family.guess(self._inner_sample(sample), weights, rng) | {"zero_mass": mass}

    def block(self, given: Given) -> Block:
        if not is_conjugate(given, "zero_mass"):
            return super().block(given)
        rows = given.observations.rows
        inner = given._replace(
            arguments=self._inner(given.arguments),
            observations=Observations(self._passed_on(rows)),
            sample=lambda: self._inner_sample(given.sample()),
        )
        return _Zeros(CountBlock(given, "zero_mass", 2), self.family.block(inner), rows, self.is_discrete)


class _Zeros(ChoiceBlock):
    """The choices are the mass at zero, and the inner family."""

    def __init__(self, choice: CountBlock, inner: Block, rows: np.ndarray, is_discrete: bool) -> None:
        super().__init__(choice, inner, 1, rows == rows)
        is_allowed = np.column_stack([~(np.abs(rows) > 0), (rows != 0) | is_discrete])
        self._barred = np.where(is_allowed, 0.0, -np.inf)[:, None]

    def _by_choice(self, inner_log_probs: np.ndarray) -> np.ndarray:
        return np.stack([np.zeros(inner_log_probs.shape), inner_log_probs], -1) + self._barred

    def _inner_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights[..., 1]
