"""The default posterior against NumPyro's NUTS: the least bulk ESS, over the wall time of the whole call."""

import time

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_mean

import ppl_hmm as ph

numpyro.set_host_device_count(4)
numpyro.enable_x64()

STATES, SYMBOLS, STEPS = 3, 6, 2000


def program(rolls):
    pi = numpyro.sample("pi", dist.Dirichlet(jnp.full(STATES, 0.5)))
    A = numpyro.sample("A", dist.Dirichlet(0.25 + 0.25 * jnp.eye(STATES)).to_event(1))
    B = numpyro.sample("B", dist.Dirichlet(jnp.full((STATES, SYMBOLS), 0.5)).to_event(1))

    def step(predicted, likelihood):
        alpha = predicted * likelihood
        return alpha @ A / alpha.sum(), alpha.sum()

    numpyro.factor("rolls", jnp.log(jax.lax.scan(step, pi, B.T[rolls])[1]).sum())


def with_numpyro(rolls, seed):
    mcmc = MCMC(
        NUTS(program, init_strategy=init_to_mean), num_warmup=500, num_samples=1000, num_chains=4, progress_bar=False
    )
    mcmc.run(jax.random.key(seed), rolls)
    return {name: np.asarray(draws) for name, draws in mcmc.get_samples(group_by_chain=True).items()}


def with_gibbs(rolls, seed):
    posterior = ph.sample_posterior(
        ph.HMM(STATES, emission=ph.Categorical()), rolls, seed=seed, progress=False
    ).posterior
    return {name: posterior[name].to_numpy() for name in ("pi", "A", "B")}


def aligned(draws):
    """Each chain's states in order of their mean symbol, so that labels cost neither sampler any ESS."""
    orders = np.argsort((draws["B"] @ np.arange(SYMBOLS)).mean(1))
    draws = {
        name: np.stack([chain[:, order] for chain, order in zip(values, orders)]) for name, values in draws.items()
    }
    draws["A"] = np.stack([chain[..., order] for chain, order in zip(draws["A"], orders)])
    return np.concatenate([draws[name].reshape(4, 1000, -1) for name in ("pi", "A", "B")], -1)


def main():
    print(
        "| stay | favoured symbols | ppl_hmm ESS/s (seconds) | NumPyro ESS/s (seconds) | ratio |\n|---|---|---|---|---|"
    )
    for number, (stay, favoured) in enumerate([(0.9, 0.8), (0.9, 0.8), (0.95, 0.7), (0.8, 0.8), (0.9, 0.65)]):
        A = stay * np.eye(STATES) + (1 - stay) / 2 * (1 - np.eye(STATES))
        B = np.where(np.arange(SYMBOLS) // 2 == np.arange(STATES)[:, None], favoured / 2, (1 - favoured) / 4)
        rolls = ph.simulate(
            ph.HMM(STATES, np.full(STATES, 1 / 3), A, ph.Categorical(B)), STEPS, seed=number
        ).observations
        rates, cells, means, errors = [], [], [], []
        for sampler in (with_gibbs, with_numpyro):
            began = time.perf_counter()
            draws = sampler(rolls, number)
            seconds, draws = time.perf_counter() - began, aligned(draws)
            ess = np.array([az.ess(draws[..., column]) for column in range(draws.shape[-1])])
            rates.append(ess.min() / seconds)
            cells.append(f"{rates[-1]:,.0f} ({seconds:.2f})")
            means.append(draws.mean((0, 1)))
            errors.append(draws.var((0, 1)) / ess)
        assert (np.abs(means[0] - means[1]) < 5 * np.sqrt(sum(errors))).all(), "the posteriors disagree"
        if number:  # the first round warms both up
            print(f"| {stay} | {favoured} | {cells[0]} | {cells[1]} | {rates[0] / rates[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
