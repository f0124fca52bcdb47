"""A graph -> instructions over one flat memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_hmm.tape.foreign import Foreign
from ppl_hmm.tape.graph import FIRST_VARIABLE, Cells, Graph, Node, is_variable
from ppl_hmm.tape.interpreter import COLUMNS, OVERRUN
from ppl_hmm.tape.opcodes import Op

Addresses = NDArray[np.int64]


@dataclass(frozen=True)
class Program:
    """What the interpreter runs. Threads may share it, as long as each has its own `new_memory()`."""

    code: NDArray[np.int64]
    indices: NDArray[np.uint32]
    outputs: NDArray[np.uint32]
    image: NDArray[np.float64]
    routines: tuple[Foreign, ...]  # The code holds their addresses, so they must stay alive.

    def new_memory(self) -> NDArray[np.float64]:
        spare = np.empty(len(self.image) + 8)
        memory = spare[-spare.ctypes.data % 64 // 8 :][: len(self.image)]  # Starts on a cache line.
        memory[:] = self.image
        return memory


def assemble(graph: Graph, outputs: Cells) -> Program:
    """The program that computes `outputs` from the graph's inputs, which it expects at the start of its memory."""
    nodes = _needed_nodes(graph, outputs)
    last_use = np.zeros(graph.variable_count, dtype=np.int64)
    for time, operands in enumerate([*(node.operands for node in nodes), [outputs]]):
        for operand in operands:
            last_use[_variables(operand)] = time
    assembler = _Assembler(graph)
    for time, node in enumerate(nodes):
        assembler.add(node, time, int(last_use[_variables(node.outputs)].max()))
    return assembler.finish(outputs)


def depends_on(graph: Graph, outputs: Cells, cell: Cells) -> bool:
    return any(cell in node.outputs for node in _needed_nodes(graph, outputs))


def _variables(cells: Cells) -> NDArray[np.int64]:
    return cells[is_variable(cells)] - FIRST_VARIABLE


def _needed_nodes(graph: Graph, outputs: Cells) -> list[Node]:
    """The nodes in order, each cut down to the elements that the outputs depend on."""
    live = np.zeros(graph.variable_count, dtype=bool)
    live[_variables(outputs)] = True
    needed = []
    for node in reversed(graph.nodes):
        keep = live[_variables(node.outputs)]
        if not keep.any():
            continue
        if node.op is Op.SUM:
            terms = node.operands[0][np.repeat(keep, node.sizes)]
            node = replace(node, operands=[terms], outputs=node.outputs[keep], sizes=node.sizes[keep])
        elif node.op is not Op.FOREIGN and not keep.all():
            node = replace(node, operands=[operand[keep] for operand in node.operands], outputs=node.outputs[keep])
        for operand in node.operands:
            live[_variables(operand)] = True
        needed.append(node)
    return needed[::-1]


