"""Family: the distribution of an observation in each state."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import bounded_log_prob, isolated, support_of, unvalidated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.emitters import Emitter
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, as_tensors, picked, row_sums
from ppl_hmm.model.blocks import conditional_block
from ppl_hmm.model.blocks.block import Block, Given
from ppl_hmm.model.families import generic
from ppl_hmm.model.observations import Column, Observations, Sample
from ppl_hmm.model.parameters import Immutable, Parameter
from ppl_hmm.model.scales import residuals_of, resolution_of
from ppl_hmm.model.values import Support

# Two expectations at some values, under a distribution or, for None, under a point mass at zero.
Measure = Callable[[Distribution | None, Tensor], Tensor]


class Family(Immutable):
    """The distribution of an observation in each state. Subclass it to add one of your own.

    `distribution` is all that a subclass needs: its arguments are the family's parameters, each one number a state,
    which users give as values, priors, `Shared` or a `Formula`. With `priors`, `statistics` and `conditional` as well,
    EM and Gibbs update them in closed form.

    >>> import ppl_hmm as ph, pyro.distributions as dist
    >>> class Laplace(ph.Family):
    ...     def distribution(self, loc, scale):
    ...         return dist.Laplace(loc, scale)
    >>> list(ph.HMM(2, emission=Laplace(scale=1)).parameters)
    ['pi', 'A', 'loc', 'scale']

    The other methods have defaults, which the built-in families replace by quicker ones. A family is repeated over
    `depth` dimensions: the state, and inside a mixture the component too. `arguments` hold each parameter as
    (draws, 1 or rows, those dimensions, ...), and `numbers` are (rows, ...), with NaN where a value is missing.
    """

    parameters: dict[str, Parameter]

    priors: ClassVar[Mapping[str, Distribution]] = {}  # the default of each parameter, if the data are not to set it
    supports: ClassVar[Mapping[str, Support]] = {}  # of each, where neither its prior nor the distribution tells
    event_dim: ClassVar[int] = 0  # 1 where a step holds several values
    is_additive: ClassVar[bool] = False  # whether it is its `loc` plus noise that does not depend on that
    size: ClassVar[int | None] = None  # of its vectors

    def __init__(self, *values: Any, **named: Any) -> None:
        names = list(inspect.signature(self.distribution).parameters)
        if len(values) > len(names) or not named.keys() <= set(names[len(values) :]):
            raise TypeError(f"{self.title()}: expected the parameters {names}, each at most once, got {list(named)}.")
        given, parameters = dict(zip(names, values)) | named, {}
        for name in names:
            support = self.supports.get(name) or (
                name in self.priors and generic.support_named(self.priors[name].support)
            )
            support = support or generic.probed_support(self.distribution, names, name)
            parameters[name] = Parameter(name, support, ("state",)).given(given.get(name))
        self._set(parameters=parameters)

    # What a subclass defines.

    def distribution(self, *values: Any, **named: Any) -> Distribution:
        """A torch or Pyro distribution, from tensors of the parameters."""
        raise NotImplementedError(f"{self.title()}: give the class a method distribution(self, parameters...).")

    def statistics(self, y: np.ndarray, weights: np.ndarray) -> Any:
        """Sufficient statistics, each (K,), of the values `y` (steps,) under `weights` (steps, K). They must add up."""
        raise NotImplementedError

    def conditional(self, name: str, prior: Any, statistics: Tensor, values: dict[str, Tensor]) -> Distribution:
        """A parameter's distribution given its prior, the statistics and the others' `values`, each (K,)."""
        raise NotImplementedError

    # Its parameters and their names.

    def __getattr__(self, name: str) -> Any:
        """A parameter's formula or values, else its prior, else None."""
        if (parameter := vars(self).get("parameters", {}).get(name)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return parameter.as_given()

    def title(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'; '.join(map(str, self.parameters.values()))})"

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        """Its parameters by their full names, when it is repeated over the `lead` dimensions."""
        return {name: parameter.over(lead) for name, parameter in self.parameters.items()}

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        """With the values and priors of these sites."""
        return self._with(parameters={k: p.holding(sites[k]) if k in sites else p for k, p in self.parameters.items()})

    def dimensions(self) -> Coords:
        """The names along its own dimensions, as far as they are known."""
        return {}

    def with_coords(self, coords: Coords) -> Self:
        """With the names that it had when its parameters were learned."""
        return self

    def sized_by(self, steps: Steps | None) -> Self:
        """With the symbols or dimensions that it lacks taken from the data."""
        return self

    # What it observes.

    @cached_property
    def _example(self) -> Distribution:
        return generic.example_of(self.distribution, self.parameters, self.size)

    @cached_property
    def is_discrete(self) -> bool:
        return support_of(self._example).is_discrete

    def column_kinds(self) -> list[Column]:
        """What each of a step's values is."""
        is_angle = any(parameter.support == "angle" for parameter in self.parameters.values())
        column = Column(is_discrete=self.is_discrete, is_angle=is_angle, has_margin=not self.event_dim)
        return [column] * ((self.size or 0) if self.event_dim else 1)

    def columns_in(self, steps: Steps) -> dict[Any, np.ndarray]:
        """The observed columns as given, by name and in its own order. A lone one with no name is under None."""
        values = steps.values.reshape(len(steps.values), -1)
        found = dict(zip(steps.columns or (range(values.shape[1]) if self.event_dim else [None]), values.T))
        names = [kind.name for kind in self.column_kinds()] if self.event_dim and steps.columns else []
        return {name: found[name] for name in names} if set(names) == found.keys() else found

    def observe(self, steps: Steps) -> Observations:
        """The data as numbers, checked."""
        numbers = as_numbers(steps.values, "data", steps.where)
        generic.refuse_partly_missing(numbers, steps, self.title())
        if self.column_kinds()[0].is_angle:
            generic.refuse_degrees(numbers, steps)
        expected = f"{self.title()}, {support_of(self._example)}"
        generic.refuse_illegal(numbers, generic.are_legal(numbers, self._example), steps, expected)
        return Observations(numbers)

    def check(self, observations: Observations, designs: Any, steps: Steps) -> None:
        """Refuse values that their covariates rule out."""

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        """Numbers, none missing, as a user would give them."""
        return numbers.astype(np.int64, copy=False) if self.is_discrete else numbers

    def recorded(self, numbers: np.ndarray) -> np.ndarray:
        """A copy of numbers (..., steps, *event) for ArviZ. A symbol that is no number is given by its place."""
        recorded = np.array(numbers, float)
        columns = np.moveaxis(recorded, -1, 0) if self.event_dim else [recorded]
        for column, kind in zip(columns, self.column_kinds()):
            if kind.symbols and kind.symbols.array.dtype.kind in "if":
                column[...] = np.append(kind.symbols.array, np.nan)[np.nan_to_num(column, nan=-1).astype(np.int64)]
        return (
            recorded.astype(np.int64)
            if self.is_discrete and (recorded == recorded.round().clip(-(2**62), 2**62)).all()
            else recorded
        )

    # Its arithmetic.

    def takes_columns(self, rows: np.ndarray) -> bool:
        """Whether it can be given such `rows` of several columns, with parameters for each: to score them where those
        are the same at every step, and for its default priors, its guess and its block."""
        return False

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        """Log densities (draws, rows, ...), zero where nothing was seen. Tensors give a tensor, with its gradient."""
        return in_torch(lambda values: log_probs_under(self.distribution(**values), numbers, depth), arguments)

    def emitter(self, arguments: Values, observations: Observations) -> Emitter | None:
        """A kernel's own way to score the data at one draw, in place of a table of `log_probs`, if there is one."""
        return None

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        """(draws, rows, ...): the mean of its first value."""
        return in_torch(lambda values: self.distribution(**values).mean[(..., *[0] * self.event_dim)], arguments)

    def measured(self, arguments: dict[str, Tensor], numbers: Tensor, measure: Measure) -> Tensor:
        """A measure of each value's margin. `numbers` have a dimension of one for each that it is repeated over."""
        return measure(self.distribution(**arguments), numbers)

    def kept_from(self, columns: Iterable[np.ndarray]) -> Values:
        """Further `arguments` for `sample`: what a replicate keeps of the observed columns that it stands for."""
        return {}

    def sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        """Numbers, one for each thing that is picked."""
        if self.defines("quick_sample"):
            return self.quick_sample(arguments, pick, rng)
        with isolated(int(rng.integers(2**63))), unvalidated():
            values = as_tensors({name: picked(arguments[name], pick) for name in self.parameters})
            return as_numpy(self.distribution(**values).sample())

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        """The same without torch."""
        raise NotImplementedError

    @classmethod
    def defines(cls, shortcut: str) -> bool:
        """Whether it has this method for its own distribution. A subclass with another inherits no shortcut."""
        for kind in cls.__mro__:
            if shortcut in vars(kind) or "distribution" in vars(kind):
                return shortcut in vars(kind) and kind is not Family
        return False

    # How it is learned, when `count` copies of it share the data.

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        """By argument. Without a sample, only those that do not depend on the data."""
        if sample is None or self.priors.keys() >= self.parameters.keys():
            return dict(self.priors)
        if not sample.is_seen.any():
            raise ValueError(f"data: nothing is observed by {self.title()}, so give its priors yourself.")
        return generic.Pooled(self.distribution, self.parameters, self.size).default_priors(sample) | dict(self.priors)

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        """For each column, the width that its repeated values stand for, where its default priors need that; or 0."""
        is_guarded = self.priors.keys() >= {name for name, p in self.parameters.items() if not p.is_fixed}
        if self.is_discrete or self.event_dim or is_guarded:
            return [0.0] * len(self.column_kinds())
        return [resolution_of(sample.numbers, residuals_of(sample.numbers, None), count)]

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        """Starting arguments (starts, count, ...), from weights (starts, count, steps) that sum to one."""
        sample, weights = seen_in(sample, weights)
        pooled = generic.Pooled(self.distribution, self.parameters, self.size)
        return pooled.guess(sample.numbers, weights) if len(sample.numbers) else {}

    def block(self, given: Given) -> Block:
        """How EM and Gibbs update it."""
        if self.defines("conditional") and conditional_block.is_conjugate(given, dict(self.priors)):
            return conditional_block.ConditionalBlock(self, given)
        return Block(self.log_probs, given)


