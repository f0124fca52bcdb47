"""Checks in one compiled pass. NumPy's would cost more than the answer on ten steps, and a copy on a genome."""

import numpy as np

from ppl_hmm.kernels.emitters import read_only
from ppl_hmm.kernels.jit import kernel


@kernel
def _count_outside(values: np.ndarray, least: float, most: float) -> int:
    count = 0
    for index in range(len(values)):
        count += (values[index] < least) | (values[index] > most)
    return count


def any_outside(values: np.ndarray, least: float, most: float) -> bool:
    """NaN is not outside."""
    return _count_outside(read_only(values.ravel()), least, most) > 0


@kernel
def normalise(rows: np.ndarray, tolerance: float) -> bool:
    """Divide each row by its sum, in place. Stop and return False at one that does not hold probabilities."""
    for row in range(rows.shape[0]):
        total, least = 0.0, 0.0
        for column in range(rows.shape[1]):
            total, least = total + rows[row, column], min(least, rows[row, column])
        if least < 0 or not abs(total - 1) <= tolerance:
            return False
        for column in range(rows.shape[1] if abs(total - 1) >= 1e-14 else 0):  # so that reading again changes nothing
            rows[row, column] /= total
    return True


@kernel
def extremes_of(values: np.ndarray) -> np.ndarray:
    """Each column's least and greatest (2, D), or NaN where it has no value."""
    lows, highs = np.full(values.shape[1], np.inf), np.full(values.shape[1], -np.inf)
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            value, low, high = values[row, column], lows[column], highs[column]
            lows[column], highs[column] = value if value < low else low, value if value > high else high
    found = np.zeros((2, values.shape[1]))
    for column in range(values.shape[1]):
        low, high = lows[column], highs[column]
        found[0, column], found[1, column] = (low, high) if low <= high else (np.nan, np.nan)
    return found


@kernel
def middles_and_ranges(extremes: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Of each column, and the least range. A constant column takes its own size as its range, or else one."""
    middles, ranges, least = np.zeros(extremes.shape[1]), np.zeros(extremes.shape[1]), np.inf
    for column in range(extremes.shape[1]):
        low, high = extremes[0, column], extremes[1, column]
        middles[column] = (low + high) / 2 if low <= high else 0.0
        ranges[column] = high - low if low < high else abs(middles[column]) if middles[column] else 1.0
        least = min(least, ranges[column])
    return middles, ranges, least


@kernel
def any_partly_missing(values: np.ndarray) -> bool:
    found = False
    for row in range(values.shape[0]):
        for column in range(1, values.shape[1]):
            found |= np.isnan(values[row, column]) != np.isnan(values[row, 0])
    return found


@kernel
def _largest_whole(values: np.ndarray) -> float:
    largest, are_whole = 0.0, True
    for value in values:
        largest = value if value > largest else largest
        are_whole &= not (value < 0 or value > np.floor(value))
    return largest if are_whole else np.inf


@kernel
def _narrow(values: np.ndarray, missing: int, out: np.ndarray) -> None:
    for index in range(len(values)):
        out[index] = values[index] if values[index] == values[index] else missing


def own_codes(values: np.ndarray, most: int | None = None) -> tuple[np.ndarray, np.ndarray] | None:
    """Values that can be their own codes, and what each code stands for. None if that takes more than `most` codes.

    Integers and single letters stay where they lie. Whole floats are narrowed, with one code more for NaN.
    """
    kind, most = values.dtype.kind, most or 32 + min(len(values) // 16, 2**16)
    if kind in "biu" or values.dtype in ("S1", "U1"):
        codes = values.view(f"u{values.itemsize}")
        if (largest := int(codes.max())) < most:
            return codes, np.arange(largest + 1, dtype=codes.dtype).view(values.dtype)
    elif values.dtype in ("f4", "f8") and len(values) > 4096:  # fewer would not repay the compiling
        values = read_only(np.ascontiguousarray(values))
        if (count := _largest_whole(values) + 1) <= most:
            _narrow(values, int(count), codes := np.empty(len(values), np.min_scalar_type(int(count))))
            return codes, np.arange(count)
    return None


@kernel
def _mark(codes: np.ndarray, is_used: np.ndarray) -> None:
    for code in codes:
        is_used[code] = True


def codes_used(codes: np.ndarray, count: int) -> np.ndarray:
    """Which of `own_codes`' are in use."""
    is_used = np.zeros(count + 1, bool)
    _mark(read_only(np.ascontiguousarray(codes)), is_used)
    return is_used[:count]
