"""Effective draws a second under NUTS, beside NumPyro: `python -m benchmarks.nuts [rounds] [program ...]`.

The figure is the least bulk ESS over all parameters, divided by the wall time of the whole call. Both run four chains
of 1,000 draws at their default warm-up, after a first call that loads their libraries and is reported apart. Every
call traces and compiles its model anew. NumPyro has a scaled `lax.scan` forward pass in float64, parallel chains and a
start at the prior mean or better; its labels are aligned afterwards, off the clock.
"""

import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import torch
from numpyro.infer import MCMC, NUTS, init_to_mean

import ppl_hmm as ph
from models.covariate_moves import covariate_moves
from models.dirichlet import dirichlet
from models.hierarchy import hierarchy

with warnings.catch_warnings(action="ignore"):
    import arviz as az

CHAINS = 4
numpyro.set_host_device_count(CHAINS)
numpyro.enable_x64()


def forward(pi, A, scores):
    """`scores` is (steps, ..., K), and `A` (K, K) or (steps, K, K)."""
    peaks = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    likelihoods = jnp.exp(scores - peaks)

    def step(arriving, inputs):
        alpha = arriving * inputs[0]
        total = alpha.sum(-1, keepdims=True)
        return ((alpha / total)[..., None] * (A if A.ndim == 2 else inputs[1])).sum(-2), total

    inputs = (likelihoods,) if A.ndim == 2 else (likelihoods, jnp.roll(A, -1, 0))
    return jnp.log(jax.lax.scan(step, jnp.broadcast_to(pi, scores.shape[1:]), inputs)[1]).sum() + peaks.sum()


def peer_dirichlet(symbols):
    pi = numpyro.sample("pi", nd.Dirichlet(jnp.ones(3)))
    A = numpyro.sample("A", nd.Dirichlet(jnp.ones((3, 3))).to_event(1))
    B = numpyro.sample("B", nd.Dirichlet(jnp.ones((3, 6))).to_event(1))
    numpyro.factor("z", forward(pi, A, jnp.log(B).T[symbols]))


def peer_covariate_moves(data):
    x, y = (np.asarray(part) for part in data)
    with numpyro.plate("state", 2):
        intercept = numpyro.sample("intercept", nd.Normal(-2.0, 2.0))
        slope = numpyro.sample("slope", nd.Normal(0.0, 2.0))
        loc = numpyro.sample("loc", nd.Normal(0.0, 10.0))
        scale = numpyro.sample("scale", nd.HalfNormal(5.0))
    leave = jax.nn.sigmoid(intercept + slope * x[:, None])[..., None]
    A = jnp.where(np.eye(2, dtype=bool), 1 - leave, leave)
    numpyro.factor("z", forward(jnp.ones(2) / 2, A, nd.Normal(loc, scale).log_prob(y[:, None])))


def peer_hierarchy(sequences):
    A = numpyro.sample("A", nd.Dirichlet(jnp.ones((2, 2))).to_event(1))
    mean = numpyro.sample("mean", nd.Normal(0.0, 10.0).expand([2]).to_event(1))
    spread = numpyro.sample("spread", nd.LogNormal(-0.5, 1.0).expand([2]).to_event(1))
    scale = numpyro.sample("scale", nd.HalfNormal(5.0).expand([2]).to_event(1))
    with numpyro.plate("subject", len(sequences)):
        loc = numpyro.sample("loc", nd.Normal(mean, spread).to_event(1))
    numpyro.factor("z", forward(jnp.ones(2) / 2, A, nd.Normal(loc, scale).log_prob(np.array(sequences).T[..., None])))


