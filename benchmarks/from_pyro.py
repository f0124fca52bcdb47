"""Time a `pyro.markov` loop against `hidden_chain`, and `best_paths`: `python benchmarks/from_pyro.py`."""

import timeit
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph

rng = np.random.default_rng(0)
PI, A, B = (torch.from_numpy(rng.dirichlet(np.ones(3), shape)) for shape in ((), 3, 3))


def looped(rolls):
    z = None
    for t in pyro.markov(range(len(rolls))):
        z = pyro.sample(f"z_{t}", dist.Categorical(PI if z is None else A[z]), infer={"enumerate": "parallel"})
        pyro.sample(f"roll_{t}", dist.Categorical(B[z]), obs=rolls[t])


def chained(rolls):
    ph.hidden_chain("z", PI, A, dist.Categorical(B), obs=rolls)


def report(label, call):
    print(f"{label}: {1e3 * min(timeit.repeat(call, number=1, repeat=3)):,.1f} ms")


if __name__ == "__main__":
    rolls = torch.from_numpy(rng.integers(3, size=100_000))
    for program in (looped, chained):
        report(f"smooth, 1,000 steps, {program.__name__}", partial(ph.smooth, program, rolls[:1000]))
    for steps, k in ((10_000, 100), (100_000, 100), (10_000, 1000)):
        report(f"best_paths, {steps:,} steps, k={k:,}", partial(ph.best_paths, chained, rolls[:steps], k=k))
