"""A stream of a structured HMM."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.moves import MOST_STATES
from ppl_hmm.model.hmm import Params
from ppl_hmm.model.layout import reads_of
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import StructuredBinder
from ppl_hmm.queries.params import Draws, count_of
from ppl_hmm.workflow.future import covariates_in, lengthened, times_of
from ppl_hmm.workflow.replicas import full_ages
from ppl_hmm.workflow.sources.base import MOST_ENTRIES, ONE, Block, OfHMM, seen

_NEGLIGIBLE = np.log(1e-15)  # share of a state's stays that may be near the last age
_MOST_TIMES = 12  # enough to tell the next ones


class _Context(NamedTuple):
    steps: Steps  # the last few, which lags may read
    timed: Steps  # the last few that came with times, unless others have come since


class OfStructured(OfHMM):
    """Lays out each block after the last few steps, which its lags may read."""

    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        if any(argument.formula for argument in model.arguments.values()) and not model.codings:
            raise ValueError(
                "model: its formulas learn their coding from data, and a first step is too few. "
                "Pass a Fit or a posterior, or use model.resolve(data)."
            )
        model.known()
        super().__init__(model, values, columns)
        self._kept = max([1, *(lag for _, lag in reads_of(model))])

    def one(self, value: Any) -> Block:
        return self._block(self._step(value))

    def blocks(self, data: Any) -> Iterator[Block]:
        steps, start = self._steps(data), 0
        while start < len(steps.values):
            states = len(self._model.states) * max(2 * self.ages, 1) if start else MOST_STATES
            size = max(1, MOST_ENTRIES // (count_of(self.values) * states ** (1 + self._model.moves_by_step)))
            rows = np.arange(start, start := min(start + size, len(steps.values)))
            times = None if steps.times is None else steps.times[rows]
            yield self._block(replace(steps.take(rows), offsets=len(rows) * ONE, times=times))

    def _block(self, new: Steps) -> Block:
        whole = self._after_context(new if new.columns else self._named(new))
        count = len(whole.values)
        last = np.arange(max(count - self._kept, 0), count)
        kept = replace(whole.take(last), offsets=len(last) * ONE, frame=whole.frame.iloc[last].copy(), rows=None)  # type: ignore[union-attr]
        context, batches = (
            _Context(kept, _timed(self.context and self.context.timed, new)),
            batches_of(self._binder(whole)),
        )
        return self._block_of(list(batches), count - len(new.values), context)._replace(steps=new)

    @property
    def _most_ages(self) -> int:
        return MOST_STATES // (len(self._model.states) * (1 + self._model.is_stationary))

    def is_short(self, block: Block, logs: np.ndarray) -> bool:
        """Whether, at these filtered `logs`, stays near the last age count among a state's, or among those that end.

        Shares are within each state, as later data can make any state likely but treat all its ages alike.
        """
        assert self._folding is not None
        states, ages = len(self._model.states), self.ages
        near = 3 * ages // 4 if ages < self._most_ages else ages - 1  # the margin is for forecasts
        ends = ((block.A @ self._folding) * (1 - self._folding)).sum(-1)[:, : logs.shape[1]]
        ends, logs = (each.reshape(*each.shape[:2], -1, states, ages) for each in (ends, logs))
        # A chance of ending that has stopped changing, as a geometric one, is exact at any greater age.
        changes = np.ptp(ends[..., near - 1 :], axis=-1) >= 1e-9 * ends[..., -1]
        with np.errstate(divide="ignore"):
            both = np.stack([logs, logs + np.log(ends)])
        is_heavy = both[..., near:].max(-1) > both.max((-3, -1))[..., None, :] + _NEGLIGIBLE
        return bool((is_heavy & changes).any())

    def longer(self, block: Block) -> tuple[Block, np.ndarray]:
        """The block with stays followed further, and the new place of each pair of state and age."""
        before, pairs = self.ages, np.arange(block.A.shape[-1])
        if before >= self._most_ages:
            raise ValueError(
                f"durations: a stay may have lasted more than {before} steps, and following it further would pass the "
                f"limit of {MOST_STATES} states. The stream is unchanged. Use coarser steps."
            )
        self.ages = min(before + before // 2 + 1, self._most_ages)
        return self._block(block.steps), pairs // before * self.ages + pairs % before

    def _named(self, bare: Steps) -> Steps:
        """Values with no names are the model's own columns, in its order, and bring no covariates."""
        steps = replace(bare, columns=self._learned) if bare.values[:1].size == len(self._learned) else bare
        covariates = Covariates(steps, self._model.emission.columns_in(steps))
        for name, lag in reads_of(self._model):
            if name != "sequence" and covariates.observation_named(name, lag) is None:
                example = ", ".join(f"{key!r}: ..." for key in (*(self._learned or ["y"]), name))
                raise ValueError(
                    f"value: the model reads the column {name!r}, so pass a dict, as in update({{{example}}}), "
                    "or a DataFrame for a block."
                )
        return steps

    def _after_context(self, new: Steps) -> Steps:
        observed, before = self._model.emission.columns_in(new), self.context and self.context.steps
        values = np.stack(list(observed.values()), 1) if self._event_dim else new.values
        columns, frame = None if None in observed else tuple(observed), covariates_in(self._model, new)
        labels = np.full(len(values), None) if new.labels is None else new.labels
        if before is not None:
            if values.shape[1:] != before.values.shape[1:] or len(before.frame.columns.difference(frame.columns)):
                wanted = [*(before.columns or ()), *before.frame.columns]
                raise ValueError(f"value: expected the columns {wanted}, as before. Only observations may be missing.")
            if self._event_dim and set(columns or ()) == set(before.columns):
                values = np.stack([observed[name] for name in before.columns], 1)
            values, labels = (
                np.concatenate(pair, dtype=object) for pair in [(before.values, values), (before.labels, labels)]
            )
            columns, frame = before.columns, pd.concat([before.frame, frame], ignore_index=True)
        return Steps(values, len(values) * ONE, False, labels, columns=columns, frame=frame)

    def _binder(self, steps: Steps) -> StructuredBinder:
        binder = StructuredBinder(self._model, steps, self.values)
        self.ages = binder.ages = self.ages or full_ages(binder, MOST_STATES)
        return binder

    def ahead(self, steps: int, future: Any) -> StructuredBinder:
        context = seen(self.context)
        return self._binder(lengthened(self._model, context.steps, steps, future, context.timed))


def _timed(before: Steps | None, new: Steps) -> Steps:
    """Once `time=` has named a column, the name is kept, even while the times are not known."""
    times, earlier, column = times_of(new), times_of(before) if before else None, new.time_column
    if before and before.time_column is not None and new.times is None:
        times, column = None, before.time_column
    if times is None:
        times = pd.Index([])
    elif earlier is not None and (earlier.dtype, earlier.name) == (times.dtype, times.name):
        times = earlier.append(times[-_MOST_TIMES:])
    times = times[-_MOST_TIMES:]
    declared = None if column is None and new.times is None else times
    return Steps(np.zeros(len(times)), len(times) * ONE, False, index=times, times=declared, time_column=column)
