"""Random effects, integrated out by `fit` and sampled in standardised coordinates."""

import json

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import softmax

import ppl_hmm as ph
from ppl_hmm.inference import random_effects
from tests.support.common import draws_of, simulated

MULTILEVEL = ph.HMM(2, emission=ph.Normal(ph.Formula("1 + (1 | g)")))


def panel(subjects, steps, spread, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(subjects * steps) // steps
    z = simulated(ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Categorical(np.eye(2))), len(g), seed)
    y = 6.0 * z + rng.normal(0, spread, (subjects, 2))[g, z] + rng.normal(size=len(g))
    return ph.Sequences(pd.DataFrame({"y": y, "g": g}), columns="y", by="g"), z


def grouped(groups, steps):
    rng, g = np.random.default_rng(0), np.arange(groups * steps) // steps
    x = rng.normal(size=len(g))
    y = 2 + rng.normal(0, 1.5, groups)[g] + (1 + rng.normal(0, 0.7, groups)[g]) * x + rng.normal(size=len(g))
    return pd.DataFrame({"y": y, "x": x, "g": g})


@pytest.mark.parametrize("by", ["g", None])
def test_one_state_is_a_linear_mixed_model(by):
    from statsmodels.formula.api import mixedlm

    frame = grouped(12, 9)
    theirs = mixedlm("y ~ x", frame, groups="g", re_formula="1", vc_formula={"x": "0 + x"}).fit(reml=False, gtol=1e-8)
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("x + (1 + x | g)")))
    fit = ph.fit(model, ph.Sequences(frame, columns="y", by=by), method="mle", seed=0)
    assert fit.log_likelihood == pytest.approx(theirs.llf, abs=1e-4)
    assert fit.aic == pytest.approx(theirs.aic, abs=1e-3)
    assert fit.params["loc_coef"][0] == pytest.approx(theirs.fe_params.to_numpy(), abs=1e-3)
    assert fit.standard_errors["loc_coef"][0] == pytest.approx(theirs.bse_fe.to_numpy(), rel=0.01)
    effects = (fit.params["loc_g_z"] * fit.params["loc_g_scale"])[:, 0]
    assert effects == pytest.approx(np.array([theirs.random_effects[g] for g in range(12)]), abs=2e-3)


def test_energy_prices_by_year_match_hmmtmb(published):
    theirs = json.loads((published / "energy/fits.json").read_text())["energy_year"]
    data = ph.Sequences(pd.read_csv(published / "energy/energy.csv"), columns="Price")
    model = ph.HMM(2, emission=ph.Normal(ph.Formula("1 + (1 | Year)")))
    # Theirs has the states swapped in one year, and is not the best. Its effects, to the nearest half, lead there.
    assert all(ph.fit(model, data, method="mle", seed=s).log_likelihood > theirs["log_marginal"] for s in range(2))
    effects = np.round(2 * np.reshape(theirs["u"], (2, -1)).T[..., None]) / 2
    init = {"loc_coef": [[4], [5.5]], "scale": 0.7, "loc_Year_scale": 1, "loc_Year_z": effects}
    fit = ph.fit(model, data, method="mle", init=init, seed=0)
    assert fit.log_likelihood == pytest.approx(theirs["log_marginal"], abs=1e-3)
    assert fit.params["loc_Year_scale"].ravel() == pytest.approx(np.array(theirs["lambda"]) ** -0.5, rel=2e-3)
    assert fit.standard_errors["loc_coef"].ravel() == pytest.approx(theirs["b_se"][:2], rel=0.01)


@pytest.mark.parametrize("spread", [0, 0.8])
def test_the_scale_is_that_of_the_subjects(spread):
    data, z = panel(30, 20, spread)
    fit = ph.fit(MULTILEVEL, data, seed=0)
    assert fit.params["loc_g_scale"].ravel() == pytest.approx([spread] * 2, abs=0.3)
    assert np.mean(ph.viterbi(MULTILEVEL, data, fit).path == z) > 0.98
    assert fit.free_parameters == 9


def test_the_gradients_taken_do_not_grow_with_the_subjects(monkeypatch):
    calls, checked = [], random_effects.checked
    monkeypatch.setattr(random_effects, "checked", lambda *given: calls.append(1) or checked(*given))
    counts = []
    for subjects in (20, 200):
        ph.fit(MULTILEVEL, panel(subjects, 10, 0.8)[0], restarts=1, seed=0)
        counts.append(len(calls) - sum(counts))
    assert counts[1] < 2 * counts[0]


@pytest.mark.parametrize("method", ["nuts", "gibbs"])
def test_the_posterior_of_a_scale_matches_quadrature(method):
    frame, scales = grouped(6, 8), np.linspace(0.01, 8, 400)
    same = np.equal.outer(frame.g.to_numpy(), frame.g.to_numpy())
    logs = [stats.multivariate_normal(cov=25 + s**2 * same + 2.25 * np.eye(48)).logpdf(frame.y) for s in scales]
    weights = softmax(logs + stats.halfnorm.logpdf(scales, 0, 2))
    loc = ph.Formula("1 + (1 | g)", dist.Normal(0.0, 5.0), scale_prior=dist.HalfNormal(2.0))
    model, data = ph.HMM(1, emission=ph.Normal(loc, 1.5)), ph.Sequences(frame, columns="y", by="g")
    drawn = draws_of(ph.sample_posterior(model, data, method=method, draws=500, thin=1, seed=0), "loc_g_scale")
    deviation = np.sqrt(weights @ scales**2 - (weights @ scales) ** 2)
    assert drawn.mean() == pytest.approx(weights @ scales, abs=4 * deviation / np.sqrt(500))
    assert drawn.std() == pytest.approx(deviation, rel=0.15)


def test_too_many_coupled_effects_are_refused():
    data = ph.Sequences(grouped(600, 2), columns="y")
    with pytest.raises(ValueError, match=r"1200 random effects share sequences.*sample_posterior"):
        ph.fit(MULTILEVEL, data, seed=0)


def test_subjects_that_differ_by_far_more_than_the_noise():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(6, 1)) + rng.normal(0, 1e-3, (6, 30))
    within, between = y.var(1, ddof=1).mean(), 30 * y.mean(1).var()
    expected = -90 * (np.log(2 * np.pi) + 1) - 87 * np.log(within) - 3 * np.log(between)
    fit = ph.fit(ph.HMM(1, emission=ph.Normal(ph.Formula("1 + (1 | sequence)"))), list(y), method="mle", max_iter=150)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)


def test_an_effect_with_a_long_tail_matches_quadrature():
    counts, z = np.array([0, 1, 40]), np.linspace(-6, 3, 4000)[:, None]
    frame = pd.DataFrame({"y": counts, "g": range(3)})
    model = ph.HMM(1, emission=ph.Poisson(ph.Formula("1 + (1 | g)", [[3.0]], scale_prior=[[6.0]])))
    drawn = draws_of(ph.sample_posterior(model, ph.Sequences(frame, columns="y", by="g"), seed=0), "rate_g_z")
    weights = softmax(stats.poisson.logpmf(counts, np.exp(3 + 6 * z)) + stats.norm.logpdf(z), 0)
    mean, mode = (weights * z).sum(0), z[weights.argmax(0), 0]
    tolerance = 4 * np.sqrt((weights * (z - mean) ** 2).sum(0) / 1000)
    assert (np.abs(drawn.reshape(-1, 3).mean(0) - mean) < tolerance).all()
    assert (np.abs(mode - mean) > tolerance)[:2].all()
