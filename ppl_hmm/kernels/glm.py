"""Generalised linear emissions, and the Newton step that EM takes on their coefficients.

Each of a step's G values has C linear predictors on the same P terms. With a log link it is a Poisson count. With a
logit link it is the successes of some trials, or with C above 1 a symbol, of which the first has logit 0.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.jit import Pointer, Vector, inlined, small
from ppl_hmm.kernels.matrices import cholesky, solve_lower, solve_upper
from ppl_hmm.kernels.products import CHUNK, ONE, add_at, add_gram, add_product
from ppl_hmm.kernels.random_keys import Key
from ppl_hmm.kernels.simd import aligned, at, exp, keep_alive, load, log, maximum, splat, store, where
from ppl_hmm.kernels.transitions import Lanes, padded

LONGEST_STEP = 3.0  # the root mean square by which one update may move a predictor


class Responses(NamedTuple):
    values: np.ndarray  # (steps, G), NaN where missing
    trials: np.ndarray  # (steps,); empty under a log link
    constants: np.ndarray  # (steps,): the part of the log density that no state affects
    design: np.ndarray  # (steps, P)
    offsets: np.ndarray  # (steps,), added to every predictor
    predictors: int

    def emitter(self, lanes: Lanes, theta: np.ndarray, column: int) -> "Predictors":
        rows = self.values.shape[1] * self.predictors * self.design.shape[1]
        return Predictors(self, _table_of(theta, column, rows, padded(lanes, len(theta))))

    def statistics(self, emitter: Any, tallies: np.ndarray) -> np.ndarray:
        return tallies


class Predictors(NamedTuple):
    """For each value it tallies the gradient (C, P), and the lower triangles of the information (C, C, P, P)."""

    responses: Responses
    table: np.ndarray  # flat (G C P + 1, stride): the coefficients, and a row that is -inf in the padding

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        _score(lanes, self.responses, at(self.table, 0), padded(lanes, states), start, count, out)

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        return np.nan

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        _tally(lanes, self.responses, at(self.table, 0), padded(lanes, states), start, count, probs, out)

    def tallies(self) -> int:
        slopes = self.responses.predictors * self.responses.design.shape[1]
        return self.responses.values.shape[1] * slopes * (1 + slopes)

    def is_dear(self) -> bool:
        return True


@small
def _table_of(theta: np.ndarray, column: int, rows: int, stride: int) -> np.ndarray:
    table = aligned((rows + 1) * stride)
    for state in range(stride):
        for row in range(rows):
            table[row * stride + state] = theta[state, column + row] if state < len(theta) else 0.0
        table[rows * stride + state] = 0.0 if state < len(theta) else -np.inf
    return table


_FULL = (0,) * 8


@small
def _predict(
    lanes: Lanes, data: Responses, coefficients: Pointer, stride: int, start: int, count: int, out: Pointer
) -> None:
    """Write one value's predictors (C, CHUNK, lanes), and after them their `_exponentials`."""
    width, terms = np.int64(len(lanes)), data.design.shape[1]
    for c in range(data.predictors):
        own, rows = at(out, c * CHUNK * width), at(coefficients, c * terms * stride)
        for step in range(CHUNK):
            store(own, step * width, splat(lanes, data.offsets[start + step] if step < count else 0.0))
        add_product(lanes, count, terms, at(data.design, start * terms), terms, ONE, rows, stride, own, width)
    _exponentials(data.predictors, len(data.trials) > 0, CHUNK * width, count * width, out)


