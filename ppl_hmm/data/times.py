"""Putting steps in the order of their times, and dealing with gaps."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps

MOST_FILLED = 10**8


def in_time_order(steps: Steps, given: np.ndarray, gaps: str | None) -> Steps:
    times, (sequence, _) = _parsed(given), steps.positions()
    ticks = _ticks(times)
    order = np.lexsort((ticks, sequence))
    steps, times = steps.take(order), times[order]
    follows = np.flatnonzero(sequence[1:] == sequence[:-1]) + 1
    spacings = ticks[order][follows] - ticks[order][follows - 1]
    for step in follows[spacings == 0]:
        raise ValueError(
            f"time: {times[step]} is repeated, at {steps.where(step)}. Drop or combine the repeats, "
            "or if they belong to different sequences, name those with by=."
        )
    if gaps == "ignore" or len(follows) == 0:
        return steps
    multiples = spacings / spacings.min()
    whole = np.round(multiples) if gaps else np.ones(len(multiples))
    shortest = follows[spacings.argmin()]
    for step in follows[np.abs(multiples - whole) > 1e-4]:
        remedy = (
            "Gaps must be multiples of the shortest: resample the data"
            if gaps
            else 'Pass gaps="missing" to fill gaps with missing steps'
        )
        raise ValueError(
            f"time: the spacing is uneven at {steps.where(step)}: {times[step - 1]} to {times[step]}, against "
            f"{times[shortest - 1]} to {times[shortest]}. {remedy}, "
            'or pass gaps="ignore" to take the rows as consecutive.'
        )
    if (filled := (whole - 1).sum()) > MOST_FILLED:
        raise ValueError(
            f"time: filling the gaps takes {filled:,.0f} steps, past the limit of {MOST_FILLED:,}. Resample."
        )
    advances = np.ones(len(order), np.int64)
    advances[follows] = whole
    return _with_gaps_filled(steps, times, advances.cumsum() - 1) if filled else steps


def _with_gaps_filled(steps: Steps, times: pd.Index, places: np.ndarray) -> Steps:
    rows = np.full(places[-1] + 1, -1)
    rows[places] = np.arange(len(places))
    filled = replace(steps.take(rows), offsets=np.append(places, len(rows))[steps.offsets])
    # The new steps have no row of their own, so all are indexed by time.
    index = _interpolated(times, places, np.maximum.accumulate(rows)).rename("time")
    if steps.several:
        names = pd.RangeIndex(steps.count) if steps.names is None else steps.names.to_flat_index()
        index = pd.MultiIndex.from_arrays([names[filled.positions()[0]], index], names=["sequence", "time"])
    return replace(filled, index=index)


def _interpolated(times: pd.Index, places: np.ndarray, before: np.ndarray) -> pd.Index:
    """Times for all the steps, from the known `times` at `places`. `before` is the known one that each follows."""
    ticks, after = _ticks(times), np.minimum(before + 1, len(places) - 1)
    spacing = (ticks[after] - ticks[before]) / np.maximum(places[after] - places[before], 1)
    ahead = (np.arange(len(before)) - places[before]) * spacing
    if ticks.dtype.kind == "f":
        return times[before] + ahead
    ahead = np.round(ahead).astype(np.int64)
    if not isinstance(times, pd.DatetimeIndex):
        return times[before] + (ahead.astype(times.dtype) if isinstance(times, pd.TimedeltaIndex) else ahead)
    unit, result = _unit(times), times[before].to_series(index=range(len(before)))
    for count in np.unique(ahead[ahead > 0]).tolist():
        offset = (
            pd.offsets.MonthEnd(count)
            if unit == "ends"
            else pd.DateOffset(**{unit: count})
            if unit
            else pd.Timedelta(count, times.unit)
        )
        result[ahead == count] += offset
    return pd.DatetimeIndex(result)


def _unit(times: pd.DatetimeIndex) -> str | None:
    """Months and days vary in length, so where the times are calendar dates they are counted as such."""
    wall = times.tz_localize(None)
    if (wall - wall.normalize()).nunique() > 1:
        return None
    return "ends" if wall.is_month_end.all() else "months" if wall.day.nunique() == 1 else "days"


def _ticks(times: pd.Index) -> np.ndarray:
    if isinstance(times, pd.DatetimeIndex) and (unit := _unit(times)):
        return times.tz_localize(None).to_period("D" if unit == "days" else "M").asi8
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return times.asi8
    return times.to_numpy(np.float64 if times.dtype.kind == "f" else np.int64)


def _parsed(given: np.ndarray) -> pd.Index:
    times = pd.Index(
        [value.strip() if isinstance(value, str) else value for value in given] if given.dtype.kind in "OU" else given
    )
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return times
    with suppress(TypeError, ValueError):
        if np.isfinite(numbers := pd.to_numeric(times)).all():
            return numbers
    for options in ({"format": "ISO8601"}, {"format": "ISO8601", "utc": True}):
        with suppress(TypeError, ValueError):
            return pd.to_datetime(times, **options)
    for spelling in (None, "mixed"):
        readings = [reading for first in (False, True) if (reading := _dates(times, spelling, first)) is not None]
        for row in np.flatnonzero(readings[0] != readings[-1]) if readings else ():
            raise ValueError(
                f"time: {times[row]!r} could be {readings[0][row]:%d %B %Y} or {readings[1][row]:%d %B %Y}. "
                "Convert the column first, with pd.to_datetime(column, format=...)."
            )
        if readings:
            return readings[0]
    unread = times[pd.to_datetime(times, format="mixed", errors="coerce", utc=True).isna().argmax()]
    raise ValueError(
        f"time: expected numbers or dates, got {unread!r}. Convert them with pd.to_datetime(column, format=...)."
    )


def _dates(times: pd.Index, spelling: Any, day_first: bool) -> pd.DatetimeIndex | None:
    with suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore", category=UserWarning):
        return pd.to_datetime(times, format=spelling, dayfirst=day_first)
    return None
