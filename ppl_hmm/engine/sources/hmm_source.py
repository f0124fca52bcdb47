"""A stream of an HMM."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.batch import padded_log_probs
from ppl_hmm.engine.bound_hmm import BoundHMM, fixed_at_first, values_of
from ppl_hmm.engine.future import Horizon, lengthened, nothing_for
from ppl_hmm.engine.limits import check_size
from ppl_hmm.engine.newcomers import has_newcomers
from ppl_hmm.engine.params import Draws
from ppl_hmm.engine.particles import are_uneven, meets_newcomers, resampled
from ppl_hmm.engine.sources.base import MOST_ENTRIES, ONE, Block, seen
from ppl_hmm.engine.sources.reader import Reader
from ppl_hmm.kernels.transitions import MOST_STATES
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Layout, lay_out
from ppl_hmm.model.links import is_by_step
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.tables import count_draws, least_reach
from ppl_hmm.model.transitions.markov import TRUNCATION_ERROR

_NEGLIGIBLE = np.log(1e-15)  # share of a state's stays that may be near the last age
_LEAST_AGES = 16
_MOST_REMEMBERED = 2**16  # entries of the scores of symbols and counts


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


class HMMSource(Reader):
    """Lays out each block after the last few steps, which its lags may read."""

    def __init__(self, model: HMM, params: Params | Draws, columns: Any, chain: str | None) -> None:
        super().__init__(model := fixed_at_first(model, params), columns)
        if model.formulas and not model.codings:
            raise ValueError(
                "model: its formulas learn their coding from data, and a first step is too few. "
                "Pass a Fit or a posterior, or use model.resolve(data)."
            )
        if any(map(is_by_step, model.moved.values())):
            raise ValueError(
                "A: it has a matrix for each step of one data set, and a stream has no end. Use ph.filter."
            )
        self._values, self._as_learned = values_of(model, params), model
        self.may_resample = bool(model.formulas)
        self._wanted = 0  # the ages that nearly all stays fall within
        self._kept = max([1, *(lag + model.transitions.lag for _, lag in model.reads())])
        self._steady: Block | None = None  # where only the scores differ from step to step
        self._remembered: dict[Any, Block] = {}  # of symbols and counts
        if model.is_steady:
            self._steady = self._block_of(list(self.ahead(Horizon(1)).batches()), 0, None)
            self._arguments = model.arguments_at(model.emitted, self._values, {})

    def one(self, value: Any) -> Block:
        if self._steady is None:
            return self._block(self._step(value))
        is_key = (
            self._model.emission.is_discrete and isinstance(value, str | int | float | np.number) and value == value
        )
        if is_key and (block := self._remembered.get(value)):
            return block
        block = self._block(step := self._step(value))
        block = block._replace(steps=None) if step.times is None else block
        if is_key and len(self._remembered) * max(block.log_probs.size, 64) < _MOST_REMEMBERED:
            self._remembered = self._remembered | {value: block}  # the old one may be being pickled
        return block

    def blocks(self, data: Any) -> Iterator[Block]:
        steps, start = self._steps(data), 0
        is_weighted = self.is_weighted or meets_newcomers(self._model, Covariates(steps, {}))
        while start < len(steps.values):
            states = len(self._model.states) * max(2 * self.ages, 1) if start or self._steady else MOST_STATES
            transitions_by_step = self._model.transitions.is_continuous or bool(
                self._model.moved.keys() & self._model.varying
            )
            entries = states * len(self._model.states) ** transitions_by_step
            size = 1 if is_weighted else max(1, MOST_ENTRIES // (count_draws(self._values) * entries))
            rows = np.arange(start, start := min(start + size, len(steps.values)))
            yield self._block(replace(steps.take(rows), offsets=len(rows) * ONE))

    def _block(self, new: Steps) -> Block:
        if steady := self._steady:
            layout = lay_out(self._model, new)[1]
            log_probs = self._model.emission.log_probs(self._arguments, layout.numbers, 1)
            if not log_probs.max() < np.inf:
                BoundHMM(self._model, layout, self._values).check_possible()
            log_probs = log_probs if len(log_probs) == len(steady.A) else log_probs.repeat(len(steady.A), 0)
            return steady._replace(log_probs=padded_log_probs(log_probs, layout.labels, steady.targets), steps=new)
        whole = self._after_context(new if new.columns else self._named(new))
        count = len(whole.values)
        last = np.arange(max(count - self._kept, 0), count)
        layout = self._laid_out(whole, resamples=self.is_weighted and are_uneven(self.totals))
        labels = None if not len(layout.labels) else np.array([*self._model.states, None], object)[layout.labels[last]]
        times = None if whole.times is None else whole.times[last]
        kept = Steps(
            whole.values[last], len(last) * ONE, False, labels, columns=whole.columns, times=times, continues=True
        )
        total = len(new.values) + (self.context.seen if self.context else 0)
        context = _Context(kept, {name: column[last] for name, column in whole.covariates.items()}, total)
        if "first" in layout.starting and not layout.starting["first"][0].exists.all():
            raise ValueError('value: with pi="conditional" a stream begins at its first observation. Leave this out.')
        self._wanted = self._wanted or least_reach(self._model, self._values, layout, TRUNCATION_ERROR, MOST_STATES)
        # Ages count from the first step at the earliest, so following them for all the steps so far is exact.
        if self.ages < min(context.seen, self._enough):
            self.ages = min(max(context.seen, self.ages * 5 // 4, _LEAST_AGES), self._enough)
        batches = self._bound_to(layout, self.ages).batches()
        return self._block_of(list(batches), count - len(new.values), context)._replace(steps=new)

    def _laid_out(self, steps: Steps, *, resamples: bool) -> Layout:
        model, layout = lay_out(self._model, steps)
        if resamples or has_newcomers(self._model, model):
            totals = np.broadcast_to(self.totals, count_draws(self._values))
            rng = np.random.default_rng(self.context.seen if self.context else 0)
            self._values, self.ancestors = resampled(self._as_learned, model, self._values, totals, rng)
            self._model, self.is_weighted = model, True
        return layout

    def _bound_to(self, layout: Layout, ages: int) -> BoundHMM:
        shape = (count_draws(self._values), self._pairs_an_age * ages, len(self._model.states))
        check_size("durations: the stream's moves at all its draws", shape)
        return BoundHMM(self._model, layout, self._values, self._model.state_space(ages))

    def places(self, size: int, wider: int) -> np.ndarray:
        """Where each of `size` pairs of state and age lies among more."""
        before, after = size // self._pairs_an_age, wider // self._pairs_an_age
        return np.arange(size) // before * after + np.arange(size) % before

    @property
    def _pairs_an_age(self) -> int:
        return len(self._model.states) * (1 + self._model.initial.is_stationary)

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
        assert self._marginaliser is not None
        if self.ages < self._enough:  # no stay can be older than that yet
            return False
        states, ages = len(self._model.states), self.ages
        near = 3 * ages // 4 if ages < self._most_ages else ages - 1  # the margin is for forecasts
        ends = (block.A * (1 - self._marginaliser)).sum(-1)[:, : logs.shape[1]]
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
        for name, lag in self._model.reads():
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
        column, names = Covariates(new, observed).column, [name for name, _ in self._model.reads()]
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
        times = new.times if self._model.transitions.is_continuous else None
        times = times if before is None or times is None else before.times.append(times)
        known: dict[str, Any] = {"columns": columns, "times": times, "continues": before is not None}
        return _Joined(values, len(values) * ONE, False, labels, covariates=covariates, **known)

    def ahead(self, horizon: Horizon) -> BoundHMM:
        horizon.check_suits(self._model.transitions.is_continuous)
        if self._model.is_steady:
            one = lengthened(self._model, nothing_for(self._model), horizon._replace(steps=1))
            return self._bound_to(lay_out(self._model, one)[1], 0)
        context = seen(self.context)
        known = replace(context.steps, frame=pd.DataFrame(context.covariates) if context.covariates else None)
        whole = lengthened(self._model, known, horizon, self.timed)
        ages = max(self.ages, min(context.seen + horizon.steps, self._wanted))
        return self._bound_to(self._laid_out(whole, resamples=self.is_weighted), ages)
