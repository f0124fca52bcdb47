"""Continuous time against R's msm and NumPyro, and at a million visits.

    PPL_HMM_DATA=folder python benchmarks/continuous_time.py [fits] [posterior] [million]

`Rscript` must be on the path, with msm. Times are the best of a few, and ours include the search and standard errors.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from timing import best_times

import ppl_hmm as ph

N, STATES = None, [1, 2, 3, 4]
TWO_WAY = [[0, N, 0, N], [N, 0, N, N], [0, N, 0, N], [0, 0, 0, 0]]
ONE_WAY = [[0, N, 0, N], [0, 0, N, N], [0, 0, 0, N], [0, 0, 0, 0]]
ERRORS = ph.Categorical([[N, N, 0, 0], [N, N, N, 0], [0, N, N, 0], [0, 0, 0, 1]], STATES)

# The starting values of msm's manual.
IN_R = """
library(msm)
cav <- read.csv(file.path(Sys.getenv("PPL_HMM_DATA"), "cav", "cav.csv"))
two <- rbind(c(0, .25, 0, .25), c(.166, 0, .166, .166), c(0, .25, 0, .25), c(0, 0, 0, 0))
one <- rbind(c(0, .148, 0, .0171), c(0, 0, .202, .081), c(0, 0, 0, .126), c(0, 0, 0, 0))
errors <- rbind(c(0, .1, 0, 0), c(.1, 0, .1, 0), c(0, .1, 0, 0), c(0, 0, 0, 0))
seconds <- min(replicate(2, system.time(fit <<- msm(%s))[["elapsed"]]))
cat(seconds, format(fit$minus2loglik, digits = 12))
"""
CAV = "state ~ years, subject = PTNUM, data = cav, "
CENSORED = "state_cens ~ years, subject = PTNUM, data = cav, qmatrix = two, censor = 99, censor.states = 1:3"
FEV = (
    "fev ~ days, subject = ptnum, data = fev, qmatrix = rbind(c(0, exp(-6), exp(-9)), c(0, 0, exp(-6)), c(0, 0, 0)), "
    "deathexact = 3, hmodel = list(hmmNorm(100, 16), hmmNorm(54, 18), hmmIdent(999)), "
    "hcovariates = list(~acute, ~acute, NULL), hcovinits = list(-8, -8, NULL), hconstraint = list(acute = c(1, 1)), "
    "control = list(fnscale = 50000, reltol = 1e-12, maxit = 1000)"
)
BOS = (
    "state ~ time, subject = ptnum, data = bos, exacttimes = TRUE, qmatrix = "
    "rbind(c(0, .01, 0, 0, .002), c(0, 0, .01, 0, .002), c(0, 0, 0, .01, .002), c(0, 0, 0, 0, .01), rep(0, 5))"
)


def table(name):
    return pd.read_csv(Path(os.environ["PPL_HMM_DATA"]) / name / f"{name}.csv")


def cases():
    """By name: our model, our data and msm's arguments."""
    cav = table("cav").assign(first=lambda rows: rows.state.where(rows.firstobs == 1))
    spans = cav.groupby("PTNUM").years.agg(lambda years: years.max() > 5 and 5 not in years.values)
    cut = pd.concat([cav, pd.DataFrame({"PTNUM": spans.index[spans], "years": 5.0})], ignore_index=True)

    def rows(column="state", frame=cav, **roles):
        return ph.Sequences(frame, columns=column, by="PTNUM", time="years", **roles)

    def seen(formula=None, exact=4, **codes):
        rates = ph.ContinuousTime(ph.Partial(TWO_WAY, formula and ph.Formula(formula)), exact=exact)
        return ph.HMM(STATES, "conditional", rates, ph.Observed(**codes))

    deaths, alive, hidden = CAV + "qmatrix = two, deathexact = 4", {99: [1, 2, 3]}, ph.ContinuousTime(ONE_WAY, exact=4)
    misclassified = CAV + "qmatrix = one, ematrix = errors, deathexact = 4"
    decline = ph.ContinuousTime([[0, N, N], [0, 0, N], [0, 0, 0]], exact=999)
    stages = ph.ContinuousTime(np.where(np.eye(5, k=1) + np.triu(np.eye(5)[[4] * 5], 1), N, 0).tolist(), exact="all")
    return {
        "cav, deaths as visits": (seen(exact=()), rows(), CAV + "qmatrix = two"),
        "cav, exact deaths": (seen(), rows(), deaths),
        "cav, by sex": (seen("sex"), rows(), deaths + ", covariates = ~sex"),
        "cav, by donor's age": (seen("dage"), rows(), deaths + ", covariates = ~dage, control = list(fnscale = 4000)"),
        "cav, piecewise": (seen("I(years >= 5)"), rows(frame=cut), deaths + ", pci = 5"),
        "cav, censored": (seen(exact=(), censored=alive), rows("state_cens"), CENSORED),
        "cav, censored, exact deaths": (seen(censored=alive), rows("state_cens"), CENSORED + ", deathexact = 4"),
        "cav, misclassified": (
            ph.HMM(STATES, "conditional", hidden, ERRORS),
            rows(labels="first"),
            misclassified + ", obstrue = firstobs",
        ),
        "cav, first rows misclassified too": (ph.HMM(STATES, [1, 0, 0, 0], hidden, ERRORS), rows(), misclassified),
        "fev": (
            ph.HMM([1, 2, 999], [1, 0, 0], decline, ph.Normal(ph.Formula("shared(acute)"))),
            ph.Sequences(table("fev"), columns="fev", by="ptnum", time="days"),
            FEV,
        ),
        "bos": (
            ph.HMM(range(1, 6), "conditional", stages, ph.Observed()),
            ph.Sequences(table("bos"), by="ptnum", time="time"),
            BOS,
        ),
    }


