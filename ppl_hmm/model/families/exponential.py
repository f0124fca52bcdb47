"""Waiting times."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.model.arrays import Values
from ppl_hmm.model.blocks.count_block import Terms
from ppl_hmm.model.families.counted import Counted, one_term
from ppl_hmm.model.families.family import seen_in
from ppl_hmm.model.observations import Sample
from ppl_hmm.model.parameters import Parameter


class Exponential(Counted):
    """Waiting times with a `rate`, the inverse of their mean, in each state. Its conjugate prior is a Gamma."""

    learned, is_discrete = "rate", False

    def __init__(self, rate: Any = None) -> None:
        self._set(parameters={"rate": Parameter("rate", "positive", ("state",)).given(rate)})

    def distribution(self, rate: Tensor) -> Distribution:
        return dist.Exponential(rate)

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        return one_term((rows == rows) * 1.0, np.fmax(rows, 0.0), np.zeros(len(rows)))

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        """Half an event, after half of one of the shortest waits."""
        if sample is None:
            return {}
        rate = torch.tensor(0.5 * _short_wait(sample.numbers), dtype=torch.float64)
        return {"rate": dist.Gamma(rate.new_tensor(0.5), rate, validate_args=False)}

    def resolutions(self, sample: Sample, count: int) -> list[float]:
        """Only on zeros can a state collapse."""
        return super().resolutions(sample, count) if sample.extremes[0] == 0 else [0.0]

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        sample, weights = seen_in(sample, weights)
        return {"rate": 1 / (weights @ sample.numbers + _short_wait(sample.numbers))}


def _short_wait(waits: np.ndarray) -> np.ndarray:
    """Of each column."""
    each = [np.quantile(own[own > 0], 0.01) if (own > 0).any() else 1.0 for own in np.atleast_2d(waits.T)]
    return np.reshape(each, waits.shape[1:])
