"""Transitions in continuous time: over a gap dt the chain moves by expm(Q dt)."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch.distributions import Distribution

from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.model.arrays import Array, Arrays, Coords, Values, library_of, like
from ppl_hmm.model.links import Designs, Link
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import BetaPrime
from ppl_hmm.model.transitions.markov import Markov, Reported, StateSpace
from ppl_hmm.model.transitions.rate_regression import RateRegression
from ppl_hmm.tape.exponential import exponentials

MOST_STATES = 128  # the work of a gap grows as their cube, and that of a set of rates as their fourth power

# What the row at the end of a gap says of the exactly timed states, if it names none: that it is in none, or nothing.
IN_NONE, NOT_RECORDED = -1, -2


class ContinuousTime(Markov):
    """Transitions at any times: `HMM(states, A=ContinuousTime(Q))`, on `Sequences(frame, by=..., time=...)`.

    `Q[i, j]` is the rate of moving from i to j: a value, None if it is free, or 0 if it is forbidden. `Q` may also be a
    prior, a log-linear `Formula`, or `Partial(values, either)`. The row at the start of a gap drives a formula.
    `exact` lists the states, such as death, whose entry is always recorded at its own time, or is "all".

    >>> import pandas as pd, ppl_hmm as ph
    >>> model = ph.HMM(["well", "ill"], [1, 0], ContinuousTime([[0, 0.5], [0, 0]]), ph.Observed())
    >>> visits = ph.Sequences(pd.DataFrame({"year": [0, 0.4, 3], "state": "well"}), time="year")
    >>> round(ph.log_likelihood(model, visits), 9)
    -1.5
    """

    exact: Any  # as given, and then the states' names
    _is_exact: np.ndarray
    typical_gap: float  # of the data, which is the unit of the default priors and the starts
    has_counts, is_continuous, lag = False, True, 1

    def __init__(self, Q: Any = None, *, exact: Any = ()) -> None:
        if (rates := Parameter("Q", "rates", ("state", "to_state")).given(Q)).shared:
            raise ValueError("Q: it cannot be Shared. For one effect on every move, write Formula('shared(x)').")
        is_several = isinstance(exact, Iterable) and not isinstance(exact, str)
        self._set(A=rates, exact=tuple(exact) if is_several else exact, typical_gap=1.0)

    def of_states(self, states: Alphabet) -> Self:
        if not 1 < (count := len(states)) <= MOST_STATES:
            raise ValueError(f"states: in continuous time expected from 2 to {MOST_STATES}, got {count}.")
        rates = self.A.in_order_of({"state": states, "to_state": states}).shaped((count, count))
        if rates.values is None:
            rates = rates._replace(values=np.where(np.eye(count), 0.0, np.nan))
        names = self.exact if isinstance(self.exact, tuple) else states if self.exact == "all" else (self.exact,)
        if None in (numbers := [states.number_of(name) for name in names]):
            raise ValueError(
                f'exact: expected "all" or some of the states {states}, got {names[numbers.index(None)]!r}.'
            )
        is_exact = np.array([state in numbers for state in range(count)])
        exact = tuple(name for name, is_own in zip(states, is_exact) if is_own)
        return self._with(A=rates, count=count, exact=exact, _is_exact=is_exact)

    def as_given(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"ContinuousTime({self.A}{f'; exact = {self.exact!r}' * bool(self.exact != ())})"

    def link_of(self, argument: Parameter, coords: Coords, codings: Any) -> Link:
        return RateRegression(argument, coords, codings) if argument.formula else Link(argument)

    @property
    def is_exact(self) -> np.ndarray:
        return self._is_exact

    def state_space(self, reach: int = 0, is_stationary: bool = False) -> StateSpace:
        return _OverGaps(self)

    def between_states(self, arguments: Arrays) -> Array:
        Q = arguments["Q"]
        return library_of(Q).where(like(Q, self.allowed), Q, 0.0)

    def derived(self, values: Mapping[str, np.ndarray]) -> Values:
        return {"Q": _with_diagonal(self.between_states(dict(values)))} if "Q" in values else {}

    def reported(self, arguments: Values, gap: Any = None) -> Reported:
        """Over a `gap`, also `A` and the expected `time_in_state`, from each state to each."""
        rates, dims = self.between_states(arguments), ("state", "to_state")
        found = {"Q": (dims, _with_diagonal(rates))} | self._long_run(arguments)
        if gap is None:
            return found
        gap = gap / pd.Timedelta(days=1) if isinstance(gap, timedelta | np.timedelta64) else gap
        if isinstance(gap, bool) or not isinstance(gap, int | float | np.number) or not gap > 0:
            raise ValueError(f"gap: expected a length of time above 0, or np.inf, got {gap!r:.60}.")
        return found | dict(zip(("A", "time_in_state"), [(dims, each) for each in _up_to(rates, float(gap))]))

    def default_priors(self, longest: int | None) -> dict[str, Distribution]:
        """Half an event for each move, and at most one and a half for a state; in the unit of the data's gaps."""
        events = min(0.5, 1.5 / max(self.allowed.sum(1).max(), 1))
        return {"Q": BetaPrime(events, 1.0, 1 / self.typical_gap, validate_args=False)} if longest else {}

    def guess_from(self, probs: np.ndarray) -> Values:
        rates = probs * self.allowed
        leaving = (1 - probs.diagonal(0, -2, -1))[..., None] + 1e-3
        return {"Q": rates / np.maximum(rates.sum(-1, keepdims=True), 1e-300) * leaving / self.typical_gap}


