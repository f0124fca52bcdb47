"""Sequences: data with lengths, labels, weights, groups or times."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import AmbiguousShape, as_array, is_sequence, read_values, without_unnamed
from ppl_hmm.data.covariates import distinct_rows
from ppl_hmm.data.dates import read_times
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import Alphabet, is_blank, refuse_near_duplicates
from ppl_hmm.data.times import in_time_order

Data = Any


class Sequences:
    """One sequence or several, with what else is known of them.

    - `values`: anything that a verb takes as data, or a DataFrame with a row for each step.
    - `lengths`: of sequences that lie end to end in `values`, or in the rows of a padded array.
    - `labels`: the true state at each step, by name or number, and a missing value where it is unknown.
    - `weights`: how many times each sequence counts.
    - `columns`: the frame's observed column or columns; by default, all that have no other role. A `Formula` reads
      its covariates from any of the others.
    - `by`: the sequence that each row belongs to. Sequences keep the order in which they first appear.
    - `time`: orders the rows. Spacing must be even, unless `gaps` is "missing" (fill them) or "ignore".

    With a DataFrame, `labels`, `weights`, `by` and `time` name columns.

    >>> frame = pd.DataFrame({"id": ["a", "b", "a"], "day": [2, 1, 1], "y": [0.5, 0.1, 0.9]})
    >>> Sequences(frame, columns="y", by="id", time="day")
    Sequences(2 sequences, 3 steps)
    """

    def __init__(
        self,
        values: Data,
        *,
        lengths: Any = None,
        labels: Any = None,
        weights: Any = None,
        columns: Any = None,
        by: Any = None,
        time: Any = None,
        gaps: Literal["missing", "ignore"] | None = None,
    ) -> None:
        if gaps not in (None, "missing", "ignore") or (gaps and time is None):
            raise ValueError(f'gaps: expected "missing" or "ignore", together with time=, got {gaps!r}.')
        if by is not None and lengths is not None:
            raise ValueError("by and lengths both divide the data into sequences. Give only one of them.")
        roles = {"labels": labels, "weights": weights, "by": by, "time": time}
        self._weight_by_row = isinstance(values, pd.DataFrame) and isinstance(weights, str)
        self._frame = values.copy(deep=False) if isinstance(values, pd.DataFrame) else None
        if isinstance(values, pd.DataFrame):
            values, roles = _split_frame(values, columns, roles)
        elif columns is not None or any(isinstance(roles[role], str) for role in ("weights", "by", "time")):
            raise TypeError(f"Column names need a DataFrame, but the values are a {type(values).__name__}.")
        self._values = list(values) if hasattr(values, "__next__") else values
        self._lengths, self._roles, self._gaps = lengths, roles, gaps
        self._read: dict[int, Steps] = {}
        # Only the emission can tell rows from short sequences, so complain now only if neither reading works.
        try:
            self.read(0)
        except AmbiguousShape:
            try:
                self.read(1)
            except ValueError as error:
                if not isinstance(values, pd.DataFrame):
                    error.add_note("Each row was read as a step. If each is a sequence, pass list(values).")
                raise
        except ValueError:
            with suppress(TypeError, ValueError):
                self.read(1)
            if not self._read:
                raise

    def read(self, event_dim: int) -> Steps:
        """The steps, for an emission whose values have `event_dim` dimensions."""
        if event_dim not in self._read:
            self._read[event_dim] = self._arranged(read_values(self._values, self._lengths, event_dim))
        return self._read[event_dim]

    def _arranged(self, steps: Steps) -> Steps:
        labels, weights, by, time = self._roles.values()
        steps.frame = self._frame if self._frame is not None and len(self._frame) == len(steps.values) else None
        if labels is not None:
            steps.labels = one_a_step("labels", labels, steps)
        keys = {role: _key(role, given, steps) for role, given in (("time", time), ("by", by)) if given is not None}
        steps.time_column = getattr(time, "name", None)
        steps, rows = _grouped(steps, keys) if keys else (steps, slice(None))
        if self._weight_by_row:
            weights = _weights_from_rows(as_array(weights)[rows], steps)
        elif isinstance(weights, pd.Series | Mapping):
            weights = _weights_by_name(weights, steps)
        if weights is not None:
            steps.weights = _checked_weights(
                as_array([weights] if np.ndim(weights) == 0 else weights, "weights"), steps
            )
        if time is None:
            return steps
        codes, used = pd.factorize(keys["time"].codes[rows])
        return in_time_order(steps, read_times(keys["time"].found[used])[codes], self._gaps)

    def __len__(self) -> int:
        return next(iter(self._read.values())).count

    def __repr__(self) -> str:
        return f"Sequences({len(self)} sequences, {len(next(iter(self._read.values())).values)} steps)"


def read(data: Data, event_dim: int, lengths: Any = None) -> Steps:
    """Any data that a verb takes."""
    if not isinstance(data, Sequences):
        steps = read_values(without_unnamed(data) if isinstance(data, pd.DataFrame) else data, lengths, event_dim)
    elif lengths is None:
        steps = data.read(event_dim)
    else:
        raise ValueError("lengths: these data are Sequences already. Give the lengths to Sequences(...) instead.")
    if len(steps.values) == 0:
        raise ValueError("data: expected at least one step, but they are empty.")
    return steps


def one_a_step(argument: str, given: Any, steps: Steps) -> np.ndarray:
    """Read something with an entry for each step: end to end, padded, or a list with None for a whole sequence."""
    lengths = steps.lengths
    if isinstance(given, pd.Series):
        given = _aligned(given, steps.index)
    is_by_sequence = steps.several and isinstance(given, list | tuple) and len(given) == steps.count
    if is_by_sequence and (steps.count != len(steps.values) or any(map(is_sequence, given))):
        given = [
            [None] * length if part is None else list(part) if isinstance(part, str | tuple) else part
            for part, length in zip(given, lengths)
        ]
    is_padded = getattr(given, "ndim", 1) == 2 and given.shape[1] > 1
    found = read_values(given, lengths if is_padded else None, 0, argument)
    if len(found.values) != len(steps.values) or (found.several and not np.array_equal(found.lengths, lengths)):
        raise ValueError(
            f"{argument}: expected an entry for each step, in lengths {_brief(lengths)}, got {_brief(found.lengths)}. "
            "Use None where there is none."
        )
    return found.values


def _aligned(given: pd.Series, index: pd.Index | None) -> pd.Series:
    """A Series that has the same rows in another order is matched by its index, as pandas would."""
    if index is None or len(given) != len(index) or given.index.equals(index):
        return given
    if index.is_unique and given.index.is_unique and (places := given.index.get_indexer(index)).min() >= 0:
        return given.iloc[places]
    return given


def _brief(lengths: np.ndarray) -> str:
    return np.array2string(lengths, threshold=12, separator=", ")


def _split_frame(frame: pd.DataFrame, columns: Any, roles: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The observed columns, and each role's values."""

    def column(argument: str, name: Any) -> pd.Series:
        if name not in frame.columns and name in frame.index.names:
            return frame.index.get_level_values(name).to_series(index=frame.index)
        if (found := list(frame.columns).count(name)) != 1:
            raise ValueError(
                f"{argument}: expected one column named {name!r}, found {found} among {list(frame.columns)}."
            )
        return frame[name]

    taken: list[Any] = []
    values, headings = dict(roles), {name for name in frame.columns if isinstance(name, str)}
    for role, given in roles.items():
        if isinstance(given, str) or (isinstance(given, int) and role != "weights"):
            taken, values[role] = [*taken, given], column(role, given)
        elif role == "by" and isinstance(given, list) and (len(given) != len(frame) or set(given) <= headings):
            taken, values[role] = [*taken, *given], _joint_key([column(role, name) for name in given])
    if columns is None:
        columns = without_unnamed(frame, taken).columns.drop(taken, errors="ignore")
    names = list(columns) if isinstance(columns, list | tuple | pd.Index) else [columns]
    if not names:
        raise ValueError("columns: the frame has no column left to observe. Name one with columns=.")
    return pd.DataFrame({name: column("columns", name).array for name in names}, frame.index), values


