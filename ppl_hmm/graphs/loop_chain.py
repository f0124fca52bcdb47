"""The chain that a program's loop declares site by site."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.data.symbols import Alphabet

CHAIN = "markov_chain"
_MOST_TRACED = 2**20  # moves and scores. Compiling takes about 1 kB for each


class Scored(TorchDistribution):
    """A loop's observed `sites`, as their log densities (steps, K) at the `seen` values. `cause` says why no more."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, log_probs: Tensor, seen: Tensor, sites: Collection[str] = (), cause: str = "") -> None:
        self.table, self._seen, self.sites, self.cause = log_probs, seen[..., None], sites, cause
        super().__init__(log_probs.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.table

    @property
    def mean(self) -> Tensor:
        """Of the values that each state explains. It serves to put learned states in order."""
        return self._average(self._seen)

    @property
    def variance(self) -> Tensor:
        return self._average((self._seen - self.mean) ** 2)

    def _average(self, values: Tensor) -> Tensor:
        shares = self.table.softmax(-1) * ~self._seen.isnan()
        return ((shares * values).nansum(0) / shares.nansum(0)).expand(self.batch_shape)

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"model: {what} needs the emission as a distribution, and this pyro.markov loop gives only its scores on "
            f"the data, because {self.cause}. Replace the loop by ph.hidden_chain(name, pi, A, emission, obs=data)."
        )


@dataclass(frozen=True, eq=False)
class LoopChain(Declaration):
    """Its `A` is (K, K), or else the distinct matrices, of which `which` leads into each step."""

    which: np.ndarray
    reported: Alphabet  # the states without their history. State i has the present of state i % len(reported)
    emitters: np.ndarray | None = None  # the site that each step observes, in a loop with no plate and no history
    open_ends: frozenset[int] = frozenset()  # the lengths of the sequences whose last step has no observed site

    def _laid_out(self) -> tuple[Tensor, Tensor, np.ndarray]:
        return self.pi.reshape(-1, self.states), self.A.reshape(-1, self.states, self.states), self.which

    @property
    def is_too_large_to_trace(self) -> bool:
        scores = self.emission.table.numel() if isinstance(self.emission, Scored) else 0
        return scores + self.A.numel() > _MOST_TRACED or super().is_too_large_to_trace

    def log_probs(self) -> tuple[Tensor, np.ndarray | None]:
        return (self.emission.table, None) if isinstance(self.emission, Scored) else super().log_probs()

    def draw(self) -> tuple[Tensor, np.ndarray]:
        if isinstance(self.emission, Scored):
            raise self.emission.refusal("drawing new data")
        return super().draw()
