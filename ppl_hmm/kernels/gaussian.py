"""Normal emissions, scored on the fly so that no steps-by-states table is made.

A step's values fall into G independent groups of D, each with its own covariance and its own regression on P terms.
A Normal has G = D = P = 1, a MultivariateNormal G = 1, and independent columns D = 1.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.floats import KINDS, ROOM, floats_at, rows_at_a_time
from ppl_hmm.kernels.jit import WIDEST, Pointer, Vector, helper, inlined, small
from ppl_hmm.kernels.matrices import cholesky, invert_lower, matrix_at
from ppl_hmm.kernels.random_keys import Key, normal, subkey
from ppl_hmm.kernels.simd import aligned, at, load, multiply_add, on_stack, store, where
from ppl_hmm.kernels.transitions import Lanes, padded

MOST_DIMENSIONS = 1000

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
_RESIDUALS = MOST_DIMENSIONS * WIDEST


class Gaussians(NamedTuple):
    """For each group it tallies 1, d x', d d' and x x', where d is the residual from the state's mean and x the terms.

    Of the last two it keeps the lower triangles. Without a design, x is 1 and x x' is left out.
    """

    memory: np.ndarray  # the bytes of each step's values, which are NaN where missing
    kind: int  # their type, among KINDS
    partial: bool | None  # True if some groups lack only part of their values. None compiles that case out
    design: np.ndarray  # (steps, 1 or G, P); or (0, 1, 1)
    terms: np.ndarray  # flat (G, 1 + D P + D D, stride): the log normaliser, coefficients and inverse Cholesky factor
    covariances: np.ndarray  # (G, K, D, D)

    @property
    def values(self) -> np.ndarray:
        return self.memory.view(KINDS[self.kind])

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        stride, room, residuals = padded(lanes, states), on_stack(ROOM), on_stack(_RESIDUALS)
        groups, _, size, _ = self.covariances.shape
        most = rows_at_a_time(self.kind, groups * size)
        for first in range(0, count, most):
            steps, log_probs = min(most, count - first), at(out, first * stride)
            values = floats_at(self.memory, self.kind, start + first, steps * groups * size, room)
            for number in range(groups):
                group = _group_at(self, stride, number, start + first, values)
                _score_whole_steps(lanes, group, steps, residuals, log_probs)
                _score_partial_steps(self.partial, self.covariances[number], group, steps, log_probs)

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        return np.nan

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        stride, room, residuals = padded(lanes, states), on_stack(ROOM), on_stack(_RESIDUALS)
        groups, _, size, _ = self.covariances.shape
        most = rows_at_a_time(self.kind, groups * size)
        for first in range(0, count, most):
            steps, weights = min(most, count - first), at(probs, first * stride)
            values = floats_at(self.memory, self.kind, start + first, steps * groups * size, room)
            for number in range(groups):
                group = _group_at(self, stride, number, start + first, values)
                sums = at(out, number * self.tallies() // groups * stride)
                _tally_whole_steps(lanes, group, steps, weights, residuals, sums)
                _tally_partial_steps(self.partial, self.covariances[number], group, steps, weights, sums, key)

    def tallies(self) -> int:
        (groups, _, size, _), terms = self.covariances.shape, self.design.shape[2]
        return groups * (1 + size * terms + size * size + (terms * terms if len(self.design) else 0))


class _Group(NamedTuple):
    """One group over some steps, from `start` on."""

    number: int
    start: int
    size: int
    terms: int
    stride: int
    values: Pointer
    values_apart: int
    design: Pointer
    design_apart: int  # 0 without a design
    parameters: Pointer


@inlined
def _group_at(emitter: Gaussians, stride: int, number: int, start: int, values: Pointer) -> _Group:
    (groups, _, size, _), (steps, designs, terms) = emitter.covariances.shape, emitter.design.shape
    apart = designs * terms if steps else 0
    design = at(emitter.design, start * apart + number % designs * terms)
    parameters = at(emitter.terms, number * (1 + size * terms + size * size) * stride)
    return _Group(
        number, start, size, terms, stride, at(values, number * size), groups * size, design, apart, parameters
    )


@inlined
def _residual(lanes: Lanes, group: _Group, step: int, a: int, j: int) -> Vector:
    """Of value `a`, in the states from `j` on."""
    coefficients = at(group.parameters, (1 + a * group.terms) * group.stride + j)
    mean = load(lanes, coefficients, 0)
    if group.design_apart:
        x = at(group.design, step * group.design_apart)
        mean = mean * x[0]
        for term in range(1, group.terms):
            mean = multiply_add(load(lanes, coefficients, term * group.stride), x[term], mean)
    return group.values[step * group.values_apart + a] - mean


@inlined
def _seen(group: _Group, step: int) -> int:
    seen, value = 0, at(group.values, step * group.values_apart)
    for a in range(group.size):
        seen += value[a] == value[a]
    return seen


@inlined
def _score_whole_steps(lanes: Lanes, group: _Group, count: int, residuals: Pointer, out: Pointer) -> None:
    size, stride, width = group.size, group.stride, len(lanes)
    for j in range(0, stride, width):
        whitener = at(group.parameters, (1 + size * group.terms) * stride + j)
        normaliser, scale = load(lanes, group.parameters, j), load(lanes, whitener, 0)
        missing = where(normaliser > -np.inf, 0.0, normaliser)
        for step in range(count):
            first = _residual(lanes, group, step, 0, j)
            squares = (first * scale) * (first * scale)
            for a in range(1, size):
                store(residuals, a * width, _residual(lanes, group, step, a, j))
                whitened = first * load(lanes, whitener, a * size * stride)
                for b in range(1, a + 1):
                    factor = load(lanes, whitener, (a * size + b) * stride)
                    whitened = multiply_add(load(lanes, residuals, b * width), factor, whitened)
                squares = multiply_add(whitened, whitened, squares)
            log_probs = where(squares >= 0.0, multiply_add(squares, -0.5, normaliser), missing)
            store(
                out, step * stride + j, log_probs + load(lanes, out, step * stride + j) if group.number else log_probs
            )


@inlined
def _add(lanes: Lanes, sums: Pointer, place: int, weight: Vector, value: Any) -> None:
    store(sums, place, multiply_add(weight, value, load(lanes, sums, place)))


@inlined
def _tally_whole_steps(
    lanes: Lanes, group: _Group, count: int, probs: Pointer, residuals: Pointer, out: Pointer
) -> None:
    size, terms, stride, width = group.size, group.terms, group.stride, len(lanes)
    squares, gram = 1 + size * terms, 1 + size * terms + size * size
    for step in range(count):
        if _seen(group, step) < size:
            continue
        x = at(group.design, step * group.design_apart)
        for j in range(0, stride, width):
            weight, sums = load(lanes, probs, step * stride + j), at(out, j)
            _add(lanes, sums, 0, weight, 1.0)
            for a in range(size):
                store(residuals, a * width, _residual(lanes, group, step, a, j))
                weighted = load(lanes, residuals, a * width) * weight
                for term in range(terms):
                    _add(lanes, sums, (1 + a * terms + term) * stride, weighted, x[term] if group.design_apart else 1.0)
                for b in range(a + 1):
                    _add(lanes, sums, (squares + a * size + b) * stride, weighted, load(lanes, residuals, b * width))
            for term in range(terms if group.design_apart else 0):
                for other in range(term + 1):
                    _add(lanes, sums, (gram + term * terms + other) * stride, weight, x[term] * x[other])


@small
def make_gaussians(lanes: Lanes, measured: Any, theta: np.ndarray, column: int) -> Gaussians:
    """From `column` on, row k of `theta` holds for each group state k's coefficients (D, P) and then its covariance."""
    states, groups, size, stride = len(theta), measured.groups, measured.size, padded(lanes, len(theta))
    slopes = size * measured.design.shape[2]
    rows = 1 + slopes + size * size
    terms, covariances = aligned(groups * rows * stride), np.empty((groups, states, size, size))
    for index in range(len(terms)):
        terms[index] = -np.inf if index // stride % rows == 0 else 0.0
    for group in range(groups):
        for state in range(states):
            given, own = at(theta[state], column + group * (rows - 1)), at(terms, group * rows * stride + state)
            whitener, own[0] = invert_lower(cholesky(matrix_at(at(given, slopes), size, size, size))), 0.0
            for index in range(slopes):
                own[(1 + index) * stride] = given[index]
            for a in range(size):
                own[0] += np.log(whitener[a, a]) - _LOG_ROOT_TWO_PI
                for b in range(size):
                    own[(1 + slopes + a * size + b) * stride] = whitener[a, b]
                    covariances[group, state, a, b] = given[slopes + a * size + b]
    return Gaussians(measured.memory, measured.kind, measured.partial, measured.design, terms, covariances)


