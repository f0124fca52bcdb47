"""exp(A t) for a few matrices at many times each, and its gradient.

It is uniformisation with squaring. A is shifted to have no negative diagonal, so for a Markov chain's generator nothing
is ever subtracted: every entry keeps its relative accuracy, a zero stays exactly zero, and eigenvalues play no part.
A generator's rows are also brought back to a sum of one, or each squaring would double their error.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.jit import Pointer, c_function, inlined
from ppl_hmm.kernels.simd import aligned, at, keep_alive, lane_sum, load, multiply_add, splat, store
from ppl_hmm.tape.foreign import FOREIGN_SIGNATURE, ForeignMap

_WIDTH = 4
_LANES = (0,) * _WIDTH
_BLOCK = _LANES * _WIDTH  # the least matrix, whose vectors are summed side by side
_REACH = 2.0  # the norm of A t up to which the series is summed
_MOST_TERMS = 24  # that it takes to converge there, beyond those that take a path through every state
_MOST_SQUARINGS = 128
_HEADER = 5  # the integers before the rows


def exponentials(size: int, count: int, which: np.ndarray, *, are_generators: bool) -> ForeignMap:
    """A map from `count` matrices (size, size) and then a time for each row, to exp(matrices[which[row]] * time).

    The times are constants: they have no gradient.
    """
    order, ends = np.argsort(which, kind="stable"), np.bincount(which, minlength=count).cumsum()
    forward, backward = (
        np.concatenate([[is_adjoint, are_generators, size, count, len(which)], order, ends]) for is_adjoint in (0, 1)
    )
    adjoint = ForeignMap(_routine(), backward, count * size * size + len(which))
    return ForeignMap(_routine(), forward, len(which) * size * size, adjoint)


@inlined
def _clear(count: int, out: Pointer) -> None:
    for place in range(0, count, _WIDTH):
        store(out, place, splat(_LANES, 0.0))


@inlined
def _add_scaled(count: int, weight: float, source: Pointer, out: Pointer) -> None:
    for place in range(0, count, _WIDTH):
        store(out, place, multiply_add(load(_LANES, source, place), weight, load(_LANES, out, place)))


@inlined
def _add_product(side: int, left: Pointer, across: int, down: int, right: Pointer, out: Pointer) -> None:
    """The entry (i, k) of `left` is at i * down + k * across, so that it may be taken transposed."""
    for i in range(side):
        for j in range(0, side, _WIDTH):
            total = load(_LANES, out, i * side + j)
            for k in range(side):
                total = multiply_add(load(_LANES, right, k * side + j), left[i * down + k * across], total)
            store(out, i * side + j, total)


@inlined
def _transpose(side: int, source: Pointer, out: Pointer) -> None:
    for i in range(side):
        for j in range(side):
            out[j * side + i] = source[i * side + j]


@inlined
def _copy(size: int, source: Pointer, source_side: int, out: Pointer, out_side: int) -> None:
    for i in range(size):
        for j in range(size):
            out[i * out_side + j] = source[i * source_side + j]


@inlined
def _normalise(size: int, side: int, matrix: Pointer) -> None:
    for i in range(size):
        total = splat(_LANES, 0.0)
        for j in range(0, side, _WIDTH):
            total += load(_LANES, matrix, i * side + j)
        scale = 1 / lane_sum(total)
        for j in range(0, side, _WIDTH):
            store(matrix, i * side + j, load(_LANES, matrix, i * side + j) * scale)


@inlined
def _centre(size: int, side: int, matrix: Pointer, gradient: Pointer) -> None:
    """The adjoint of `_normalise`, whose totals are one but for rounding."""
    for i in range(size):
        total = splat(_LANES, 0.0)
        for j in range(0, side, _WIDTH):
            total += load(_LANES, matrix, i * side + j) * load(_LANES, gradient, i * side + j)
        mean = lane_sum(total)
        for j in range(0, side, _WIDTH):
            store(gradient, i * side + j, load(_LANES, gradient, i * side + j) - mean)


class _Work(NamedTuple):
    """Matrices here are padded to whole vectors. A is `norm` B - `shift` I."""

    size: int
    are_generators: bool
    powers: Pointer  # of B
    slopes: Pointer  # the gradient in each of those
    squares: Pointer  # exp(A t / 2^s), and its squares in turn
    spare: Pointer  # three matrices
    weights: Pointer  # of the powers


@inlined
def _shifted(work: _Work, side: int, A: Pointer) -> tuple[float, float]:
    """Write I and B as the first two powers. Return the shift and the norm."""
    size, B, shift, norm = work.size, at(work.powers, side * side), -np.inf, 1e-100
    _clear(2 * side * side, work.powers)
    _copy(size, A, size, B, side)
    for i in range(size):
        shift = max(shift, -B[i * side + i])
    for i in range(size):
        work.powers[i * side + i], total = 1.0, 0.0
        B[i * side + i] += shift
        for j in range(size):
            total += abs(B[i * side + j])
        norm = total if not total <= norm else norm
    for place in range(0, side * side, _WIDTH):
        store(B, place, load(_LANES, B, place) * (1 / norm))
    return shift, norm


@inlined
def _weigh(work: _Work, first: float, reach: float) -> int:
    """Write the series' weights, and return how many there are."""
    terms, tail = 0, 1.0
    while terms <= work.size or tail > 1e-16:
        work.weights[terms] = first
        terms += 1
        first *= reach / terms
        tail *= reach / (terms - work.size + 1) if terms >= work.size else 1.0
    return terms


