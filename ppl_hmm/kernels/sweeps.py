"""The recursion, over a group of pieces: in scaled probabilities, and in logs for the pieces that need them.

Forward and backward are one recursion. A vector *arrives* at a step, is multiplied by the step's likelihoods to be
*emitted*, and is multiplied by A to arrive at the next. Forward, the emitted vectors are alpha. Backward, with A
transposed, the arriving ones are beta.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.emitters import Emitter, peak_of, shift_down
from ppl_hmm.kernels.jit import Pointer, Vector, helper, inlined, inner
from ppl_hmm.kernels.plan import ROWS
from ppl_hmm.kernels.simd import aligned, any_lane, at, exp, lane_sum, load, log, splat, store, where
from ppl_hmm.kernels.transitions import (
    FLOOR,
    TRUSTED,
    Lanes,
    Transitions,
    chance_of,
    floored_exp,
    four_products,
    four_zeros,
    is_sparse,
    linked,
    links_of,
    multiply,
    panels_into,
    product,
    stride_of,
    terms,
)

Piece = Any  # a record of plan.PIECE

NO_LABELS = np.zeros(0, np.int16)
_RESCALE_BELOW = 2.0**-130
_FULL = (0,) * 8


class Chain(NamedTuple):
    transitions: Transitions
    emitter: Emitter
    labels: np.ndarray  # the known state at each step, or -1; empty where there are none


class Tables(NamedTuple):
    """One thread's room for a group: each table has ROWS rows, `pitch` apart, of steps by padded states."""

    memory: np.ndarray
    pitch: int
    likelihoods: Pointer  # or log scores
    arrived: Pointer
    alpha: Pointer
    ahead: Pointer  # what the backward sweep emits
    log_scales: Pointer  # one for each row
    spare: Pointer  # two vectors, then a number for each step


class Kept(NamedTuple):
    """The likelihoods of the first cut pieces, which a pass sweeps two or three times."""

    likelihoods: np.ndarray  # (pieces, steps times padded states)
    log_scales: np.ndarray  # NaN until a piece is filled in


@helper
def make_tables(transitions: Transitions, longest: int) -> Tables:
    stride = stride_of(transitions)
    pitch = (longest * stride + 71) // 64 * 64 + 8  # rows a power of two apart would evict each other from cache
    size = ROWS * pitch
    memory = aligned(4 * size + 8 + 2 * stride + longest)
    first = at(memory, 0)
    return Tables(
        memory,
        pitch,
        first,
        at(first, size),
        at(first, 2 * size),
        at(first, 3 * size),
        at(first, 4 * size),
        at(first, 4 * size + 8),
    )


@inlined
def rows_of(group: np.ndarray) -> int:
    return (group[0].steps > 0) + (group[1].steps > 0) + (group[2].steps > 0) + (group[3].steps > 0)


@inlined
def sum_of(lanes: Lanes, stride: int, row: Pointer) -> float:
    total = load(lanes, row, 0)
    for j in range(len(lanes), stride, len(lanes)):
        total += load(lanes, row, j)
    return lane_sum(total)


@inlined
def score(chain: Chain, piece: Piece, out: Pointer) -> None:
    """Write a piece's log scores, with -inf for the states that a label rules out."""
    transitions = chain.transitions
    chain.emitter.score(transitions.lanes, transitions.states, piece.start, piece.steps, out)
    for step in range(piece.steps if len(chain.labels) else 0):
        label = chain.labels[piece.start + step]
        if label >= 0:
            row = at(out, step * stride_of(transitions))
            kept = row[min(label, transitions.states - 1)]
            for j in range(0, stride_of(transitions), len(transitions.lanes)):
                store(row, j, splat(transitions.lanes, -np.inf))
            row[min(label, transitions.states - 1)] = kept


@inlined
def _copy_steps(lanes: Lanes, source: Pointer, size: int, target: Pointer) -> None:
    for place in range(0, size, len(lanes)):
        store(target, place, load(lanes, source, place))


@inlined
def fill(chain: Chain, group: np.ndarray, tables: Tables, kept: Kept) -> None:
    """Write the group's likelihoods, and start each row's log scale at what they were divided by."""
    lanes, states, stride = chain.transitions.lanes, chain.transitions.states, stride_of(chain.transitions)
    for row in range(rows_of(group)):
        piece, out, shift = group[row], at(tables.likelihoods, row * tables.pitch), np.nan
        is_kept, copy = (
            piece.number < len(kept.log_scales),
            at(kept.likelihoods, piece.number * kept.likelihoods.shape[1]),
        )
        if is_kept and not np.isnan(kept.log_scales[piece.number]):
            shift = kept.log_scales[piece.number]
            _copy_steps(lanes, copy, piece.steps * stride, out)
        elif len(chain.labels) == 0:
            shift = chain.emitter.look_up(lanes, states, piece.start, piece.steps, piece.owned, out)
        if np.isnan(shift):
            score(chain, piece, out)
            shift = 0.0
            for step in range(piece.steps):
                peak = shift_down(lanes, stride, at(out, step * stride))
                shift += peak if step < piece.owned else 0.0
            # In full vectors, however few the states. That overruns by up to 6 entries, for which there is room.
            for place in range(0, piece.steps * stride, len(_FULL)):
                store(out, place, floored_exp(load(_FULL, out, place)))
            if is_kept:
                kept.log_scales[piece.number] = shift
                _copy_steps(lanes, out, piece.steps * stride, copy)
        tables.log_scales[row] = shift


