"""The columns that a formula reads, lagged ones included."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import is_blank
from ppl_hmm.kernels.jit import kernel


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

    def observation_named(self, name: str, lag: int) -> np.ndarray | None:
        """A lone observed column also answers to y, and one that has no name to whatever is lagged."""
        if name in self.observed:
            return self.observed[name]
        if lag and len(self.observed) == 1 and (name == "y" or None in self.observed) and self.column(name) is None:
            return next(iter(self.observed.values()))
        return None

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
            values = observed[sources]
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
        return column[sources], exists

    def check_given(self, argument: str, name: str, values: Any, sources: np.ndarray) -> None:
        for source in sources[~_is_given(np.asarray(values))][:1]:
            raise ValueError(
                f"{argument}, {self.where(source)}: the covariate {name!r} is missing. Only observations "
                "may be missing: fill it in, or end the sequence there."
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
