"""The values that a user gives for a parameter, read and checked."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import as_array
from ppl_hmm.data.numbers import SUM_TOLERANCE, as_probabilities
from ppl_hmm.data.scans import any_outside

Support = Literal["simplex", "real", "nonnegative", "positive", "covariance", "unit", "angle", "whole", "rates"]
Axes = tuple[list[Any] | None, ...]  # the names along each dimension, where the user gave any


def read_parameter(name: str, support: Support, given: Any) -> tuple[np.ndarray, Axes]:
    """Read-only float64 values, with NaN for the entries left free."""
    values, entries, axes = (given.astype(np.float64, order="C"), given, ()) if is_plain(given) else _read(name, given)
    free = np.isnan(values)
    is_partial = np.count_nonzero(free) > 0
    if is_partial and (support == "covariance" or any(v is not None for v in np.array(entries, object)[free])):
        raise ValueError(f"{name}: expected numbers, got NaN. Where single entries can be left free, None marks them.")
    least = {"simplex": 1, "covariance": 2, "rates": 2}.get(support, 0)
    if values.size == 0 or values.ndim < least:
        raise ValueError(f"{name}: expected numbers in at least {least} dimension(s), got shape {values.shape}.")
    if support == "simplex":
        values = _partial_probs(name, values, free) if is_partial else as_probabilities(name, values)
    elif support == "rates":
        _check_range(name, "nonnegative", values := _without_diagonal(name, values))
    else:
        _check_range(name, support, values)
    if support == "covariance":
        _check_covariance(name, values)
    values.setflags(write=False)
    return values, axes


_COVARIANCES = {  # as hmmlearn and scikit-learn name them
    "diag": ' Write covariance="diagonal".',
    "full": " A full matrix is the default, so leave covariance out.",
    "tied": " For one matrix in all the states, write covariance=ph.Shared().",
    "spherical": ' No family is spherical. Write covariance="diagonal", or a program with ph.hidden_chain.',
}


def is_plain(given: Any) -> bool:
    return type(given) is np.ndarray and given.dtype.kind == "f"


def _read(name: str, given: Any) -> tuple[np.ndarray, Any, Axes]:
    """The values, the entries as they were given, and their names."""
    axes: Axes = ()
    try:
        if isinstance(given, str):
            raise TypeError
        if isinstance(given, Mapping):
            given = _table_of(given)
        if isinstance(given, pd.Series | pd.DataFrame):
            axes = tuple(None if axis.equals(pd.RangeIndex(len(axis))) else axis.tolist() for axis in given.axes)
        array = as_array(given, name) if isinstance(given, list | tuple) or np.ndim(given) else np.asarray(float(given))
        entries = array.tolist() if array.dtype == object else array
        values = np.array(entries, np.float64, order="C")
    except (TypeError, ValueError):
        remedy = f" For covariates, write ph.Formula({given!r:.200})." if isinstance(given, str) else ""
        if name == "covariance" and isinstance(given, str):
            remedy = _COVARIANCES.get(given, ' It may also be left out, or be "diagonal" or ph.Shared().')
        remedy += f" Add (), as in {given.__name__}(...)." if isinstance(given, type) else ""
        raise ValueError(
            f"{name}: expected an array of numbers with rows of one length, or a prior, got {given!r:.200}.{remedy}"
        ) from None
    return values, entries, axes


def _table_of(given: Mapping[Any, Any]) -> pd.Series | pd.DataFrame:
    """A dict by state, or a dict of dicts. pandas would take the outer keys as columns."""
    if all(isinstance(row, Mapping) for row in given.values()):
        return pd.DataFrame(list(given.values()), list(given))
    if any(np.ndim(row) for row in given.values()):
        return pd.DataFrame(as_array([list(row) for row in given.values()]), list(given), dtype=object)
    return pd.Series(list(given.values()), list(given), dtype=object)


def brief(values: Any) -> str:
    text = np.array2string(np.asarray(values), separator=", ", threshold=100, formatter={"all": "{:.4g}".format})
    return " ".join(text.split())


def _partial_probs(name: str, values: np.ndarray, free: np.ndarray) -> np.ndarray:
    known = np.where(free, 0.0, values)
    left, count = 1 - known.sum(-1, keepdims=True), free.sum(-1, keepdims=True)
    for row in np.argwhere((left < -SUM_TOLERANCE) & (count > 0)):
        raise ValueError(
            f"{name}{row[:-1].tolist() or ''}: the fixed entries sum to {1 - left[tuple(row)]:.9g}, past 1. Lower them."
        )
    whole = as_probabilities(name, np.where(free, np.maximum(left, 0) / np.maximum(count, 1), values))
    # A lone free entry, or any where nothing is left to share, has only one possible value.
    return np.where(free & (count > 1) & (left > 1e-12), np.nan, whole)


def _without_diagonal(name: str, values: np.ndarray) -> np.ndarray:
    if values.shape[-1] != values.shape[-2]:
        raise ValueError(f"{name}: expected a square matrix of rates, got shape {values.shape}.")
    rates, given = np.where(np.eye(values.shape[-1]), 0.0, values), values.diagonal(0, -2, -1)
    for place in np.argwhere((np.abs(given) > 0) & ~np.isclose(given, -rates.sum(-1), 1e-3, 0)):
        raise ValueError(
            f"{name}: on the diagonal expected 0, None or minus the row's sum, got {given[tuple(place)]:g} in row "
            f"{place[-1]}. Its entries are rates, not probabilities."
        )
    return rates


def _check_range(name: str, support: Support, values: np.ndarray) -> None:
    # Past these, a square overflows or vanishes, and a density would be NaN.
    most = 1e300 if name in ("variance", "covariance") else 1.0 if support == "unit" else 1e150
    least = {"positive": 1 / most, "nonnegative": 0.0, "unit": 0.0, "whole": 0.0}.get(support, -most)
    for place in np.argwhere((values < least) | (values > most)) if any_outside(values, least, most) else ():
        kind = support if support in ("positive", "nonnegative") else "real"
        raise ValueError(
            f"{name}{place.tolist() or ''}: expected a finite {kind} number, from {least:g} to {most:g}, "
            f"got {values[tuple(place)]}."
        )


def _check_covariance(name: str, values: np.ndarray) -> None:
    try:
        scales = np.linalg.norm(np.linalg.cholesky(values), axis=-1)
        is_valid = (np.abs(values - values.mT) <= 1e-5 * scales[..., None] * scales[..., None, :]).all()
    except np.linalg.LinAlgError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{name}: expected a symmetric, positive definite matrix (D, D) for each state, got shape {values.shape}: "
            f"{brief(values)}. For independent columns, pass np.diag(variances)."
        )
