"""Float64 functions for the scaled recursions.

The library's versions branch on special cases, which stops a thread from overlapping the work on its states.
"""

import math

import triton
import triton.language as tl

_TAYLOR = tl.constexpr(tuple(1 / math.factorial(power) for power in range(14)))
_ROUNDER = tl.constexpr(1.5 * 2.0**52)  # Adding it leaves the nearest integer in the low bits.


@triton.jit
def high_word(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int64, bitcast=True) >> 32).to(tl.int32)


@triton.jit
def _from_high_word(word: tl.tensor) -> tl.tensor:
    return (word.to(tl.int64) << 32).to(tl.float64, bitcast=True)


@triton.jit
def _in_integer_order(word: tl.tensor) -> tl.tensor:
    return word ^ ((word >> 31) & 0x7FFFFFFF)


@triton.jit
def rough_max(tile: tl.tensor) -> tl.tensor:
    """Find each row's maximum to one part in a million, by comparing integers."""
    return _from_high_word(_in_integer_order(tl.max(_in_integer_order(high_word(tile)), 1)))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Exponentiate values below 700. Those below -700 count as -700."""
    x = tl.where(x < -700.0, -700.0, x)
    rounded = x * 1.4426950408889634 + _ROUNDER
    twos = rounded - _ROUNDER
    rest = x - twos * 0.6931471803691238 - twos * 1.9082149292705877e-10  # The two parts of log 2.
    series = rest * _TAYLOR[13] + _TAYLOR[12]
    for power in tl.static_range(11, -1, -1):
        series = series * rest + _TAYLOR[power]
    return series * _from_high_word((rounded.to(tl.int64, bitcast=True).to(tl.int32) + 1023) << 20)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Invert positive values by Newton's method, from a guess that is good to 6%."""
    guess = _from_high_word(0x7FDE6238 - high_word(x))
    for _ in tl.static_range(4):
        guess += guess * (1.0 - x * guess)
    return guess
