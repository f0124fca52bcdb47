"""Checks in one compiled pass. On ten steps, NumPy's reductions would cost more than the answer itself."""

import numpy as np

from ppl_hmm.kernels.jit import kernel


def frozen(values: np.ndarray) -> np.ndarray:
    """A read-only view. Numba compiles once for arrays that can be written, and again for those that cannot."""
    view = values.view()
    view.setflags(write=False)
    return view


@kernel
def _count_outside(values: np.ndarray, least: float, most: float) -> int:
    count = 0
    for index in range(len(values)):
        count += (values[index] < least) | (values[index] > most)
    return count


def any_outside(values: np.ndarray, least: float, most: float) -> bool:
    """NaN is not outside."""
    return _count_outside(frozen(values.ravel()), least, most) > 0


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
def middles_and_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Of each column, and the least range. A constant column takes its own size as its range, or else one."""
    middles, ranges, least = np.zeros(values.shape[1]), np.zeros(values.shape[1]), np.inf
    for column in range(values.shape[1]):
        low, high = np.inf, -np.inf
        for value in values[:, column]:
            low, high = value if value < low else low, value if value > high else high
        middles[column] = (low + high) / 2 if low <= high else 0.0
        ranges[column] = high - low if low < high else abs(middles[column]) if middles[column] else 1.0
        least = min(least, ranges[column])
    return middles, ranges, least
