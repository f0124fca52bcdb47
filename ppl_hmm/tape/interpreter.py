"""The one compiled loop that runs every program.

An instruction is a row (op, count, out, detail, a, b, c), where `out` and the operands are places in memory.

    elementwise   bit k of `detail` says whether operand k advances with the output or stays on one value
    SUM           adds `count` values from `a`, onto what `out` holds if `detail` is set
    GATHER        copies from the places listed in `indices`, starting at entry `detail`
    FOREIGN       calls the address `detail` on values `a` and the integers at the address `c`

No address depends on a value, so no input can lead outside the memory.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ppl_hmm.kernels import simd
from ppl_hmm.kernels.jit import Pointer, Vector, inlined, inner, kernel
from ppl_hmm.kernels.simd import at, load, splat, store, where
from ppl_hmm.tape import functions
from ppl_hmm.tape.opcodes import Op

COLUMNS = 7
_WIDTH = 8
_LANES = (0,) * _WIDTH
# Loops run in whole vectors, so they read and write up to this many places past their end. The assembler pads
# each block by as much, and fills it from left to right, so that the next instruction overwrites the excess.
OVERRUN = _WIDTH - 1


@intrinsic
def _call_foreign(_: Any, address: Any, values: Any, gradient: Any, integers: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [args[1], args[2], builder.inttoptr(args[3], args[1].type)]
        kind = ir.FunctionType(ir.DoubleType(), [pointer.type for pointer in pointers])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), pointers)

    return types.float64(address, values, gradient, integers), emit


@inlined
def _read(source: Pointer, i: int, moving: int) -> Vector:
    return load(_LANES, source, i) if moving else splat(_LANES, source[0])


@inlined
def _arithmetic(op: int, count: int, out: Pointer, moving: int, a: Pointer, b: Pointer) -> None:
    for i in range(0, count, _WIDTH):
        x, y = _read(a, i, moving & 1), _read(b, i, moving & 2)
        store(out, i, x + y if op == Op.ADD else x - y if op == Op.SUB else x * y if op == Op.MUL else x / y)


@inner
def _vector_function(op: int, count: int, out: Pointer, moving: int, a: Pointer, b: Pointer, c: Pointer) -> None:
    for i in range(0, count, _WIDTH):
        x, y = _read(a, i, moving & 1), _read(b, i, moving & 2)
        if op == Op.NEG:
            x = x * -1.0
        elif op == Op.MAXIMUM or op == Op.PEAK:
            x = where(x == x, simd.maximum(x, y), x)
        elif op == Op.LT:
            x = where(x < y, 1.0, 0.0)
        elif op == Op.LE:
            x = where(x <= y, 1.0, 0.0)
        elif op == Op.EQ:
            x = where(x == y, 1.0, 0.0)
        elif op == Op.WHERE:
            x = where(x == 0.0, _read(c, i, moving & 4), y)
        elif op == Op.EXP:
            x = simd.exp(x)
        elif op == Op.LOG:
            x = simd.log(x)
        elif op == Op.SQRT:
            x = simd.sqrt(x)
        elif op == Op.LOG1P:
            x = functions.log1p(x)
        elif op == Op.EXPM1:
            x = functions.expm1(x)
        elif op == Op.SIGMOID:
            x = 1.0 / (1.0 + simd.exp(0.0 - x))
        elif op == Op.SOFTPLUS:
            x = functions.softplus(x)
        elif op == Op.TANH:
            x = functions.tanh(x)
        elif op == Op.SIN or op == Op.COS:
            x = functions.sine(x, 0.0 if op == Op.SIN else 0.5)
        else:
            x = simd.exp(y * simd.log(x))
        store(out, i, x)


@inner
def _scalar_function(op: int, count: int, out: Pointer, moving: int, a: Pointer, b: Pointer) -> None:
    for i in range(count):
        x, y = a[i if moving & 1 else 0], b[i if moving & 2 else 0]
        if op == Op.POW:
            if not 0.0 < x < np.inf:
                out[i] = x**y
        elif op == Op.SIN or op == Op.COS:
            if abs(x) > functions.LARGEST_ANGLE:
                out[i] = math.sin(x) if op == Op.SIN else math.cos(x)
        elif op == Op.LGAMMA:
            out[i] = math.lgamma(x)
        elif op == Op.DIGAMMA:
            out[i] = functions.digamma(x)
        elif op == Op.ERF:
            out[i] = math.erf(x)
        elif op == Op.ERFC:
            out[i] = math.erfc(x)
        elif op == Op.ATAN2:
            out[i] = math.atan2(x, y)
        else:
            out[i] = np.floor(x)


@inlined
def _sum(count: int, terms: Pointer) -> float:
    total, whole = 0.0, count - count % _WIDTH
    if whole:
        lanes = splat(_LANES, 0.0)
        for i in range(0, whole, _WIDTH):
            lanes += load(_LANES, terms, i)
        total = simd.lane_sum(lanes)
    for i in range(whole, count):
        total += terms[i]
    return total


@inlined
def _gather(count: int, out: Pointer, memory: Pointer, indices: Pointer) -> None:
    for i in range(count):
        out[i] = memory[indices[i]]


@inlined
def _execute(row: Pointer, indices: Pointer, memory: Pointer) -> None:
    op, count, out, detail = row[0], row[1], at(memory, row[2]), row[3]
    a, b = at(memory, row[4]), at(memory, row[5])
    if op <= Op.DIV:
        _arithmetic(op, count, out, detail, a, b)
    elif op == Op.SUM:
        out[0] = _sum(count, a) + (out[0] if detail else 0.0)
    elif op == Op.GATHER:
        _gather(count, out, memory, at(indices, detail))
    elif op == Op.FOREIGN:
        for i in range(count):
            out[1 + i] = 0.0
        out[0] = _call_foreign(detail, a, at(out, 1), row[6])
    else:
        if op <= Op.POW:
            _vector_function(op, count, out, detail, a, b, at(memory, row[6]))
        if op >= Op.SIN:
            _scalar_function(op, count, out, detail, a, b)


@kernel
def run(code: Any, indices: Any, outputs: Any, memory: Any, count: int, points: Any, results: Any) -> None:
    """Run a program on `count` points, laid end to end, and write its outputs likewise."""
    for point in range(count):
        dimension = len(points) // count
        for i in range(dimension):
            memory[i] = points[point * dimension + i]
        for line in range(len(code)):
            _execute(at(code, line * COLUMNS), at(indices, 0), at(memory, 0))
        _gather(len(outputs), at(results, point * len(outputs)), at(memory, 0), at(outputs, 0))
