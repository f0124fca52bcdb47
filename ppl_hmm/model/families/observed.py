"""States that are seen as they are."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet, is_blank
from ppl_hmm.model.arrays import Array, Arrays, Pick, Values, log
from ppl_hmm.model.families.counted import coded
from ppl_hmm.model.families.family import Family, Measure
from ppl_hmm.model.observations import Column, Observations, Sample


class Observed(Family):
    """The observation is the state's name. `censored` maps each further code to the states that it stands for.

    >>> Observed(censored={"alive": ["well", "ill"]})
    Observed(censored={'alive': ['well', 'ill']})
    """

    censored: dict[Any, list[Any]]
    is_discrete = True

    def __init__(self, censored: Mapping[Any, Iterable[Any]] | None = None) -> None:
        censored = {} if censored is None else censored
        if not isinstance(censored, Mapping) or any(
            isinstance(own, str) or not isinstance(own, Iterable) for own in censored.values()
        ):
            raise TypeError(f"censored: expected lists of states by code, as in {{99: [1, 2]}}, got {censored!r:.80}.")
        self._set(parameters={}, censored={code: list(own) for code, own in censored.items()}, _known=None)

    def of_states(self, states: Alphabet) -> Self:
        rows = list(np.eye(len(states), dtype=bool))
        for code, names in self.censored.items():
            if None in (numbers := [states.number_of(name) for name in names]) or not names:
                raise ValueError(f"censored[{code!r}]: expected some of the states {states}, got {names!r:.200}.")
            rows.append(np.array([state in numbers for state in range(len(states))]))
        symbols = Alphabet.declared("censored, with the states", [*states, *self.censored])
        return self._with(_known=(symbols, np.array([*rows, np.ones(len(states), bool)])))

    def __repr__(self) -> str:
        return f"Observed({f'censored={self.censored!r}' * bool(self.censored)})"

    @property
    def _symbols(self) -> Alphabet:
        if self._known is None:
            raise ValueError(
                "emission: Observed must be the whole emission. Beside other columns, give the states that were seen "
                "as Sequences(labels=...)."
            )
        return self._known[0]

    @property
    def _allows(self) -> np.ndarray:
        """(symbols + 1, K). The last row is a missing step's."""
        return self._known[1]

    def column_kinds(self) -> list[Column]:
        return [Column(symbols=self._symbols, is_discrete=True)]

    def observe(self, steps: Steps) -> Observations:
        codes, symbols = self._symbols.coded(steps.values, steps.where, unknown_is_missing=True)
        observations = coded(codes, np.where(symbols < len(self._symbols), symbols, np.nan))
        unread = np.flatnonzero(np.isnan(observations.numbers()))
        for step in unread[~is_blank(steps.values[unread])][:1]:
            raise ValueError(
                f"data, {steps.where(step)}: {steps.values[step : step + 1].tolist()[0]!r:.60} is not one of the "
                f"states and codes {self._symbols}. Name the states as the data do, with HMM([...]), or say what it "
                "means with Observed(censored={code: [states]})."
            )
        return observations

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return self._symbols.array[numbers.astype(np.int64, copy=False)]

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        return log(1.0 * self._allows)[None, np.nan_to_num(numbers, nan=-1).astype(np.int64)]

    def expectation(self, arguments: Arrays, depth: int) -> Array:
        return np.arange(self._allows.shape[1], dtype=float)[None, None]

    def measured(self, arguments: dict[str, Tensor], numbers: Tensor, measure: Measure) -> Tensor:
        """A censored step may lie anywhere in the distribution."""
        count = self._allows.shape[1]
        found = measure(dist.Categorical(torch.eye(count)[None]), numbers.clamp(max=count - 1))
        return torch.where(numbers < count, found, torch.arange(2.0).reshape(2, *[1] * numbers.dim()))

    def sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        return np.array(pick[-1])

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        return {}

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        return {}
