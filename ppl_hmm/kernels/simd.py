"""Vectors of float64 and raw pointers, for compiled code.

A vector's width is the length of a tuple, `lanes`, so that it is part of the type and known when compiling.
LLVM maps any width onto the registers that the machine has. Arithmetic and comparisons work as on scalars, and
a scalar operand is repeated. `source` and `target` are pointers or contiguous arrays; nothing checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

from ppl_hmm.kernels.internals import alloca_once, get_or_insert_function
from ppl_hmm.kernels.jit import Vector, helper, inlined

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class _Lanes(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"{type(self).__name__}{width}")


class Floats(_Lanes):
    element = ir.DoubleType()


class Mask(_Lanes):
    element = ir.IntType(1)


@register_model(Floats)
@register_model(Mask)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(kind.element, kind.width))


def _repeat(builder: Any, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, width)(None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(get_or_insert_function(builder.module, signature, name), args)


def _lanewise(name: Any, arity: int, emit: Callable[..., Any], result: Any = Floats) -> Any:
    """Define an operation on vectors, of which any but one may be a scalar. `emit` gets the builder and them."""

    @type_callable(name)
    def infer(_: Any) -> Any:
        def typer(*kinds: Any) -> Any:
            widths = {kind.width for kind in kinds if isinstance(kind, _Lanes)}
            return result(*widths) if len(widths) == 1 else None

        return [lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c)][arity - 1]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def widen(value: Any, kind: Any) -> Any:
            if isinstance(kind, _Lanes):
                return value
            return _repeat(builder, context.cast(builder, value, kind, types.float64), signature.return_type.width)

        return emit(builder, *map(widen, args, signature.args))

    for kinds in np.ndindex((3,) * arity):
        if any(kinds):
            lower_builtin(name, *[(types.Number, Floats, Mask)[kind] for kind in kinds])(lower)
    return name


def _operation(arity: int, result: Any = Floats) -> Callable[[Any], Any]:
    return lambda emit: _lanewise(emit, arity, emit, result)


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _lanewise(getattr(operator, _prefix + _name), 2, getattr(ir.IRBuilder, _code))
for _name, _code in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _lanewise(getattr(operator, _name), 2, lambda builder, a, b, code=_code: builder.fcmp_ordered(code, a, b), Mask)
_lanewise(operator.and_, 2, ir.IRBuilder.and_, Mask)
_lanewise(operator.or_, 2, ir.IRBuilder.or_, Mask)


@_operation(3)
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    return builder.select(mask, a, b)


@_operation(2)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger of each pair, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_operation(3)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{a.type.count}f64", a.type, a, b, c)


@_operation(1)
def _shift_to_exponent(builder: Any, a: Any) -> Any:
    integers = ir.VectorType(_INT64, a.type.count)
    return builder.bitcast(builder.shl(builder.bitcast(a, integers), integers([52] * a.type.count)), a.type)


def _address(context: Any, builder: Any, kind: Any, source: Any, offset: Any) -> Any:
    if isinstance(kind, types.Array):
        source = context.make_array(kind)(context, builder, source).data
    return builder.gep(source, [offset])


@intrinsic
def at(_: Any, source: Any, offset: Any) -> Any:
    """A pointer `offset` elements into `source`. It does not keep an array alive."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _address(context, builder, source, *args)

    return types.CPointer(source.dtype)(source, types.intp), emit


@intrinsic
def retyped(_: Any, source: Any, dtype: Any) -> Any:
    """The same pointer, to another type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(source, dtype), emit


@intrinsic(prefer_literal=True)
def on_stack(_: Any, size: Any) -> Any:
    """Room for a constant number of floats, until the function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return alloca_once(builder, ir.DoubleType(), size.literal_value)

    return types.CPointer(types.float64)(size), emit


@intrinsic
def keep_alive(_: Any, owner: Any) -> Any:
    """Numba frees an array after its last use, and a pointer into it does not count as one. This does."""
    return types.none(owner), lambda context, *_: context.get_dummy_value()


