"""One move of the chain inside a kernel: finding the transition matrix, and pushing beliefs through it.

A matrix is a (from, lanes, to) tile, which gives each thread one column to reduce by itself. With DOT all lanes
share it, and it is a (from, to) operand of the matrix units.
"""

import triton
import triton.language as tl

from .tiles import LOG, NEVER, PER_SEQUENCE, PER_STEP, SCALED

# Scaled values that are not zero are raised to FLOOR, so no product of two underflows and every zero is a true one.
# That adds about K * FLOOR to a prediction, which is lost in the rounding of any above 2**TRUSTED_EXPONENT.
FLOOR = tl.constexpr(2.0**-500)
TRUSTED_EXPONENT = tl.constexpr(-430)


@triton.jit
def matrix_number(owner: tl.tensor, row: tl.tensor, SHARING: tl.constexpr) -> tl.tensor:
    if SHARING == PER_STEP:
        number = row
    elif SHARING == PER_SEQUENCE:
        number = owner
    else:
        number = owner * 0
    return number


@triton.jit
def matrix_cells(
    number: tl.tensor, live: tl.tensor, sources: tl.tensor, targets: tl.tensor, K: tl.constexpr, DOT: tl.constexpr
) -> tuple:
    """Locate a block of each lane's matrix: (offsets, mask)."""
    if DOT:
        cells = sources[:, None] * K + targets[None, :]
        mask = (sources[:, None] < K) & (targets[None, :] < K)
    else:
        cells = (number[None, :, None] * K + sources[:, None, None]) * K + targets[None, None, :]
        mask = (sources[:, None, None] < K) & live[None, :, None] & (targets[None, None, :] < K)
    return cells, mask


@triton.jit
def load_cells(cells: tl.tensor, mask: tl.tensor, PADDING: tl.constexpr) -> tl.tensor:
    if len(cells.shape) == 2:
        values = tl.load(cells, mask, PADDING)
    else:  # Only a flat load makes every version of Triton deal the last axes to the threads.
        values = tl.load(tl.ravel(cells), tl.ravel(mask), PADDING).reshape(cells.shape)
    return values.to(tl.float64)


@triton.jit
def load_matrix(cells: tl.tensor, mask: tl.tensor, ARITHMETIC: tl.constexpr, LOGGED: tl.constexpr) -> tl.tensor:
    matrix = load_cells(cells, mask, NEVER if LOGGED else 0.0)
    if not LOGGED:
        matrix = floored(matrix, matrix > 0) if ARITHMETIC == SCALED else tl.log(matrix)
    return matrix


@triton.jit
def floored(value: tl.tensor, possible: tl.tensor) -> tl.tensor:
    return tl.where(possible, tl.where(value < FLOOR, FLOOR, value), 0.0)


@triton.jit
def finite(shift: tl.tensor) -> tl.tensor:
    """Replace -inf by 0, since subtracting it from itself would give NaN."""
    return tl.where(shift == NEVER, 0.0, shift)


@triton.jit
def columns(tile: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.gather(tile, tl.broadcast_to(numbers[None, :], (tile.shape[0], numbers.shape[0])), 1)


@triton.jit
def predict(belief: tl.tensor, matrix: tl.tensor, ARITHMETIC: tl.constexpr, DOT: tl.constexpr) -> tuple:
    """Push (lanes, from) beliefs through one move: (lanes, to) predictions and, for BEST, where each came from."""
    source = 0
    if DOT:
        prediction = tl.dot(belief, matrix, out_dtype=tl.float64)
    elif ARITHMETIC == SCALED:
        prediction = tl.sum(tl.trans(belief)[:, :, None] * matrix, 0)
    elif ARITHMETIC == LOG:
        terms = tl.trans(belief)[:, :, None] + matrix
        peak = finite(tl.max(terms, 0))
        prediction = peak + tl.log(tl.sum(tl.exp(terms - peak[None, :, :]), 0))
    else:
        prediction, source = tl.max(tl.trans(belief)[:, :, None] + matrix, 0, return_indices=True)
    return prediction, source


@triton.jit
def predict_by_blocks(
    belief: tl.tensor, matrices: tl.tensor, number: tl.tensor, live: tl.tensor,
    K: tl.constexpr, ARITHMETIC: tl.constexpr, LOGGED: tl.constexpr, BLOCK: tl.constexpr, DOT: tl.constexpr,
) -> tuple:  # fmt: skip
    """`predict`, for a matrix too large to hold: read it BLOCK rows at a time."""
    prediction = tl.full(belief.shape, 0.0 if ARITHMETIC == SCALED else NEVER, tl.float64)
    source = tl.zeros(belief.shape, tl.int32)
    for first in range(0, K, BLOCK):
        block = first + tl.arange(0, BLOCK)
        cells, mask = matrix_cells(number, live, block, tl.arange(0, belief.shape[1]), K, DOT)
        matrix = load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED)
        part, part_source = predict(columns(belief, block), matrix, ARITHMETIC, DOT)
        if ARITHMETIC == SCALED:
            prediction += part
        elif ARITHMETIC == LOG:
            peak = finite(tl.maximum(prediction, part))
            prediction = peak + tl.log(tl.exp(prediction - peak) + tl.exp(part - peak))
        else:
            source = tl.where(part > prediction, first + part_source, source)
            prediction = tl.maximum(prediction, part)
    return prediction, source
