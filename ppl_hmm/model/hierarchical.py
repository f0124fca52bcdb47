"""Priors that follow from other sites."""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch.distributions import Distribution, constraints

from ppl_hmm.model.arrays import Arrays
from ppl_hmm.model.parameters import Parameter


class Hierarchical(dist.TorchDistribution):
    """Stands for a Dirichlet over so many `states`, whose concentration follows from the sites that it `reads`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.simplex
    reads: tuple[str, ...]

    def __init__(self, states: int = 0) -> None:
        self.states = states
        super().__init__(torch.Size(), torch.Size([states]), validate_args=False)

    def sites(self) -> dict[str, Parameter]:
        """Its own, which join the model's."""
        return {}

    def given(self, values: Arrays) -> Distribution:
        """At one draw of those sites."""
        if not values.keys() >= set(self.reads):
            raise ValueError("pi: its default prior is part of a StickyHDP, which a fixed A replaces. Give pi too.")
        return dist.Dirichlet(self._concentration(*[values[name][0] for name in self.reads]), validate_args=False)

    def _concentration(self, *sites: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError
