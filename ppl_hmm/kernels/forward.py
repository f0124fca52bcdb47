"""Likelihood and filtering, and the tables of log alpha and log beta."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.jit import Pointer, inlined, inner, kernel
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import Seams, leave, walk
from ppl_hmm.kernels.simd import at, keep_alive, load, store_first
from ppl_hmm.kernels.sweeps import (
    Chain,
    Piece,
    Tables,
    fill,
    log_sweep,
    make_tables,
    rows_of,
    score,
    softmax_of_sum,
    sum_of,
    sweep,
    unless_floored,
)
from ppl_hmm.kernels.transitions import Transitions, stride_of

NO_PROBS = np.zeros((0, 0))


@inlined
def copy_out(transitions: Transitions, row: Pointer, probs: np.ndarray, step: int) -> None:
    for j in range(0, stride_of(transitions), len(transitions.lanes)):
        store_first(probs, step * transitions.states + j, transitions.states - j, load(transitions.lanes, row, j))


@inner
def sweep_and_total(chain: Chain, group: np.ndarray, seams: Seams, tables: Tables) -> int:
    """Sweep a group, and record its exits and totals. Return a bit for each row that had to be done in logs.

    In such a row, the tables hold log scores and the logs of the arriving vectors.
    """
    transitions = chain.transitions
    lanes, stride = transitions.lanes, stride_of(transitions)
    fill(chain, group, tables, seams.kept)
    in_logs = sweep(transitions, group, seams.entries, tables, seams.backward)
    for row in range(rows_of(group)):
        piece, offset = group[row], row * tables.pitch
        last = offset + (0 if seams.backward else (piece.steps - 1) * stride)
        goes_on = piece.opens == 0 if seams.backward else piece.owned < piece.steps
        total, exit = tables.log_scales[row], at(tables.arrived, last)
        if in_logs >> row & 1:
            log_probs, arrived = at(tables.likelihoods, offset), at(tables.arrived, offset)
            score(chain, piece, log_probs)
            shifts, total = (
                log_sweep(transitions, piece, seams.entries, log_probs, arrived, tables.spare, seams.backward),
                0.0,
            )
            for step in range(seams.backward, piece.steps - 1 + seams.backward):
                total += shifts[step]
            if not goes_on:
                total += softmax_of_sum(lanes, stride, exit, at(tables.likelihoods, last), tables.spare)
        elif goes_on:
            for state in range(stride):
                tables.spare[state] = np.log(exit[state])
            exit = tables.spare
        elif not seams.backward:
            total += np.log(sum_of(lanes, stride, at(tables.alpha, last)))
        seams.totals[piece.number] = total + leave(transitions, piece, exit, seams) if goes_on else total
    return in_logs


@inlined
def _write_filtered(
    transitions: Transitions, piece: Piece, tables: Tables, offset: int, in_logs: bool, probs: np.ndarray
) -> None:
    lanes, stride = transitions.lanes, stride_of(transitions)
    for step in range(piece.owned):
        place = offset + step * stride
        if in_logs:
            softmax_of_sum(lanes, stride, at(tables.arrived, place), at(tables.likelihoods, place), tables.spare)
            copy_out(transitions, tables.spare, probs, piece.start + step)
        else:
            scale = 1 / sum_of(lanes, stride, at(tables.alpha, place))
            for j in range(0, stride, len(lanes)):
                row = unless_floored(lanes, tables.likelihoods, place + j, load(lanes, tables.alpha, place + j) * scale)
                store_first(probs, (piece.start + step) * transitions.states + j, transitions.states - j, row)


class Summing(NamedTuple):
    probs: np.ndarray  # (steps, K), to receive the filtered probabilities; or empty

    def run(self, share: int, chain: Chain, group: np.ndarray, seams: Seams, tables: Tables) -> None:
        in_logs = sweep_and_total(chain, group, seams, tables)
        for row in range(rows_of(group) if len(self.probs) else 0):
            _write_filtered(chain.transitions, group[row], tables, row * tables.pitch, in_logs >> row & 1, self.probs)


def forward(chain: Chain, plan: Plan, probs: np.ndarray = NO_PROBS) -> np.ndarray:
    """Each piece's share of the log-likelihood. `probs` receives the filtered probabilities of possible sequences."""
    return walk(Summing(probs), chain, plan, False, False).totals


@kernel
def log_messages(chain: Chain, plan: Plan, backward: bool, out: np.ndarray) -> None:
    """Write log alpha, or log beta, into `out` (steps, K). The plan must be `in_order`."""
    transitions, groups = chain.transitions, plan.groups.shape[1]
    stride, tables = stride_of(transitions), make_tables(transitions, plan.longest)
    entries, level = np.zeros((len(plan.cut) + 1, stride)), 0.0
    for turn in range(groups):
        group = plan.groups[0, groups - 1 - turn if backward else turn]
        for row in range(rows_of(group)):
            piece = group[row]
            if piece.owned == piece.steps if backward else piece.opens != 0:
                level = 0.0
            score(chain, piece, tables.likelihoods)
            shifts = log_sweep(transitions, piece, entries, tables.likelihoods, tables.arrived, tables.spare, backward)
            place = 0
            for move in range(piece.steps):
                step = piece.steps - 1 - move if backward else move
                place = step * stride
                for state in range(transitions.states):
                    emitted = 0.0 if backward else tables.likelihoods[place + state]
                    out[piece.start + step, state] = level + tables.arrived[place + state] + emitted
                level += shifts[step] if move < piece.steps - 1 else 0.0
            for state in range(stride if piece.number < len(plan.cut) else 0):
                entries[piece.number + (-1 if backward else 1), state] = tables.arrived[place + state]
    keep_alive(tables)
