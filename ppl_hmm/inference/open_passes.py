"""Passes over only the states that can be entered, so that a StickyHDP costs what it uses and not what it may."""

from collections.abc import Callable

import numpy as np

from ppl_hmm.kernels.conjugate import LEAST_TRANSITION, Passes, Statistics
from ppl_hmm.kernels.transitions import stride_for

WORTH_IT = 100_000  # steps times states, below which a loop that is all compiled is the quicker


class OpenPasses:
    """The loops' `Data`. A probability on its floor stands for one that is smaller still, and so leads nowhere."""

    def __init__(self, whole: Passes) -> None:
        self.whole, self._labelled = whole, np.unique(whole.labels[whole.labels >= 0])

    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics:
        return self._run(theta, lambda passes, own: passes.expected(own, with_statistics))

    def drawn(self, theta: np.ndarray, key: int) -> Statistics:
        return self._run(theta, lambda passes, own: passes.drawn(own, key))

    def _open_states(self, theta: np.ndarray) -> np.ndarray:
        leads = theta[:, : 1 + len(theta)] > 2 * LEAST_TRANSITION
        is_open = leads[:, 0]
        is_open[self._labelled] = True
        while (new := leads[is_open, 1:].any(0) & ~is_open).any():
            is_open = is_open | new
        return np.flatnonzero(is_open)

    def _run(self, theta: np.ndarray, run: Callable[[Passes, np.ndarray], Statistics]) -> Statistics:
        whole, states, kept = self.whole, len(theta), self._open_states(theta)
        own = theta[kept[:, None], np.concatenate([[0], 1 + kept, np.arange(whole.column, theta.shape[1])])]
        labels = np.where(whole.labels < 0, -1, np.searchsorted(kept, whole.labels)).astype(whole.labels.dtype)
        log_likelihood, sums = run(whole._replace(labels=labels, column=1 + len(kept)), own)
        if not len(sums):
            return log_likelihood, sums
        # The rows of pi and of the kept states' moves, and then the emission's.
        spread = np.zeros((len(sums) + states - len(kept), stride_for(states)))
        rows = np.concatenate([[0], 1 + kept, np.arange(1 + states, len(spread))])
        spread[rows[:, None], kept] = sums[:, : len(kept)]
        return log_likelihood, spread
