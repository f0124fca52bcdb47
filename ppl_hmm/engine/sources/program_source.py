"""A stream of a program."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.containers import as_array
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import check_dates_in_order
from ppl_hmm.engine.bound_program import BoundProgram
from ppl_hmm.engine.future import Horizon
from ppl_hmm.engine.params import Draws
from ppl_hmm.engine.programs.declared import changes_by_step
from ppl_hmm.engine.sources.base import ONE, Block, Source, check_follows, one_sequence, seen
from ppl_hmm.model.parameters import Params

_PROBED_STEPS = 64  # every block starts at t = 0, so a loop's later branches must be sought


class ProgramSource(Source):
    """Runs the program on each block, as a tensor. It must treat every step alike."""

    def __init__(self, program: Any, values: Params | Draws, columns: Any, chain: str | None) -> None:
        self._program, self.values, self._chain = program, values, chain

    def is_block(self, value: Any) -> bool:
        if self.context is not None:
            return _dimensions(value) >= self.context.ndim
        if _dimensions(value) != 1:
            return _dimensions(value) > 1
        try:  # the first row of values is one step, if the program's emission takes it as that
            return self._bound_to(_numbers(value)[None].repeat(3, 0)).steps.values.ndim == 1
        except (ValueError, RuntimeError, IndexError):
            return True

    def one(self, value: Any) -> Block:
        is_gap = self.context is not None and pd.isna(value) is True
        return next(self.blocks(np.full(self.context.shape, np.nan) if is_gap else [value]))

    def blocks(self, data: Any) -> Iterator[Block]:
        values = _numbers(data)
        padded = np.concatenate([values[:1], values[:1], values])  # so that even one step shows whether steps differ
        if (last := self.context) is not None and (last.shape[1:], last.dtype) == (values.shape[1:], values.dtype):
            padded[1:2] = np.where(pd.isna(last), values[:1], last)  # and whether a loop reads the step before
        (bound := self._bound_to(padded)).require_distributions("Stream")
        batches = list(bound.batches())
        probe = bound.probed(None, _PROBED_STEPS)[0] if last is None else bound
        if changes_by_step(probe.declaration()) or len(one_sequence(bound.steps).values) != len(padded):
            raise ValueError(
                "model: a stream needs a program that takes the observations alone and treats every step alike, but "
                "this one's moves or emissions change by step. Use an HMM with a Formula, or ph.filter on all the data."
            )
        index = data.index if isinstance(data, pd.Series | pd.DataFrame) else None
        steps = Steps(values, len(values) * ONE, False, index=index)
        check_dates_in_order(steps)
        check_follows(self.timed, steps)
        yield self._block_of(batches, 2, values[-1:].copy())._replace(steps=None if index is None else steps)

    def _bound_to(self, values: np.ndarray) -> BoundProgram:
        return BoundProgram(self._program, torch.from_numpy(values), self.values, self._chain)

    def ahead(self, horizon: Horizon) -> BoundProgram:
        horizon.check_suits(is_continuous=False)
        if horizon.future is not None:
            raise ValueError("future: a program in a stream has no covariates. Give only steps.")
        return self._bound_to(seen(self.context).repeat(3, 0))


def _dimensions(value: Any) -> int:
    """As `np.ndim`, which would read all of a list."""
    return 1 + _dimensions(value[0]) if isinstance(value, list) and value else np.ndim(value)


def _numbers(values: Any) -> np.ndarray:
    array = as_array(values, "value")
    return np.where(pd.isna(array), np.nan, array).astype(float) if array.dtype == object else array
