"""One chain at one setting of its parameters, as the kernels run it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.forward import forward, log_messages
from ppl_hmm.kernels.learning import Evidence
from ppl_hmm.kernels.plan import Plan, make_plan, rows_for
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.model.hmm import HMM
from ppl_hmm.queries.checks import check_size
from ppl_hmm.queries.structured import Setting


class Packed(NamedTuple):
    """An HMM whose parameters the kernels read themselves, at one setting of them."""

    model: HMM
    evidence: Evidence
    theta: np.ndarray


@dataclass(slots=True)
class Bound:
    """One chain, at one setting of its parameters.

    With durations, the chain's own states are pairs of state and age. Tables and paths are in those until folded.
    """

    chain: Chain
    steps: Steps
    states: Alphabet
    rest: Callable[[], float] | None = None  # the log-likelihood of everything else that the program observes
    origin: Packed | Declaration | Setting | None = None  # which knows the emission's distribution
    owners: np.ndarray | None = None  # the state that each of the chain's own belongs to, if they differ

    def folded(self, table: np.ndarray, add: Any = np.add) -> np.ndarray:
        """A table (..., the chain's states), added up into (..., K)."""
        if self.owners is None:
            return table
        return np.stack([add.reduce(table[..., self.owners == state], -1) for state in range(len(self.states))], -1)

    def folded_path(self, path: np.ndarray) -> np.ndarray:
        return path if self.owners is None else self.owners[path]

    @property
    def labels(self) -> np.ndarray:
        known = self.origin.layout.labels if isinstance(self.origin, Setting) else None
        return self.chain.labels if known is None else known

    def with_labels(self, labels: np.ndarray) -> "Bound":
        if self.owners is not None and isinstance(self.origin, Setting):
            return replace(self, chain=self.origin.chain(labels=labels))
        return replace(self, chain=self.chain._replace(labels=labels))

    def plan(self, in_order: bool = False) -> Plan:
        return self.steps.plan(self.chain.moves.states, in_order=in_order, rows=rows_for(self.chain.moves))

    def by_sequence(self, totals: np.ndarray) -> np.ndarray:
        """Add up the pieces' totals."""
        return np.bincount(self.plan().sequences, totals, self.steps.count)

    def weighted(self, by_sequence: np.ndarray) -> np.ndarray:
        weights = self.steps.weights
        return by_sequence if weights is None else np.where(weights > 0, by_sequence, 0.0) * weights

    def log_likelihoods(self) -> np.ndarray:
        return self.weighted(self.by_sequence(forward(self.chain, self.plan())))

    def table(self) -> np.ndarray:
        check_size("The table of steps by states", shape := (len(self.steps.values), self.chain.moves.states))
        return np.empty(shape)

    def messages(self, backward: bool) -> np.ndarray:
        out = self.table()
        log_messages(self.chain, self.plan(in_order=True), backward, out)
        return out

    def _first_impossible(self) -> int:
        """By bisection, which takes no table however long the sequence."""
        sequence = int(self.by_sequence(forward(self.chain, self.plan())).argmin())
        starts, moves, is_own = self.steps.offsets[:-1], self.chain.moves, np.arange(self.steps.count) == sequence

        def is_impossible(step: int) -> bool:
            plan = make_plan(
                starts, is_own * (step + 1), 1.0 * is_own, moves.states, in_order=False, rows=rows_for(moves)
            )
            return forward(self.chain, plan).min() == -np.inf

        return int(starts[sequence]) + bisect_left(range(self.steps.lengths[sequence] - 1), True, key=is_impossible)

    def refuse_impossible(self) -> NoReturn:
        step = self._first_impossible()
        is_labelled = len(self.labels) and self.labels[step] >= 0
        found = self.steps.values[step : step + 1].tolist()[0]
        raise ImpossibleData(
            f"data, {self.steps.where(step)}: impossible under this model, as "
            + (
                f"its label {self.states[self.labels[step]]!r} cannot be reached there or cannot emit"
                if is_labelled
                else "no state that can be reached there emits"
            )
            + f" {found!r}. Check the zeros in pi, A and the emission, or mark the step as missing."
        )


class ImpossibleData(ValueError):
    """The data have probability zero."""
