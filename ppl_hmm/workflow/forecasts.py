"""What comes next: the states' probabilities, and draws of the observations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.chain.summed import InvalidChain
from ppl_hmm.data.angles import about_their_mean, circular_mean
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.layout import own_lag
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.batch import Batch
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import Binder, Model, StructuredBinder, binder_for, check_model
from ppl_hmm.queries.bound import Bound
from ppl_hmm.queries.checks import Seed, check_count, check_size, generator
from ppl_hmm.queries.params import first_of, read_params
from ppl_hmm.queries.results import Probabilities
from ppl_hmm.workflow.drawing import emitted_at, observations_from, paths_from
from ppl_hmm.workflow.emissions import (
    changes_by_step,
    columns_of,
    emission_of,
    is_angle,
    is_seen,
    part_at,
    symbols_in,
)
from ppl_hmm.workflow.future import Ready, index_after, joined, lengthened
from ppl_hmm.workflow.intervals import interval_of
from ppl_hmm.workflow.lags import is_lagged, observes_residuals
from ppl_hmm.workflow.loops import refuse_loop
from ppl_hmm.workflow.replicas import continued, full_ages


@dataclass(frozen=True, eq=False)
class Forecast(Probabilities):
    """`probs` (steps, K) are exact. All that concerns the observations comes from the draws."""

    observations: np.ndarray = field(repr=False)  # (draws, steps, ...)
    paths: np.ndarray = field(repr=False)  # (draws, steps): the states behind them
    _past: Steps | None = field(repr=False)
    _emission: Any = field(repr=False)  # an HMM's, which knows the symbols
    _angles: np.ndarray = field(repr=False)  # whether each column holds angles

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        parts = {"observations": self.observations[:, rows], "paths": self.paths[:, rows]}
        return super()._part(number, rows) | parts | {"_past": self._past and one_of(self._past, number)}

    def _columns(self) -> Iterator[tuple[Any, np.ndarray, Alphabet | None]]:
        """Each observed column's name, draws (draws, steps), and symbols if it has any."""
        columns = np.moveaxis(self.observations.reshape(*self.paths.shape, -1), -1, 0)
        for number, (name, column) in enumerate(zip(self._steps.columns or range(len(columns)), columns)):
            yield name, column, self._emission and symbols_in(part_at(self._emission, number))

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
                found = np.array([np.bincount(step, minlength=len(symbols)) for step in codes.T]) / len(codes)
            headings = pd.Index(list(symbols or ("mean", "lower", "upper")), tupleize_cols=False)
            tables[name] = pd.DataFrame(found, self._steps.frame_index(), headings)
        return tables[name] if self.observations.ndim == 2 else pd.concat(tables, axis=1)


