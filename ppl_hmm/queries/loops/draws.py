"""The recursions at each of many settings of the parameters."""

from typing import NamedTuple, Protocol

import numpy as np

from ppl_hmm.kernels.emitters import Codes, make_table
from ppl_hmm.kernels.expect import expect
from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.jit import compile_methods
from ppl_hmm.kernels.learning import Evidence, chain_at
from ppl_hmm.kernels.moves import Lanes, make_moves
from ppl_hmm.kernels.paths import draw_paths
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.queries.loops import over_kernels


class Chains(Protocol):
    def chain_of_draw(self, draw: int) -> Chain: ...


compile_methods(Chains, allocating=("chain_of_draw",))


class Thetas(NamedTuple):
    """Draws of parameters that the kernels read themselves."""

    evidence: Evidence
    thetas: np.ndarray

    def chain_of_draw(self, draw: int) -> Chain:
        return chain_at(self.evidence, self.thetas[draw], np.bool_(False))


class Stacked(NamedTuple):
    """Tables with a first dimension of draws."""

    lanes: Lanes
    pi: np.ndarray
    A: np.ndarray
    which: np.ndarray
    scores: np.ndarray
    codes: Codes
    labels: np.ndarray

    def chain_of_draw(self, draw: int) -> Chain:
        moves = make_moves(self.lanes, self.pi[draw], self.A[draw], self.which, np.bool_(False))
        return Chain(moves, make_table(self.lanes, self.codes, self.scores[draw], self.codes), self.labels)


class Wanted(NamedTuple):
    """Where `run_each` puts what it finds. Only `logs` is always wanted; the others may be empty."""

    logs: np.ndarray  # (draws, sequences): the log-likelihoods
    total: np.ndarray  # (steps, K), to which the probabilities are added
    rows: np.ndarray
    picked: np.ndarray  # (draws, rows, K): the probabilities at those steps


@over_kernels
def run_each(chains: Chains, start: int, stop: int, plan: Plan, steps: int, smooths: bool, wanted: Wanted) -> None:
    """Filter or smooth at these draws. `steps` is 0 where no probabilities are wanted."""
    probs = np.zeros((steps, wanted.picked.shape[2]))
    source, target = at(probs, 0), at(wanted.total, 0)
    for draw in range(start, stop):
        chain = chains.chain_of_draw(draw)
        if smooths:
            totals = expect(chain, plan, probs, np.int64(0)).totals
        else:
            totals = walk(Summing(probs), chain, plan, False, False).totals
        for index in range(wanted.total.size):
            target[index] += source[index]
        for place in range(len(wanted.rows)):
            for state in range(probs.shape[1]):
                wanted.picked[draw, place, state] = probs[wanted.rows[place], state]
        for piece in range(len(totals)):
            wanted.logs[draw, plan.sequences[piece]] += totals[piece]


@over_kernels
def draw_paths_of_each(
    chains: Chains, plan: Plan, ends: np.ndarray, rng: np.random.Generator, paths: np.ndarray, logs: np.ndarray
) -> None:
    """Draw i fills the rows from `ends[i]` to `ends[i + 1]`, and adds its log-likelihood to `logs[i]`."""
    for draw in range(len(logs)):
        for total in draw_paths(chains.chain_of_draw(draw), plan, rng, paths[ends[draw] : ends[draw + 1]]).totals:
            logs[draw] += total