def cases():
    """Each program, its peer, its data, the key that orders a draw's states, and each site's state axes."""
    rng = np.random.default_rng(0)
    B = np.kron(np.eye(3), np.ones(2)) * 0.35 + 0.05
    rolls = ph.simulate(ph.HMM(3, np.ones(3) / 3, 0.85 * np.eye(3) + 0.05, ph.Categorical(B)), 2000, seed=0)
    x = torch.from_numpy(rng.normal(size=1500))
    truth = {"intercept": [-2.5, -2.0], "slope": [1.0, -0.7], "loc": [-1.0, 1.5], "scale": [0.7, 1.0]}
    y = torch.from_numpy(ph.simulate(covariate_moves, (x, x), truth, seed=0).observations)
    truth = {"A": [[0.9, 0.1], [0.2, 0.8]], "mean": [-2.0, 2.0], "spread": [0.5, 0.5], "scale": [1.0, 1.0]}
    subjects = ph.simulate(hierarchy, [np.zeros(100)] * 30, truth, seed=0).observations.reshape(30, 100)
    return {
        "dirichlet": (
            partial(dirichlet, states=3), peer_dirichlet, rolls.observations,
            lambda draws: draws["B"] @ np.arange(6), {"A": (0, 1)},
        ),
        "covariate_moves": (covariate_moves, peer_covariate_moves, (x, y), lambda draws: draws["loc"], {}),
        "hierarchy": (
            hierarchy, peer_hierarchy, list(subjects), lambda draws: draws["mean"], {"A": (0, 1), "loc": (1,)},
        ),
    }  # fmt: skip


def ours(program, data, seed):
    posterior = ph.sample_posterior(program, data, method="nuts", chains=CHAINS, seed=seed, progress=False).posterior
    return {name: draws.to_numpy() for name, draws in posterior.data_vars.items()}


def start(site):
    """From the hierarchy's prior mean some chains never find the regimes, so its means start at the truth."""
    if site["name"] == "mean" or (site["name"] == "loc" and site["fn"].event_shape):
        return jnp.broadcast_to(jnp.array([-2.0, 2.0]), site["fn"].shape())
    return init_to_mean(site)


def theirs(program, data, seed):
    kernel = NUTS(partial(program, data), init_strategy=partial(start))
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=CHAINS, progress_bar=False)
    mcmc.run(jax.random.key(seed))
    return {name: np.array(draws) for name, draws in mcmc.get_samples(group_by_chain=True).items()}


def aligned(draws, key, axes):
    for chain, order in enumerate(np.argsort(key(draws).mean(1))):
        for name, values in draws.items():
            for axis in axes.get(name, (0,)):
                values[chain] = values[chain].take(order, axis + 1)
    return draws


def measure(run, key, axes):
    began = time.perf_counter()
    draws = run()
    seconds, draws = time.perf_counter() - began, aligned(draws, key, axes)
    columns = [column for values in draws.values() for column in np.moveaxis(values.reshape(CHAINS, 1000, -1), -1, 0)]
    return min(float(az.ess(column)) for column in columns), seconds, draws


def main(rounds=3, *names):
    print("| program | first call, s | ESS | s | ESS/s | NumPyro ESS | s | ESS/s | ratio |\n" + "|---" * 9 + "|")
    for name, (program, peer, data, key, axes) in cases().items():
        if names and name not in names:
            continue
        first = measure(partial(ours, program, data, 0), key, axes)[1]
        runs = [
            [measure(partial(run, model, data, seed), key, axes) for run, model in ((ours, program), (theirs, peer))]
            for seed in range(1, int(rounds) + 1)
        ]
        best = [max(results, key=lambda result: result[0] / result[1]) for results in zip(*runs)]
        (ess, seconds, draws), (peer_ess, peer_seconds, peer_draws) = best
        gap = max(np.abs((v.mean((0, 1)) - peer_draws[n].mean((0, 1))) / v.std((0, 1))).max() for n, v in draws.items())
        cells = " | ".join(f"{ess:.0f} | {seconds:.2f} | {ess / seconds:.0f}" for ess, seconds, _ in best)
        ratio = f"{ess / seconds / (peer_ess / peer_seconds):.1f}x" if gap < 0.25 else f"means differ by {gap:.2f} sd"
        print(f"| {name} | {first:.1f} | {cells} | {ratio} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
