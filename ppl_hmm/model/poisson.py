"""Counts."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy.special import gammaln
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.data.numbers import as_counts
from ppl_hmm.data.scans import own_codes
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.conjugate import FIXED, Counts, GammaPrior
from ppl_hmm.kernels.emitters import codes_of
from ppl_hmm.model.family import EVERY, Family, Rows, Values, decoded
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.priors import Added, NotConjugate, Use, argument, is_exactly


def _default_gamma(observations: Counts) -> tuple[float, float]:
    return 0.5, 0.5 / observations.values.max(initial=1.0)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Poisson(Family):
    """Counts with a mean `rate` in each state. Its conjugate prior is a Gamma."""

    is_discrete: ClassVar[bool] = True

    def __init__(self, rate: Any = None) -> None:
        self._set(parameters={"rate": Parameter("rate", "nonnegative", ("state",)).given(rate)})

    @classmethod
    def of(cls, distribution: Distribution) -> Self | None:
        return cls(as_numpy(distribution.rate)) if is_exactly(distribution, "Poisson") else None

    def observe(self, steps: Steps) -> Counts:
        """Each distinct count is scored once."""
        if (own := own_codes(steps.values) if steps.values.dtype.kind in "iuf" else None) and own[1][-1] >= 0:
            codes, values = own
        elif len(values := as_counts(steps.values, "data", steps.where)) > 64:
            codes, values = pd.factorize(values)
        else:
            codes = np.where(values == values, np.arange(len(values)), -1)
        values = np.fmax(values, 0.0, dtype=float)
        return Counts(codes_of(codes, len(values)), values, gammaln(values + 1))

    def numbers(self, observations: Counts, rows: Rows = EVERY) -> np.ndarray:
        return decoded(observations.codes, observations.values, rows)

    def default_priors(self, observations: Counts, states: int) -> dict[str, Distribution]:
        shape, rate = torch.tensor(_default_gamma(observations), dtype=torch.float64)
        return {"rate": dist.Gamma(shape, rate, validate_args=False)}

    def prior_counts(self, observations: Counts, states: int, use: Use) -> Added:
        parameter = self.parameters["rate"]
        prior, free = parameter.prior, parameter.free((states,))
        events, exposure, log_constant = np.zeros(states), np.zeros(states), 0.0
        if use != "mle" and not parameter.is_fixed:
            if prior is None:
                events[:], exposure[:] = _default_gamma(observations)
            elif is_exactly(prior, "Gamma") or is_exactly(prior, "Exponential"):
                events = argument(prior, "concentration", (states,)) if is_exactly(prior, "Gamma") else np.ones(states)
                exposure = argument(prior, "rate", (states,))
            else:
                raise NotConjugate("rate", prior, "Gamma")
            log_constant = float((events * np.log(exposure) - gammaln(events)) @ free)
            if use == "map":
                events -= events >= 1  # below one the density has no mode, so it is taken in log coordinates
        return Added(GammaPrior(np.where(free, events, FIXED), exposure, use == "draw"), log_constant)

    def guess(self, sample: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Values:
        return {"rate": weights @ sample + 0.02 * max(sample.mean(), 0.1) * rng.uniform(0.5, 1.5, weights.shape[:2])}

    def pack(self, values: Values) -> np.ndarray:
        return values["rate"][..., None]

    def unpack(self, columns: np.ndarray) -> Values:
        return {"rate": columns[..., 0]}

    def features(self, values: Values) -> np.ndarray:
        return np.sqrt(values["rate"])[..., None]

    def distribution(self, **values: Tensor) -> Distribution:
        return dist.Poisson(values["rate"])

    def draw(self, values: Values, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(values["rate"][path])
