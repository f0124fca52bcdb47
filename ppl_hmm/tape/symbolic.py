"""Arrays of cells, with broadcasting arithmetic that is recorded in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppl_hmm.tape.graph import Cells, Graph, constant
from ppl_hmm.tape.opcodes import Op


class Symbolic:
    __array_ufunc__ = None  # NumPy operands defer to the operators below.

    def __init__(self, graph: Graph, cells: Cells):
        self.graph, self.cells = graph, np.asarray(cells)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape

    def like(self, values: Any) -> "Symbolic":
        """`values` (symbolic, a number or an array) in this graph."""
        return values if isinstance(values, Symbolic) else Symbolic(self.graph, constant(values))

    def moved(self, move: Callable[..., Cells], *arguments: Any) -> "Symbolic":
        """The result of a NumPy function that only moves elements."""
        return Symbolic(self.graph, move(self.cells, *arguments))

    def __getitem__(self, index: Any) -> "Symbolic":
        return Symbolic(self.graph, self.cells[index])

    def __setitem__(self, index: Any, values: Any) -> None:
        self.cells[index] = self.like(values).cells

    def __len__(self) -> int:
        return len(self.cells)

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth value")

    def sum(self, axis: int = 0) -> "Symbolic":
        terms = np.moveaxis(self.cells, axis, 0)
        groups = _loop_positions(terms.shape[1:])
        totals = self.graph.sum_by(np.broadcast_to(groups, terms.shape).ravel(), terms.ravel(), groups.size)
        return Symbolic(self.graph, totals[groups])

    def __add__(self, other: Any) -> "Symbolic":
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Any) -> "Symbolic":
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Any) -> "Symbolic":
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Any) -> "Symbolic":
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Any) -> "Symbolic":
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Any) -> "Symbolic":
        return apply(Op.DIV, other, self)

    def __neg__(self) -> "Symbolic":
        return apply(Op.NEG, self)

    def __abs__(self) -> "Symbolic":
        return apply(Op.MAXIMUM, self, -self)

    def __lt__(self, other: Any) -> "Symbolic":
        return apply(Op.LT, self, other)

    def __le__(self, other: Any) -> "Symbolic":
        return apply(Op.LE, self, other)

    def __gt__(self, other: Any) -> "Symbolic":
        return apply(Op.LT, other, self)

    def __ge__(self, other: Any) -> "Symbolic":
        return apply(Op.LE, other, self)

    def equals(self, other: Any) -> "Symbolic":
        return apply(Op.EQ, self, other)

    __radd__, __rmul__ = __add__, __mul__


def apply(op: Op, *operands: Any) -> Symbolic:
    """An elementwise operation on operands that broadcast, of which at least one is symbolic."""
    some = next(operand for operand in operands if isinstance(operand, Symbolic))
    cells = np.broadcast_arrays(*(some.like(operand).cells for operand in operands))
    axes = _loop_order(cells[0].shape)
    result = some.graph.apply(op, [operand.transpose(axes).ravel() for operand in cells])
    return Symbolic(some.graph, _unflatten(result, cells[0].shape))


def where(condition: Any, yes: Any, no: Any) -> Symbolic:
    return apply(Op.WHERE, condition, yes, no)


def exp(x: Symbolic) -> Symbolic:
    return apply(Op.EXP, x)


def log(x: Symbolic) -> Symbolic:
    return apply(Op.LOG, x)


def stack(parts: Sequence[Symbolic], axis: int = 0) -> Symbolic:
    return Symbolic(parts[0].graph, np.stack([part.cells for part in parts], axis))


def _loop_order(shape: tuple[int, ...]) -> list[int]:
    """The longest axis runs fastest, so a (1500, 2, 2) tensor is four long vectors and not 3,000 short ones."""
    return sorted(range(len(shape)), key=shape.__getitem__)


def _unflatten(flat: Cells, shape: tuple[int, ...]) -> Cells:
    return flat.reshape(sorted(shape)).transpose(np.argsort(_loop_order(shape)))


def _loop_positions(shape: tuple[int, ...]) -> Cells:
    return _unflatten(np.arange(np.prod(shape, dtype=int)), shape)
