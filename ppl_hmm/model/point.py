"""A structured HMM at one value of every site, for when no gradient is wanted."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ppl_hmm.chain.declaration import as_numpy, moves_of
from ppl_hmm.chain.observed import Observed
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.chain.summed import chain_of
from ppl_hmm.kernels.moves import SAME_MATRIX, Moves
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.model import multinomial
from ppl_hmm.model.layout import Designs, Layout, taken
from ppl_hmm.model.normal_scores import has_normal_scores, normal_scores, packed, whitening
from ppl_hmm.model.part import Tensors, Values, as_tensors
from ppl_hmm.model.tables import by_pair, moves_at, owners_of, start_at

if TYPE_CHECKING:
    from ppl_hmm.model.structured import StructuredHMM

_FEW_STEPS = 256  # which are scored sooner than their repeats are found
_MOST_KEPT = 256  # pairs of state and age whose moves are kept
_BLOCK = 2**15 - 1  # scores; torch would share any more among threads of its own


def _by_block(
    table_for: Callable[[Designs, slice], np.ndarray], designs: Designs, shape: tuple[int, ...], times: int
) -> np.ndarray:
    """Blocks of rows, so many `times` the usual size, go to all the cores, and their work stays in the caches."""
    if shape[0] <= (size := max(times * _BLOCK // math.prod(shape[1:]), 256)):
        return table_for(designs, slice(None))
    table = np.empty(shape)

    def fill(block: int) -> None:
        rows = slice(block * size, (block + 1) * size)
        table[rows] = table_for(taken(designs, rows), rows)

    in_parallel(fill, -(-len(table) // size))
    return table


class Point:
    """What needs no data is worked out once and kept, and so must never be written to or handed to a user.

    It computes with NumPy, whose calls cost a fraction of torch's, except where only torch knows a distribution.
    """

    def __init__(self, model: "StructuredHMM", values: Values) -> None:
        self.model, self.values = model, values
        self._kept: dict[bool, tuple[int, Moves]] = {}  # the latest, by whether they are logs

    @cached_property
    def sites(self) -> Tensors:
        return as_tensors(self.values)

    @cached_property
    def _steady(self) -> Values:
        model = self.model
        return model.values_of([name for name in model.emitted if name not in model.formulas], self.values, {})

    @cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        return whitening({name: value[None] for name, value in self._steady.items()}, self.model.emission.event_dim)

    def emitted(self, designs: Designs) -> Values:
        """The emission's arguments, each (1 or the designs' rows, K, ...)."""
        return self._steady | self.model.values_of(designs, self.values, designs)

    def chances(self, starting: Designs, moving: Designs, ages: int) -> tuple[np.ndarray, np.ndarray]:
        """pi (1 or sequences, K) and A (matrices, K, K)."""
        model = self.model
        if model.durations is None:
            count, states = max([1, *(len(each[0].matrix) for each in moving.values())]), len(model.states)
            A = _by_block(lambda some, _: moves_at(model, self.values, some, 0), moving, (count, states, states), 4)
            return packed(start_at(model, self.values, starting, 0)), packed(A)
        with serial_torch():
            pi, A = start_at(model, self.sites, starting, ages), moves_at(model, self.sites, moving, ages)
        return as_numpy(pi), as_numpy(A)

    def moves(self, layout: Layout, ages: int, as_logs: bool = False) -> Moves:
        if layout.starting or layout.moving or len(self.model.states) * ages > _MOST_KEPT:
            designs, which = layout.matrices
            return moves_of(*self.chances(layout.starting, designs, ages), which, as_logs)
        if (kept := self._kept.get(as_logs)) is None or kept[0] != ages:
            kept = self._kept[as_logs] = ages, moves_of(*self.chances({}, {}, ages), SAME_MATRIX, as_logs)
        return kept[1]

    def scores(self, designs: Designs, numbers: np.ndarray) -> np.ndarray:
        """(steps, K)."""
        score, share = (self._normal, 4) if has_normal_scores(self.model, numbers) else (self._other, 1)
        shape = (len(numbers), len(self.model.states))
        return _by_block(lambda some, rows: score(self.emitted(some), numbers[rows]), designs, shape, share)

    def _normal(self, values: Values, numbers: np.ndarray) -> np.ndarray:
        return normal_scores({"loc": values["loc"][None]}, numbers, self._whitening)[0]

    def _other(self, values: Values, numbers: np.ndarray) -> np.ndarray:
        emission: Any = self.model.emission
        if multinomial.is_one(emission) and len(values.get("probs", ())) == 1:
            return multinomial.scores(values["probs"][0], numbers)
        with serial_torch(), torch.no_grad():
            scores = emission.scores(as_tensors(values), numbers, 1)
            return as_numpy(scores.expand(len(numbers), len(self.model.states)))

    def chain(self, layout: Layout, ages: int, as_logs: bool = False) -> Chain:
        moves, is_short = self.moves(layout, ages, as_logs), not ages and len(layout.numbers) <= _FEW_STEPS
        rows, designs, codes = (slice(None), layout.emitting, None) if is_short else layout.scored
        scores, owners = self.scores(designs, layout.numbers[rows]), owners_of(self.model, ages)
        observed = Observed(None, layout.steps, (), 0, layout.labels if owners is None else None)
        return chain_of(moves, torch.from_numpy(by_pair(scores, layout, owners)), codes, observed)
