"""What all of a stream's sources share, and how an HMM's reads what arrives."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import as_array, is_sequence
from ppl_hmm.data.dates import TEMPORAL
from ppl_hmm.data.sequences import Sequences, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import times_after, times_of
from ppl_hmm.model.hmm import Params
from ppl_hmm.model.layout import reads_of
from ppl_hmm.queries.batch import Batch
from ppl_hmm.queries.params import Draws
from ppl_hmm.workflow.emissions import names_in, symbols_in
from ppl_hmm.workflow.future import nothing_for, same_times

MOST_ENTRIES = 2**20  # of a block's tables; a longer block is taken in parts
_MOST_TIMES = 12  # enough to tell the next ones
ONE = np.array([0, 1])


class Block(NamedTuple):
    log_pi: np.ndarray  # (draws, K)
    A: np.ndarray  # (draws, 1 or steps, K, K)
    scores: np.ndarray  # (draws, steps, stride)
    context: Any = None  # what the next block needs of this one
    steps: Any = None  # the data, for their times and to score them again with more ages


class Source:
    """Each kind has `is_block(value)`, `one(value)`, `blocks(data)`, and `ahead(steps, future)`: a binder of
    chains whose last `steps` steps are those to come, or else whose last step is like them all."""

    lanes: Any = ()
    context: Any = None
    timed: Steps | None = None  # the last few steps that came with times, unless others have come since
    ages = 0  # how far stays are followed
    _folding: np.ndarray | None = None

    def folded(self, probs: np.ndarray) -> np.ndarray:
        return probs if self._folding is None else probs @ self._folding

    def _block_of(self, batches: list[Batch], skipped: int, context: Any) -> Block:
        """All but the first steps of these chains."""
        bound, (pi, A) = batches[0].first, map(np.concatenate, zip(*[batch.moves() for batch in batches]))
        self.lanes, which = bound.chain.moves.lanes, bound.chain.moves.which
        self._folding = None if bound.owners is None else np.eye(len(bound.states))[bound.owners]
        scores = np.concatenate([batch.scores()[:, skipped:] for batch in batches])
        with np.errstate(divide="ignore"):
            return Block(
                np.log(pi[:, 0]), np.ascontiguousarray(A[:, which[skipped:]] if len(which) else A), scores, context
            )


def one_sequence(steps: Steps) -> Steps:
    if steps.count > 1:
        raise ValueError(f"value: a stream follows one sequence, got {steps.count}. Give each a Stream of its own.")
    return steps


def seen(context: Any) -> Any:
    if context is None:
        raise ValueError("The stream has seen nothing yet, and this model needs a step to go on from. Call update.")
    return context


class OfHMM(Source):
    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        self._model, self.values, self._columns = model, values, columns
        self._event_dim, self._symbols = model.emission.event_dim, symbols_in(model.emission)
        self._learned = names_in(model.emission) or ((model.column,) if model.column else ())

    def is_block(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._symbols is not None and self._symbols._is_spelt_out(value)
        if isinstance(value, pd.Series):
            return not (self._event_dim or self._is_row(value))
        if self._event_dim and isinstance(value, list | tuple):
            return any(is_sequence(row) or isinstance(row, tuple) for row in value)
        return isinstance(value, Sequences) or (is_sequence(value) and getattr(value, "ndim", 1) > self._event_dim)

    def _is_row(self, value: pd.Series) -> bool:
        """Of a table. Where the model reads no other column, text may also be the index of a block."""
        if not all(isinstance(name, str) for name in value.index):
            return False
        return bool(self._columns or reads_of(self._model)) or any(name in value.index for name in self._learned)

    def _step(self, value: Any) -> Steps:
        if isinstance(value, float) and not self._event_dim:
            return Steps(np.array([value]), ONE, False)
        if isinstance(value, dict | pd.Series):
            return self._steps(pd.DataFrame([dict(value)]))
        if not self._event_dim:
            return Steps(as_array([value], "value"), ONE, False)
        return nothing_for(self._model) if pd.isna(value) is True else Steps(as_array(value, "value")[None], ONE, False)

    def _steps(self, data: Any) -> Steps:
        if isinstance(data, pd.DataFrame):
            time, gaps = self._model.timing or (None, "even")
            timing: Any = {"time": time, "gaps": None if gaps == "even" else gaps}
            columns = self._columns or self._observed_among([name for name in data.columns if name != time])
            is_timed = time is not None and (time in data.columns or time in data.index.names)
            data = Sequences(data, columns=columns, **(timing if is_timed else {}))
        check_follows(self.timed, steps := one_sequence(read(data, self._event_dim)))
        return steps

    def _observed_among(self, given: list[Any]) -> list[Any]:
        learned = [name for name in given if str(name) in map(str, self._learned)]
        if learned and len(learned) == len(self._learned):
            return learned
        covariates = {name for name, lag in reads_of(self._model) if not lag}
        others = [name for name in given if name not in covariates]
        if self._event_dim:
            return others  # the emission checks them itself
        if self._learned:
            raise ValueError(
                f"value: the model was learned on the column {self._learned[0]!r}, got {given}. Give it, as None "
                "if it is missing, or name another with Stream(columns=...)."
            )
        if len(others) != 1:
            raise ValueError(f"value: any of {others} could be the observation. Name it with Stream(columns=...).")
        return others


def _are_alike(earlier: pd.Index, later: pd.Index) -> bool:
    """Whether they can be times of one clock."""
    if earlier.dtype.kind == later.dtype.kind == "M":
        return (earlier.tz is None) == (later.tz is None)
    return earlier.dtype == later.dtype or {earlier.dtype.kind, later.dtype.kind} <= set("iuf")


def check_follows(before: Steps | None, new: Steps) -> None:
    """Dates must not go back. Times that were declared must be the very next, unless their gaps are ignored."""
    if before is None or not len(before.values) or (times := times_of(new)) is None:
        return
    earlier: Any = before.index
    is_declared = before.times is not None and new.times is not None
    if not (is_declared or isinstance(times, TEMPORAL)) or not _are_alike(earlier, times):
        return
    if times[0] < earlier[-1] or (is_declared and times[0] == earlier[-1]):
        raise ValueError(
            f"value: its first time is {times[0]}, but the stream has already reached {earlier[-1]}. The stream is "
            "unchanged. Pass only the later rows, or start a new Stream."
        )
    expected = times_after(earlier, 1) if is_declared and new.gaps != "ignore" else None
    if expected is not None and not same_times(times[:1], expected):
        raise ValueError(
            f"value: expected the time {expected[0]}, got {times[0]}. The stream is unchanged. Pass each step between "
            'as a row with a missing observation, or take the rows as consecutive with Sequences(..., gaps="ignore").'
        )


def timed_after(before: Steps | None, new: Steps) -> Steps:
    """Once `time=` has named a column, the name is kept, even while the times are not known."""
    times, earlier, column = times_of(new), times_of(before) if before else None, new.time_column
    if before and before.time_column is not None and new.times is None:
        times, column = None, before.time_column
    if times is None:
        times = pd.Index([])
    elif earlier is not None and _are_alike(earlier, times) and (new.times is not None or earlier.name == times.name):
        times = (earlier.tz_convert(times.tz) if getattr(times, "tz", None) else earlier).append(times[-_MOST_TIMES:])
    times = times[-_MOST_TIMES:]
    declared = None if column is None and new.times is None else times
    return Steps(np.zeros(len(times)), len(times) * ONE, False, index=times, times=declared, time_column=column)
