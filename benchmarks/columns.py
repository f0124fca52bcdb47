"""Wide data, vector autoregressions and GLM-HMMs: EM and the default fit against dynamax, a posterior against NumPyro's
NUTS, and the memory for a genome's chromatin marks."""

import argparse
import importlib
import logging
import time
import tracemalloc
from functools import partial

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from hmmlearn.hmm import PoissonHMM
from numpy.testing import assert_allclose
from numpyro import distributions as dist
from scipy.special import expit, softmax
from timing import best_times

import ppl_hmm as ph

numpyro.set_host_device_count(4)
numpyro.enable_x64()
dynamax = importlib.import_module("dynamax.hidden_markov_model")  # which starts JAX, and so fixes its devices
logging.getLogger("hmmlearn").setLevel(logging.ERROR)

# The kind of job, its columns or inputs, its states and its steps.
MAIN = [
    ("Poisson", 80, 10, 12_000),
    ("Bernoulli", 9, 12, 200_000),
    ("autoregression", 8, 14, 20_000),
    ("logistic", 8, 3, 40_000),
]
OTHERS = [
    *[("Poisson", 20, 4, 30_000), ("Poisson", 200, 20, 5000), ("Bernoulli", 40, 6, 30_000), ("Normal", 30, 8, 20_000)],
    *[("autoregression", 3, 4, 30_000), ("autoregression", 12, 25, 30_000), ("logistic", 4, 2, 20_000)],
    *[("logistic", 15, 5, 50_000), ("choices", 5, 3, 30_000)],
]
UPDATES = 5


def path_of(states, steps, rng):
    """It stays with the chance 0.97, and else goes anywhere."""
    visits = np.cumsum(rng.random(steps) > 0.97)
    return rng.integers(states, size=visits[-1] + 1)[visits]


class Job:
    """Data drawn with NumPy; our model and its true values; and dynamax's model and those values."""

    def __init__(self, kind, size, states, steps, seed=0):
        self.kind, self.title, rng = kind, f"{kind} | {size} | {states} | {steps:,}", np.random.default_rng(seed)
        self.inputs, path = None, path_of(states, steps, rng)
        emission, values, self.peer, named = getattr(self, kind.lower())(size, states, path, rng)
        self.truth = {"pi": np.full(states, 1 / states), "A": 0.97 * np.eye(states) + 0.03 / states, **values}
        self.model = ph.HMM(states, emission=emission)
        named |= {"initial_probs": self.truth["pi"], "transition_matrix": self.truth["A"]}
        self.params, self.properties = self.peer.initialize(**{name: jnp.array(v) for name, v in named.items()})

    def poisson(self, size, states, path, rng):
        rate = rng.gamma(2, 0.5, size) * rng.lognormal(0, 0.4, (states, size))
        self.y, peer = rng.poisson(rate[path]), dynamax.PoissonHMM(states, size)
        return ph.Independent(ph.Poisson()), {"rate": rate}, peer, {"emission_rates": rate}

    def bernoulli(self, size, states, path, rng):
        probs = rng.beta(0.5, 1, (states, size)).clip(0.01, 0.99)
        self.y, peer = rng.binomial(1, probs[path]), dynamax.BernoulliHMM(states, size)
        return ph.Independent(ph.Bernoulli()), {"probs": probs}, peer, {"emission_probs": probs}

    def normal(self, size, states, path, rng):
        loc, scale = rng.normal(0, 0.4, (states, size)), rng.uniform(0.7, 1.4, (states, size))
        self.y, peer = rng.normal(loc[path], scale[path]), dynamax.DiagonalGaussianHMM(states, size)
        named = {"emission_means": loc, "emission_scale_diags": scale}
        return ph.Independent(ph.Normal()), {"loc": loc, "scale": scale}, peer, named

    def autoregression(self, size, states, path, rng):
        slopes, levels = (
            0.8 * np.linalg.qr(rng.normal(size=(states, size, size)))[0],
            rng.normal(0, 0.5, (states, size)),
        )
        roots = np.eye(size) + np.tril(rng.normal(0, 0.1, (states, size, size)))
        self.y, covariance = np.zeros((len(path), size)), roots @ roots.mT
        for step, state in enumerate(path[1:], 1):
            self.y[step] = levels[state] + slopes[state] @ self.y[step - 1] + roots[state] @ rng.normal(size=size)
        self.inputs, peer = np.roll(self.y, 1, 0), dynamax.LinearAutoregressiveHMM(states, size)
        named = {"emission_weights": slopes, "emission_biases": levels, "emission_covariances": covariance}
        values = {"loc_coef": np.dstack([levels, slopes]), "covariance": covariance}
        return ph.MultivariateNormal(ph.Formula("lag(y)")), values, peer, named

    def _formula(self, size, steps, rng):
        self.inputs = rng.normal(size=(steps, size))
        return ph.Formula(" + ".join(f"x{number}" for number in range(size))), np.insert(self.inputs, 0, 1.0, 1)

    def logistic(self, size, states, path, rng):
        (formula, x), coef = self._formula(size, len(path), rng), rng.normal(size=(states, 1 + size))
        self.y, peer = rng.binomial(1, expit((coef[path] * x).sum(1))), dynamax.LogisticRegressionHMM(states, size)
        named = {"emission_weights": coef[:, 1:], "emission_biases": coef[:, 0]}
        return ph.Bernoulli(formula), {"probs_coef": coef}, peer, named

    def choices(self, size, states, path, rng):
        formula, x = self._formula(size, len(path), rng)
        coef = np.insert(rng.normal(size=(states, 2, 1 + size)), 0, 0.0, 1)
        self.y = rng.multinomial(1, softmax(np.einsum("tcp,tp->tc", coef[path], x), 1)).argmax(1)
        named = {"emission_weights": coef[..., 1:], "emission_biases": coef[..., 0]}
        return (
            ph.Categorical(formula),
            {"B_coef": coef[:, 1:]},
            dynamax.CategoricalRegressionHMM(states, 3, size),
            named,
        )

    def data(self):
        if self.kind not in ("logistic", "choices"):
            return self.y
        return ph.Sequences(pd.DataFrame(self.inputs).add_prefix("x").assign(y=self.y), columns="y")

    def dynamax_update(self):
        """Its E-step and M-step, jitted, on data that are already on its device."""
        y, inputs = jnp.array(self.y)[None], None if self.inputs is None else jnp.array(self.inputs)[None]
        state = self.peer.initialize_m_step_state(self.params, self.properties)

        @jax.jit
        def update(params, y, inputs):
            statistics, totals = jax.vmap(partial(self.peer.e_step, params))(y, inputs)
            return self.peer.m_step(params, self.properties, statistics, state)[0], totals.sum()

        # dynamax scores an autoregression's first row too.
        ours = ph.log_likelihood(self.model, self.data(), self.truth)
        assert_allclose(update(self.params, y, inputs)[1], ours, 1e-3 if self.kind == "autoregression" else 1e-9)
        return lambda: jax.block_until_ready(update(self.params, y, inputs))

    def hmmlearn_updates(self):
        model = PoissonHMM(len(self.truth["A"]), implementation="scaling", init_params="", n_iter=UPDATES, tol=-np.inf)
        model.startprob_, model.transmat_, model.lambdas_ = self.truth.values()
        return model.fit(self.y)


