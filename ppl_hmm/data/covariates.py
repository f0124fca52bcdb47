"""The columns that a formula reads, lagged ones included."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import is_blank


class Covariates:
    """`observed` holds the observations by column name. They may be filled in later, as a simulation goes on."""

    def __init__(self, steps: Steps, observed: dict[Any, np.ndarray]) -> None:
        self.steps, self.observed = steps, observed
        self.sequence, self.position = steps.positions()
        self.names, self.count = steps.names, steps.count
        self._found: dict[str, pd.Series | None] = {}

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

    def _column(self, name: str) -> pd.Series | None:
        if name not in self._found:
            found = self.steps.column(name)
            self._found[name] = self._sequence_names() if found is None and name == "sequence" else found
        return self._found[name]

    def observation_named(self, name: str, lag: int) -> np.ndarray | None:
        """A lone observed column also answers to y, and one that has no name to whatever is lagged."""
        if name in self.observed:
            return self.observed[name]
        if lag and len(self.observed) == 1 and (name == "y" or None in self.observed) and self._column(name) is None:
            return next(iter(self.observed.values()))
        return None

    def read(self, argument: str, name: str, lag: int, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        """The values `lag` steps before these rows, and which of them exist."""
        exists = self.position[rows] >= lag
        sources = np.where(exists, rows - lag, rows)
        if (observed := self.observation_named(name, lag)) is not None:
            if not lag:
                raise ValueError(
                    f"{argument}: {name!r} is observed, so it cannot be its own covariate. Write lag({name}), "
                    "or say which columns are observed with Sequences(frame, columns=...)."
                )
            return observed[sources], exists & ~is_blank(observed[sources])
        if (column := self._column(name)) is None:
            frame = self.steps.frame
            known = list(self.steps.columns or ()) if frame is None else list(frame.columns)
            raise ValueError(
                f"{argument}: the formula reads the column {name!r}, but the data have {known or 'no columns'}. "
                "Pass Sequences(frame, columns=...) with that column in the frame."
            )
        values = column.array[sources]
        for source in sources[exists & is_blank(np.asarray(values))][:1]:
            raise ValueError(
                f"{argument}, {self.where(source)}: the covariate {name!r} is missing. Only observations "
                "may be missing: fill it in, or end the sequence there."
            )
        return values, exists


def distinct_rows(columns: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """A step that stands for each distinct row of these arrays (steps, ...), and each step's place among those."""
    codes = np.zeros(count, np.int64)
    for column in (column for array in columns for column in array.reshape(count, -1).T):
        places, found = pd.factorize(column, use_na_sentinel=False)
        codes, found = pd.factorize(codes * len(found) + places)
        if len(found) == count:
            break
    rows = np.zeros(codes.max() + 1, np.int64)
    rows[codes] = np.arange(count)
    return rows, codes
