"""Smoothing over a posterior against dynamax under vmap, structured models and programs over one against a plain HMM,
and a stream's update against hmmlearn's score of one step.

python benchmarks/workflow.py
"""

import tracemalloc
from functools import partial

import jax
import numpy as np
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from dynamax.hidden_markov_model import hmm_smoother
from peers import _scores, hmmlearn_jobs
from timing import best_times

import ppl_hmm as ph

DRAWS, STEPS = 4000, 2000
FAMILIES = {
    "symbols": ph.Categorical,
    "Poisson": ph.Poisson,
    "Normal": ph.Normal,
    "multivariate": ph.MultivariateNormal,
}
rng = np.random.default_rng(0)


def draws_of(family, states, count):
    """Scattered about one sticky model, as a posterior's are."""
    jitter, places = rng.normal(1, 0.03, (count, states)), np.arange(1.0, states + 1)
    moves = np.stack([rng.dirichlet(row, count) for row in 10 + 300 * np.eye(states)], 1)
    emission = {
        "symbols": {"B": np.stack([rng.dirichlet(row, count) for row in 20 + 200 * np.eye(states, 8)], 1)},
        "Poisson": {"rate": 4 * places * jitter},
        "Normal": {"loc": 2 * places * jitter, "scale": jitter},
        "multivariate": {
            "loc": (places * jitter)[..., None] * [2, -1],
            "covariance": jitter[..., None, None] * [[1, 0.3], [0.3, 1]],
        },
    }[family]
    return {"pi": rng.dirichlet(np.ones(states), count), "A": moves, **emission}


def known(family, draws):
    params = {name: values[0] for name, values in draws.items()}
    emission = FAMILIES[family](*[values for name, values in params.items() if name not in ("pi", "A")])
    return ph.HMM(len(params["pi"]), params["pi"], params["A"], emission), params


def as_posterior(draws):
    return xr.Dataset(
        {k: (("chain", "draw", *[f"{k}{n}" for n in range(v.ndim - 1)]), v[None]) for k, v in draws.items()}
    )


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def smoothing(family, states):
    draws = draws_of(family, states, DRAWS)
    model, posterior = known(family, draws)[0], as_posterior(draws)
    values = ph.simulate(model, STEPS, seed=0).observations

    def one(params, x):
        scores = _scores(family, params, x)
        return hmm_smoother(params["pi"], params["A"], scores).smoothed_probs

    mean, args = jax.jit(lambda *args: jax.vmap(one, (0, None))(*args).mean(0)), jax.device_put((draws, values))
    rivals = {"ours": lambda: ph.smooth(model, values, posterior).probs, "peer": lambda: np.asarray(mean(*args))}
    np.testing.assert_allclose(rivals["ours"](), rivals["peer"](), atol=1e-9)
    best = best_times(rivals, rounds=3)
    few, all_of_them = (
        peak_bytes(lambda: ph.smooth(model, values, posterior.isel(draw=slice(400)))),
        peak_bytes(rivals["ours"]),
    )
    print(
        f"| {family} | {states} | {best['ours'] * 1e3:.0f} ms | {best['peer'] * 1e3:.0f} ms | "
        f"{best['peer'] / best['ours']:.1f}x | {few / 1e6:.1f} MB | {all_of_them / 1e6:.1f} MB |",
        flush=True,
    )


def program(values):
    pi = pyro.sample("pi", dist.Dirichlet(torch.ones(3)))
    A = pyro.sample("A", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
    with pyro.plate("state", 3):
        loc, scale = pyro.sample("loc", dist.Normal(0.0, 10.0)), pyro.sample("scale", dist.HalfNormal(5.0))
    ph.hidden_chain("z", pi, A, dist.Normal(loc, scale), obs=values)


def structures():
    draws = draws_of("Normal", 3, DRAWS)
    moves, loc, scale = {name: draws[name] for name in ("pi", "A")}, draws["loc"], draws["scale"]
    pairs = {"loc": loc[..., None] + [-1, 1], "scale": scale[..., None] * [1, 1]}
    models = {
        "plain Normal": (ph.HMM(3, emission=ph.Normal()), draws),
        "autoregression": (
            ph.HMM(3, emission=ph.Normal(ph.Formula("lag(y)"))),
            moves | {"loc_coef": loc[..., None] * [0.7, 0.05], "scale": scale},
        ),
        "mixture of two Normals": (
            ph.HMM(3, emission=ph.Mixture(ph.Normal())),
            moves | pairs | {"mixture_weights": rng.dirichlet([9, 9], loc.shape)},
        ),
        "Gamma": (ph.HMM(3, emission=ph.Emission(dist.Gamma)), moves | {"concentration": loc**2, "rate": loc}),
        "program": (program, draws),
    }
    for name, (model, values) in models.items():
        posterior, jobs = as_posterior(values), {}
        for steps in (100, STEPS):
            data = np.abs(ph.simulate(known("Normal", draws)[0], steps, seed=0).observations)
            jobs["smooth", steps] = partial(ph.smooth, model, data, posterior)
            jobs["forecast", steps] = partial(ph.forecast, model, data, posterior, steps=12, seed=0)
        best = best_times(jobs, rounds=2)
        print(
            f"| {name} | " + " | ".join(f"{best[job] / DRAWS * 1e6:.0f} us" for job in sorted(jobs)[::-1]) + " |",
            flush=True,
        )


def streaming(family, states):
    model, params = known(family, draws_of(family, states, 1))
    values, stream = ph.simulate(model, 200, seed=0).observations, ph.Stream(model)
    scorers = [hmmlearn_jobs(family, params, values[t : t + 1], None, 1)["likelihood"] for t in range(len(values))]
    rivals = {"ours": lambda: [stream.update(value) for value in values], "peer": lambda: [job() for job in scorers]}
    rivals["ours"]()
    np.testing.assert_allclose(stream.log_likelihood, hmmlearn_jobs(family, params, values, None, 1)["likelihood"]())
    ours, peer = (seconds / len(values) * 1e6 for seconds in best_times(rivals).values())
    print(f"| {family} | {states} | {ours:.1f} us | {peer:.0f} us | {ours / peer:.3f} |", flush=True)


print(f"Smoothing over {DRAWS:,} draws of {STEPS:,} steps. The target is 2x.\n")
print("| emission | states | ppl_hmm | dynamax | ratio | peak memory, 400 draws | 4,000 draws |\n" + "|---" * 7 + "|")
for family, states in (("symbols", 2), ("Poisson", 3), ("Normal", 3), ("Normal", 8)):
    smoothing(family, states)
print(f"\nThe time of each of {DRAWS:,} draws, with three states.\n")
print(f"| model | smooth, {STEPS:,} steps | 100 steps | forecast, {STEPS:,} steps | 100 steps |\n" + "|---" * 5 + "|")
structures()
print("\nOne step of a stream. The target is a share below 0.2.\n")
print("| emission | states | Stream.update | hmmlearn's score | share |\n|---|---|---|---|---|")
for family, states in (("symbols", 2), ("Poisson", 3), ("Normal", 3), ("Normal", 8), ("multivariate", 3)):
    streaming(family, states)
