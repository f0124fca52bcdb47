"""Time a `pyro.markov` loop against Pyro's gradients and `hidden_chain`: `python -m benchmarks.from_pyro`."""

import resource
import time
import warnings
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from pyro.infer.autoguide import AutoDelta

import ppl_hmm as ph
from ppl_hmm.engine.binding import bind

rng = np.random.default_rng(0)
SONGS, STEPS, TONES, STATES = 200, 70, 48, 12  # about the size of Bach's chorales


def song_unknowns():
    A = pyro.sample("A", dist.Dirichlet(0.9 * torch.eye(STATES) + 0.1).to_event(1))
    return A, pyro.sample("probs", dist.Beta(0.1, 0.9).expand([STATES, TONES]).to_event(2))


def songs_looped(songs):
    (A, probs), x, tones = song_unknowns(), 0, pyro.plate("tones", TONES, dim=-1)
    with pyro.plate("songs", len(songs), dim=-2):
        for t in pyro.markov(range(songs.shape[1])):
            x = pyro.sample(f"x_{t}", dist.Categorical(A[x]), infer={"enumerate": "parallel"})
            with tones:
                pyro.sample(f"y_{t}", dist.Bernoulli(probs[x.squeeze(-1)]), obs=songs[:, t])


def songs_chained(songs):
    A, probs = song_unknowns()
    ph.hidden_chain("z", A[0], A, dist.Bernoulli(probs).to_event(1), obs=songs)


def level_unknowns():
    A = pyro.sample("A", dist.Dirichlet(torch.full((3, 3), 2.0)).to_event(1))
    return A, pyro.sample("loc", dist.Normal(torch.zeros(3), 5.0).to_event(1))


def levels_looped(levels):
    (A, loc), probs = level_unknowns(), torch.ones(3) / 3
    for t in pyro.markov(range(len(levels))):
        z = pyro.sample(f"z_{t}", dist.Categorical(probs), infer={"enumerate": "parallel"})
        pyro.sample(f"y_{t}", dist.StudentT(5.0, loc[z], 1.0), obs=levels[t])
        probs = A[z]


def levels_chained(levels):
    A, loc = level_unknowns()
    ph.hidden_chain("z", torch.ones(3) / 3, A, dist.StudentT(5.0, loc, 1.0), obs=levels)


def seconds(*calls):
    """Each one's least CPU time. They take turns."""

    def once(call):
        began = time.process_time()
        call()
        return time.process_time() - began

    return np.min([list(map(once, calls)) for _ in range(3)], 0)


def beside_the_chain(looped, chained, data, fit, **options):
    posterior = ph.sample_posterior(chained, data, seed=0, **options)
    verbs = {
        "fit": partial(ph.fit, seed=0),
        "sample_posterior": partial(ph.sample_posterior, seed=0, **options),
        "smooth over it": partial(ph.smooth, params=posterior),
    }
    (reading,) = seconds(lambda: bind(looped, data, fit).declaration())
    print(f"  reading the loop: {reading:.2f} s")
    for name, verb in verbs.items():
        loop, chain = seconds(partial(verb, looped, data), partial(verb, chained, data))
        print(
            f"  {name}: loop {loop:.2f} s, chain {chain:.2f} s; after the reading, {(loop - reading) / chain:.2f} times"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ph.ConvergenceWarning)
    A = 0.85 * np.eye(STATES) + 0.15 * rng.dirichlet(np.full(STATES, 0.5), STATES)
    truth = {"A": A, "probs": rng.beta(0.3, 1.5, (STATES, TONES))}
    songs = ph.simulate(songs_chained, torch.zeros(SONGS, STEPS, TONES), truth, seed=0).observations
    songs = torch.tensor(songs).float().reshape(SONGS, STEPS, TONES)
    fit = ph.fit(songs_looped, songs, seed=0)
    print(f"{SONGS} x {STEPS} x {TONES}, {STATES} states: peak {resource.getrusage(0).ru_maxrss / 2**20:.2f} GiB")
    print(f"  log-likelihood {fit.log_likelihood - ph.log_likelihood(songs_chained, songs, truth):+.0f} on the truth's")
    guide, elbo = AutoDelta(poutine.block(songs_looped, expose=["A", "probs"])), TraceEnum_ELBO(max_plate_nesting=2)
    ours, theirs = seconds(
        partial(ph.fit, songs_looped, songs), partial(elbo.loss_and_grads, songs_looped, guide, songs)
    )
    print(f"  fit {ours:.2f} s, or {ours / theirs:.1f} of Pyro's gradients", flush=True)
    beside_the_chain(songs_looped, songs_chained, songs, fit, draws=50, warmup=50, thin=1, chains=2, init=fit)

    truth = {"A": 0.85 * np.eye(3) + 0.05, "loc": [-3.0, 0.0, 3.0]}
    levels = torch.tensor(ph.simulate(levels_chained, 500, truth, seed=0).observations)
    print("500 steps of Student's t, 3 states")
    beside_the_chain(levels_looped, levels_chained, levels, truth)
