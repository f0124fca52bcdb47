"""Penalised splines, against Gaussian algebra, TMB's Laplace likelihoods and the curves of a simulation."""

import json

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.interpolate import make_interp_spline
from scipy.special import expit, softmax

import ppl_hmm as ph
from ppl_hmm.data.sequences import read as read_steps
from ppl_hmm.data.splines import Spline
from tests.support.common import draws_of

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning")


def curved(steps, curve, seed=0):
    rng = np.random.default_rng(seed)
    x, state, g = rng.uniform(0, 10, steps), np.cumsum(rng.random(steps) < 0.05) % 2, np.arange(steps) // 10
    return pd.DataFrame({"x": x, "g": g, "y": rng.normal(curve(x, state), 0.5)})


def read(frame, **roles):
    return ph.Sequences(frame, columns="y", **roles)


def regression(text, states=2, scale=None, **priors):
    return ph.HMM(states, emission=ph.Normal(ph.Formula(text, **priors), scale))


def designs_of(model, data):
    return [design.matrix for design in model.laid_out(read_steps(data, 0))[1].emitting["loc"]]


@pytest.mark.parametrize("distinct", [200, 5])
def test_it_is_a_natural_spline_with_a_penalty_on_its_bends(distinct):
    x = np.resize(np.random.default_rng(0).lognormal(0, 1.5, distinct), 200)
    _, knots, values = (state := Spline(12).learned("", x)).values()
    curves, design = make_interp_spline(knots, values, bc_type="natural"), Spline(12).design(x, state)
    assert_allclose(design, curves(x), atol=1e-9)
    penalty = np.trapezoid(curves(knots, 2)[..., None] * curves(knots, 2)[:, None], knots, axis=0)
    assert_allclose(penalty / penalty[0, 0], np.eye(min(distinct, 12) - 2), atol=1e-7)
    assert_allclose(np.vander(x, 2).T @ design, 0, atol=1e-8)
    beyond = Spline(12).design(x.max() + np.arange(3.0), state)
    assert_allclose(np.diff(beyond, axis=0), curves([x.max()] * 2, 1), atol=1e-9)


@pytest.mark.parametrize("text", ["s(x)", "s(x) + (1 | g)", "s(x, period=10, k=6) + (1 + x | g)"])
def test_one_state_is_an_additive_mixed_model(text):
    frame = curved(120, lambda x, state: np.sin(x * np.pi / 5) + np.repeat(np.cos(np.arange(12)), 10))
    model, data = regression(text, 1), read(frame, by="g")
    fit, (fixed, *random, smooth) = ph.fit(model, data, method="mle", seed=0), designs_of(model, data)

    def log_likelihood(values):
        covariance = values["scale"] ** 2 * np.eye(120) + values["loc_s_x_scale"] ** 2 * smooth @ smooth.T
        for own in random:
            covariance += np.equal.outer(*[frame.g.to_numpy()] * 2) * ((own * values["loc_g_scale"] ** 2) @ own.T)
        return stats.multivariate_normal(fixed @ values["loc_coef"][0], covariance).logpdf(frame.y)

    assert fit.converged and fit.times_found > 0
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params), abs=1e-5)
    for name in fit.params.keys() & {"scale", "loc_coef", "loc_s_x_scale", "loc_g_scale"}:
        assert (
            max(log_likelihood(fit.params | {name: fit.params[name] * r}) for r in (0.98, 1.02))
            < fit.log_likelihood + 1e-5
        )


def test_each_state_gets_its_own_curve_and_a_line_stays_straight(tmp_path):
    frame, model = curved(800, lambda x, state: np.where(state, 6 + np.sin(x), 0.2 * x)), regression("s(x)")
    ph.save(fit := ph.fit(model, read(frame), seed=0), tmp_path / "fit.json")
    at = pd.DataFrame({"x": np.linspace(0.5, 9.5, 19)})
    line, wave = ph.parameters_at(model, at, ph.load(tmp_path / "fit.json")).estimate["loc"].to_numpy().T
    assert_allclose(wave, 6 + np.sin(at.x), atol=0.2)
    assert_allclose(line, np.polyval(np.polyfit(at.x, line, 1), at.x), atol=0.02)
    moved = ph.fit(model, read(frame.assign(x=1e3 * frame.x + 1e7)), seed=0)
    assert moved.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-3)


def test_the_posterior_of_the_smoothness_matches_quadrature():
    data, scales = read(frame := curved(60, lambda x, state: np.sin(x / 2))), np.linspace(0.005, 6, 400)
    model = regression("s(x, k=6)", 1, 0.5, prior=dist.Normal(0.0, 2.0), scale_prior=dist.HalfNormal(1.5))
    fixed, smooth = (own @ own.T for own in designs_of(model, data))
    logs = [stats.multivariate_normal(cov=4 * fixed + s**2 * smooth + np.eye(60) / 4).logpdf(frame.y) for s in scales]
    drawn = draws_of(ph.sample_posterior(model, data, draws=500, seed=0), "loc_s_x_scale")
    tolerance = 4 * drawn.std() / np.sqrt(500)
    assert drawn.mean() == pytest.approx(softmax(logs + stats.halfnorm.logpdf(scales, 0, 1.5)) @ scales, abs=tolerance)
    assert drawn.mean() != pytest.approx(softmax(logs) @ scales, abs=tolerance)


