"""The columns that a formula reads, lagged ones included."""

import copy
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import is_blank, plain, refuse_near_duplicates
from ppl_hmm.kernels.jit import kernel

_SHORT_WAIT = 12  # steps before a covariate begins, which lags and differences explain


class Covariates:
    """`observed` holds the observations by column name. They may be filled in later, as a simulation goes on."""

    def __init__(self, steps: Steps, observed: dict[Any, np.ndarray]) -> None:
        self.steps, self.observed = steps, observed
        if steps.count > 1:
            self.sequence, self.position = steps.positions()
        else:
            self.sequence, self.position = np.zeros(len(steps.values), np.int64), np.arange(len(steps.values))
        self.names, self.count = steps.names, steps.count
        self._found: dict[str, Any] = {}
        self._members: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def unnamed(self) -> int:
        """How many sequences are known only by their position."""
        return self.count if self.names is None and self.steps.column("sequence") is None else 0

    def where(self, step: Any) -> str:
        return self.steps.where(int(step), "covariate")

    def _sequence_names(self) -> pd.Series:
        if self.names is None:
            return pd.Series(self.sequence)
        names = self.names.map(str) if self.names.dtype == object else self.names  # several columns give tuples
        return pd.Series(names[self.sequence])

    def column(self, name: str) -> Any:
        """An array, of NumPy's if that can hold it; or None."""
        if name not in self._found:
            found: Any = self.steps.column(name)
            if found is None and name == "sequence":
                found = self._sequence_names()
            if found is not None:
                is_numeric = isinstance(found.dtype, np.dtype) and found.dtype.kind in "biuf"
                found = found.to_numpy() if is_numeric else found.array
            self._found[name] = found
        return self._found[name]

    def members(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each step's place among a column's distinct values, or -1 where it has none; and those values as text."""
        if name not in self._members:
            column = np.asarray(self.column(name))
            codes, found = pd.factorize(
                column if column.dtype != object else np.where(is_blank(column), np.nan, column)
            )
            refuse_near_duplicates(f"data, column {name!r}", found.tolist())
            self._members[name] = codes, np.array([str(plain(value)) for value in found], object)
        return self._members[name]

    def observation_named(self, name: str, lag: int) -> list[np.ndarray] | None:
        """The observed columns behind a name. If no column is y, they all are; and a lone unnamed one is any lag."""
        if name in self.observed:
            return [self.observed[name]]
        if lag and self.observed and (name == "y" or None in self.observed) and self.column(name) is None:
            return list(self.observed.values())
        return None

    @property
    def observed_names(self) -> list[str]:
        """An array's columns are y[0], y[1] and so on."""
        return [name if isinstance(name, str) else f"y[{name}]" for name in self.observed]

    def under(self, argument: str, names: list[str]) -> Self:
        """With its observations under the names that a formula was learned on: matched if they can be, or in order."""
        if len(names) != len(self.observed):
            raise ValueError(
                f"{argument}: its formula was learned on lags of the columns {names!r:.200}, but the data have "
                f"{self.observed_names!r:.200}. Pass the same columns."
            )
        other, own = copy.copy(self), self.observed_names
        other.observed = dict(zip(own if set(own) == set(names) else names, self.observed.values()))
        return other

    def read(self, argument: str, name: str, lag: int, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        """The values `lag` steps before these rows, and which of them exist."""
        exists = self.position[rows] >= lag
        sources = rows - lag * exists if lag else rows
        if (observed := self.observation_named(name, lag)) is not None:
            if not lag:
                raise ValueError(
                    f"{argument}: {name!r} is observed, so it cannot be its own covariate. Write lag({name}), "
                    "or say which columns are observed with Sequences(frame, columns=...)."
                )
            values = observed[0][sources]
            if values.dtype == object and set(map(type, values)) in ({float}, {int}):  # which pandas is slow to find
                values = np.array(values.tolist())
            return values, exists & _is_given(values)
        if (column := self.column(name)) is None:
            frame = self.steps.frame
            known = list(self.steps.columns or ()) if frame is None else list(frame.columns)
            raise ValueError(
                f"{argument}: the formula reads the column {name!r}, but the data have {known or 'no columns'}. "
                "Pass Sequences(frame, columns=...) with that column in the frame."
            )
        values = column[sources]
        if not (is_given := _is_given(np.asarray(values))).all():
            exists &= is_given | ~self._is_yet_to_begin(name, column)[sources]
        return values, exists

    def _is_yet_to_begin(self, name: str, column: Any) -> np.ndarray:
        """The steps before a covariate's first value in their sequence, as `shift` and `diff` leave them."""
        given, lengths = np.flatnonzero(_is_given(np.asarray(column))), self.steps.lengths
        begun, firsts = np.unique(self.sequence[given], return_index=True)
        delays = self.position[given[firsts]]
        # A short sequence may end before it begins. One that outlasts the usual delay simply lacks it.
        waits = np.where(lengths <= (np.median(delays) if len(given) else _SHORT_WAIT), lengths, 0)
        waits[begun] = delays
        is_long = waits.max() > _SHORT_WAIT and waits.sum() > 0.05 * len(column)
        if is_long or (waits.max() > 1 and not len(given) and not self.steps.continues):
            warnings.warn(
                f"data: the covariate {name!r} has no value yet at {waits.sum():,} of the {len(column):,} steps, so "
                "their observations are conditioned on and tell nothing. Fill it in, or drop those rows.",
                stacklevel=2,
            )
        return self.position < waits[self.sequence]

    def check_given(self, argument: str, name: str, values: Any, sources: np.ndarray) -> None:
        for source in sources[~_is_given(np.asarray(values))][:1]:
            raise ValueError(
                f"{argument}, {self.where(source)}: the covariate {name!r} is missing. It may be so only "
                "before its first value in a sequence: fill it in, or end the sequence there."
            )


def _is_given(values: np.ndarray) -> np.ndarray:
    return values == values if values.dtype.kind in "biuf" else ~is_blank(values)


def distinct_rows(columns: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """A step that stands for each distinct row of these arrays (steps, ...), and each step's place among those."""
    words = [(a.astype(float).view(np.int64) if a.dtype.kind == "f" else a).reshape(count, -1) for a in columns]
    return _distinct_rows(np.ascontiguousarray(np.concatenate(words, 1, dtype=np.int64)))


@kernel
def _distinct_rows(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By a hash table, in order of first appearance."""
    count, bits, found = len(words), 4, 0
    while 1 << bits < 2 * count:
        bits += 1
    table, rows, codes = np.zeros(1 << bits, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    for row in range(count):
        mixed = 0
        for column in range(words.shape[1]):
            mixed = (mixed ^ words[row, column]) * 0x2545F4914F6CDD1D
            mixed ^= (mixed >> 32) & 0xFFFFFFFF
        slot, is_same = (mixed * 0x2545F4914F6CDD1D) >> (64 - bits), False
        while not is_same:
            slot = (slot + 1) & (len(table) - 1)
            if not table[slot]:
                rows[found], table[slot], found = row, found + 1, found + 1
            codes[row], is_same = table[slot] - 1, True
            for column in range(words.shape[1]):
                is_same &= words[row, column] == words[rows[codes[row]], column]
    return rows[:found], codes
