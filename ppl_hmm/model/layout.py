"""An HMM's data, laid out once for all the parameter values that will be tried."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.data.covariates import Covariates, distinct_rows
from ppl_hmm.data.scans import extremes_of
from ppl_hmm.data.steps import Steps, without_values
from ppl_hmm.data.terms import Design
from ppl_hmm.kernels.emitters import codes_of, read_only
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.kernels.transitions import SAME_MATRIX
from ppl_hmm.model.exact_times import Records, silenced
from ppl_hmm.model.groups import with_codings
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Observations, Rows
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.transitions.continuous_time import NOT_RECORDED

_FEW_STEPS = 256  # which are scored sooner than their repeats are found
_BLOCK = 2**18  # steps that are decoded at a time


def taken(designs: Designs, rows: Any) -> Designs:
    def of(design: Design) -> Design:
        groups = None if design.groups is None else design.groups[rows]
        return Design(design.matrix[rows], design.exists[rows], groups, design.coding)

    return {name: list(map(of, each)) for name, each in designs.items()}


def designs_at(model: Structure, names: Iterable[str], covariates: Covariates, rows: np.ndarray) -> Designs:
    """For those of these arguments that change by step."""
    return {name: model.links[name].designs(covariates, rows) for name in names if model.links[name].varies}


def covariates_of(model: Structure, steps: Steps) -> Covariates:
    return Covariates(steps, model.emission.columns_in(steps))


def own_reads(model: Structure, covariates: Any, names: Iterable[str] | None = None) -> frozenset[tuple[str, int]]:
    """The columns and lags at which the model, or only these arguments, read its own observations."""
    return frozenset(read for read in model.reads(names) if covariates.observation_named(*read) is not None)


def own_lag(model: Structure, covariates: Any, names: Iterable[str] | None = None) -> int:
    """How far back that is."""
    return max((lag for _, lag in own_reads(model, covariates, names)), default=0)


class Excerpt(NamedTuple):
    """Some steps, copied out."""

    numbers: np.ndarray
    labels: np.ndarray  # -1 where there is none
    designs: Designs  # of the emission and the transitions


@dataclass(eq=False)
class Layout:
    """The observations as numbers, the labels, and the design of each argument that changes by step.

    Covariates are read only where they act, so they may be missing elsewhere.
    """

    steps: Steps
    observations: Observations  # a step whose lag does not exist is conditioned on, and so counts as missing
    labels: np.ndarray = field(default_factory=lambda: NO_LABELS)
    emitting: Designs = field(default_factory=dict)  # with a row for each step
    moving: Designs = field(default_factory=dict)
    starting: Designs = field(default_factory=dict)  # with a row for each sequence
    covariates: Any = None  # unless nothing reads them
    firsts: np.ndarray = field(
        default_factory=lambda: np.zeros(0, np.int64)
    )  # the steps that a start is conditioned on
    is_starved: bool = False  # whether there are observations, but none has its lags

    @cached_property
    def numbers(self) -> np.ndarray:
        return self.observations.numbers()

    @property
    def designs(self) -> Designs:
        return self.starting | self.moving | self.emitting

    def check_scored(self, *, only_warn: bool = False) -> None:
        if self.is_starved:
            message = (
                "data: no observed step has the earlier values that the model's lags read, so nothing is scored. "
                "Give longer runs of consecutive observations, or use shorter lags."
            )
            if not only_warn:
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)

    def distinct_in(self, designs: Designs, *others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = [
            a for each in designs.values() for d in each for a in (d.matrix, d.groups) if a is not None and a.size
        ]
        return distinct_rows([*others, *columns], len(self.steps.values))

    @cached_property
    def matrices(self) -> tuple[Designs, np.ndarray]:
        """The designs of the distinct transition matrices, and the one that leads into each step."""
        if not self.moving:
            return {}, SAME_MATRIX
        rows, which = self.distinct_in(self.moving)
        return taken(self.moving, rows), which if len(rows) > 1 else SAME_MATRIX

    @cached_property
    def distinct(self) -> tuple[Observations, Designs]:
        """The observations with their designs, as rows that are each scored once."""
        if self.observations.codes is not None and not self.emitting:
            return self.observations, {}
        firsts = self.numbers.reshape(len(self.numbers), -1)[:1024, 0]
        # Too few or too varied to repay a search.
        if len(firsts) > _FEW_STEPS and len(distinct_rows([firsts], len(firsts))[0]) < 0.97 * len(firsts):
            rows, codes = self.distinct_in(self.emitting, self.numbers)
            if 2 * len(rows) <= len(codes):
                return Observations(self.numbers[rows], codes_of(codes, len(rows) - 1)), taken(self.emitting, rows)
        return Observations(self.numbers), self.emitting

    def excerpt(self, rows: np.ndarray) -> Excerpt:
        labels = self.labels[rows] if len(self.labels) else np.full(len(rows), -1, NO_LABELS.dtype)
        return Excerpt(self.observations.numbers(rows), labels, taken(self.moving | self.emitting, rows))

    def of_sequences(self, start: int, stop: int) -> "Layout":
        steps, rows = self.steps, slice(*self.steps.offsets[[start, stop]])
        weights = None if steps.weights is None else steps.weights[start:stop]
        own = Steps(steps.values[rows], steps.offsets[start : stop + 1] - rows.start, True, weights=weights)
        designs = taken(self.emitting, rows), taken(self.moving, rows), taken(self.starting, slice(start, stop))
        return Layout(own, Observations(self.observations.numbers(rows)), self.labels[rows], *designs)

    def extremes(self) -> np.ndarray:
        """The least and greatest of each column (2, ...), or NaN where it has no value."""
        rows = self.observations.rows
        return extremes_of(read_only(np.ascontiguousarray(rows).reshape(len(rows), -1))).reshape(2, *rows.shape[1:])

    def is_seen(self, steps: Rows) -> np.ndarray:
        rows, codes = self.observations
        rows = rows if codes else rows[steps]
        is_seen = (rows == rows).reshape(len(rows), -1)
        is_seen = is_seen.any(1) if is_seen.shape[1] > 1 and not is_seen.all() else is_seen[:, 0]
        return is_seen.take(codes.at(steps)) if codes else is_seen

    def is_record(self, model: Structure) -> np.ndarray:
        """Which steps are known to be in an exactly timed state, apart from those that the start is conditioned on."""
        if not len(self.labels):
            return np.zeros(len(self.steps.values), bool)
        found = np.append(model.transitions.is_exact, False)[self.labels]
        found[self.firsts] = False
        return found

    def count_seen(self) -> float:
        """How many steps have a value or a label, each counted by its sequence's weight."""
        blocks = [slice(first, first + _BLOCK) for first in range(0, len(self.steps.values), _BLOCK)]
        total = sum(count_seen(self.is_seen(rows), self.labels[rows], self.steps, rows.start) for rows in blocks)
        if len(self.firsts) and len(self.labels):
            total -= float(self.steps.copies @ ((self.labels[self.firsts] >= 0) & (self.steps.lengths > 0)))
        return total


