"""Structured models against statsmodels, hmmlearn and NumPyro, and the cost of a semi-Markov chain.

Name sections to run only those: regressions, normals, posteriors, durations.
"""

import logging
import sys
import time
import warnings

import numpy as np
import pandas as pd
import pyro.distributions as dist
from timing import best_times

import ppl_hmm as ph


def row(job, ours, peer, theirs, ratio):
    print(f"| {job} | {ours} | {peer} | {theirs} | {ratio:.1f} |", flush=True)


def race(job, ours, peer, theirs):
    best = best_times({"ours": ours, "theirs": theirs}, rounds=3)
    row(job, f"{1e3 * best['ours']:.1f} ms", peer, f"{1e3 * best['theirs']:.1f} ms", best["theirs"] / best["ours"])


def sticky(states):
    return 0.9 * np.eye(states) + 0.1 / states


def regressions():
    """The whole default fit, with its restarts, against one start of statsmodels."""
    from statsmodels.tsa.api import MarkovRegression

    for states, steps, names, switches in [(2, 225, "", False), (2, 2000, "abc", True), (3, 1000, "a", True)]:
        rng = np.random.default_rng(steps)
        frame = pd.DataFrame({name: rng.normal(size=steps) for name in names} | {"y": np.full(steps, np.nan)})
        loc = ph.Formula(" + ".join(["lag(y)", *names]))
        model = ph.HMM(states, "stationary", emission=ph.Normal(loc, None if switches else ph.Shared()))
        coef = np.column_stack(
            [2.0 * np.arange(states), np.linspace(0.6, 0.1, states), rng.normal(size=(states, len(names)))]
        )
        truth = {"A": sticky(states), "loc_coef": coef, "scale": np.linspace(0.5, 1, states) if switches else 0.7}
        frame["y"] = y = ph.simulate(model, ph.Sequences(frame, columns="y"), truth, seed=0).observations
        exog = np.column_stack([y[:-1], frame[list(names)][1:]])

        options = {"cov_type": "none"}
        if states > 2:  # from its own start it fails, so it is given the true values
            start = np.concatenate([truth["A"].T[:-1].ravel(), coef.T.ravel(), truth["scale"] ** 2])
            options |= {"start_params": start, "em_iter": 0}

        def ours(model=model, frame=frame):
            return ph.fit(model, ph.Sequences(frame, columns="y"), method="mle", seed=0).log_likelihood

        def theirs(y=y, states=states, exog=exog, switches=switches, options=options):
            return MarkovRegression(y[1:], states, exog=exog, switching_variance=switches).fit(**options).llf

        assert abs(ours() - theirs()) < 1e-3, "the optima differ"
        race(
            f"switching regression, {states} states, {steps:,} steps, {coef.shape[1]} terms",
            ours,
            "statsmodels",
            theirs,
        )


def normals():
    for kind, states, size, components, steps in [
        ("full", 4, 5, 1, 20_000),
        ("diag", 4, 5, 1, 20_000),
        ("diag", 8, 20, 1, 5_000),
        ("tied", 4, 5, 1, 20_000),
        ("diag", 3, 1, 2, 20_000),
        ("full", 4, 3, 3, 5_000),
    ]:
        normal_case(kind, states, size, components, steps)


def normal_case(kind, states, size, components, steps, updates=10):
    from hmmlearn import hmm

    lead = (states, components)[: 1 + (components > 1)]
    spreads = {"full": np.tile(np.eye(size), (*lead, 1, 1)), "diag": np.ones((*lead, size)), "tied": np.eye(size)}[kind]
    family = ph.MultivariateNormal(covariance={"full": None, "diag": "diagonal", "tied": ph.Shared()}[kind])
    model = ph.HMM(states, emission=family if components == 1 else ph.Mixture(family, components))
    values = {
        "pi": np.full(states, 1 / states),
        "A": sticky(states),
        "scale" if kind == "diag" else "covariance": spreads,
    }
    values |= {"loc": np.random.default_rng(0).normal(0, 3, (*lead, size))}
    values |= {"mixture_weights": np.full(lead, 1 / components)} if components > 1 else {}
    y = ph.simulate(model, steps, values, seed=0).observations

    def peer():
        options = {
            "covariance_type": kind,
            "n_iter": updates,
            "tol": -np.inf,
            "init_params": "",
            "implementation": "scaling",
        }
        found = hmm.GaussianHMM(states, covars_prior=0, **options)
        if components > 1:
            found = hmm.GMMHMM(states, components, **options)
            found.weights_, found.n_features = values["mixture_weights"], size
            # Its own start runs k-means even when no parameter is left to it.
            found._init = lambda *_: (found._init_covar_priors(), found._fix_priors_shape())
        found.startprob_, found.transmat_, found.means_, found.covars_ = (
            values["pi"],
            values["A"],
            values["loc"],
            spreads,
        )
        return found

    def fit():
        return ph.fit(model, y, method="mle", init=values, max_iter=updates, tol=0)

    fixed, scorer = model.fixed_at(values), peer()
    assert abs(ph.log_likelihood(fixed, y) - scorer.score(y)) < 1e-6, "the likelihoods differ"
    assert abs(fit().log_likelihood - peer().fit(y).score(y)) < 1e-2, "the fits differ"
    job = f"{kind} covariance, {states} states{f' of {components} components' * (components > 1)}, {steps:,} x {size}"
    race(f"{job}: likelihood", lambda: ph.log_likelihood(fixed, y), "hmmlearn", lambda: scorer.score(y))
    race(f"{job}: {updates} EM updates", fit, "hmmlearn", lambda: peer().fit(y))


