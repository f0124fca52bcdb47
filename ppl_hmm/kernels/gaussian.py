"""Normal emissions in any number of dimensions, scored on the fly so that no steps-by-states table is made."""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.floats import KINDS, ROOM, floats_at, rows_at_a_time
from ppl_hmm.kernels.jit import Pointer, helper, inlined, small
from ppl_hmm.kernels.keys import Key, normal, subkey
from ppl_hmm.kernels.matrices import cholesky, invert_lower
from ppl_hmm.kernels.moves import Lanes, padded
from ppl_hmm.kernels.simd import aligned, at, load, multiply_add, on_stack, splat, store, where

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


class Gaussians(NamedTuple):
    """The statistics are sums of 1, d and the lower triangle of d d', where d is the distance from the state's mean."""

    memory: np.ndarray  # the bytes of each step's values, which are NaN where missing
    kind: int  # their type, among KINDS
    partial: bool | None  # True if some steps lack only part of their values. None compiles that case out
    terms: np.ndarray  # flat (1 + D + D * D, stride): the log normaliser, the mean, the inverse Cholesky factor
    covariances: np.ndarray  # (K, D, D)
    blur: np.ndarray  # (D, D), or empty: each value counts as a cloud with this covariance

    @property
    def values(self) -> np.ndarray:
        return self.memory.view(KINDS[self.kind])

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        stride, size, room = padded(lanes, states), self.covariances.shape[1], on_stack(ROOM)
        most = rows_at_a_time(self.kind, size)
        for first in range(0, count, most):
            steps, scores = min(most, count - first), at(out, first * stride)
            values = floats_at(self.memory, self.kind, start + first, steps * size, room)
            _score_whole_steps(lanes, self, stride, values, steps, scores)
            _score_partial_steps(self.partial, self, stride, values, steps, scores)

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        return np.nan

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        stride, size, room = padded(lanes, states), self.covariances.shape[1], on_stack(ROOM)
        most = rows_at_a_time(self.kind, size)
        for first in range(0, count, most):
            steps, weights = min(most, count - first), at(probs, first * stride)
            values = floats_at(self.memory, self.kind, start + first, steps * size, room)
            _tally_whole_steps(lanes, self, stride, values, steps, weights, out)
            _tally_partial_steps(self.partial, self, stride, values, steps, weights, out, key, start + first)

    def statistics(self) -> int:
        size = self.covariances.shape[1]
        return 1 + size + size * size


@inlined
def _score_whole_steps(
    lanes: Lanes, emitter: Gaussians, stride: int, values: Pointer, count: int, out: Pointer
) -> None:
    size = emitter.covariances.shape[1]
    for j in range(0, stride, len(lanes)):
        terms = at(emitter.terms, j)
        normaliser, mean = load(lanes, terms, 0), load(lanes, terms, stride)
        scale, missing = load(lanes, terms, (1 + size) * stride), where(normaliser > -np.inf, 0.0, normaliser)
        for step in range(count):
            value = at(values, step * size)
            whitened = (value[0] - mean) * scale
            squares = whitened * whitened
            for a in range(1, size):
                whitened = splat(lanes, 0.0)
                for b in range(a + 1):
                    distance = value[b] - load(lanes, terms, (1 + b) * stride)
                    factor = load(lanes, terms, (1 + size + a * size + b) * stride)
                    whitened = multiply_add(distance, factor, whitened)
                squares = multiply_add(whitened, whitened, squares)
            store(out, step * stride + j, where(squares >= 0.0, multiply_add(squares, -0.5, normaliser), missing))


@inlined
def _tally_whole_steps(
    lanes: Lanes, emitter: Gaussians, stride: int, values: Pointer, count: int, probs: Pointer, out: Pointer
) -> None:
    size = emitter.covariances.shape[1]
    for step in range(count):
        value = at(values, step * size)
        if _seen(value, size) < size:
            continue
        for j in range(0, stride, len(lanes)):
            weight, sums = load(lanes, probs, step * stride + j), at(out, j)
            store(sums, 0, load(lanes, sums, 0) + weight)
            for a in range(size):
                weighted = (value[a] - load(lanes, emitter.terms, (1 + a) * stride + j)) * weight
                store(sums, (1 + a) * stride, load(lanes, sums, (1 + a) * stride) + weighted)
                for b in range(a + 1):
                    distance = value[b] - load(lanes, emitter.terms, (1 + b) * stride + j)
                    place = (1 + size + a * size + b) * stride
                    store(sums, place, multiply_add(distance, weighted, load(lanes, sums, place)))
            for index in range(emitter.blur.size):
                place = (1 + size + index) * stride
                store(sums, place, multiply_add(weight, at(emitter.blur, index)[0], load(lanes, sums, place)))


