"""Things that users try first, which once gave a misleading answer or a puzzling error."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import Predictive

import ppl_hmm as ph

VALUES = {"pi": [0.5, 0.5], "A": [[0.9, 0.1], [0.2, 0.8]], "B": [[1 / 6] * 6, [0.1] * 5 + [0.5]]}
TENSORS = {name: torch.tensor(value, dtype=torch.float64) for name, value in VALUES.items()}
KNOWN = ph.HMM(2, VALUES["pi"], VALUES["A"], ph.Categorical(VALUES["B"]))
ROLLS = torch.tensor([0, 5, 5, 5, 1, 2, 5, 3])


def casino(rolls):
    pi = pyro.sample("pi", dist.Dirichlet(torch.ones(2)))
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    B = pyro.sample("B", dist.Dirichlet(torch.ones(2, 6)).to_event(1))
    ph.hidden_chain("z", pi, A, dist.Categorical(B), obs=rolls)


def test_a_conditioned_parameter_adds_no_density_to_the_likelihood():
    assert_allclose(ph.log_likelihood(poutine.condition(casino, TENSORS), ROLLS), ph.log_likelihood(KNOWN, ROLLS))
    assert_allclose(ph.chance_of(poutine.condition(casino, TENSORS), [5]), 1 / 3)
    fit = ph.fit(poutine.condition(casino, {"B": TENSORS["B"]}), ROLLS, seed=0)
    assert_allclose(
        fit.log_likelihood, ph.log_likelihood(KNOWN, ROLLS, {name: fit.params[name] for name in ("pi", "A")})
    )


def test_a_conditioned_parameter_still_informs_its_own_prior():
    def program(values):
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        loc = pyro.sample("loc", dist.Normal(centre, 1.0).expand([2]).to_event(1))
        ph.hidden_chain("z", TENSORS["pi"], TENSORS["A"], dist.Normal(loc, 1.0), obs=values)

    fit = ph.fit(poutine.condition(program, {"loc": torch.tensor([2.0, 4.0])}), [2.0, 4.0], seed=0)
    assert_allclose(fit.params["centre"], 2, atol=1e-3)


def test_predictive_leaves_missing_steps_missing_and_simulates_when_unconditioned():
    assert Predictive(casino, num_samples=2)([1, None])["z_obs_1"].isnan().all()
    assert Predictive(poutine.uncondition(casino), num_samples=40)([1, None])["z_obs_1"].unique().numel() > 2


def test_a_table_in_a_plate_of_sequences_is_not_ambiguous():
    def program(table):
        with pyro.plate("sequences", len(table)):
            ph.hidden_chain("z", TENSORS["pi"], TENSORS["A"], dist.Categorical(TENSORS["B"]), obs=table)

    table = ROLLS.reshape(2, 4)
    assert_allclose(ph.log_likelihood(program, table), ph.log_likelihood(KNOWN, list(table)))


def test_a_posteriors_mean_or_extract_serves_as_params():
    model = ph.HMM(2, A=VALUES["A"], emission=KNOWN.emission)
    posterior = ph.sample_posterior(model, ROLLS, seed=0)
    mean = posterior.posterior.mean(("chain", "draw"))
    assert ph.viterbi(model, ROLLS, mean).log_prob == ph.viterbi(model, ROLLS, {"pi": mean["pi"].values}).log_prob
    extracted = az.extract(posterior, keep_dataset=True)
    assert_allclose(ph.log_likelihood(model, ROLLS, extracted), ph.log_likelihood(model, ROLLS, posterior))


def test_a_factor_given_in_pandas_is_matched_by_name():
    graph = ph.FactorGraph({"a": ["x", "y"]}, {"f": (["a"], pd.Series({"y": 1, "x": 3}))})
    assert_allclose(graph.sum_product().marginals["a"], [0.75, 0.25])


@pytest.mark.parametrize(("data", "cause"), [([None] * 5, "every value is missing"), ("counts.csv", "a file's name")])
def test_there_is_no_fit_to_nothing(data, cause):
    with pytest.raises(ValueError, match=cause):
        ph.fit(ph.HMM(2, emission=ph.Poisson()), data)


def test_nuts_and_gibbs_agree_where_rows_are_partly_missing():
    values = np.random.default_rng(0).normal(np.repeat([0, 4, 0, 4], 15)[:, None], size=(60, 2))
    values[::3, 0] = np.nan
    model = ph.HMM(
        2,
        [0.5, 0.5],
        VALUES["A"],
        ph.MultivariateNormal(covariance=[[1, 0.8], [0.8, 1]], loc=dist.Normal(torch.tensor([[0.0], [4.0]]), 1.0)),
    )
    locs = [ph.sample_posterior(model, values, method=method, seed=0).posterior["loc"] for method in ("gibbs", "nuts")]
    means = [loc.mean(("chain", "draw")).values for loc in locs]
    assert (np.abs(means[0] - means[1]) < 4 * locs[0].std(("chain", "draw")).values * np.sqrt(2 / 1000)).all()
    values[::3] = np.nan  # the negative control drops those rows whole
    assert (
        np.abs(ph.sample_posterior(model, values, seed=0).posterior["loc"].mean(("chain", "draw")) - means[1]).max()
        > 0.05
    )


def test_counting_settles_every_column():
    emission = ph.MultivariateNormal(dist.Normal(0.0, 1.0), ph.InverseWishart(3.0, torch.eye(2)))
    model, data = ph.HMM(1, emission=emission), ph.Sequences(np.c_[[1, -1, 1, -1], [5, 5, 7, 7]], labels=[0] * 4)
    fit = ph.fit(model, data, tol=1e-8)
    assert_allclose(fit.params["loc"], ph.fit(model, data, init=fit, max_iter=200, tol=0).params["loc"], atol=1e-3)
