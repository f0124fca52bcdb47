"""Normal emissions, scored on the fly so that no steps-by-states table is made.

A step's values fall into G independent groups of D, each with its own covariance and its own regression on P terms.
A Normal has G = D = P = 1, a MultivariateNormal G = 1, and independent columns D = 1.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.floats import KINDS, ROOM, floats_at, rows_at_a_time
from ppl_hmm.kernels.jit import WIDEST, Pointer, Vector, helper, inlined, small
from ppl_hmm.kernels.matrices import cholesky, invert_lower, matrix_at
from ppl_hmm.kernels.products import CHUNK, ONE, add_at, add_gram, add_product
from ppl_hmm.kernels.random_keys import Key, normal, subkey
from ppl_hmm.kernels.simd import aligned, any_lane, at, keep_alive, load, multiply_add, on_stack, splat, store, where
from ppl_hmm.kernels.transitions import Lanes, four_products, four_zeros, padded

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
    folded: np.ndarray  # flat (G, D, P + D, stride): what whitens a regression's residual, from the terms and values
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
                if group.design_apart:
                    folded = at(self.folded, number * size * (group.terms + size) * stride)
                    _score_regression(lanes, group, folded, steps, log_probs)
                else:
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
                if group.design_apart:
                    _tally_regression(lanes, group, steps, weights, sums)
                else:
                    _tally_whole_steps(lanes, group, steps, weights, residuals, sums)
                _tally_partial_steps(self.partial, self.covariances[number], group, steps, weights, sums, key)

    def tallies(self) -> int:
        (groups, _, size, _), terms = self.covariances.shape, self.design.shape[2]
        return groups * (1 + size * terms + size * size + (terms * terms if len(self.design) else 0))

    def is_dear(self) -> bool:
        return self.tallies() > 3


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
    """Of value `a`, in the states from `j` on, where there is no design."""
    return group.values[step * group.values_apart + a] - load(lanes, group.parameters, (1 + a) * group.stride + j)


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
    size, stride, width = group.size, group.stride, len(lanes)
    for j in range(0, stride if size == 1 else 0, width):  # a lone value's sums stay in registers
        total, errors, squares, _ = four_zeros(lanes)
        for step in range(count):
            if not np.isnan(group.values[step * group.values_apart]):
                weight, error = load(lanes, probs, step * stride + j), _residual(lanes, group, step, 0, j)
                total, errors, squares = total + weight, errors + weight * error, squares + weight * error * error
        add_at(lanes, out, j, total)
        add_at(lanes, out, stride + j, errors)
        add_at(lanes, out, 2 * stride + j, squares)
    for step in range(count if size > 1 else 0):
        if _seen(group, step) < size:
            continue
        for j in range(0, stride, width):
            weight, sums = load(lanes, probs, step * stride + j), at(out, j)
            if stride > width and not any_lane(weight * weight > 0.0):  # a drawn path is in one state
                continue
            _add(lanes, sums, 0, weight, 1.0)
            for a in range(size):
                store(residuals, a * width, _residual(lanes, group, step, a, j))
                weighted = load(lanes, residuals, a * width) * weight
                _add(lanes, sums, (1 + a) * stride, weighted, 1.0)
                for b in range(a + 1):
                    _add(lanes, sums, (1 + size + a * size + b) * stride, weighted, load(lanes, residuals, b * width))


@small
def _score_regression(lanes: Lanes, group: _Group, folded: Pointer, count: int, out: Pointer) -> None:
    """Each whitened residual is a product with a row of terms and values, and four steps go side by side."""
    size, terms, stride, pitch = group.size, group.terms, group.stride, group.terms + group.size
    memory = np.zeros(CHUNK * pitch)
    for first in range(0, count, CHUNK):
        steps = min(CHUNK, count - first)
        for step in range(steps):
            row = at(memory, step * pitch)
            _copy(at(group.design, (first + step) * group.design_apart), terms, row)
            _copy(at(group.values, (first + step) * group.values_apart), size, at(row, terms))
        for j in range(0, stride, len(lanes)):
            normaliser = load(lanes, group.parameters, j)
            missing = where(normaliser > -np.inf, 0.0, normaliser)
            for step in range(0, steps, 4):
                rows, (p, q, r, s) = at(memory, step * pitch), four_zeros(lanes)
                for a in range(size):
                    factors = at(folded, a * pitch * stride + j)
                    e, f, g, h = four_products(lanes, terms + a + 1, rows, 1, pitch, factors, stride, four_zeros(lanes))
                    p, q, r, s = (
                        multiply_add(e, e, p),
                        multiply_add(f, f, q),
                        multiply_add(g, g, r),
                        multiply_add(h, h, s),
                    )
                for place in range((first + step) * stride + j, (first + min(step + 4, steps)) * stride, stride):
                    log_probs = where(p >= 0.0, multiply_add(p, -0.5, normaliser), missing)
                    store(out, place, log_probs + load(lanes, out, place) if group.number else log_probs)
                    p, q, r = q, r, s
    keep_alive(memory)


@inlined
def _copy(source: Pointer, count: int, target: Pointer) -> None:
    for index in range(count):
        target[index] = source[index]


@small
def _tally_regression(lanes: Lanes, group: _Group, count: int, probs: Pointer, out: Pointer) -> None:
    """For each vector of states, the steps that they have any weight on are gathered, and then multiplied out."""
    size, terms, stride, width = group.size, group.terms, group.stride, np.int64(len(lanes))
    squares, gram, table = 1 + size * terms, 1 + size * terms + size * size, CHUNK * width
    memory = aligned((5 + size) * table + CHUNK * terms)
    for index in range((2 + size) * table, (5 + size) * table):
        memory[index] = 0.0
    weights, weighted, errors, x = (
        at(memory, 0),
        at(memory, table),
        at(memory, 2 * table),
        at(memory, (5 + size) * table),
    )
    for j in range(0, stride, width):
        sums, held = at(out, j), np.int64(0)
        for step in range(count):
            weight = load(lanes, probs, step * stride + j)
            if any_lane(weight * weight > 0.0) and _seen(group, step) == size:
                _copy(at(group.design, step * group.design_apart), terms, at(x, held * terms))
                for a in range(size):
                    store(errors, a * table + held * width, splat(lanes, -group.values[step * group.values_apart + a]))
                store(weights, held * width, weight)
                add_at(lanes, sums, 0, weight)
                held += 1
            if held < (CHUNK if step < count - 1 else 1):
                continue
            for a in range(size):
                own, slopes = at(errors, a * table), (1 + a * terms) * stride
                add_product(lanes, held, terms, x, terms, ONE, at(group.parameters, slopes + j), stride, own, width)
                for place in range(0, held * width, width):  # an error is the mean less the value
                    store(weighted, place, load(lanes, own, place) * load(lanes, weights, place) * -1.0)
                add_product(lanes, terms, held, x, ONE, terms, weighted, width, at(sums, slopes), stride)
                for b in range(0, a + 1, 4):  # four sums at a time need not wait on each other
                    p, q, r, s = four_zeros(lanes)
                    for place in range(0, held * width, width):
                        factor, others = load(lanes, weighted, place), at(errors, b * table + place)
                        p = multiply_add(factor, load(lanes, others, 0), p)
                        q = multiply_add(factor, load(lanes, others, table), q)
                        r = multiply_add(factor, load(lanes, others, 2 * table), r)
                        s = multiply_add(factor, load(lanes, others, 3 * table), s)
                    for other in range(b, min(b + 4, a + 1)):
                        add_at(lanes, sums, (squares + a * size + other) * stride, 0.0 - p)
                        p, q, r = q, r, s
            add_gram(lanes, terms, held, x, weights, weighted, at(sums, gram * stride), stride)
            held = np.int64(0)
    keep_alive(memory)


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
    folded = _folded(terms, groups if len(measured.design) else 0, size, measured.design.shape[2], stride)
    return Gaussians(measured.memory, measured.kind, measured.partial, measured.design, terms, folded, covariances)


@small
def _folded(parameters: np.ndarray, groups: int, size: int, terms: int, stride: int) -> np.ndarray:
    """[-W B, W], for the whitener W and the coefficients B."""
    pitch = terms + size
    folded = aligned(groups * size * pitch * stride)
    for index in range(len(folded)):
        folded[index] = 0.0
    for row in range(groups * size):
        slopes, own = at(parameters, (row // size * (1 + size * pitch) + 1) * stride), at(folded, row * pitch * stride)
        for b in range(row % size + 1):
            factors = at(slopes, (size * terms + row % size * size + b) * stride)
            _copy(factors, stride, at(own, (terms + b) * stride))
            for p in range(terms):
                for state in range(stride):
                    own[p * stride + state] -= factors[state] * slopes[(b * terms + p) * stride + state]
    return folded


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
