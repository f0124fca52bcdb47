"""A hierarchy over sequences: each subject has its own two means, drawn about those of the population."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph


def hierarchy(sequences):
    """`sequences` is a list with an array for each subject, of any lengths."""
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    spread = pyro.sample("spread", dist.LogNormal(-0.5, 1.0).expand([2]).to_event(1))
    scale = pyro.sample("scale", dist.HalfNormal(5.0).expand([2]).to_event(1))
    with pyro.plate("subject", len(sequences)):
        loc = pyro.sample("loc", dist.Normal(mean, spread).to_event(1))
    ph.hidden_chain("z", torch.tensor([0.5, 0.5]), A, dist.Normal(loc[:, None], scale), obs=sequences)