@small
def _exponentials(predictors: int, is_logit: bool, size: int, count: int, room: Pointer) -> None:
    """After C tables of predictors, write C of their exponentials, then that of the first symbol, and a shift.

    Logits are shifted down by the largest, so that none overflows.
    """
    powers, first, shifts = (
        at(room, predictors * size),
        at(room, 2 * predictors * size),
        at(room, (2 * predictors + 1) * size),
    )
    for place in range(0, count if predictors == 1 else 0, len(_FULL)):
        linear = load(_FULL, room, place)
        if is_logit:
            less = exp(where(linear > 0.0, 0.0 - linear, linear))
            store(powers, place, where(linear > 0.0, 1.0, less))
            store(first, place, where(linear > 0.0, less, 1.0))
            store(shifts, place, maximum(linear, 0.0))
        else:
            store(powers, place, exp(linear))
    for place in range(0, count if predictors > 1 else 0, len(_FULL)):
        peak = splat(_FULL, 0.0)
        for c in range(predictors):
            peak = maximum(peak, load(_FULL, room, c * size + place))
        for c in range(predictors):
            store(powers, c * size + place, exp(load(_FULL, room, c * size + place) - peak))
        store(first, place, exp(0.0 - peak))
        store(shifts, place, peak)


@inlined
def _total(lanes: Lanes, predictors: int, size: int, room: Pointer, place: int) -> Vector:
    total = load(lanes, room, 2 * predictors * size + place)
    for c in range(predictors):
        total += load(lanes, room, (predictors + c) * size + place)
    return total


@inlined
def _hits(predictors: int, value: float, c: int) -> float:
    """What multiplies predictor c in the log density."""
    return value if predictors == 1 else 1.0 * (value == c + 1)


@small
def _score(lanes: Lanes, data: Responses, table: Pointer, stride: int, start: int, count: int, out: Pointer) -> None:
    groups, predictors, size = data.values.shape[1], data.predictors, CHUNK * len(lanes)
    slopes, is_logit, memory = (
        predictors * data.design.shape[1],
        len(data.trials) > 0,
        aligned((2 * predictors + 2) * size),
    )
    room, normalisers = at(memory, 0), at(memory, (2 * predictors + 1 if is_logit else 1) * size)
    for first in range(start, start + count, CHUNK):
        steps = min(CHUNK, start + count - first)
        for j in range(0, stride, len(lanes)):
            own, padding = at(out, (first - start) * stride + j), load(lanes, table, groups * slopes * stride + j)
            for step in range(steps):
                store(own, step * stride, padding + data.constants[first + step])
            for group in range(groups):
                _predict(lanes, data, at(table, group * slopes * stride + j), stride, first, steps, room)
                for place in range(0, steps * len(lanes) if is_logit else 0, len(_FULL)):
                    add_at(_FULL, normalisers, place, log(_total(_FULL, predictors, size, room, place)))
                for step in range(steps):
                    value, place = data.values[first + step, group], step * len(lanes)
                    if value == value:
                        logs = load(lanes, normalisers, place) * (-data.trials[first + step] if is_logit else -1.0)
                        for c in range(predictors):
                            logs += load(lanes, room, c * size + place) * _hits(predictors, value, c)
                        add_at(lanes, own, step * stride, logs)
    keep_alive(memory)