def with_msm(arguments):
    found = subprocess.run(["Rscript", "-e", IN_R % arguments], capture_output=True, text=True, check=True)
    return map(float, found.stdout.split())


def fits():
    print("| model | -2 logL | msm's | seconds | msm's | ratio |\n|---|---|---|---|---|---|")
    for name, (model, data, arguments) in cases().items():

        def ours(model=model, data=data):
            fit = ph.fit(model, data, method="mle", progress=False)
            return fit, fit.standard_errors

        deviance, seconds = -2 * ours()[0].log_likelihood, best_times({"ours": ours}, rounds=3)["ours"]
        their_seconds, their_deviance = with_msm(arguments)
        cells = f"{deviance:.3f} | {their_deviance:.3f} | {seconds:.2f} | {their_seconds:.2f}"
        print(f"| {name} | {cells} | {their_seconds / seconds:.1f} |", flush=True)


def with_numpyro(cav):
    """The misclassified model, with one matrix exponential for each distinct gap, and the patients side by side."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    padded = cav.assign(visit=cav.groupby("PTNUM").cumcount()).pivot(index="visit", columns="PTNUM")
    is_seen, seen = padded.state.notna().to_numpy()[1:], padded.state.fillna(1).to_numpy(int)[1:] - 1
    gaps, which = np.unique(padded.years.diff().fillna(0).to_numpy()[1:], return_inverse=True)
    moves, unit = np.isnan(np.array(ONE_WAY, float)).nonzero(), cav.groupby("PTNUM").years.diff().mean()

    def program():
        shares = numpyro.sample("shares", dist.Beta(0.5, 1.0).expand([5]).to_event(1))
        rates = jnp.zeros((4, 4)).at[moves].set(numpyro.deterministic("Q", shares / (1 - shares) / unit))
        B = jnp.eye(4)
        for state, symbols in enumerate([(0, 1), (0, 1, 2), (1, 2)]):
            B = B.at[state, symbols].set(numpyro.sample(f"B{state}", dist.Dirichlet(jnp.full(len(symbols), 0.5))))
        P = jax.vmap(lambda gap: jax.scipy.linalg.expm((rates - jnp.diag(rates.sum(1))) * gap, max_squarings=8))(gaps)

        def step(alpha, row):
            moved = jnp.einsum("ni,nij->nj", alpha, P[row[0]])
            moved = jnp.where(row[1][:, None] == 3, moved @ rates, moved) * B.T[row[1]]
            return jnp.where(row[2][:, None], moved, alpha), None

        alpha = jax.lax.scan(step, jnp.eye(4)[np.zeros(seen.shape[1], int)], (which, seen, is_seen))[0]
        numpyro.factor("visits", jnp.log(alpha.sum(1)).sum())

    start = {"shares": np.full(5, 0.2), "B0": np.array([0.9, 0.1]), "B2": np.array([0.1, 0.9])}
    start = numpyro.infer.init_to_value(values=start | {"B1": np.array([0.1, 0.8, 0.1])})
    kernel = numpyro.infer.NUTS(program, init_strategy=start)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=300, num_samples=500, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(0))
    drawn = mcmc.get_samples(group_by_chain=True)
    return np.concatenate([drawn[name] for name in ("Q", "B0", "B1", "B2")], -1)


def posterior():
    import arviz as az

    model, data, arguments = cases()["cav, misclassified"]

    def ours():
        drawn = ph.sample_posterior(model, data, seed=0, progress=False).posterior
        free = {"Q": ONE_WAY, "B": ERRORS.B}
        return np.concatenate([drawn[k].to_numpy()[..., np.isnan(np.array(v, float))] for k, v in free.items()], -1)

    ph.sample_posterior(model, data, draws=500, chains=2, seed=0, progress=False)
    print(f"msm's one fit: {next(with_msm(arguments)):.2f} s")
    for name, sampler in (("ppl_hmm", ours), ("NumPyro", lambda: with_numpyro(table("cav")))):
        began = time.perf_counter()
        draws = sampler()
        seconds, ess = time.perf_counter() - began, min(float(az.ess(own)) for own in np.moveaxis(draws, -1, 0))
        print(f"{name}: {seconds:.1f} s, {ess / seconds:.1f} ESS/s, means {draws.mean((0, 1)).round(3)}", flush=True)


def million():
    """Run it alone: the memory is the process's peak."""
    rng, rates = np.random.default_rng(0), ph.ContinuousTime(ph.Partial(TWO_WAY, ph.Formula("x")))
    model = ph.HMM(STATES, [1, 0, 0, 0], rates, ph.Observed())
    truth = {"Q_coef": np.column_stack([np.log([0.13, 0.04, 0.22, 0.34, 0.04, 0.13, 0.3]), np.linspace(-0.5, 0.5, 7)])}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for count in (250_000, 1_000_000):
        times = rng.exponential(0.5, (count // 10, 10)).cumsum(1).ravel()
        frame = pd.DataFrame({"id": np.arange(count) // 10, "t": times, "x": rng.normal(size=count), "y": np.nan})
        frame["y"] = ph.simulate(model, ph.Sequences(frame, columns="y", by="id", time="t"), truth).observations
        began = time.perf_counter()
        fit = ph.fit(model, ph.Sequences(frame, columns="y", by="id", time="t"), progress=False)
        seconds, error = time.perf_counter() - began, np.abs(fit.params["Q_coef"] - truth["Q_coef"]).max()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
        print(f"{count:,} visits: {seconds:.0f} s, {grown:.2f} GB, worst error {error:.3f}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["fits", "posterior"]:
        {"fits": fits, "posterior": posterior, "million": million}[part]()
