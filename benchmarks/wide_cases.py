"""The models and data of wide.py: each family and structure, as an HMM and where it is natural as a program."""

from functools import cached_property, partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from grid import random_params
from peers import TRIALS

import ppl_hmm as ph

DRAWS = 40  # of a posterior
SHAPES = {"ten": (1, 10, 10), "137": (1, 137, 137), "ragged": (311, 3, 70), "long": (1, 30_011, 30_011)}
FORMS = ("list", "array", "frame")


def _sample(name, prior, *shape):
    return pyro.sample(name, prior.expand(shape).to_event(len(shape)))


def _normal(*shape):
    return dist.Normal(
        _sample("loc", dist.Normal(0.0, 10.0), *shape), _sample("variance", dist.InverseGamma(2.0, 2.0), *shape).sqrt()
    )


# Each emission as a user would write it, given the number of states.
WRITTEN = {
    "symbols": lambda K: dist.Categorical(_sample("B", dist.Dirichlet(torch.full((20,), 0.5)), K)),
    "Poisson": lambda K: dist.Poisson(_sample("rate", dist.Gamma(1.0, 0.05), K)),
    "Normal": _normal,
    "multivariate": lambda K: dist.MultivariateNormal(
        _sample("loc", dist.Normal(0.0, 10.0), K, 3), _sample("covariance", ph.InverseWishart(5.0, torch.eye(3)), K)
    ),
    "Gamma": lambda K: dist.Gamma(*(_sample(name, dist.LogNormal(0.0, 3.0), K) for name in ("concentration", "rate"))),
    "Mixture": lambda K: dist.MixtureSameFamily(
        dist.Categorical(_sample("mixture_weights", dist.Dirichlet(torch.ones(2)), K)), _normal(K, 2)
    ),
}


def _program(family, states, data):
    chances = dist.Dirichlet(torch.full((states,), 0.5))
    ph.hidden_chain("z", _sample("pi", chances), _sample("A", chances, states), WRITTEN[family](states), obs=data)


def models(K):
    """By name: the arguments of an HMM with nothing known, and its true values."""
    rng = np.random.default_rng(K)
    symbols, counts, normal, several = (
        random_params(family, K, rng) for family in ("symbols", "Poisson", "Normal", "multivariate")
    )
    chain, levels = {"pi": normal["pi"], "A": normal["A"]}, np.arange(1.0, K + 1)
    unstarted = {name: value for name, value in normal.items() if name != "pi"}
    regressed = {"A": chain["A"], "loc_coef": np.c_[normal["loc"], rng.uniform(0, 0.6, K)], "scale": normal["scale"]}
    moves = np.c_[np.full(K * (K - 1), -1 - np.log(K)), rng.normal(0, 0.3, K * (K - 1))]
    components = {"loc": 6 * levels[:, None] + [-1.5, 1.5], "scale": np.ones((K, 2))}
    return {
        "symbols": ({"emission": ph.Categorical(symbols=range(20))}, symbols),
        "Poisson": ({"emission": ph.Poisson()}, counts),
        "Normal": ({"emission": ph.Normal()}, normal),
        "multivariate": ({"emission": ph.MultivariateNormal()}, several),
        "diagonal": (
            {"emission": ph.DiagonalNormal()},
            chain | {"loc": several["loc"], "scale": rng.uniform(0.7, 1.5, (K, 3))},
        ),
        "shared": (
            {"emission": ph.MultivariateNormal(covariance=ph.Shared())},
            several | {"covariance": several["covariance"][0]},
        ),
        "Gamma": ({"emission": ph.Emission(dist.Gamma)}, chain | {"concentration": 3 * levels, "rate": 3 / levels}),
        "Multinomial": (
            {"emission": ph.Emission(dist.Multinomial, total_count=TRIALS)},
            chain | {"probs": rng.dirichlet(np.full(3, 2), K)},
        ),
        "Mixture": (
            {"emission": ph.Mixture(ph.Normal())},
            chain | components | {"mixture_weights": rng.dirichlet([9, 9], K)},
        ),
        "ZeroInflated": ({"emission": ph.ZeroInflated(ph.Poisson())}, counts | {"zero_mass": rng.uniform(0.1, 0.4, K)}),
        "Independent": (
            {"emission": ph.Independent(y0=ph.Normal(), y1=ph.Poisson())},
            chain | {"y0_loc": normal["loc"], "y0_scale": normal["scale"], "y1_rate": counts["rate"]},
        ),
        "stationary": ({"pi": "stationary", "emission": ph.Normal()}, unstarted),
        "loc~x": ({"pi": "stationary", "emission": ph.Normal(ph.Formula("x"))}, regressed),
        "loc~lag": ({"pi": "stationary", "emission": ph.Normal(ph.Formula("lag(y)"))}, regressed),
        "A~x": (
            {"pi": "stationary", "A": ph.Formula("x"), "emission": ph.Normal()},
            {"A_coef": moves, "loc": normal["loc"], "scale": normal["scale"]},
        ),
        "durations": (
            {"emission": ph.Normal(), "durations": ph.Poisson()},
            normal | {"A": (1 - np.eye(K)) / (K - 1), "durations_rate": rng.uniform(2, 5, K)},
        ),
    }


