"""Sequences: data with lengths, labels, weights, groups or times."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import pandas as pd

from ppl_hmm.data.containers import AmbiguousShape, Columns, as_array, read_values, without_unnamed
from ppl_hmm.data.dates import read_times
from ppl_hmm.data.keys import grouped, joint_key, key_of, one_a_step
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import at_their_times, check_dates_in_order, in_time_order, on_a_grid
from ppl_hmm.data.weights import read_weights, weights_from_rows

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
    - `time`: orders the rows. In discrete time they must be evenly spaced, unless `gaps` is "missing" (fill them) or
      "ignore".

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
        self._values = list(values) if isinstance(values, Iterator) else values
        self._lengths, self._roles, self._gaps = lengths, roles, gaps
        self._read: dict[int, Steps] = {}
        self._on_grid: dict[int, Steps] = {}
        # Only the emission can tell rows from short sequences, so complain now only if neither reading works.
        try:
            self.read(0, gaps is None)
        except AmbiguousShape:
            try:
                self.read(1, gaps is None)
            except ValueError as error:
                if self._frame is None:
                    error.add_note("Each row was read as a step. If each is a sequence, pass list(values).")
                raise
        except ValueError:
            with suppress(TypeError, ValueError):
                self.read(1, gaps is None)
            if not (self._on_grid if gaps else self._read):
                raise

    def read(self, event_dim: int, at_any_times: bool = False) -> Steps:
        """The steps, for an emission whose values have `event_dim` dimensions."""
        if event_dim not in self._read:
            self._read[event_dim] = self._arranged(read_values(self._values, self._lengths, event_dim))
        if (steps := self._read[event_dim]).times is None or at_any_times:
            return steps
        if event_dim not in self._on_grid:
            self._on_grid[event_dim] = on_a_grid(steps)
        return self._on_grid[event_dim]

    def _arranged(self, steps: Steps) -> Steps:
        labels, weights, by, time = self._roles.values()
        steps.frame = self._frame if self._frame is not None and len(self._frame) == len(steps.values) else None
        if labels is not None:
            steps.labels = one_a_step("labels", labels, steps)
        keys = {role: key_of(role, given, steps) for role, given in (("time", time), ("by", by)) if given is not None}
        steps.headings |= {role: getattr(given, "name", None) for role, given in self._roles.items()}
        steps.time_column, steps.gaps = steps.headings["time"], self._gaps
        steps, rows = grouped(steps, keys) if keys else (steps, slice(None))
        if self._weight_by_row:
            weights = weights_from_rows(as_array(weights)[rows], steps)
        if weights is not None:
            steps.weights = read_weights(weights, steps)
        if time is None:
            check_dates_in_order(steps)
            return steps
        codes, used = pd.factorize(keys["time"].codes[rows])
        return in_time_order(steps, read_times(keys["time"].found[used], steps.title("time"))[codes])

    def __len__(self) -> int:
        return next(iter(self._read.values())).count

    def __repr__(self) -> str:
        return (
            f"Sequences({len(self)} sequences, {len(next(iter((self._on_grid or self._read).values())).values)} steps)"
        )


def read(data: Data, event_dim: int, lengths: Any = None, *, is_continuous: bool = False) -> Steps:
    """Any data that a verb takes."""
    if not isinstance(data, Sequences):
        steps = read_values(without_unnamed(data) if isinstance(data, pd.DataFrame) else data, lengths, event_dim)
        check_dates_in_order(steps)
    elif lengths is None:
        steps = data.read(event_dim, is_continuous)
    else:
        raise ValueError("lengths: these data are Sequences already. Give the lengths to Sequences(...) instead.")
    if len(steps.values) == 0:
        raise ValueError("data: expected at least one step, but they are empty.")
    return at_their_times(steps) if is_continuous else steps


def _split_frame(frame: pd.DataFrame, columns: Any, roles: dict[str, Any]) -> tuple[Columns, dict[str, Any]]:
    """The observed columns, and each role's values."""

    def column(argument: str, name: Any) -> pd.Series:
        if name in frame.columns:
            if isinstance(found := frame[name], pd.Series):
                return found
        elif name in frame.index.names:
            return frame.index.get_level_values(name).to_series(index=frame.index)
        present = frame.columns.tolist()
        raise ValueError(
            f"{argument}: expected one column named {name!r}, found {present.count(name)} among {present}."
        )

    def are_headings(names: list[Any]) -> bool:
        return len(names) != len(frame) or all(isinstance(name, str) and name in frame.columns for name in names)

    taken: list[Any] = []
    values = dict(roles)
    for role, given in roles.items():
        if isinstance(given, str) or (isinstance(given, int) and role != "weights"):
            taken, values[role] = [*taken, given], column(role, given)
        elif role == "by" and isinstance(given, list) and are_headings(given):
            taken, values[role] = [*taken, *given], joint_key([column(role, name) for name in given])
    if columns is None:
        columns = without_unnamed(frame, taken).columns.drop(taken, errors="ignore")
    names = list(dict.fromkeys(columns)) if isinstance(columns, list | tuple | pd.Index) else [columns]
    if not names:
        raise ValueError("columns: the frame has no column left to observe. Name one with columns=.")
    return Columns(tuple(names), [column("columns", name) for name in names]), values
