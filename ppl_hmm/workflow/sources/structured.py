"""A stream of a structured HMM."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.moves import MOST_STATES
from ppl_hmm.model.hmm import Params
from ppl_hmm.model.layout import reads_of
from ppl_hmm.queries.batching import ages_to_draw, batches_of
from ppl_hmm.queries.binding import StructuredBinder
from ppl_hmm.queries.checks import check_size
from ppl_hmm.queries.params import Draws, count_of
from ppl_hmm.workflow.future import lengthened
from ppl_hmm.workflow.sources.base import MOST_ENTRIES, ONE, Block, OfHMM, seen

_NEGLIGIBLE = np.log(1e-15)  # share of a state's stays that may be near the last age
_LEAST_AGES = 16


class _Context(NamedTuple):
    steps: Steps  # the last few, which lags may read
    covariates: dict[str, Any]  # their columns, as arrays
    seen: int  # how many in all


def _joined(before: Any, after: Any) -> Any:
    if isinstance(before, np.ndarray) and isinstance(after, np.ndarray) and before.dtype == after.dtype:
        return np.concatenate([before, after])
    return pd.concat([pd.Series(before), pd.Series(after)]).array


@dataclass(eq=False)
class _Joined(Steps):
    """With its covariates as arrays. A DataFrame of them would take longer to build than a step takes to filter."""

    covariates: dict[str, Any] = field(default_factory=dict)

    def column(self, name: str) -> pd.Series | None:
        return pd.Series(self.covariates[name], copy=False) if name in self.covariates else None


class OfStructured(OfHMM):
    """Lays out each block after the last few steps, which its lags may read."""

    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        if model.formulas and not model.codings:
            raise ValueError(
                "model: its formulas learn their coding from data, and a first step is too few. "
                "Pass a Fit or a posterior, or use model.resolve(data)."
            )
        model._refuse_unknowns()
        draws = values if isinstance(values, Draws) else Params()  # the model holds any other values
        super().__init__(model, draws, columns)
        self._last: Block | None = None  # of a bare value
        self._wanted = 0  # the ages that nearly all stays fall within
        self._kept = max([1, *(lag for _, lag in reads_of(model))])

    def one(self, value: Any) -> Block:
        step, last = self._step(value), self._last
        if step.index is not None or self._model.durations is not None:
            return self._block(step)
        if last is None or self.context is None or self._model.formulas or isinstance(self.values, Draws):
            block = self._block(step)
        else:  # only the scores differ from the last step's
            model, scores = self._model.adapted(step), np.full_like(last.scores, -np.inf)
            scores[0, :, : len(model.states)] = model.point.scores({}, model.emission.read(step))
            block = (
                Block(last.log_pi, last.A, scores, self.context, step) if scores.max() < np.inf else self._block(step)
            )
        self._last = block
        # A bare value has no time, which is worth recording only once a column of times has been named.
        return block._replace(steps=None) if self.timed is None or self.timed.time_column is None else block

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
        labels = None if whole.labels is None else whole.labels[last]
        kept = Steps(whole.values[last], len(last) * ONE, False, labels, columns=whole.columns)
        total = len(new.values) + (self.context.seen if self.context else 0)
        context = _Context(kept, {name: column[last] for name, column in whole.covariates.items()}, total)
        binder = StructuredBinder(self._model, whole, self.values)
        self._wanted = self._wanted or ages_to_draw(binder, MOST_STATES)
        # Ages count from the first step at the earliest, so following them for all the steps so far is exact.
        if self.ages < min(context.seen, self._enough):
            self.ages = min(max(context.seen, self.ages * 5 // 4, _LEAST_AGES), self._enough)
        batches = batches_of(self._with_ages(binder, self.ages))
        return self._block_of(list(batches), count - len(new.values), context)._replace(steps=new)

    def _with_ages(self, binder: StructuredBinder, ages: int) -> StructuredBinder:
        size = min(self._pairs_an_age * ages, MOST_STATES)
        check_size("durations: the stream's moves at all its draws", (binder.count, size, size))
        binder.ages = ages
        return binder

    def places(self, size: int, wider: int) -> np.ndarray:
        """Where each of `size` pairs of state and age lies among more."""
        before, after = size // self._pairs_an_age, wider // self._pairs_an_age
        return np.arange(size) // before * after + np.arange(size) % before

    @property
    def _pairs_an_age(self) -> int:
        return len(self._model.states) * (1 + self._model.is_stationary)

    @property
    def _enough(self) -> int:
        return min(self._wanted, self._most_ages)

    @property
    def _most_ages(self) -> int:
        return MOST_STATES // self._pairs_an_age

    def is_short(self, block: Block, logs: np.ndarray) -> bool:
        """Whether, at these filtered `logs`, stays near the last age count among a state's, or among those that end.

        Shares are within each state, as later data can make any state likely but treat all its ages alike.
        """
        assert self._folding is not None
        if self.ages < self._enough:  # no stay can be older than that yet
            return False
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

    def longer(self, block: Block) -> Block:
        """The block with stays followed further."""
        if (before := self.ages) >= self._most_ages:
            raise ValueError(
                f"durations: a stay may have lasted more than {before} steps, and following it further would pass the "
                f"limit of {MOST_STATES} states. The stream is unchanged. Use coarser steps."
            )
        self.ages = min(before + before // 2 + 1, self._most_ages)
        return self._block(block.steps)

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

    def _after_context(self, new: Steps) -> _Joined:
        observed, before = self._model.emission.columns_in(new), self.context and self.context.steps
        values = np.stack(list(observed.values()), 1) if self._event_dim else new.values
        columns, labels = None if None in observed else tuple(observed), new.labels
        column, names = Covariates(new, observed).column, [name for name, _ in reads_of(self._model)]
        if "sequence" in names and new.column("sequence") is None:  # Covariates would number it
            names = [name for name in names if name != "sequence"]
        covariates = {name: column(name) for name in names if name not in observed and column(name) is not None}
        if before is not None:
            had = self.context.covariates
            if values.shape[1:] != before.values.shape[1:] or had.keys() - covariates.keys():
                wanted = [*(before.columns or ()), *had]
                raise ValueError(f"value: expected the columns {wanted}, as before. Only observations may be missing.")
            if self._event_dim and set(columns or ()) == set(before.columns):
                values = np.stack([observed[name] for name in before.columns], 1)
            if labels is not None or before.labels is not None:
                each = [
                    np.full(len(part.values), None) if part.labels is None else part.labels for part in (before, new)
                ]
                labels = np.concatenate(each, dtype=object)
            unknown = np.full(len(before.values), np.nan)
            covariates = {name: _joined(had.get(name, unknown), column) for name, column in covariates.items()}
            kind = None if before.values.dtype == values.dtype else object
            columns, values = before.columns, np.concatenate([before.values, values], dtype=kind)
        return _Joined(values, len(values) * ONE, False, labels, columns=columns, covariates=covariates)

    def ahead(self, steps: int, future: Any) -> StructuredBinder:
        context = seen(self.context)
        known = replace(context.steps, frame=pd.DataFrame(context.covariates) if context.covariates else None)
        whole = lengthened(self._model, known, steps, future, self.timed)
        ages = max(self.ages, min(context.seen + steps, self._wanted))
        return self._with_ages(StructuredBinder(self._model, whole, self.values), ages)
