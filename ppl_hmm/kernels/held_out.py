"""Each step's scores, and its state probabilities when it is held out."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.forward import copy_out
from ppl_hmm.kernels.jit import inlined, kernel
from ppl_hmm.kernels.simd import aligned, at, keep_alive
from ppl_hmm.kernels.sweeps import Chain, log_sweep, score, softmax_of_sum
from ppl_hmm.kernels.transitions import stride_of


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


@kernel
def held_out(
    chain: Chain, offsets: np.ndarray, labels: np.ndarray, owners: np.ndarray, sees_later: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each step's state probabilities (steps, K) and log density, given the observations before it and perhaps after.

    A step's label stays known, and allows the states of which it is among the `owners`. In an impossible sequence,
    the density is -inf or NaN.
    """
    transitions, longest = chain.transitions, 0
    lanes, stride = transitions.lanes, stride_of(transitions)
    for sequence in range(len(offsets) - 1):
        longest = max(longest, offsets[sequence + 1] - offsets[sequence])
    memory, size = aligned((3 * longest + 3) * stride + longest), longest * stride
    log_probs, before, after, spare = at(memory, 0), at(memory, size), at(memory, 2 * size), at(memory, 3 * size)
    probs, logs, no_entries = np.zeros((offsets[-1], transitions.states)), np.zeros(offsets[-1]), np.zeros((0, 0))
    for sequence in range(len(offsets) - 1):
        piece = whole_piece(offsets[sequence], offsets[sequence + 1] - offsets[sequence], 1, sequence)
        if piece.steps == 0:
            continue
        score(chain, piece, log_probs)
        for backward in range(1 + sees_later):
            log_sweep(transitions, piece, no_entries, log_probs, after if backward else before, spare, backward == 1)
        for step in range(piece.steps):
            row, weights, later = piece.start + step, at(before, step * stride), at(after, step * stride)
            label = labels[row] if len(labels) else -1
            for state in range(stride):
                weights[state] += later[state] if sees_later else 0.0
                later[state] = 0.0 if state < transitions.states and (label < 0 or label == owners[state]) else -np.inf
            logs[row] = softmax_of_sum(lanes, stride, weights, at(log_probs, step * stride), spare)
            logs[row] -= softmax_of_sum(lanes, stride, weights, later, spare)
            copy_out(transitions, spare, probs, row)
    keep_alive(memory)
    return probs, logs


@kernel
def log_probs_of(chain: Chain, count: int) -> np.ndarray:
    """The log densities (count, stride) of the first steps, in each state."""
    log_probs = aligned(count * stride_of(chain.transitions))
    score(chain, whole_piece(0, count, 1, 0), at(log_probs, 0))
    return log_probs.reshape(count, stride_of(chain.transitions))
