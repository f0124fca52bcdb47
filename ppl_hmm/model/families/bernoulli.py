"""Yes or no."""

from typing import Any

import numpy as np
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Array, Arrays, Pick, Values, library_of, like, picked
from ppl_hmm.model.blocks.count_block import Terms
from ppl_hmm.model.default_priors import default_beta
from ppl_hmm.model.families.binomial import binomial_terms, counts_up_to, guessed_probs
from ppl_hmm.model.families.counted import Counted
from ppl_hmm.model.families.family import seen_in
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Bernoulli(Counted):
    """1 with the chance `probs`, and else 0. Its conjugate prior is a Beta, and a Formula is a logistic regression."""

    learned, is_discrete = "probs", True

    def __init__(self, probs: Any = None) -> None:
        self._set(parameters={"probs": Parameter("probs", "unit", ("state",)).given(probs)})

    def distribution(self, probs: Tensor) -> Distribution:
        return dist.Bernoulli(probs)

    def observe(self, steps: Steps) -> Observations:
        return counts_up_to(1, steps, "Bernoulli")

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        return binomial_terms(rows, 1)

    @np.errstate(divide="ignore")
    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        """A regression's chances differ at every step, so each takes one log. A missing step's is that of 1."""
        if not (self.defines("terms") and self.parameters["probs"].formula) or (numbers > 1).any():
            return super().log_probs(arguments, numbers, depth)
        probs, y = arguments["probs"], numbers.reshape(*numbers.shape[:1], *[1] * depth, *numbers.shape[1:])
        sign, rest = like(probs, np.nan_to_num(2.0 * y - 1)), like(probs, 1.0 * (y != 1))
        logs = library_of(probs).log(probs * sign + rest)
        return logs if numbers.ndim == 1 else logs.sum(-1)

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        return rng.random(len(pick[-1])) < picked(arguments["probs"], pick)

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        return {"probs": default_beta()}

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        sample, weights = seen_in(sample, weights)
        return {"probs": guessed_probs(sample.numbers, 1, weights, rng)}
