"""Links: how a component's argument, such as `loc`, follows from the sites behind it, such as `loc_coef`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.distributions import Distribution, Transform

from ppl_hmm.chain.declaration import check_leading
from ppl_hmm.chain.observed import from_steps
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.numbers import as_counts
from ppl_hmm.data.terms import Design
from ppl_hmm.model.arrays import Array, Arrays, Coords, Values, like
from ppl_hmm.model.hierarchical import Hierarchical
from ppl_hmm.model.parameters import Form, Parameter

Designs = dict[str, list[Design]]  # by argument, one for each block of its formula
# By site, the map from the coordinates that gradient methods are to use, given the sites that come before it.
type Transforms = dict[str, Callable[[Arrays], Transform]]


class Link:
    """An argument that is its own site: with an entry for each state, or one for all."""

    varies = False  # whether it changes by step, and so has designs
    blocks: tuple[Any, ...] = ()  # of its formula

    def __init__(self, argument: Parameter) -> None:
        self.argument, self.name, self.dims = argument, argument.name, argument.dims[argument.shared :]

    def sites(self) -> dict[str, Parameter]:
        return {self.name: self.argument._replace(dims=self.dims, shared=0) if self.argument.shared else self.argument}

    def dimensions(self) -> Coords:
        return {}

    def reads(self) -> list[tuple[str, int]]:
        """The columns that it reads, each with its lag."""
        return []

    def designs(self, covariates: Covariates, rows: np.ndarray) -> list[Design]:
        return []

    def value(self, values: Arrays, designs: list[Design], draws: np.ndarray | None) -> Array:
        """(draws, 1 or rows, ...), which broadcasts to the argument. With `draws`, each row has that one of its own."""
        return self._spread(by_row(values[self.name], draws))

    def _spread(self, value: Array) -> Array:
        return value[(slice(None), slice(None), *[None] * self.argument.shared)] if self.argument.shared else value

    def default_priors(
        self, prior: Distribution | None, typical: Callable[[], Values], designs: list[Design], lags: Any
    ) -> dict[str, Distribution]:
        """By site, from the argument's own default `prior` and `typical` value. `lags` tells observed columns."""
        return {} if prior is None else {self.name: prior}

    def effects(self) -> dict[int, tuple[str, str]]:
        """By the number of its block, the sites `z` and `scale` of each random effect or penalised term."""
        return {}

    def given(self, site: Parameter, values: Arrays) -> Parameter:
        """One of its sites, with the prior that it has at these tensors of the sites before it."""
        return site

    def transforms(self, designs: list[Design]) -> Transforms:
        return {}

    def start(self, guesses: Values, designs: list[Design]) -> Values:
        """By site, from guesses (starts, ...) at the arguments."""
        return {self.name: guesses[self.name].mean(tuple(range(1, 1 + self.argument.shared)))}


def by_row(value: Array, draws: np.ndarray | None) -> Array:
    return value[:, None] if draws is None or len(value) == 1 else value[draws][None]


class ByStep(Link):
    """A fixed `A` with a matrix for each step, or for each sequence and step. Its design numbers them."""

    varies = True

    def designs(self, covariates: Covariates, rows: np.ndarray) -> list[Design]:
        leading, steps = self.argument.given_shape[:-2], covariates.steps
        check_leading("A", leading, from_steps(None, steps, None), steps.several)
        sequences, length = (1, *leading)[-2:]
        numbers = covariates.sequence[rows] % sequences * length + covariates.position[rows] % length
        return [Design(np.zeros((len(rows), 0)), rows >= 0, numbers, {})]

    def value(self, values: Arrays, designs: list[Design], draws: np.ndarray | None) -> Array:
        A = values[self.name]
        return A.reshape(1, -1, *A.shape[-2:])[:, like(A, np.asarray(designs[0].groups))]


class _HierarchicalLink(Link):
    """An argument whose prior reads other sites, and may bring some of its own."""

    def sites(self) -> dict[str, Parameter]:
        return self.argument.prior.sites() | super().sites()  # type: ignore[union-attr]

    def given(self, site: Parameter, values: Arrays) -> Parameter:
        return site._replace(prior=site.prior.given(values)) if isinstance(site.prior, Hierarchical) else site


class FromColumn(Form):
    """Whole numbers that a column of the data gives, such as a Binomial's trials."""

    column: str

    def __init__(self, column: str) -> None:
        self._set(column=column)

    def link(self, argument: Parameter, coords: Coords, codings: Any) -> Link:
        return _ColumnLink(argument)

    def __repr__(self) -> str:
        return f"the column {self.column!r}"


class _ColumnLink(Link):
    varies = True

    def sites(self) -> dict[str, Parameter]:
        return {}

    def reads(self) -> list[tuple[str, int]]:
        return [(self.argument.formula.column, 0)]

    def designs(self, covariates: Covariates, rows: np.ndarray) -> list[Design]:
        name = self.argument.formula.column
        covariates.check_given(self.name, name, column := covariates.read(self.name, name, 0, rows)[0], rows)
        counts = as_counts(np.asarray(column), f"{self.name}, column {name!r}", lambda row: covariates.where(rows[row]))
        return [Design(counts.astype(float)[:, None], rows >= 0, None, {})]

    def value(self, values: Arrays, designs: list[Design], draws: np.ndarray | None) -> Array:
        return like(next(iter(values.values())), designs[0].matrix.reshape(1, -1, *[1] * len(self.argument.dims)))

    def start(self, guesses: Values, designs: list[Design]) -> Values:
        return {}


def link_for(argument: Parameter, coords: Coords, codings: Any) -> Link:
    if argument.formula is not None:
        return argument.formula.link(argument, coords, codings)
    if isinstance(argument.prior, Hierarchical):
        return _HierarchicalLink(argument)
    return ByStep(argument) if is_by_step(argument) else Link(argument)


def is_by_step(argument: Parameter) -> bool:
    return argument.name == "A" and argument.is_fixed and len(argument.given_shape) > 2
