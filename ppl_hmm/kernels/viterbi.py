"""The most probable path: the recursion with max in place of sum, in logs."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.emitters import shift_down
from ppl_hmm.kernels.jit import Pointer, Vector, inlined, kernel
from ppl_hmm.kernels.plan import ROWS, Plan
from ppl_hmm.kernels.seams import Seams, leave, walk
from ppl_hmm.kernels.simd import any_lane, at, load, maximum, retyped, splat, store, where
from ppl_hmm.kernels.sweeps import Chain, Tables, log_entry, rows_of, score
from ppl_hmm.kernels.transitions import Transitions, is_sparse, linked, links_of, panels_into, stride_of, terms

_SHIFT_BELOW = -1e4  # after an outlier, small differences would otherwise be rounded away


@inlined
def _best_transitions(transitions: Transitions, best: Pointer, panel: Pointer) -> tuple[Vector, Vector]:
    """The best score with which to arrive in each state of a panel, and from where. Ties go to the lowest state."""
    lanes = transitions.lanes
    peak, origin, state = load(lanes, panel, 0) + best[0], splat(lanes, 0.0), splat(lanes, 0.0)
    for i in range(1, terms(transitions)):
        state += 1.0
        candidate = load(lanes, panel, i * len(lanes)) + best[i]
        origin, peak = where(candidate > peak, state, origin), maximum(candidate, peak)
    return peak, origin


@inlined
def _best_link(transitions: Transitions, best: Pointer, log_probs: Pointer, state: int) -> tuple[float, int]:
    peak, origin = -np.inf, 0
    for link in links_of(transitions, state, False):
        candidate = best[linked(transitions, link)] + log_probs[link]
        origin, peak = linked(transitions, link) if candidate > peak else origin, max(candidate, peak)
    return peak, origin


@inlined
def _trace_back(group: np.ndarray, apart: int, pointers: Pointer, pitch: int, path: np.ndarray) -> None:
    """Follow the rows' pointers back from their last states, side by side, as each step waits on a read."""
    rows, shortest = rows_of(group), group[ROWS - 1].steps
    for row in range(rows):
        states = at(path, group[row].start)
        state = states[group[row].steps - 1]
        for step in range(group[row].steps - 2, max(shortest - 2, -1), -1):
            states[step] = state = pointers[row * pitch + step * apart + state]
    if shortest:
        a, b, c, d = (
            at(path, group[0].start),
            at(path, group[1].start),
            at(path, group[2].start),
            at(path, group[3].start),
        )
        i, j, k, m = a[shortest - 1], b[shortest - 1], c[shortest - 1], d[shortest - 1]
        for step in range(shortest - 2, -1, -1):
            here = at(pointers, step * apart)
            i, j, k, m = here[i], here[pitch + j], here[2 * pitch + k], here[3 * pitch + m]
            a[step], b[step], c[step], d[step] = i, j, k, m


class Maximising(NamedTuple):
    path: np.ndarray
    pointers: np.ndarray  # (cut pieces, steps * K). A whole sequence is traced back at once, from the tables

    def run(self, share: int, chain: Chain, group: np.ndarray, seams: Seams, tables: Tables) -> None:
        transitions, pitch = chain.transitions, tables.pitch
        lanes, stride, rows = transitions.lanes, stride_of(transitions), rows_of(group)
        best, is_cut = tables.likelihoods, group[0].number < len(self.pointers)
        scratch = retyped(tables.alpha, self.pointers.dtype)
        for row in range(rows):
            score(chain, group[row], at(best, row * pitch))
            log_entry(transitions, group[row], seams.entries, False, tables.spare)
            tables.log_scales[row] = 0.0
            for j in range(0, stride, len(lanes)):
                store(best, row * pitch + j, load(lanes, best, row * pitch + j) + load(lanes, tables.spare, j))
            if group[row].owned < group[row].steps:  # the next piece scores this step
                for j in range(0, stride, len(lanes)):
                    store(best, row * pitch + group[row].owned * stride + j, splat(lanes, 0.0))

        start, second, third, fourth = group[0].start, group[1].steps, group[2].steps, group[3].steps
        for step in range(1, group[0].steps):
            panels = panels_into(transitions, start + step, False)
            for row in range(1 + (second > step) + (third > step) + (fourth > step)):
                place = row * pitch + (step - 1) * stride
                behind, near = at(best, place), splat(lanes, 0.0) > 0.0
                for j in range(0, stride, len(lanes)):
                    near = near | (load(lanes, behind, j) > _SHIFT_BELOW)
                if not any_lane(near):
                    tables.log_scales[row] += shift_down(lanes, stride, behind)
                origins = at(
                    scratch, row * pitch + (step - 1) * transitions.states
                )  # the next step overwrites their padding
                for state in range(transitions.states if is_sparse(transitions) else 0):
                    best_link, origins[state] = _best_link(transitions, behind, panels, state)
                    behind[stride + state] += best_link
                for j in range(0, 0 if is_sparse(transitions) else stride, len(lanes)):
                    peak, origin = _best_transitions(transitions, behind, at(panels, j * stride))
                    store(behind, stride + j, load(lanes, behind, stride + j) + peak)
                    store(origins, j, origin)

        for row in range(rows):
            piece, pointers = group[row], at(scratch, row * pitch)
            last = at(best, row * pitch + (piece.steps - 1) * stride)
            if piece.owned < piece.steps:
                total = leave(transitions, piece, last, seams)
            else:
                total, winner = last[0], 0
                for state in range(1, transitions.states):
                    winner, total = state if last[state] > total else winner, max(total, last[state])
                self.path[piece.start + piece.steps - 1] = winner
            seams.totals[piece.number] = tables.log_scales[row] + total
            if is_cut:
                kept = at(self.pointers, piece.number * self.pointers.shape[1])
                for index in range((piece.steps - 1) * transitions.states):
                    kept[index] = pointers[index]
        if not is_cut:
            _trace_back(group, transitions.states, scratch, pitch, self.path)


@kernel
def _trace_back_cut(plan: Plan, states: int, pointers: np.ndarray, path: np.ndarray) -> None:
    for number in range(len(plan.cut) - 1, -1, -1):
        _trace_back(plan.cut[number], states, at(pointers, number * pointers.shape[1]), states, path)


def pointer_type(states: int) -> np.dtype:
    return np.min_scalar_type(states - 1)


def viterbi(chain: Chain, plan: Plan, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The best path, and each piece's share of its log-probability. The chain's transitions must be `as_logs`."""
    states, cut = chain.transitions.states, len(plan.cut)
    span = int(plan.cut["steps"].max()) - 1 if cut else 0
    pointers, path = np.empty((cut, span * states), pointer_type(states)), np.empty(steps, np.int64)
    totals = walk(Maximising(path, pointers), chain, plan, False, False).totals
    if cut:
        _trace_back_cut(plan, states, pointers, path)
    return path, totals
