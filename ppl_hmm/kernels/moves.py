"""pi and A as the kernels read them, and the matrix products that every recursion is made of."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.jit import Pointer, Vector, inlined, kernel
from ppl_hmm.kernels.simd import WIDEST, aligned, at, exp_in_range, load, maximum, multiply_add, splat, where

Lanes = tuple[int, ...]
Four = tuple[Vector, Vector, Vector, Vector]

# Scaled probabilities never underflow here: every factor that is not truly zero is raised to FLOOR, and a product
# of three such factors is still a normal float. So a zero is always a true zero, and the price is an absolute error
# of at most K * FLOOR. Results of at least TRUSTED are therefore exact; a smaller one sends its piece to log space.
FLOOR = 2.0**-340
TRUSTED = 2.0**-270

MOST_STATES = 4096
SAME_MATRIX = np.zeros(0, np.int64)


class Moves(NamedTuple):
    """Vectors over the K states are padded to `stride` entries: a whole number of vectors of width `len(lanes)`."""

    lanes: Lanes
    states: int
    log_pi: np.ndarray  # (1 or sequences, K)
    pi: np.ndarray  # (1 or sequences, stride), floored
    A: np.ndarray  # (matrices, K, K), as given
    panels: np.ndarray  # flat: (forward or backward, matrices, stride / width, stride, width), floored or as logs
    which: np.ndarray  # the matrix that leads into each step; empty where there is one matrix


def lanes_for(states: int) -> Lanes:
    return (0,) * min(WIDEST, max(2, 1 << (states - 1).bit_length()))


def _padded(lanes: Lanes, states: int) -> int:
    width = len(lanes)
    return width if width < WIDEST else (states + width - 1) // width * width


padded = inlined(_padded)


def stride_for(states: int) -> int:
    return _padded(lanes_for(states), states)


@inlined
def stride_of(moves: Moves) -> int:
    """A constant, where one vector holds all the states, so that loops over vectors compile away."""
    return padded(moves.lanes, moves.states)


@inlined
def _floored(probability: float) -> float:
    return max(probability, FLOOR) if probability > 0 else 0.0


@inlined
def floored_exp(logs: Vector) -> Vector:
    """exp of logs that are at most zero."""
    return where(logs > -np.inf, where(logs > np.log(FLOOR), exp_in_range(maximum(logs, -700.0)), FLOOR), 0.0)


@kernel
def make_moves(lanes: Lanes, pi: np.ndarray, A: np.ndarray, which: np.ndarray, as_logs: bool) -> Moves:
    """Lay out pi (rows, K) and A (matrices, K, K). Viterbi wants the panels `as_logs`."""
    states, width = pi.shape[1], len(lanes)
    stride = padded(lanes, states)
    log_pi, floored_pi = np.empty(pi.shape), np.zeros((len(pi), stride))
    for row in range(len(pi)):
        for i in range(states):
            log_pi[row, i], floored_pi[row, i] = np.log(pi[row, i]), _floored(pi[row, i])
    half = len(A) * stride * stride
    panels = aligned(2 * half)
    for index in range(2 * half):
        panels[index] = -np.inf if as_logs else 0.0
    for matrix in range(len(A)):
        for i in range(states):
            for first in range(0, stride, width):
                row = at(panels, (matrix * stride + first) * stride + i * width)
                for lane in range(width):  # a constant count, which matters when every step has its own matrix
                    j = first + lane
                    if j < states:
                        row[lane] = np.log(A[matrix, i, j]) if as_logs else _floored(A[matrix, i, j])
                        row[half + lane] = _floored(A[matrix, j, i])
    return Moves(lanes, states, log_pi, floored_pi, A, panels, which)


@inlined
def matrix_into(moves: Moves, step: int) -> int:
    return at(moves.which, step)[0] if len(moves.which) else 0


@inlined
def panels_into(moves: Moves, step: int, backward: bool) -> Pointer:
    """The matrix that leads into `step`, or its transpose. The columns from `j` on begin at offset `j * stride`."""
    return at(moves.panels, (backward * len(moves.A) + matrix_into(moves, step)) * stride_of(moves) ** 2)


@inlined
def terms(moves: Moves) -> int:
    """How many states to sum over. With few, a constant count that takes in the padding is quicker."""
    return len(moves.lanes) if len(moves.lanes) <= 4 else moves.states


@inlined
def product(lanes: Lanes, count: int, left: Pointer | Vector, right: Pointer) -> Vector:
    """The sum over i of `left[i]` times vector i of `right`."""
    width = len(lanes)
    even, odd = load(lanes, right, 0) * left[0], splat(lanes, 0.0)
    for pair in range(1, (count + 1) // 2):
        odd = multiply_add(load(lanes, right, (2 * pair - 1) * width), left[2 * pair - 1], odd)
        even = multiply_add(load(lanes, right, 2 * pair * width), left[2 * pair], even)
    if count % 2 == 0:
        odd = multiply_add(load(lanes, right, (count - 1) * width), left[count - 1], odd)
    return even + odd


@inlined
def four_zeros(lanes: Lanes) -> Four:
    zero = splat(lanes, 0.0)
    return zero, zero, zero, zero


@inlined
def four_products(
    lanes: Lanes, count: int, left: Pointer, left_step: int, apart: int, right: Pointer, right_step: int, sums: Four
) -> Four:
    """Add to `sums` the `product` of four rows of `left` that lie `apart`. `right` is read once for them all."""
    a, b, c, d = sums
    for i in range(count):
        vector, column = load(lanes, right, i * right_step), at(left, i * left_step)
        a = multiply_add(vector, column[0], a)
        b = multiply_add(vector, column[apart], b)
        c = multiply_add(vector, column[2 * apart], c)
        d = multiply_add(vector, column[3 * apart], d)
    return a, b, c, d
