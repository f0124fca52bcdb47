"""The sticky HDP: its sampler against the exact posterior, its search, and its results in every verb."""

from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from pyro import poutine
from scipy import stats

import ppl_hmm as ph
from ppl_hmm.inference.dispatch import problem_for
from ppl_hmm.inference.open_passes import OpenPasses
from tests.support.common import draws_of, quick_posterior, tensor

SCALARS = ("A_alpha", "A_gamma", "A_kappa")
TINY_DATA = [np.array([1, 2, 0, 9, 11, 1]), np.array([8, 10, 9]), np.array([7])]


def hdp(states=30, emission=None, pi=None, **given):
    return ph.HMM(states, pi, ph.StickyHDP(**given), emission or ph.Normal())


def tiny(pi, gamma_rate=1.0):
    priors = {"alpha": dist.Gamma(4.0, 1.0), "gamma": dist.Gamma(4.0, gamma_rate), "kappa": dist.LogNormal(0.5, 1.0)}
    return hdp(3, ph.Poisson(dist.Gamma(tensor(2.0), 0.4)), pi, **priors)


def label_free(values):
    found = [np.log(values[name]) for name in SCALARS]
    found += [np.square(values["A_beta"]).sum(-1), (values["A_beta"] * values["rate"]).sum(-1)]
    return np.stack([*found, (values["A_beta"] * values["A"].diagonal(0, -2, -1)).sum(-1)])


def weighted_prior(start):
    """Posterior means and their errors, from draws of the prior weighted by their likelihood."""
    rng, size = np.random.default_rng(0), 200_000

    def dirichlet(concentration):
        logs = np.log(rng.gamma(concentration + 1)) + np.log(rng.random(concentration.shape)) / concentration
        return np.exp(logs - np.logaddexp.reduce(logs, -1, keepdims=True)).clip(1e-100)

    alpha, gamma, kappa = *rng.gamma(4.0, 1.0, (2, size)), rng.lognormal(0.5, 1.0, size)
    beta, rate = dirichlet(gamma[:, None] / np.full(3, 3)), rng.gamma(2.0, 2.5, (size, 3))
    A = dirichlet(alpha[:, None, None] * beta[:, None] + kappa[:, None, None] * np.eye(3))
    if start == "stationary":  # by the trees that lead to each state
        i, j, k = np.arange(3), np.roll(range(3), 1), np.roll(range(3), 2)
        pi = A[:, j, i] * A[:, k, i] + A[:, j, k] * A[:, k, i] + A[:, k, j] * A[:, j, i]
        pi /= pi.sum(1, keepdims=True)
    else:
        pi = dirichlet(alpha[:, None] * beta) if start is None else np.array(start)
    weights = np.ones(size)
    for counts in TINY_DATA:
        forward = pi * stats.poisson.pmf(counts[0], rate)
        for count in counts[1:]:
            forward = np.einsum("ni,nij->nj", forward, A) * stats.poisson.pmf(count, rate)
        weights *= forward.sum(1)
    weights /= weights.sum()
    each = label_free(dict(zip(SCALARS, (alpha, gamma, kappa)), A_beta=beta, rate=rate, A=A))
    return (means := each @ weights), np.sqrt(np.square(each - means[:, None]) @ weights**2)


@pytest.mark.parametrize("pi", [None, "stationary", [1 / 3] * 3])
def test_gibbs_finds_the_exact_posterior(pi):
    means, errors = weighted_prior(pi)

    def misses(model):
        posterior = quick_posterior(model, TINY_DATA, draws=2000, warmup=200, thin=3, relabel=False)
        drawn = label_free({name: own.to_numpy() for name, own in posterior.posterior.items()})
        return np.abs(drawn.mean((1, 2)) - means) / np.hypot(errors, [az.mcse(own, method="mean") for own in drawn])

    assert misses(tiny(pi)).max() < 4
    assert misses(tiny(pi, gamma_rate=1.2)).max() > 4


@cache
def clear(states, steps=1000):
    A = 0.95 * np.eye(states) + 0.05 / states
    truth = ph.HMM(states, np.ones(states) / states, A, ph.Normal(5.0 * np.arange(states), 1.0))
    return ph.simulate(truth, steps, seed=states)


@cache
def learned(states):
    data = clear(states).observations
    return data, ph.fit(hdp(), data, seed=0), quick_posterior(hdp(), data, draws=50, warmup=50, chains=2)


@pytest.mark.parametrize("states", [2, 5, 10])
def test_it_finds_the_true_states_and_puts_them_first(states):
    data, fit, posterior = learned(states)
    assert fit.converged and np.diff(fit.history).min() > -1e-6
    assert fit.free_parameters == (states - 1) * (states + 1) + 2 * states
    assert_allclose(fit.params["loc"][:states], 5 * np.arange(states), atol=0.6)
    assert np.abs(draws_of(posterior, "loc")[..., :states] - 5 * np.arange(states)).max() < 1.5
    assert np.median(posterior.sample_stats["states_used"]) == states
    for params in (fit, posterior):
        assert (ph.viterbi(hdp(), data, params).path == clear(states).path).mean() > 0.99
        found = ph.derived(hdp(), data, params, draws=50, seed=0)
        assert found.summary.loc["states_used"]["median"].item() == np.median(found.draws["states_used"]) == states


@pytest.mark.filterwarnings("error")
def test_the_default_posterior_is_trusted_though_its_unused_states_wander():
    posterior = ph.sample_posterior(hdp(), clear(5, 400).observations, seed=0, progress=False)
    assert posterior.posterior["loc"].std(("chain", "draw"))[5:].min() > 5


