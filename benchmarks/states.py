"""How many states: the sticky HDP's speed, recovery and calibration, and the marginal likelihood's errors.

    python benchmarks/states.py [speed] [recovery] [calibration] [evidence]

`speed` needs jax-moseq: pip install --no-deps jax-moseq optree.
"""

import sys
import time
import warnings

import numpy as np
import pyro.distributions as dist
import torch
from calibration import DRAWS, REJECTED_BELOW, Outcome
from scipy.special import gammaln, logsumexp
from timing import best_times

import ppl_hmm as ph

SWEEPS = 500


def sticky_path(states, steps, rng):
    exits = rng.dirichlet(np.full(states, 2.0), states) * (1 - np.eye(states))
    A = 0.95 * np.eye(states) + 0.05 * exits / exits.sum(1, keepdims=True)
    return ph.simulate(ph.HMM(states, np.ones(states) / states, A, ph.Poisson(1.0)), steps, seed=rng).path


def autoregression(path, columns, rng):
    """Each state turns about its own centre."""
    states = path.max() + 1
    turns, shifts = (
        0.9 * np.linalg.qr(rng.normal(size=(states, columns, columns)))[0],
        rng.normal(size=(states, columns)),
    )
    values = 0.3 * rng.normal(size=(len(path), columns))
    for step, state in enumerate(path[1:], 1):
        values[step] += turns[state] @ values[step - 1] + shifts[state]
    return values


def symbols(path, rng):
    """Each state favours two of twenty."""
    return np.where(
        rng.random(len(path)) < 0.8, 2 * path + rng.integers(2, size=len(path)), rng.integers(20, size=len(path))
    )


CLEAR = {
    "Normal": (ph.Normal(), lambda path, rng: rng.normal(4.0 * path)),
    "MultivariateNormal": (ph.MultivariateNormal(), lambda path, rng: rng.normal(4.0 * np.transpose(divmod(path, 4)))),
    "autoregression": (ph.MultivariateNormal(ph.Formula("lag(y)")), lambda path, rng: autoregression(path, 2, rng)),
    "Poisson": (ph.Poisson(), lambda path, rng: rng.poisson((1.5 + 2 * path) ** 2)),
    "Categorical": (ph.Categorical(), symbols),
}


