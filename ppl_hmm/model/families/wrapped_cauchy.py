"""Angles, such as turns, with a sharper peak and heavier tails than a von Mises."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_hmm.model.families.family import Family
from ppl_hmm.model.observations import Sample


class WrappedCauchy(Family):
    """Angles in radians about `loc`. Their `concentration`, from 0 to 1, is the mean cosine of the turn from it."""

    supports: ClassVar[Any] = {"loc": "angle", "concentration": "unit"}

    def __init__(self, loc: object = None, concentration: object = None) -> None:
        super().__init__(loc, concentration)

    def distribution(self, loc: Tensor, concentration: Tensor) -> Distribution:
        return _OnCircle(loc, concentration)

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        """The concentration's falls to zero at 1, so that no state can collapse onto one angle."""
        falling = dist.Beta(*torch.tensor([1.0, 2.5], dtype=torch.float64))
        return super().default_priors(sample, count) | {"concentration": falling}


class _OnCircle(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {"loc": constraints.real, "mean_cosine": constraints.unit_interval}
    support = constraints.real

    def __init__(self, loc: Tensor, mean_cosine: Tensor) -> None:
        self.loc, self.mean_cosine = torch.broadcast_tensors(loc, mean_cosine)
        super().__init__(self.loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc

    def log_prob(self, value: Tensor) -> Tensor:
        rho = self.mean_cosine
        distance = (1 - rho) ** 2 + 4 * rho * ((value - self.loc) / 2).sin() ** 2  # which keeps its digits near rho = 1
        return ((1 - rho) * (1 + rho) / (2 * math.pi)).log() - distance.log()

    def cdf(self, value: Tensor) -> Tensor:
        """Counted from -pi."""

        def turned(angle: Tensor) -> Tensor:
            rho = self.mean_cosine
            return angle + 2 * torch.atan2(rho * angle.sin(), 1 - rho * angle.cos())

        return (turned(value - self.loc) - turned(-math.pi - self.loc)) / (2 * math.pi)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        slope = (math.pi * (torch.rand(self._extended_shape(sample_shape), dtype=self.loc.dtype) - 0.5)).tan()
        turn = 2 * ((1 - self.mean_cosine) / (1 + self.mean_cosine) * slope).atan()
        return (self.loc + turn + math.pi) % (2 * math.pi) - math.pi
