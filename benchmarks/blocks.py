"""Structured models that have closed forms: against the plain model, against NUTS, and against NumPyro.

Name sections to run only those: spellings, samplers, numpyro.
"""

import sys
import time
import warnings
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
from timing import best_times

import ppl_hmm as ph

STATES, STEPS = 3, 2000
PI, A = np.full(STATES, 1 / STATES), 0.9 * np.eye(STATES) + 0.1 / STATES


def simulated(model, truth, columns):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=STEPS)} | dict.fromkeys(columns, np.nan))
    drawn = ph.simulate(model, ph.Sequences(frame, columns=columns), truth, seed=0).observations
    frame[columns] = np.reshape(drawn, (STEPS, -1))
    return frame, ph.Sequences(frame, columns=columns)


def spellings():
    print("| model | fit, against the plain model's | posterior |\n|---|---|---|")
    line = simulated(ph.HMM(STATES, PI, A, ph.Normal([0, 3, 6], 1)), None, ["y"])[1]
    plane = simulated(ph.HMM(STATES, PI, A, ph.MultivariateNormal(3 * np.eye(3), np.eye(3))), None, list("abc"))[1]
    for name, plain, other, data in [
        ("`Independent(y=Normal())`", ph.Normal(), ph.Independent(y=ph.Normal()), line),
        ("`Emission(dist.Normal)`", ph.Normal(), ph.Emission(dist.Normal), line),
        ("a shared scale", ph.Normal(), ph.Normal(scale=ph.Shared()), line),
        ("a shared covariance", ph.MultivariateNormal(), ph.MultivariateNormal(covariance=ph.Shared()), plane),
        ("a diagonal covariance", ph.MultivariateNormal(), ph.DiagonalNormal(), plane),
    ]:
        ratios = []
        for verb in (ph.fit, ph.sample_posterior):
            models = {"plain": ph.HMM(STATES, emission=plain), "other": ph.HMM(STATES, emission=other)}
            calls = {key: partial(verb, model, data, seed=0, progress=False) for key, model in models.items()}
            best = best_times(calls, rounds=3)
            ratios.append(f"{best['other'] / best['plain']:.2f} ({best['other']:.3f} s)")
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)


def rate(sampler, names):
    """The least bulk ESS a second, the seconds, and each entry's mean with the variance of that."""
    began, draws = time.perf_counter(), sampler()
    draws = np.concatenate([np.asarray(draws[name]).reshape(4, 1000, -1) for name in names], -1)
    seconds, ess = time.perf_counter() - began, np.array([az.ess(column) for column in draws.transpose(2, 0, 1)])
    return ess.min() / seconds, seconds, draws.mean((0, 1)), draws.var((0, 1)) / ess


def compared(name, first, second):
    assert (np.abs(first[2] - second[2]) < 5 * np.sqrt(first[3] + second[3])).all(), "the posteriors disagree"
    cells = [f"{own[0]:,.0f} ({own[1]:.2f})" for own in (first, second)]
    print(f"| {name} | {cells[0]} | {cells[1]} | {first[0] / second[0]:.1f} |", flush=True)


def ours(model, data, method="auto"):
    ph.sample_posterior(model, data, method=method, draws=10, warmup=10, seed=0, progress=False)  # compiles
    return lambda: ph.sample_posterior(model, data, method=method, seed=1, progress=False).posterior


def samplers():
    print("\n| model, and the default's sampler | Gibbs: ESS/s (seconds) | NUTS | ratio |\n|---|---|---|---|")
    mixed = {"loc": [[0, 3], [10, 13], [20, 23]], "scale": 0.7, "mixture_weights": np.full((3, 2), 0.5)}
    for name, structure, truth in [
        ("a shared scale", {"emission": ph.Normal(scale=ph.Shared())}, {"loc": [0, 3, 6], "scale": 1}),
        ("a stationary start", {"pi": "stationary", "emission": ph.Poisson()}, {"rate": [1, 6, 15]}),
        ("`Mixture`", {"emission": ph.Mixture(ph.Normal())}, mixed),
        ("`ZeroInflated`", {"emission": ph.ZeroInflated(ph.Poisson())}, {"rate": [3, 10, 25], "zero_mass": 0.2}),
        ("`Gamma`", {"emission": ph.Gamma()}, {"mean": [1, 4, 12], "sd": [0.5, 1.5, 3]}),
    ]:
        model = ph.HMM(STATES, A=None, **{"pi": PI} | structure)
        data, names = simulated(model, truth | {"A": A}, ["y"])[1], ["A", *truth]
        method = ph.sample_posterior(model, data, draws=10, warmup=10, progress=False).posterior.attrs["method"]
        compared(f"{name}: {method}", *(rate(ours(model, data, own), names) for own in ("gibbs", "nuts")))


