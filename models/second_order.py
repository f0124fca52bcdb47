"""A chain whose next state depends on the last two, as a chain over the pairs (previous, present)."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph

K = 2


def second_order(y):
    """`moves[i, j, k]` is the chance of k after i and then j. Pair number p is in state `p % K`."""
    pi = pyro.sample("pi", dist.Dirichlet(torch.ones(K * K)))
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(K, K, K)).to_event(2))
    loc = pyro.sample("loc", dist.Normal(torch.linspace(-1, 1, K), 2.0).to_event(1))
    scale = pyro.sample("scale", dist.HalfNormal(2.0))
    # (i, j) can be followed only by a pair that begins with j.
    A = (moves[:, :, None, :] * torch.eye(K)[:, :, None]).reshape(K * K, K * K)
    ph.hidden_chain("z", pi, A, dist.Normal(loc.repeat(K), scale), obs=y)
