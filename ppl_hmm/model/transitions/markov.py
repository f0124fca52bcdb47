"""Markov transitions, and what any other kind of transitions provides."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.distributions import Distribution

from ppl_hmm.kernels.transitions import SQUARE
from ppl_hmm.model.arrays import Array, Arrays, Coords, Values, library_of
from ppl_hmm.model.default_priors import default_transitions
from ppl_hmm.model.links import Designs, Link, link_for
from ppl_hmm.model.parameters import Immutable, Parameter
from ppl_hmm.model.transitions.stationary import recurrent_states, stationary

TRUNCATION_ERROR = 1e-9  # in the log-likelihood, from a state space that is cut short


class StateSpace:
    """The states that the kernels run on. Here they are the model's own; other transitions may expand them.

    `arguments` are those of the transitions, each (draws, 1 or rows, ...).
    """

    owners: np.ndarray | None = None  # the model's state behind each of the chain's, if they differ
    targets = SQUARE  # (size, K): `after` as a table, if they differ
    silent: np.ndarray | None = None  # which states emit nothing, if any
    reach = 0  # how far it follows a stay, if it does

    def __init__(self, states: int) -> None:
        self.states = self.size = states

    def initial(self, pi: Array) -> Array:
        return pi

    def matrices(self, arguments: Arrays, designs: Designs) -> Array:
        """(draws, rows, size, K): from each place in this space, the probabilities of the states a step later."""
        return arguments["A"]

    def after(self, places: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Where a step into these states leads from these places."""
        return states

    def marginal(self, table: np.ndarray, add: Any = np.add) -> np.ndarray:
        """A table (..., size), added up into (..., K)."""
        if self.owners is None:
            return table
        return np.stack([add.reduce(table[..., self.owners == state], -1) for state in range(self.states)], -1)

    def path(self, places: np.ndarray) -> np.ndarray:
        return places if self.owners is None else self.owners[places]


Reported = dict[str, tuple[tuple[str, ...], np.ndarray]]  # by name: its dimensions, and its values (draws, rows, ...)
LogLikelihoods = Callable[[StateSpace], np.ndarray]  # (draws, sequences)


class Markov(Immutable):
    """`A[i, j]` is the probability of a transition from state i to state j."""

    A: Parameter
    count: int  # of the states

    has_counts = True  # whether the counts of transitions between the model's states are all that the data tell of it

    is_continuous = False  # whether the steps may come at any times
    lag = 0  # how many steps before the one that it leads into a transition reads its covariates
    exact: Any = ()  # the states whose entry is recorded at its own time

    def __init__(self, A: Parameter, count: int) -> None:
        self._set(A=A, count=count)

    def arguments(self) -> dict[str, Parameter]:
        return {self.A.name: self.A}

    def as_given(self) -> Any:
        return self.A.as_given()

    def link_of(self, argument: Parameter, coords: Coords, codings: Any) -> Link:
        return link_for(argument, coords, codings)

    def derived(self, values: Mapping[str, np.ndarray]) -> Values:
        """Its sites as results show them, where that differs."""
        return {}

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        return self._with(A=self.A.holding(sites[self.A.name])) if self.A.name in sites else self

    def families(self) -> dict[str, Any]:
        """Any that it is made of, by their roles."""
        return {}

    def dimensions(self) -> Coords:
        return {}

    def with_coords(self, coords: Coords) -> Self:
        return self

    @cached_property
    def allowed(self) -> np.ndarray:
        """Which transitions (K, K) can happen."""
        values = np.ones(()) if self.A.values is None else self.A.values
        return np.broadcast_to((values != 0).any(tuple(range(values.ndim - 2))), (self.count, self.count))

    @cached_property
    def is_absorbing(self) -> np.ndarray:
        return ~(self.allowed & ~np.eye(self.count, dtype=bool)).any(1)

    @property
    def is_exact(self) -> np.ndarray:
        return np.zeros(self.count, bool)

    @cached_property
    def recurrent(self) -> np.ndarray:
        return recurrent_states(self.allowed)

    def state_space(self, reach: int = 0, is_stationary: bool = False) -> StateSpace:
        return StateSpace(self.count)

    def reach_for(self, arguments: Values, longest: int, left: float) -> int:
        """How far stays must be followed to leave at most this share of them, in a sequence of `longest` steps."""
        return 0

    def mean_dwell(self, arguments: Arrays) -> Array:
        """(draws, rows, K): the mean steps from one use of `A` to the next."""
        return library_of(moves := self.between_states(arguments)).ones_like(moves[..., 0])

    def stationary(self, arguments: Arrays) -> Array:
        """(draws, rows, K): the long-run share of the steps in each state."""
        return stationary(self.between_states(arguments), self.recurrent)

    def between_states(self, arguments: Arrays) -> Array:
        """(draws, rows, K, K): off the diagonal, how much leaves each state for each other in a `mean_dwell`."""
        return arguments["A"]

    def reported(self, arguments: Values, gap: float | None = None) -> Reported:
        """What people report of it. A chain whose long run depends on its start has no `stationary`."""
        if gap is not None:
            raise ValueError("gap: this chain moves a step at a time. Leave it out, or use A=ph.ContinuousTime().")
        return {"A": (("state", "to_state"), arguments["A"])} | self._long_run(arguments)

    @np.errstate(divide="ignore")
    def _long_run(self, arguments: Values) -> Reported:
        leaving = (self.between_states(arguments) * (1 - np.eye(self.count))).sum(-1)  # 1 - A[i, i] loses rare exits
        found: Reported = {"mean_stay": (("state",), self.mean_dwell(arguments) / leaving)}
        with suppress(ValueError):
            found = {"stationary": (("state",), self.stationary(arguments))} | found
        return found

    def default_priors(self, longest: int | None) -> dict[str, Distribution]:
        """By argument, for data whose longest sequence has so many steps, if there are data."""
        prior = default_transitions(self.allowed)
        return {
            "A": type(prior)(prior.concentration.new_full((self.count,), 1 / self.count)) if self.A.shared else prior
        }

    def guess(self, stays: np.ndarray, longest: int, rng: np.random.Generator) -> Values:
        """Starting arguments (starts, ...), from each start's extra chance of staying. Below 0, staying is rare."""
        stays, eye = stays[:, None, None], np.eye(self.count)
        transitions = rng.dirichlet(np.ones(self.count), (len(stays), self.count)) + 0.02 / self.count
        probs = np.where(stays < 0, transitions * (1 - 0.9 * eye), (1 - stays) * transitions)
        return self.guess_from(probs + np.maximum(stays, 0) * eye)

    def guess_from(self, probs: np.ndarray) -> Values:
        """Starting arguments under which one step follows another about so (starts, K, K)."""
        return {"A": probs}
