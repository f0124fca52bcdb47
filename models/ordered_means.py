"""Two regimes whose means are positive and in order, so that their labels cannot switch."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import ppl_hmm as ph


def ordered_means(y):
    """This is `hmm_example` of posteriordb."""
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    ph.hidden_chain("z", torch.tensor([0.5, 0.5]), A, dist.Normal(mu, 1.0), obs=y)
