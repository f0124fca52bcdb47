"""Drawing state paths given the data: filter forward, then sample backward.

A step's random number is fixed by its place, so paths drawn back from different states soon meet and then agree.
A long sequence's pieces can therefore be drawn side by side from a guess, and mended at the seams.
"""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.forward import Summing, sweep_and_total
from ppl_hmm.kernels.forward_backward import Expectation, add_count, add_into_first, emitter_row
from ppl_hmm.kernels.jit import Pointer, either_way, inlined, inner, kernel
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.random_keys import new_key, skipped, subkey, uniform
from ppl_hmm.kernels.seams import Seams, room_to_keep, walk_with_seams
from ppl_hmm.kernels.simd import at, load, multiply_add, retyped, splat, store, where
from ppl_hmm.kernels.sweeps import Chain, Piece, Tables, pi_row, rows_of, softmax_of_sum
from ppl_hmm.kernels.transitions import (
    Transitions,
    chance_of,
    is_sparse,
    linked,
    links_of,
    matrix_into,
    panels_into,
    stride_of,
    terms,
)


@inlined
def pick(weights: Pointer, count: int, fraction: float) -> int:
    """An index, in proportion to `weights`. It never has weight zero, unless all do."""
    total, chosen = 0.0, 0
    for index in range(count):
        total += weights[index]
    left = fraction * total
    for index in range(count):
        if weights[index] > 0:
            chosen, left = index, left - weights[index]
            if left < 0:
                break
    return chosen


@inner
def _pick_with_care(
    transitions: Transitions, tables: Tables, place: int, in_logs: bool, into: int, later: int, fraction: float
) -> int:
    """Draw the state at `place`, given the `later` one at step `into`, or -1 where there is none."""
    weights, stride = tables.spare, stride_of(transitions)
    for state in range(stride):
        weights[state] = -np.inf if in_logs else 0.0
    for link in links_of(transitions, later, False) if later >= 0 else range(transitions.states):
        state = linked(transitions, link) if later >= 0 else link
        prob = chance_of(transitions, into, state, later) if later >= 0 else 1.0
        weights[state] = tables.arrived[place + state] + np.log(prob) if in_logs else tables.alpha[place + state] * prob
    if in_logs:
        softmax_of_sum(transitions.lanes, stride, weights, at(tables.likelihoods, place), weights)
    return pick(weights, transitions.states, fraction)


@inlined
def _pick_quickly(transitions: Transitions, tables: Tables, place: int, into: int, later: int, fraction: float) -> int:
    """Count the states whose weights `fraction` times their total outlasts. Rounding can make that K or more."""
    lanes, stride, alpha = transitions.lanes, stride_of(transitions), at(tables.alpha, place)
    if len(lanes) <= 8 and stride == len(lanes) and not is_sparse(transitions):
        # Doing this for every later state at once is no more work, and need not wait to learn which it is.
        panel, choices = panels_into(transitions, into, False), retyped(tables.spare, np.uint8)
        over, passed = load(lanes, tables.arrived, place + stride) * -fraction, splat(lanes, 0.0)
        for state in range(terms(transitions)):
            over = multiply_add(load(lanes, panel, state * stride), alpha[state], over)
            passed = where(over <= 0.0, passed + 1.0, passed)
        store(choices, 0, passed)
        return choices[later]
    left = fraction * tables.arrived[place + stride + later]
    for link in links_of(transitions, later, False):
        state = linked(transitions, link)
        left -= alpha[state] * chance_of(transitions, into, state, later)
        if left < 0:
            return state
    return transitions.states


@inlined
def _draw_back(
    transitions: Transitions,
    piece: Piece,
    tables: Tables,
    offset: int,
    in_logs: bool,
    last: int,
    key: int,
    path: Pointer,
) -> None:
    """Fill in a piece's path, which ends in the state `last` unless that is -1."""
    path[piece.steps - 1] = later = last
    for step in range(piece.steps - 1 - (last >= 0), -1, -1):
        place, into = offset + step * stride_of(transitions), piece.start + step + 1
        fraction, state = uniform(key, piece.start + step), transitions.states
        if later >= 0 and not in_logs:
            state = _pick_quickly(transitions, tables, place, into, later, fraction)
        if state >= transitions.states:
            state = _pick_with_care(transitions, tables, place, in_logs, into, later, fraction)
        path[step] = later = state