@inlined
def _term(group: _Group, step: int, term: int) -> float:
    return group.design[step * group.design_apart + term] if group.design_apart else 1.0


@helper
def _factor_by_seen(covariances: np.ndarray, group: _Group, state: int, step: int) -> tuple[np.ndarray, ...]:
    """Put the seen dimensions first. Return that order, its Cholesky factor, and the seen residuals whitened by it."""
    size, value = group.size, at(group.values, step * group.values_apart)
    order, covariance, whitened = np.zeros(size, np.int64), np.zeros((size, size)), np.zeros(size)
    seen, last = 0, size
    for a in range(size):
        if value[a] == value[a]:
            order[seen], seen = a, seen + 1
        else:
            order[last - 1], last = a, last - 1
    for a in range(size):
        for b in range(size):
            covariance[a, b] = covariances[state, order[a], order[b]]
    lower = cholesky(covariance)
    for a in range(seen):
        rest = value[order[a]]
        for term in range(group.terms):
            rest -= group.parameters[(1 + order[a] * group.terms + term) * group.stride + state] * _term(
                group, step, term
            )
        for b in range(a):
            rest -= lower[a, b] * whitened[b]
        whitened[a] = rest / lower[a, a]
    return order, lower, whitened


@helper
def _score_partial_steps(
    partial: bool | None, covariances: np.ndarray, group: _Group, count: int, out: Pointer
) -> None:
    if partial is None:
        return
    for step in range(count):
        seen = _seen(group, step)
        for state in range(len(covariances) if 0 < seen < group.size else 0):
            _, lower, whitened = _factor_by_seen(covariances, group, state, step)
            for a in range(seen):
                out[step * group.stride + state] -= 0.5 * whitened[a] ** 2 + np.log(lower[a, a]) + _LOG_ROOT_TWO_PI