class _Assembler:
    def __init__(self, graph: Graph):
        self.size = 0
        self.address = np.zeros(graph.variable_count, dtype=np.int64)
        self.address[_variables(graph.inputs)] = self._fresh(len(graph.inputs)) + np.arange(len(graph.inputs))
        self.constants: dict[bytes, int] = {}
        # Blocks are reused as soon as they are dead, which keeps the working set in the cache.
        self.free: dict[int, list[int]] = defaultdict(list)
        self.expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.code = [np.empty((0, COLUMNS), dtype=np.int64)]
        self.indices = [np.empty(0, dtype=np.int64)]
        self.index_count = 0
        self.routines: list[Foreign] = []

    def add(self, node: Node, time: int, last_use: int) -> None:
        out = self._borrow(len(node.outputs), max(time, last_use))
        operands = [self._locate(operand) for operand in node.operands]
        if node.op is Op.FOREIGN:
            self._add_call(node.foreign, out, len(node.outputs) - 1, operands[0], time)
        elif node.op is Op.SUM:
            self._add_sums(node.sizes, out, operands[0], time)
        else:
            self._add_elementwise(node.op, out, operands, time)
        self.address[_variables(node.outputs)] = out + np.arange(len(node.outputs))
        for size, start in self.expiring.pop(time, ()):
            self.free[size].append(start)

    def finish(self, outputs: Cells) -> Program:
        addresses = self._locate(outputs).astype(np.uint32)
        image = np.zeros(self.size)
        for content, start in self.constants.items():
            image[start : start + len(content) // 8] = np.frombuffer(content)
        indices = np.concatenate(self.indices).astype(np.uint32)
        return Program(np.concatenate(self.code), indices, addresses, image, tuple(self.routines))

    def _add_elementwise(self, op: Op, out: int, operands: list[Addresses], time: int) -> None:
        count = len(operands[0])
        starts = _run_starts(operands)
        if _too_many(starts, count):
            operands = [self._gather(x, time) if _too_many(_run_starts([x]), count) else x for x in operands]
            starts = _run_starts(operands)
        seconds = np.minimum(starts + 1, count - 1)
        moving = sum((x[seconds] != x[starts]) << position for position, x in enumerate(operands))
        self._emit(op, np.diff(starts, append=count), out + starts, moving, *(x[starts] for x in operands))

    def _add_sums(self, sizes: NDArray[np.int64], out: int, terms: Addresses, time: int) -> None:
        firsts = np.cumsum(sizes) - sizes
        is_start = np.diff(terms, prepend=0) != 1
        is_start[firsts] = True
        starts = np.flatnonzero(is_start)
        if _too_many(starts[len(firsts) :], len(terms)):
            terms, starts = self._gather(terms, time), firsts
        groups = np.searchsorted(firsts, starts, side="right") - 1
        self._emit(Op.SUM, np.diff(starts, append=len(terms)), out + groups, starts != firsts[groups], terms[starts])

    def _add_call(self, foreign: Foreign, out: int, written: int, values: Addresses, time: int) -> None:
        self.routines.append(foreign)
        start = self._gather(values, time)[0]
        self._emit(Op.FOREIGN, written, out, foreign.routine.address, start, 0, foreign.integers.ctypes.data)

    def _gather(self, addresses: Addresses, time: int) -> Addresses:
        start = self._borrow(len(addresses), time)
        self._emit(Op.GATHER, len(addresses), start, self.index_count)
        self.indices.append(addresses)
        self.index_count += len(addresses)
        return start + np.arange(len(addresses))

    def _emit(self, op: Op, counts: Any, *columns: Any) -> None:
        rows = np.zeros((np.size(counts), COLUMNS), dtype=np.int64)
        for position, column in enumerate((op, counts, *columns)):
            rows[:, position] = column
        self.code.append(rows)

    def _locate(self, cells: Cells) -> Addresses:
        """Where the cells are. Constants are stored in the order in which this operand reads them."""
        variable = is_variable(cells)
        addresses = self.address[np.where(variable, cells, FIRST_VARIABLE) - FIRST_VARIABLE]
        if not variable.all():
            values = cells[~variable]
            values = values[:1] if (values == values[0]).all() else values
            content = values.tobytes()
            if content not in self.constants:
                self.constants[content] = self._fresh(len(values))
            addresses[~variable] = self.constants[content] + np.arange(len(values))
        return addresses

    def _borrow(self, count: int, until: int) -> int:
        size = _padded(count)
        start = self.free[size].pop() if self.free[size] else self._fresh(count)
        self.expiring[until].append((size, start))
        return start

    def _fresh(self, count: int) -> int:
        self.size += _padded(count)
        return self.size - _padded(count)


def _padded(count: int) -> int:
    return (count + OVERRUN + 7) // 8 * 8


def _too_many(starts: NDArray[np.int64], count: int) -> bool:
    """Whether one gather would be cheaper than an instruction for each run."""
    return len(starts) > 2 + count // 12


def _run_starts(operands: Sequence[Addresses]) -> NDArray[np.int64]:
    """Split the elements into runs, within which each operand either stays put or advances by one."""
    steps = np.diff(operands)
    jumps = ((steps != 0) & (steps != 1)).any(axis=0)
    turns = np.zeros_like(jumps)
    turns[1:] = (steps[:, 1:] != steps[:, :-1]).any(axis=0)
    certain = jumps.copy()
    certain[1:] |= turns[1:] & ~turns[:-1] & ~jumps[:-1]
    turns[1:] &= ~certain[:-1]  # The first step of a run has nothing to agree with.
    return np.flatnonzero(np.concatenate([[True], jumps | turns]))