class Case:
    """One model, through one interface, with data drawn from it and held in one form. `times` makes them larger."""

    def __init__(self, family, interface, states, shape, form, times=1):
        self.family, self.interface, self.states, self.shape = family, interface, states, shape
        self.has_covariate = family.endswith("~x")
        self.form, rng = "frame" if self.has_covariate else form, np.random.default_rng(0)
        arguments, self.truth = models(states)[family]
        self.unknown, self.init = ph.HMM(states, **arguments), self.truth
        count, least, most = SHAPES[shape]
        self.lengths = rng.integers(least, most + 1, count * times) if count > 1 else np.array([most * times])
        steps, width = (
            self.lengths.sum(),
            {0: 0, 1: 2 if family == "Independent" else 3}[self.unknown.emission.event_dim],
        )
        self.columns = [f"y{column}" for column in range(width)] or "y"
        self.frame = pd.DataFrame({"id": np.repeat(np.arange(len(self.lengths)), self.lengths)})
        self.frame["x"], self.frame[self.columns] = rng.normal(size=steps), np.nan
        self.values = ph.simulate(self.unknown, self.from_frame(), self.truth, seed=1).observations
        self.frame[self.columns] = self.values
        self.lists = [part.tolist() for part in np.split(self.values, self.lengths.cumsum()[:-1])]
        # An HMM that fixes its values, as `fit.model` does, or a program with them as `params`.
        self.hmm = self.model = self.unknown.resolve(self.from_frame()).fixed_at(self.truth)
        self.params = None
        if interface == "program":
            self.unknown = self.model = partial(_program, family, states)
            self.init = self.params = {
                "variance" if name == "scale" else name: value ** (1 + (name == "scale"))
                for name, value in self.truth.items()
            }

    def __str__(self):
        return f"{self.family} | {self.interface} | {self.states} | {self.shape} | {self.form}"

    def from_frame(self):
        return ph.Sequences(self.frame, by="id" if len(self.lengths) > 1 else None, columns=self.columns)

    def data(self):
        """As we take them. Whatever must be built is built anew in each timed call."""
        if self.form == "frame":
            return self.from_frame()
        if len(self.lengths) == 1:
            return self.lists[0] if self.form == "list" else self.values
        return self.lists if self.form == "list" else ph.Sequences(self.values, lengths=self.lengths)

    def joined(self):
        """As the peers take them, from the same form: values end to end, and lengths."""
        if self.form == "list":
            return np.concatenate(self.lists), list(map(len, self.lists))
        if self.form == "array":
            return self.values, self.lengths
        values = self.frame[self.columns].to_numpy()
        return values, self.frame.groupby("id").size().to_numpy() if len(self.lengths) > 1 else [len(values)]

    @cached_property
    def posterior(self):
        """Every draw is the truth, so that the answers over it are known."""
        variables = {
            name: (("chain", "draw", *[f"{name}_{axis}" for axis in range(value.ndim)]), np.array([[value] * DRAWS]))
            for name, value in self.init.items()
        }
        return xr.Dataset(variables, {"chain": [0], "draw": np.arange(DRAWS)})
