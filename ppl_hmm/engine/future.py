"""An HMM's data lengthened by steps that are still to come, and the index of those steps."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import as_array
from ppl_hmm.data.dates import read_times, with_digits_as_dates
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.times import times_after, times_ahead, times_of
from ppl_hmm.engine.limits import check_count
from ppl_hmm.model.hmm import HMM


def nothing_for(model: HMM) -> Steps:
    """One missing step, of the shape that this model observes."""
    emission = model.emission
    width = len(emission.column_kinds())
    return Steps(np.full((1, width)[: 1 + emission.event_dim], np.nan), np.array([0, 1]), False)


def none_empty(steps: Steps) -> Steps:
    if len(empty := np.flatnonzero(steps.lengths == 0)):
        raise ValueError(
            f"data: sequence {empty[0]} is empty, so nothing follows it. Give it a missing step, or drop it."
        )
    return steps


class Horizon(NamedTuple):
    """What is to be forecast after each sequence."""

    steps: int
    future: Any = None  # the covariates
    times: np.ndarray | None = None  # how far ahead each step lies, in continuous time

    @classmethod
    def of(cls, steps: int | None, future: Any, times: Any) -> "Horizon":
        if (steps is None) == (times is None):
            raise ValueError("steps: expected either how many steps to forecast or, in continuous time, times=[...].")
        if times is None:
            check_count("steps", steps)
            return cls(cast(int, steps), future)
        given = pd.Index(np.atleast_1d(times) if np.ndim(times) < 2 else ["nested"])
        days: Any = given / pd.Timedelta(days=1) if given.dtype.kind == "m" else given
        ahead = np.array([np.nan] if given.dtype.kind == "M" else pd.to_numeric(days, errors="coerce"), float)
        if not (len(ahead) and np.isfinite(ahead).all() and (np.diff(ahead, prepend=0) > 0).all()):
            raise ValueError(
                "times: expected rising numbers above 0, which say how far to look past each sequence's last row, "
                f"got {times!r:.80}."
            )
        return cls(len(ahead), future, ahead)

    def check_suits(self, is_continuous: bool) -> None:
        if is_continuous and self.times is None:
            raise ValueError("steps: a model in continuous time has none. Say how far to look, as in times=[1, 5].")
        if self.times is not None and not is_continuous:
            raise ValueError("times: this model moves a step at a time. Give steps=, or use A=ph.ContinuousTime().")


def lengthened(model: HMM, steps: Steps, horizon: Horizon, timed: Steps | None = None) -> Steps:
    """Each sequence with so many steps more, whose observations are missing and whose covariates are the `future`.

    That follows the times of `timed`, if the steps do not hold their own.
    """
    count, future, ahead = horizon
    rows = np.insert(np.arange(len(steps.values)), np.repeat(steps.offsets[1:], count), -1)
    longer = replace(steps.take(rows), offsets=offsets_of(steps.lengths + count), index=None, times=None, to_come=count)
    known = covariates_in(model, steps)
    if future is not None and known.columns.empty:
        raise ValueError("future: this model has no covariates, so it has no use for them. Leave it out.")
    later = _in_order(pd.DataFrame(index=range(count)) if future is None else future, steps, count)
    later = later.iloc[slice(None) if ahead is not None else _time_order(later, timed or steps, count)]
    later, lasts = later.reset_index(drop=True), known.iloc[np.repeat(steps.offsets[1:] - 1, count)]
    reads = model.reads(model.emitted, groups=False)
    reads += [(name, lag + model.transitions.lag) for name, lag in model.reads(model.moved, groups=False)]
    times = None if ahead is None else times_ahead(steps, ahead)
    if times is not None and future is not None and all(lag >= count for _, lag in reads):
        raise ValueError(
            "future: the row at the start of a gap drives it, so the data's last row does, and these are never read. "
            "Change that row, or put an earlier time before this one."
        )
    if times is not None and (clock := (timed or steps).time_column) in known.columns:
        later[clock] = times.array
    for name in known.columns.difference(later.columns):
        is_held = times is not None and _never_changes(known[name], steps)
        if not is_held and any(read == name and lag < count for read, lag in reads):
            raise ValueError(
                f"future: the model reads the covariate {name!r}, so it needs its next {count} values. "
                f"Pass future=pd.DataFrame({{{name!r}: [...]}})."
            )
        later[name] = lasts[name].array  # it never changes, as a sequence's group; or these rows are never read
    places = np.where(rows < 0, len(known) + (rows < 0).cumsum() - 1, rows)
    if times is not None:
        longer.times = cast(pd.Index, steps.times).append(times)[places]
    return replace(longer, frame=pd.concat([known, later[known.columns]], ignore_index=True), rows=places)


def _never_changes(column: pd.Series, steps: Steps) -> bool:
    """Within a sequence. A lone row cannot show that, nor can the last few of a stream."""
    return steps.lengths.max() > 1 and not steps.continues and column.groupby(steps.positions()[0]).nunique().max() <= 1


def covariates_in(model: HMM, steps: Steps) -> pd.DataFrame:
    """The columns that it reads and does not observe, with a row for each step."""
    observed = model.emission.columns_in(steps)
    columns = {name: steps.column(name) for name, _ in model.reads() if name not in observed}
    return pd.DataFrame({name: v.array for name, v in columns.items() if v is not None}, range(len(steps.values)))


def _in_order(future: Any, steps: Steps, count: int) -> pd.DataFrame:
    """A row for each step to come, sequence by sequence."""
    if not isinstance(future, pd.DataFrame | pd.Series | dict):
        raise TypeError(f"future: expected a DataFrame of covariates by name, got {type(future).__name__}.")
    future = pd.DataFrame(future)
    future = future.reset_index([name for name in future.index.names if name and name not in future])
    for name in future.columns if steps.names is not None else ():
        own = steps.column(name)
        if own is not None and own.iloc[steps.offsets[:-1]].tolist() == list(steps.names) and len(future) > count:  # type: ignore[arg-type]
            sequence = pd.Index(steps.names).get_indexer(future[name])
            if not np.array_equal(np.sort(sequence), np.arange(steps.count).repeat(count)):
                raise ValueError(f"future: expected {count} rows for each {name!r} of the data, and no others.")
            future = future.iloc[sequence.argsort(kind="stable")]
            break
    if len(future) not in (count, count * steps.count):
        each = f", or that many for each of the {steps.count} sequences" * (steps.count > 1)
        raise ValueError(f"future: expected a row for each of the {count} steps{each}, got {len(future)}.")
    return future.iloc[np.arange(count * steps.count) % len(future)]


def _time_order(future: pd.DataFrame, steps: Steps, count: int) -> np.ndarray:
    """Its rows by time within each sequence, where it has times. If the data have them too, they must be the next."""
    order, times = np.arange(len(future)), times_of(steps)
    name = getattr(times, "name", None) if steps.times is None else steps.time_column
    is_dated = isinstance(future.index, pd.DatetimeIndex | pd.PeriodIndex)
    if not (is_named := name in future.columns and times is not None) and not is_dated:
        return order
    given, is_alike = future[name] if is_named else future.index, is_named or type(future.index) is type(times)
    for number, rows in enumerate(order.reshape(-1, count)):
        own = times[slice(*steps.offsets[number : number + 2])] if times is not None and is_alike else None
        expected = None if own is None else times_after(own, count)
        if expected is None and steps.times is None and not is_dated:
            continue  # the data's index only names its rows
        found = with_digits_as_dates(read_times(as_array(given.take(rows))))
        rows[:], found = rows[found.argsort()], found.sort_values()
        if not found.is_unique or found.hasnans or (expected is not None and not same_times(found, expected)):
            wanted = f"{count} different times" if expected is None else f"the times {expected[0]} to {expected[-1]}"
            raise ValueError(
                f"future: expected {wanted}, which follow sequence {number}, got {list(map(str, found))!r:.200}. "
                "Correct them, or leave the times out to take the rows in order."
            )
    return order


def same_times(found: pd.Index, expected: pd.Index) -> bool:
    if found.dtype.kind in "iuf" and expected.dtype.kind == "f":
        return np.allclose(found, expected, 1e-9, 0)
    return bool((found == expected).all())


def index_after(steps: Steps, horizon: Horizon) -> pd.Index:
    """The data's own times, continued; or where they cannot be, the steps' numbers."""
    count, later = horizon.steps, None if horizon.times is None else times_ahead(steps, horizon.times)
    if later is None and (times := times_of(steps)) is not None:
        later = _continued(times, steps, count)
    if later is None:
        later = pd.Index((steps.lengths[:, None] + np.arange(count)).reshape(-1), name="step")
    if not steps.several:
        return later
    names = pd.RangeIndex(steps.count) if steps.names is None else steps.names.to_flat_index()
    return pd.MultiIndex.from_arrays([names.repeat(count), later], names=["sequence", later.name])


def _continued(times: pd.Index, steps: Steps, count: int) -> pd.Index | None:
    if isinstance(times, pd.RangeIndex) and times.step > 0 and steps.lengths.min() > 1:  # all sequences at once
        rows = (steps.offsets[1:, None] + np.arange(count)).reshape(-1)
        return pd.Index(times.start + times.step * rows, name=times.name)
    parts: list[Any] = [times_after(times[start:stop], count) for start, stop in pairwise(steps.offsets)]
    return None if any(part is None for part in parts) else parts[0].append(parts[1:]).rename(times.name)
