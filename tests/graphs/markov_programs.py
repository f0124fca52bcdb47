"""Hidden Markov models as people write them for Pyro's own enumeration, with no `hidden_chain`."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.ops.indexing import Vindex
from torch.distributions import constraints

PARALLEL = {"enumerate": "parallel"}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


PI = tensor([0.5, 0.3, 0.2])
A = tensor([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.25, 0.05, 0.7]])
B = tensor([[0.5, 0.4, 0.1], [0.1, 0.3, 0.6], [0.2, 0.7, 0.1]])
TONES = tensor([[0.1, 0.7], [0.6, 0.2], [0.9, 0.8]])
ROLLS = torch.tensor([0, 2, 1, 2])
SONGS = (
    tensor([[[1, 0], [0, 0], [1, 1]], [[0, 1], [1, 1], [0, 0]], [[1, 1], [0, 0], [0, 0]]]),
    torch.tensor([3, 2, 1]),
)


def plain(rolls):
    probs = PI
    for t in pyro.markov(range(len(rolls))):
        state = pyro.sample(f"state {t}", dist.Categorical(probs))
        pyro.sample(f"roll {t}", dist.Categorical(B[state]), obs=rolls[t])
        probs = A[state]


@config_enumerate
def from_zero(rolls):
    x = 0
    for t, roll in pyro.markov(enumerate(rolls)):
        x = pyro.sample(f"x_{t}", dist.Categorical(Vindex(A)[..., x, :]))
        pyro.sample(f"y_{t}", dist.Categorical(Vindex(B)[..., x, :]), obs=roll)


def loop_over_sequences(data):
    songs, lengths = data
    tones = pyro.plate("tones", 2, dim=-1)
    for i in pyro.plate("sequences", len(songs)):
        x = 0
        for t in pyro.markov(range(lengths[i])):
            x = pyro.sample(f"x_{i}_{t}", dist.Categorical(A[x]), infer=PARALLEL)
            with tones:
                pyro.sample(f"y_{i}_{t}", dist.Bernoulli(TONES[x.squeeze(-1)]), obs=songs[i, t])


def plate_over_sequences(data):
    songs, lengths = data
    tones = pyro.plate("tones", 2, dim=-1)
    with pyro.plate("sequences", len(songs), dim=-2) as batch:
        lengths, x = lengths[batch], 0
        for t in pyro.markov(range(lengths.max())):
            with poutine.mask(mask=(t < lengths).unsqueeze(-1)):
                x = pyro.sample(f"x_{t}", dist.Categorical(A[x]), infer=PARALLEL)
                with tones:
                    pyro.sample(f"y_{t}", dist.Bernoulli(TONES[x.squeeze(-1)]), obs=songs[batch, t])


def autoregressive(data):
    songs, lengths = data
    probs = torch.stack([TONES, 1 - TONES / 2], 1)
    tones = pyro.plate("tones", 2, dim=-1)
    with pyro.plate("sequences", len(songs), dim=-2) as batch:
        x, y = 0, 0
        for t in pyro.markov(range(songs.shape[1])):
            with poutine.mask(mask=(t < lengths).unsqueeze(-1)):
                x = pyro.sample(f"x_{t}", dist.Categorical(A[x]), infer=PARALLEL)
                with tones as tone:
                    y = pyro.sample(f"y_{t}", dist.Bernoulli(probs[x, y, tone]), obs=songs[batch, t]).long()


def several_sites_a_step(rolls):
    """With a Bernoulli state, a missing step, a factor, and an observation that no state affects."""
    on = 0.0
    for t in pyro.markov(range(len(rolls))):
        on = pyro.sample(f"on_{t}", dist.Bernoulli(tensor(0.2 + 0.1 * t) + 0.4 * on), infer=PARALLEL)
        with poutine.mask(mask=t != 1):
            pyro.sample(f"count_{t}", dist.Poisson(1 + 2 * on.double()), obs=rolls[t].double())
            pyro.sample(f"level_{t}", dist.Normal(on.double(), 1.0), obs=rolls[t] / 2)
        if t == 2:
            pyro.factor("bonus", 0.7 * on.double())
    pyro.sample("aside", dist.Normal(tensor(0.0), 1.0), obs=tensor(0.3))


def states_first(rolls):
    """With a buffer that is written in place, which vmap cannot run."""
    states = []
    for t in range(len(rolls)):
        states.append(pyro.sample(f"x_{t}", dist.Categorical(A[states[-1]] if states else PI)))
    for t, state in enumerate(states):
        probs = torch.zeros(3, dtype=torch.float64)
        probs[:] = B[state]
        pyro.sample(f"y_{t}", dist.Categorical(probs), obs=rolls[t])


def with_priors(rolls):
    pi = pyro.sample("pi", dist.Dirichlet(torch.ones(2)))
    A = pyro.sample("A", dist.Dirichlet(torch.tensor([[4.0, 1.0], [1.0, 4.0]])).to_event(1))
    with pyro.plate("states", 2):
        B = pyro.sample("B", dist.Dirichlet(torch.tensor([[4.0, 2.0, 1.0], [1.0, 2.0, 4.0]])))
    x = None
    for t in pyro.markov(range(len(rolls))):
        x = pyro.sample(f"x_{t}", dist.Categorical(pi if x is None else A[x]), infer=PARALLEL)
        pyro.sample(f"y_{t}", dist.Categorical(B[x]), obs=rolls[t])


def with_params(counts):
    x = 0
    for t in pyro.markov(range(len(counts))):
        x = pyro.sample(f"x_{t}", dist.Categorical(tensor([[0.9, 0.1], [0.1, 0.9]])[x]), infer=PARALLEL)
        rate = pyro.param("rate", torch.tensor([2.0, 10.0]), constraint=constraints.positive)
        pyro.sample(f"y_{t}", dist.Poisson(rate[x]), obs=counts[t])


def left_to_right(levels):
    moves, probs = tensor([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]), tensor([1, 0, 0])
    for t in pyro.markov(range(len(levels))):
        x = pyro.sample(f"x_{t}", dist.Categorical(probs), infer=PARALLEL)
        pyro.sample(f"y_{t}", dist.Normal(50 * x.double(), 1.0), obs=levels[t])
        probs = moves[x]


def second_order(rolls):
    older = old = 0
    for t in pyro.markov(range(len(rolls)), history=2):
        older, old = old, pyro.sample(f"x_{t}", dist.Categorical((A[older] + A[old]) / 2), infer=PARALLEL)
        pyro.sample(f"y_{t}", dist.Categorical(B[old]), obs=rolls[t])


def factorial(rolls):
    w = x = 0
    for t in pyro.markov(range(len(rolls))):
        w = pyro.sample(f"w_{t}", dist.Categorical(A[w]), infer=PARALLEL)
        x = pyro.sample(f"x_{t}", dist.Categorical(B[x]), infer=PARALLEL)
        pyro.sample(f"y_{t}", dist.Categorical((B[w] + A[x]) / 2), obs=rolls[t])


def emits_on_the_move(rolls):
    x = 0
    for t in pyro.markov(range(len(rolls))):
        old, x = x, pyro.sample(f"x_{t}", dist.Categorical(A[x]), infer=PARALLEL)
        pyro.sample(f"y_{t}", dist.Categorical((B[old] + A[x]) / 2), obs=rolls[t])
