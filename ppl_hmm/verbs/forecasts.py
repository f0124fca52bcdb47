"""What comes next: the states' probabilities, and draws of the observations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ppl_hmm.data.angles import about_their_mean, circular_mean
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.engine.batch import Batch
from ppl_hmm.engine.binding import Model, kind_of
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.future import Horizon, index_after
from ppl_hmm.engine.limits import Seed, check_count, check_size, generator
from ppl_hmm.engine.params import read_params
from ppl_hmm.engine.results import Probabilities
from ppl_hmm.model.observations import Column
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.intervals import interval_of


@dataclass(frozen=True, eq=False)
class Forecast(Probabilities):
    """`probs` (steps, K) are exact. All that concerns the observations comes from the draws that have any."""

    observations: np.ndarray = field(repr=False)  # (draws, steps, ...)
    paths: np.ndarray = field(repr=False)  # (draws, steps): the states behind them
    _past: Steps | None = field(repr=False)
    _kinds: list[Column] = field(repr=False)

    @property
    def _angles(self) -> np.ndarray:
        return np.array([kind.is_angle for kind in self._kinds])

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        parts = {"observations": self.observations[:, rows], "paths": self.paths[:, rows]}
        return super()._part(number, rows) | parts | {"_past": self._past and one_of(self._past, number)}

    def _columns(self) -> Iterator[tuple[Any, np.ndarray, Alphabet | None]]:
        """Each observed column's name, draws (draws, steps), and symbols if it has any."""
        columns = np.moveaxis(self.observations.reshape(*self.paths.shape, -1), -1, 0)
        return zip(self._steps.columns or range(len(columns)), columns, [kind.symbols for kind in self._kinds])

    @property
    def _numbers(self) -> np.ndarray:
        if not all(map(is_numeric, (symbols for _, _, symbols in self._columns()))):
            raise TypeError("These observations hold symbols, which have no mean or interval. Use .summary().")
        return self.observations.astype(float, copy=False)

    @property
    def mean(self) -> np.ndarray:
        """Of angles, the circular mean."""
        return _mean_of(self._numbers, self._angles.reshape(self.observations.shape[2:]))

    def interval(self, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends, each (steps, ...), of the observations' central interval.

        That of an angle runs either side of its mean, and so may pass pi or -pi.
        """
        return _ends_of(self._numbers, self._angles.reshape(self.observations.shape[2:]), prob)

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """At each step, the observations' mean and interval; or for a Categorical, each symbol's share of the draws."""
        tables = {}
        for (name, column, symbols), angles in zip(self._columns(), self._angles):
            if symbols is None:
                numbers = column.astype(float)
                found = np.column_stack([_mean_of(numbers, angles), *_ends_of(numbers, angles, prob)])
            else:
                codes = symbols.encode(column.reshape(-1), str).reshape(column.shape).astype(np.int64)
                found = np.array([np.bincount(step, minlength=len(symbols))[: len(symbols)] for step in codes.T]) / len(
                    codes
                )
            headings = pd.Index(list(symbols or ("mean", "lower", "upper")), tupleize_cols=False)
            tables[name] = pd.DataFrame(found, self._steps.frame_index(), headings)
        return tables[name] if self.observations.ndim == 2 else pd.concat(tables, axis=1)


def _mean_of(draws: np.ndarray, angles: np.ndarray) -> np.ndarray:
    if np.isnan(draws).any():
        return _among_emitted(lambda own, is_angle: [_mean_of(own, is_angle)], draws, angles)[0]
    return np.where(angles, circular_mean(draws), draws.mean(0)) if angles.any() else draws.mean(0)


def _ends_of(draws: np.ndarray, angles: np.ndarray, prob: float) -> tuple[np.ndarray, np.ndarray]:
    if np.isnan(draws).any():
        lower, upper = _among_emitted(partial(_ends_of, prob=prob), draws, angles)
        return lower, upper
    return interval_of(np.where(angles, about_their_mean(draws), draws) if angles.any() else draws, prob)


def _among_emitted(measure: Callable[..., Any], draws: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Over the draws that hold a value, as one in an exactly timed state does not; or NaN if none does."""
    columns, found = draws.reshape(len(draws), -1).T, []
    for column, is_angle in zip(columns, np.broadcast_to(angles, draws.shape[1:]).flat):
        own = column[column == column]
        found.append(np.multiply(measure(own if len(own) else np.zeros(1), is_angle), 1.0 if len(own) else np.nan))
    return np.transpose(found).reshape(-1, *draws.shape[1:])


def is_numeric(symbols: Alphabet | None) -> bool:
    return symbols is None or symbols.array.dtype.kind in "biuf"


def one_of(steps: Steps, number: int) -> Steps:
    rows = slice(*steps.offsets[number : number + 2])
    index, times = (None if each is None else each[rows] for each in (steps.index, steps.times))
    offsets = np.array([0, rows.stop - rows.start])
    return Steps(steps.values[rows], offsets, False, index=index, columns=steps.columns, times=times)


class Outlook(NamedTuple):
    """Where the chains stand, at a batch of draws."""

    batch: Batch
    rows: np.ndarray  # (sequences, steps): the rows whose transitions and emissions apply at the steps to come
    first: np.ndarray  # (draws, sequences, K): the states' probabilities at the first of those


@obeying_progress
def forecast(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    steps: int | None = None,
    times: Any = None,
    future: Any = None,
    draws: int = 4000,
    seed: Seed = None,
    chain: str | None = None,
    progress: bool | None = None,
) -> Forecast:
    """The `steps` that follow each sequence: `.probs`, `.observations`, `.mean`, `.interval(0.9)` and `.summary()`.

    In continuous time, `times` say how far to look past each sequence's last row.
    `future` holds the covariates to come: a DataFrame for an HMM; for a program, something of the same form as its
    data, with None in place of the observations. Over a posterior, its uncertainty is part of the answer.

    >>> import ppl_hmm as ph
    >>> counts = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ph.Poisson([1, 50]))
    >>> ph.forecast(counts, [0, 2, 1], steps=2).probs.round(2).tolist()
    [[0.9, 0.1], [0.83, 0.17]]
    """
    check_ahead(horizon := Horizon.of(steps, future, times), draws)
    past, later, is_steady = kind_of(model, chain).ahead(model, data, read_params(params), chain, horizon)
    outlooks = (_outlook(batch, horizon.steps, is_steady) for batch in later.batches())
    return forecast_from(later, outlooks, draws, seed, index_after(past, horizon), past)


def check_ahead(horizon: Horizon, draws: int) -> None:
    check_count("draws", draws)
    check_size("The forecast", (max(draws, 64), horizon.steps))


def _outlook(batch: Batch, steps: int, is_steady: bool) -> Outlook:
    last = batch.first.steps.offsets[1:] - 1 - (0 if is_steady else steps)
    check_size("The forecast", (len(last), steps))
    rows = last[:, None] + np.arange(1, steps + 1) * (not is_steady)
    return Outlook(batch, rows, moved_on(batch, batch.filtered_at(last), rows[:, 0]))


def moved_on(batch: Batch, probs: np.ndarray, into: np.ndarray) -> np.ndarray:
    """Probabilities (draws, sequences, K) after the transitions into these rows."""
    which, A = batch.first.chain.transitions.which, batch.transitions()[1]
    if not (size := batch.targets.size):
        return (probs[:, :, None] @ A[:, which[into]])[:, :, 0] if len(which) else probs @ A[:, 0]
    arrivals = csr_array((np.ones(size), batch.targets.reshape(-1), np.arange(size + 1)), (size, probs.shape[2]))
    flows = probs[..., None] * (A[:, which[into]] if len(which) else A)
    return (flows.reshape(-1, size) @ arrivals).reshape(*flows.shape[:3])


def forecast_from(
    bound: BoundModel, outlooks: Iterable[Outlook], draws: int, seed: Seed, index: pd.Index, past: Steps | None
) -> Forecast:
    """The mean over the parameters' draws, which share the `draws` of the future as evenly as they can."""
    check_size("The forecast", (draws, len(index)))
    rng, count, total, parts = generator(seed), bound.count, 0.0, []
    copies = rng.permutation(draws // count + (np.arange(count) < draws % count))
    for batch, rows, first in outlooks:
        own, probs, sums = copies[batch.numbers], first, [first.sum(0)]
        for into in rows.T[1:]:
            sums.append((probs := moved_on(batch, probs, into)).sum(0))
        total = total + batch.first.space.marginal(np.array(sums))
        if own.any():
            parts.append(bound.continued(batch, first, rows, own, rng))
    mean, order = np.swapaxes(total, 0, 1) / count, rng.permutation(draws)
    paths, numbers = (np.concatenate(each)[order] for each in zip(*parts))
    if bound.has_lagged_transitions():
        shares = [(paths == state).mean(0) for state in range(len(bound.states))]
        mean[:, 1:] = np.stack(shares, -1).reshape(mean.shape)[:, 1:]
    observations, offsets = bound.shown(numbers), np.arange(len(rows) + 1) * rows.shape[1]
    layout = Steps(
        observations[0], offsets, bound.steps.several, names=bound.steps.names, index=index, columns=bound.column_names
    )
    return Forecast(layout, bound.states, mean.reshape(len(index), -1), observations, paths, past, bound.columns)
