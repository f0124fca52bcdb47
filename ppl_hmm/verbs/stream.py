"""Filtering data as they arrive."""

import copy
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from ppl_hmm.data.dates import TEMPORAL
from ppl_hmm.data.times import times_after, times_ahead
from ppl_hmm.engine.batch import Batch
from ppl_hmm.engine.binding import Model
from ppl_hmm.engine.bound_chain import ImpossibleData
from ppl_hmm.engine.future import Horizon
from ppl_hmm.engine.limits import Seed, check_count, check_size
from ppl_hmm.engine.params import count_of, read_params
from ppl_hmm.engine.sources import source_for
from ppl_hmm.engine.sources.base import Block, timed_after
from ppl_hmm.kernels.live import filter_block, pass_messages
from ppl_hmm.verbs.forecasts import Forecast, Outlook, check_ahead, forecast_from, moved_on


class _Step(NamedTuple):
    """All that smoothing needs of a step, for each draw."""

    logs: np.ndarray  # of the filtered probabilities
    A: np.ndarray
    targets: np.ndarray
    log_probs: np.ndarray

    def of_draws(self, draws: np.ndarray) -> "_Step":
        return _Step(self.logs[draws], self.A[draws], self.targets, self.log_probs[draws])

    def widened(self, places: np.ndarray, like: Block) -> "_Step":
        """With its states at these places among a block's. Each further age is like the last that it had."""
        logs, log_probs = np.full(like.log_pi.shape, -np.inf), np.full_like(like.log_probs[:, :1], -np.inf)
        alike = np.searchsorted(places, np.arange(states := logs.shape[1]), "right") - 1
        logs[:, places], log_probs[..., :states] = self.logs, self.log_probs[..., alike]
        return _Step(logs, self.A.take(alike, 2), like.targets, log_probs)


