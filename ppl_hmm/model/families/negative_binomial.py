"""Counts that vary more than a Poisson's."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.model.families.family import Family


class NegativeBinomial(Family):
    """Counts with a `mean` and the variance mean + mean ** 2 / `dispersion` in each state."""

    supports = dict.fromkeys(("mean", "dispersion"), "positive")

    def __init__(self, mean: object = None, dispersion: object = None) -> None:
        super().__init__(mean, dispersion)

    def distribution(self, mean: Tensor, dispersion: Tensor) -> Distribution:
        return dist.NegativeBinomial(dispersion, logits=mean.log() - dispersion.log())
