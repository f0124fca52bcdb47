"""A dealer who now and then switches between a loaded die and a fair one."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph

STATES = ["loaded", "fair"]
FACES = range(1, 7)
ROLLS = [1, 6, 6]

casino = ph.HMM(
    STATES,
    pi=[0.5, 0.5],
    A=[[0.7, 0.3], [0.5, 0.5]],
    emission=ph.Categorical(B=[[0.1, 0.1, 0.1, 0.1, 0.1, 0.5], [1 / 6] * 6], symbols=FACES),
)

unknown_casino = ph.HMM(
    STATES,
    pi=dist.Dirichlet(torch.full((2,), 2.0)),
    A=dist.Dirichlet(torch.full((2,), 2.0)),
    emission=ph.Categorical(B=dist.Dirichlet(torch.full((6,), 2.0)), symbols=FACES),
)


def how_loaded(rolls):
    """The same casino as a program, in which only the loaded die's chance of a six is unknown."""
    six = pyro.sample("six", dist.Uniform(0.0, 1.0))
    loaded = torch.cat([((1 - six) / 5).expand(5), six[None]])
    B = torch.stack([loaded, torch.full((6,), 1 / 6)])
    ph.hidden_chain("z", [0.5, 0.5], [[0.7, 0.3], [0.5, 0.5]], dist.Categorical(B), obs=torch.as_tensor(rolls) - 1)
