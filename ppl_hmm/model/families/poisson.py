"""Counts."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import gammaln
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Pick, Values, picked
from ppl_hmm.model.blocks.count_block import Terms
from ppl_hmm.model.families.counted import Counted, observe_counts, one_term
from ppl_hmm.model.families.family import seen_in
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Poisson(Counted):
    """Counts with a mean `rate` in each state. Its conjugate prior is a Gamma."""

    learned, is_discrete = "rate", True

    def __init__(self, rate: Any = None) -> None:
        self._set(parameters={"rate": Parameter("rate", "nonnegative", ("state",)).given(rate)})

    def distribution(self, rate: Tensor) -> Distribution:
        return dist.Poisson(rate)

    def observe(self, steps: Steps) -> Observations:
        return observe_counts(steps)

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        counts = np.fmax(rows, 0.0)
        return one_term(counts, (rows == rows) * 1.0, -gammaln(counts + 1))

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(picked(arguments["rate"], pick))

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        """Half an event, with its mean at the top of the data."""
        if sample is None:
            return {}
        rate = torch.tensor(0.5 / np.fmax(sample.extremes[1], 1.0), dtype=torch.float64)
        return {"rate": dist.Gamma(rate.new_tensor(0.5), rate, validate_args=False)}

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        sample, weights = seen_in(sample, weights)
        usual, own = (
            np.fmax(np.median(sample.numbers, 0), 0.1) if len(sample.numbers) else 1.0,
            weights @ sample.numbers,
        )
        return {"rate": own + 0.02 * usual * rng.uniform(0.5, 1.5, own.shape)}
