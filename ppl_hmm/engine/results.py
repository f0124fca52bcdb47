"""What the exact verbs return. Several sequences lie end to end, and `result[i]` or `result[name]` is one's."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_hmm.data.joint_states import names_sites
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet, plain


def checked_sequence(key: Any, count: int, names: pd.Index | None = None) -> int:
    """A sequence's number, from that or from its name. A name that could be a number is given as text."""
    is_number = isinstance(key, int | np.integer)
    if is_number and -count <= key < count:
        if names is not None and names.dtype.kind in "iuf" and key in names and names[key] != key:
            warnings.warn(
                f"[{key}] is the sequence in that place, named {plain(names[key])!r}, and not the one named {key}. "
                f"For that one, write [{str(key)!r}]. To go by place, iterate or use list(result)[{key}].",
                stacklevel=3,
            )
        return int(key % count)
    if names is not None and not isinstance(key, slice):
        known = [plain(name) for name in names]
        is_unclear = is_number and any(type(name) is int and -count <= name < count for name in known)
        for own, wanted in ((known, plain(key)), (list(map(str, known)), str(plain(key)))):
            if wanted in own and not is_unclear:
                return own.index(wanted)
        if not is_number:
            raise KeyError(f"No sequence is named {key!r:.60}. Their names are {known!r:.200}.")
    if not is_number:
        raise TypeError(
            f"Expected a sequence's number, or its name from Sequences(by=), got {key!r:.60}. "
            "Steps are in the result's arrays and in to_frame()."
        )
    remedy = "Steps are in the result's arrays." if names is None else f"For a name, write it as text: [{str(key)!r}]."
    raise IndexError(f"There are {count} sequence(s), so none numbered {key}. {remedy}")


@dataclass(frozen=True, eq=False)
class _BySequence:
    _steps: Steps = field(repr=False)
    _names: Alphabet = field(repr=False)

    def __len__(self) -> int:
        return self._steps.count

    def __iter__(self) -> Iterator[Self]:
        return map(self._at, range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        return self._at(checked_sequence(key, len(self), self._steps.names))

    def _at(self, number: int) -> Self:
        rows, index = slice(*self._steps.offsets[number : number + 2]), self._steps.index
        steps = Steps(
            self._steps.values[rows],
            np.array([0, rows.stop - rows.start]),
            False,
            index=None if index is None else index[rows],
            columns=self._steps.columns,
        )
        return replace(self, _steps=steps, **self._part(number, rows))

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def lengths(self) -> np.ndarray:
        return self._steps.lengths


@dataclass(frozen=True, eq=False)
class Probabilities(_BySequence):
    probs: np.ndarray  # (steps, K)

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        return {"probs": self.probs[rows]}

    def to_frame(self) -> pd.DataFrame:
        """A column for each state, under the data's own index."""
        if names_sites(self._names, self._steps.index):
            return self._names.probs_by_site(self.probs, self._steps.frame_index())
        return pd.DataFrame(
            self.probs, self._steps.frame_index(), pd.Index(list(self._names), name="state", tupleize_cols=False)
        )


@dataclass(frozen=True, eq=False)
class _States(_BySequence):
    path: np.ndarray  # the states' numbers

    @cached_property
    def states(self) -> np.ndarray:
        """The states' names."""
        return self._names.array[self.path]

    def to_frame(self) -> pd.DataFrame:
        """The state at each step, under the data's own index."""
        if names_sites(self._names, self._steps.index):
            return self._names.path_by_site(self.path, self._steps.frame_index())
        return pd.DataFrame({"state": self.states}, self._steps.frame_index())


@dataclass(frozen=True, eq=False)
class Path(_States):
    log_prob: float  # of the path and the data together
    _log_probs: np.ndarray = field(repr=False)

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        return {
            "path": self.path[rows],
            "log_prob": float(self._log_probs[number]),
            "_log_probs": self._log_probs[number : number + 1],
        }


@dataclass(frozen=True, eq=False)
class Simulated(_States):
    observations: np.ndarray
    params: dict[str, Any]  # given or drawn

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        return {"path": self.path[rows], "observations": self.observations[rows]}

    def to_frame(self) -> pd.DataFrame:
        """The state and the observation at each step."""
        columns = self.observations.reshape(len(self.path), -1).T
        names = (
            ["observation"]
            if self.observations.ndim == 1
            else self._steps.columns or [f"observation_{d}" for d in range(len(columns))]
        )
        frame = pd.DataFrame({"state": self.states}, self._steps.frame_index())
        for name, column in zip(names, columns):
            frame[name] = column
        return frame
