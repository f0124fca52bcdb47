"""Mathematical functions for the interpreter. Those on vectors are good to a few units in the last place."""

import math

from ppl_hmm.kernels.jit import Vector, inlined, inner
from ppl_hmm.kernels.simd import exp, log, maximum, multiply_add, where

LARGEST_ANGLE = 1e6  # Up to here, multiples of the parts of pi are exact.

_EXPM1_SERIES = tuple(1 / math.factorial(power) for power in range(12, 0, -1))
_SINE_SERIES = tuple((-1) ** (power // 2) / math.factorial(power) for power in range(17, 0, -2))
_PI_PARTS = (3.1415926218032837, 3.1786509424591713e-08, 1.224646786410719e-16, 1.27366343270219e-24)
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


@inlined
def log1p(x: Vector) -> Vector:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + where(lost == lost, lost, 0.0)


@inlined
def expm1(x: Vector) -> Vector:
    series = multiply_add(x, 1 / 87178291200, 1 / 6227020800)
    for coefficient in _EXPM1_SERIES:
        series = multiply_add(series, x, coefficient)
    return where(x * x < 0.2, series * x, exp(x) - 1.0)


@inlined
def softplus(x: Vector) -> Vector:
    return maximum(0.0, x) + log1p(exp(where(x > 0.0, 0.0 - x, x)))


@inlined
def tanh(x: Vector) -> Vector:
    below = expm1(x * where(x > 0.0, -2.0, 2.0))
    return below / (below + 2.0) * where(x > 0.0, -1.0, 1.0)


@inlined
def _nearest_integer(x: Vector) -> Vector:
    return (x + 1.5 * 2.0**52) - 1.5 * 2.0**52


@inlined
def sine(x: Vector, phase: float) -> Vector:
    """sin(x + phase * pi), for |x| up to LARGEST_ANGLE."""
    turns = _nearest_integer(multiply_add(x, 1 / math.pi, phase))
    for part in _PI_PARTS:
        x = multiply_add(phase - turns, part, x)
    square = x * x
    series = multiply_add(square, 1 / 51090942171709440000.0, -1 / 121645100408832000.0)
    for coefficient in _SINE_SERIES:
        series = multiply_add(series, square, coefficient)
    return series * x * where(_nearest_integer(turns * 0.5) == turns * 0.5, 1.0, -1.0)


@inner
def digamma(x: float) -> float:
    total = 0.0
    if x <= 0.0:
        total, x = -math.pi / math.tan(math.pi * x), 1.0 - x
    while x < 10.0:
        total, x = total - 1.0 / x, x + 1.0
    series, inverse_square = 0.0, 1.0 / (x * x)
    for coefficient in _DIGAMMA_SERIES:
        series = (series + coefficient) * inverse_square
    return total + math.log(x) - 0.5 / x - series