def em(jobs, seeds):
    """The best optimum is the higher of the default fits and the one that EM reaches from the truth."""
    print("| job | columns | states | steps | our update, ms | dynamax's | hmmlearn's | ratio ", end="")
    print("| default fit, s | 50 of dynamax's | short of the best |\n" + "|---" * 11 + "|")
    for job in (Job(*own) for own in jobs):
        data = job.data()
        rivals = {
            "ours": partial(ph.fit, job.model, data, init=job.truth, max_iter=UPDATES, tol=0),
            "dynamax": job.dynamax_update(),
        }
        rivals["ours"]()
        times = best_times(rivals | ({"hmmlearn": job.hmmlearn_updates} if job.kind == "Poisson" else {}))
        ours, peer, other = times["ours"] / UPDATES, times["dynamax"], times.get("hmmlearn", np.inf) / UPDATES
        ph.fit(job.model, data, restarts=2, max_iter=2, tol=0, seed=0, progress=False)  # compiles the search
        heights, seconds = [], []
        for seed in range(seeds):
            began = time.perf_counter()
            heights.append(ph.fit(job.model, data, seed=seed, progress=False).history[-1])
            seconds.append(time.perf_counter() - began)
        best = max(*heights, ph.fit(job.model, data, init=job.truth).history[-1])
        cells = [f"{1e3 * each:.1f}".replace("inf", "") for each in (ours, peer, other)]
        cells += [
            f"{min(peer, other) / ours:.1f}",
            f"{np.median(seconds):.2f}",
            f"{50 * peer:.2f}",
            f"{best - min(heights):.2f}",
        ]
        print(f"| {job.title} |", " | ".join(cells), "|", flush=True)


