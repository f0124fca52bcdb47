"""A model with its data and one or many draws of its parameters. No verb asks which kind of model that is."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.engine.batch import MOST_ENTRIES, SHARES, Batch
from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.engine.future import Horizon
from ppl_hmm.engine.gpu import Gpu
from ppl_hmm.model.families.family import Measure
from ppl_hmm.model.observations import Column
from ppl_hmm.progress import progress_bar

_STEPS_A_CALL = 2**22  # Ctrl-C is heard between calls
_MOST_A_CALL = 256  # draws, for each share

Blocks = Iterator[tuple[range, Batch | None]]  # None where those draws must be run one at a time


class BoundModel:
    """There are two: an HMM's and a program's. It reads its data once."""

    count: int  # of the draws
    is_continuous = False  # in time
    knows_columns = False  # whether its `columns` are the data's. A program may make anything of those

    # Its chain.

    def chain(self, draw: int = 0, as_logs: bool = False) -> BoundChain:
        """At one draw, worked out on its own. Viterbi wants its transitions `as_logs`."""
        raise NotImplementedError

    def _blocks(self) -> Blocks:
        """Its draws, many at a time."""
        raise NotImplementedError

    @cached_property
    def first(self) -> BoundChain:
        return self.chain()

    @property
    def steps(self) -> Steps:
        return self.first.steps

    @property
    def states(self) -> Alphabet:
        return self.first.states

    def batches(self, gpu: Gpu | None = None) -> Iterator[Batch]:
        """All its draws in order, in memory that does not grow with their number."""
        if self.count == 1:
            yield Batch(self.first, range(1), gpu)
            return
        # Larger data keep the cores busy with one draw at a time.
        is_large = gpu or len(self.steps.values) * self.first.space.size > MOST_ENTRIES
        with progress_bar(None, " draws", total=self.count) as progress:
            for draws, block in [(range(self.count), None)] if is_large else self._blocks():
                for batch in [block] if block else (Batch(self.chain(n), range(n, n + 1), gpu) for n in draws):
                    yield batch
                    progress.update(len(batch.numbers))

    def _most_draws(self) -> int:
        """In one batch, however small their tables are. It never depends on the number of threads."""
        steps = self.steps
        return SHARES * max(
            1, min(_MOST_A_CALL, _STEPS_A_CALL // len(steps.values), MOST_ENTRIES // SHARES // steps.count)
        )

    def chains(self, labels: np.ndarray | None = None) -> Iterator[BoundChain]:
        """The chain at each draw, cut from the batches; with these labels in place of the data's."""
        for batch in self.batches():
            for chain in map(batch.bound, range(len(batch.numbers))):
                yield (
                    chain
                    if labels is None
                    else replace(chain, chain=chain.chain._replace(labels=labels), labels=labels)
                )

    def probabilities(self, smooths: bool, gpu: Gpu | None = None) -> np.ndarray:
        """Each step's state probabilities (steps, K), averaged over the draws."""
        each = (batch.first.space.marginal(batch.probabilities(smooths)) for batch in self.batches(gpu))
        total = next(each)
        for probs in each:
            total += probs
        return total if self.count == 1 else total / self.count

    def over_newcomers(self) -> "BoundModel":
        """With many draws of the effects of any members that its parameters were not learned on."""
        return self

    def check_possible(self) -> None:
        """Name the first impossible step, if there is one."""
        if self.first.log_likelihoods().min() == -np.inf:
            self.first.refuse_impossible()

    def check_scored(self) -> None:
        """Warn if no observation counts towards the likelihood."""

    def has_one_matrix(self) -> bool:
        """Whether all the transitions are alike, at every draw."""
        return len(self.first.chain.transitions.A) == 1

    def between_states(self) -> tuple[np.ndarray, np.ndarray]:
        """A (draws, K, K), averaged over the data's transitions if it changes; and the mean steps between its uses."""
        raise NotImplementedError

    # What it observes.

    @property
    def numbers(self) -> np.ndarray:
        """The observations (steps, ...) as they are scored, with NaN where they are missing or conditioned on."""
        raise NotImplementedError

    @property
    def is_seen(self) -> np.ndarray:
        return ~np.isnan(self.numbers.reshape(len(self.numbers), -1)).all(1)

    @property
    def columns(self) -> list[Column]:
        """What each of a step's numbers is."""
        raise NotImplementedError

    @property
    def column_names(self) -> tuple[Any, ...] | None:
        """The model's order may differ from the data's."""
        names = tuple(column.name for column in self.columns)
        return self.steps.columns if None in names else names

    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        """Which entries (steps, columns) are given a probability, and which a density."""
        numbers = self.numbers.reshape(len(self.numbers), -1)
        is_atom = (numbers == 0) & [c.has_zero_mass for c in self.columns] | [c.is_discrete for c in self.columns]
        return is_atom & (numbers == numbers), ~is_atom & (numbers == numbers)

    def is_lagged(self) -> bool:
        """Whether its transitions or emissions depend on its own earlier observations."""
        raise NotImplementedError

    def require_distributions(self, verb: str) -> None:
        """Refuse a verb that needs more than the scores of these data, where it has no more."""

    def measured(self, draw: int, measure: Measure, values: Any) -> np.ndarray:
        """(2, steps, K, ...): a measure of each column's margin in each state, at these values (steps, ...)."""
        raise NotImplementedError

    def log_densities(self, draw: int, column: int, grid: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(grid, 1 or rows, K): of one column, as these steps would score it."""
        raise NotImplementedError

    # New observations. Those of an HMM are numbers, which `shown` or `recorded` turns into what users see.

    def replicates(self, rng: np.random.Generator) -> np.ndarray:
        """(draws, steps, ...), each on a new path."""
        raise NotImplementedError

    def emitted_on(self, paths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The same on these paths (draws, steps), with lags that read the data."""
        raise NotImplementedError

    @classmethod
    def ahead(cls, model: Any, data: Any, params: Any, chain: str | None, horizon: Horizon) -> "Ahead":
        """Bound to the data and the steps to come after each sequence."""
        raise NotImplementedError

    def continued(
        self, batch: Batch, first: np.ndarray, rows: np.ndarray, copies: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Paths and observations (copies, rows), so many from each draw of a batch.

        `rows` (sequences, steps) are those whose transitions and emissions apply, and `first` (draws, sequences, size)
        are the probabilities at the first of them.
        """
        raise NotImplementedError

    def has_lagged_transitions(self) -> bool:
        """Whether its transitions to come depend on what is still to be drawn."""
        return False

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def recorded(self, numbers: np.ndarray) -> np.ndarray:
        return numbers


class Ahead(NamedTuple):
    past: Steps
    bound: BoundModel
    is_steady: bool  # whether all the steps to come are like each sequence's last, and so were not added


def shares_of_matrices(steps: Steps, which: np.ndarray, count: int) -> np.ndarray:
    """How much of the data's transitions each matrix makes."""
    used = which[steps.positions()[1] > 0] if len(which) else ()
    return np.bincount(used, minlength=count) / len(used) if len(used) else np.full(count, 1 / count)