def numpyro():
    """The priors are weak on both sides, so that the posteriors agree. NumPyro starts at the truth."""
    import jax
    import jax.numpy as jnp
    import numpyro as npr
    import numpyro.distributions as nd
    from numpyro.infer import MCMC, NUTS, init_to_value

    npr.set_host_device_count(4)
    npr.enable_x64()

    def real(name, *shape):
        return npr.sample(name, nd.Normal(0, 20).expand(shape))

    def positive(name, *shape):
        return npr.sample(name, nd.HalfNormal(20).expand(shape))

    def regression(c):
        coef = real("loc_coef", 3, 2)
        return nd.Normal(coef[:, 0] + coef[:, 1] * c["x"], positive("scale", 3)).log_prob(c["y"])

    def shared(c):
        return nd.Normal(real("loc", 3), positive("scale")).log_prob(c["y"])

    def streams(c):
        logs = nd.Normal(real("y_loc", 3), positive("y_scale", 3)).log_prob(c["y"])
        logs += nd.Poisson(positive("n_rate", 3)).log_prob(c["n"])
        return logs + nd.Bernoulli(npr.sample("b_probs", nd.Beta(0.5, 0.5).expand((3,)))).log_prob(c["b"])

    def theirs(log_probs, columns, truth):
        def program():
            A = npr.sample("A", nd.Dirichlet(0.25 + 0.25 * jnp.eye(STATES)))

            def step(predicted, likelihood):
                alpha = predicted * likelihood
                return alpha @ A / alpha.sum(), alpha.sum()

            npr.factor("data", jnp.log(jax.lax.scan(step, jnp.array(PI), jnp.exp(log_probs(columns)))[1]).sum())

        sampler = NUTS(program, init_strategy=init_to_value(values=truth))
        mcmc = MCMC(sampler, num_warmup=500, num_samples=1000, num_chains=4, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return mcmc.get_samples(group_by_chain=True)

    print("\n| model | ppl_hmm: ESS/s (seconds) | NumPyro | ratio |\n|---|---|---|---|")
    mixed = {"y_loc": [0, 2, 4], "y_scale": [1, 1, 1], "n_rate": [1, 5, 2], "b_probs": [0.2, 0.5, 0.8]}
    lines = {"loc_coef": [[0, 1], [3, -1], [6, 0.5]], "scale": [0.7, 1, 1.3]}
    three = ph.Independent(y=ph.Normal(), n=ph.Poisson(), b=ph.Bernoulli())
    for name, emission, log_probs, truth, columns in [
        ("a switching regression", ph.Normal(ph.Formula("x")), regression, lines, ["y"]),
        ("a shared scale", ph.Normal(scale=ph.Shared()), shared, {"loc": [0, 3, 6], "scale": 1}, ["y"]),
        ("three mixed streams", three, streams, mixed, ["y", "n", "b"]),
    ]:
        truth = {key: np.array(value, float) for key, value in (truth | {"A": A}).items()}
        frame, data = simulated(model := ph.HMM(STATES, PI, emission=emission), truth, columns)
        peer = partial(theirs, log_probs, {key: own.to_numpy()[:, None] for key, own in frame.items()}, truth)
        if log_probs is regression:
            peer()  # JAX's own first call
        compared(name, rate(ours(model, data), truth), rate(peer, truth))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for section in (spellings, samplers, numpyro):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