class _Key(NamedTuple):
    """A column of names or times, which are then read once each however often they repeat."""

    codes: np.ndarray  # each step's place among those `found`, or -1 where it is blank
    found: pd.Index


def _key(role: str, given: Any, steps: Steps) -> _Key:
    if isinstance(given, _Key):
        return given
    if isinstance(given, pd.Series) and given.dtype != object and len(given) == len(steps.values):
        return _coded(_aligned(given, steps.index))
    return _coded(one_a_step(role, given, steps))


def _coded(values: pd.Series | np.ndarray) -> _Key:
    codes, found = pd.factorize(values)
    if found.dtype.kind in "mM":
        return _Key(codes, pd.Index(found))
    is_kept = np.append(~is_blank(found := as_array(found)), False)
    return _Key(
        codes if is_kept[:-1].all() else np.where(is_kept[codes], codes, -1), pd.Index(found, tupleize_cols=False)
    )


def _joint_key(columns: list[pd.Series]) -> _Key:
    keys = [_coded(column) for column in columns]
    for column, key in zip(columns, keys):
        _refuse_near_duplicates(f"by, column {column.name!r}", key.found[np.unique(key.codes[key.codes >= 0])])
    if not len(columns[0]):
        return keys[0]
    rows, codes = distinct_rows([key.codes for key in keys], len(columns[0]))
    names = pd.MultiIndex.from_arrays([column.iloc[rows] for column in columns]).to_flat_index()
    return _Key(np.where(np.any([key.codes < 0 for key in keys], 0), -1, codes), names)


