"""Forward-backward: smoothed probabilities and expected counts, which are also the likelihood's gradient."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.forward import Summing, copy_out, sweep_and_total
from ppl_hmm.kernels.jit import Pointer, Vector, either_way, inlined, inner, kernel
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import Seams, room_to_keep, walk_with_seams
from ppl_hmm.kernels.simd import (
    at,
    keep_alive,
    lane_sum,
    load,
    load_first,
    multiply_add,
    splat,
    store,
    where,
)
from ppl_hmm.kernels.sweeps import (
    Chain,
    Piece,
    Tables,
    log_sweep,
    make_tables,
    pi_row,
    rows_of,
    score,
    softmax_of_sum,
    sweep,
    unless_floored,
)
from ppl_hmm.kernels.threads import for_each_share
from ppl_hmm.kernels.transitions import (
    FLOOR,
    Transitions,
    chance_of,
    column_of,
    four_products,
    four_zeros,
    is_sparse,
    linked,
    links_of,
    matrix_into,
    stride_of,
)

_E_100 = np.exp(100.0)


class Expectation(NamedTuple):
    totals: np.ndarray  # each piece's share of the log-likelihood, not weighted
    # (rows, stride), weighted: a row for each row of pi, then for each column of each matrix, then the emitter's
    counts: np.ndarray


@either_way
def emitter_row(transitions: Transitions) -> int:
    return len(transitions.pi) + len(transitions.A) * transitions.A.shape[2]


@either_way
def count_pitch(transitions: Transitions) -> int:
    """How far apart the counts of a matrix's rows lie. Those of a narrow one are not padded."""
    return transitions.A.shape[2] if len(transitions.targets) else transitions.pi.shape[1]


@inlined
def transitions_into(transitions: Transitions, step: int, counts: Pointer) -> Pointer:
    """The counts of the matrix that leads into `step`."""
    row = len(transitions.pi) + matrix_into(transitions, step) * transitions.A.shape[2]
    return at(counts, row * stride_of(transitions))


@inlined
def add_count(transitions: Transitions, step: int, i: int, j: int, counts: Pointer, amount: float) -> None:
    pitch = count_pitch(transitions) if is_sparse(transitions) else stride_of(transitions)
    transitions_into(transitions, step, counts)[i * pitch + column_of(transitions, j)] += amount


@inlined
def _combine(transitions: Transitions, piece: Piece, tables: Tables, offset: int) -> None:
    """Turn beta into the weighted smoothed probabilities, and scale alpha so that it gives the transitions' too."""
    lanes, stride = transitions.lanes, stride_of(transitions)
    for step in range(piece.owned):
        place, total = offset + step * stride, splat(lanes, 0.0)
        for j in range(0, stride, len(lanes)):
            total = multiply_add(load(lanes, tables.alpha, place + j), load(lanes, tables.arrived, place + j), total)
        scale = 1 / lane_sum(total) if lane_sum(total) > 0 else 0.0
        for j in range(0, stride, len(lanes)):
            beta = load(lanes, tables.arrived, place + j)
            alpha = where(beta > 0.0, load(lanes, tables.alpha, place + j) * scale * piece.weight, 0.0)
            store(tables.alpha, place + j, alpha)
            store(tables.arrived, place + j, unless_floored(lanes, tables.likelihoods, place + j, alpha * beta))


@inlined
def _add_transitions(transitions: Transitions, probs: Pointer, counts: Pointer, i: int, j: int, sums: Vector) -> None:
    if i < transitions.states:
        prob = load_first(probs, i * transitions.states + j, transitions.states - j, splat(transitions.lanes, 0.0))
        place = i * stride_of(transitions) + j
        store(counts, place, multiply_add(sums, prob, load(transitions.lanes, counts, place)))


@inlined
def _count_transitions(
    transitions: Transitions, group: np.ndarray, in_logs: int, tables: Tables, counts: Pointer
) -> None:
    """Moves that share a matrix are one matrix product, over the steps of all the group's rows."""
    lanes, stride, start = transitions.lanes, stride_of(transitions), group[0].start
    run = 1 if len(transitions.which) else max(group[0].steps - 1, 1)
    width, pitch = transitions.A.shape[2], count_pitch(transitions)
    for step in range(0, group[0].steps - 1, run):
        probs = at(transitions.A, matrix_into(transitions, start + step + 1) * transitions.states * width)
        target = transitions_into(transitions, start + step + 1, counts)
        for row in range(rows_of(group) if is_sparse(transitions) else 0):
            for move in range(step, step if in_logs >> row & 1 else min(step + run, group[row].steps - 1)):
                place = row * tables.pitch + move * stride
                for i in range(transitions.states):
                    for link in links_of(transitions, i, True) if tables.alpha[place + i] != 0 else range(0):
                        j = linked(transitions, link)
                        share = tables.alpha[place + i] * tables.ahead[place + stride + j]
                        column = column_of(transitions, j)
                        target[i * pitch + column] += share * probs[i * width + column]
        for i in range(0, 0 if is_sparse(transitions) else transitions.states, 4):
            for j in range(0, stride, len(lanes)):
                sums = four_zeros(lanes)
                for row in range(rows_of(group)):
                    place = row * tables.pitch + step * stride
                    count = 0 if in_logs >> row & 1 else min(run, group[row].steps - 1)
                    alpha, ahead = at(tables.alpha, place + i), at(tables.ahead, place + stride + j)
                    sums = four_products(lanes, count, alpha, stride, 1, ahead, stride, sums)
                _add_transitions(transitions, probs, target, i, j, sums[0])
                _add_transitions(transitions, probs, target, i + 1, j, sums[1])
                _add_transitions(transitions, probs, target, i + 2, j, sums[2])
                _add_transitions(transitions, probs, target, i + 3, j, sums[3])


