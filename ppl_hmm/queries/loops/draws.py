"""The recursions at each of many settings of the parameters."""

import numpy as np

from ppl_hmm.kernels.expect import expect
from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.learning import Evidence, chain_at
from ppl_hmm.kernels.paths import draw_paths
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import at
from ppl_hmm.queries.loops import over_kernels


@over_kernels
def accumulate(
    evidence: Evidence, thetas: np.ndarray, plan: Plan, smooths: bool, total: np.ndarray, logs: np.ndarray
) -> None:
    """Add each draw's probabilities to `total`, unless it is empty, and its log-likelihoods to a row of `logs`."""
    probs = np.zeros(total.shape)
    source, target = at(probs, 0), at(total, 0)
    for draw in range(len(thetas)):
        chain = chain_at(evidence, thetas[draw], np.bool_(False))
        if smooths:
            totals = expect(chain, plan, probs, np.int64(0)).totals
        else:
            totals = walk(Summing(probs), chain, plan, False, False).totals
        for index in range(probs.size):
            target[index] += source[index]
        for piece in range(len(totals)):
            logs[draw, plan.sequences[piece]] += totals[piece]


@over_kernels
def draw_paths_of_each(
    evidence: Evidence, thetas: np.ndarray, plan: Plan, ends: np.ndarray, rng: np.random.Generator, paths: np.ndarray
) -> bool:
    """Draw i fills the rows from `ends[i]` to `ends[i + 1]`. Return whether the data are possible at every draw."""
    is_possible = True
    for draw in range(len(thetas)):
        chain = chain_at(evidence, thetas[draw], np.bool_(False))
        for total in draw_paths(chain, plan, rng, paths[ends[draw] : ends[draw + 1]]).totals:
            is_possible &= total > -np.inf
    return is_possible