def _with_diagonal(rates: Array) -> Array:
    """From a diagonal of zeros."""
    return library_of(rates).where(like(rates, np.eye(rates.shape[-1], dtype=bool)), -rates.sum(-1)[..., None], rates)


def _probabilities(rates: Array, which: np.ndarray, gaps: np.ndarray) -> Array:
    """(draws, gaps, K, K), where each gap is under `which` of the `rates` (draws, count, K, K)."""
    (draws, count, size, _), Q = rates.shape, _with_diagonal(rates)
    which, times = (np.arange(draws)[:, None] * count + which).reshape(-1), np.tile(gaps, draws)
    routine = exponentials(size, draws * count, which, are_generators=True)
    if torch.is_tensor(Q):
        return routine(Q, torch.tensor(times)).reshape(draws, -1, size, size)
    return routine.run(np.concatenate([Q.reshape(-1), times]), routine.size)[1].reshape(draws, -1, size, size)


def _up_to(rates: np.ndarray, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities at a horizon, and their integrals.

    If each state leaks into a frozen copy of itself, too slowly to matter, the copy gathers the time spent there.
    """
    shape, size, rates = rates.shape, rates.shape[-1], rates.reshape(-1, *rates.shape[-2:])
    slowest, fastest = rates.min((1, 2), initial=1e100, where=rates > 0), rates.max((1, 2), initial=1e-100)
    spans = np.full(len(rates), horizon) if horizon < np.inf else np.minimum(1e12 / slowest, 1e33 / fastest)
    leaks, doubled = 1e-30 / spans[:, None, None], np.pad(rates, [(0, 0), (0, size), (0, size)])
    doubled[:, :size, size:] = leaks * np.eye(size)
    probs, times = np.split(_probabilities(doubled[None], np.arange(len(rates)), spans)[0, :, :size], 2, -1)
    return probs.reshape(shape), np.where((probs > 0) & (horizon == np.inf), np.inf, times / leaks).reshape(shape)


class _OverGaps(StateSpace):
    """The design "gap" has a row for each matrix: its length, whether it ends in an entry, and the state recorded.

    Rows of one group are under the same rates. Its coding holds the `scale` by which densities become probabilities.
    Paths that the records rule out lead to a state that they rule out too, so each matrix's rows still sum to one.
    """

    def __init__(self, transitions: ContinuousTime) -> None:
        super().__init__(transitions.count)
        self._transitions, self.silent = transitions, transitions.is_exact if transitions.exact else None

    def matrices(self, arguments: Arrays, designs: Designs) -> Array:
        (design,), rates = designs["gap"], self._transitions.between_states(arguments)
        gaps, (is_entry, recorded), xp = design.matrix[:, 0], design.matrix[:, 1:].T.astype(np.int64), library_of(rates)
        which, transitions = np.arange(len(gaps)) % rates.shape[1], self._transitions
        if rates.shape[1] > 1 and design.groups is not None:
            firsts, which = np.unique(design.groups, return_index=True, return_inverse=True)[1:]
            rates = rates[:, like(rates, firsts)]
        if transitions.is_absorbing[transitions.is_exact].all() or (is_free := recorded == NOT_RECORDED).all():
            A = unentered = _probabilities(rates, which, gaps)
        else:
            unentered, entered = self._without_entries(rates, which, gaps)
            A = unentered + entered * like(rates, 1.0 * (np.arange(self.states) == transitions.is_exact.argmax()))
            A = xp.where(like(A, is_free[:, None, None]), _probabilities(rates, which, gaps), A) if is_free.any() else A
        if not len(rows := np.flatnonzero(recorded >= 0)):
            return A
        is_own = recorded[rows, None, None] == np.arange(self.states)
        inflows = xp.moveaxis(rates, -1, 2)[:, like(A, which[rows]), like(A, recorded[rows]), None]
        endings = xp.where(
            like(A, is_entry[rows, None, None] > 0), inflows * design.coding["scale"], like(A, 1.0 * is_own)
        )
        probs = (unentered[:, like(A, rows)] * endings).sum(-1)[..., None]
        to_records = xp.where(like(A, is_own), probs, xp.where(like(A, np.roll(is_own, 1, -1)), 1 - probs, 0.0))
        places = np.where(recorded >= 0, len(gaps) + (recorded >= 0).cumsum() - 1, np.arange(len(gaps)))
        return xp.concatenate([A, to_records], 1)[:, like(A, places)]

    def _without_entries(self, rates: Array, which: np.ndarray, gaps: np.ndarray) -> tuple[Array, Array]:
        """The probabilities of each move by a path that enters no exactly timed state, and of entering one."""
        is_exact, xp = self._transitions.is_exact, library_of(rates)
        lost = rates[..., like(rates, np.flatnonzero(is_exact))].sum(-1)[..., None]
        rates = xp.concatenate([xp.where(like(rates, is_exact), 0.0, rates), lost], -1)
        probs = _probabilities(xp.concatenate([rates, xp.zeros_like(rates[..., :1, :])], -2), which, gaps)
        return probs[..., :-1, :-1], probs[..., :-1, -1:]
