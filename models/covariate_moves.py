"""Two Normal regimes, with a covariate that drives the chance of leaving each."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph


def covariate_moves(data):
    """`data` is a pair of tensors (steps,): the covariate and the observations."""
    x, y = data
    with pyro.plate("state", 2):
        intercept = pyro.sample("intercept", dist.Normal(-2.0, 2.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        loc = pyro.sample("loc", dist.Normal(0.0, 10.0))
        scale = pyro.sample("scale", dist.HalfNormal(5.0))
    leave = torch.sigmoid(intercept + slope * x[:, None])[..., None]  # (steps, 2, 1)
    A = torch.where(torch.eye(2, dtype=torch.bool), 1 - leave, leave)
    ph.hidden_chain("z", torch.tensor([0.5, 0.5]), A, dist.Normal(loc, scale), obs=y)
