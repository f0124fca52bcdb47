"""ATen operations that work along an axis: sums, extremes, softmax, scans and sorting."""

import itertools
import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.tape import elementwise
from ppl_hmm.tape.elementwise import minimum, power, truth
from ppl_hmm.tape.opcodes import Op
from ppl_hmm.tape.symbolic import Symbolic, apply, exp, log, stack, where

_LONGEST_SORT = 64  # The sorting network grows with the square of the length.


def _in_front(x: Symbolic, dim: Any) -> Symbolic:
    """`x` with the axes `dim` (all of them, if none is given) merged into its first."""
    cells = np.atleast_1d(x.cells)
    axes = [dim] if isinstance(dim, int) else dim or list(range(cells.ndim))
    cells = np.moveaxis(cells, axes, range(len(axes)))
    return Symbolic(x.graph, cells.reshape(math.prod(cells.shape[: len(axes)]), *cells.shape[len(axes) :]))


def _reduction(reduce: Callable[[Symbolic], Any]) -> Callable[..., Any]:
    """A rule from a reduction of the first axis. The tracer reshapes results, which takes care of `keepdim`."""
    return lambda x, dim=None, keepdim=False, dtype=None: reduce(_in_front(x, dim))


def _along(transform: Callable[[Symbolic], Symbolic]) -> Callable[..., Symbolic]:
    """A rule from a transformation along the first axis."""
    return lambda x, dim, half_to_float=False, dtype=None: transform(_in_front(x, dim)).moved(np.moveaxis, 0, dim)


def _tree(combine: Callable[[Symbolic, Symbolic], Symbolic], x: Symbolic) -> Symbolic:
    while len(x) > 1:
        half = len(x) // 2
        x = Symbolic(x.graph, np.concatenate([combine(x[:half], x[half : 2 * half]).cells, x.cells[2 * half :]]))
    return x[0]


def _scan(combine: Callable[[Symbolic, Symbolic], Symbolic], x: Symbolic) -> Symbolic:
    """Running totals. Pairing neighbours makes a long axis a few vector operations and not one for each step."""
    if len(x) <= 3:
        return stack(list(itertools.accumulate((x[i] for i in range(len(x))), combine)))
    result = x.moved(np.copy)
    result[1::2] = _scan(combine, combine(x[:-1:2], x[1::2]))
    result[2::2] = combine(result[1:-1:2], x[2::2])
    return result


def _shift(x: Symbolic) -> Symbolic:
    """The largest entry, kept finite so that a row of -inf sums to -inf and not NaN."""
    return apply(Op.PEAK, _tree(partial(apply, Op.PEAK), x), -sys.float_info.max)


def _logsumexp(x: Symbolic) -> Symbolic:
    return log(exp(x - _shift(x)).sum()) + _shift(x) if len(x) else x.like(-math.inf)


def _softmax(x: Symbolic) -> Symbolic:
    weights = exp(x - _shift(x))
    return weights / weights.sum()


def _log_softmax(x: Symbolic) -> Symbolic:
    shifted = x - _shift(x)
    return shifted - log(exp(shifted).sum())


def _variance(x: Symbolic, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Symbolic:
    x = _in_front(x, dim)
    return power(x - x.sum() / len(x), 2).sum() / (len(x) - (1 if correction is None else correction))


def _norm(x: Symbolic, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    if not 0 < ord < math.inf:
        raise NotImplementedError(f"a norm of order {ord}")
    total = power(_in_front(x if ord == 2 else abs(x), dim), ord).sum()
    return where(total.equals(0), 0, power(where(total.equals(0), 1, total), 1 / ord))  # torch's slope at 0 is 0


def _positions(x: Symbolic) -> Symbolic:
    return x.like(np.indices(x.shape)[0])


def _extreme(pick: Callable[[Symbolic, Symbolic], Symbolic], x: Symbolic) -> tuple[Symbolic, Symbolic]:
    best = _tree(pick, x)
    return best, _tree(minimum, where(x.equals(best), _positions(x), len(x)))


def _sort(x: Symbolic, dim: int = -1, descending: bool = False, stable: bool = False) -> list[Symbolic]:
    values = _in_front(x, dim).moved(np.copy)
    if len(values) > _LONGEST_SORT:
        raise NotImplementedError(f"a sort of more than {_LONGEST_SORT} values")
    results = values, _positions(values)
    for sweep in range(len(values)):  # Odd-even transposition, which is stable.
        left, right = slice(sweep % 2, -1, 2), slice(sweep % 2 + 1, None, 2)
        swap = values[left] < values[right] if descending else values[left] > values[right]
        for result in results:
            a, b = result[left], result[right]
            result[left], result[right] = where(swap, b, a), where(swap, a, b)
    return [result.moved(np.moveaxis, 0, dim) for result in results]


def _cross_entropy(
    x: Symbolic, target: Symbolic, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    if pos_weight is not None:
        raise NotImplementedError("a cross entropy with pos_weight")
    loss = ((1 - target) * x + apply(Op.SOFTPLUS, -x)) * (1 if weight is None else weight)
    return RULES["mean" if reduction == 1 else "sum"](loss) if reduction else loss


_maximum = partial(apply, Op.MAXIMUM)

RULES: dict[str, Callable[..., Any]] = {
    "sum": _reduction(Symbolic.sum),
    "nansum": _reduction(lambda x: where(x.equals(x), x, 0).sum()),
    "mean": _reduction(lambda x: x.sum() / len(x)),
    "prod": _reduction(lambda x: _tree(operator.mul, x) if len(x) else x.like(1)),
    "any": _reduction(lambda x: truth(x).sum() > 0),
    "all": _reduction(lambda x: x.equals(0).sum().equals(0)),
    "amax": _reduction(partial(_tree, _maximum)),
    "amin": _reduction(partial(_tree, minimum)),
    "max": _reduction(partial(_extreme, _maximum)),
    "min": _reduction(partial(_extreme, minimum)),
    "argmax": _reduction(lambda x: _extreme(_maximum, x)[1]),
    "argmin": _reduction(lambda x: _extreme(minimum, x)[1]),
    "logsumexp": _reduction(_logsumexp),
    "var": _variance,
    "std": lambda *arguments, **options: power(_variance(*arguments, **options), 0.5),
    "linalg_vector_norm": _norm,
    "_softmax": _along(_softmax),
    "_log_softmax": _along(_log_softmax),
    "cumsum": _along(partial(_scan, operator.add)),
    "cumprod": _along(partial(_scan, operator.mul)),
    "logcumsumexp": _along(partial(_scan, elementwise.RULES["logaddexp"])),
    "sort": _sort,
    "binary_cross_entropy_with_logits": _cross_entropy,
}
