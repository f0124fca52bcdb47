"""Linear algebra on batches of small matrices, unrolled a row or a column at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_hmm.tape.exponential import exponentials
from ppl_hmm.tape.opcodes import Op
from ppl_hmm.tape.symbolic import Symbolic, apply, log, stack, where

_LARGEST_PRODUCT = 20_000_000  # Every multiplication is a cell, and BLAS is the better tool long before this.
_LARGEST_SYSTEM = 64  # Pivoting records a step for each pair of rows.


def _transpose(a: Symbolic) -> Symbolic:
    return a.moved(np.swapaxes, -1, -2)


def _diagonal(a: Symbolic) -> Symbolic:
    return a.moved(np.diagonal, 0, -2, -1)


def _matmul(a: Symbolic, b: Symbolic) -> Symbolic:
    if a.cells.size * b.shape[-1] > _LARGEST_PRODUCT:
        raise NotImplementedError(f"a matrix product of more than {_LARGEST_PRODUCT:,} multiplications")
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def _added(product: Callable[[Symbolic, Symbolic], Symbolic]) -> Callable[..., Symbolic]:
    return lambda x, a, b, beta=1, alpha=1: alpha * product(a, b) + (beta * x if beta else 0)


def _matvec(a: Symbolic, vector: Symbolic) -> Symbolic:
    return _matmul(a, vector[:, None])[:, 0]


def _cholesky(a: Symbolic, upper: bool = False, check_errors: bool = False) -> tuple[Symbolic]:
    a = _transpose(a) if upper else a
    factor = a.like(np.zeros(a.shape))
    for j in range(a.shape[-1]):
        column = a[..., j:, j] - (factor[..., j:, :j] * factor[..., j : j + 1, :j]).sum(-1)
        root = apply(Op.SQRT, column[..., :1])
        factor[..., j : j + 1, j] = root
        factor[..., j + 1 :, j] = column[..., 1:] / root
    return (_transpose(factor) if upper else factor,)


def _solve_triangular(
    a: Symbolic, b: Symbolic, upper: bool, left: bool = True, unitriangular: bool = False
) -> Symbolic:
    if not left:
        return _transpose(_solve_triangular(_transpose(a), _transpose(b), not upper, True, unitriangular))
    if upper:
        return _solve_triangular(a[..., ::-1, ::-1], b[..., ::-1, :], False, True, unitriangular)[..., ::-1, :]
    rows: list[Symbolic] = []
    for i in range(a.shape[-1]):
        known = (a[..., i, :i, None] * stack(rows, -2)).sum(-2) if rows else 0
        rows.append((b[..., i, :] - known) / (a.like(np.ones(a.shape)) if unitriangular else a)[..., i, i, None])
    return stack(rows, -2)


def _eliminate(a: Symbolic, b: Symbolic) -> tuple[Symbolic, Symbolic, Symbolic]:
    """Gaussian elimination with partial pivoting: the upper triangle, the right side and the permutation's sign."""
    n = a.shape[-1]
    if n > _LARGEST_SYSTEM:
        raise NotImplementedError(f"a linear system of more than {_LARGEST_SYSTEM} unknowns")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = Symbolic(a.graph, np.concatenate([np.broadcast_to(m.cells, batch + m.shape[-2:]) for m in (a, b)], -1))
    sign = a.like(np.ones(batch))
    for j in range(n):
        for i in range(j + 1, n):
            pivot, other = rows[..., j, j:], rows[..., i, j:]
            swap = abs(other[..., :1]) > abs(pivot[..., :1])
            rows[..., j, j:], rows[..., i, j:] = where(swap, other, pivot), where(swap, pivot, other)
            sign = where(swap[..., 0], -sign, sign)
        multiples = rows[..., j + 1 :, j, None] / rows[..., j, j, None, None]
        rows[..., j + 1 :, j + 1 :] = rows[..., j + 1 :, j + 1 :] - multiples * rows[..., None, j, j + 1 :]
    return rows[..., :n], rows[..., n:], sign


def _solve(a: Symbolic, b: Symbolic, left: bool = True, check_errors: bool = False) -> tuple[Symbolic]:
    if not left:
        return (_transpose(_solve(_transpose(a), _transpose(b))[0]),)
    is_vector = len(b.shape) == 1 or b.shape == a.shape[:-1]  # torch's rule
    triangle, right, _ = _eliminate(a, b[..., None] if is_vector else b)
    return (_solve_triangular(triangle, right, upper=True),)


def _cholesky_solve(b: Symbolic, factor: Symbolic, upper: bool = False) -> Symbolic:
    lower = _transpose(factor) if upper else factor
    return _solve_triangular(_transpose(lower), _solve_triangular(lower, b, upper=False), upper=True)


def _identity(a: Symbolic) -> Symbolic:
    return a.like(np.broadcast_to(np.eye(a.shape[-1]), a.shape))


def _determinant_factors(a: Symbolic) -> list[Symbolic]:
    triangle, _, sign = _eliminate(a, a[..., :0])
    return [sign, *(triangle[..., i, i] for i in range(a.shape[-1]))]


def _slogdet(a: Symbolic) -> tuple[Any, Symbolic]:
    factors = _determinant_factors(a)
    return math.prod((x > 0) - (x < 0) for x in factors), log(abs(stack(factors))).sum()  # type: ignore[call-overload]


def _matrix_exp(a: Symbolic) -> Symbolic:
    count = math.prod(a.shape[:-2])
    values = np.concatenate([a.cells.ravel(), a.like(np.ones(count)).cells])
    routine = exponentials(a.shape[-1], count, np.arange(count), are_generators=False)
    return Symbolic(a.graph, a.graph.call(routine, values).reshape(a.shape))


RULES: dict[str, Callable[..., Any]] = {
    "mm": _matmul,
    "bmm": _matmul,
    "mv": _matvec,
    "dot": lambda a, b: (a * b).sum(),
    "addmm": _added(_matmul),
    "baddbmm": _added(_matmul),
    "addmv": _added(_matvec),
    "trace": lambda a: _diagonal(a).sum(),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda a, check_errors=False: _solve(a, _identity(a)),
    "_linalg_det": lambda a: (math.prod(_determinant_factors(a)),),  # type: ignore[arg-type]
    "_linalg_slogdet": _slogdet,
    "linalg_matrix_exp": _matrix_exp,
    "_linalg_check_errors": lambda *_, **__: (),  # A singular matrix is a bad point, and gives NaN.
}
