"""Measurements."""

from typing import Any

import numpy as np
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Pick, Values, picked
from ppl_hmm.model.families.normal_base import Gaussian
from ppl_hmm.model.observations import Observations
from ppl_hmm.model.parameters import Alias, Parameter


class Normal(Gaussian):
    """Measurements with a mean `loc` and a standard deviation `scale` in each state.

    The conjugate priors are a Normal on `loc`, and `variance=dist.InverseGamma(...)` in place of `scale`.
    """

    def __init__(self, loc: Any = None, scale: Any = None, *, variance: Any = None) -> None:
        if scale is not None and variance is not None:
            raise ValueError("Normal: scale and variance describe the same thing. Give only one of them.")
        if variance is None:
            spread = Parameter("scale", "positive", ("state",), alias=Alias("variance", 2.0)).given(scale)
        else:
            spread = Parameter("variance", "positive", ("state",), alias=Alias("scale", 0.5, True)).given(variance)
        self._set(parameters={"loc": Parameter("loc", "real", ("state",)).given(loc), spread.name: spread})

    def distribution(self, loc: Tensor, scale: Any = None, variance: Any = None) -> Distribution:
        return dist.Normal(loc, variance.sqrt() if scale is None else scale)

    def observe(self, steps: Steps) -> Observations:
        return self._observed(steps.values, steps)

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        scale = arguments["scale"] if "scale" in arguments else np.sqrt(arguments["variance"])
        return rng.normal(picked(arguments["loc"], pick), picked(scale, pick))
