"""Positive measurements, such as step lengths."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.model.families.family import Family


class Gamma(Family):
    """Positive measurements with a `mean` and a standard deviation `sd` in each state."""

    supports = dict.fromkeys(("mean", "sd"), "positive")

    def __init__(self, mean: object = None, sd: object = None) -> None:
        super().__init__(mean, sd)

    def distribution(self, mean: Tensor, sd: Tensor) -> Distribution:
        return dist.Gamma((mean / sd) ** 2, mean / sd**2)