@intrinsic
def splat(_: Any, lanes: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeat(builder, args[1], len(lanes))

    return Floats(len(lanes))(lanes, types.float64), emit


@intrinsic
def load(_: Any, lanes: Any, source: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(
            builder.bitcast(_address(context, builder, source, *args[1:]), vector.as_pointer()), align=8
        )

    return Floats(len(lanes))(lanes, source, types.intp), emit


@intrinsic
def store(_: Any, target: Any, offset: Any, vector: Any) -> Any:
    """Write a vector, converted if `target` holds small integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if isinstance(target.dtype, types.Integer):
            value = builder.fptosi(value, ir.VectorType(_INT32, vector.width))
            value = builder.trunc(value, ir.VectorType(context.get_value_type(target.dtype), vector.width))
        address = builder.bitcast(_address(context, builder, target, *args[:2]), value.type.as_pointer())
        builder.store(value, address, align=target.dtype.bitwidth // 8)

    return types.none(target, types.intp, vector), emit


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    numbers = ir.VectorType(_INT32, width)(list(range(width)))
    return builder.icmp_signed("<", numbers, _repeat(builder, builder.trunc(count, _INT32), width))


@intrinsic
def load_first(_: Any, source: Any, offset: Any, count: Any, rest: Any) -> Any:
    """Read at most `count` lanes, and take the others from the vector `rest`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _address(context, builder, source, *args[:2]), _first_lanes(builder, args[2], rest.width)
        return _call(builder, f"llvm.masked.load.v{rest.width}f64.p0", args[3].type, address, _INT32(8), mask, args[3])

    return rest(source, types.intp, types.intp, rest), emit


@intrinsic
def store_first(_: Any, target: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write at most `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _address(context, builder, target, *args[:2]), _first_lanes(builder, args[2], vector.width)
        _call(builder, f"llvm.masked.store.v{vector.width}f64.p0", ir.VoidType(), args[3], address, _INT32(8), mask)

    return types.none(target, types.intp, types.intp, vector), emit


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.IntType(mask.width)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], bits), bits(0))

    return types.boolean(mask), emit


@intrinsic
def _lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float64(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@overload(operator.getitem, strict=False)
def _getitem(vector: Any, index: Any) -> Any:
    return (lambda vector, index: _lane(vector, index)) if isinstance(vector, Floats) else None


def _reduction(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            while (half := value.type.count // 2) > 0:
                halves = [ir.VectorType(_INT32, half)(list(range(start, start + half))) for start in (0, half)]
                value = combine(builder, *[builder.shuffle_vector(value, value, part) for part in halves])
            return builder.extract_element(value, _INT32(0))

        return types.float64(vector), emit

    return reduce


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(maximum)

_TAYLOR = tuple(1 / math.factorial(power) for power in range(11, -1, -1))
# Adding this rounds to a whole number, and leaves that number plus the exponent's bias in the lowest bits.
_ROUNDER = 1.5 * 2.0**52 + 1023


@inlined
def exp_in_range(x: Vector) -> Vector:
    """exp, to about one unit in the last place, for -708 <= x <= 709."""
    biased = multiply_add(x, 1 / math.log(2), _ROUNDER)
    power = biased - _ROUNDER
    rest = multiply_add(power, -1.9082149292705877e-10, multiply_add(power, -0.6931471803691238, x))  # log 2, split
    series = multiply_add(rest, 1 / 6227020800, 1 / 479001600)
    for coefficient in _TAYLOR:
        series = multiply_add(series, rest, coefficient)
    return series * _shift_to_exponent(biased)


@inlined
def exp(x: Vector) -> Vector:
    """exp for any x. Results under 3e-308 become zero."""
    return where(x < -708.0, 0.0, where(x > 709.0, np.inf, exp_in_range(x)))


@helper
def aligned(size: int) -> np.ndarray:
    """An empty array that begins on a cache line: a vector that straddles two costs two reads.

    There is room for four entries past its end.
    """
    block = np.empty(size + 12)
    skip = (-np.int64(block.ctypes.data) % 64) // 8
    return block[skip : skip + size]


@_operation(1)
def sqrt(builder: Any, a: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{a.type.count}f64", a.type, a)


@_operation(1)
def binary_exponent(builder: Any, a: Any) -> Any:
    """floor(log2(a)), for positive normal numbers."""
    integers = ir.VectorType(_INT64, a.type.count)
    field = builder.lshr(builder.bitcast(a, integers), integers(52))
    return builder.fsub(builder.bitcast(builder.or_(field, integers(1075 << 52)), a.type), a.type(2.0**52 + 1023))


@_operation(1)
def binary_mantissa(builder: Any, a: Any) -> Any:
    """a / 2 ** binary_exponent(a), which lies in [1, 2)."""
    integers = ir.VectorType(_INT64, a.type.count)
    field = builder.and_(builder.bitcast(a, integers), integers((1 << 52) - 1))
    return builder.bitcast(builder.or_(field, integers(1023 << 52)), a.type)


_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))


@inlined
def log(x: Vector) -> Vector:
    subnormal = x < 2.0**-1022
    normal = where(subnormal, x * 2.0**54, x)
    mantissa, power = binary_mantissa(normal), binary_exponent(normal) - where(subnormal, 54.0, 0.0)
    high = mantissa > math.sqrt(2.0)
    mantissa, power = where(high, mantissa * 0.5, mantissa), where(high, power + 1.0, power)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)  # log m = 2 atanh((m - 1) / (m + 1))
    square = ratio * ratio
    series = multiply_add(square, 2 / 23, 2 / 21)
    for coefficient in _ATANH_SERIES:
        series = multiply_add(series, square, coefficient)
    result = where(x < np.inf, multiply_add(power, math.log(2.0), series * ratio), x)
    return where(x > 0.0, result, where(x == 0.0, -np.inf, np.nan))
