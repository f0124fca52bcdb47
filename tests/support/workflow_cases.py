"""A model of every kind, with known parameters, and data from each."""

from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr

import ppl_hmm as ph
from tests.support.common import COUNTS, GAUSSIAN, PI, PLANE, WEATHER, A

ROWS = 400
AR = [[0.0, 0.5], [2.0, -0.3]]


def regimes(emission, moves=A, pi=PI, **options):
    return ph.HMM(2, pi, moves, emission, **options)


def program(values):
    loc = pyro.sample("loc", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=values)


def autoregression(values):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    values = torch.as_tensor(values)
    ph.hidden_chain("z", PI, A, dist.Normal(slope * values[:-1, None], 1.0), obs=values[1:])


def regression(data):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    ph.hidden_chain("z", PI, A, dist.Normal(slope * torch.as_tensor(data[0])[:, None], 0.1), obs=data[1])


# Each with the columns that it observes.
MODELS = {
    "symbols": (WEATHER, "y"),
    "counts": (COUNTS, "y"),
    "normal": (GAUSSIAN, "y"),
    "multivariate": (PLANE, ["y", "w"]),
    "stationary": (regimes(ph.Emission(dist.StudentT, df=4, loc=[0, 4], scale=ph.Shared(1.0)), pi="stationary"), "y"),
    "mixture": (regimes(ph.Mixture(ph.Normal([[0, 2], [6, 9]], 1), 2, [[0.3, 0.7], [0.5, 0.5]])), "y"),
    "zeros": (regimes(ph.ZeroInflated(ph.Emission(dist.Gamma, concentration=[2, 9], rate=1), [0.3, 0.1])), "y"),
    "streams": (
        regimes(ph.Independent(y=ph.Emission(dist.VonMises, loc=[0, 3], concentration=2), w=WEATHER.emission)),
        ["y", "w"],
    ),
    "durations": (ph.HMM(2, PI, emission=ph.Normal([0, 2], 1), durations=ph.Poisson([1, 2])), "y"),
    "covariates": (
        regimes(ph.Poisson(ph.Formula("x", [[0, 0.5], [2, -0.5]])), ph.Formula("x", [[-1, 1], [-1, -1]])),
        "y",
    ),
    "lags": (regimes(ph.Normal(ph.Formula("lag(y)", AR), [1, 0.5])), "y"),
}
UNLAGGED = [name for name in MODELS if name != "lags"]


@cache
def case(name):
    """The model, a frame of data from it, and its observed columns."""
    model, columns = MODELS[name]
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=ROWS)})
    names = [columns] if isinstance(columns, str) else columns
    blank = frame.assign(**dict.fromkeys(names, np.nan if name != "lags" else 0.0))
    model = model.resolve(ph.Sequences(blank, columns=columns)) if name in ("covariates", "lags") else model
    drawn = ph.simulate(model, ph.Sequences(blank, columns=columns), seed=1).observations.reshape(ROWS, -1)
    return model, frame.assign(**dict(zip(names, drawn.T))).infer_objects(), columns


def data_of(name, rows=ROWS, hidden=(), **options):
    """Its first rows, with the observations of some hidden."""
    _, frame, columns = case(name)
    frame = frame.iloc[:rows].copy()
    for column in frame.columns.drop("x"):
        frame[column] = frame[column].mask(frame.index.isin(hidden))
    return ph.Sequences(frame, columns=columns, **options)


def posterior_of(*draws):
    """One chain of these dicts of values."""
    arrays = {name: np.array([draw[name] for draw in draws], float)[None] for name in draws[0]}
    return xr.Dataset({k: (("chain", "draw", *[f"{k}_{n}" for n in range(v.ndim - 2)]), v) for k, v in arrays.items()})


def random_draws(count, seed=0):
    """For two states of a Normal."""
    rng = np.random.default_rng(seed)
    return [
        {
            "pi": rng.dirichlet([2, 2]),
            "A": rng.dirichlet([2, 2], 2),
            "loc": rng.normal([0, 3]),
            "scale": 1 + rng.random(2),
        }
        for _ in range(count)
    ]


def as_posterior(model):
    """One draw, which leaves a known model as it is."""
    name = next(name for name in model.parameters if name != "pi")
    return posterior_of({name: model.parameters[name].values})


NORMAL = ph.HMM(2, emission=ph.Normal())