def moseq_sweeps(values, limit, lags, count):
    """In 64 bits, with its concentrations given. It jits the parts of a sweep itself."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from jax_moseq.models import arhmm

    data = {"x": jax.numpy.array(values[None]), "mask": jax.numpy.ones((1, len(values)))}
    moves = {"num_states": limit, "alpha": 6.0, "gamma": 6.0, "kappa": 50.0}
    regression = {"latent_dim": values.shape[1], "nlags": lags, "S_0_scale": 0.01, "K_0_scale": 10.0}
    model = arhmm.init_model(data, trans_hypparams=moves, ar_hypparams=regression)

    def run():
        nonlocal model
        for _ in range(count):
            model = arhmm.resample_model(data, **model)
        jax.block_until_ready(model["states"])

    return run


def speed():
    """Ours is a whole call of one chain from a fit, with its result built, divided by its sweeps."""
    print("| steps x columns | lags | limit | ours, ms | jax-moseq, ms | ratio |\n|---|---|---|---|---|---|")
    for steps, columns, lags, limit in ((5000, 2, 1, 25), (20_000, 4, 2, 40), (10_000, 10, 3, 100)):
        rng = np.random.default_rng(0)
        values = autoregression(sticky_path(8, steps, rng), columns, rng)
        model = ph.HMM(limit, A=ph.StickyHDP(), emission=ph.MultivariateNormal(ph.Formula(f"lags(y, {lags})")))
        options = {"init": ph.fit(model, values[:5000], restarts=2, seed=0, progress=False), "progress": False}
        ours, theirs = SWEEPS * 5000 // steps // (1 + limit // 50), 10 if steps < 10_000 else 3
        options |= {"chains": 1, "warmup": 0, "draws": ours, "thin": 1}
        rivals = {"ours": lambda: ph.sample_posterior(model, values, **options)}  # noqa: B023
        rivals["peer"] = moseq_sweeps(values, limit, lags, theirs)
        for call in rivals.values():
            call()
        best = best_times(rivals, rounds=4)
        own, peer = best["ours"] / ours, best["peer"] / theirs
        print(f"| {steps:,} x {columns} | {lags} | {limit} | {own * 1e3:.2f} | {peer * 1e3:.1f} | {peer / own:.1f} |")


def recovery(seeds=1):
    """With the defaults, on 2,000 steps."""
    print(
        "| emission | true states | the fit's | P(states_used is true) | warned | seconds |\n|---|---|---|---|---|---|"
    )
    for name, (emission, emit) in CLEAR.items():
        for states, seed in ((states, seed) for states in (2, 5, 10) for seed in range(seeds)):
            rng, model = np.random.default_rng([states, seed]), ph.HMM(30, A=ph.StickyHDP(), emission=emission)
            data = emit(sticky_path(states, 2000, rng), rng)
            fitted = len(np.unique(ph.viterbi(model, data, ph.fit(model, data, seed=0, progress=False)).path))
            began, posterior = time.perf_counter(), ph.sample_posterior(model, data, seed=0, progress=False)
            right = float((posterior.sample_stats["states_used"] == states).mean())
            cells = [name, states, fitted, f"{right:.2f}", "yes" if "warning" in posterior.posterior.attrs else "no"]
            print("|", " | ".join(map(str, cells)), f"| {time.perf_counter() - began:.0f} |", flush=True)


def label_free(values, used):
    """(draws, quantities). Those of the states are averaged with beta as weights."""
    beta, rate, stays = values["A_beta"], values["rate"], values["A"].diagonal(0, 1, 2)
    found = [values[name] for name in ("A_alpha", "A_gamma", "A_kappa")]
    found += [(beta * own).sum(1) for own in (rate, stays, np.log(rate) ** 2)]
    return np.column_stack([*found, (values["pi"] * rate).sum(1), used])


def ranks(prior, count, weight):
    """Of the truth among the draws, in data sets of 40 counts under a limit of 8. A chain starts from the prior."""
    model = ph.HMM(8, A=prior, emission=ph.Poisson(dist.Gamma(torch.tensor(1.5, dtype=torch.float64), 0.1)))
    found, rng = [], np.random.default_rng(0)
    for seed in range(count):
        truth, start = ph.simulate(model, 40, seed=rng), ph.simulate(model, 1, seed=rng).params
        data, options = ph.Sequences(truth.observations, weights=[weight]), {"draws": DRAWS, "chains": 1, "thin": 20}
        posterior = ph.sample_posterior(model, data, init=start, relabel=False, seed=seed, progress=False, **options)
        values = {name: own.to_numpy()[0] for name, own in posterior.posterior.items()}
        drawn = label_free(values, posterior.sample_stats["states_used"].to_numpy()[0])
        true = label_free({name: own[None] for name, own in truth.params.items()}, [len(set(truth.path))])
        found.append((drawn < true).sum(0) + rng.integers(1 + (drawn == true).sum(0)))  # ties at random
    return Outcome(np.array(found), np.zeros(0))


def calibration(count=200):
    many = ph.StickyHDP(dist.Gamma(4.0, 1.0), dist.Gamma(4.0, 1.0), dist.LogNormal(1.5, 1.0))
    runs = {"default priors": (ph.StickyHDP(), 1), "priors of many states": (many, 1), "wrong: data twice": (many, 2)}
    print("| sampler | data sets | quantities | p | verdict |\n|---|---|---|---|---|")
    for name, (prior, weight) in runs.items():
        found = ranks(prior, count, weight)
        verdict = "rejected" if found.p_value < REJECTED_BELOW else "passes"
        print(f"| {name} | {count} | {found.ranks.shape[1]} | {found.p_value:.2g} | {verdict} |", flush=True)


def by_every_path(counts, states):
    """Under a uniform start, flat rows of A and Gamma(2, 0.1) rates."""
    held = np.eye(states)[np.indices([states] * len(counts)).reshape(len(counts), -1).T]
    moves, steps, events = held[:, :-1].mT @ held[:, 1:], held.sum(1), counts @ held
    logs = (gammaln(states) - gammaln(states + moves.sum(2)) + gammaln(1 + moves).sum(2)).sum(1)
    logs += (2 * np.log(0.1) + gammaln(2 + events) - (2 + events) * np.log(0.1 + steps)).sum(1)
    return logsumexp(logs) - np.log(states) - gammaln(counts + 1).sum()


def evidence(count=10):
    """Errors against the sum over every path, with new data each time. Honest ones have a spread of at most 1 se."""
    print("| states | steps | mean se | root mean square of error / se | warned |\n|---|---|---|---|---|")
    for states, steps in ((2, 16), (3, 10), (4, 8), (7, 6)):
        flat, rng, found = dist.Dirichlet(torch.ones(states, dtype=torch.float64)), np.random.default_rng(0), []
        model = ph.HMM(states, np.ones(states) / states, flat, ph.Poisson(dist.Gamma(flat.concentration[0] * 2, 0.1)))
        for seed in range(count):
            counts = ph.simulate(model, steps, seed=rng).observations
            posterior = ph.sample_posterior(model, counts, seed=seed, progress=False)
            own = ph.marginal_likelihood(model, counts, posterior, seed=seed)
            found.append((own.se, ((own.log - by_every_path(counts, states)) / own.se) ** 2, bool(own.warning)))
        se, squares, warned = np.mean(found, 0)
        print(f"| {states} | {steps} | {se:.2g} | {np.sqrt(squares):.2f} | {warned:.0%} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ph.ConvergenceWarning)
    for study in (speed, recovery, calibration, evidence):
        if study.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            study()
