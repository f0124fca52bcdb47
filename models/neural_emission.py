"""A neural emission: in each state, a small network maps a covariate to the mean."""

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph


class NeuralEmission(torch.nn.Module):
    """`ph.fit` learns the weights and returns them in `.params`. The module itself is left as it is."""

    def __init__(self, states=2, hidden=8):
        super().__init__()
        self.states = states
        self.means = torch.nn.Sequential(torch.nn.Linear(1, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, states))

    def forward(self, data):
        """`data` is a pair of tensors (steps,): the covariate and the observations."""
        x, y = data
        pyro.module("means", self.means)
        pyro.factor("weight_decay", -sum(weights.square().sum() for weights in self.means.parameters()) / 50)
        scale = pyro.param("scale", torch.ones(self.states), constraint=dist.constraints.positive)
        A = pyro.sample("A", dist.Dirichlet(2 * torch.ones(self.states, self.states)).to_event(1))
        pi = torch.ones(self.states) / self.states
        ph.hidden_chain("z", pi, A, dist.Normal(self.means(x[:, None]), scale), obs=y)
