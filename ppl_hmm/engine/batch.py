"""The recursions over a batch of draws: many, looped in compiled code, or one, which has all the cores or a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.gpu import Gpu
from ppl_hmm.kernels.draws import Stacked, Wanted, chain_of_draw, draw_paths_of_each, run_each
from ppl_hmm.kernels.forward import NO_PROBS, forward
from ppl_hmm.kernels.forward_backward import forward_backward
from ppl_hmm.kernels.held_out import log_probs_of
from ppl_hmm.kernels.paths import draw_paths
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.kernels.transitions import stride_for

MOST_ENTRIES = 2**19  # of any one table, over a batch
SHARES = 8  # whatever the number of threads, so that sums do not depend on it
_NO_ROWS = np.zeros(0, np.int64)


@dataclass(slots=True)
class Batch:
    """One draw. In `Many` too, K counts the chain's own states, and all but likelihoods refuse impossible data."""

    first: BoundChain  # at some draw: it stands for all of them in its steps, states and labels
    numbers: range  # of its draws
    gpu: Gpu | None = None
    shifts: Callable[[], np.ndarray] | None = None  # of every draw's log-likelihoods: see newcomers.py

    def bound(self, place: int) -> BoundChain:
        return self.first

    @property
    def targets(self) -> np.ndarray:
        return self.first.chain.transitions.targets

    def transitions(self) -> tuple[np.ndarray, np.ndarray]:
        """pi (draws, 1 or sequences, K) and A (draws, matrices, K, columns)."""
        transitions = self.first.chain.transitions
        return np.exp(transitions.log_pi)[None], transitions.A[None]

    def log_probs(self) -> np.ndarray:
        """The log densities (draws, steps, stride) of one sequence."""
        return log_probs_of(self.first.chain, len(self.first.steps.values))[None]

    def log_likelihoods(self) -> np.ndarray:
        """(draws, sequences), not weighted."""
        logs = self._log_likelihoods()
        return logs + self.shifts()[self.numbers] if self.shifts else logs

    def _log_likelihoods(self) -> np.ndarray:
        bound = self.first
        return (self.gpu.log_likelihoods(bound) if self.gpu else bound.by_sequence(forward(bound.chain, bound.plan())))[
            None
        ]

    def rests(self) -> np.ndarray | float:
        return self.first.rest() if self.first.rest else 0.0

    def totals(self) -> np.ndarray:
        """(draws,): the log-likelihood of everything that is observed."""
        return self.first.weighted(self.log_likelihoods()).sum(1) + self.rests()

    def probabilities(self, smooths: bool) -> np.ndarray:
        """(steps, K), summed over the draws."""
        bound, probs = self.first, self.first.table()
        if self.gpu:
            logs = self.gpu.marginals(bound, smooths, probs)
        else:
            logs = (
                forward_backward(bound.chain, bound.plan(), probs, 0).totals
                if smooths
                else forward(bound.chain, bound.plan(), probs)
            )
        self.check_possible(logs)
        return probs

    def filtered_at(self, rows: np.ndarray) -> np.ndarray:
        """(draws, rows, K)."""
        return self.probabilities(False)[None, rows]

    def draw_paths(self, ends: np.ndarray, rng: np.random.Generator, paths: np.ndarray) -> None:
        """Its draw i fills the rows from `ends[i]` to `ends[i + 1]`."""
        bound, own = self.first, paths[ends[0] : ends[1]]
        if not self.gpu:
            self.check_possible(draw_paths(bound.chain, bound.plan(), rng, own).totals)
        elif not self.gpu.draw_paths(bound, rng, own):
            bound.refuse_impossible()

    def check_possible(self, logs: np.ndarray) -> None:
        """`logs` hold as many numbers for each draw, in order."""
        if not logs.min() > -np.inf:
            self.bound(int((logs > -np.inf).argmin()) * len(self.numbers) // logs.size).refuse_impossible()


class Many(Batch):
    """Draws whose tables are stacked. `rest` is as a BoundChain's, for each."""

    def __init__(
        self, first: BoundChain, numbers: range, chains: Stacked, rest: Callable[[], np.ndarray] | None = None
    ) -> None:
        super().__init__(first, numbers)
        self.chains, self._rest = chains, rest and cache(rest)

    def bound(self, place: int) -> BoundChain:
        rest = (lambda: float(self.rests()[place])) if self._rest else None
        return replace(self.first, chain=chain_of_draw(self.chains, place), rest=rest)

    def _by_draw(self, table: np.ndarray) -> np.ndarray:
        return np.broadcast_to(table, (len(self.numbers), *table.shape[1:]))

    def transitions(self) -> tuple[np.ndarray, np.ndarray]:
        return self._by_draw(self.chains.pi), self._by_draw(self.chains.A)

    def log_probs(self) -> np.ndarray:
        log_probs, codes, labels = self.chains.log_probs, self.chains.codes, self.chains.labels
        log_probs = self._by_draw(log_probs[:, codes.at(slice(None))] if codes.size else log_probs)
        return padded_log_probs(log_probs, labels, self.targets)

    def rests(self) -> np.ndarray:
        return self._rest() if self._rest else np.zeros(len(self.numbers))

    def _run(self, smooths: bool = False, summed: bool = False, rows: np.ndarray = _NO_ROWS) -> Wanted:
        bound, count, plan = self.first, len(self.numbers), self.first.plan()
        steps, states = len(bound.steps.values) * (summed or len(rows) > 0), bound.chain.transitions.states
        wanted = Wanted(np.zeros((count, bound.steps.count)), NO_PROBS, rows, np.empty((count, len(rows), states)))
        shares = min(SHARES, max(count // 4, 2))
        totals = np.zeros((shares, steps * summed, states))

        def run(share: int) -> None:
            start, stop = share * count // shares, (share + 1) * count // shares
            run_each(self.chains, start, stop, plan, steps, smooths, wanted._replace(total=totals[share]))

        in_parallel(run, shares)
        if steps:
            self.check_possible(wanted.logs)
        return wanted._replace(total=totals.sum(0))

    def _log_likelihoods(self) -> np.ndarray:
        return self._run().logs

    def probabilities(self, smooths: bool) -> np.ndarray:
        return self._run(smooths, summed=True).total

    def filtered_at(self, rows: np.ndarray) -> np.ndarray:
        return self._run(rows=rows).picked

    def draw_paths(self, ends: np.ndarray, rng: np.random.Generator, paths: np.ndarray) -> None:
        logs = np.zeros(len(self.numbers))
        draw_paths_of_each(self.chains, self.first.plan(), ends, rng, paths, logs)
        self.check_possible(logs)


def padded_log_probs(log_probs: np.ndarray, labels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Log densities (draws, steps, K), as (draws, steps, stride) and with any labels in them."""
    states = log_probs.shape[2]
    padded = np.empty((*log_probs.shape[:2], stride_for(states, targets)))
    padded[..., :states], padded[..., states:] = log_probs, -np.inf
    if len(labels):
        padded[:, (labels[:, None] >= 0) & (labels[:, None] != np.arange(padded.shape[2]))] = -np.inf
    return padded
