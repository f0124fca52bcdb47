"""The part of the default prior that keeps any continuous family from collapsing onto repeated values.

A value that was rounded to a resolution h stands for an interval, whose probability is about h times its density.
A state whose density passes 1 / h gives it a probability above one, and the likelihood can then grow without bound.
This factor is flat below that ceiling and falls steeply above it. The Normal families have a floor in its place.
"""

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.model.arrays import Arrays
from ppl_hmm.model.layout import Layout, taken
from ppl_hmm.model.observations import evenly_spaced
from ppl_hmm.model.structure import Structure

_STEEPNESS = 10.0  # for each step. It holds a density within 5% of the ceiling, whatever the data pull
_MOST_VALUES = 128


class Ceiling:
    """It looks at a few of the steps whose values repeat, each column's with the others missing."""

    def __init__(self, model: Structure, layout: Layout) -> None:
        self._model, self._parts = model, []
        numbers = layout.numbers.reshape(len(layout.numbers), -1)
        weights = np.repeat(layout.steps.copies, layout.steps.lengths)
        for place, (resolution, kind) in enumerate(zip(model.resolutions, model.emission.column_kinds())):
            column = np.where(kind.has_zero_mass & (numbers[:, place] == 0), np.nan, numbers[:, place])
            _, codes, counts = np.unique(column, return_inverse=True, return_counts=True, equal_nan=False)
            if not resolution or not len(repeated := np.flatnonzero(counts[codes] > 1)):
                continue
            rows = evenly_spaced(repeated[np.argsort(column[repeated], kind="stable")], _MOST_VALUES)
            alone = np.where(np.arange(numbers.shape[1]) == place, numbers[rows], np.nan)
            share = _STEEPNESS * weights[repeated].sum() / len(rows)
            alone = alone.reshape(len(rows), *layout.numbers.shape[1:])
            self._parts.append((alone, taken(layout.emitting, rows), np.log(resolution), share))

    def log_factor(self, values: Arrays) -> Tensor:
        model, total = self._model, torch.zeros((), dtype=torch.float64)
        for numbers, designs, log_resolution, share in self._parts:
            log_probs = model.emission.log_probs(model.arguments_at(model.emitted, values, designs), numbers, 1)
            total = total - share * (log_probs + log_resolution).clamp(min=0).square().sum()
        return total
