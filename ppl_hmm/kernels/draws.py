"""The recursions at each of many settings of the parameters."""

from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.emitters import Codes, make_table
from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.forward_backward import forward_backward
from ppl_hmm.kernels.jit import kernel
from ppl_hmm.kernels.paths import draw_paths
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.kernels.transitions import Lanes, make_transitions


class Stacked(NamedTuple):
    """Tables with a first dimension of draws, or of one for all of them."""

    lanes: Lanes
    pi: np.ndarray
    A: np.ndarray
    targets: np.ndarray
    which: np.ndarray
    log_probs: np.ndarray
    codes: Codes
    labels: np.ndarray

    def is_valid(self) -> bool:
        return bool(self.pi.min() >= 0 and self.A.min() >= 0 and self.log_probs.max() < np.inf)


@kernel
def chain_of_draw(chains: Stacked, draw: int) -> Chain:
    pi, A, log_probs = (
        chains.pi[draw % len(chains.pi)],
        chains.A[draw % len(chains.A)],
        chains.log_probs[draw % len(chains.log_probs)],
    )
    transitions = make_transitions(chains.lanes, pi, A, chains.targets, chains.which, np.bool_(False))
    return Chain(transitions, make_table(chains.lanes, chains.codes, log_probs, np.bool_(False)), chains.labels)


class Wanted(NamedTuple):
    """Where `run_each` puts what it finds. Only `logs` is always wanted; the others may be empty."""

    logs: np.ndarray  # (draws, sequences): the log-likelihoods
    total: np.ndarray  # (steps, K), to which the probabilities are added
    rows: np.ndarray
    picked: np.ndarray  # (draws, rows, K): the probabilities at those steps


@kernel
def run_each(chains: Stacked, start: int, stop: int, plan: Plan, steps: int, smooths: bool, wanted: Wanted) -> None:
    """Filter or smooth at these draws. `steps` is 0 where no probabilities are wanted."""
    probs = np.zeros((steps, wanted.picked.shape[2]))
    source, target = at(probs, 0), at(wanted.total, 0)
    for draw in range(start, stop):
        chain = chain_of_draw(chains, draw)
        if smooths:
            totals = forward_backward(chain, plan, probs, np.int64(0)).totals
        else:
            totals = walk(Summing(probs), chain, plan, False, False).totals
        for index in range(wanted.total.size):
            target[index] += source[index]
        for place in range(len(wanted.rows)):
            for state in range(probs.shape[1]):
                wanted.picked[draw, place, state] = probs[wanted.rows[place], state]
        for piece in range(len(totals)):
            wanted.logs[draw, plan.sequences[piece]] += totals[piece]


@kernel
def draw_paths_of_each(
    chains: Stacked, plan: Plan, ends: np.ndarray, rng: np.random.Generator, paths: np.ndarray, logs: np.ndarray
) -> None:
    """Draw i fills the rows from `ends[i]` to `ends[i + 1]`, and adds its log-likelihood to `logs[i]`."""
    for draw in range(len(logs)):
        for total in draw_paths(chain_of_draw(chains, draw), plan, rng, paths[ends[draw] : ends[draw + 1]]).totals:
            logs[draw] += total
