"""Times as people write them, read as numbers or dates."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.process import ignoring

TEMPORAL = (pd.DatetimeIndex, pd.PeriodIndex, pd.TimedeltaIndex)
_REMEDY = "Convert the column first, with pd.to_datetime(column, format=...)."


def read_times(given: np.ndarray | pd.Index, argument: str = "time") -> pd.Index:
    """Numbers stay numbers."""
    is_plain = isinstance(given, TEMPORAL) or (isinstance(given.dtype, np.dtype) and given.dtype.kind not in "OU")
    times = pd.Index(
        given if is_plain else [time.strip() if isinstance(time, str) else time for time in given.tolist()]
    )
    if isinstance(times, TEMPORAL):
        return times
    try:
        numbers = pd.to_numeric(times)
    except (TypeError, ValueError):
        with ignoring(UserWarning):  # pandas remarks on its guesses
            return _dates(times, argument)
    for number in numbers[~np.isfinite(numbers)]:
        raise ValueError(f"{argument}: expected finite numbers or dates, got {number}. Correct it, or drop the row.")
    return numbers


def with_digits_as_dates(numbers: pd.Index) -> pd.Index:
    """20210131 and 202101 are dates: as numbers, each new month or year would look like a gap."""
    if isinstance(numbers, TEMPORAL):
        return numbers
    for spelling, year in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        if len(numbers) and 1700 * year < numbers.min() <= numbers.max() < 2200 * year and not (numbers % 1).any():
            with suppress(ValueError):
                codes, found = pd.factorize(numbers.astype(np.int64))
                return pd.to_datetime(found.astype(str), format=spelling)[codes]
    return numbers


def _dates(times: pd.Index, argument: str) -> pd.Index:
    if all(isinstance(time, str) and re.fullmatch(r"\d{4}-?Q[1-4]", time) for time in times):
        return pd.PeriodIndex(times, freq="Q")
    if (dates := _attempt(times, format="ISO8601")) is not None:
        return dates
    if (dates := _attempt(times, format="ISO8601", utc=True)) is not None:
        # Offsets that change with the season: a daily reading is even by the wall clock, an hourly one in UTC.
        wall = pd.DatetimeIndex([pd.Timestamp(time).tz_localize(None) for time in times])
        return wall if (wall - wall.normalize()).nunique() == 1 else dates
    for spelling in (None, "mixed"):
        attempts = [_attempt(times, format=spelling, dayfirst=first) for first in (False, True)]
        if readings := [reading for reading in attempts if reading is not None]:
            year_first = times.astype(str).str.match(r"\d{4}")  # which is always followed by the month
            for row in np.flatnonzero((readings[0] != readings[-1]) & ~year_first):
                raise ValueError(
                    f"{argument}: {times[row]!r} could be {readings[0][row]:%d %B %Y} or {readings[1][row]:%d %B %Y}. "
                    + _REMEDY
                )
            return readings[0]
    unread = times[pd.to_datetime(times, format="mixed", errors="coerce", utc=True).isna().argmax()]
    raise ValueError(f"{argument}: expected numbers or dates, got {unread!r}. {_REMEDY}")


def _attempt(times: pd.Index, **options: Any) -> pd.DatetimeIndex | None:
    # pandas 2 warns of mixed offsets and gives objects, where pandas 3 refuses them.
    with suppress(TypeError, ValueError), ignoring(FutureWarning, ".*mixed time zones"):
        if isinstance(dates := pd.to_datetime(times, **options), pd.DatetimeIndex) and not dates.hasnans:
            return dates
    return None