def _refuse_near_duplicates(argument: str, names: pd.Index) -> None:
    if names.dtype.kind == "O" and not isinstance(next(iter(names), None), tuple):
        refuse_near_duplicates(argument, names.tolist(), "To keep them apart, give them different names")


def _grouped(steps: Steps, keys: dict[str, _Key]) -> tuple[Steps, Any]:
    """Gather each sequence's rows and drop the empty ones. Also return which rows those are, in their new order."""
    kept = np.ones(len(steps.values), bool)
    for role, key in keys.items():
        lacking = np.flatnonzero(key.codes < 0)
        for step in lacking[~is_blank(steps.values[lacking]).all(tuple(range(1, steps.values.ndim)))][:1]:
            raise ValueError(
                f"{role}: {steps.where(int(step))} has an observation but no {role!r} "
                "value. Fill it in, or drop the row."
            )
        kept[lacking] = False
    rows, names = np.flatnonzero(kept), steps.names
    if "by" in keys:
        sequence, used = pd.factorize(keys["by"].codes[rows])
        _refuse_near_duplicates("by", names := keys["by"].found[used].rename(None))
        rows, lengths = rows[np.argsort(sequence, kind="stable")], np.bincount(sequence)
    else:
        lengths = np.bincount(steps.positions()[0][rows], minlength=steps.count)
    return replace(
        steps.take(rows), offsets=offsets_of(lengths), several=steps.several or "by" in keys, names=names
    ), rows


def _checked_weights(given: np.ndarray, steps: Steps) -> np.ndarray:
    if given.shape != (steps.count,):
        raise ValueError(f"weights: expected one for each of the {steps.count} sequences, got shape {given.shape}.")
    weights = as_numbers(given, "weights", lambda number: f"sequence {number}").copy()
    if not (weights >= 0).all() or not weights.any():
        number = int(np.argmin(weights >= 0))
        raise ValueError(
            f"weights, sequence {number}: expected numbers of 0 or more, not all 0, got {weights[number]}."
        )
    return weights


def _weights_by_name(given: pd.Series | Mapping[Any, Any], steps: Steps) -> np.ndarray:
    given = given if isinstance(given, pd.Series) else pd.Series(dict(given))
    is_unnamed = given.index.equals(pd.RangeIndex(len(given)))
    if steps.names is None or (is_unnamed and set(steps.names) != set(given.index)):
        return as_array(given)
    return as_array(given)[Alphabet(steps.names.tolist()).places_among(given.index.tolist(), "weights")]


def _weights_from_rows(given: np.ndarray, steps: Steps) -> np.ndarray:
    by_sequence = pd.Series(as_numbers(given, "weights", steps.where)).groupby(steps.positions()[0])
    least, most = by_sequence.min(), by_sequence.max()
    for number in least.index[least < most]:
        raise ValueError(
            f"weights: a weight belongs to a whole sequence, but from {steps.where(steps.offsets[number])} on they "
            f"run from {least[number]} to {most[number]}. Name the sequences with by=, and give each one weight."
        )
    return least.reindex(range(steps.count), fill_value=0.0).to_numpy()
