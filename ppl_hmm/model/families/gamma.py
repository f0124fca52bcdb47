"""Positive measurements, such as step lengths."""

import numpy as np
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.families.family import Family, seen_in
from ppl_hmm.model.families.generic import refuse_illegal
from ppl_hmm.model.observations import Observations, Sample


class Gamma(Family):
    """Positive measurements with a `mean` and a standard deviation `sd` in each state."""

    supports = dict.fromkeys(("mean", "sd"), "positive")

    def __init__(self, mean: object = None, sd: object = None) -> None:
        super().__init__(mean, sd)

    def distribution(self, mean: Tensor, sd: Tensor) -> Distribution:
        return dist.Gamma((mean / sd) ** 2, mean / sd**2)

    def observe(self, steps: Steps) -> Observations:
        observations = super().observe(steps)
        refuse_illegal(observations.rows, observations.rows != 0, steps, "Gamma, which is above 0")
        return observations

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        """From the moments of the logs, as states may lie orders of magnitude apart."""
        if not sample.is_seen.any():
            return {}
        sample, weights = seen_in(sample, weights)
        logs = np.log(sample.numbers)
        centre = weights @ logs
        variation = np.sqrt(np.log1p(np.maximum(weights @ logs**2 - centre**2, 0) + 1e-2 * min(logs.var(), 1) + 1e-12))
        mean = np.exp(centre + variation**2 / 2)
        return {"mean": mean, "sd": mean * variation}
