"""Check the named tables that a user writes, and number their variables."""

import difflib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import offsets_of
from ppl_hmm.data.symbols import Alphabet

Variables = Mapping[str, int | Iterable[Hashable]]
Factors = Mapping[str, tuple[str | Sequence[str], Any]]

MAX_STATES = 2**20  # of one variable


class Tables(NamedTuple):
    """A product of factors, each a flat log table in C order over numbered variables."""

    states: dict[str, tuple[Hashable, ...]]  # by variable; a variable's number is its place here
    names: list[str]  # of the factors
    scopes: list[tuple[int, ...]]
    start: np.ndarray  # factor f is log_values[start[f] : start[f + 1]]
    log_values: np.ndarray


def read_tables(variables: Variables, factors: Factors, log: bool) -> Tables:
    """Check and flatten the arguments of `FactorGraph`."""
    for argument, value, example in (
        ("variables", variables, "{'rain': ['no', 'yes'], 'wet': 2}"),
        ("factors", factors, "{'prior': (['rain'], [0.8, 0.2])}"),
    ):
        if not isinstance(value, Mapping):
            raise TypeError(f"{argument}: expected a dict by name, such as {example}, got a {type(value).__name__}.")
    states = {name: _read_states(name, given) for name, given in variables.items()}
    numbers = {name: number for number, name in enumerate(states)}
    scopes, arrays = [], []
    for name, factor in factors.items():
        scope, array = _read_factor(name, factor, states)
        scopes.append(tuple([numbers[variable] for variable in scope]))
        arrays.append(array.ravel())

    start, values = offsets_of([len(array) for array in arrays]), np.concatenate([np.empty(0), *arrays])
    legal = values < np.inf if log else (values >= 0) & (values < np.inf)
    if not legal.all():
        position = int(legal.argmin())
        index = int(np.searchsorted(start, position, side="right")) - 1
        shape = [len(states[list(states)[variable]]) for variable in scopes[index]]
        entry = [int(state) for state in np.unravel_index(position - start[index], shape)]
        expected = (
            "a finite logarithm, or -inf for an impossible entry"
            if log
            else "a finite weight of 0 or more. Write 0 for an impossible entry; for logarithms pass log=True"
        )
        raise ValueError(f"factor {list(factors)[index]!r}: entry {entry} is {values[position]}, expected {expected}.")
    with np.errstate(divide="ignore"):
        return Tables(states, _distinct(factors, states), scopes, start, values if log else np.log(values))


def with_evidence(tables: Tables, evidence: Mapping[str, Hashable]) -> Tables:
    """Add a factor for each observed variable: one at the state seen, zero elsewhere."""
    numbers = {name: number for number, name in enumerate(tables.states)}
    names, scopes, rows = [], [], []
    for name, seen in evidence.items():
        if name not in numbers:
            raise ValueError(f"evidence: there is no variable {name!r}. {suggest(name, numbers)}")
        states = tables.states[name]
        seen = as_state(seen)
        if seen not in states:
            raise ValueError(f"evidence: {name!r} has no state {seen!r}. {suggest(seen, states)}")
        names.append(f"{name} = {seen}")
        scopes.append((numbers[name],))
        rows.append([0.0 if state == seen else -np.inf for state in states])
    return Tables(
        tables.states,
        tables.names + _distinct(names, {*tables.states, *tables.names}),
        tables.scopes + scopes,
        np.append(tables.start[:-1], tables.start[-1] + offsets_of([len(row) for row in rows])),
        np.concatenate([tables.log_values, *rows]),
    )


def as_state(value: Any) -> Hashable:
    """Return a number, array or tensor as plain Python that can be compared and hashed."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(as_state, value)) if isinstance(value, list) else value


def suggest(wrong: object, options: Iterable[object]) -> str:
    """Return a sentence that offers the options nearest to a wrong name."""
    shown = [repr(option) for option in options]
    if len(shown) <= 8:
        return f"Use one of: {', '.join(shown) or '(none)'}."
    nearest = difflib.get_close_matches(repr(wrong), shown, n=4, cutoff=0)
    return f"Use one of the {len(shown)}, such as {', '.join(nearest)}."


def _distinct(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Messages are addressed by name, so a factor named after its variable `x` becomes `f(x)`."""
    taken, distinct = set(taken), []
    for name in names:
        while name in taken:
            name = f"f({name})"
        taken.add(name)
        distinct.append(name)
    return distinct


def _read_states(name: str, given: Any) -> tuple[Hashable, ...]:
    states: tuple[Hashable, ...] = ()
    if isinstance(given, int | np.integer):
        if given > MAX_STATES:
            raise ValueError(f"variable {name!r}: expected at most {MAX_STATES:,} states, got {given:,}.")
        states = tuple(range(given))
    elif isinstance(given, Iterable) and not isinstance(given, str | set | frozenset):
        states = tuple(map(as_state, given))
    if not states or len(set(states)) < len(states):
        raise ValueError(
            f"variable {name!r}: expected a positive number of states or a list of distinct names, got {given!r}."
        )
    return states


def _read_factor(name: str, factor: Any, states: Mapping[str, Sequence[Hashable]]) -> tuple[Sequence[str], np.ndarray]:
    try:
        scope, table = factor
        scope = [scope] if isinstance(scope, str) else list(scope)
        repeats = len(set(scope)) < len(scope)
        array = np.asarray(table.detach().cpu() if hasattr(table, "detach") else table, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"factor {name!r}: expected a pair (variable names, table of numbers with rows of one length), "
            f"such as (['a', 'b'], [[0.9, 0.1], [0.2, 0.8]]); reading it gave: {error}"
        ) from None
    for variable in scope:
        if variable not in states:
            raise ValueError(f"factor {name!r}: {variable!r} is not among the variables. {suggest(variable, states)}")
    if repeats:
        raise ValueError(f"factor {name!r}: {scope} repeats a variable. Name it once and give the table's diagonal.")
    shape = tuple([len(states[variable]) for variable in scope])
    if array.shape != shape:
        remedy = "transpose the table" if array.shape[::-1] == shape else "give one entry for each state of each"
        raise ValueError(
            f"factor {name!r}: expected a table of shape {shape}, got {array.shape}. "
            f"Its axes are the variables {scope}, in that order: {remedy}."
        )
    for axis, names in enumerate(table.axes if isinstance(table, pd.Series | pd.DataFrame) else ()):
        if not names.equals(pd.RangeIndex(len(names))):
            places = Alphabet(states[scope[axis]]).places_among(names.tolist(), f"factor {name!r}, along {scope[axis]}")
            array = array.take(places, axis)
    return scope, array