@small
def _tally(
    lanes: Lanes, data: Responses, table: Pointer, stride: int, start: int, count: int, probs: Pointer, out: Pointer
) -> None:
    groups, predictors, terms, width = data.values.shape[1], data.predictors, data.design.shape[1], np.int64(len(lanes))
    slopes, is_logit, size = predictors * terms, len(data.trials) > 0, CHUNK * width
    memory = aligned((2 * predictors + 5) * size)
    room, means, weights = at(memory, 0), at(memory, predictors * size), at(memory, (2 * predictors + 2) * size)
    factors, spare = at(weights, size), at(weights, 2 * size)
    for first in range(start, start + count, CHUNK):
        steps, x = min(CHUNK, start + count - first), at(data.design, first * terms)
        for j in range(0, stride, width):
            for group in range(groups):
                _predict(lanes, data, at(table, group * slopes * stride + j), stride, first, steps, room)
                # The predictors' own tables now take each step's slope, and `means` are for one trial.
                for step in range(steps):
                    value, place = data.values[first + step, group], step * len(lanes)
                    weight = load(lanes, probs, (first - start + step) * stride + j) * (1.0 * (value == value))
                    tried = weight * data.trials[first + step] if is_logit else weight
                    scale = 1.0 / _total(lanes, predictors, size, room, place) if is_logit else splat(lanes, 1.0)
                    store(weights, place, tried)
                    for c in range(predictors):
                        mean = where(weight > 0.0, load(lanes, means, c * size + place) * scale, 0.0)
                        hits = _hits(predictors, value, c) if value == value else 0.0
                        store(means, c * size + place, mean)
                        store(room, c * size + place, weight * hits - tried * mean)
                sums = at(out, group * slopes * (1 + slopes) * stride + j)
                for c in range(predictors):
                    own = at(sums, c * terms * stride)
                    add_product(lanes, terms, steps, x, ONE, terms, at(room, c * size), width, own, stride)
                    for other in range(c + 1):
                        for place in range(0, steps * width, width):
                            rest = 1.0 * (c == other) - load(lanes, means, other * size + place) * (1.0 * is_logit)
                            store(
                                factors,
                                place,
                                load(lanes, weights, place) * load(lanes, means, c * size + place) * rest,
                            )
                        own = at(sums, (slopes + (c * predictors + other) * terms * terms) * stride)
                        add_gram(lanes, terms, steps, x, factors, spare, own, stride)
    keep_alive(memory)


class NewtonPrior(NamedTuple):
    """A Normal prior on each predictor's coefficients, which are those of an orthonormal design."""

    mean: np.ndarray  # (K, G, C, P)
    precision: np.ndarray  # (K, G, C, P, P)

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        """A Newton step. It may overshoot, so the caller must check that the objective rose."""
        states, groups, predictors, terms = self.mean.shape
        slopes = predictors * terms
        for state in range(states):
            for group in range(groups):
                own = at(sums[group * slopes * (1 + slopes)], state)
                _newton_step(self, state, group, own, sums.shape[1], at(theta[state], column + group * slopes))
        return 0.0

    def log_density(self, theta: np.ndarray, column: int) -> float:
        terms, total, each = self.mean.shape[3], 0.0, self.mean[0].size
        for first in range(0, self.mean.size, terms):
            own, mean = at(theta[first // each], column + first % each), at(self.mean, first)
            precision = at(self.precision, first * terms)
            for p in range(terms):
                for q in range(terms):
                    total -= 0.5 * (own[p] - mean[p]) * precision[p * terms + q] * (own[q] - mean[q])
        return total


@small
def _newton_step(prior: NewtonPrior, state: int, group: int, sums: Pointer, stride: int, coefficients: Pointer) -> None:
    _, _, predictors, terms = prior.mean.shape
    slopes, largest = predictors * terms, 0.0
    system, step = np.zeros((slopes, slopes)), np.zeros(slopes)
    for a in range(slopes):
        c, p = divmod(a, terms)
        step[a] = sums[a * stride]
        for b in range(a + 1):
            other, q = divmod(b, terms)
            system[a, b] = sums[(slopes + ((c * predictors + other) * terms + max(p, q)) * terms + min(p, q)) * stride]
        for q in range(terms):
            system[a, c * terms + q] += prior.precision[state, group, c, p, q]
            step[a] += prior.precision[state, group, c, p, q] * (
                prior.mean[state, group, c, q] - coefficients[c * terms + q]
            )
        largest = max(largest, system[a, a])
    for a in range(slopes):  # a term that the state's steps leave open keeps its coefficient
        system[a, a] += 1e-12 * largest + 1e-100
    lower, length = cholesky(system), 0.0
    solve_upper(lower, solve_lower(lower, step))
    for a in range(slopes):
        length += step[a] ** 2
    for a in range(slopes if length < np.inf else 0):
        coefficients[a] += step[a] * min(1.0, LONGEST_STEP / np.sqrt(length))