@inner
def _expect_in_logs(
    chain: Chain, piece: Piece, before: Seams, after: Seams, tables: Tables, offset: int, counts: Pointer, count: bool
) -> None:
    """What `_combine` and `_count_transitions` do, for a piece that scaled probabilities cannot hold."""
    transitions = chain.transitions
    lanes, stride = transitions.lanes, stride_of(transitions)
    log_probs, alpha, beta = at(tables.likelihoods, offset), at(tables.alpha, offset), at(tables.ahead, offset)
    score(chain, piece, log_probs)
    log_sweep(transitions, piece, before.entries, log_probs, alpha, tables.spare, np.bool_(False))
    shifts = log_sweep(transitions, piece, after.entries, log_probs, beta, tables.spare, np.bool_(True))
    for step in range(piece.owned):
        place = step * stride
        probs = at(tables.arrived, offset + place)
        for j in range(0, stride, len(lanes)):
            store(probs, j, load(lanes, alpha, place + j) + load(lanes, beta, place + j))
        softmax_of_sum(lanes, stride, probs, at(log_probs, place), probs)
        for i in range(transitions.states):
            counts_transitions = count and step + 1 < piece.steps and probs[i] > FLOOR
            probs[i] *= piece.weight
            into = piece.start + step + 1
            for link in links_of(transitions, i, True) if counts_transitions else range(0):
                j = linked(transitions, link)
                prob = chance_of(transitions, into, i, j)
                ahead = beta[place + stride + j] + log_probs[place + stride + j] - shifts[step + 1] - beta[place + i]
                if prob > 0 and ahead > -300:  # chance * exp(ahead) is at most one, though exp(ahead) may overflow
                    add_count(transitions, into, i, j, counts, probs[i] * (prob * _E_100 * np.exp(ahead - 100)))


@kernel
def expect_share(
    share: int, chain: Chain, plan: Plan, before: Seams, after: Seams, probs: np.ndarray, all_counts: np.ndarray
) -> None:
    transitions, tables = chain.transitions, make_tables(chain.transitions, plan.longest)
    lanes, stride = transitions.lanes, stride_of(transitions)
    counts, count = at(all_counts, share * all_counts.shape[1] * stride), all_counts.shape[1] > 0
    for index in range(plan.groups.shape[1]):
        group = plan.groups[share, index]
        in_logs = sweep_and_total(chain, group, before, tables)
        in_logs |= sweep(transitions, group, after.entries, tables, np.bool_(True))
        for row in range(rows_of(group)):
            piece, offset = group[row], row * tables.pitch
            if in_logs >> row & 1:
                _expect_in_logs(chain, piece, before, after, tables, offset, counts, count)
            else:
                _combine(transitions, piece, tables, offset)
            smoothed = at(tables.arrived, offset)
            for step in range(piece.owned if len(probs) else 0):
                copy_out(transitions, at(smoothed, step * stride), probs, piece.start + step)
            if count:
                for state in range(transitions.states if piece.opens else 0):
                    counts[pi_row(transitions, piece) * stride + state] += smoothed[state]
            if all_counts.shape[1] > emitter_row(transitions):
                sums = at(counts, emitter_row(transitions) * stride)
                chain.emitter.tally(lanes, transitions.states, piece.start, piece.owned, smoothed, sums, None)
        if count:
            _count_transitions(transitions, group, in_logs, tables, counts)
    keep_alive(tables)


@kernel
def add_into_first(counts: np.ndarray) -> None:
    first, size = at(counts, 0), counts.shape[1] * counts.shape[2]
    for share in range(1, len(counts)):
        for index in range(size):
            first[index] += first[share * size + index]


_expect_shares = for_each_share(expect_share)


@either_way
def forward_backward(chain: Chain, plan: Plan, probs: np.ndarray, rows: int) -> Expectation:
    """Run forward-backward. `probs` (steps, K), unless empty, receives the smoothed probabilities times the weights.

    `rows` says how much to count: 0 for nothing, `emitter_row` for pi and A, and the emitter's `tallies` more
    for those too. An impossible sequence adds nothing.
    """
    nothing, stride, kept = Summing(probs[:0]), chain.transitions.pi.shape[1], room_to_keep(chain, plan)
    before = walk_with_seams(nothing, chain, plan, False, True, stride, kept)
    after = walk_with_seams(nothing, chain, plan, True, True, stride, kept)
    counts = np.zeros((len(plan.groups), rows, stride))
    _expect_shares(len(counts), (chain, plan, before, after, probs, counts))
    if rows and len(counts) > 1:
        add_into_first(counts)
    return Expectation(before.totals, counts[0])
