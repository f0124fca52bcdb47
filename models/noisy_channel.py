"""Bits that tend to repeat, sent down a line that flips some of them. Plain Pyro, with no `hidden_chain`."""

import pyro
import pyro.distributions as dist
import torch

RECEIVED = [1, 1, 0, 1]
REPEAT, FLIP = 0.9, 0.2


def noisy_channel(received):
    chance = 0.5
    for t, heard in pyro.markov(enumerate(torch.as_tensor(received).float(), 1)):
        bit = pyro.sample(f"bit{t}", dist.Bernoulli(chance), infer={"enumerate": "parallel"})
        pyro.sample(f"heard{t}", dist.Bernoulli(torch.where(bit == 1, 1 - FLIP, FLIP)), obs=heard)
        chance = torch.where(bit == 1, REPEAT, 1 - REPEAT)
