"""The plain Dirichlet program. Its structure is recognised, so it gets EM and Gibbs."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph


def dirichlet(symbols, states=2, width=6):
    """`symbols` are numbers from 0 to `width - 1`."""
    pi = pyro.sample("pi", dist.Dirichlet(torch.ones(states)))
    A = pyro.sample("A", dist.Dirichlet(torch.ones(states, states)).to_event(1))
    B = pyro.sample("B", dist.Dirichlet(torch.ones(states, width)).to_event(1))
    ph.hidden_chain("z", pi, A, dist.Categorical(B), obs=symbols)