def _mean_of(draws: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.where(angles, circular_mean(draws), draws.mean(0)) if angles.any() else draws.mean(0)


def _ends_of(draws: np.ndarray, angles: np.ndarray, prob: float) -> tuple[np.ndarray, np.ndarray]:
    return interval_of(np.where(angles, about_their_mean(draws), draws) if angles.any() else draws, prob)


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
    rows: np.ndarray  # (sequences, steps): the rows whose moves and emissions apply at the steps to come
    first: np.ndarray  # (draws, sequences, K): the states' probabilities at the first of those


def forecast(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    steps: int,
    future: Any = None,
    draws: int = 4000,
    seed: Seed = None,
    chain: str | None = None,
) -> Forecast:
    """The `steps` that follow each sequence: `.probs`, `.observations`, `.mean`, `.interval(0.9)` and `.summary()`.

    `future` holds the covariates to come: a DataFrame for an HMM; for a program, something of the same form as its
    data, with None in place of the observations. Over a posterior, its uncertainty is part of the answer.

    >>> import ppl_hmm as ph
    >>> counts = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ph.Poisson([1, 50]))
    >>> ph.forecast(counts, [0, 2, 1], steps=2).probs.round(2).tolist()
    [[0.9, 0.1], [0.83, 0.17]]
    """
    check_ahead(steps, draws)
    values = read_params(params)
    if isinstance(model, HMM):
        check_model(model, chain)
        past = _none_empty(read(data, model.emission.event_dim))
        is_steady = future is None and not model.moves_by_step and not isinstance(model, StructuredHMM)
        binder = binder_for(model, Ready(past if is_steady else lengthened(model, past, steps, future)), values, chain)
    else:
        refuse_loop("forecast", first := (binder := binder_for(model, data, values, chain)).bound(0))
        past = _none_empty(first.steps)
        _check_program(model, data, first_of(values), chain, first, steps)
        if not (is_steady := future is None and past.lengths.max() > 2 and not changes_by_step(first)):
            binder = _checked(binder_for(model, joined(data, future, steps), values, chain), past, steps)
    if isinstance(binder, StructuredBinder):
        binder.ages = full_ages(binder, int(binder.layout.steps.lengths.max()))
    outlooks = (_outlook(batch, steps, is_steady) for batch in batches_of(binder))
    return forecast_from(binder, outlooks, draws, seed, index_after(past, steps), past)


def check_ahead(steps: int, draws: int) -> None:
    check_count("steps", steps)
    check_count("draws", draws)
    check_size("The forecast", (max(draws, 64), steps))


def _none_empty(steps: Steps) -> Steps:
    for number in np.flatnonzero(steps.lengths == 0):
        raise ValueError(
            f"data: sequence {number} is empty, so nothing follows it. Give it a missing step, or drop it."
        )
    return steps


def _check_program(model: Model, data: Data, values: Params, chain: str | None, bound: Bound, steps: int) -> None:
    if observes_residuals(model, data, values, chain, bound):
        raise ValueError(
            "model: what its chain observes depends on the parameters, as residuals do, so the data cannot be "
            "forecast. Pass the data themselves as obs=, and move the rest into the emission."
        )
    if steps > 1 and changes_by_step(bound) and is_lagged(model, data, values, chain):
        raise ValueError(
            f"steps: this program reads its own earlier observations, so it can be forecast 1 step ahead, not {steps}. "
            "An HMM with Formula('lag(y)') has no such limit."
        )


def _checked(binder: Binder, past: Steps, steps: int) -> Binder:
    """Of a program's lengthened data, once it is shown to run on them."""
    advice = (
        "This program's moves or emissions change by step, so it is run on the data followed by future=, which must "
        f"give every covariate for {steps} steps."
    )
    try:
        bound = binder.bound(0)
        later = bound.steps.offsets[1:, None] - np.arange(1, steps + 1)
        assert isinstance(bound.origin, Declaration)
        with isolated(0), torch.no_grad():
            tried = emitted_at(later, bound.origin, torch.zeros((1, later.size), dtype=torch.int64))
        if np.isnan(bound.chain.moves.A).any() or tried.isnan().any():
            raise InvalidChain("its moves or emissions hold NaN.")
    except (ValueError, RuntimeError, IndexError) as error:
        raise ValueError(f"future: {advice} The program failed with: {error!s:.200}") from error
    if not np.array_equal(bound.steps.lengths, past.lengths + steps):
        raise ValueError(f"future: the chain should have grown by {steps} steps, but did not. {advice}")
    if is_seen(bound)[later].any():
        raise ValueError("future: it holds observations, which are what is to be forecast. Put None or NaN there.")
    return binder


def _outlook(batch: Batch, steps: int, is_steady: bool) -> Outlook:
    last = batch.first.steps.offsets[1:] - 1 - (0 if is_steady else steps)
    check_size("The forecast", (len(last), steps))
    rows = last[:, None] + np.arange(1, steps + 1) * (not is_steady)
    return Outlook(batch, rows, moved_on(batch, batch.filtered_at(last), rows[:, 0]))


def moved_on(batch: Batch, probs: np.ndarray, into: np.ndarray) -> np.ndarray:
    """Probabilities (draws, sequences, K) after the moves into these rows."""
    which, A = batch.first.chain.moves.which, batch.moves()[1]
    return (probs[:, :, None] @ A[:, which[into]])[:, :, 0] if len(which) else probs @ A[:, 0]


def _emitted(rows: np.ndarray, declaration: Declaration, paths: np.ndarray) -> torch.Tensor:
    if declaration.is_steady:
        return declaration.emitted_on(paths.reshape(-1)).unflatten(0, paths.shape)
    return emitted_at(rows, declaration, torch.from_numpy(paths).long())


def forecast_from(
    binder: Binder, outlooks: Iterable[Outlook], draws: int, seed: Seed, index: pd.Index, past: Steps | None
) -> Forecast:
    """The mean over the binder's draws, which share the `draws` of the future as evenly as they can."""
    check_size("The forecast", (draws, len(index)))
    rng, count, total, firsts, paths = generator(seed), binder.count, 0.0, [], []
    copies = rng.permutation(draws // count + (np.arange(count) < draws % count))
    for batch, rows, first in outlooks:
        bound, own, probs, sums = batch.first, copies[batch.numbers], first, [first.sum(0)]
        for into in rows.T[1:]:
            sums.append((probs := moved_on(batch, probs, into)).sum(0))
        total = total + bound.folded(np.array(sums))
        if isinstance(binder, StructuredBinder):  # each step may read the last, so its paths come with its observations
            firsts.append(first)
        elif own.any():
            paths.append(paths_from(batch, first, rows.reshape(-1), np.full(len(rows), rows.shape[1]), own, rng))
    mean, order = np.swapaxes(total, 0, 1) / count, rng.permutation(draws)
    if isinstance(binder, StructuredBinder):
        path, observations = continued(binder, np.concatenate(firsts), copies, rows, rng)
        if own_lag(binder.model, bound.steps, binder.model.moved):  # the moves depend on what is still to be drawn
            shares = [(path == state).mean(0) for state in range(len(bound.states))]
            mean[:, 1:] = np.stack(shares, -1).reshape(mean.shape)[:, 1:]
    elif count == 1 and isinstance(declaration := bound.origin, Declaration):  # the program need not run again
        with isolated(int(rng.integers(2**63))), torch.no_grad(), serial_torch():
            observations = _emitted(rows, declaration, path := paths[0]).numpy(force=True)
    else:
        observations = observations_from(binder, partial(emitted_at, rows), path := np.concatenate(paths), copies, rng)
    path, observations = path[order], observations[order]
    offsets, emission = np.arange(len(rows) + 1) * rows.shape[1], emission_of(bound)
    layout = Steps(observations[0], offsets, bound.steps.several, index=index, columns=columns_of(bound))
    angles = np.array([is_angle(bound, column) for column in range(observations[0, :1].size)])
    return Forecast(layout, bound.states, mean.reshape(len(index), -1), observations, path, past, emission, angles)
