"""A family written from docs/families.md. The page's own example is also a case of tests/engine/test_kit.py."""

import numpy as np
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from tests.support.common import PI, A, draws_of, quick_posterior, simulated, tensor
from tests.support.own_families import Geometric, LogNormal, Pareto

SIZES = simulated(ph.HMM(2, PI, A, LogNormal([0, 2], [0.25, 0.5])), 80)
LOC, VARIANCE = dist.Normal(tensor(0.5), 2.0), dist.InverseGamma(tensor(3), 1.0)
ARGUMENTS = {
    "free": (LOC, VARIANCE),
    "shared variance": (LOC, ph.Shared(VARIANCE)),
    "shared loc": (ph.Shared(LOC), VARIANCE),
    "both shared": (ph.Shared(LOC), ph.Shared(VARIANCE)),
    "fixed beside shared": ([0, 2], ph.Shared(VARIANCE)),
    "partly fixed": (ph.Partial([0, None], LOC), ph.Partial([None, 0.5], VARIANCE)),
}


def test_the_manuals_family_has_its_closed_form_given_the_states():
    waits, states = np.array([0, 1, 0, np.nan, 2, 9, 4, 15, 0, 7]), np.array([0, 0, 0, 0, 0, 1, 1, 1, 0, 1])
    model, data = ph.HMM(2, emission=Geometric(dist.Beta(2.0, 3.0))), ph.Sequences(waits, labels=states, weights=[2])
    successes, failures = 2 * np.array([5, 4]), 2 * np.array([3, 35])
    assert_allclose(ph.fit(model, data, method="mle").params["probs"], successes / (successes + failures))
    assert_allclose(ph.fit(model, data).params["probs"], (successes + 1) / (successes + failures + 3))
    drawn = draws_of(quick_posterior(model, data, draws=600, chains=1), "probs")[0]
    assert stats.kstest(stats.beta.cdf(drawn, 2 + successes, 3 + failures), "uniform").pvalue.min() > 0.001
    assert stats.kstest(stats.beta.cdf(drawn, 2 + successes / 2, 3 + failures), "uniform").pvalue.max() < 0.001


@pytest.mark.parametrize("method", ["map", "mle"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_em_climbs_as_it_does_for_the_normal_of_the_logs(name, method):
    loc, variance = ARGUMENTS[name]
    start = {"loc": 1.0 if isinstance(loc, ph.Shared) else [0, 2]}
    start["variance"] = 1.0 if isinstance(variance, ph.Shared) else [1, 0.5]
    ours, theirs = (
        ph.fit(ph.HMM(2, PI, A, family(loc=loc, variance=variance)), y, method=method, init=start, tol=1e-11)
        for family, y in ((LogNormal, SIZES), (ph.Normal, np.log(SIZES)))
    )
    assert "density" not in vars(ours._problem)  # so EM did it
    assert ours.history[-1] + np.log(SIZES).sum() == pytest.approx(theirs.history[-1], abs=1e-7)
    assert np.diff(ours.history).min() > -1e-9
    for site in ("loc", "variance"):
        assert_allclose(ours.params[site], theirs.params[site], atol=1e-4)


def test_gibbs_draws_a_shared_parameter_from_all_the_states():
    states = (SIZES > 3).astype(int)
    model = ph.HMM(2, PI, A, LogNormal([0, 2], ph.Shared(VARIANCE)))
    posterior = quick_posterior(model, ph.Sequences(SIZES, labels=states), method="gibbs", draws=100, chains=1)
    exact = stats.invgamma(3 + len(SIZES) / 2, scale=1 + np.square(np.log(SIZES) - 2 * states).sum() / 2)
    assert stats.kstest(draws_of(posterior, "variance")[0], exact.cdf).pvalue > 0.001


def test_a_prior_with_no_mode_has_it_taken_in_logs():
    y = 1 + SIZES
    fit = ph.fit(ph.HMM(1, [1], [[1]], Pareto()), y, restarts=1, seed=0)
    alpha = (0.5 + len(y)) / (0.1 + np.log(y).sum())
    assert_allclose(fit.params["alpha"], alpha)
    assert_allclose(fit.history[-1], fit.log_likelihood + stats.gamma.logpdf(alpha, 0.5, scale=10) + np.log(alpha))


def test_maximum_likelihood_from_starts_that_leave_a_state_nearly_empty():
    ours = ph.fit(ph.HMM(2, emission=LogNormal()), SIZES, method="mle", restarts=8, seed=0)
    theirs = ph.fit(ph.HMM(2, emission=ph.Normal()), np.log(SIZES), method="mle", seed=0)
    assert ours.log_likelihood + np.log(SIZES).sum() == pytest.approx(theirs.log_likelihood, abs=1e-4)


def test_a_variance_that_collapses_is_named():
    y, start = np.r_[SIZES, [70.0] * 9], {"loc": [1, 4.2], "variance": [1, 0.1]}
    with pytest.warns(ph.DegenerateWarning, match="collapsed onto about 9"):
        assert not ph.fit(ph.HMM(2, emission=LogNormal()), y, method="mle", init=start).converged


@pytest.mark.parametrize("family", [Pareto(), ph.Emission(dist.Pareto, scale=1.0)], ids=["own", "Emission"])
def test_a_value_that_no_parameters_allow_is_named(family):
    with pytest.raises(ValueError, match="step 2: impossible"):
        ph.fit(ph.HMM(2, emission=family), [1.5, 3.0, 0.5, 2.0, 8.0], restarts=2, seed=0)


def test_statistics_that_are_not_by_state_are_refused():
    class Careless(Geometric):
        def statistics(self, y, weights):
            return weights.sum(), y @ weights

    with pytest.raises(ValueError, match=r"Careless.statistics: expected a tuple of arrays, each \(2,\)"):
        ph.fit(ph.HMM(2, emission=Careless()), [0, 3, 1], restarts=1, seed=0)


def test_it_is_stored_inside_other_families(tmp_path):
    waits = ph.Mixture(Geometric(), 2)
    model = ph.HMM(2, emission=ph.Independent(size=ph.ZeroInflated(LogNormal(variance=ph.Shared())), wait=waits))
    data = np.column_stack([SIZES * (np.arange(80) % 5 > 0), SIZES.round()])
    ph.save(fit := ph.fit(model, data, restarts=1, seed=0, tol=0, max_iter=3), tmp_path / "fit.json")
    loaded = ph.load(tmp_path / "fit.json", distributions=[Geometric, LogNormal])
    assert ph.log_likelihood(loaded.model, data) == pytest.approx(fit.log_likelihood)
    assert repr(loaded.resolved) == repr(fit.resolved)
