"""The density of an HMM whose matrices are too many to hold at once: a sum over parts of its sequences."""

from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.summed import InvalidChain, log_likelihoods
from ppl_hmm.chain.tabled import declare_tables
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.walk import Walk
from ppl_hmm.model.as_program import Program
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.priors import Use
from ppl_hmm.model.transitions.markov import StateSpace

_MOST_WHOLE = 2**21  # entries of the matrices. Compiled, each takes about 400 bytes
_A_PART = 2**19


def is_parted(layout: Layout, space: StateSpace) -> bool:
    size = space.size * space.states
    if not layout.moving or layout.steps.count == 1 or len(layout.steps.values) * size <= _MOST_WHOLE:
        return False
    return (layout.matrices[1].max(initial=0) + 1) * size > _MOST_WHOLE


def _token(whole: Program, first: Program, data: Any) -> None:
    declare_tables("z", first.declaration(whole.sample_sites()))


class PartedDensity(Density):
    """Its `program` has only the first sequence. Each part's gradient is taken before the next part is begun."""

    compiled = None

    def __init__(self, whole: Program, use: Use) -> None:
        first = Program(whole.model, whole.layout.of_sequences(0, 1), whole.space)
        super().__init__(partial(_token, whole, first), None, use)
        self.whole = whole

    @cached_property
    def _parts(self) -> list[Program]:
        model, layout, space = self.whole.model, self.whole.layout, self.whole.space
        assert space is not None
        offsets = layout.steps.offsets
        marks = np.arange(0, offsets[-1], max(_A_PART // (space.size * space.states), 1))
        ends = np.unique([*np.searchsorted(offsets, marks), len(offsets) - 1])
        return [Program(model, layout.of_sequences(start, stop), space) for start, stop in pairwise(ends)]

    @property
    def steps(self) -> int:
        return len(self.whole.layout.steps.values)

    @property
    def seconds(self) -> float:
        return 1e-6 * self.steps

    def _log_likelihood(self, walk: Walk) -> Tensor:
        model, total = self.whole.model, torch.as_tensor(walk.log_evidence(), dtype=torch.float64)
        sites = {name: value[None] for name, value in walk.values.items() if name in model.parameters}
        leaves = {name: value.detach().requires_grad_(value.requires_grad) for name, value in sites.items()}
        values = {name: torch.tensor(value) for name, value in model.fixed_values.items()} | leaves
        for part in self._parts:
            try:
                own = log_likelihoods(part.declaration(values)).sum()
            except InvalidChain:
                return total + torch.nan
            if own.requires_grad and own.isfinite():
                own.backward()
            total = total + own.detach()
        # Terms of zero, through which the parts' gradients reach the coordinates.
        return total + sum(
            (leaf.grad * (sites[name] - leaf.detach())).sum() for name, leaf in leaves.items() if leaf.grad is not None
        )
