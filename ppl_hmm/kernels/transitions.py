"""pi and A as the kernels read them, and the matrix products that every recursion is made of.

A matrix is (K, K), or else narrow: (K, columns), with `targets` of that shape giving the state that each entry leads
to. The targets in a row differ, and all the entries that lead to one state lie in one column.
"""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.jit import WIDEST, Pointer, Vector, inlined, kernel, small
from ppl_hmm.kernels.simd import (
    aligned,
    at,
    exp_in_range,
    load,
    log,
    maximum,
    multiply_add,
    splat,
    store,
    where,
)

Lanes = tuple[int, ...]
Four = tuple[Vector, Vector, Vector, Vector]

# Scaled probabilities never underflow here: every factor that is not truly zero is raised to FLOOR, and a product
# of three such factors is still a normal float. So a zero is always a true zero, and the price is an absolute error
# of at most K * FLOOR. Results of at least TRUSTED are therefore exact; a smaller one sends its piece to log space.
FLOOR = 2.0**-340
TRUSTED = 2.0**-270

MOST_STATES = 4096
_FOUR = (0,) * 4
_FEWEST_LINKED = 8  # lanes. Narrower kernels are compiled without links
SAME_MATRIX = np.zeros(0, np.int64)
SQUARE = np.zeros((0, 0), np.int64)  # the `targets` of a matrix whose column j leads to state j


class Transitions(NamedTuple):
    """Vectors over the K states are padded to `stride` entries: a whole number of vectors of width `len(lanes)`."""

    lanes: Lanes
    states: int
    log_pi: np.ndarray  # (1 or sequences, K)
    pi: np.ndarray  # (1 or sequences, stride), floored
    A: np.ndarray  # (matrices, K, columns), as given
    targets: np.ndarray
    panels: np.ndarray  # flat: (forward or backward, matrices, stride / width, stride, width), floored or as logs
    which: np.ndarray  # the matrix that leads into each step; empty where there is one matrix
    firsts: np.ndarray  # where each state's links begin, forward and then backward; empty unless many moves are barred
    others: np.ndarray  # the state at each link's other end
    columns: np.ndarray  # the column that leads to each state; empty unless A is sparse


def lanes_for(states: int, targets: np.ndarray = SQUARE) -> Lanes:
    """Only the widest kernels go link by link, as a narrow matrix must."""
    return (0,) * (WIDEST if len(targets) else min(WIDEST, max(2, 1 << (states - 1).bit_length())))


def _padded(lanes: Lanes, states: int) -> int:
    width = len(lanes)
    return width if width < WIDEST else (states + width - 1) // width * width


padded = inlined(_padded)


def stride_for(states: int, targets: np.ndarray = SQUARE) -> int:
    return _padded(lanes_for(states, targets), states)


@inlined
def stride_of(transitions: Transitions) -> int:
    """A constant, where one vector holds all the states, so that loops over vectors compile away."""
    return padded(transitions.lanes, transitions.states)


@inlined
def _floored(probability: float) -> float:
    return max(probability, FLOOR) if probability > 0 else 0.0


@inlined
def floored_exp(logs: Vector) -> Vector:
    """exp of logs that are at most zero."""
    return where(logs > -np.inf, where(logs > np.log(FLOOR), exp_in_range(maximum(logs, -700.0)), FLOOR), 0.0)


@kernel
def make_transitions(
    lanes: Lanes, pi: np.ndarray, A: np.ndarray, targets: np.ndarray, which: np.ndarray, as_logs: bool
) -> Transitions:
    """Lay out pi (rows, K) and A (matrices, K, columns). Viterbi wants the panels `as_logs`."""
    states, width = pi.shape[1], len(lanes)
    stride = padded(lanes, states)
    log_pi, floored_pi = np.empty(pi.shape), np.zeros((len(pi), stride))
    for row in range(len(pi)):
        for i in range(states):
            log_pi[row, i], floored_pi[row, i] = np.log(pi[row, i]), _floored(pi[row, i])
    firsts, others, columns = _find_links(lanes, A, targets)
    size = len(others) // 2 if len(columns) else stride * stride
    half, panels = len(A) * size, aligned(2 * len(A) * size)
    for index in range(2 * half):
        panels[index] = 0.0
    for matrix in range(len(A)):
        for i in range(states):
            if len(columns):
                for link in range(firsts[i], firsts[i + 1]):
                    panels[matrix * size + link] = A[matrix, others[link], columns[i]]
                for link in range(firsts[states + i], firsts[states + i + 1]):
                    panels[half + (matrix - 1) * size + link] = A[matrix, i, columns[others[link]]]
                continue
            for first in range(0, stride, width):
                row = at(panels, matrix * size + first * stride + i * width)
                for lane in range(width):  # a constant count, which matters when every step has its own matrix
                    if first + lane < states:
                        row[lane], row[half + lane] = A[matrix, i, first + lane], A[matrix, first + lane, i]
    # In whole vectors. That may overrun, by less than the room that `aligned` leaves.
    for index in range(0, half if as_logs else 2 * half, 4):
        probs = load(_FOUR, panels, index)
        store(panels, index, log(probs) if as_logs else where(probs > 0.0, maximum(probs, FLOOR), 0.0))
    return Transitions(lanes, states, log_pi, floored_pi, A, targets, panels, which, firsts, others, columns)


