"""Splines and random effects: whole default fits beside TMB's recorded times, the multilevel posterior, new subjects.

It reads the published data sets from the folder that PPL_HMM_DATA names. Name sections to run only those: splines,
subjects, multilevel.
"""

import json
import os
import sys
import time
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist

import ppl_hmm as ph

DATA = Path(os.environ["PPL_HMM_DATA"])


def timed(call, rounds=3):
    """The result, and the best wall and CPU seconds after a first call."""
    found, times = call(), []
    for _ in range(rounds):
        wall, cpu = time.perf_counter(), time.process_time()
        call()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return found, *np.min(times, 0)


def normal(text):
    return ph.HMM(2, emission=ph.Normal(ph.Formula(text)))


def splines():
    theirs = {
        k: v for name in ("energy", "trex") for k, v in json.loads((DATA / name / "fits.json").read_text()).items()
    }
    basis, penalty = (pd.read_csv(DATA / f"energy/eurdol_{part}.csv") for part in ("basis", "penalty"))
    whitened = pd.DataFrame(np.linalg.solve(np.linalg.cholesky(penalty), basis.T).T, columns=basis.columns)
    energy = ph.Sequences(pd.read_csv(DATA / "energy/energy.csv").join(whitened), columns="Price")
    trex = pd.read_csv(DATA / "trex/trex.csv")
    trex = ph.Sequences(trex.assign(step=trex.step.where(trex.angle.notna())), columns=["step", "angle"])
    moving = ph.Independent(step=ph.Gamma(), angle=ph.Emission(dist.VonMises, loc=0))
    jobs = [
        ("energy, a mean by year", normal("1 + (1 | Year)"), energy, "energy_year"),
        ("energy, `s(EurDol)`", normal("s(EurDol)"), energy, "energy_spline"),
        ("energy, mgcv's basis", normal(f"ridge({' + '.join(whitened)})"), energy, "energy_spline"),
        ("trex, cyclic moves", ph.HMM(2, A=ph.Formula("s(tod, period=24)"), emission=moving), trex, "trex_laplace"),
    ]
    print("| fit | seconds | CPU seconds | log-likelihood | TMB's CPU seconds | its log-likelihood |")
    for job, model, data, key in jobs:
        fit, wall, cpu = timed(lambda m=model, d=data: ph.fit(m, d, method="mle", seed=0, progress=False))
        peer = f"{theirs[key]['cpu_seconds']:.1f} | {theirs[key]['log_marginal']:.2f}"
        print(f"| {job} | {wall:.2f} | {cpu:.2f} | {fit.log_likelihood:.2f} | {peer} |", flush=True)


def panel(count, seed):
    rng, subject = np.random.default_rng(seed), np.arange(50 * count) // 50
    x, state = rng.uniform(0, 10, len(subject)), np.cumsum(rng.random(len(subject)) < 0.08) % 2
    y = rng.normal(5 * state + np.sin(x) + rng.normal(0, 0.5, (count, 2))[subject, state], 0.7)
    return ph.Sequences(pd.DataFrame({"y": y, "x": x, "id": subject + 1000 * seed}), columns="y", by="id")


def subjects():
    model = normal("s(x) + (1 | id)")
    print("| subjects of 50 steps | fit | CPU | likelihood of as many new ones | CPU |")
    for count in (25, 100, 400):
        known, new = panel(count, 0), panel(count, 1)
        fit, *fitting = timed(lambda d=known: ph.fit(model, d, seed=0, progress=False), 1)
        _, *scoring = timed(lambda d=new, f=fit: ph.log_likelihood(model, d, f, progress=False), 1)
        print(f"| {count} |", *[f"{seconds:.2f} s |" for seconds in fitting + scoring], flush=True)


def multilevel():
    frame, by_pair = pd.read_csv(DATA / "nonverbal/nonverbal.csv"), ph.Formula("1 + (1 | id)")
    emission = ph.Independent({name: ph.Categorical(by_pair) for name in frame.columns[1:]})
    model, data = ph.HMM(2, "stationary", by_pair, emission), ph.Sequences(frame, by="id")
    print("| seed | seconds | CPU seconds | worst R-hat | least bulk ESS |")
    for seed in range(3):
        wall, cpu = time.perf_counter(), time.process_time()
        posterior = ph.sample_posterior(model, data, seed=seed, progress=False)
        spent = f"{time.perf_counter() - wall:.1f} | {time.process_time() - cpu:.1f}"
        table = az.summary(posterior, kind="diagnostics", round_to="none")
        print(f"| {seed} | {spent} | {table.r_hat.max():.3f} | {table.ess_bulk.min():.0f} |", flush=True)


if __name__ == "__main__":
    for section in (splines, subjects, multilevel):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