@helper
def _tally_partial_steps(
    partial: bool | None, covariances: np.ndarray, group: _Group, count: int, probs: Pointer, out: Pointer, key: Key
) -> None:
    """Fill in the unseen values given the seen: by a draw, or by their mean with their covariance added."""
    if partial is None:
        return
    size, terms, stride = group.size, group.terms, group.stride
    squares, gram = 1 + size * terms, 1 + size * terms + size * size
    for step in range(count):
        seen = _seen(group, step)
        for state in range(len(covariances) if 0 < seen < size else 0):
            weight, sums = probs[step * stride + state], at(out, state)
            if weight == 0:
                continue
            order, lower, whitened = _factor_by_seen(covariances, group, state, step)
            known, residual = seen, np.zeros(size)
            if key is not None:
                for a in range(seen, size):
                    whitened[a] = normal(subkey(key, group.start + step), group.number * size + a)
                known = size
            sums[0] += weight
            for a in range(size):
                for b in range(a + 1):
                    residual[a] += lower[a, b] * whitened[b]
                for term in range(terms):
                    sums[(1 + order[a] * terms + term) * stride] += weight * residual[a] * _term(group, step, term)
                for b in range(a + 1):
                    moment = residual[a] * residual[b]
                    for k in range(known, b + 1):
                        moment += lower[a, k] * lower[b, k]
                    place = max(order[a], order[b]) * size + min(order[a], order[b])
                    sums[(squares + place) * stride] += weight * moment
            for term in range(terms if group.design_apart else 0):
                for other in range(term + 1):
                    product = _term(group, step, term) * _term(group, step, other)
                    sums[(gram + term * terms + other) * stride] += weight * product
