"""A chain declared by its tables, for models that work out their own scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from ppl_hmm.chain.declaration import Declaration, as_square
from ppl_hmm.chain.observed import Observed
from ppl_hmm.chain.sites import _declare, _to_draw

# Compiling takes about 3 kB for each move between ages, and torch, at a third of the speed, about 200 bytes.
_MOST_TRACED_MOVES = 2**18


class Emits(TorchDistribution):
    """`score` maps values (rows, ...) to (rows, K). `draw(rows)` is (rows, K, ...), with a row for each step."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, states: int, event: Any, score: Callable[[Tensor], Tensor], draw: Callable[[int], Tensor]
    ) -> None:
        self._score, self.draw = score, draw
        super().__init__(torch.Size([states]), torch.Size(event), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        leading = value.shape[: value.dim() - len(self.event_shape) - 1]
        return self._score(value.reshape(-1, *self.event_shape)).reshape(*leading, -1)


@dataclass(frozen=True, eq=False)
class Tabled(Declaration):
    matrices: Tensor
    which: np.ndarray
    table: Tensor
    codes: np.ndarray | None

    @property  # type: ignore[misc]
    def A(self) -> Tensor:
        """A square matrix for each step, which only Pyro's own enumeration asks for."""
        A = as_square(self.matrices, self.targets)
        return A[self.observed.pad(torch.tensor(self.which), 0)] if len(self.which) else A[0]

    @A.setter
    def A(self, _: None) -> None: ...

    def transitions(self) -> tuple[Tensor, Tensor, np.ndarray]:
        return self.pi.reshape(-1, self.states), self.matrices, self.which

    _laid_out = transitions

    @cached_property
    def filled(self) -> tuple[Tensor, Tensor | None]:
        assert self.observed.values is not None
        return self.observed.values.nan_to_num(), None

    def log_probs(self) -> tuple[Tensor, np.ndarray | None]:
        return self.table, self.codes

    @property
    def is_steady(self) -> bool:
        return False  # its emission's shape does not tell

    @property
    def is_too_large_to_trace(self) -> bool:
        return len(self.targets) > 0 and self.matrices.numel() > _MOST_TRACED_MOVES

    def draw_every_state(self) -> Tensor:
        return self.observed.pad(self.emission.draw(len(self.observed.steps.values)), 0.0)


def to_draw(lengths: Any) -> Observed:
    return _to_draw(lengths, [])


def declare_tables(name: str, chain: Tabled) -> Tensor:
    """As `hidden_chain`."""
    return _declare(chain, name)
