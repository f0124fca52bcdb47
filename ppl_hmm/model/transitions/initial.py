"""The distribution of the state that emits the first observation."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from ppl_hmm.model.arrays import Array, Arrays
from ppl_hmm.model.parameters import Immutable, Parameter
from ppl_hmm.model.transitions.markov import Markov


class Initial(Immutable):
    """A distribution `pi` of its own."""

    pi: Parameter | None

    is_stationary = is_conditional = False

    def __init__(self, pi: Parameter | None = None) -> None:
        self._set(pi=pi)

    def arguments(self) -> dict[str, Parameter]:
        return {} if self.pi is None else {"pi": self.pi}

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        return self._with(pi=self.pi.holding(sites["pi"])) if self.pi and "pi" in sites else self

    def reads(self, transitions: Markov) -> list[str]:
        """The arguments that it takes from each sequence's first row."""
        return ["pi"]

    def probabilities(self, arguments: Arrays, transitions: Markov) -> Array:
        """(draws, 1 or sequences, K)."""
        return arguments["pi"]

    def recurrent(self, transitions: Markov) -> np.ndarray:
        """The numbers of the states over which it follows from the transitions, if it does."""
        return np.zeros(0, np.int64)


class Stationary(Initial):
    """The transitions' long-run distribution."""

    is_stationary = True

    def reads(self, transitions: Markov) -> list[str]:
        return list(transitions.arguments())

    def probabilities(self, arguments: Arrays, transitions: Markov) -> Array:
        return transitions.stationary(arguments)

    def recurrent(self, transitions: Markov) -> np.ndarray:
        return np.flatnonzero(transitions.recurrent)


class Conditional(Initial):
    """The likelihood is given each sequence's first observation, at which the states are equally likely beforehand.

    The layout drops that observation, and tables.py starts the chain from what it tells of the state.
    """

    is_conditional = True

    def reads(self, transitions: Markov) -> list[str]:
        return []

    def probabilities(self, arguments: Arrays, transitions: Markov) -> Array:
        """With no observation to go by, a simulation starts in any state that it can leave."""
        weights = 1.0 * (~transitions.is_absorbing | transitions.is_absorbing.all())
        return (weights / weights.sum())[None, None]
