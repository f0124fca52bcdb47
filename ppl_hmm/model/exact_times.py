"""Data in continuous time: their gaps, and the rows that record the entry into an exactly timed state.

Such an entry has a density, which may pass one. The kernels need probabilities, so it is scaled down in the matrix and
up again in the step's log density. Time times a phase-type density is at most the root of its order (Yao, 2002).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps, without_values
from ppl_hmm.data.symbols import Alphabet, is_blank, plain
from ppl_hmm.data.terms import Design
from ppl_hmm.data.times import gaps_into
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.transitions.continuous_time import IN_NONE, MOST_STATES, NOT_RECORDED


class Records(NamedTuple):
    """What each step says of the exactly timed states."""

    steps: Steps  # without the observations of the steps that are in one
    labels: np.ndarray  # with those states
    states: np.ndarray  # the one that each step is in, IN_NONE or NOT_RECORDED
    is_entry: np.ndarray

    @classmethod
    def none_in(cls, steps: Steps, labels: np.ndarray) -> "Records":
        return cls(steps, labels, *(np.broadcast_to(own, len(steps.values)) for own in (NOT_RECORDED, False)))

    @classmethod
    def of(cls, model: Structure, steps: Steps, labels: np.ndarray) -> "Records":
        transitions = model.transitions
        if not transitions.exact:
            return cls.none_in(steps, labels)
        labels = labels if len(labels) else np.full(len(steps.values), -1, labels.dtype)
        named, (sequence, position) = _named_states(model, steps), steps.positions()
        for step in np.flatnonzero((named >= 0) & (labels >= 0) & (labels != named))[:1]:
            raise ValueError(
                f"labels, {steps.where(step, 'labels')}: the label is {model.states[labels[step]]!r}, but the "
                f"observation records the state {model.states[named[step]]!r}. Correct one of them."
            )
        labels = np.maximum(labels, named)
        states = np.where(np.append(transitions.is_exact, False)[labels], labels, IN_NONE)
        is_ahead = position >= np.repeat(steps.lengths - steps.to_come, steps.lengths)
        if model.initial.is_conditional and not steps.continues:  # a sequence then begins at its first observation
            is_known = (labels >= 0) | ~is_blank(steps.values).reshape(len(labels), -1).all(1)
            so_far = np.append(0, is_known.cumsum())
            position = position - np.bincount(sequence, so_far[1:] == so_far[steps.offsets[sequence]])[sequence]
        is_final = np.append(transitions.is_absorbing, False)[states]
        for step in 1 + np.flatnonzero(is_final[:-1] & (position[1:] > 0) & ~is_ahead[1:])[:1]:
            raise ValueError(
                f"data, {steps.where(step)}: it follows the entry into {model.states[states[step - 1]]!r}, which is "
                "exactly timed and never left. Drop the rows after that, or correct their times."
            )
        if transitions.is_exact.all():  # then no record means no move
            states = states[np.maximum.accumulate(np.where((states >= 0) | (position <= 0), np.arange(len(states)), 0))]
        # A record that repeats the one before says that nothing has happened since.
        is_entry, states = (
            (states >= 0) & (states != np.roll(states, 1)),
            np.where(is_ahead | (position < 0), NOT_RECORDED, states),
        )
        values = without_values(steps.values, (states >= 0) & (labels >= 0))
        return cls(
            replace(steps, values=values),
            np.maximum(labels, states).astype(labels.dtype),
            states,
            is_entry & (position > 0),
        )

    @property
    def _scale(self) -> float:
        shortest = gaps_into(self.steps).min(initial=np.inf, where=self.is_entry)
        return min(1.0, shortest / np.sqrt(MOST_STATES))

    def gap_design(self, groups: np.ndarray | None) -> Design:
        matrix = np.column_stack([gaps_into(self.steps), self.is_entry, self.states])
        return Design(matrix, np.ones(len(matrix), bool), groups, {"scale": self._scale})

    def log_factors(self) -> Design:
        """Each step's log density in an exactly timed state."""
        logs = np.where(self.is_entry, -np.log(self._scale), np.where(self.states == IN_NONE, -np.inf, 0.0))
        return Design(logs[:, None], np.ones(len(logs), bool), None, {})


def can_name(model: Structure, name: Any) -> bool:
    """Whether an observation may name this state. Among measurements, a small whole number is only a measurement."""
    are_symbols = all(kind.symbols is not None for kind in model.emission.column_kinds())
    return (are_symbols and not model.emission.event_dim) or name not in range(len(model.states) + 1)


def _named_states(model: Structure, steps: Steps) -> np.ndarray:
    """The exactly timed state that each step names in any of its columns, or -1."""
    named, values = np.full(len(steps.values), -1, np.int16), steps.values.reshape(-1)
    codes, found = pd.factorize(values) if values.dtype.kind not in "iuf" else (None, ())
    for name in (name for name in model.transitions.exact if can_name(model, name)):
        if codes is None:
            is_own = values == (pd.to_numeric(name, errors="coerce") if isinstance(name, str) else name)
        else:
            own = Alphabet([name])
            is_own = np.array([*(own.number_of(plain(value)) == 0 for value in found), False])[codes]
        named[is_own.reshape(len(named), -1).any(1)] = model.states.index(name)
    return named


def as_recorded(model: Structure, paths: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """What was drawn on these paths. An exactly timed state emits its name, if that is a symbol, and else nothing."""
    if not model.transitions.exact:
        return numbers
    numbers, symbols = (
        numbers.astype(float),
        None if model.emission.event_dim else model.emission.column_kinds()[0].symbols,
    )
    for name in model.transitions.exact:
        symbol = None if symbols is None else symbols.number_of(name)
        numbers[paths == model.states.index(name)] = np.nan if symbol is None else symbol
    return numbers


def silenced[Model: Structure](model: Model) -> Model:
    """With the emission's parameters fixed in the exactly timed states, where there is nothing to learn of them."""
    transitions = model.transitions
    if not transitions.exact:
        return model
    sites = [model.parameters[site] for name in model.emitted for site in model.links[name].sites()]
    free = [
        site for site in sites if not site.is_fixed and site.dims[:1] == ("state",) and site.support != "covariance"
    ]
    return model.holding({site.name: _silenced(model, site, transitions.is_exact) for site in free}) if free else model


def _silenced(model: Structure, site: Parameter, is_exact: np.ndarray) -> Parameter:
    shape = model.shapes[site.name]
    values = np.full(shape, np.nan) if site.values is None else site.values
    fixed = np.where(is_exact.reshape(-1, *[1] * (len(shape) - 1)), site.keep_fixed(site.ordinary(shape)), np.nan)
    if site.dims[1:] == ("symbol",):  # each emits its own name, and no other state does
        symbols = Alphabet(model.dimensions["symbol"])
        for state in np.flatnonzero(is_exact):
            if (symbol := symbols.number_of(model.states[state])) is not None and np.isnan(values[state, symbol]):
                fixed[:, symbol] = 0.0
                fixed[state] = (np.arange(len(symbols)) == symbol) * (1 - np.nansum(values[state]))
    values = np.where(np.isnan(values), fixed, values)
    found = site.given(np.where(np.isnan(values), None, values).tolist())  # type: ignore[call-overload]
    return found._replace(prior=None if found.is_fixed else site.prior)
