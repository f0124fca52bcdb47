"""Putting steps in the order of their times, and dealing with gaps."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.dates import TEMPORAL, with_digits_as_dates
from ppl_hmm.data.steps import Steps

MOST_FILLED = 10**8


def _following(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """Each step's sequence, and the steps that are not the first of theirs."""
    sequence = steps.positions()[0]
    return sequence, np.flatnonzero(sequence[1:] == sequence[:-1]) + 1


def in_time_order(steps: Steps, times: pd.Index) -> Steps:
    (sequence, follows), ticks, steps.times = _following(steps), _ticks_of(times), times
    if (ticks[follows] < ticks[follows - 1]).any():
        ranks, found = pd.factorize(ticks, sort=True)
        order = np.argsort(sequence * len(found) + ranks, kind="stable")
        steps, times, ticks = steps.take(order), times[order], ticks[order]
    for step in follows[ticks[follows] == ticks[follows - 1]]:
        raise ValueError(
            f"time: {times[step]} is repeated, at {steps.where(step, 'time')}. Drop or combine the repeats, "
            "or if they belong to different sequences, name those with by=."
        )
    return steps


def at_their_times(steps: Steps) -> Steps:
    """For continuous time: with numbers, dates or durations as times. Without `time=`, an index of dates serves."""
    if (times := times_of(steps)) is None or (steps.times is None and not isinstance(times, TEMPORAL)):
        raise ValueError(
            'data: continuous time needs the time of each row. Pass Sequences(frame, by="subject", time="column").'
        )
    if times is steps.times and not isinstance(times, pd.PeriodIndex):
        return steps
    if times.hasnans:
        raise ValueError(f"data, {steps.where(int(times.isna().argmax()))}: it has no time. Fill it in, or drop it.")
    return in_time_order(replace(steps), times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times)


def gaps_into(steps: Steps) -> np.ndarray:
    """The time from the step before, or 0 at a sequence's first. Dates count in days. With no times, it is one."""
    gaps, follows, times = np.zeros(len(steps.values)), _following(steps)[1], steps.times
    if times is None:
        gaps[follows] = 1.0
    else:
        between = times[follows] - times[follows - 1] if isinstance(times, TEMPORAL) else np.diff(times)[follows - 1]
        gaps[follows] = between / pd.Timedelta(days=1) if isinstance(times, TEMPORAL) else between
    return gaps


def times_ahead(steps: Steps, ahead: np.ndarray) -> pd.Index:
    """For each sequence in turn, the times that lie so far past its last."""
    lasts, ahead = steps.times[steps.offsets[1:] - 1].repeat(len(ahead)), np.tile(ahead, steps.count)  # type: ignore[index]
    return (lasts + (pd.to_timedelta(ahead, "D") if isinstance(lasts, TEMPORAL) else ahead)).rename(steps.time_column)


def on_a_grid(steps: Steps) -> Steps:
    """For discrete time: evenly spaced, with any gaps filled or ignored as `Sequences` was told."""
    if steps.times is None:
        return steps
    (sequence, follows), gaps = _following(steps), steps.gaps
    steps = replace(steps, times=(times := with_digits_as_dates(steps.times)))
    if gaps == "ignore" or len(follows) == 0:
        return steps
    clock = _Clock(times, sequence)
    spacings = clock.ticks[follows] - clock.ticks[follows - 1]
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
            f"time: the spacing is uneven at {steps.where(step, 'time')}: {times[step - 1]} to {times[step]}, against "
            f"{times[shortest - 1]} to {times[shortest]}. {remedy}, "
            'or pass gaps="ignore" to take the rows as consecutive. For visits at any times, use '
            "HMM(..., A=ph.ContinuousTime())."
        )
    if (filled := (whole - 1).sum()) > MOST_FILLED:
        raise ValueError(
            f"time: filling the gaps takes {filled:,.0f} steps, past the limit of {MOST_FILLED:,}. Resample."
        )
    advances = np.ones(len(times), np.int64)
    advances[follows] = whole
    return _with_gaps_filled(steps, clock, advances.cumsum() - 1, spacings.min()) if gaps else steps


def times_of(steps: Steps) -> pd.Index | None:
    """Each step's time: from `time=`, else from the data's own index."""
    times = steps.index if steps.times is None else steps.times
    return times.get_level_values(-1) if isinstance(times, pd.MultiIndex) else times


