"""Each step's scores, and its state probabilities when it is held out."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.forward import copy_out
from ppl_hmm.kernels.jit import inlined
from ppl_hmm.kernels.learning import Evidence
from ppl_hmm.kernels.moves import padded, stride_of
from ppl_hmm.kernels.simd import aligned, at, keep_alive
from ppl_hmm.kernels.sweeps import Chain, log_sweep, score, softmax_of_sum
from ppl_hmm.queries.loops import over_kernels
from ppl_hmm.queries.loops.draws import Chains


class _Whole(NamedTuple):
    """A piece, as the sweeps read one, that is not cut."""

    start: np.int64
    steps: np.int64
    owned: np.int64
    opens: np.int64
    sequence: np.int64
    number: np.int64


@inlined
def whole_piece(start: int, steps: int, opens: int, sequence: int) -> _Whole:
    return _Whole(np.int64(start), np.int64(steps), np.int64(steps), np.int64(opens), np.int64(sequence), np.int64(0))


@over_kernels
def held_out(
    chain: Chain, offsets: np.ndarray, labels: np.ndarray, owners: np.ndarray, sees_later: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each step's state probabilities (steps, K) and log density, given the observations before it and perhaps after.

    A step's label stays known, and allows the states of which it is among the `owners`. In an impossible sequence,
    the density is -inf or NaN.
    """
    moves, longest = chain.moves, 0
    lanes, stride = moves.lanes, stride_of(moves)
    for sequence in range(len(offsets) - 1):
        longest = max(longest, offsets[sequence + 1] - offsets[sequence])
    memory, size = aligned((3 * longest + 3) * stride + longest), longest * stride
    scores, before, after, spare = at(memory, 0), at(memory, size), at(memory, 2 * size), at(memory, 3 * size)
    probs, logs, no_entries = np.zeros((offsets[-1], moves.states)), np.zeros(offsets[-1]), np.zeros((0, 0))
    for sequence in range(len(offsets) - 1):
        piece = whole_piece(offsets[sequence], offsets[sequence + 1] - offsets[sequence], 1, sequence)
        if piece.steps == 0:
            continue
        score(chain, piece, scores)
        for backward in range(1 + sees_later):
            log_sweep(moves, piece, no_entries, scores, after if backward else before, spare, backward == 1)
        for step in range(piece.steps):
            row, weights, later = piece.start + step, at(before, step * stride), at(after, step * stride)
            label = labels[row] if len(labels) else -1
            for state in range(stride):
                weights[state] += later[state] if sees_later else 0.0
                later[state] = 0.0 if state < moves.states and (label < 0 or label == owners[state]) else -np.inf
            logs[row] = softmax_of_sum(lanes, stride, weights, at(scores, step * stride), spare)
            logs[row] -= softmax_of_sum(lanes, stride, weights, later, spare)
            copy_out(moves, spare, probs, row)
    keep_alive(memory)
    return probs, logs


@over_kernels
def scores_of(chain: Chain, count: int) -> np.ndarray:
    """The log densities (count, stride) of the first steps, in each state."""
    scores = aligned(count * stride_of(chain.moves))
    score(chain, whole_piece(0, count, 1, 0), at(scores, 0))
    return scores.reshape(count, stride_of(chain.moves))


@over_kernels
def scores_of_each(chains: Chains, draws: int, count: int) -> np.ndarray:
    stride = stride_of(chains.chain_of_draw(draws - 1).moves)
    scores = aligned(draws * count * stride)
    for draw in range(draws):
        chain = chains.chain_of_draw(draw)
        score(chain, whole_piece(0, count, 1, 0), at(scores, draw * count * stride))
        keep_alive(chain)
    return scores.reshape(draws, count, stride)


@over_kernels
def scores_at(evidence: Evidence, thetas: np.ndarray, start: int, count: int) -> np.ndarray:
    """The log densities (draws, count, stride) of some steps, at each draw."""
    lanes, states = evidence.lanes, thetas.shape[1]
    size = count * padded(lanes, states)
    scores = aligned(len(thetas) * size)
    for draw in range(len(thetas)):
        evidence.observations.emitter(lanes, thetas[draw]).score(lanes, states, start, count, at(scores, draw * size))
    return scores.reshape(len(thetas), count, padded(lanes, states))
