"""A new user's slips get their cause and a remedy."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_hmm as ph

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
COUNTS = np.arange(18).reshape(9, 2)


def fitted(emission, data):
    return ph.fit(ph.HMM(2, emission=emission), data, seed=0)


def flat_program(values):
    ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(pyro.sample("level", FLAT)[None], 1), obs=values)


SLIPS = {
    'covariance="diagonal"': lambda: ph.MultivariateNormal(covariance="diag"),
    "leave covariance out": lambda: ph.MultivariateNormal(covariance="full"),
    "covariance=ph.Shared": lambda: ph.MultivariateNormal(covariance="tied"),
    "No family is spherical": lambda: ph.MultivariateNormal(covariance="spherical"),
    "one value a step, but each of the 9": lambda: fitted(ph.Normal(), ph.Sequences(COUNTS, lengths=[4, 5])),
    "Independent with a family for each": lambda: fitted(ph.Poisson(), COUNTS),
    "loc: its prior, ImproperUniform": lambda: ph.prior_predictive(ph.HMM(2, emission=ph.Normal(FLAT)), [0.0, 1.0]),
    "level: its prior, ImproperUniform": lambda: ph.prior_predictive(flat_program, torch.zeros(3)),
    "components: 10,000,000,000 are past": lambda: ph.Mixture(ph.Normal(), 10**10),
    "10,000,000,001 categories": lambda: fitted(ph.Emission(dist.Categorical), [0, 1, 1e10]),
    "probs: 100,001 entries": lambda: fitted(ph.Emission(dist.Categorical), [0, 1, 1e5]),
    "concentration: 100,000 entries": lambda: fitted(ph.Emission(dist.Dirichlet), np.full((3, 10**5), 1e-5)),
    "column 'mood': every value": lambda: fitted(ph.Categorical(), pd.Series([None, None], name="mood")),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_explained(message):
    with pytest.raises(ValueError, match=message):
        SLIPS[message]()


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_a_warning_names_entries_as_summaries_do(method):
    model = ph.HMM(["easy", "tight"], [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Normal(scale=[1, 1]))
    with pytest.warns(ph.ConvergenceWarning, match=r"for loc\[(easy|tight)\], .* for loc\[(easy|tight)\] "):
        ph.sample_posterior(model, [0.0, 0.3, 5.0, 5.2], method=method, draws=20, warmup=20, seed=0)