@small
def _find_links(lanes: Lanes, A: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transitions that any of the matrices allows, if they are narrow or so few that link by link is quicker.

    In log space that is so with half of them. Only a sparse matrix, which always goes link by link, gets its columns.
    """
    (_, states, width), is_square, links, none = A.shape, len(targets) == 0, 0, np.zeros(0, np.int64)
    if len(lanes) < _FEWEST_LINKED:
        return none, none, none
    allowed = np.zeros((states, width), np.bool_)
    for matrix in range(len(A)):
        for i in range(states):
            for column in range(width):
                links += A[matrix, i, column] > 0 and not allowed[i, column]
                allowed[i, column] |= A[matrix, i, column] > 0
            if is_square and links > states * states // 2:
                return none, none, none
    # A counting sort: `firsts` holds where each state's links end, and is counted down as they are filled in.
    firsts, others = np.zeros(2 * states + 1, np.int64), np.zeros(2 * links, np.int64)
    columns = np.zeros(states, np.int64)
    for i in range(states):
        for column in range(width):
            j = column if is_square else targets[i, column]
            columns[j] = column
            firsts[j] += allowed[i, column]
            firsts[states + i] += allowed[i, column]
    for place in range(2 * states):
        firsts[place + 1] += firsts[place]
    for i in range(states - 1, -1, -1):
        for column in range(width - 1, -1, -1):
            if allowed[i, column]:
                j = column if is_square else targets[i, column]
                firsts[j] -= 1
                firsts[states + i] -= 1
                others[firsts[j]], others[firsts[states + i]] = i, j
    return firsts, others, none if is_square and (states <= 32 or links > states * states // 16) else columns


@inlined
def is_sparse(transitions: Transitions) -> bool:
    return len(transitions.lanes) == WIDEST and len(transitions.columns) > 0


@inlined
def _has_links(transitions: Transitions) -> bool:
    return len(transitions.lanes) >= _FEWEST_LINKED and len(transitions.firsts) > 0


@inlined
def links_of(transitions: Transitions, state: int, backward: bool) -> range:
    """The transitions into a state, or going backward out of it. `linked` gives the state at each one's other end."""
    place = backward * transitions.states + state
    return (
        range(transitions.firsts[place], transitions.firsts[place + 1])
        if _has_links(transitions)
        else range(transitions.states)
    )


@inlined
def linked(transitions: Transitions, link: int) -> int:
    return at(transitions.others, link)[0] if _has_links(transitions) else link


@inlined
def matrix_into(transitions: Transitions, step: int) -> int:
    return at(transitions.which, step)[0] if len(transitions.which) else 0


@inlined
def column_of(transitions: Transitions, state: int) -> int:
    return at(transitions.columns, state)[0] if is_sparse(transitions) else state


@inlined
def chance_of(transitions: Transitions, step: int, i: int, j: int) -> float:
    """The probability of going from i to j, which must be linked, into `step`."""
    row = matrix_into(transitions, step) * transitions.states + i
    return at(transitions.A, row * transitions.A.shape[2])[column_of(transitions, j)]


@inlined
def panels_into(transitions: Transitions, step: int, backward: bool) -> Pointer:
    """The matrix that leads into `step`, or its transpose. The columns from `j` on begin at offset `j * stride`."""
    matrix = backward * len(transitions.A) + matrix_into(transitions, step)
    if is_sparse(transitions):  # indexed by link instead
        return at(transitions.panels, (matrix - backward) * (len(transitions.others) // 2))
    return at(transitions.panels, matrix * stride_of(transitions) ** 2)


@inlined
def terms(transitions: Transitions) -> int:
    """How many states to sum over. With few, a constant count that takes in the padding is quicker."""
    return len(transitions.lanes) if len(transitions.lanes) <= 4 else transitions.states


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
def multiply(transitions: Transitions, left: Pointer, panels: Pointer, backward: bool, out: Pointer) -> None:
    """Write the product of one row with a matrix."""
    lanes, stride = transitions.lanes, stride_of(transitions)
    if not is_sparse(transitions):
        for j in range(0, stride, len(lanes)):
            store(out, j, product(lanes, terms(transitions), left, at(panels, j * stride)))
        return
    for state in range(stride):
        total = 0.0
        for link in links_of(transitions, state, backward) if state < transitions.states else range(0):
            total += left[linked(transitions, link)] * panels[link]
        out[state] = total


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