class Stream:
    """One sequence, filtered as it arrives, in constant memory. It can be pickled, and goes on where it stopped.

    `params` is a dict, a Fit or a posterior, whose draws count equally: the stream neither refits nor reweights.
    Only for a new member of a group are they weighted, as its steps tell of its effects.
    With `lag`, it keeps that many steps more, for `.smoothed`. A model with covariates takes a dict or a row for a
    step, and a DataFrame for a block; `columns` names the observed one, if there is doubt. Shared, threads take turns.

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Categorical([[0.8, 0.2], [0.2, 0.8]], "HT"))
    >>> stream = ph.Stream(coins)
    >>> stream.update("H").round(3).tolist()
    [0.8, 0.2]
    >>> stream.update(["T", None]).round(3).tolist()
    [[0.416, 0.584], [0.433, 0.567]]
    """

    def __init__(
        self, model: Model, params: Any = None, *, lag: int = 0, columns: Any = None, chain: str | None = None
    ) -> None:
        check_count("lag", lag, least=0)
        values = read_params(params)
        check_size("lag: the steps to keep at each draw", (lag + 1, count_of(values), 4))  # at the least
        self.lag, self.steps, self._lock = int(lag), 0, threading.RLock()
        self._source = source_for(model, values, columns, chain)
        self._recent: deque[_Step] = deque(maxlen=self.lag + 1)

    def __getstate__(self) -> dict[str, Any]:
        """Copies of what an update changes, as another thread may update it while they are pickled."""
        with self._lock:
            return vars(self) | {"_lock": None, "_recent": self._recent.copy(), "_source": copy.copy(self._source)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def log_likelihood(self) -> float:
        """Of all that it has seen. Over a posterior, the log of the mean likelihood."""
        with self._lock:
            return float(np.logaddexp.reduce(self._source.totals) - np.log(len(self._source.totals)))

    def update(self, value: Any) -> np.ndarray:
        """Take one observation, or None, and return the states' probabilities (K,); or a block, and return (steps, K).

        After an error, the stream is as it was before the call.
        """
        with self._lock:
            source = self._source
            if not source.is_block(value):
                with self._undone_on_error() if source.may_resample else nullcontext():
                    return self._take(source.one(value))[0]
            with self._undone_on_error():
                return np.concatenate([self._take(block) for block in source.blocks(value)])

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        before = self.steps, self._recent.copy(), vars(self._source).copy()
        try:
            yield
        except BaseException:
            self.steps, self._recent, self._source.__dict__ = before
            raise

    def _follow_ancestors(self) -> None:
        if (ancestors := (source := self._source).ancestors) is not None:
            self._recent = deque((step.of_draws(ancestors) for step in self._recent), self.lag + 1)
            source.totals, source.ancestors = np.full(len(ancestors), self.log_likelihood), None

    def _mean(self, probs: np.ndarray) -> np.ndarray:
        """Over the draws."""
        return np.average(probs, 0, softmax(self._source.totals) if self._source.is_weighted else None)

    def _take(self, block: Block) -> np.ndarray:
        self._follow_ancestors()
        if self._source.ages and self.steps and (size := self._recent[-1].logs.shape[1]) < block.log_pi.shape[1]:
            places = self._source.places(size, block.log_pi.shape[1])
            self._recent = deque((step.widened(places, block) for step in self._recent), self.lag + 1)
        entries, A, log_probs = self._recent[-1].logs if self.steps else block.log_pi, block.A, block.log_probs
        kept = log_probs.shape[1] if self._source.ages else self.lag + 1
        logs, probs, totals, possible = filter_block(
            self._source.lanes, entries, self.steps > 0, A, block.targets, log_probs, kept
        )
        if self._source.ages and possible and self._source.is_short(block, logs[:, :possible]):
            with self._undone_on_error():
                return self._take(self._source.longer(block))
        if possible < len(probs):
            raise ImpossibleData(
                f"value, step {self.steps + possible} of the stream: impossible under this model, as no state that "
                "can be reached there emits it. The stream is unchanged; pass None to take the step as missing."
            )
        if len(probs) == 1:
            self._recent.append(_Step(logs[:, 0], A, block.targets, log_probs))
        else:  # copies, which do not hold on to the whole block
            for step in range(-min(self.lag + 1, len(probs)), 0):
                into = A if A.shape[1] == 1 else A[:, step, None].copy()
                self._recent.append(_Step(logs[:, step].copy(), into, block.targets, log_probs[:, step, None].copy()))
        self._source.totals, self.steps = self._source.totals + totals, self.steps + len(probs)
        self._source.context = block.context
        self._source.timed = None if block.steps is None else timed_after(self._source.timed, block.steps)
        return self._source.marginal(self._mean(np.exp(logs)) if self._source.is_weighted else probs)

    @property
    def smoothed(self) -> np.ndarray:
        """The probabilities of the last `lag` + 1 steps, oldest first, given all that it has seen: (steps, K)."""
        with self._lock:
            if not self.steps:
                raise ValueError("The stream has seen nothing yet. Call update first.")
            logs, A, targets, log_probs = zip(*self._recent)
            transitions, emitted = np.concatenate(A, 1), np.concatenate(log_probs, 1)
            beta = pass_messages(self._source.lanes, logs[-1], False, transitions, targets[-1], emitted, True)[0]
            return self._source.marginal(self._mean(softmax(np.stack(logs, 1) + beta, -1)))

    def forecast(
        self, steps: int | None = None, *, times: Any = None, future: Any = None, draws: int = 4000, seed: Seed = None
    ) -> Forecast:
        """As `ph.forecast`, after all that it has seen."""
        check_ahead(horizon := Horizon.of(steps, future, times), draws)
        steps, own = horizon.steps, copy.copy(self)  # whose draws may be resampled

        def outlook(batch: Batch) -> Outlook:
            last = len(batch.first.steps.values) - 1
            rows = np.minimum(max(last - steps, 0) + np.arange(1, steps + 1), last)[None]
            if not own.steps:
                return Outlook(batch, rows, batch.transitions()[0])
            now = np.exp(own._recent[-1].logs[batch.numbers, None])
            if (size := now.shape[-1]) < (wider := batch.first.chain.transitions.states):  # stays are followed further
                known, now = now, np.zeros((len(now), 1, wider))
                now[..., own._source.places(size, wider)] = known
            return Outlook(batch, rows, moved_on(batch, now, rows[:, 0]))

        bound = own._source.ahead(horizon)
        own._follow_ancestors()
        return forecast_from(bound, map(outlook, bound.batches()), draws, seed, own._index_after(horizon), None)

    def _index_after(self, horizon: Horizon) -> pd.Index:
        """The latest steps' times, continued. An index of numbers with no name may only count a block's rows."""
        timed, steps = self._source.timed, horizon.steps
        if horizon.times is not None:
            return times_ahead(self._source.context.steps, horizon.times).rename(timed and timed.index.name)
        has_times = timed and (timed.times is not None or isinstance(timed.index, TEMPORAL) or timed.index.name)
        if has_times and (later := times_after(timed.index, steps)) is not None:
            return later.rename(timed.index.name)
        return pd.RangeIndex(self.steps, self.steps + steps, name="step")

    def __repr__(self) -> str:
        with self._lock:
            return f"Stream({self.steps} steps, log-likelihood {self.log_likelihood:.4f})"
