"""A graph of scalar operations, recorded a vector at a time and simplified as it grows.

Its values are *cells*: 64 bits that are either a float constant or a NaN whose payload numbers a variable.
Whatever only moves floats about (views, indexing, padding, stacking) can therefore run on cells unchanged,
and leaves nothing in the graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ppl_hmm.tape.foreign import Foreign, ForeignMap
from ppl_hmm.tape.opcodes import Op

Cells = NDArray[np.int64]

FIRST_VARIABLE = 0x7FFC_0000_0000_0000
ZERO, ONE = 0, 0x3FF0_0000_0000_0000

# (which operand, its value) that make the result equal to the other operand.
_IDENTITIES = {
    Op.ADD: [(0, ZERO), (1, ZERO)],
    Op.SUB: [(1, ZERO)],
    Op.MUL: [(0, ONE), (1, ONE)],
    Op.DIV: [(1, ONE)],
}
_IRREGULAR_FOLDS: dict[Op, Callable[..., torch.Tensor]] = {
    Op.PEAK: torch.maximum,
    Op.SOFTPLUS: lambda x: torch.logaddexp(x, torch.zeros_like(x)),
}


def constant(values: ArrayLike) -> Cells:
    floats = np.asarray(values, dtype=np.float64)
    return np.where(np.isnan(floats), np.nan, floats).view(np.int64)  # A stray payload would name a variable.


def is_variable(cells: Cells) -> NDArray[np.bool_]:
    return cells >= FIRST_VARIABLE


@dataclass(frozen=True)
class Node:
    """One operation on flat operands. Its results are the consecutive variables `outputs`."""

    op: Op
    operands: Sequence[Cells]
    outputs: Cells
    sizes: Any = None  # SUM: how many consecutive terms make each output.
    foreign: Any = None  # FOREIGN: the routine. The outputs are what it returns, then what it writes.


class Graph:
    def __init__(self, dimension: int):
        self.variable_count = 0
        self.nodes: list[Node] = []
        self.inputs = self._new_variables(dimension)
        self._recorded: dict[tuple, Cells] = {}

    def apply(self, op: Op, operands: Sequence[Cells]) -> Cells:
        """An elementwise operation on flat operands of one length. Only work that is needed is recorded."""
        result = np.empty_like(operands[0])
        pending = np.ones(len(result), dtype=bool)
        for known, cells in _shortcuts(op, operands):
            result[known] = cells
            pending &= ~known
        if pending.any():
            operands = [operand[pending] for operand in operands]
            kept, copies = _merge_repeats(operands)
            operands = [operand[kept] for operand in operands]
            result[pending] = self._record(op, operands, len(operands[0]))[copies]
        return result

    def sum_by(self, groups: NDArray[np.int64], terms: Cells, count: int) -> Cells:
        """For each of `count` groups, the sum of the terms that belong to it."""
        variable = is_variable(terms)
        constants = constant(np.bincount(groups[~variable], terms[~variable].view(np.float64), count))
        groups, terms = groups[variable], terms[variable]
        order = np.lexsort((terms, groups))
        groups, terms = groups[order], terms[order]
        starts = np.flatnonzero(_differs_from_previous([groups, terms]))
        if 0 < 2 * len(starts) <= len(terms):  # Repeated terms become counts: sufficient statistics for free.
            repeats = constant(np.diff(starts, append=len(terms)))
            groups, terms = groups[starts], self.apply(Op.MUL, [terms[starts], repeats])
        present, sizes = np.unique(groups, return_counts=True)
        totals = np.full(count, ZERO)
        if len(terms):
            totals[present] = self._sum_consecutive(terms, sizes)
        return self.apply(Op.ADD, [totals, constants])

    def call(self, foreign: Foreign, values: Cells) -> Cells:
        if isinstance(foreign, ForeignMap):
            return self._record(Op.FOREIGN, [values], 1 + foreign.size, foreign=foreign)[1:]
        return self._record(Op.FOREIGN, [values], 1 + len(values), foreign=foreign)[:1].reshape(())

    def _sum_consecutive(self, terms: Cells, sizes: NDArray[np.int64]) -> Cells:
        longest = sizes.max()
        adjacent = longest >= 8 and np.mean(np.diff(terms) == 1) > 0.8
        if adjacent or longest > min(32, 2 * len(sizes)):
            return self._record(Op.SUM, [terms], len(sizes), sizes=sizes)
        # Many short sums: add every group's second term, then every third, so that the loops are long.
        starts = np.cumsum(sizes) - sizes
        totals = terms[starts]
        for rank in range(1, longest):
            more = sizes > rank
            totals[more] = self.apply(Op.ADD, [totals[more], terms[starts[more] + rank]])
        return totals

    def _record(self, op: Op, operands: Sequence[Cells], count: int, sizes: Any = None, foreign: Any = None) -> Cells:
        key = (op, foreign, sizes is None or sizes.tobytes(), *map(_digest, operands))
        if key not in self._recorded:
            self._recorded[key] = self._new_variables(count)
            self.nodes.append(Node(op, operands, self._recorded[key], sizes, foreign))
        return self._recorded[key]

    def _new_variables(self, count: int) -> Cells:
        self.variable_count += count
        return FIRST_VARIABLE + np.arange(self.variable_count - count, self.variable_count)


def _digest(cells: Cells) -> bytes:
    return sha256(np.ascontiguousarray(cells).data).digest()


def _shortcuts(op: Op, operands: Sequence[Cells]) -> list[tuple[NDArray[np.bool_], Cells]]:
    """The elements whose result is a constant or an operand, as (mask, results) pairs."""
    if op is Op.WHERE:
        condition, yes, no = operands
        known = ~is_variable(condition)
        return [(known, np.where(condition.view(np.float64) != 0, yes, no)[known])]
    found = []
    for position, identity in _IDENTITIES.get(op, ()):
        known = operands[position] == identity
        if 4 * np.count_nonzero(known) >= len(known):  # Skipping a stray few would only break up a loop.
            found.append((known, operands[1 - position][known]))
    known = ~is_variable(np.maximum(operands[0], operands[-1]))
    if known.any():
        fold = _IRREGULAR_FOLDS.get(op) or getattr(torch, op.name.lower())
        marginal = fold(*(torch.from_numpy(operand[known].view(np.float64)) for operand in operands))
        found.append((known, constant(marginal.numpy())))
    return found


def _merge_repeats(columns: Sequence[Cells]) -> tuple[Any, Any]:
    """Indices of the distinct rows and of each row among them; or of all rows, where that saves too little."""
    everything = slice(None), slice(None)
    if any((column[1:] > column[:-1]).all() for column in columns):
        return everything
    order = np.lexsort(columns)
    fresh = _differs_from_previous([column[order] for column in columns])
    firsts = order[fresh]
    if 2 * len(firsts) > len(order):
        return everything
    kept = np.sort(firsts)
    copies = np.empty_like(order)
    copies[order] = np.searchsorted(kept, firsts)[np.cumsum(fresh) - 1]
    return kept, copies


def _differs_from_previous(columns: Sequence[NDArray[np.int64]]) -> NDArray[np.bool_]:
    differs = np.ones(len(columns[0]), dtype=bool)
    differs[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return differs
