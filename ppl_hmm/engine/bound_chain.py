"""One chain at one setting of its parameters, as the kernels run it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.engine.limits import check_size
from ppl_hmm.kernels.forward import forward, log_messages
from ppl_hmm.kernels.held_out import held_out
from ppl_hmm.kernels.plan import Plan, make_plan, rows_for
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.model.transitions.markov import StateSpace


@dataclass(slots=True)
class BoundChain:
    """One chain, at one setting of its parameters.

    Tables and paths are in the states of its `space`, until that marginalises them.
    """

    chain: Chain
    steps: Steps
    states: Alphabet
    space: StateSpace
    labels: np.ndarray  # in the model's states; empty if there are none
    rest: Callable[[], float] | None = None  # the log-likelihood of everything else that the program observes

    def plan(self, in_order: bool = False) -> Plan:
        return self.steps.plan(self.chain.transitions.states, in_order=in_order, rows=rows_for(self.chain.transitions))

    def by_sequence(self, totals: np.ndarray) -> np.ndarray:
        """Add up the pieces' totals."""
        return np.bincount(self.plan().sequences, totals, self.steps.count)

    def weighted(self, by_sequence: np.ndarray) -> np.ndarray:
        weights = self.steps.weights
        return by_sequence if weights is None else np.where(weights > 0, by_sequence, 0.0) * weights

    def log_likelihoods(self) -> np.ndarray:
        return self.weighted(self.by_sequence(forward(self.chain, self.plan())))

    def table(self) -> np.ndarray:
        check_size("The table of steps by states", shape := (len(self.steps.values), self.chain.transitions.states))
        return np.empty(shape)

    def messages(self, backward: bool) -> np.ndarray:
        out = self.table()
        log_messages(self.chain, self.plan(in_order=True), backward, out)
        return out

    def held_out(self, sees_later: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each step's state probabilities (steps, K) and log density, given the earlier steps or all the others."""
        owners, silent, labels = self.space.path(np.arange(self.space.size)), self.space.silent, self.labels
        if silent is not None:  # the record of an exactly timed state is an observation, and so is not given
            labels = np.where(np.append(silent, False)[labels], -1, labels).astype(labels.dtype)
        probs, logs = held_out(self.chain, self.steps.offsets, labels, owners, sees_later)
        if silent is not None:  # a step with an observation is in none of those
            probs = np.where(silent, 0.0, probs + 1e-300)
            probs /= np.maximum(probs.sum(1, keepdims=True), 1e-300)
        return self.space.marginal(probs), logs

    def _first_impossible(self) -> int:
        """By bisection, which takes no table however long the sequence."""
        sequence = int(self.by_sequence(forward(self.chain, self.plan())).argmin())
        starts, transitions, is_own = (
            self.steps.offsets[:-1],
            self.chain.transitions,
            np.arange(self.steps.count) == sequence,
        )

        def is_impossible(step: int) -> bool:
            plan = make_plan(
                starts,
                is_own * (step + 1),
                1.0 * is_own,
                transitions.states,
                in_order=False,
                rows=rows_for(transitions),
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
            + f" {found!r}. Check the zeros in pi, A or Q, and the emission, or mark the step as missing."
        )


class ImpossibleData(ValueError):
    """The data have probability zero."""
