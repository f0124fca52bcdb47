"""The marginal likelihood, against sums over every path and averages over the prior."""

import itertools
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import gammaln, logsumexp

import ppl_hmm as ph
from tests.support.common import dirichlet, quick_posterior, tensor

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.ConvergenceWarning")

RATE = dist.Gamma(tensor(2.0), 0.1)
COUNTS = np.array([12, 15, 9, 31, 27, 35, 11, 29])
APART = np.array([2, 1, 3, 0, 60, 55, 71, 64, 2, 1, 58, 66])


def poisson(states, pi=None, emission=None):
    pi = np.ones(states) / states if pi is None else pi
    return ph.HMM(states, pi, dirichlet([1.0] * states), emission or ph.Poisson(RATE))


def by_every_path(counts, pi):
    """With the rows of A and the rates integrated out in closed form."""
    states = len(pi)
    paths = np.array(list(itertools.product(range(states), repeat=len(counts))))
    held = np.eye(states)[paths]
    moves, steps, events = held[:, :-1].mT @ held[:, 1:], held.sum(1), counts @ held
    logs = np.log(pi)[paths[:, 0]] + (gammaln(states) - gammaln(states + moves.sum(2)) + gammaln(1 + moves).sum(2)).sum(
        1
    )
    logs += (2 * np.log(0.1) + gammaln(2 + events) - (2 + events) * np.log(0.1 + steps)).sum(1)
    return logsumexp(logs) - gammaln(counts + 1).sum()


def measured(model, data, **options):
    posterior = quick_posterior(model, data, **{"draws": 500, "warmup": 200, "thin": None} | options)
    return ph.marginal_likelihood(model, data, posterior, seed=0)


def assert_close(found, expected, error=0.0):
    assert abs(found.log - expected) < 4 * math.hypot(found.se, error) < 0.25  # well short of log 2, for a labelling
    assert not found.warning


@pytest.mark.parametrize("counts", [COUNTS, APART[:9]], ids=["overlapping", "apart"])
@pytest.mark.parametrize("pi", [[1.0], [0.5, 0.5], [0.7, 0.3], [1 / 3] * 3])
def test_it_is_the_sum_over_every_path(counts, pi):
    assert_close(measured(poisson(len(pi), pi), counts), by_every_path(counts, pi))


def test_the_standard_error_is_the_spread_between_seeds():
    model, exact = poisson(2), by_every_path(COUNTS, [0.5, 0.5])
    found = [measured(model, COUNTS, draws=100, thin=2, seed=seed) for seed in range(12)]
    assert 0.35 < np.sqrt(np.mean([((each.log - exact) / each.se) ** 2 for each in found])) < 1.6


def with_arrays(data):
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    rate = pyro.sample("rate", RATE.expand([2]).to_event(1))
    return ph.hidden_chain("z", torch.ones(2) / 2, A, dist.Poisson(rate), obs=data)


def with_scalars(data):
    """No site has an axis of states, so the draws cannot be aligned."""
    a, b = (pyro.sample(name, dist.Beta(1.0, 1.0)) for name in "ab")
    A = torch.stack([torch.stack([a, 1 - a]), torch.stack([1 - b, b])])
    rate = torch.stack([pyro.sample(name, RATE) for name in "rs"])
    return ph.hidden_chain("z", torch.ones(2) / 2, A, dist.Poisson(rate), obs=data)


@pytest.mark.parametrize("program", [with_arrays, with_scalars])
def test_a_program_counts_both_labellings(program):
    assert_close(measured(program, APART), by_every_path(APART, [0.5, 0.5]))


def test_draws_that_were_not_relabelled_give_the_same():
    assert_close(measured(poisson(2), COUNTS, relabel=False), by_every_path(COUNTS, [0.5, 0.5]))


def averaged_over_the_prior(pi, A, densities):
    """From draws of the prior, with densities (steps, draws, K): the log of the mean likelihood, and its error."""
    alpha = pi * densities[0]
    for density in densities[1:]:
        alpha = np.einsum("ni,nij->nj", alpha, A) * density
    each = alpha.sum(1)
    return np.log(each.mean()), each.std() / each.mean() / np.sqrt(len(each))


