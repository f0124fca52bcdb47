"""Products of a table of numbers with vectors over the states: how many columns are scored and tallied at once."""

import numpy as np

from ppl_hmm.kernels.jit import Pointer, Vector, inlined, small
from ppl_hmm.kernels.simd import at, load, store
from ppl_hmm.kernels.transitions import Lanes, four_products, four_zeros

CHUNK = 32  # steps that are multiplied at a time, so that they stay in cache
ONE = np.int64(1)  # Numba would compile once more for a literal


@inlined
def add_at(lanes: Lanes, target: Pointer, place: int, vector: Vector) -> None:
    store(target, place, load(lanes, target, place) + vector)


@small
def add_product(
    lanes: Lanes,
    rows: int,
    count: int,
    left: Pointer,
    apart: int,
    left_step: int,
    right: Pointer,
    right_step: int,
    out: Pointer,
    out_step: int,
) -> None:
    """Add to vector r of `out` the sum over i of `left[r * apart + i * left_step]` times vector i of `right`."""
    gap = apart if rows >= 4 else 0
    for row in range(0, rows, 4 if rows >= 4 else 1):
        first = min(row, rows - 4) if rows >= 4 else row  # the last four overlap those before, and so read no further
        a, b, c, d = four_products(
            lanes, count, at(left, first * apart), left_step, gap, right, right_step, four_zeros(lanes)
        )
        if first == row:
            add_at(lanes, out, first * out_step, a)
        if rows >= 4:
            if first + 1 >= row:
                add_at(lanes, out, (first + 1) * out_step, b)
            if first + 2 >= row:
                add_at(lanes, out, (first + 2) * out_step, c)
            add_at(lanes, out, (first + 3) * out_step, d)


@small
def add_gram(
    lanes: Lanes, terms: int, count: int, x: Pointer, weights: Pointer, room: Pointer, out: Pointer, stride: int
) -> None:
    """Add the weighted sum of x x' over the rows of `x` (count, terms). Only its lower triangle is whole."""
    width = len(lanes)
    for term in range(terms):
        for step in range(count):
            store(room, step * width, load(lanes, weights, step * width) * x[step * terms + term])
        rows = max(term + 1, min(terms, 4))
        add_product(lanes, rows, count, x, ONE, terms, room, np.int64(width), at(out, term * terms * stride), stride)
