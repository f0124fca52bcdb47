"""Hamilton's business cycle (1989): growth is an autoregression about a mean that switches.

Each step depends on the regimes of five quarters, so the chain has 32 states, with tied parameters.
"""

import itertools

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph

LAGS = 4
# For each state, the regime now and in each quarter before. 0 is recession.
REGIMES = torch.tensor(list(itertools.product((0, 1), repeat=LAGS + 1)))
FOLLOWS = (REGIMES[:, None, :-1] == REGIMES[None, :, 1:]).all(-1)


def hamilton(growth):
    """`growth` is a tensor (quarters,). The first four are conditioned on, and the start is stationary."""
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    low = pyro.sample("low", dist.Normal(0.0, 2.0))
    mean = pyro.deterministic("mean", torch.stack([low, low + pyro.sample("gap", dist.HalfNormal(2.0))]))
    phi = pyro.sample("phi", dist.Normal(torch.zeros(LAGS), 0.5).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))

    long_run = torch.stack([moves[1, 0], moves[0, 1]]) / (moves[1, 0] + moves[0, 1])
    pi = long_run[REGIMES[:, -1]] * moves[REGIMES[:, 1:], REGIMES[:, :-1]].prod(-1)
    A = FOLLOWS * moves[REGIMES[:, None, 0], REGIMES[None, :, 0]]
    past = growth.unfold(0, LAGS, 1)[:-1].flip(-1)  # (quarters - 4, 4), the latest first
    loc = (past @ phi)[:, None] + mean[REGIMES[:, 0]] - mean[REGIMES[:, 1:]] @ phi
    ph.hidden_chain("z", pi, A, dist.Normal(loc, sigma), obs=growth[LAGS:])
