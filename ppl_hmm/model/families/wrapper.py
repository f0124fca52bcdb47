"""What the families share that wrap another, and add a parameter that chooses where each observation comes from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.model.arrays import Arrays, Coords, Values, logsumexp
from ppl_hmm.model.blocks.block import Block, side_by_side
from ppl_hmm.model.blocks.count_block import CountBlock
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Column, Observations
from ppl_hmm.model.parameters import Parameter


class Wrapper(Family):
    """A family with one parameter more. The inner family's keep their names."""

    family: Family

    @property
    def parameter(self) -> Parameter:
        return next(iter(self.parameters.values()))

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return self.family.event_dim

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.family.is_discrete

    def title(self) -> str:
        return f"{type(self).__name__}({self.family.title()})"

    def _of(self, family: Family) -> Self:
        return self if family is self.family else self._with(family=family)

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        return super().holding(sites)._of(self.family.holding(sites))

    def dimensions(self) -> Coords:
        return self.family.dimensions()

    def with_coords(self, coords: Coords) -> Self:
        return self._of(self.family.with_coords(coords))

    def sized_by(self, steps: Steps | None) -> Self:
        return self._of(self.family.sized_by(steps))

    def column_kinds(self) -> list[Column]:
        return self.family.column_kinds()

    def columns_in(self, steps: Steps) -> dict[Any, np.ndarray]:
        return self.family.columns_in(steps)

    def check(self, observations: Observations, designs: Designs, steps: Steps) -> None:
        self.family.check(observations, designs, steps)

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return self.family.shown(numbers)

    def kept_from(self, columns: Iterable[np.ndarray]) -> Values:
        return self.family.kept_from(columns)

    def _inner(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if name not in self.parameters}

    def _split(self, arguments: Arrays) -> tuple[Any, Arrays]:
        return arguments[self.parameter.name], self._inner(arguments)


class ChoiceBlock(Block):
    """The probabilities of a hidden choice at each step, and then the inner family's block.

    Each row's weight is divided among the choices: by their posterior probabilities in EM, and by a draw in Gibbs.
    """

    def __init__(self, choice: CountBlock, inner: Block, copies: int, is_seen: np.ndarray) -> None:
        """The inner family has so many `copies` for each of this one's."""
        self._choice, self._inner, self._copies, self._is_seen = choice, inner, copies, is_seen
        self.sites, self.width = (*choice.sites, *inner.sites), choice.width + copies * inner.width
        self.log_constant, self.work = choice.log_constant + inner.log_constant, copies * (inner.work + 100)

    def _by_choice(self, inner_log_probs: np.ndarray) -> np.ndarray:
        """The log densities (rows, copies, choices), from the inner family's."""
        raise NotImplementedError

    def _inner_weights(self, weights: np.ndarray) -> np.ndarray:
        """The inner family's, from those (rows, copies, choices)."""
        raise NotImplementedError

    def _parts(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, lead = self._choice.width, (*columns.shape[:-2], columns.shape[-2] * self._copies)
        return columns[..., :first].copy(), columns[..., first:].reshape(*lead, self._inner.width).copy()

    def pack(self, values: Values) -> np.ndarray:
        choice, inner = self._choice.pack(values), self._inner.pack(values)
        return side_by_side([choice, inner.reshape(len(inner), choice.shape[1], -1)])

    def unpack(self, columns: np.ndarray) -> Values:
        choice, inner = self._parts(columns)
        return self._choice.unpack(choice) | self._inner.unpack(inner)

    @np.errstate(divide="ignore")
    def _joint(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        probs, inner = self._parts(columns)
        return self._by_choice(self._inner.log_probs(inner, arguments)) + np.log(probs)

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        return logsumexp(self._joint(columns, arguments))

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        joint, weights = self._joint(columns, arguments), weights * self._is_seen[:, None]
        shares = np.exp(joint - np.maximum(logsumexp(joint), -1e300)[..., None])
        if rng is None:
            divided = shares * weights[..., None]
        else:
            divided, used = np.zeros(shares.shape), weights.nonzero()
            divided[used] = rng.multinomial(weights[used].round().astype(np.int64), shares[used])
        inner = self._inner.statistics(self._parts(columns)[1], arguments, self._inner_weights(divided), rng)
        return [self._choice.from_counts(np.einsum("tkc->kc", divided)), *inner]

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        probs, inner = self._parts(columns)
        self._choice.update(statistics, probs, rng, relax)
        collapsed = self._inner.update(statistics, inner, rng, relax)
        columns[:] = np.concatenate([probs, inner.reshape(len(probs), -1)], 1)
        return collapsed

    def log_prior(self, columns: np.ndarray) -> float:
        probs, inner = self._parts(columns)
        return self._choice.log_prior(probs) + self._inner.log_prior(inner)