def count_seen(is_seen: np.ndarray, labels: np.ndarray | None, steps: Steps, first: int = 0) -> float:
    """Of the steps from `first` on."""
    is_seen = is_seen | (labels >= 0) if labels is not None and len(labels) else is_seen
    if steps.weights is None:
        return float(np.count_nonzero(is_seen))
    return float(steps.weights[np.searchsorted(steps.offsets, first + np.flatnonzero(is_seen), "right") - 1].sum())


def lay_out[Model: Structure](
    model: Model, steps: Steps, covariates: Covariates | None = None, has_data: bool = False
) -> tuple[Model, Layout]:
    """The layout, and the model with the codings that it lacks. It must have its symbols already.

    `covariates` are given in place of observations that are still to be drawn. If the steps have data all the same,
    a conditional start keeps their first observations.
    """
    count, is_drawn, labels = len(steps.values), covariates is not None, NO_LABELS
    if steps.labels is not None and not is_drawn:
        labels = model.states.states_in(steps.labels, "labels", steps.where)
    records = Records.none_in(steps, labels) if is_drawn else Records.of(model, steps, labels)
    observations = Observations(np.zeros(count)) if is_drawn else model.emission.observe(records.steps)
    layout = Layout(steps, observations, records.labels, covariates=covariates)
    if not (model.varying or model.transitions.is_continuous or model.initial.is_conditional):
        return model, layout
    layout.covariates = read = covariates or covariates_of(model, steps)
    was_seen, is_moved_into = layout.is_seen(slice(None)), read.position > 0
    layout.emitting, unlagged = _designs_where(model, model.emitted, read, was_seen)
    is_seen, given = was_seen & ~unlagged, Designs()
    if model.transitions.exact and not is_drawn:
        layout.emitting["record"] = [records.log_factors()]
    if model.initial.is_conditional and not steps.continues and (has_data or not is_drawn):
        layout.firsts, given = _kept_firsts(model, steps) if is_drawn else _first_observations(model, layout, unlagged)
        is_before = np.arange(count) <= layout.firsts[read.sequence]
        is_moved_into, is_seen = is_moved_into & ~is_before, is_seen & ~is_before
    is_acting = is_moved_into | model.initial.is_stationary
    layout.moving, unmoved = _designs_where(model, model.moved, read, is_acting, model.transitions.lag)
    firsts, names = np.minimum(steps.offsets[:-1], count - 1), model.initial.reads(model.transitions)
    layout.starting = taken({name: layout.moving[name] for name in names if name in layout.moving}, firsts)
    layout.starting |= designs_at(model, model.initial.arguments(), read, firsts) | given
    if model.transitions.is_continuous:
        layout.moving["gap"] = [
            gaps := records.gap_design(layout.distinct_in(layout.moving)[1] if layout.moving else None)
        ]
        typical = gaps.matrix[is_moved_into, 0].mean() if is_moved_into.any() else 1.0
        model = model._with(transitions=model.transitions._with(typical_gap=float(typical)))
    if (is_held := (read.position > 0) & ~is_moved_into).any():
        layout.moving["held"] = [Design(1.0 * is_held[:, None], np.ones(count, bool), None, {})]
    is_seen &= ~(unmoved & is_moved_into)
    if layout.emitting or not np.array_equal(is_seen, was_seen):
        numbers = observations.numbers()
        observations = Observations(np.where(is_seen.reshape(-1, *[1] * (numbers.ndim - 1)), numbers, np.nan))
        is_starved = was_seen.any() and not (was_seen & ~unlagged & ~(unmoved & is_moved_into)).any()
        layout = replace(layout, observations=observations, is_starved=bool(is_starved))
    if not is_drawn:
        model.emission.check(observations, layout.emitting, steps)
    codings = {name: [design.coding for design in layout.designs[name]] for name in model.formulas}
    return silenced(model if codings == model.codings else with_codings(model, codings)), layout


