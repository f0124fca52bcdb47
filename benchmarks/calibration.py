"""Simulation-based calibration of the samplers, and the coverage of forecast intervals.

    python benchmarks/calibration.py [--quick] [part of a row's name ...]

Parameters are drawn from the prior, and data from them. If a sampler is right, the rank of each true value among its
posterior draws is uniform. The wrong samplers, which count the data two or four times, must be rejected.
"""

import sys
import warnings
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import ppl_hmm as ph
from ppl_hmm.model.priors import RootInverseGamma

STEPS, AHEAD, DRAWS, BINS, LEVELS = 40, 3, 99, 5, (0.5, 0.9)
REJECTED_BELOW = 0.001


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


# The priors tell the states apart, so that every parameter has a rank of its own.
MOVES = {"pi": dist.Dirichlet(tensor([2, 2])), "A": dist.Dirichlet(tensor([[6, 2], [2, 6]]))}
LOC = dist.Normal(tensor([-1.5, 1.5]), 0.7)
FAMILIES = {
    "Categorical": ph.Categorical(dist.Dirichlet(tensor([[6, 2, 1], [1, 2, 6]]))),
    "Poisson": ph.Poisson(dist.Gamma(tensor([4, 16]), 2.0)),
    "Normal": ph.Normal(LOC, variance=dist.InverseGamma(4.0, 3.0)),
    "MultivariateNormal": ph.MultivariateNormal(
        dist.Normal(tensor([[-1.5, 0], [1.5, 0]]), 0.7), ph.InverseWishart(8.0, 5 * torch.eye(2))
    ),
}


class Rayleigh(ph.Family):
    """A family of one's own, with a closed form."""

    priors: ClassVar = {"variance": dist.InverseGamma(1.0, 1.0)}

    def distribution(self, variance):
        return dist.Weibull((2 * variance).sqrt(), 2.0)

    def statistics(self, y, weights):
        return weights.sum(0), y**2 @ weights

    def conditional(self, name, prior, statistics, values):
        steps, squares = statistics
        return dist.InverseGamma(prior.concentration + steps, prior.rate + squares / 2)


def two_states(emission, **structure):
    return ph.HMM(2, **MOVES | structure, emission=emission)


def about(*centres):
    return dist.LogNormal(tensor(centres).log(), 0.3)


VARIANCE, RATE = dist.InverseGamma(4.0, 3.0), dist.Gamma(tensor([4, 16]), 2.0)
PROBS = dist.Beta(tensor([2, 6]), tensor([6, 2]))
CORNERS = dist.Normal(tensor([[-1.5, 0], [1.5, 0]]), 0.7)
# Each model, and its observed columns. The blocks of the first are compiled, and those of the others run from Python.
COMPILED = {
    "shared variance": (two_states(ph.Normal(LOC, variance=ph.Shared(VARIANCE))), "y"),
    "stationary start": (two_states(FAMILIES["Poisson"], pi="stationary"), "y"),
    "diagonal covariance": (two_states(ph.DiagonalNormal(CORNERS, RootInverseGamma(4.0, 3.0))), "uv"),
    "shared covariance": (
        two_states(ph.MultivariateNormal(CORNERS, ph.Shared(ph.InverseWishart(8.0, 5 * torch.eye(2))))),
        "uv",
    ),
    "regression": (two_states(ph.Normal(ph.Formula("x", CORNERS), variance=VARIANCE)), "y"),
    "Independent Bernoulli, Binomial, Exponential": (
        two_states(ph.Independent(u=ph.Bernoulli(PROBS), v=ph.Binomial("trials", PROBS), w=ph.Exponential(RATE))),
        "uvw",
    ),
}
IN_PYTHON = {
    "Mixture": (
        two_states(ph.Mixture(ph.Poisson(dist.Gamma(tensor([[2, 8], [20, 40]]), 2.0)), 2, MOVES["pi"])),
        "y",
    ),
    "ZeroInflated": (two_states(ph.ZeroInflated(ph.Poisson(RATE), dist.Beta(2.0, 5.0))), "y"),
    "a family of one's own": (two_states(Rayleigh(dist.InverseGamma(5.0, tensor([2, 30])))), "y"),
    "covariates on the transitions": (
        two_states(FAMILIES["Poisson"], A=ph.Formula("x", dist.Normal(tensor([-1, 0]), 0.7))),
        "y",
    ),
    "durations": (
        ph.HMM(2, MOVES["pi"], emission=FAMILIES["Poisson"], durations=ph.Poisson(dist.Gamma(6.0, 3.0))),
        "y",
    ),
    "Independent Gamma, NegativeBinomial, WrappedCauchy": (
        two_states(
            ph.Independent(
                u=ph.Gamma(about(2, 6), about(1, 2)),
                v=ph.NegativeBinomial(about(2, 6), about(3, 3)),
                w=ph.WrappedCauchy(dist.VonMises(tensor([-0.5, 0.5]), 8.0), dist.Beta(5.0, 5.0)),
            )
        ),
        "uvw",
    ),
}
STRUCTURES = COMPILED | IN_PYTHON