@inlined
def log_entry(transitions: Transitions, piece: Piece, entries: np.ndarray, backward: bool, out: Pointer) -> None:
    """Write the logs of the vector that arrives at a piece's first step, or going backward at its last."""
    for state in range(stride_of(transitions)):
        if state >= transitions.states:
            out[state] = -np.inf
        elif backward:
            out[state] = 0.0 if piece.owned == piece.steps else entries[piece.number, state]
        else:
            out[state] = (
                transitions.log_pi[pi_row(transitions, piece), state] if piece.opens else entries[piece.number, state]
            )


@inlined
def pi_row(transitions: Transitions, piece: Piece) -> int:
    return piece.sequence if len(transitions.pi) > 1 else 0


@inlined
def _arrive(lanes: Lanes, vector: Vector, place: int, tables: Tables, emitted: Pointer) -> Any:
    store(tables.arrived, place, vector)
    store(emitted, place, vector * load(lanes, tables.likelihoods, place))
    return (vector > 0.0) & (vector < _RESCALE_BELOW)


@inlined
def _advance(
    transitions: Transitions, panels: Pointer, rows: int, place: int, behind: int, tables: Tables, emitted: Pointer
) -> Any:
    """Move the first `rows` rows on by a step. Return which lanes have grown faint in any of them."""
    lanes, pitch, zeros = transitions.lanes, tables.pitch, four_zeros(transitions.lanes)
    faint = splat(lanes, 0.0) > 0.0
    if rows == ROWS and not is_sparse(transitions):
        for j in range(0, stride_of(transitions), len(lanes)):
            panel = at(panels, j * stride_of(transitions))
            a, b, c, d = four_products(
                lanes, terms(transitions), at(emitted, behind), 1, pitch, panel, len(lanes), zeros
            )
            faint = faint | _arrive(lanes, a, place + j, tables, emitted)
            faint = faint | _arrive(lanes, b, place + j + pitch, tables, emitted)
            faint = faint | _arrive(lanes, c, place + j + 2 * pitch, tables, emitted)
            faint = faint | _arrive(lanes, d, place + j + 3 * pitch, tables, emitted)
        return faint
    for row in range(rows):
        first = place + row * pitch
        multiply(transitions, at(emitted, behind + row * pitch), panels, behind > place, at(tables.arrived, first))
        for j in range(0, stride_of(transitions), len(lanes)):
            faint = faint | _arrive(lanes, load(lanes, tables.arrived, first + j), first + j, tables, emitted)
    return faint


@inlined
def _rescale(transitions: Transitions, tables: Tables, emitted: Pointer, row: int, place: int, behind: int) -> bool:
    """Bring a row's largest entry back to one. Return whether the floors may have changed any entry."""
    lanes, stride = transitions.lanes, stride_of(transitions)
    peak, inexact = peak_of(lanes, stride, at(tables.arrived, place)), False
    if peak > 0:
        tables.log_scales[row] += np.log(peak)
        for j in range(0, stride, len(lanes)):
            vector = load(lanes, tables.arrived, place + j)
            inexact |= any_lane((vector > 0.0) & (vector < TRUSTED))
            _arrive(lanes, vector * (1 / peak), place + j, tables, emitted)
            store(emitted, behind + j, load(lanes, emitted, behind + j) * (1 / peak))
    return inexact