def _first_observations(model: Structure, layout: Layout, unlagged: np.ndarray) -> tuple[np.ndarray, Designs]:
    """Each sequence's first step with a value or a label, or else its last; and the designs there.

    The design "first" holds its numbers, and as groups its label. Until then the chain is held still.
    """
    steps, labels, is_known = layout.steps, layout.labels, layout.is_seen(slice(None))
    is_known = is_known | (labels >= 0) if len(labels) else is_known
    known = np.append(np.flatnonzero(is_known), len(is_known))
    rows = np.minimum(known[np.searchsorted(known, steps.offsets[:-1])], steps.offsets[1:] - 1).clip(0)
    for step in steps.offsets[:-1][rows > steps.offsets[:-1]][: bool(model.transitions.families())]:
        raise ValueError(
            f'data, {steps.where(step)}: with durations and pi="conditional", a sequence must begin with an '
            "observation. Drop the rows before it."
        )
    numbers, own, _ = layout.excerpt(rows)
    first = Design(without_values(numbers, unlagged[rows]), is_known[rows] & (steps.lengths > 0), own, {})
    return rows, taken(layout.emitting, rows) | {"first": [first]}


def _kept_firsts(model: Structure, steps: Steps) -> tuple[np.ndarray, Designs]:
    """The same from data that stand behind a simulation. A sequence with none starts at its first row."""
    layout = lay_out(model, steps)[1]
    return np.where(layout.starting["first"][0].exists, layout.firsts, steps.offsets[:-1]), layout.starting


def _designs_where(
    model: Structure, names: Iterable[str], covariates: Covariates, acts: np.ndarray, lag: int = 0
) -> tuple[Designs, np.ndarray]:
    """Designs with a row for each step, read only where they act; and the steps at which a lag does not exist.

    They are read `lag` steps earlier, if the sequence has such a step.
    """
    acting, is_lacking = acts.nonzero()[0], np.zeros(len(acts), bool)
    rows = acting if len(acting) else np.zeros(1, np.int64)
    designs = designs_at(model, names, covariates, rows - np.minimum(lag, covariates.position[rows]) if lag else rows)
    for design in (design for each in designs.values() for design in each):
        is_lacking[rows[~design.exists]] = True
    if len(acting) < len(acts) and designs:
        designs = taken(designs, np.minimum(np.searchsorted(rows, np.arange(len(acts))), len(rows) - 1))
    return designs, is_lacking


def designs_into(model: Structure, covariates: Covariates, rows: np.ndarray, gaps: np.ndarray) -> Designs:
    """Of the transitions into these rows of a simulation. `gaps` are those into all its steps."""
    designs, own = designs_at(model, model.moved, covariates, rows - model.transitions.lag), gaps[rows]
    return designs | {
        "gap": [Design(np.column_stack([own, 0 * own, np.full(len(own), NOT_RECORDED)]), own > 0, None, {})]
    }