@inlined
def _exponential(work: _Work, side: int, terms: int, squarings: int) -> None:
    area = side * side
    for place in range(0, area, len(_BLOCK)):
        total = splat(_BLOCK, 0.0)
        for term in range(terms):
            total = multiply_add(load(_BLOCK, work.powers, term * area + place), work.weights[term], total)
        store(work.squares, place, total)
    for level in range(squarings + 1):
        own = at(work.squares, level * area)
        if level:
            _clear(area, own)
            _add_product(side, at(own, -area), 1, side, at(own, -area), own)
        if work.are_generators:
            _normalise(work.size, side, own)


@inlined
def _back_to_powers(work: _Work, side: int, terms: int, squarings: int, upstream: Pointer) -> None:
    area = side * side
    gradient, before, turned = work.spare, at(work.spare, area), at(work.spare, 2 * area)
    _clear(area, gradient)
    _copy(work.size, upstream, work.size, gradient, side)
    for level in range(squarings, -1, -1):
        if work.are_generators and squarings:  # without any, there is no error to hold down
            _centre(work.size, side, at(work.squares, level * area), gradient)
        if level:
            root = at(work.squares, (level - 1) * area)
            _transpose(side, root, turned)
            _clear(area, before)
            _add_product(side, gradient, 1, side, turned, before)
            _add_product(side, root, side, 1, gradient, before)
            gradient, before = before, gradient
    for term in range(1, terms):
        _add_scaled(area, work.weights[term], gradient, at(work.slopes, term * area))


@inlined
def _back_to_matrix(work: _Work, side: int, terms: int, norm: float, out: Pointer) -> None:
    area, total, turned = side * side, work.spare, at(work.spare, side * side)
    _clear(area, total)
    _transpose(side, at(work.powers, area), turned)
    for term in range(terms - 1, 0, -1):
        slope = at(work.slopes, term * area)
        _add_product(side, at(work.powers, (term - 1) * area), side, 1, slope, total)
        _add_product(side, slope, 1, side, turned, at(slope, -area))
    for place in range(0, area, _WIDTH):
        store(total, place, load(_LANES, total, place) * (1 / norm))
    _copy(work.size, total, side, out, work.size)


@inlined
def _each_matrix(work: _Work, side: int, values: Pointer, out: Pointer, integers: Pointer) -> None:
    is_adjoint, size, count, rows, area = integers[0], work.size, integers[3], integers[4], side * side
    times, order, ends, start = at(values, count * size * size), at(integers, _HEADER), at(integers, _HEADER + rows), 0
    for matrix in range(count):
        (shift, norm), known = _shifted(work, side, at(values, matrix * size * size)), 2
        _clear(2 * area, work.slopes)
        for place in range(start, ends[matrix]):
            row = order[place]
            time, squarings = times[row], 0
            while not norm * time <= _REACH and squarings < _MOST_SQUARINGS:
                time, squarings = time / 2, squarings + 1
            is_valid = norm * time <= _REACH
            terms = _weigh(work, math.exp(-shift * time) if is_valid else np.nan, norm * time if is_valid else 0.0)
            for term in range(known, terms):
                power = at(work.powers, term * area)
                _clear(area, power)
                _clear(area, at(work.slopes, term * area))
                _add_product(side, at(power, -area), 1, side, at(work.powers, area), power)
            known = max(known, terms)
            if squarings or not is_adjoint:
                _exponential(work, side, terms, squarings)
            if is_adjoint:
                _back_to_powers(work, side, terms, squarings, at(times, rows + row * size * size))
            else:
                _copy(size, at(work.squares, squarings * area), side, at(out, row * size * size), size)
        if is_adjoint:
            _back_to_matrix(work, side, known, norm, at(out, matrix * size * size))
        start = ends[matrix]


@cache
def _routine() -> Any:
    def exponentials(values: Pointer, out: Pointer, integers: Pointer) -> float:
        size = integers[2]
        side, terms = (size + _WIDTH - 1) // _WIDTH * _WIDTH, size + _MOST_TERMS
        area = side * side
        memory = aligned((2 * terms + _MOST_SQUARINGS + 4) * area + terms)
        powers, slopes, squares = at(memory, 0), at(memory, terms * area), at(memory, 2 * terms * area)
        spare = at(squares, (_MOST_SQUARINGS + 1) * area)
        work = _Work(size, integers[1] > 0, powers, slopes, squares, spare, at(spare, 3 * area))
        if side == _WIDTH:  # as a constant, so that its loops unroll
            _each_matrix(work, _WIDTH, values, out, integers)
        else:
            _each_matrix(work, side, values, out, integers)
        keep_alive(memory)
        return 0.0

    return c_function(FOREIGN_SIGNATURE, exponentials)
