"""A structured HMM's data, laid out once for all the parameter values that will be tried."""

import warnings
from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_hmm.data.covariates import Covariates, distinct_rows
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.terms import Coding, Design, design_of
from ppl_hmm.kernels.moves import SAME_MATRIX

if TYPE_CHECKING:
    from ppl_hmm.model.structured import StructuredHMM

Designs = dict[str, list[Design]]  # by argument, one for each block of its formula


def taken(designs: Designs, rows: Any) -> Designs:
    return {
        name: [
            Design(d.matrix[rows], d.exists[rows], d.groups if d.groups is None else d.groups[rows], d.coding)
            for d in each
        ]
        for name, each in designs.items()
    }


def designs_at(model: "StructuredHMM", names: Any, covariates: Covariates, rows: np.ndarray) -> Designs:
    """For those of these arguments that have a formula."""
    return {
        name: [
            design_of(name, block, covariates, rows, model.codings[name][number] if name in model.codings else None)
            for number, block in enumerate(model.formulas[name])
        ]
        for name in names
        if name in model.formulas
    }


def reads_of(model: Any, names: Iterable[str] | None = None, *, groups: bool = True) -> list[tuple[str, int]]:
    """The columns that an HMM's formulas read, or those of some arguments, each with its lag."""
    formulas = getattr(model, "formulas", {})
    blocks = [block for name in (formulas if names is None else names) for block in formulas.get(name, ())]
    grouping = [(block.group, 0) for block in blocks if groups and block.group]
    return [*(read for block in blocks for read in block.reads.values()), *grouping]


def own_lag(model: "StructuredHMM", steps: Steps, names: Iterable[str] | None = None) -> int:
    """How far back the model, or only these arguments, read its own observations."""
    return longest_lag(model, Covariates(steps, model.emission.columns_in(steps)), names)


def longest_lag(model: "StructuredHMM", covariates: Covariates, names: Iterable[str] | None = None) -> int:
    reads = reads_of(model, names)
    return max((lag for name, lag in reads if covariates.observation_named(name, lag) is not None), default=0)


class Layout:
    """Covariates are read only where they act, so they may be missing elsewhere. Equal steps are scored once.

    `covariates` are given in place of observations that are still to be drawn.
    """

    def __init__(self, model: "StructuredHMM", steps: Steps, covariates: Covariates | None = None) -> None:
        self.steps, count = steps, len(steps.values)
        self.labels = None if steps.labels is None else model.states.states_in(steps.labels, "labels", steps.where)
        self.numbers = model.emission.read(steps) if covariates is None else np.zeros(count)
        self._has_durations = model.durations is not None
        is_missing = np.isnan(self.numbers)
        if is_missing.ndim > 1:
            is_missing = is_missing.all(1) if np.count_nonzero(is_missing) else is_missing[:, 0]
        self.is_seen: np.ndarray = ~is_missing
        self._has_values = np.count_nonzero(is_missing) < count
        self.starting: Designs = {}
        self.moving: Designs = {}
        self.emitting: Designs = {}
        self.covariates: Any = covariates
        if not model.formulas:
            return
        covariates = self.covariates = covariates or Covariates(steps, model.emission.columns_in(steps))
        self.emitting = self._read(model, model.emitted, covariates, self.is_seen)
        if model.moves_by_step:
            self.moving = self._read(model, model.moved, covariates, (covariates.position > 0) | model.is_stationary)
        if self.moving and model.is_stationary:
            self.starting = taken(self.moving, self.firsts)
        elif "pi" in model.formulas:
            self.starting = designs_at(model, ["pi"], covariates, self.firsts)
        if np.count_nonzero(self.is_seen) < count:
            self.numbers = np.where(self.is_seen.reshape(-1, *[1] * (self.numbers.ndim - 1)), self.numbers, np.nan)

    @property
    def firsts(self) -> np.ndarray:
        return np.minimum(self.steps.offsets[:-1], len(self.numbers) - 1)

    def _read(self, model: "StructuredHMM", names: list[str], covariates: Covariates, acts: Any) -> Designs:
        """Designs with a row for each step. A step whose lag does not exist is conditioned on: it emits nothing."""
        acting = acts.nonzero()[0]
        rows = acting if len(acting) else np.zeros(1, np.int64)
        designs = designs_at(model, names, covariates, rows)
        for design in (design for each in designs.values() for design in each):
            lacking = rows[~design.exists]
            self.is_seen[lacking if names is model.emitted else lacking[covariates.position[lacking] > 0]] = False
        if len(acting) == len(acts) or not designs:
            return designs
        return taken(designs, np.minimum(np.searchsorted(rows, np.arange(len(acts))), len(rows) - 1))

    def check_scored(self, *, only_warn: bool = False) -> None:
        if self._has_values and not self.is_seen.any():
            message = (
                "data: no observed step has the earlier values that the model's lags read, so nothing is scored. "
                "Give longer runs of consecutive observations, or use shorter lags."
            )
            if not only_warn:
                raise ValueError(message)
            warnings.warn(message, stacklevel=3)

    def with_labels(self, labels: np.ndarray) -> "Layout":
        other = copy(self)
        other.labels = labels
        vars(other).pop("scored", None)
        return other

    @property
    def designs(self) -> Designs:
        return self.starting | self.moving | self.emitting

    @property
    def codings(self) -> dict[str, list[Coding]]:
        return {name: [design.coding for design in each] for name, each in self.designs.items()}

    def _distinct(self, designs: Designs, *others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = [a for each in designs.values() for d in each for a in (d.matrix, d.groups) if a is not None]
        return distinct_rows([*others, *columns], len(self.numbers))

    @cached_property
    def matrices(self) -> tuple[Designs, np.ndarray]:
        """The designs of the distinct transition matrices, and the one that leads into each step."""
        if not self.moving:
            return {}, SAME_MATRIX
        rows, which = self._distinct(self.moving)
        return taken(self.moving, rows), which if len(rows) > 1 else SAME_MATRIX

    @cached_property
    def scored(self) -> tuple[Any, Designs, np.ndarray | None]:
        """The steps that are scored, their designs, and each step's row among them; or None if that is its own."""
        firsts = self.numbers.reshape(len(self.numbers), -1)[:1024, 0]
        # Too few or too varied to repay a search.
        if len(firsts) <= 64 or len(distinct_rows([firsts], len(firsts))[0]) > 0.97 * len(firsts):
            return slice(None), self.emitting, None
        labels = [self.labels] if self._has_durations and self.labels is not None else []
        rows, codes = self._distinct(self.emitting, self.numbers, *labels)
        if 2 * len(rows) > len(codes):
            return slice(None), self.emitting, None
        return rows, taken(self.emitting, rows), codes