class Outcome(NamedTuple):
    ranks: np.ndarray  # (data sets, quantities)
    places: np.ndarray  # of held-out observations among their forecast's draws, from 0 to 1

    @property
    def p_value(self):
        """Of the least uniform quantity, by a chi-squared test, times the number of quantities."""
        counts = [np.bincount(column * BINS // (DRAWS + 1), minlength=BINS) for column in self.ranks.T]
        return min(1.0, stats.chisquare(counts, axis=1).pvalue.min() * len(counts))

    def coverage(self, level):
        return np.mean(np.abs(self.places - 0.5) < level / 2)


def sample(model, data, seed, **options):
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):  # of too few draws
        warnings.simplefilter("ignore", ph.DegenerateWarning)  # of a state that so few steps hardly visit
        return ph.sample_posterior(
            model, data, draws=DRAWS, chains=1, relabel=False, seed=seed, progress=False, **options
        )


def ranks_in(posterior, truth, count):
    drawn = {name: draws.to_numpy()[0] for name, draws in posterior.posterior.data_vars.items() if name in truth}
    return np.hstack([(draws < truth[name]).sum(0).reshape(count, -1) for name, draws in drawn.items()])


def gibbs(family, count, weight=1):
    model, ranks, places, rng = ph.HMM(2, **MOVES, emission=FAMILIES[family]), [], [], np.random.default_rng(0)
    for seed in range(count):
        truth = ph.simulate(model, STEPS + AHEAD, seed=rng)
        seen = truth.observations[:STEPS]
        posterior = sample(model, ph.Sequences(seen, weights=[weight]), seed, method="gibbs", warmup=100, thin=10)
        ranks.append(ranks_in(posterior, truth.params, 1)[0])
        drawn = ph.forecast(model, seen, posterior, steps=AHEAD, draws=199, seed=rng).observations
        drawn, later = drawn[:, -1].reshape(199, -1)[:, 0], truth.observations[-1].flat[0]
        places.append(((drawn < later).sum() + rng.random() * (1 + (drawn == later).sum())) / 200)  # ties at random
    return Outcome(np.array(ranks), np.array(places))


def simulated(name, rng, steps=STEPS, weight=1):
    """Parameters from the prior of one of the STRUCTURES, and data from them."""
    model, columns = STRUCTURES[name][0], list(STRUCTURES[name][1])
    frame = pd.DataFrame({"x": rng.normal(size=steps), "trials": rng.integers(1, 6, steps)} | dict.fromkeys(columns))
    truth = ph.simulate(model, ph.Sequences(frame, columns=columns), seed=rng)
    frame[columns] = truth.observations.reshape(steps, -1).astype(float)
    return truth.params, ph.Sequences(frame, columns=columns, weights=[weight])


def structured(name, count, weight=1):
    ranks, rng = [], np.random.default_rng(0)
    for seed in range(count):
        truth, data = simulated(name, rng, weight=weight)
        thin = 10 if name in COMPILED else 3
        posterior = sample(STRUCTURES[name][0], data, seed, method="gibbs", warmup=30, thin=thin)
        ranks.append(ranks_in(posterior, truth, 1)[0])
    return Outcome(np.array(ranks), np.zeros(0))


def continuous_time(count, weight=1):
    """Misclassified states at irregular visits, and exactly timed deaths."""
    rates = ph.ContinuousTime(ph.Partial([[0, None, 0], [None, 0, None], [0, 0, 0]], dist.Gamma(3.0, 8.0)), exact=2)
    errors = ph.Partial([[None, None, 0], [None, None, 0], [0, 0, 1]], dist.Dirichlet(2 + 10 * torch.eye(3)))
    model, ranks, rng = ph.HMM(3, [0.8, 0.2, 0], rates, ph.Categorical(errors)), [], np.random.default_rng(0)
    for seed in range(count):
        frame = pd.DataFrame({"id": np.arange(STEPS) // 4, "time": rng.exponential(1, STEPS).cumsum(), "y": None})
        seen = (truth := ph.simulate(model, ph.Sequences(frame, by="id", time="time"), seed=rng)).to_frame()
        frame = frame.loc[seen.index].assign(time=seen.time, y=seen.observation)
        data = ph.Sequences(frame, by="id", time="time", weights=[weight] * (STEPS // 4))
        ranks.append(ranks_in(sample(model, data, seed, warmup=100, thin=3), truth.params, 1)[0])
    return Outcome(np.array(ranks)[:, np.ptp(ranks, axis=0) > 0], np.zeros(0))


def side_by_side(count, weight):
    """A program of `count` independent models, so that one run of NUTS samples all their posteriors."""

    def program(values):
        pi = pyro.sample("pi", MOVES["pi"].expand([count]).to_event(1))
        A = pyro.sample("A", MOVES["A"].expand([count, 2]).to_event(2))
        loc = pyro.sample("loc", LOC.expand([count, 2]).to_event(2))
        scale = pyro.sample("scale", dist.LogNormal(-0.3, 0.3).expand([count, 2]).to_event(2))
        with pyro.poutine.scale(scale=weight):
            ph.hidden_chain("z", pi, A[:, None], dist.Normal(loc[:, None], scale[:, None]), obs=values)

    return program


def nuts(count, weight=1, together=20):
    ranks = []
    for seed in range(count // together):
        truth = ph.simulate(side_by_side(together, 1), [np.zeros(STEPS)] * together, seed=1000 + seed)
        values = list(truth.observations.reshape(together, STEPS))
        posterior = sample(side_by_side(together, weight), values, seed, method="nuts", warmup=300, thin=4)
        ranks.append(ranks_in(posterior, truth.params, together))
    return Outcome(np.vstack(ranks), np.zeros(0))


def main(quick, wanted):
    many, few, fewest = (60, 60, 30) if quick else (1000, 400, 60)
    runs = {f"Gibbs, {family}": lambda family=family: gibbs(family, many) for family in FAMILIES}
    for name in STRUCTURES:
        runs[f"Gibbs, {name}"] = lambda name=name: structured(name, few if name in COMPILED else fewest)
    runs["NUTS, Normal"] = lambda: nuts(few, together=60 if quick else 20)
    runs["NUTS, continuous time"] = lambda: continuous_time(few // 2)
    runs["wrong: NUTS, continuous time, data counted four times"] = lambda: continuous_time(few // 2, 4)
    runs["wrong: Gibbs, data counted more than once"] = lambda: gibbs("Normal", few, 4 if quick else 2)
    runs["wrong: NUTS, data counted more than once"] = lambda: nuts(few, 4 if quick else 2, 60 if quick else 20)
    runs["wrong: Gibbs, ZeroInflated, data counted four times"] = lambda: structured("ZeroInflated", fewest, 4)
    runs = {name: run for name, run in runs.items() if not wanted or any(part in name for part in wanted)}
    print("| sampler | data sets | quantities | p | verdict | 50% forecast covers | 90% forecast covers |")
    print("|---|---|---|---|---|---|---|")
    as_expected = True
    for name, run in runs.items():
        found = run()
        is_rejected = found.p_value < REJECTED_BELOW
        as_expected &= is_rejected == name.startswith("wrong")
        covers = [f"{found.coverage(level):.1%}" if len(found.places) else "" for level in LEVELS]
        cells = [name, *found.ranks.shape, f"{found.p_value:.2g}", "rejected" if is_rejected else "passes", *covers]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return as_expected


if __name__ == "__main__":
    sys.exit(not main("--quick" in sys.argv, [each for each in sys.argv[1:] if each != "--quick"]))
