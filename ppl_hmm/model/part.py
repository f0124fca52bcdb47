"""What a structured HMM asks of its emission or its durations, whether one family or several put together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.parameters import Immutable, Parameter

Values = dict[str, np.ndarray]
Tensors = dict[str, Tensor]
Coords = dict[str, list[Any]]


def library_of(array: Any) -> tuple[Any, Callable[[np.ndarray], Any]]:
    """NumPy or torch, and what makes one of its arrays from NumPy's."""
    return (np, np.asarray) if isinstance(array, np.ndarray) else (torch, torch.tensor)


def as_tensors(values: Values) -> Tensors:
    return {name: torch.from_numpy(np.array(value)) for name, value in values.items()}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Part(Immutable):
    """It is repeated over some `lead` dimensions: the state, and inside a mixture the component too.

    `values` hold each of its arguments as (1 or steps, *lead, ...). `numbers` are the observations as floats
    (steps, ...), with NaN where they are missing.
    """

    event_dim: ClassVar[int] = 0
    is_discrete: ClassVar[bool] = False

    @property
    def is_plain(self) -> bool:
        """Whether the kernels can score and update it themselves."""
        return False

    def title(self) -> str:
        return type(self).__name__

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        """By their full names."""
        raise NotImplementedError

    def dimensions(self) -> Coords:
        """The names along its own dimensions, as far as they are known."""
        raise NotImplementedError

    def with_coords(self, coords: Coords) -> Self:
        """With the names that it had when its parameters were learned."""
        return self

    def adapted(self, steps: Steps | None) -> Self:
        """With the symbols or dimensions that it lacks taken from the data."""
        return self

    def columns_in(self, steps: Steps) -> dict[Any, np.ndarray]:
        """The observed columns as they were given, by name. A lone one with no name is under None."""
        values = steps.values.reshape(len(steps.values), -1)
        return dict(zip(steps.columns or (range(values.shape[1]) if self.event_dim else [None]), values.T))

    def read(self, steps: Steps) -> np.ndarray:
        """The `numbers`, checked."""
        raise NotImplementedError

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        """Numbers, none missing, as a user would give them."""
        return numbers.astype(np.int64) if self.is_discrete else numbers

    def priors_for(self, steps: Steps, count: int) -> dict[str, Distribution]:
        """Default priors, when `count` copies of it share these data."""
        raise NotImplementedError

    def start(self, numbers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        """Starting values (starts, copies, ...), from a weight (starts, copies, len(numbers)) on each step."""
        raise NotImplementedError

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        """Log densities (steps, *lead), zero where nothing was seen. `depth` counts the lead dimensions."""
        raise NotImplementedError

    def kept_from(self, columns: list[np.ndarray]) -> Values:
        """Further `values` for `sample`: what a replicate keeps of the observed columns that it stands for."""
        return {}

    def sample(self, values: Tensors) -> Tensor:
        """Numbers (rows, *lead, ...), drawn by torch's generator."""
        raise NotImplementedError

    def mean(self, values: Tensors, depth: int) -> Tensor:
        """(rows, *lead): the mean of its first number."""
        raise NotImplementedError


def check_part(argument: str, given: Any, *, scalar: bool = False) -> Part:
    if not isinstance(given, Part):
        remedy = "ph.Emission makes one of a distribution's class. One with its values belongs in ph.hidden_chain."
        if isinstance(given, type) and issubclass(given, Part):
            remedy = f"Add (), as in ph.{given.__name__}()."
        raise TypeError(
            f"{argument}: expected a family, such as ph.Categorical() or ph.Poisson(), got {given!r:.80}. {remedy}"
        )
    if scalar and given.event_dim:
        raise ValueError(f"{argument}: expected a family of one value a step, got {type(given).__name__}.")
    return given