def test_passes_over_the_open_states_equal_those_over_all():
    values, labels = clear(5).observations, [20 if step == 3 else None for step in range(1000)]
    blocks = problem_for(hdp(), ph.Sequences(values, labels=labels), "draw").blocks
    drawn = {name: own.to_numpy()[0, :3] for name, own in learned(5)[2].posterior.items()}
    for theta in blocks.pack(drawn):
        for found, expected in zip(OpenPasses(blocks.data).expected(theta, True), blocks.data.expected(theta, True)):
            assert_allclose(found, expected, atol=1e-6)


def test_a_wild_step_gets_one_state_which_is_counted():
    data = clear(2, 600).observations.copy()
    data[100] = 60
    fit = ph.fit(hdp(), data, seed=0)
    assert fit.free_parameters == 2 * 4 + 2 * 3
    assert ph.smooth(hdp(), data, fit).probs[100, 2] > 0.99 and fit.params["A"][:3, 3:].max() < 1e-20


def test_a_limit_that_binds_is_told():
    with pytest.warns(ph.ConvergenceWarning, match=r"use all 3 states.*HMM\(6"):
        ph.sample_posterior(hdp(3), clear(5).observations, draws=50, seed=0)


def test_its_program_has_the_samplers_density_and_the_verbs_likelihood():
    data, _, posterior = learned(2)
    values = {name: own.to_numpy()[1, 7] for name, own in posterior.posterior.items()}
    conditioned = poutine.condition(ph.marginalize(hdp()), {name: torch.tensor(own) for name, own in values.items()})
    trace = poutine.trace(conditioned).get_trace(data)
    assert_allclose(trace.log_prob_sum(), posterior.sample_stats["lp"][1, 7], rtol=1e-12)
    priors = sum(trace.nodes[name]["log_prob_sum"] for name in values)
    assert_allclose(trace.log_prob_sum() - priors, ph.log_likelihood(hdp(), data, values))
    alpha, beta, kappa = (values[name] for name in ("A_alpha", "A_beta", "A_kappa"))
    assert_allclose(trace.nodes["A"]["fn"].base_dist.concentration, alpha * beta + kappa * np.eye(30))
    without = {name: own for name, own in values.items() if not name.startswith("A_")}
    assert ph.log_likelihood(hdp(), data, without) == ph.log_likelihood(hdp(), data, values)


def test_it_saves_and_loads(tmp_path):
    data, fit, posterior = learned(2)
    given = hdp(alpha=2.0, gamma=dist.Gamma(2.0, 3.0), kappa=0)
    for made in (given, hdp().resolve(data), fit.model, fit):
        ph.save(made, tmp_path / "made.json")
        assert repr(ph.load(tmp_path / "made.json")).split("There are")[0] == repr(made).split("There are")[0]
    posterior.to_netcdf(tmp_path / "posterior.nc")
    again = xr.load_datatree(tmp_path / "posterior.nc")
    assert ph.log_likelihood(hdp(), data, again) == ph.log_likelihood(hdp(), data, posterior)


def test_forecasts_and_streams_stay_in_the_used_states():
    data, fit, posterior = learned(2)
    for params in (fit, posterior):
        assert ph.forecast(hdp(), data, params, steps=5, draws=50, seed=0).probs[:, :2].sum(1).min() > 0.99
    assert ph.simulate(hdp(), 200, fit, seed=0).path.max() == 1
    stream = ph.Stream(hdp(), fit)
    for value in data[:20]:
        stream.update(value)
    assert_allclose(stream.log_likelihood, ph.log_likelihood(hdp(), data[:20], fit))


def test_given_concentrations_stay_and_labels_keep_their_states():
    values, path = clear(2).observations.copy(), clear(2).path
    values[::9] = np.nan
    labels = [7 + state if step % 100 == 0 else None for step, state in enumerate(path)]
    data = ph.Sequences(values, lengths=[600, 1, 399], labels=labels, weights=[2, 1, 1])
    model = hdp(alpha=3.0, kappa=40.0)
    posterior = quick_posterior(model, data, chains=2)
    assert {"A_alpha", "A_kappa"}.isdisjoint(posterior.posterior) and "A_gamma" in posterior.posterior
    assert (ph.viterbi(model, data, posterior).path == 7 + path).mean() > 0.98


def test_the_three_states_of_the_hsmm_example(published):
    data, model = pd.read_csv(published / "hsmm_example/hsmm_example.csv"), hdp(25, ph.MultivariateNormal())
    posterior = quick_posterior(model, data, draws=100, warmup=100, chains=2)
    summary = ph.derived(model, data, posterior, draws=100, seed=0).summary
    assert summary.loc["states_used"]["median"].item() == 3
    assert_allclose(summary.loc["time_in_state"]["mean"][:3], [0.227, 0.353, 0.420], atol=0.005)
    means = draws_of(posterior, "loc").mean((0, 1))[:3]
    assert_allclose(means, [[0.7307, -0.1092], [1.5492, -0.6472], [1.9096, -3.0397]], atol=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hdp(201), "at most 200"),
        (lambda: hdp(alpha=0), "alpha: expected a number from"),
        (lambda: hdp(kappa=float("nan")), "kappa: expected"),
        (lambda: hdp(gamma=dist.HalfCauchy(1.0)), "gamma: .* Gamma or LogNormal"),
        (lambda: ph.HMM(3, A=ph.Shared(ph.StickyHDP())), "Pass it alone"),
        (lambda: ph.HMM(3, A=ph.StickyHDP(), durations=ph.Poisson()), "durations: a StickyHDP"),
        (lambda: ph.fit(hdp(), [1.0, 2.0], method="mle"), 'Use method="map"'),
    ],
)
def test_what_it_cannot_take_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
