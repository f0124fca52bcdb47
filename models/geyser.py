"""Measurements rounded to whole units, such as the minutes between a geyser's eruptions."""

import math
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch.distributions import constraints

import ppl_hmm as ph


class RoundedNormal(dist.TorchDistribution):
    """A value w has the Normal probability of the interval (w - 1/2, w + 1/2), so no state can collapse onto it."""

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real

    def __init__(self, loc, scale, validate_args=None):
        self.loc, self.scale = torch.broadcast_tensors(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self):
        return self.loc

    def sample(self, sample_shape=()):
        return dist.Normal(self.loc, self.scale).sample(sample_shape).round()

    def log_prob(self, value):
        # A difference of upper tails keeps its digits far from the mean. The floor keeps the gradient finite there.
        distance, width = (value - self.loc).abs(), self.scale * math.sqrt(2)
        return ((torch.erfc((distance - 0.5) / width) - torch.erfc((distance + 0.5) / width)) / 2 + 1e-300).log()


def geyser(states):
    return ph.HMM(states, pi="stationary", emission=ph.Emission(RoundedNormal))