def test_a_mixture_counts_its_components_orders_too():
    rng, size = np.random.default_rng(0), 100_000
    A, weights, rates = *rng.dirichlet([1, 1], (2, size, 2)), rng.gamma(2, 10, (size, 2, 2))
    densities = (stats.poisson.pmf(COUNTS[:, None, None, None], rates) * weights).sum(-1)
    model = poisson(2, emission=ph.Mixture(ph.Poisson(RATE), 2, dirichlet([1.0, 1.0])))
    assert_close(measured(model, COUNTS, method="nuts"), *averaged_over_the_prior(0.5, A, densities))


def test_default_priors_are_cut_off_at_the_resolution_of_rounded_data():
    data, rng, size = np.array([0.0, 1, 0, 1, 1, 0, 3, 2, 3, np.nan, 2]), np.random.default_rng(0), 400_000
    sites = (model := ph.HMM(2, "stationary", emission=ph.Normal())).resolve(data).parameters
    loc, scale = sites["loc"].prior, sites["scale"].prior
    scales = np.abs(rng.standard_t(float(scale.df), (size, 2))) * float(scale.scale)
    scales = scales[(scales > float(scale.least)).all(1)]
    assert len(scales) < 0.8 * size  # so that leaving this out would show
    A, locs = rng.dirichlet([0.5, 0.5], (len(scales), 2)), rng.normal(float(loc.loc), float(loc.scale), scales.shape)
    pi = A[:, [1, 0], [0, 1]] / A[:, [1, 0], [0, 1]].sum(1, keepdims=True)
    densities = np.nan_to_num(stats.norm.pdf(data[:, None, None], locs, scales), nan=1.0)
    assert_close(measured(model, data), *averaged_over_the_prior(pi, A, densities))


def test_the_earthquakes(published):
    counts = pd.read_csv(published / "earthquakes/earthquakes.csv")["count"].to_numpy()
    for row in pd.read_csv(published / "evidence/evidence.csv").itertuples():
        assert_close(measured(poisson(row.states), counts[: row.rows]), row.log_evidence, row.standard_error)


def test_it_says_when_it_cannot_be_trusted():
    with pytest.warns(ph.ConvergenceWarning, match="miss some labellings"):
        found = measured(poisson(2, [0.7, 0.3]), APART, init={"rate": [2, 60]})
    assert "labellings" in found.warning and abs(found.log - by_every_path(APART, [0.7, 0.3])) < found.se
    with pytest.warns(ph.ConvergenceWarning, match="too few"):
        measured(poisson(3), COUNTS, draws=10, thin=1)
    with pytest.warns(ph.ConvergenceWarning, match="only approximate"):
        measured(poisson(2), APART, method="laplace")


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_a_posterior_under_other_fixed_values_is_noticed(method):
    narrow, wide = (ph.HMM(1, emission=ph.Normal(dist.Normal(20.0, 10.0), scale)) for scale in (9.0, 18.0))
    posterior = quick_posterior(narrow, COUNTS, method=method, draws=200, warmup=100)
    assert not ph.marginal_likelihood(narrow, COUNTS, posterior, seed=0).warning
    with pytest.warns(ph.ConvergenceWarning, match="other covariates or fixed values"):
        ph.marginal_likelihood(wide, COUNTS, posterior, seed=0)


def test_any_other_posterior_is_refused():
    model = poisson(2)
    posterior = quick_posterior(model, COUNTS)
    with pytest.raises(ValueError, match="other data"):
        ph.marginal_likelihood(model, COUNTS + 1, posterior)
    with pytest.raises(ValueError, match="another prior of 'rate'"):
        ph.marginal_likelihood(poisson(2, emission=ph.Poisson(dist.Gamma(2.0, 0.2))), COUNTS, posterior)
    with pytest.raises(ValueError, match="40 draws or more"):
        ph.marginal_likelihood(model, COUNTS, posterior.isel(draw=slice(5)))
    with pytest.raises(TypeError, match="sample_posterior"):
        ph.marginal_likelihood(model, COUNTS, ph.fit(model, COUNTS, seed=0))
    with pytest.raises(ValueError, match="StickyHDP"):
        ph.marginal_likelihood(ph.HMM(2, A=ph.StickyHDP(), emission=ph.Poisson()), COUNTS, posterior)