def test_a_ridge_depends_on_no_origin_and_no_reference_level():
    frame = curved(200, lambda x, state: x + np.arange(200) % 3).assign(site=np.resize(list("abc"), 200))
    model, other = regression("ridge(x + site)", 1), frame.assign(x=frame.x + 2000, site=frame.site.replace("a", "z"))
    first, second = (ph.fit(model, read(rows), seed=0) for rows in (frame, other))
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-3)
    assert second.params["loc_ridge_z"][0, 0] * second.params["loc_ridge_scale"][0] == pytest.approx(1, abs=0.05)


def their_basis(folder, name):
    """With mgcv's penalty taken into it, so that its coefficients are independent."""
    basis, penalty = (pd.read_csv(folder / f"{name}_{part}.csv") for part in ("basis", "penalty"))
    return basis, pd.DataFrame(np.linalg.solve(np.linalg.cholesky(penalty), basis.T).T, columns=basis.columns)


def test_energy_prices_match_hmmtmb(published):
    theirs = json.loads((published / "energy/fits.json").read_text())["energy_spline"]
    basis, whitened = their_basis(published / "energy", "eurdol")
    frame = pd.read_csv(published / "energy/energy.csv").join(whitened)
    data = ph.Sequences(frame, columns="Price")
    fit = ph.fit(regression(f"ridge({' + '.join(whitened)})"), data, method="mle", seed=0)
    assert fit.log_likelihood == pytest.approx(theirs["log_marginal"], abs=1e-3)
    assert fit.params["loc_ridge_scale"] ** -2 == pytest.approx(theirs["lambda"], rel=3e-3)
    assert fit.standard_errors["loc_coef"].ravel() == pytest.approx(theirs["b_se"][:2], rel=0.01)
    curves, model = theirs["b"][:2] + basis.to_numpy() @ np.reshape(theirs["u"], (2, -1)).T, regression("s(EurDol)")
    bands = ph.parameters_at(model, frame[::20], ph.fit(model, data, seed=0), seed=0)
    assert ((bands.lower["loc"] < curves[::20]) & (curves[::20] < bands.upper["loc"])).all()


def test_a_daily_cycle_matches_tmb(published):
    theirs = json.loads((published / "trex/fits.json").read_text())["trex_laplace"]
    frame = pd.read_csv(published / "trex/trex.csv")
    frame.loc[frame.isna().any(axis=1), ["step", "angle"]] = np.nan
    chances = expit(
        theirs["b"][4:6] + their_basis(published / "trex", "tod")[0].to_numpy() @ np.reshape(theirs["u"], (2, -1)).T
    )
    day = np.linalg.multi_dot([[[1 - a, a], [b, 1 - b]] for a, b in chances[frame.tod[:24] - 1]])
    emission = ph.Independent(step=ph.Gamma(), angle=ph.Emission(dist.VonMises, loc=0))
    model = ph.HMM(2, np.linalg.matrix_power(day, 99)[0], ph.Formula("s(tod, period=24)"), emission)
    fit = ph.fit(model, ph.Sequences(frame, columns=["step", "angle"]), method="mle", seed=0)
    assert fit.log_likelihood == pytest.approx(theirs["log_marginal"], abs=0.01)
    A = ph.parameters_at(model, pd.DataFrame({"tod": np.arange(1, 25)}), fit.params).estimate["A"].to_numpy()
    assert_allclose(A[:, [0, 1], [1, 0]], chances, atol=2e-3)


def test_a_collapse_beside_random_effects_is_reported():
    frame = pd.DataFrame({"g": np.arange(40) // 10, "y": np.repeat([1.0, 3, 2, 7], 10)})
    with pytest.warns((ph.ConvergenceWarning, ph.DegenerateWarning), match="'scale' fell towards zero"):
        assert not ph.fit(regression("1 + (1 | g)", 1), read(frame, by="g"), method="mle", seed=0).converged


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s(x, k=1000)", "a whole k from 3 to 200"),
        ("s(x, g)", "one covariate"),
        ("s(x, period=0)", "a positive period"),
        ("s(x, k=g)", "a whole k"),
        ("s(x):g", "a term of its own"),
        ("(s(x) | g)", "a term of its own"),
        ("s(x) + s(x, k=5)", "both be named 's_x'"),
        ("s(x > 5)", r"expected over 2 distinct values, got 2"),
        ("s(C(g))", "takes one number a step"),
    ],
)
def test_a_slip_is_told_its_remedy(text, message):
    with pytest.raises(ValueError, match=message):
        regression(text).resolve(read(curved(50, np.add)))


def test_a_damaged_spline_is_refused():
    model = regression("s(x)").resolve(read(curved(50, np.add)))
    coding = json.loads(model.coords()["coding"][0])
    with pytest.raises(ValueError, match="as it has the spline"):
        regression("s(x, k=9)").with_coords(model.coords())
    coding["loc"][1]["spline"]["values"].pop()
    with pytest.raises(ValueError, match="the coding of loc does not match its formula, as it has the spline"):
        model.with_coords({"coding": [json.dumps(coding)]})
