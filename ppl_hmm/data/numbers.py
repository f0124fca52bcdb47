"""Values read as numbers, counts or probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.scans import any_outside, normalise

Where = Callable[..., str]  # as Steps.where

# Wide enough for float32 and for five typed digits; too narrow for .33 three times.
SUM_TOLERANCE = 2e-5

_NOT_NUMBERS = {np.datetime64, np.timedelta64, np.complex64, np.complex128}  # NumPy would cast them all the same


def as_numbers(values: np.ndarray, argument: str, where: Where, kept: tuple[np.dtype, ...] = ()) -> np.ndarray:
    """Float64, with NaN for what is missing, unless their type is to be `kept`. Numbers written as text are read."""
    try:
        kind = values.dtype.kind
        if kind not in "biufOUST" or (kind == "O" and not _NOT_NUMBERS.isdisjoint(map(type, values.flat))):
            raise TypeError
        numbers = np.ascontiguousarray(values, None if values.dtype in kept else np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.empty(values.shape)
        for place, value in np.ndenumerate(values):
            numbers[place] = _number(value, argument, where, place)
    if numbers.dtype.kind == "f" and any_outside(numbers, -1e150, 1e150):
        place = np.unravel_index((np.abs(numbers) > np.float64(1e150)).argmax(), numbers.shape)
        raise ValueError(
            f"{argument}, {where(*map(int, place[:2]))}: expected a finite number below 1e150, "
            f"got {numbers[place]}. Use NaN or None for a missing value."
        )
    return numbers


def _number(value: Any, argument: str, where: Where, place: tuple[int, ...]) -> float:
    if not value.strip() if isinstance(value, str) else pd.isna(value) is True:
        return np.nan
    try:
        if type(value) in _NOT_NUMBERS:
            raise TypeError
        return float(value)
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str) and "," in value:
            remedy = 'A comma could mark decimals or thousands: read the file with decimal="," or thousands=",".'
        elif isinstance(value, tuple):
            remedy = "Give several sequences as lists, not tuples."
        else:
            remedy = "Use NaN or None for a missing value (read_csv's na_values=), and a Categorical for symbols."
        shown = str(value) if isinstance(value, str) else value
        raise ValueError(f"{argument}, {where(*place[:2])}: expected a number, got {shown!r}. {remedy}") from None


def as_counts(values: np.ndarray, argument: str, where: Where) -> np.ndarray:
    """Whole numbers of 0 or more: integers as they are, and anything else as floats with NaN for what is missing."""
    if values.dtype.kind in "iu" and values.min() >= 0:
        return values
    counts = as_numbers(values, argument, where)
    for step in np.flatnonzero((counts < 0) | (counts > np.floor(counts))):
        raise ValueError(
            f"{argument}, {where(int(step))}: expected a count, a whole number of 0 or more, got {counts[step]:.15g}. "
            "Use NaN or None for a missing value, and a Normal emission for measurements."
        )
    return counts


def as_probabilities(name: str, values: np.ndarray) -> np.ndarray:
    """Check that the last axis holds probabilities, and take out their rounding."""
    probs = np.array(values, np.float64, order="C")
    if normalise(probs.reshape(-1, values.shape[-1]), SUM_TOLERANCE):
        return probs
    totals = values.sum(-1, keepdims=True)
    for place in np.argwhere(~(values >= 0)):
        raise ValueError(
            f"{name}{place.tolist()}: expected a probability from 0 to 1, got {values[tuple(place)]}. "
            "If these are logs, pass np.exp of them."
        )
    row = np.argwhere(~(np.abs(totals - 1) <= SUM_TOLERANCE))[0]
    remedy = "If they are rounded or are counts, divide them by their sum."
    if values.ndim > 1 and np.abs(values.sum(-2) - 1).max() <= SUM_TOLERANCE:
        remedy = f"Its columns sum to 1, so it looks transposed: row i belongs to state i. Pass {name}.T."
    raise ValueError(
        f"{name}{row[:-1].tolist() or ''}: expected probabilities that sum to 1, "
        f"got a sum of {totals[tuple(row)]:.9g}. {remedy}"
    )
