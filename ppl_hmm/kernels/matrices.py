"""Algebra on small matrices. Numba's own goes through LAPACK: slow to compile and to call, and it raises."""

import numpy as np

from ppl_hmm.kernels.jit import Pointer, small
from ppl_hmm.kernels.simd import at


@small
def matrix_at(source: Pointer, rows: int, columns: int, apart: int) -> np.ndarray:
    """A copy of the matrix whose rows begin `apart` from each other."""
    matrix = np.empty((rows, columns))
    for i in range(rows):
        for j in range(columns):
            matrix[i, j] = source[i * apart + j]
    return matrix


@small
def add_to(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(target.size):
        at(target, index)[0] += at(source, index)[0]


@small
def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor, from the lower triangle. It holds NaN where the matrix is not positive definite."""
    lower = np.zeros(matrix.shape)
    for i in range(len(matrix)):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@small
def invert_lower(lower: np.ndarray) -> np.ndarray:
    inverse = np.zeros(lower.shape)
    for i in range(len(lower)):
        for j in range(i + 1):
            rest = 1.0 if i == j else 0.0
            for k in range(j, i):
                rest -= lower[i, k] * inverse[k, j]
            inverse[i, j] = rest / lower[i, i]
    return inverse


@small
def transposed(matrix: np.ndarray) -> np.ndarray:
    result = np.zeros((matrix.shape[1], matrix.shape[0]))
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            result[j, i] = matrix[i, j]
    return result


@small
def cross(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left.T @ right."""
    result = np.zeros((left.shape[1], right.shape[1]))
    for k in range(left.shape[0]):
        for i in range(left.shape[1]):
            for j in range(right.shape[1]):
                result[i, j] += left[k, i] * right[k, j]
    return result


@small
def solve(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Overwrite `vector` with the solution, by Gauss-Jordan elimination, which spoils the matrix."""
    size = len(vector)
    for j in range(size):
        pivot = j
        for i in range(j, size):
            pivot = i if abs(matrix[i, j]) > abs(matrix[pivot, j]) else pivot
        vector[j], vector[pivot] = vector[pivot], vector[j]
        for k in range(size):
            matrix[j, k], matrix[pivot, k] = matrix[pivot, k], matrix[j, k]
        for i in range(size):
            factor = matrix[i, j] / matrix[j, j] * (i != j)
            vector[i] -= factor * vector[j]
            for k in range(j, size):
                matrix[i, k] -= factor * matrix[j, k]
    for i in range(size):
        vector[i] /= matrix[i, i]
