"""Two appliances that switch on and off independently, seen only through the sum of their loads."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph


def factorial(load):
    """State number s has the smaller appliance on if `s // 2`, and the larger if `s % 2`."""
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2, 2)).to_event(2))
    small = pyro.sample("small", dist.HalfNormal(5.0))
    large = pyro.deterministic("large", small + pyro.sample("gap", dist.HalfNormal(5.0)))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    is_on = torch.tensor([0.0, 1.0])
    loc = (small * is_on[:, None] + large * is_on).flatten()
    ph.hidden_chain("z", torch.full((4,), 0.25), torch.kron(moves[0], moves[1]), dist.Normal(loc, noise), obs=load)