def check_dates_in_order(steps: Steps) -> None:
    """Without `time=` the rows are taken as they come, but a file with its newest row first would run backwards."""
    index = steps.index
    if index is None or not isinstance(index.levels[-1] if isinstance(index, pd.MultiIndex) else index, TEMPORAL):
        return
    times: Any = times_of(steps)
    if times.is_monotonic_increasing:
        return
    rows = np.flatnonzero(times.notna())
    ticks, sequence = times.asi8[rows], steps.positions()[0][rows]
    for place in np.flatnonzero((ticks[1:] < ticks[:-1]) & (sequence[1:] == sequence[:-1]))[:1]:
        raise ValueError(
            f"data, {steps.where(int(rows[place + 1]))}: its index goes back in time, from {times[rows[place]]}. Sort "
            "the rows with sort_index(), or name separate sequences with Sequences(..., by=...). To take the rows as "
            "they stand, use reset_index(drop=True)."
        )


def times_after(times: pd.Index, count: int) -> pd.Index | None:
    """The next `count` times of one sequence, or None unless its last ones are evenly spaced."""
    if isinstance(times, pd.DatetimeIndex):
        spacing = times.freq or (len(times) > 5 and pd.DatetimeIndex(times, freq="infer").freq)
        if spacing:
            return pd.date_range(times[-1], periods=count + 1, freq=spacing)[1:]
    if len(times) < 2 or not (isinstance(times, pd.PeriodIndex) or times.dtype.kind in "iufmM") or times.hasnans:
        return None
    clock = _Clock(times := times[-12:], np.zeros(len(times), np.int64))
    spacings = np.diff(clock.ticks)
    if spacings[-1] <= 0 or not np.allclose(spacings, spacings[-1], 1e-4, 0):
        return None
    return clock.later(np.full(count, len(times) - 1), np.arange(1, count + 1) * spacings[-1])


def _with_gaps_filled(steps: Steps, clock: "_Clock", places: np.ndarray, spacing: float) -> Steps:
    rows = np.full(places[-1] + 1, -1)
    rows[places] = np.arange(len(places))
    filled = replace(steps.take(rows), offsets=np.append(places, len(rows))[steps.offsets])
    # The new steps have no row of their own, so all are indexed by time.
    before = np.maximum.accumulate(rows)
    index = clock.later(before, (np.arange(len(rows)) - places[before]) * spacing).rename("time")
    filled.times = index
    if steps.several:
        names = pd.RangeIndex(steps.count) if steps.names is None else steps.names.to_flat_index()
        index = pd.MultiIndex.from_arrays([names[filled.positions()[0]], index], names=["sequence", "time"])
    return replace(filled, index=index)


class _Clock:
    """Times as `ticks` whose differences can be compared.

    Months and days vary in length, so where each sequence keeps to one day of the month or one time of day,
    the ticks count months or days.
    """

    def __init__(self, times: pd.Index, sequence: np.ndarray) -> None:
        self.times, self._unit = times, None
        if isinstance(times, pd.DatetimeIndex):
            self._wall = wall = times.tz_localize(None)
            self._time_of_day = wall - wall.normalize()
            if (self._time_of_day == _least_of_each(self._time_of_day, sequence)).all():
                self._day = _least_of_each(np.where(wall.is_month_end, 31, wall.day), sequence)
                self._unit = "M" if (wall.day == np.minimum(self._day, wall.days_in_month)).all() else "D"
        self.ticks = _ticks_of(self._wall.to_period(self._unit) if self._unit else times)

    def later(self, rows: np.ndarray, ticks: np.ndarray) -> pd.Index:
        """The times that many `ticks` after those of `rows`."""
        times = self.times[rows]
        if self.ticks.dtype.kind == "f":
            return times + ticks
        ticks = np.round(ticks).astype(np.int64)
        if not self._unit:
            return times + (ticks.astype(f"m8[{times.unit}]") if times.dtype.kind in "mM" else ticks)
        periods = self._wall[rows].to_period(self._unit) + ticks
        wall = periods.to_timestamp() + self._time_of_day[rows]
        if self._unit == "M":
            wall += pd.to_timedelta(np.minimum(self._day[rows], periods.days_in_month) - 1, "D")
        dates = wall.tz_localize(times.tz, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward")
        return times.where(ticks == 0, dates.as_unit(times.unit))


def _ticks_of(times: pd.Index) -> np.ndarray:
    return (
        times.asi8
        if isinstance(times, TEMPORAL)
        else times.to_numpy(np.float64 if times.dtype.kind == "f" else np.int64)
    )


def _least_of_each(values: Any, sequence: np.ndarray) -> np.ndarray:
    return pd.Series(values).groupby(sequence).transform("min").to_numpy()
