"""A stream of a program."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_hmm.data.containers import as_array
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import check_dates_in_order
from ppl_hmm.model.hmm import Params
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import Binder, binder_for
from ppl_hmm.queries.params import Draws
from ppl_hmm.workflow.emissions import changes_by_step
from ppl_hmm.workflow.loops import refuse_loop
from ppl_hmm.workflow.sources.base import ONE, Block, Source, check_follows, one_sequence, seen


class OfProgram(Source):
    """Runs the program on each block, as a tensor. It must treat every step alike."""

    def __init__(self, program: Any, values: Params | Draws, chain: str | None) -> None:
        self._program, self.values, self._chain = program, values, chain

    def is_block(self, value: Any) -> bool:
        if self.context is not None:
            return _dimensions(value) >= self.context.ndim
        if _dimensions(value) != 1:
            return _dimensions(value) > 1
        try:  # the first row of values is one step, if the program's emission takes it as that
            return self._binder(_numbers(value)[None].repeat(3, 0)).bound(0).steps.values.ndim == 1
        except (ValueError, RuntimeError, IndexError):
            return True

    def one(self, value: Any) -> Block:
        is_gap = self.context is not None and pd.isna(value) is True
        return next(self.blocks(np.full(self.context.shape, np.nan) if is_gap else [value]))

    def blocks(self, data: Any) -> Iterator[Block]:
        values = _numbers(data)
        padded = np.concatenate([values[:1], values[:1], values])  # so that even one step shows whether steps differ
        batches = list(batches_of(self._binder(padded)))
        refuse_loop("Stream", batches[0].first)
        if changes_by_step(batches[0].first) or len(one_sequence(batches[0].first.steps).values) != len(padded):
            raise ValueError(
                "model: a stream needs a program that takes the observations alone and treats every step alike, but "
                "this one's moves or emissions change by step. Use an HMM with a Formula, or ph.filter on all the data."
            )
        index = data.index if isinstance(data, pd.Series | pd.DataFrame) else None
        steps = Steps(values, len(values) * ONE, False, index=index)
        check_dates_in_order(steps)
        check_follows(self.timed, steps)
        yield self._block_of(batches, 2, values[-1:].copy())._replace(steps=None if index is None else steps)

    def _binder(self, values: np.ndarray) -> Binder:
        return binder_for(self._program, torch.from_numpy(values), self.values, self._chain)

    def ahead(self, steps: int, future: Any) -> Binder:
        if future is not None:
            raise ValueError("future: a program in a stream has no covariates. Give only steps.")
        return self._binder(seen(self.context).repeat(3, 0))


def _dimensions(value: Any) -> int:
    """As `np.ndim`, which would read all of a list."""
    return 1 + _dimensions(value[0]) if isinstance(value, list) and value else np.ndim(value)


def _numbers(values: Any) -> np.ndarray:
    array = as_array(values, "value")
    return np.where(pd.isna(array), np.nan, array).astype(float) if array.dtype == object else array
