"""New paths from the transitions alone, at many draws at once."""

import numpy as np

from ppl_hmm.kernels.paths import draw_from_prior
from ppl_hmm.kernels.transitions import SAME_MATRIX, lanes_for, make_transitions
from ppl_hmm.model.arrays import packed


def paths_from(
    first: np.ndarray,
    A: np.ndarray,
    targets: np.ndarray,
    which: np.ndarray,
    lengths: np.ndarray,
    draws: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """A row of sequences of these `lengths` for each of `draws`, which the kernel takes as further sequences.

    They begin from `first` (draws, 1 or sequences, K), and `which` of the matrices A (draws, matrices, K, columns)
    leads into each step, if there are several. One draw of either serves all.
    """
    states, steps = first.shape[-1], int(lengths.sum())
    if first.size > states:
        first = np.broadcast_to(first[draws % len(first)], (len(draws), len(lengths), states))
    if A.size > A[0, 0].size:
        which = (draws[:, None] % len(A) * A.shape[1] + (which if len(which) else np.zeros(steps, np.int64))).reshape(
            -1
        )
    A = packed(A.reshape(-1, *A.shape[2:]))
    first = packed(first.reshape(-1, states))
    transitions = make_transitions(lanes_for(states, targets), first, A[:1], targets, SAME_MATRIX, False)
    transitions = transitions._replace(A=A, which=which if len(A) > 1 else SAME_MATRIX)  # a draw reads no panels
    return draw_from_prior(transitions, np.append(0, np.tile(lengths, len(draws)).cumsum()), rng).reshape(
        len(draws), steps
    )
