"""What an emission family provides."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.running import bounded_log_prob
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.emitters import Codes
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Coords, Part, Tensors
from ppl_hmm.model.priors import Added, Use

Values = dict[str, np.ndarray]
Rows = slice | np.ndarray
EVERY = slice(None)
Observations = Any  # one of the tuples in kernels/conjugate.py


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Family(Part):
    """The distribution of an observation in each state, with its parameters' priors and their updates.

    Arrays of values have the state as their first dimension, after any dimensions of draws or starts.
    """

    parameters: dict[str, Parameter]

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
        changed = {new.name: new for new in parameters if new is not self.parameters.get(new.name)}
        return self._with(parameters=self.parameters | changed) if changed else self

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

    def observe(self, steps: Steps) -> Observations:
        raise NotImplementedError

    def numbers(self, observations: Observations, rows: Rows = EVERY) -> np.ndarray:
        """The observations as its distribution takes them, with NaN where they are missing."""
        raise NotImplementedError

    def from_numbers(self, numbers: np.ndarray) -> Observations:
        return self.observe(Steps(numbers, np.array([0, len(numbers)]), False))

    def default_priors(self, observations: Observations, states: int) -> dict[str, Distribution]:
        raise NotImplementedError

    def prior_counts(self, observations: Observations, states: int, use: Use) -> Added:
        """Defaults stand in for the priors that it lacks. To build them as distributions would outlast a short fit."""
        raise NotImplementedError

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

    # As a part of a structured HMM.

    @property
    def is_plain(self) -> bool:
        return all(parameter.is_plain for parameter in self.parameters.values())

    def plain_at(self, values: Values) -> "Family | None":
        """The same at these values (K, ...), if the kernels can then score it themselves."""
        return self.fixed_at(values)

    def arguments(self, lead: tuple[str, ...]) -> dict[str, Parameter]:
        return {name: parameter.over(lead) for name, parameter in self.parameters.items()}

    def dimensions(self) -> Coords:
        return self.coords() if self.shapes(1) else {}

    def read(self, steps: Steps) -> np.ndarray:
        return self.numbers(self.observe(steps))

    def priors_for(self, steps: Steps, count: int) -> dict[str, Distribution]:
        return self.default_priors(self.observe(steps), count)

    def start(self, numbers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        missing = np.isnan(numbers)
        if not (seen := ~missing.reshape(len(numbers), -1).all(1)).any():
            return {}
        sample = np.where(missing, np.nansum(numbers, 0) / np.maximum((~missing).sum(0), 1), numbers)[seen]
        found = self.guess(sample, weights[..., seen] / weights[..., seen].sum(-1, keepdims=True), rng)
        return {name: value for name, value in found.items() if name in self.parameters}

    def scores(self, values: Tensors, numbers: np.ndarray, depth: int) -> Tensor:
        return scores_under(self.distribution(**values), numbers, depth)

    def sample(self, values: Tensors) -> Tensor:
        return self.distribution(**values).sample().double()

    def mean(self, values: Tensors, depth: int) -> Tensor:
        distribution = self.distribution(**values)
        if isinstance(distribution, torch.distributions.Categorical):
            return (distribution.probs * torch.arange(distribution.param_shape[-1])).sum(-1)
        return distribution.mean[(..., *[0] * self.event_dim)]


def steps_by_state(path: np.ndarray, states: int) -> list[np.ndarray]:
    """In one sort, which for narrow integers takes linear time however many states there are."""
    order, ends = path.astype(np.min_scalar_type(states)).argsort(kind="stable"), np.bincount(path, minlength=states)
    return [order[start:stop] for start, stop in pairwise([0, *ends.cumsum().tolist()])]


def row_sums(numbers: np.ndarray) -> np.ndarray:
    """NumPy's `sum(1)` and `any(1)` are ten times slower over short rows."""
    return np.einsum("ij->i", numbers.reshape(len(numbers), -1))


def scores_under(distribution: Distribution, numbers: np.ndarray, depth: int) -> Tensor:
    """Zero where a step is missing. A value that was seen stands in there, or the gradient would be NaN."""
    seen, apart = ~np.isnan(row_sums(numbers)), (len(numbers), *[1] * depth)
    if not seen.any():
        return torch.zeros((len(numbers), *distribution.batch_shape[1:]), dtype=torch.float64)
    filled = numbers if seen.all() else numbers[np.where(seen, np.arange(len(seen)), seen.argmax())]
    logs = bounded_log_prob(distribution, torch.tensor(filled).double().reshape(*apart, *numbers.shape[1:]))
    return logs if seen.all() else torch.where(torch.tensor(seen).reshape(apart), logs, 0.0)


def decoded(codes: Codes, values: np.ndarray, rows: Rows) -> np.ndarray:
    """A missing step's code is one past the `values`, or at full width -1."""
    return np.append(values, np.nan)[codes.memory.view(f"{'ui'[codes.size == 8]}{codes.size}")[rows]]
