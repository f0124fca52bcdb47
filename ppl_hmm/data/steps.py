"""Data in the one form that everything else reads: all sequences end to end."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.kernels.plan import ROWS, Plan, make_plan

_MOST_REMEMBERED = 2048  # sequences


@dataclass(eq=False)
class Steps:
    values: np.ndarray  # (steps,) or (steps, D), as given: numbers, text or objects
    offsets: np.ndarray  # sequence i is values[offsets[i]:offsets[i + 1]]
    several: bool  # whether the user gave several sequences, if only a list of one
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None  # of each sequence
    names: pd.Index | None = None  # of each sequence
    index: pd.Index | None = None  # of each step
    columns: tuple[Any, ...] | None = None
    times: pd.Index | None = None  # of each step, where `time=` gave them
    frame: pd.DataFrame | None = None  # all the columns of the user's table, covariates too
    rows: np.ndarray | None = None  # each step's row of `frame`, or -1, unless they are in order
    stream: Any = None  # the one column of several that these values are
    time_column: Any = None  # the name of the one that gave the `times`
    gaps: str | None = None  # as `Sequences` was told
    to_come: int = 0  # how many of each sequence's last steps are to be forecast
    continues: bool = False  # whether earlier steps came before these, as in a stream
    headings: dict[str, Any] = field(default_factory=dict)  # of each Series, by its role, for error messages
    _plans: dict[tuple[Any, ...], Plan] = field(default_factory=dict, init=False, repr=False)

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def copies(self) -> np.ndarray:
        """How many times each sequence counts."""
        return np.ones(self.count) if self.weights is None else self.weights

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Each step's sequence, and its place in that sequence."""
        sequence = np.repeat(np.arange(self.count), self.lengths)
        return sequence, np.arange(len(sequence)) - self.offsets[sequence]

    def take(self, rows: np.ndarray) -> "Steps":
        """These rows, under the same offsets. Row -1 is a missing step."""
        labels = None if self.labels is None else _take(self.labels, rows)
        index = None if self.index is None else self.index[rows]
        times = None if self.times is None else self.times[rows]
        sources = rows if self.rows is None else np.where(rows < 0, -1, self.rows[rows])
        return replace(self, values=_take(self.values, rows), labels=labels, index=index, times=times, rows=sources)

    def column(self, name: str) -> pd.Series | None:
        """A column or index level of the user's table, with a row for each step and any index."""
        frame, columns = self.frame, self.columns or ()
        if frame is None:
            return (
                pd.Series(self.values.reshape(len(self.values), -1)[:, columns.index(name)])
                if name in columns
                else None
            )
        if name not in frame.columns and name not in frame.index.names:
            return None
        values = frame[name] if name in frame.columns else pd.Series(frame.index.get_level_values(name))
        if values.ndim > 1:
            raise ValueError(f"data: expected one column named {name!r}, found {values.shape[1]}. Rename the others.")
        if self.rows is None:
            return values
        column = pd.Series(values.array.take(self.rows, allow_fill=True))
        if not (is_gap := self.rows < 0).any():
            return column
        # A step that fills a gap has no row, but what never changes within a sequence, such as its name, holds there.
        by_sequence = column.groupby(self.positions()[0])
        return column.mask(is_gap, by_sequence.ffill()) if by_sequence.nunique().max() <= 1 else column

    def title(self, role: str) -> str:
        """An argument and its column, in words for an error message."""
        return f"{role}, {self._column_of(role)}".removesuffix(", ")

    def _column_of(self, role: str | int) -> str:
        columns, name = self.columns or (), self.headings.get(str(role))
        if isinstance(role, int) and len(columns) > 1:
            name = columns[role]
        elif role in ("data", 0):
            if self.stream is not None:
                return f"column {self.stream!r}, "
            name = columns[0] if len(columns) == 1 else self.headings.get("data")
        return f"column {name!r}, " if isinstance(name, str) else ""

    def where(self, step: int, role: str | int = "data") -> str:
        """A step's place, in words for an error message. `role` is an argument, or an observed column's number."""
        sequence = int(np.searchsorted(self.offsets, step, "right")) - 1
        name = sequence if self.names is None else self.names.tolist()[sequence]
        place = f"{self._column_of(role)}sequence {name!r}, step {step - self.offsets[sequence]}"
        return place if self.index is None else f"{place} (row {self.index[step : step + 1].tolist()[0]!r})"

    def frame_index(self) -> pd.Index:
        if self.index is not None:
            return self.index
        if not self.several:
            return pd.RangeIndex(self.offsets[-1], name="step")
        return pd.MultiIndex.from_arrays(self.positions(), names=["sequence", "step"])

    def plan(self, states: int, *, in_order: bool = False, weighted: bool = False, rows: int = ROWS) -> Plan:
        """How the kernels divide these steps. A `weighted` plan leaves out the sequences of weight zero."""
        if self.count <= _MOST_REMEMBERED and self.weights is None:
            return _plan_of_few(self.offsets.astype(np.int64, copy=False).tobytes(), states, in_order, rows)
        key = (states, in_order, weighted and self.weights is not None, rows)
        if key not in self._plans:
            weights = self.copies if weighted else np.ones(self.count)
            lengths = self.lengths * (weights > 0)
            self._plans[key] = make_plan(self.offsets[:-1], lengths, weights, states, in_order=in_order, rows=rows)
        return self._plans[key]


@lru_cache(maxsize=64)
def _plan_of_few(offsets: bytes, states: int, in_order: bool, rows: int) -> Plan:
    """Data are read anew by each verb, and planning a few sequences takes as long as a pass over them."""
    ends = np.frombuffer(offsets, np.int64)
    return make_plan(ends[:-1], np.diff(ends), np.ones(len(ends) - 1), states, in_order=in_order, rows=rows)


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _take(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return without_values(values[rows], rows < 0)


def without_values(values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    if is_missing.any():
        values = values.astype(float if values.dtype.kind in "iuf" else object)
        values[is_missing] = np.nan
    return values
