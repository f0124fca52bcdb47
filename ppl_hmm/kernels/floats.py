"""Numbers of any width, read as float64 where they lie: one compiled kernel serves them all, and none is copied."""

import numpy as np

from ppl_hmm.kernels.jit import Pointer, inlined, small
from ppl_hmm.kernels.simd import at, retyped

KINDS = tuple(map(np.dtype, ("f8", "f4", "u1", "i1", "u2", "i2", "i4")))
ROOM = 1024  # how many are widened at a time


@inlined
def rows_at_a_time(kind: int, size: int) -> int:
    return ROOM // size if kind else 2**40


@inlined
def floats_at(memory: np.ndarray, kind: int, row: int, count: int, room: Pointer) -> Pointer:
    """`count` numbers from the start of a row of `memory` (rows, bytes). Narrow ones are widened into `room`."""
    source = at(memory, row * memory.shape[1])
    if kind == 0:
        return retyped(source, np.float64)
    _widen(source, kind, count, room)
    return room


@small
def _widen(source: Pointer, kind: int, count: int, room: Pointer) -> None:
    for index in range(count):
        if kind == 1:
            room[index] = retyped(source, np.float32)[index]
        elif kind == 2:
            room[index] = source[index]
        elif kind == 3:
            room[index] = retyped(source, np.int8)[index]
        elif kind == 4:
            room[index] = retyped(source, np.uint16)[index]
        elif kind == 5:
            room[index] = retyped(source, np.int16)[index]
        else:
            room[index] = retyped(source, np.int32)[index]
