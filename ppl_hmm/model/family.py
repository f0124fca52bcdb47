"""What an emission family provides."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.emitters import Codes
from ppl_hmm.model.parameters import Immutable, Parameter
from ppl_hmm.model.priors import Added, Use

Values = dict[str, np.ndarray]
Rows = slice | np.ndarray
EVERY = slice(None)
Observations = Any  # one of the tuples in kernels/conjugate.py


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Family(Immutable):
    """The distribution of an observation in each state, with its parameters' priors and their updates.

    Arrays of values have the state as their first dimension, after any dimensions of draws or starts.
    """

    parameters: dict[str, Parameter]
    event_dim: ClassVar[int] = 0

    def __getattr__(self, name: str) -> Any:
        """A parameter's fixed values, else its prior, else None."""
        if (parameter := vars(self).get("parameters", {}).get(name)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return parameter.prior if parameter.values is None else parameter.values

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'; '.join(self.describe())})"

    def describe(self) -> list[str]:
        return [str(parameter) for parameter in self.parameters.values()]

    def with_parameters(self, *parameters: Parameter) -> Self:
        return self._with(parameters=self.parameters | {parameter.name: parameter for parameter in parameters})

    def in_own_terms(self, values: dict[str, Any]) -> dict[str, Any]:
        """Values under the names of its own parameters, where there is another way to give one."""
        return values

    def fixed_at(self, values: dict[str, Any]) -> Self:
        values = self.in_own_terms(values)
        for stray in values.keys() - self.parameters.keys():
            raise ValueError(
                f"params: this model has the parameters {['pi', 'A', *self.parameters]}, but not {stray!r}."
            )
        return self.with_parameters(*[self.parameters[name].given(value) for name, value in values.items()])

    @classmethod
    def of(cls, distribution: Distribution) -> Self | None:
        """The family, with fixed parameters, of a distribution that belongs to it and has batch shape (K,)."""
        return None

    def shapes(self, states: int) -> dict[str, tuple[int, ...]] | None:
        """Each parameter's shape, or None if only the data can tell."""
        return dict.fromkeys(self.parameters, (states,))

    def coords(self) -> dict[str, list[Any]]:
        """The names along its parameters' dimensions."""
        return {}

    def with_coords(self, coords: dict[str, list[Any]]) -> Self:
        """With the names that it had when its parameters were learned."""
        return self

    def adapted(self, steps: Steps | None) -> Self:
        """With the symbols or dimensions that it lacks taken from the data."""
        return self

    def observe(self, steps: Steps) -> Observations:
        raise NotImplementedError

    def numbers(self, observations: Observations, rows: Rows = EVERY) -> np.ndarray:
        """The observations as its distribution takes them, with NaN where they are missing."""
        raise NotImplementedError

    def default_priors(self, observations: Observations, states: int) -> dict[str, Distribution]:
        raise NotImplementedError

    def prior_counts(self, observations: Observations, states: int, use: Use) -> Added:
        raise NotImplementedError

    def statistics(self, observations: Observations) -> int:
        """How many numbers its emitter tallies for each state."""
        return observations.codes.limit + 1

    def guess(self, sample: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        """Starting values from some `numbers`, none missing, and a weight (starts, K, len(sample)) for each."""
        raise NotImplementedError

    def pack(self, values: Values) -> np.ndarray:
        """Values as their columns of theta, (..., K, columns)."""
        raise NotImplementedError

    def unpack(self, columns: np.ndarray) -> Values:
        raise NotImplementedError

    def features(self, values: Values) -> np.ndarray:
        """(..., K, features) by which states are told apart. The first is the mean, which puts them in order."""
        raise NotImplementedError

    def distribution(self, **values: Tensor) -> Distribution:
        raise NotImplementedError

    def draw(self, values: Values, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An observation from each state of a path, as a user would give it."""
        raise NotImplementedError


def decoded(codes: Codes, values: np.ndarray, rows: Rows) -> np.ndarray:
    return np.append(values, np.nan).take(codes.memory.view(f"u{codes.size}")[rows])
