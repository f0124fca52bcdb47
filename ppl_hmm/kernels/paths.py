"""Drawing state paths given the data: filter forward, then sample backward."""

import numpy as np

from ppl_hmm.kernels.expect import Expectation, emitter_row, moves_into
from ppl_hmm.kernels.forward import Summing, sweep_and_total
from ppl_hmm.kernels.jit import Pointer, inlined, inner, kernel
from ppl_hmm.kernels.moves import Moves, linked, links_of, matrix_into, panels_into, stride_of, terms
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import at, keep_alive, load, multiply_add, retyped, splat, store, where
from ppl_hmm.kernels.sweeps import Chain, Piece, Tables, make_tables, pi_row, rows_of, softmax_of_sum

NO_PATHS = np.zeros((0, 0), np.int64)


@inlined
def pick(weights: Pointer, count: int, uniform: float) -> int:
    """An index, in proportion to `weights`. It never has weight zero, unless all do."""
    total, chosen = 0.0, 0
    for index in range(count):
        total += weights[index]
    left = uniform * total
    for index in range(count):
        if weights[index] > 0:
            chosen, left = index, left - weights[index]
            if left < 0:
                break
    return chosen


@inner
def _pick_with_care(
    moves: Moves, tables: Tables, place: int, in_logs: bool, into: int, later: int, uniform: float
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
    return pick(weights, moves.states, uniform)


@inlined
def _uniform(key: np.uint64, step: int) -> float:
    """Number `step` of the SplitMix64 stream `key`. A call to NumPy's generator would cost as much as the step."""
    bits = key + np.uint64(step) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@inlined
def _pick_quickly(moves: Moves, tables: Tables, place: int, into: int, later: int, uniform: float) -> int:
    """Count the states whose weights `uniform` times their total outlasts. Rounding can make that K or more."""
    lanes, stride, alpha = moves.lanes, stride_of(moves), at(tables.alpha, place)
    if len(lanes) <= 8 and stride == len(lanes):
        # Doing this for every later state at once is no more work, and need not wait to learn which it is.
        panel, choices = panels_into(moves, into, False), retyped(tables.spare, np.uint8)
        over, passed = load(lanes, tables.arrived, place + stride) * -uniform, splat(lanes, 0.0)
        for state in range(terms(moves)):
            over = multiply_add(load(lanes, panel, state * stride), alpha[state], over)
            passed = where(over <= 0.0, passed + 1.0, passed)
        store(choices, 0, passed)
        return choices[later]
    column = at(moves.A, matrix_into(moves, into) * moves.states**2 + later)
    left = uniform * tables.arrived[place + stride + later]
    for link in links_of(moves, later, False):
        state = linked(moves, link)
        left -= alpha[state] * column[state * moves.states]
        if left < 0:
            return state
    return moves.states


@inlined
def _draw_back(
    moves: Moves, piece: Piece, tables: Tables, offset: int, in_logs: bool, path: Pointer, key: np.uint64
) -> None:
    """Fill in a piece's path. Where the piece goes on, its last state is there already."""
    later = path[piece.owned] if piece.owned < piece.steps else -1
    for step in range(piece.owned - 1, -1, -1):
        place, into, uniform = offset + step * stride_of(moves), piece.start + step + 1, _uniform(key, step)
        state = (
            moves.states
            if in_logs or step == piece.steps - 1
            else _pick_quickly(moves, tables, place, into, later, uniform)
        )
        if state >= moves.states:
            state = _pick_with_care(moves, tables, place, in_logs, into, later, uniform)
        path[step] = later = state


@inlined
def _count(
    chain: Chain, piece: Piece, path: Pointer, probs: Pointer, counts: Pointer, rng: np.random.Generator
) -> None:
    moves = chain.moves
    lanes, stride = moves.lanes, stride_of(moves)
    counts[pi_row(moves, piece) * stride + path[0]] += piece.opens
    for step in range(piece.steps):
        for j in range(0, stride, len(lanes)):
            store(probs, step * stride + j, splat(lanes, 0.0))
        probs[step * stride + path[step]] = 1.0
        if step:
            moves_into(moves, piece.start + step, counts)[path[step - 1] * stride + path[step]] += 1.0
    sums = at(counts, emitter_row(moves) * stride)
    chain.emitter.tally(lanes, moves.states, piece.start, piece.owned, probs, sums, rng)


@kernel
def draw_paths(chain: Chain, plan: Plan, rng: np.random.Generator, paths: np.ndarray) -> Expectation:
    """Fill each row of `paths` (draws, steps) with an independent draw. The plan must be `in_order`.

    If `paths` is empty, count instead, as `expect` does: a sequence of weight w gets w independent paths.
    """
    moves, counting = chain.moves, len(paths) == 0
    seams = walk(Summing(np.zeros((0, 0))), chain, plan, False, True)
    tables, stride, most = make_tables(moves, plan.longest), stride_of(moves), len(paths)
    counts = np.zeros((emitter_row(moves) + chain.emitter.statistics() if counting else 0, stride))
    for number in range(len(plan.cut) if counting else 0):
        most = max(most, int(plan.weights[number]))
    carried, path = np.zeros(most, np.int64), np.zeros(plan.longest, np.int64)
    for index in range(plan.groups.shape[1] - 1, -1, -1):
        group = plan.groups[0, index]
        in_logs = sweep_and_total(chain, group, seams, tables)
        for row in range(rows_of(group)):
            piece, offset = group[row], row * tables.pitch
            for copy in range(int(piece.weight) if counting else len(paths)):
                if piece.owned < piece.steps:
                    path[piece.owned] = carried[copy]
                key = np.uint64(rng.random() * 2.0**53) << np.uint64(11)
                _draw_back(moves, piece, tables, offset, (in_logs >> row & 1) == 1, at(path, 0), key)
                if not piece.opens:
                    carried[copy] = path[0]
                if counting:
                    _count(chain, piece, at(path, 0), tables.ahead, at(counts, 0), rng)
                for step in range(0 if counting else piece.owned):
                    paths[copy, piece.start + step] = path[step]
    keep_alive((tables, path))
    return Expectation(seams.totals, counts)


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
