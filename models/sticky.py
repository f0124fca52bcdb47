"""A sticky chain: the data say how much more likely a stay is than a move."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph


def sticky(counts, states=3):
    stickiness = pyro.sample("stickiness", dist.Gamma(2.0, 0.1))
    A = pyro.sample("A", dist.Dirichlet(1 + stickiness * torch.eye(states)).to_event(1))
    with pyro.plate("state", states):
        rate = pyro.sample("rate", dist.LogNormal(2.0, 2.0))
    pyro.deterministic("mean_stay", 1 / (1 - A.diagonal()))
    ph.hidden_chain("z", torch.ones(states) / states, A, dist.Poisson(rate), obs=counts)
