"""Many columns of counts, successes or waiting times, scored where they lie by one matrix product.

Each value y that is seen gives two features, y and `trials` - `sign` y. Each multiplies a row of the table
[log theta; -theta], and its weighted sum is that row of the statistics. Those and the priors are as in counts.py.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.emitters import read_only
from ppl_hmm.kernels.floats import floats_at
from ppl_hmm.kernels.jit import Pointer, small
from ppl_hmm.kernels.products import CHUNK, ONE, add_product
from ppl_hmm.kernels.random_keys import Key
from ppl_hmm.kernels.simd import aligned, any_lane, at, keep_alive, load, load_first, splat, store, where
from ppl_hmm.kernels.transitions import Lanes, padded

MOST_COLUMNS = 5000

_LOG_ZERO = -1e290  # finite, so that a count of zero times it is zero
_FOUR = (0,) * 4


class Columns(NamedTuple):
    memory: np.ndarray  # the bytes of each step's values, which are NaN where missing
    kind: int  # their type, among KINDS
    size: int  # how many a step has
    constants: np.ndarray  # (steps,): the part of the log density that no state affects
    trials: float
    sign: float
    places: tuple[int, int]  # the rows of the first column's two features
    width: int  # how many parameters a state has

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_only_columns, tuple(self)

    def emitter(self, lanes: Lanes, theta: np.ndarray, column: int) -> "ColumnScores":
        return ColumnScores(self, _table_of(theta, column, self.width, padded(lanes, len(theta))))

    def statistics(self, emitter: Any, tallies: np.ndarray) -> np.ndarray:
        return tallies


def _read_only_columns(memory: np.ndarray, *others: Any) -> Columns:
    return Columns(read_only(memory), *others)


class ColumnScores(NamedTuple):
    columns: Columns
    table: np.ndarray  # flat (2 width + 1, stride). The last row is -inf in the padding

    def score(self, lanes: Lanes, states: int, start: int, count: int, out: Pointer) -> None:
        _score(lanes, self.columns, at(self.table, 0), padded(lanes, states), start, count, out)

    def look_up(self, lanes: Lanes, states: int, start: int, count: int, owned: int, out: Pointer) -> float:
        return np.nan

    def tally(self, lanes: Lanes, states: int, start: int, count: int, probs: Pointer, out: Pointer, key: Key) -> None:
        _tally(lanes, self.columns, padded(lanes, states), start, count, probs, out)

    def tallies(self) -> int:
        return 2 * self.columns.width

    def is_dear(self) -> bool:
        return True


@small
def _table_of(theta: np.ndarray, column: int, width: int, stride: int) -> np.ndarray:
    table = aligned((2 * width + 1) * stride)
    for state in range(stride):
        for entry in range(width):
            value = theta[state, column + entry] if state < len(theta) else 1.0
            table[entry * stride + state] = max(np.log(value), _LOG_ZERO)
            table[(width + entry) * stride + state] = -value
        table[2 * width * stride + state] = 0.0 if state < len(theta) else -np.inf
    return table


@small
def _write_features(columns: Columns, start: int, count: int, out: Pointer, apart: int) -> None:
    """Two tables (count, size), which lie `apart`."""
    total, trials, sign = count * columns.size, columns.trials, columns.sign
    values = floats_at(columns.memory, columns.kind, start, total, out)
    for place in range(0, total, 4):
        y = (
            load(_FOUR, values, place)
            if place + 4 <= total
            else load_first(values, place, total - place, splat(_FOUR, 0.0))
        )
        store(out, place, where(y >= 0.0, y, 0.0))
        store(out, apart + place, where(y >= 0.0, trials - sign * y, 0.0))


@small
def _score(lanes: Lanes, columns: Columns, table: Pointer, stride: int, start: int, count: int, out: Pointer) -> None:
    size, pitch, apart = columns.size, columns.width // columns.size * stride, CHUNK * columns.size
    room = aligned(2 * apart)
    for first in range(0, count, CHUNK):
        steps = min(CHUNK, count - first)
        _write_features(columns, start + first, steps, at(room, 0), apart)
        for j in range(0, stride, len(lanes)):
            own, padding = at(out, first * stride + j), load(lanes, table, 2 * columns.width * stride + j)
            for step in range(steps):
                store(own, step * stride, padding + columns.constants[start + first + step])
            for feature in range(2):
                rows = at(table, columns.places[feature] * stride + j)
                add_product(lanes, steps, size, at(room, feature * apart), size, ONE, rows, pitch, own, stride)
            for step in range(steps):
                logs = load(lanes, own, step * stride)
                store(own, step * stride, where(logs < _LOG_ZERO / 2, -np.inf, logs))
    keep_alive(room)


@small
def _tally(lanes: Lanes, columns: Columns, stride: int, start: int, count: int, probs: Pointer, out: Pointer) -> None:
    size, pitch, apart = columns.size, columns.width // columns.size * stride, CHUNK * columns.size
    room = aligned(2 * apart)
    for first in range(0, count, CHUNK):
        steps = min(CHUNK, count - first)
        _write_features(columns, start + first, steps, at(room, 0), apart)
        for j in range(0, stride, len(lanes)):
            weights, is_used = at(probs, first * stride + j), False
            for step in range(steps):
                is_used |= any_lane(load(lanes, weights, step * stride) * load(lanes, weights, step * stride) > 0.0)
            for feature in range(2 if is_used else 0):
                sums = at(out, columns.places[feature] * stride + j)
                add_product(lanes, size, steps, at(room, feature * apart), ONE, size, weights, stride, sums, pitch)
    keep_alive(room)
