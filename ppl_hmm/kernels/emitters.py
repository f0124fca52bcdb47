"""What the recursions ask of an emission, and the commonest answer: a table with a row for each symbol."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_hmm.kernels.jit import Pointer, compile_methods, inlined, kernel
from ppl_hmm.kernels.random_keys import Key
from ppl_hmm.kernels.simd import aligned, at, lane_max, load, load_first, maximum, retyped, splat, store
from ppl_hmm.kernels.transitions import Lanes, floored_exp, padded


class Emitter(Protocol):
    """Observations and their distribution in each state. Tables hold `count` steps from `start`, `stride` apart."""

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        """Write log densities: zero for a missing step, -inf in the padding."""

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        """Write floored likelihoods, each row's largest 1. Return the owned steps' log scale, or NaN if it cannot."""

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        """Add the statistics of these steps, weighted by `probs`. With a `key`, anything unseen is drawn."""

    def tallies(self) -> int:
        """How many numbers `tally` keeps for each state."""

    def is_dear(self) -> bool:
        """Whether scoring takes so long that a pass should keep the scores between its sweeps."""


compile_methods(Emitter)


@inlined
def peak_of(lanes: Lanes, stride: int, row: Pointer) -> float:
    peak = load(lanes, row, 0)
    for j in range(len(lanes), stride, len(lanes)):
        peak = maximum(peak, load(lanes, row, j))
    return lane_max(peak)


@inlined
def shift_down(lanes: Lanes, stride: int, logs: Pointer) -> float:
    """Subtract a row's largest entry from it, and return that. An impossible row stays: shifting would give NaN."""
    peak = peak_of(lanes, stride, logs)
    shift = peak if peak > -np.inf else 0.0
    for j in range(0, stride, len(lanes)):
        store(logs, j, load(lanes, logs, j) - shift)
    return shift


class Codes(NamedTuple):
    """Integers of any width, read where they lie: one compiled kernel serves them all, and none is copied."""

    memory: np.ndarray  # their bytes
    size: int  # of one; 0 means that step t has code t
    limit: int  # the largest code, which marks a missing step unless `size` is 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_only_codes, tuple(self)

    def at(self, steps: slice | np.ndarray) -> np.ndarray:
        """As indices. Unless `size` is 0."""
        return np.minimum(self.memory.view(f"u{self.size}")[steps], np.uint64(self.limit)).view(np.int64)


def read_only(values: np.ndarray) -> np.ndarray:
    """A view that cannot be written. Numba compiles once for arrays that can, and again for those that cannot."""
    view = values.view()
    view.setflags(write=False)
    return view


def _read_only_codes(memory: np.ndarray, size: int, limit: int) -> Codes:
    return Codes(read_only(memory), size, limit)


def codes_of(values: np.ndarray | None, limit: int) -> Codes:
    """None gives each step its own."""
    if values is None:
        return _read_only_codes(np.zeros(0, np.uint8), 0, limit)
    return _read_only_codes(np.ascontiguousarray(values).view(np.uint8), values.itemsize, limit)


@inlined
def code_at(codes: Codes, step: int) -> int:
    address = at(codes.memory, step * codes.size)
    code: Any
    if codes.size >= 4:
        code = np.int64(retyped(address, np.uint32)[0])
    elif codes.size == 1:
        code = np.int64(address[0])
    else:
        code = np.int64(retyped(address, np.uint16)[0]) if codes.size else step
    return min(code, codes.limit)


class Table(NamedTuple):
    rows: Codes  # the row of `logs` at each step
    logs: np.ndarray  # (rows, K)
    likelihoods: np.ndarray  # flat (rows, stride); empty where no row is used twice
    shifts: np.ndarray
    weights: np.ndarray  # (steps, stride), where each step has a row of its own and is tallied; else empty

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        stride, padding = padded(lanes, states), splat(lanes, -np.inf)
        for step in range(count):
            row = code_at(self.rows, start + step) * states
            for j in range(0, stride, len(lanes)):
                store(out, step * stride + j, load_first(self.logs, row + j, states - j, padding))

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        if len(self.shifts) == 0:
            return np.nan
        stride, shift = padded(lanes, states), 0.0
        for step in range(count):
            row = code_at(self.rows, start + step)
            shift += at(self.shifts, row)[0] if step < owned else 0.0
            for j in range(0, stride, len(lanes)):
                store(out, step * stride + j, load(lanes, self.likelihoods, row * stride + j))
        return shift

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        """No two threads share a step, so rows of their own need no copy for each."""
        stride, out = padded(lanes, states), at(self.weights, 0) if len(self.weights) else out
        for step in range(count):
            row = at(out, code_at(self.rows, start + step) * stride)
            for j in range(0, stride, len(lanes)):
                store(row, j, load(lanes, row, j) + load(lanes, probs, step * stride + j))

    def tallies(self) -> int:
        return 1 if len(self.weights) else self.rows.limit + 1

    def is_dear(self) -> bool:
        return False


@kernel
def make_table(lanes: Lanes, rows: Codes, logs: np.ndarray, keeps_weights: bool) -> Table:
    states = logs.shape[1]
    stride, ready = padded(lanes, states), len(logs) if rows.size else 0
    likelihoods, shifts = aligned(ready * stride), np.empty(ready)
    for row in range(ready):
        target = at(likelihoods, row * stride)
        for j in range(stride):
            target[j] = logs[row, j] if j < states else -np.inf
        shifts[row] = shift_down(lanes, stride, target)
        for j in range(0, stride, len(lanes)):
            store(target, j, floored_exp(load(lanes, target, j)))
    return Table(rows, logs, likelihoods, shifts, np.zeros((len(logs) if keeps_weights else 0, stride)))


class Joint(NamedTuple):
    """The product of two emissions. The second's statistics follow the first's."""

    first: Any
    second: Table

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        self.first.score(lanes, states, start, count, out)
        stride, logs, padding = padded(lanes, states), self.second.logs, splat(lanes, 0.0)
        for step in range(count):
            row = code_at(self.second.rows, start + step) * states
            for j in range(0, stride, len(lanes)):
                place = step * stride + j
                store(out, place, load(lanes, out, place) + load_first(logs, row + j, states - j, padding))

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        return np.nan

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        self.first.tally(lanes, states, start, count, probs, out, key)
        self.second.tally(
            lanes, states, start, count, probs, at(out, self.first.tallies() * padded(lanes, states)), key
        )

    def tallies(self) -> int:
        return self.first.tallies() + self.second.tallies()

    def is_dear(self) -> bool:
        return self.first.is_dear()
