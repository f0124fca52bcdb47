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
def solve_lower(lower: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Overwrite `vector` with the inverse of `lower` times it, and return it."""
    for i in range(len(vector)):
        rest = vector[i]
        for k in range(i):
            rest -= lower[i, k] * vector[k]
        vector[i] = rest / lower[i, i]
    return vector


@small
def solve_upper(lower: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The same with its transpose."""
    for i in range(len(vector) - 1, -1, -1):
        vector[i] /= lower[i, i]
        for k in range(i):
            vector[k] -= lower[i, k] * vector[i]
    return vector


@small
def diagonalise(matrix: np.ndarray) -> np.ndarray:
    """Rotate a positive definite matrix to its eigenvalues, by Jacobi's method. Return the eigenvectors, as rows."""
    size, vectors, is_done = len(matrix), np.zeros(matrix.shape), False
    for i in range(size):
        vectors[i, i] = 1.0
    while not is_done:
        is_done = True
        for p in range(size):
            for q in range(p):
                if matrix[p, q] ** 2 > 1e-30 * abs(matrix[p, p] * matrix[q, q]) + 1e-300:
                    ratio = (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
                    tangent = (1.0 if ratio >= 0 else -1.0) / (abs(ratio) + np.sqrt(1 + ratio * ratio))
                    _rotate(at(matrix, p * size), at(matrix, q * size), size, np.int64(1), tangent)
                    _rotate(at(matrix, p), at(matrix, q), size, size, tangent)
                    _rotate(at(vectors, p * size), at(vectors, q * size), size, np.int64(1), tangent)
                    matrix[p, q], matrix[q, p], is_done = 0.0, 0.0, False
    return vectors


@small
def _rotate(first: Pointer, second: Pointer, count: int, apart: int, tangent: float) -> None:
    cosine = 1 / np.sqrt(1 + tangent * tangent)
    for k in range(0, count * apart, apart):
        first[k], second[k] = cosine * (first[k] - tangent * second[k]), cosine * (second[k] + tangent * first[k])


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