@inlined
def sweep(transitions: Transitions, group: np.ndarray, entries: np.ndarray, tables: Tables, backward: bool) -> int:
    """Run the recursion over filled tables. Return a bit for each row whose result cannot be trusted."""
    lanes, stride, pitch = transitions.lanes, stride_of(transitions), tables.pitch
    emitted, inexact = tables.ahead if backward else tables.alpha, 0
    for row in range(rows_of(group)):
        piece = group[row]
        place = row * pitch + backward * (piece.steps - 1) * stride
        at_an_end = piece.owned == piece.steps if backward else piece.opens != 0
        for j in range(0, stride, len(lanes)):
            if not at_an_end:
                vector = floored_exp(load(lanes, entries, piece.number * stride + j))
            else:
                vector = (
                    splat(lanes, 1.0)
                    if backward
                    else load(lanes, transitions.pi, pi_row(transitions, piece) * stride + j)
                )
            _arrive(lanes, vector, place + j, tables, emitted)

    start, longest, second, third, fourth = (
        group[0].start,
        group[0].steps,
        group[1].steps,
        group[2].steps,
        group[3].steps,
    )
    carried = load(lanes, emitted, backward * (longest - 1) * stride)
    for move in range(1, longest):
        later = longest - move if backward else move
        place = (later - backward) * stride
        behind = place + stride if backward else place - stride
        live = 1 + (second > later) + (third > later) + (fourth > later)
        panels = panels_into(transitions, start + later, backward)
        if live == 1 and len(lanes) <= 8 and stride == len(lanes) and not is_sparse(transitions):
            # A lone short vector is quicker kept in a register than read back from the table.
            vector = product(lanes, len(lanes), carried, panels)
            faint, carried = (
                _arrive(lanes, vector, place, tables, emitted),
                vector * load(lanes, tables.likelihoods, place),
            )
            if not any_lane(faint):
                continue
        else:
            faint = _advance(transitions, panels, live, place, behind, tables, emitted)
        if any_lane(faint):
            for row in range(live):
                inexact |= _rescale(transitions, tables, emitted, row, place + row * pitch, behind + row * pitch) << row
        carried = load(lanes, emitted, place)

    for row in range(0 if backward else rows_of(group)):
        piece = group[row]
        last = sum_of(lanes, stride, at(emitted, row * pitch + (piece.steps - 1) * stride))
        inexact |= (piece.owned == piece.steps and 0 < last < TRUSTED) << row
    return inexact


@inlined
def unless_floored(lanes: Lanes, likelihoods: Pointer, place: int, probabilities: Vector) -> Vector:
    """A probability that rests on a floored likelihood is far smaller than it looks, and is reported as zero."""
    return where(load(lanes, likelihoods, place) > FLOOR, probabilities, 0.0)


@inner
def _log_column(transitions: Transitions, step: int, state: int, logs: Pointer, backward: bool) -> float:
    """One entry of the product with A, summed in log space."""
    peak, total = -np.inf, 0.0
    for link in links_of(transitions, state, backward):
        other = linked(transitions, link)
        prob = chance_of(transitions, step, state if backward else other, other if backward else state)
        peak = max(peak, logs[other]) if prob > 0 else peak
    for link in links_of(transitions, state, backward):
        other = linked(transitions, link)
        prob = chance_of(transitions, step, state if backward else other, other if backward else state)
        if prob > 0 and logs[other] > peak - 800:
            total += prob * np.exp(logs[other] - peak + 100)  # so a tiny chance stays normal
    return peak + (np.log(total) - 100)


@inner
def log_sweep(
    transitions: Transitions,
    piece: Piece,
    entries: np.ndarray,
    log_probs: Pointer,
    arrived: Pointer,
    spare: Pointer,
    backward: bool,
) -> Pointer:
    """Run the recursion on one piece in logs, which is exact at any magnitude.

    To keep precision, each step's emitted vector is shifted before it moves on. Return those shifts.
    """
    lanes, stride = transitions.lanes, stride_of(transitions)
    logs, scaled, shifts = spare, at(spare, stride), at(spare, 2 * stride)
    log_entry(transitions, piece, entries, backward, at(arrived, backward * (piece.steps - 1) * stride))
    for move in range(1, piece.steps):
        later = piece.steps - move if backward else move
        step, behind = later - backward, later - 1 + backward
        for j in range(0, stride, len(lanes)):
            store(logs, j, load(lanes, arrived, behind * stride + j) + load(lanes, log_probs, behind * stride + j))
        shifts[behind] = shift_down(lanes, stride, logs)
        for j in range(0, stride, len(lanes)):
            store(scaled, j, floored_exp(load(lanes, logs, j)))
        panels, row = panels_into(transitions, piece.start + later, backward), at(arrived, step * stride)
        multiply(transitions, scaled, panels, backward, row)
        for j in range(0, stride, len(lanes)):
            vector = load(lanes, row, j)
            store(scaled, j, vector)
            store(row, j, log(vector))
            for state in range(j, j + len(lanes) if any_lane((vector > 0.0) & (vector < TRUSTED)) else j):
                if 0 < scaled[state] < TRUSTED:
                    row[state] = _log_column(transitions, piece.start + later, state, logs, backward)
    return shifts


@inner
def softmax_of_sum(lanes: Lanes, stride: int, first: Pointer, second: Pointer, out: Pointer) -> float:
    """Write exp(first + second), normalised, and return the log of its total. An impossible row becomes zeros."""
    for j in range(0, stride, len(lanes)):
        store(out, j, load(lanes, first, j) + load(lanes, second, j))
    shift = shift_down(lanes, stride, out)
    for j in range(0, stride, len(lanes)):
        store(out, j, exp(load(lanes, out, j)))
    total = sum_of(lanes, stride, out)
    for j in range(0, stride, len(lanes)):
        store(out, j, load(lanes, out, j) / max(total, 1.0))
    return shift + np.log(total)
