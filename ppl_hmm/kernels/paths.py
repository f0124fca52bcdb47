"""Drawing state paths given the data: filter forward, then sample backward.

A step's random number is fixed by its place, so paths drawn back from different states soon meet and then agree.
A long sequence's pieces can therefore be drawn side by side from a guess, and mended at the seams.
"""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.expect import Expectation, add_into_first, emitter_row, moves_into
from ppl_hmm.kernels.forward import Summing, sweep_and_total
from ppl_hmm.kernels.jit import Pointer, either_way, inlined, inner, kernel
from ppl_hmm.kernels.keys import new_key, skipped, subkey, uniform
from ppl_hmm.kernels.moves import Moves, linked, links_of, matrix_into, panels_into, stride_of, terms
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import Seams, walk, walk_with_seams
from ppl_hmm.kernels.simd import at, load, multiply_add, retyped, splat, store, where
from ppl_hmm.kernels.sweeps import Chain, Piece, Tables, pi_row, rows_of, softmax_of_sum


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
    moves: Moves, tables: Tables, place: int, in_logs: bool, into: int, later: int, fraction: float
) -> int:
    """Draw the state at `place`, given the `later` one at step `into`, or -1 where there is none."""
    weights, stride = tables.spare, stride_of(moves)
    for state in range(stride):
        chance = moves.A[matrix_into(moves, into), state, later] if later >= 0 and state < moves.states else 1.0
        weights[state] = (
            tables.arrived[place + state] + np.log(chance) if in_logs else tables.alpha[place + state] * chance
        )
    if in_logs:
        softmax_of_sum(moves.lanes, stride, weights, at(tables.likelihoods, place), weights)
    return pick(weights, moves.states, fraction)


@inlined
def _pick_quickly(moves: Moves, tables: Tables, place: int, into: int, later: int, fraction: float) -> int:
    """Count the states whose weights `fraction` times their total outlasts. Rounding can make that K or more."""
    lanes, stride, alpha = moves.lanes, stride_of(moves), at(tables.alpha, place)
    if len(lanes) <= 8 and stride == len(lanes):
        # Doing this for every later state at once is no more work, and need not wait to learn which it is.
        panel, choices = panels_into(moves, into, False), retyped(tables.spare, np.uint8)
        over, passed = load(lanes, tables.arrived, place + stride) * -fraction, splat(lanes, 0.0)
        for state in range(terms(moves)):
            over = multiply_add(load(lanes, panel, state * stride), alpha[state], over)
            passed = where(over <= 0.0, passed + 1.0, passed)
        store(choices, 0, passed)
        return choices[later]
    column = at(moves.A, matrix_into(moves, into) * moves.states**2 + later)
    left = fraction * tables.arrived[place + stride + later]
    for link in links_of(moves, later, False):
        state = linked(moves, link)
        left -= alpha[state] * column[state * moves.states]
        if left < 0:
            return state
    return moves.states


@inlined
def _draw_back(
    moves: Moves, piece: Piece, tables: Tables, offset: int, in_logs: bool, last: int, key: int, path: Pointer
) -> None:
    """Fill in a piece's path, which ends in the state `last` unless that is -1."""
    path[piece.steps - 1] = later = last
    for step in range(piece.steps - 1 - (last >= 0), -1, -1):
        place, into = offset + step * stride_of(moves), piece.start + step + 1
        fraction, state = uniform(key, piece.start + step), moves.states
        if later >= 0 and not in_logs:
            state = _pick_quickly(moves, tables, place, into, later, fraction)
        if state >= moves.states:
            state = _pick_with_care(moves, tables, place, in_logs, into, later, fraction)
        path[step] = later = state


@inlined
def _count(chain: Chain, piece: Piece, path: Pointer, sign: float, key: int, probs: Pointer, counts: Pointer) -> None:
    moves = chain.moves
    lanes, stride = moves.lanes, stride_of(moves)
    counts[pi_row(moves, piece) * stride + path[0]] += sign * piece.opens
    for step in range(piece.steps):
        for j in range(0, stride, len(lanes)):
            store(probs, step * stride + j, splat(lanes, 0.0))
        probs[step * stride + path[step]] = sign
        if step:
            moves_into(moves, piece.start + step, counts)[path[step - 1] * stride + path[step]] += sign
    sums = at(counts, emitter_row(moves) * stride)
    chain.emitter.tally(lanes, moves.states, piece.start, piece.owned, probs, sums, key)


class Drawing(NamedTuple):
    """Its seams have a column for each copy of the path, which holds one more than a state, or zero for none yet."""

    filtered: Seams
    key: int
    first: int  # the place of these steps among all the data's
    paths: np.ndarray  # (copies, steps); or empty, to count instead
    counts: np.ndarray  # (shares, rows, stride)
    used: np.ndarray  # the entries from which each cut piece was last drawn

    def run(self, share: int, chain: Chain, group: np.ndarray, seams: Seams, tables: Tables) -> None:
        moves, in_logs = chain.moves, sweep_and_total(chain, group, self.filtered, tables)
        path = retyped(at(tables.spare, 2 * stride_of(moves)), np.int64)
        counts, is_counted = at(self.counts, share * self.counts.shape[1] * stride_of(moves)), len(self.paths) == 0
        for row in range(rows_of(group)):
            piece, offset, is_in_logs = group[row], row * tables.pitch, (in_logs >> row & 1) == 1
            goes_on = piece.owned < piece.steps
            for copy in range(int(piece.weight) if is_counted else len(self.paths)):
                key = skipped(subkey(self.key, copy), self.first)
                right = int(seams.entries[piece.number, copy]) if goes_on else 0
                wrong = int(self.used[piece.number, copy]) if goes_on and is_counted else 0
                for sign in range(-1 if wrong else 1, 2, 2):  # a path from a wrong guess is first counted out again
                    _draw_back(moves, piece, tables, offset, is_in_logs, (right if sign > 0 else wrong) - 1, key, path)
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
    filtered = walk(Summing(np.zeros((0, 0))), chain, plan, False, True)
    counts, used = np.zeros((len(plan.groups), rows, chain.moves.pi.shape[1])), np.zeros((len(plan.cut), copies))
    walk_with_seams(Drawing(filtered, key, first, paths, counts, used), chain, plan, True, False, copies)
    if rows and len(counts) > 1:
        add_into_first(counts)
    return Expectation(filtered.totals, counts[0])


@either_way
def draw_paths(chain: Chain, plan: Plan, rng: np.random.Generator, paths: np.ndarray) -> Expectation:
    """Fill each row of `paths` (draws, steps) with an independent draw."""
    return _drawn(chain, plan, new_key(rng), np.int64(0), paths, len(paths), 0)


@either_way
def count_paths(chain: Chain, plan: Plan, key: int, first: int) -> Expectation:
    """Draw paths and count them, as `expect` does. A sequence of weight w gets w independent paths."""
    rows = emitter_row(chain.moves) + chain.emitter.statistics()
    return _drawn(chain, plan, key, first, np.zeros((0, 0), np.int64), plan.heaviest, rows)


@kernel
def draw_from_prior(moves: Moves, offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A path from pi and A alone, for sequences that begin at `offsets`."""
    path, states = np.zeros(offsets[-1], np.int64), moves.states
    for sequence in range(len(offsets) - 1):
        weights = at(moves.pi, (sequence if len(moves.pi) > 1 else 0) * stride_of(moves))
        for step in range(offsets[sequence], offsets[sequence + 1]):
            if step > offsets[sequence]:
                weights = at(moves.A, (matrix_into(moves, step) * states + path[step - 1]) * states)
            path[step] = pick(weights, states, rng.random())
    return path
