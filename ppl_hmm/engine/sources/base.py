"""What all of a stream's sources share."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.dates import TEMPORAL
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import times_after, times_of
from ppl_hmm.engine.batch import Batch
from ppl_hmm.engine.future import same_times

MOST_ENTRIES = 2**20  # of a block's tables; a longer block is taken in parts
_MOST_TIMES = 12  # enough to tell the next ones
ONE = np.array([0, 1])


class Block(NamedTuple):
    log_pi: np.ndarray  # (draws, K)
    A: np.ndarray  # (draws, 1 or steps, K, columns)
    targets: np.ndarray
    log_probs: np.ndarray  # (draws, steps, stride)
    context: Any = None  # what the next block needs of this one
    steps: Any = None  # the data, for their times and to score them again with more ages


class Source:
    """Each kind has `is_block(value)`, `one(value)`, `blocks(data)`, and `ahead(horizon)`: a bound
    model whose last steps are those to come, or else whose last step is like them all."""

    lanes: Any = ()
    context: Any = None
    timed: Steps | None = None  # the last few steps that came with times, unless others have come since
    totals = np.zeros(1)  # each draw's log-likelihood so far
    may_resample = False
    is_weighted = False  # whether the draws count by those, as they do once a new member's effects are among them
    ancestors: np.ndarray | None = None  # if the draws have just been resampled, the one that each comes from
    ages = 0  # how far stays are followed
    _marginaliser: np.ndarray | None = None

    def marginal(self, probs: np.ndarray) -> np.ndarray:
        return probs if self._marginaliser is None else probs @ self._marginaliser

    def _block_of(self, batches: list[Batch], skipped: int, context: Any) -> Block:
        """All but the first steps of these chains."""
        bound, (pi, A) = batches[0].first, map(np.concatenate, zip(*[batch.transitions() for batch in batches]))
        self.lanes, which = bound.chain.transitions.lanes, bound.chain.transitions.which
        self._marginaliser = None if bound.space.owners is None else np.eye(len(bound.states))[bound.space.owners]
        log_probs = np.concatenate([batch.log_probs()[:, skipped:] for batch in batches])
        A = np.ascontiguousarray(A[:, which[skipped:]] if len(which) else A)
        with np.errstate(divide="ignore"):
            return Block(np.log(pi[:, 0]), A, batches[0].targets, log_probs, context)


def one_sequence(steps: Steps) -> Steps:
    if steps.count > 1:
        raise ValueError(f"value: a stream follows one sequence, got {steps.count}. Give each a Stream of its own.")
    return steps


def seen(context: Any) -> Any:
    if context is None:
        raise ValueError("The stream has seen nothing yet, and this model needs a step to go on from. Call update.")
    return context


def _are_alike(earlier: pd.Index, later: pd.Index) -> bool:
    """Whether they can be times of one clock."""
    if earlier.dtype.kind == later.dtype.kind == "M":
        return (earlier.tz is None) == (later.tz is None)
    return earlier.dtype == later.dtype or {earlier.dtype.kind, later.dtype.kind} <= set("iuf")


def check_follows(before: Steps | None, new: Steps, is_continuous: bool = False) -> None:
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
    expected = times_after(earlier, 1) if is_declared and new.gaps != "ignore" and not is_continuous else None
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
