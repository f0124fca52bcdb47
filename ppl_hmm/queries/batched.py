"""The exact verbs over a posterior's draws, looped in compiled code. Memory does not grow with the draws."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_hmm.kernels.forward import NO_PROBS
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.queries.binding import Bound, Packed
from ppl_hmm.queries.loops.draws import accumulate, draw_paths_of_each

# How the draws are divided depends on the data's size alone, so the sums are the same at any number of threads.
_SHARES = 8
_MOST_ENTRIES = 2**19  # of one table. Larger data keep the cores busy with one draw at a time
_STEPS_A_CALL = 2**22  # Ctrl-C is heard between calls


class Batch:
    """All the draws of a model whose parameters the kernels read themselves."""

    def __init__(self, first: Bound, packed: Packed) -> None:
        self._first, self._evidence, self._thetas = first, packed.evidence, packed.thetas
        self._size = max(1, min(256, _STEPS_A_CALL // len(first.steps.values), _MOST_ENTRIES // first.steps.count))

    @classmethod
    def of(cls, first: Bound) -> "Batch | None":
        """The batch that this first draw begins, if there is one and it is quicker than a draw at a time."""
        packed, moves = first.origin, first.chain.moves
        if not isinstance(packed, Packed) or len(packed.thetas) == 1 or packed.model.moves_by_step:
            return None
        return cls(first, packed) if len(first.steps.values) * moves.states <= _MOST_ENTRIES else None

    def _shared_out(self, smooths: bool, tables: list[np.ndarray], reduce: Callable[[np.ndarray], Any]) -> np.ndarray:
        """The log of the mean of the exp of `reduce(log-likelihoods by draw and sequence)`."""
        plan, parts = self._first.plan(), np.array_split(self._thetas, _SHARES)
        sums: list[Any] = [-np.inf] * _SHARES

        def run(share: int) -> None:
            for start in range(0, len(parts[share]), self._size):
                thetas = parts[share][start : start + self._size]
                logs = np.zeros((len(thetas), self._first.steps.count))
                accumulate(self._evidence, thetas, plan, smooths, tables[share], logs)
                sums[share] = np.logaddexp(sums[share], np.logaddexp.reduce(reduce(logs)))

        in_parallel(run, _SHARES)
        return np.logaddexp.reduce(np.broadcast_arrays(*sums)) - np.log(len(self._thetas))

    def log_likelihood(self, by_sequence: bool) -> np.ndarray:
        weighted = self._first.weighted
        return self._shared_out(False, [NO_PROBS] * _SHARES, weighted if by_sequence else lambda x: weighted(x).sum(1))

    def probabilities(self, smooths: bool) -> np.ndarray | None:
        """Their mean, or None if the data are impossible at any draw."""
        tables = [np.zeros((len(self._first.steps.values), len(self._first.states))) for _ in range(_SHARES)]
        impossible = self._shared_out(smooths, tables, lambda logs: np.where(logs.min(1) > -np.inf, -np.inf, 0.0))
        return None if impossible > -np.inf else sum(tables[1:], tables[0]) / len(self._thetas)

    def draw_paths(self, copies: np.ndarray, rng: np.random.Generator, paths: np.ndarray) -> bool:
        """Fill `paths` with so many `copies` from each draw. Return whether the data are possible at all of them."""
        plan, ends = self._first.plan(in_order=True), np.append(0, copies.cumsum())
        return all(
            draw_paths_of_each(self._evidence, self._thetas[start : start + self._size], plan, ends[start:], rng, paths)
            for start in range(0, len(copies), self._size)
        )
