"""How a stream of an HMM reads what arrives: a value, a row or a block."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import as_array, is_sequence
from ppl_hmm.data.sequences import Sequences
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.future import nothing_for
from ppl_hmm.engine.sources.base import ONE, Source, check_follows, one_sequence
from ppl_hmm.model.hmm import HMM


class Reader(Source):
    def __init__(self, model: HMM, columns: Any) -> None:
        self._model, self._columns, kinds = model, columns, model.emission.column_kinds()
        self._event_dim, self._symbols = (
            model.emission.event_dim,
            None if model.emission.event_dim else kinds[0].symbols,
        )
        self._learned = tuple(kind.name for kind in kinds if kind.name is not None) or (
            (model.column,) if model.column else ()
        )

    def is_block(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._symbols is not None and self._symbols._is_spelt_out(value)
        if isinstance(value, pd.Series):
            return not (self._event_dim or self._is_row(value))
        if self._event_dim and isinstance(value, list | tuple):
            return any(is_sequence(row) or isinstance(row, tuple) for row in value)
        return isinstance(value, Sequences) or (is_sequence(value) and getattr(value, "ndim", 1) > self._event_dim)

    def _is_row(self, value: pd.Series) -> bool:
        """Of a table. Where the model reads no other column, text may also be the index of a block."""
        if not all(isinstance(name, str) for name in value.index):
            return False
        return bool(self._columns or self._model.reads()) or any(name in value.index for name in self._learned)

    def _step(self, value: Any) -> Steps:
        if isinstance(value, dict | pd.Series):
            return self._steps(pd.DataFrame([dict(value)]))
        if self._model.transitions.is_continuous:
            raise ValueError(
                "value: in continuous time it needs its time, so pass a dict, as in "
                f"update({{{(self._model.timing or ['time'])[0]!r}: ..., {(self._learned or ['y'])[0]!r}: ...}})."
            )
        if isinstance(value, float) and not self._event_dim:
            return Steps(np.array([value]), ONE, False)
        if not self._event_dim:
            return Steps(as_array([value], "value"), ONE, False)
        return nothing_for(self._model) if pd.isna(value) is True else Steps(as_array(value, "value")[None], ONE, False)

    def _steps(self, data: Any) -> Steps:
        if isinstance(data, pd.DataFrame):
            time, gaps = self._model.timing or ("time" if self._model.transitions.is_continuous else None, "even")
            timing: Any = {"time": time, "gaps": None if gaps == "even" else gaps}
            columns = self._columns or self._observed_among([name for name in data.columns if name != time])
            is_timed = time is not None and (time in data.columns or time in data.index.names)
            self._refuse_unread_records(data.drop(columns=columns, errors="ignore"))
            data = Sequences(data, columns=columns, **(timing if is_timed else {}))
        check_follows(self.timed, steps := one_sequence(self._model.read(data)), self._model.transitions.is_continuous)
        return steps

    def _refuse_unread_records(self, others: pd.DataFrame) -> None:
        names = [name for name in self._model.transitions.exact if isinstance(name, str)]
        for column in others.columns[others.isin(names).any()] if names else ():
            raise ValueError(
                f"value: the column {column!r} names an exactly timed state, but is not the observed one. Put the name "
                f"there, or pass Sequences(frame, columns=..., time=..., labels={column!r})."
            )

    def _observed_among(self, given: list[Any]) -> list[Any]:
        learned = [name for name in given if str(name) in map(str, self._learned)]
        if learned and len(learned) == len(self._learned):
            return learned
        covariates = {name for name, lag in self._model.reads() if not lag}
        others = [name for name in given if name not in covariates]
        if self._event_dim:
            return others  # the emission checks them itself
        if self._learned:
            raise ValueError(
                f"value: the model was learned on the column {self._learned[0]!r}, got {given}. Give it, as None "
                "if it is missing, or name another with Stream(columns=...)."
            )
        if len(others) != 1:
            raise ValueError(f"value: any of {others} could be the observation. Name it with Stream(columns=...).")
        return others