@inlined
def _count(chain: Chain, piece: Piece, path: Pointer, sign: float, key: int, probs: Pointer, counts: Pointer) -> None:
    transitions = chain.transitions
    lanes, stride = transitions.lanes, stride_of(transitions)
    counts[pi_row(transitions, piece) * stride + path[0]] += sign * piece.opens
    for step in range(piece.steps):
        for j in range(0, stride, len(lanes)):
            store(probs, step * stride + j, splat(lanes, 0.0))
        probs[step * stride + path[step]] = sign
        if step:
            add_count(transitions, piece.start + step, path[step - 1], path[step], counts, sign)
    sums = at(counts, emitter_row(transitions) * stride)
    chain.emitter.tally(lanes, transitions.states, piece.start, piece.owned, probs, sums, key)


class Drawing(NamedTuple):
    """Its seams have a column for each copy of the path, which holds one more than a state, or zero for none yet."""

    filtered: Seams
    key: int
    first: int  # the place of these steps among all the data's
    paths: np.ndarray  # (copies, steps); or empty, to count instead
    counts: np.ndarray  # (shares, rows, stride)
    used: np.ndarray  # the entries from which each cut piece was last drawn

    def run(self, share: int, chain: Chain, group: np.ndarray, seams: Seams, tables: Tables) -> None:
        transitions, in_logs = chain.transitions, sweep_and_total(chain, group, self.filtered, tables)
        path = retyped(at(tables.spare, 2 * stride_of(transitions)), np.int64)
        counts, is_counted = (
            at(self.counts, share * self.counts.shape[1] * stride_of(transitions)),
            len(self.paths) == 0,
        )
        for row in range(rows_of(group)):
            piece, offset, is_in_logs = group[row], row * tables.pitch, (in_logs >> row & 1) == 1
            goes_on = piece.owned < piece.steps
            for copy in range(int(piece.weight) if is_counted else len(self.paths)):
                key = skipped(subkey(self.key, copy), self.first)
                right = int(seams.entries[piece.number, copy]) if goes_on else 0
                wrong = int(self.used[piece.number, copy]) if goes_on and is_counted else 0
                for sign in range(-1 if wrong else 1, 2, 2):  # a path from a wrong guess is first counted out again
                    _draw_back(
                        transitions, piece, tables, offset, is_in_logs, (right if sign > 0 else wrong) - 1, key, path
                    )
                    if is_counted:
                        _count(chain, piece, path, float(sign), key, tables.ahead, counts)
                if goes_on:
                    seams.entries[piece.number, copy] = self.used[piece.number, copy] = path[piece.owned] + 1
                if not piece.opens:
                    seams.exits[piece.number, copy] = path[0] + 1
                for step in range(0 if is_counted else piece.owned):
                    self.paths[copy, piece.start + step] = path[step]


@either_way
def _drawn(chain: Chain, plan: Plan, key: int, first: int, paths: np.ndarray, copies: int, rows: int) -> Expectation:
    stride, kept = chain.transitions.pi.shape[1], room_to_keep(chain, plan)
    filtered = walk_with_seams(Summing(np.zeros((0, 0))), chain, plan, False, True, stride, kept)
    counts, used = np.zeros((len(plan.groups), rows, stride)), np.zeros((len(plan.cut), copies))
    walk_with_seams(Drawing(filtered, key, first, paths, counts, used), chain, plan, True, False, copies, kept)
    if rows and len(counts) > 1:
        add_into_first(counts)
    return Expectation(filtered.totals, counts[0])


@either_way
def draw_paths(chain: Chain, plan: Plan, rng: np.random.Generator, paths: np.ndarray) -> Expectation:
    """Fill each row of `paths` (draws, steps) with an independent draw."""
    return _drawn(chain, plan, new_key(rng), np.int64(0), paths, len(paths), 0)


@either_way
def count_paths(chain: Chain, plan: Plan, key: int, first: int) -> Expectation:
    """Draw paths and count them, as `forward_backward` does. A sequence of weight w gets w independent paths."""
    rows = emitter_row(chain.transitions) + chain.emitter.tallies()
    return _drawn(chain, plan, key, first, np.zeros((0, 0), np.int64), plan.heaviest, rows)


@kernel
def draw_from_prior(transitions: Transitions, offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A path from pi and A alone, for sequences that begin at `offsets`."""
    path, (_, states, width) = np.zeros(offsets[-1], np.int64), transitions.A.shape
    for sequence in range(len(offsets) - 1):
        pi = at(transitions.pi, (sequence if len(transitions.pi) > 1 else 0) * stride_of(transitions))
        for step in range(offsets[sequence], offsets[sequence + 1]):
            if step == offsets[sequence]:
                path[step] = pick(pi, states, rng.random())
                continue
            row = at(transitions.A, (matrix_into(transitions, step) * states + path[step - 1]) * width)
            column = pick(row, width, rng.random())
            path[step] = transitions.targets[path[step - 1], column] if len(transitions.targets) else column
    return path