def check_family(argument: str, given: Any, *, scalar: bool = False) -> Family:
    if not isinstance(given, Family):
        remedy = "ph.Emission makes one of a distribution's class. One with its values belongs in ph.hidden_chain."
        if isinstance(given, type) and issubclass(given, Family):
            remedy = f"Add (), as in ph.{given.__name__}()."
        raise TypeError(
            f"{argument}: expected a family, such as ph.Categorical() or ph.Poisson(), got {given!r:.80}. {remedy}"
        )
    if scalar and given.event_dim:
        raise ValueError(f"{argument}: expected a family of one value a step, got {type(given).__name__}.")
    return given


def in_torch(function: Callable[[dict[str, Tensor]], Tensor], arguments: Arrays) -> Array:
    """Apply a function of tensors to arrays or tensors."""
    if torch.is_tensor(next(iter(arguments.values()))):
        return function(arguments)
    with unvalidated(), serial_torch(), torch.no_grad():
        return as_numpy(function(as_tensors(arguments)))


def log_probs_under(distribution: Distribution, numbers: np.ndarray, depth: int) -> Tensor:
    """Zero where a step is missing. A value that was seen stands in there, or the gradient would be NaN."""
    seen, apart, batch = ~np.isnan(row_sums(numbers)), (len(numbers), *[1] * depth), distribution.batch_shape
    if not seen.any():
        return torch.zeros((batch[0], len(numbers), *batch[2:]), dtype=torch.float64)
    filled = numbers if seen.all() else numbers[np.where(seen, np.arange(len(seen)), seen.argmax())]
    logs = bounded_log_prob(distribution, torch.tensor(filled).double().reshape(*apart, *numbers.shape[1:]))
    return logs if seen.all() else torch.where(torch.tensor(seen).reshape(apart), logs, 0.0)


def seen_in(sample: Sample, weights: np.ndarray) -> tuple[Sample, np.ndarray]:
    """The steps that hold a value, with any others of theirs filled in; and their weights, which again sum to one."""
    if not (missing := np.isnan(sample.numbers)).any():
        return sample, weights
    is_seen, filling = sample.is_seen, np.nansum(sample.numbers, 0) / np.maximum((~missing).sum(0), 1)
    weights = weights[..., is_seen] + 1e-300
    filled = sample._replace(numbers=np.where(missing, filling, sample.numbers))
    return filled.take(is_seen), weights / weights.sum(-1, keepdims=True)