@small
def square_at(source: Pointer, size: int) -> np.ndarray:
    square = np.zeros((size, size))
    for index in range(size * size):
        at(square, index)[0] = source[index]
    return square


@small
def make_gaussians(lanes: Lanes, measured: Any, theta: np.ndarray, column: int) -> Gaussians:
    """Row k of `theta` holds state k's mean and then its covariance, from `column` on."""
    states, size, blur = len(theta), measured.size, measured.blur
    stride = padded(lanes, states)
    terms, covariances = aligned((1 + size + size * size) * stride), np.empty((states, size, size))
    for index in range(len(terms)):
        terms[index] = -np.inf if index < stride else 0.0
    for state in range(states):
        row = at(theta, state * theta.shape[1] + column)
        whitener = invert_lower(cholesky(square_at(at(row, size), size)))
        terms[state] = 0.0
        for a in range(size):
            terms[state] += np.log(whitener[a, a]) - _LOG_ROOT_TWO_PI
            terms[(1 + a) * stride + state] = row[a]
            for b in range(size):
                terms[(1 + size + a * size + b) * stride + state] = whitener[a, b]
                covariances[state, a, b] = row[size + a * size + b]
                for c in range(len(blur)):
                    terms[state] -= 0.5 * whitener[a, b] * blur[b, c] * whitener[a, c]
    return Gaussians(measured.memory, measured.kind, measured.partial, terms, covariances, blur)


@inlined
def _seen(value: Pointer, size: int) -> int:
    seen = 0
    for a in range(size):
        seen += value[a] == value[a]
    return seen


@helper
def _factor_by_seen(emitter: Gaussians, stride: int, state: int, value: Pointer) -> tuple[np.ndarray, ...]:
    """Put the seen dimensions first. Return that order, its Cholesky factor, and the seen values whitened by it."""
    size = emitter.covariances.shape[1]
    order, covariance, whitened = np.zeros(size, np.int64), np.zeros((size, size)), np.zeros(size)
    seen, last = 0, size
    for a in range(size):
        if value[a] == value[a]:
            order[seen], seen = a, seen + 1
        else:
            order[last - 1], last = a, last - 1
    for a in range(size):
        for b in range(size):
            covariance[a, b] = emitter.covariances[state, order[a], order[b]]
    lower = cholesky(covariance)
    for a in range(seen):
        rest = value[order[a]] - emitter.terms[(1 + order[a]) * stride + state]
        for b in range(a):
            rest -= lower[a, b] * whitened[b]
        whitened[a] = rest / lower[a, a]
    return order, lower, whitened


@helper
def _score_partial_steps(
    partial: bool | None, emitter: Gaussians, stride: int, values: Pointer, count: int, out: Pointer
) -> None:
    if partial is None:
        return
    size = emitter.covariances.shape[1]
    for step in range(count):
        value = at(values, step * size)
        seen = _seen(value, size)
        for state in range(len(emitter.covariances) if 0 < seen < size else 0):
            _, lower, whitened = _factor_by_seen(emitter, stride, state, value)
            for a in range(seen):
                out[step * stride + state] -= 0.5 * whitened[a] ** 2 + np.log(lower[a, a]) + _LOG_ROOT_TWO_PI


@helper
def _tally_partial_steps(
    partial: bool | None,
    emitter: Gaussians,
    stride: int,
    values: Pointer,
    count: int,
    probs: Pointer,
    out: Pointer,
    key: Key,
    start: int,
) -> None:
    """Fill in the unseen values given the seen: by a draw, or by their mean with their covariance added."""
    if partial is None:
        return
    size = emitter.covariances.shape[1]
    for step in range(count):
        value = at(values, step * size)
        seen = _seen(value, size)
        for state in range(len(emitter.covariances) if 0 < seen < size else 0):
            weight, sums = probs[step * stride + state], at(out, state)
            if weight == 0:
                continue
            order, lower, whitened = _factor_by_seen(emitter, stride, state, value)
            known, distance = seen, np.zeros(size)
            if key is not None:
                for a in range(seen, size):
                    whitened[a] = normal(subkey(key, start + step), a)
                known = size
            sums[0] += weight
            for a in range(size):
                for b in range(a + 1):
                    distance[a] += lower[a, b] * whitened[b]
                sums[(1 + order[a]) * stride] += weight * distance[a]
                for b in range(a + 1):
                    moment = distance[a] * distance[b]
                    for k in range(known, b + 1):
                        moment += lower[a, k] * lower[b, k]
                    place = max(order[a], order[b]) * size + min(order[a], order[b])
                    sums[(1 + size + place) * stride] += weight * moment