def posteriors():
    """Least bulk ESS over the wall time of the whole call, on tracks of the size of the elk data. Same priors."""
    import arviz as az
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as nd
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    wide = dist.LogNormal(0.0, 2.0)
    streams = ph.Independent(
        step=ph.Emission(dist.Gamma, concentration=wide, rate=wide),
        angle=ph.Emission(dist.VonMises, loc=[np.pi, 0], concentration=wide),
    )
    model = ph.HMM(2, [0.5, 0.5], ph.Formula("x", dist.Normal(0.0, 2.5)), streams)
    truth = {"A_coef": [[-2, -0.4], [-0.7, 1]], "step_concentration": [0.9, 0.8], "step_rate": [2.5, 0.2]}
    truth = {name: np.array(value) for name, value in (truth | {"angle_concentration": [0.8, 0.6]}).items()}
    frame = pd.DataFrame(
        {"id": np.arange(736) // 184, "x": np.random.default_rng(0).normal(size=736), "step": 1, "angle": 0}
    )
    frame[["step", "angle"]] = ph.simulate(model, ph.Sequences(frame, by="id"), truth, seed=0).observations
    x, step, angle = (frame[name].to_numpy().reshape(4, -1).T[..., None] for name in ("x", "step", "angle"))

    def program():
        coef = numpyro.sample("A_coef", nd.Normal(0, 2.5).expand((2, 2)))
        shape, rate, kappa = (numpyro.sample(name, nd.LogNormal(0, 2).expand((2,))) for name in list(truth)[1:])
        logs = nd.Gamma(shape, rate).log_prob(step) + nd.VonMises(jnp.array([np.pi, 0]), kappa).log_prob(angle)

        def advance(alpha, given):
            likelihood, leave = given
            alpha = (alpha * (1 - leave) + (alpha * leave)[:, ::-1]) * likelihood
            return alpha / alpha.sum(1, keepdims=True), alpha.sum(1)

        leave = jax.nn.sigmoid(coef[:, 0] + coef[:, 1] * x).at[0].set(0)
        numpyro.factor("tracks", jnp.log(jax.lax.scan(advance, jnp.full((4, 2), 0.5), (jnp.exp(logs), leave))[1]).sum())

    def theirs(seed):
        sampler = NUTS(program, init_strategy=init_to_value(values=truth))
        mcmc = MCMC(sampler, num_warmup=500, num_samples=1000, num_chains=4, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples(group_by_chain=True)

    def ours(seed):
        return ph.sample_posterior(model, ph.Sequences(frame, by="id"), seed=seed, progress=False).posterior

    found = {}
    for seed, sampler in [(0, ours), (0, theirs), (1, ours), (1, theirs)]:  # the first round warms both up
        began, draws = time.perf_counter(), sampler(seed)
        draws = np.concatenate([np.asarray(draws[name]).reshape(4, 1000, -1) for name in truth], -1)
        seconds, ess = time.perf_counter() - began, np.array([az.ess(column) for column in draws.transpose(2, 0, 1)])
        found[sampler] = (ess.min() / seconds, seconds, draws.mean((0, 1)), draws.var((0, 1)) / ess)
    rates, seconds, means, errors = zip(*found.values())
    assert (np.abs(means[0] - means[1]) < 5 * np.sqrt(sum(errors))).all(), "the posteriors disagree"
    cells = [f"{rate:,.0f} ESS/s in {taken:.1f} s" for rate, taken in zip(rates, seconds)]
    row("posterior of animal movement, 736 steps", cells[0], "NumPyro", cells[1], rates[0] / rates[1])


def durations():
    from ppl_hmm.engine.binding import bind_one

    print("\n| mean stay | chain's states | allowed moves | smooth, 20,000 steps | ns a move |\n|---|---|---|---|---|")
    for stay in (10, 40, 160):
        model = ph.HMM(3, [1, 0, 0], (1 - np.eye(3)) / 2, ph.Normal([0, 2, 4], 1), durations=ph.Poisson(stay - 1))
        y = ph.simulate(model, 20_000, seed=0).observations
        A = bind_one("smooth", model, y, None, None).chain.transitions.A[0]
        seconds, links = (
            best_times({"ours": lambda m=model, y=y: ph.smooth(m, y)}, rounds=2)["ours"],
            np.count_nonzero(A),
        )
        print(
            f"| {stay} | {len(A)} | {links:,} | {1e3 * seconds:.0f} ms | {1e9 * seconds / links / len(y):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| job | ppl_hmm | peer | its figure | ratio |\n|---|---|---|---|---|")
    for section in (regressions, normals, posteriors, durations):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
