"""Mathematical functions for the interpreter. Those on vectors are good to a few units in the last place."""

import math

import numpy as np

from ppl_hmm.kernels.jit import Vector, inlined, inner
from ppl_hmm.kernels.simd import binary_exponent, binary_mantissa, exp, maximum, multiply_add, where

LARGEST_ANGLE = 1e6  # Up to here, multiples of the parts of pi are exact.

_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_EXPM1_SERIES = tuple(1 / math.factorial(power) for power in range(12, 0, -1))
_SINE_SERIES = tuple((-1) ** (power // 2) / math.factorial(power) for power in range(17, 0, -2))
_PI_PARTS = (3.1415926218032837, 3.1786509424591713e-08, 1.224646786410719e-16, 1.27366343270219e-24)
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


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