def glm_program(states, x, y):
    pi = numpyro.sample("pi", dist.Dirichlet(jnp.full(states, 0.5)))
    A = numpyro.sample("A", dist.Dirichlet(np.where(np.eye(states), 0.5, 0.5 / (states - 1))).to_event(1))
    coef = numpyro.sample("probs_coef", dist.Normal(0, 2.5).expand([states, x.shape[1]]).to_event(2))

    def step(predicted, likelihood):
        alpha = predicted * likelihood
        return alpha @ A / alpha.sum(), alpha.sum()

    numpyro.factor("y", jnp.log(jax.lax.scan(step, pi, jax.nn.sigmoid((2 * y[:, None] - 1) * (x @ coef.T)))[1]).sum())


def posterior(sizes):
    """NumPyro starts from the truth, which spares it any search. Each time is that of the whole call."""
    print("| job | inputs | states | steps | our ESS/s (seconds) | NumPyro's | ratio |\n" + "|---" * 7 + "|")
    for number, job in enumerate(Job("logistic", *size) for size in sizes):
        x, states = np.insert(job.inputs, 0, 1.0, 1), len(job.truth["A"])
        sampler = numpyro.infer.NUTS(
            partial(glm_program, states), init_strategy=numpyro.infer.init_to_value(values=job.truth)
        )
        mcmc = numpyro.infer.MCMC(sampler, num_warmup=300, num_samples=1000, num_chains=4, progress_bar=False)

        def theirs(mcmc=mcmc, x=x, job=job):
            mcmc.run(jax.random.key(0), x, job.y)
            return {name: np.asarray(draws) for name, draws in mcmc.get_samples(group_by_chain=True).items()}

        def ours(job=job, **options):
            return ph.sample_posterior(job.model, job.data(), seed=0, progress=False, **options).posterior

        if not number:
            ours(draws=10, warmup=10, chains=1)  # compiles the kernels
        rates, cells, means = [], [], []
        for sample in (ours, theirs):
            began = time.perf_counter()
            draws = sample()
            seconds = time.perf_counter() - began
            flat = np.concatenate([np.asarray(draws[name]).reshape(4, 1000, -1) for name in job.truth], -1)
            rates.append(min(az.ess(flat[..., column]) for column in range(flat.shape[-1])) / seconds)
            cells.append(f"{rates[-1]:,.0f} ({seconds:.1f})")
            means.append(np.sort(np.asarray(draws["probs_coef"]).mean((0, 1)), 0))
        assert_allclose(*means, atol=0.03)
        print(f"| {job.title} | {cells[0]} | {cells[1]} | {rates[0] / rates[1]:.1f} |", flush=True)


def chromosome(number, steps, states=15, marks=10):
    probs, rng = np.random.default_rng(0).beta(0.4, 1, (states, marks)).clip(0.005, 0.99), np.random.default_rng(number)
    return (rng.random((steps, marks), np.float32) < probs.astype(np.float32)[path_of(states, steps, rng)]).view(
        np.uint8
    )


def memory(chromosomes=20, steps=750_000):
    import dask.bag
    from dask.distributed import Client

    model, make = ph.HMM(15, emission=ph.Independent(ph.Bernoulli())), partial(chromosome, steps=steps)
    genome = ph.Sequences(
        np.concatenate([make(number) for number in range(chromosomes)]), lengths=[steps] * chromosomes
    )
    ph.fit(model, make(0), restarts=2, max_iter=2, tol=0, seed=0, progress=False)
    tracemalloc.start()
    began, fit = time.perf_counter(), ph.fit(model, genome, seed=0, progress=False)
    seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{chromosomes * steps:,} bins: {seconds:.0f} s, {peak / 1e6:.0f} MB beyond the data, {fit.log_likelihood:.4f}",
        flush=True,
    )
    with Client(processes=False, dashboard_address="127.0.0.1:0"):
        bag = dask.bag.range(chromosomes, npartitions=4).map(make).persist()
        began, spread = time.perf_counter(), ph.fit(model, bag, seed=0, progress=False)
    print(f"On Dask: {time.perf_counter() - began:.0f} s, {spread.log_likelihood:.4f}")
    assert_allclose(spread.params["probs"], fit.params["probs"], atol=1e-6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["em", "sizes", "posterior", "memory"])
    parser.add_argument("--seeds", type=int, default=3, help="of the default fit")
    options = parser.parse_args()
    parts = {
        "em": partial(em, MAIN, options.seeds),
        "sizes": partial(em, OTHERS, options.seeds),
        "posterior": partial(posterior, [(4, 3, 5000), (8, 3, 40_000)]),
        "memory": memory,
    }
    for part in options.parts or parts:
        parts[part]()
