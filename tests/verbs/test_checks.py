"""Predictive draws, residuals, derived quantities, and a Fit's table."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats

import ppl_hmm as ph
from tests.support import workflow_cases as cases
from tests.support.common import COUNTS, GAUSSIAN, PI, WEATHER, A, quick_posterior, simulated, unknown
from tests.support.workflow_cases import NORMAL, as_posterior, case, data_of, posterior_of, regimes


@pytest.mark.parametrize("name", cases.MODELS)
def test_residuals_are_uniform_under_the_true_model(name):
    found = ph.residuals(case(name)[0], data_of(name, hidden=[5]), seed=0).uniform.reshape(cases.ROWS, -1)
    assert np.flatnonzero(found.mask.any(1)).tolist() == ([0, 5, 6] if name == "lags" else [5])
    for column in found.T:
        assert stats.kstest(column.compressed(), "uniform").pvalue > 0.002


def test_residuals_notice_a_wrong_model():
    for name, wrong in (("normal", regimes(ph.Normal([0, 3], 2))), ("counts", regimes(ph.Poisson([2, 9])))):
        assert stats.kstest(ph.residuals(wrong, data_of(name), seed=0).uniform.compressed(), "uniform").pvalue < 1e-3


@pytest.mark.parametrize("by", ["next", "step"])
def test_a_residual_is_the_quantile_given_the_other_steps(by):
    values, verb = np.array([0.3, 2.0, 2.5, -0.4]), {"next": ph.filter, "step": ph.smooth}[by]
    expected = [
        verb(GAUSSIAN, np.where(np.arange(4) == t, np.nan, values)).probs[t] @ stats.norm.cdf(values[t], [0, 3])
        for t in range(4)
    ]
    assert_allclose(ph.residuals(GAUSSIAN, values, by=by).uniform, expected)
    assert_allclose(ph.residuals(cases.program, values, {"loc": [0, 3]}, by=by).uniform, expected)


def test_residuals_of_a_distribution_with_no_cdf():
    model = ph.HMM(1, [1], [[1]], ph.Emission(dist.Chi2, df=3))
    assert_allclose(ph.residuals(model, [1.0, 4.0], seed=0).uniform, stats.chi2.cdf([1, 4], 3), atol=1e-6)
    model = ph.HMM(1, [1], [[1]], ph.Emission(dist.FisherSnedecor, df1=3, df2=5))
    assert_allclose(ph.residuals(model, [1.0, 4.0], seed=0).uniform, stats.f.cdf([1, 4], 3, 5), atol=0.03)


@pytest.mark.parametrize("name", cases.MODELS)
def test_replicates_look_like_data_from_the_model(name):
    model = case(name)[0]
    found = ph.posterior_predictive(model, data_of(name, 40), as_posterior(model).isel(draw=[0] * 60), seed=0)
    replicated, observed = found.posterior_predictive["z_obs"], found.observed_data["z_obs"]
    assert replicated.dims[2:] == observed.dims and replicated.shape == (1, 60, *observed.shape)
    many = ph.posterior_predictive(model, data_of(name), as_posterior(model), seed=0).observed_data["z_obs"]
    ours, theirs = replicated.to_numpy()[0, :, 10::5].reshape(360, -1), many.to_numpy()[4::4].reshape(99, -1)
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 0.002


def test_each_replicate_follows_its_own_draw():
    model, data = case("lags")[0], data_of("lags", 9, lengths=[6, 3])
    draws = [{"loc_coef": [[level, 0.5]] * 2, "scale": [1e-9] * 2} for level in (0.0, 10.0)]
    found = ph.posterior_predictive(model, data, posterior_of(*draws)).posterior_predictive["z_obs"][0].to_numpy()
    assert_allclose(found[:, [1, 2, 7, 8]] - 0.5 * found[:, [0, 1, 6, 7]], [[0] * 4, [10] * 4], atol=1e-6)


@pytest.mark.parametrize("truth", [GAUSSIAN, COUNTS, WEATHER])
def test_arviz_draws_the_predictive_groups(truth):
    values, model = pd.Series(simulated(truth, 60), pd.date_range("2020", periods=60)), unknown(truth)
    after = ph.posterior_predictive(model, values, quick_posterior(model, values), seed=0)
    before = ph.prior_predictive(model, values, draws=20, seed=0)
    for result, group in ((after, "posterior"), (before, "prior")):
        az.plot_ppc_dist(result, group=f"{group}_predictive", num_samples=5)
        assert any(ax.has_data() for ax in plt.gcf().axes)
        plt.close("all")


def test_prior_draws_follow_the_prior():
    model = ph.HMM(1, [1], [[1]], ph.Poisson(dist.Gamma(4.0, 2.0)))
    found = ph.prior_predictive(model, [1, 2], draws=400, seed=0)
    assert stats.kstest(found.prior["rate"].to_numpy().ravel(), stats.gamma(4, scale=0.5).cdf).pvalue > 0.01
    assert abs(found.prior_predictive["z_obs"][0, :, 0].mean() - 2) < 4 * (3 / 400) ** 0.5
    assert ph.prior_predictive(cases.program, [0.0, 1.0], draws=5).prior_predictive["z_obs"].shape == (1, 5, 2)


def test_derived_quantities_against_closed_forms():
    leaving = np.linspace(0.1, 0.5, 101)
    posterior = posterior_of(*[{"A": [[1 - p, p], [0.2, 0.8]]} for p in leaving])
    values = pd.Series([0.0] * 5 + [1.5] + [9.0] * 4, pd.period_range("2020-01", periods=10, freq="M"))
    found = ph.derived(GAUSSIAN, values, posterior, draws=2020, seed=0)
    assert_allclose(found.draws["stationary"][:, 0], 0.2 / (0.2 + leaving))
    assert_allclose(found.summary.loc["mean_stay", 0][["lower", "median", "upper"]], 1 / leaving[[95, 50, 5]])
    share = ph.smooth(GAUSSIAN, values, posterior).probs.mean(0)
    assert_allclose(found.summary.loc["time_in_state", "mean"], share, atol=0.006)
    (switch,) = found.switches.to_dict("records")
    assert (switch["from"], switch["to"], str(switch["earliest"]), str(switch["latest"])) == (
        0,
        1,
        "2020-06",
        "2020-07",
    )
    assert found.switch_probs.iloc[0] == 0 and found.switch_probs.iloc[5:7].sum() > 0.95


def test_derived_quantities_that_depend_on_the_structure():
    stays = ph.derived(case("durations")[0], data_of("durations", 9), draws=10).draws
    assert_allclose([stays["mean_stay"][0], stays["stationary"][0]], [[2, 3], [0.4, 0.6]])
    assert "mean_stay" not in ph.derived(case("covariates")[0], data_of("covariates", 9), draws=10).draws
    stuck = ph.derived(regimes(ph.Normal([0, 3], 1), np.eye(2)), [[0.0], [3.0]], draws=10)
    assert "stationary" not in stuck.draws and np.isinf(stuck.draws["mean_stay"]).all()
    assert stuck.switches.empty and not stuck.draws["switches"].any()


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_standard_errors_of_labelled_data(unit):
    drawn = ph.simulate(GAUSSIAN, 300, seed=0)
    fit = ph.fit(NORMAL, ph.Sequences((drawn.observations + 50) * unit, labels=drawn.path), method="mle")
    errors, params = fit.standard_errors, fit.params
    visits, exits = np.bincount(drawn.path), np.bincount(drawn.path[:-1])[:, None]
    assert_allclose(errors["loc"], params["scale"] / visits**0.5, rtol=1e-4)
    assert_allclose(errors["scale"], params["scale"] / (2 * visits) ** 0.5, rtol=1e-4)
    assert_allclose(errors["A"], (params["A"] * (1 - params["A"]) / exits) ** 0.5, rtol=1e-4)
    assert np.isnan(errors["pi"]).all() and fit.summary().loc["pi[0]", "note"] == "at a boundary"


def test_no_standard_errors_where_they_are_not_valid():
    values = simulated(GAUSSIAN, 100)
    twins = ph.fit(ph.HMM(2, PI, emission=ph.Normal([1, 1], 2)), values, method="mle", seed=0)
    early = ph.fit(NORMAL, values, max_iter=1, tol=0, seed=0)
    changed = ph.fit(NORMAL, values, seed=0)
    values *= 2
    for fit in (twins, early, changed):
        assert fit.standard_errors == {} and "no standard errors" in repr(fit)


def test_names_stay_text_in_a_notebook():
    model = ph.HMM(["<b>", "$x$"], PI, A, ph.Normal(scale=1))
    fit = ph.fit(model, simulated(GAUSSIAN, 100), seed=0)
    assert (
        "<b>" in repr(fit)
        and "A[<b>, $x$]" in fit.summary().index
        and fit.summary().loc["scale[<b>]", "note"] == "fixed"
    )
    for shown in (fit, model, fit.model, ph.HMM(["<b>", "$x$"]), ph.HMM(["<b>", "$x$"], "stationary", A)):
        assert "&lt;b&gt;" in shown._repr_html_() and "<b>" not in shown._repr_html_()
        assert "$x$" not in shown._repr_html_()


def test_ranks_over_a_posterior_reach_the_tails():
    counts = np.append(np.random.default_rng(0).poisson(2e4, 500), 10**5)  # too large to be summed from zero
    posterior = posterior_of(*[{"rate": [2e4]}] * 200)
    found = ph.residuals(ph.HMM(1, [1], [[1]], ph.Poisson()), counts, posterior, seed=0)
    assert_allclose(found.uniform, stats.poisson.cdf(counts, 2e4), atol=0.035)
    assert found.normal[-1] > 3.4


def test_a_multinomial_residual_is_given_its_own_total():
    counts, model = (
        np.array([[1, 3], [20, 30]]),
        ph.HMM(1, [1], [[1]], ph.Emission(dist.Multinomial, probs=[[0.3, 0.7]])),
    )
    found, law = ph.residuals(model, counts, seed=0).uniform, stats.binom([[4], [50]], [0.3, 0.7])
    assert (law.cdf(counts - 1) <= found).all() and (found <= law.cdf(counts)).all()


def test_a_fixed_entry_leaves_the_others_their_standard_errors():
    labels = np.arange(100) // 25 % 2
    data = ph.Sequences(np.random.default_rng(0).normal(5 * labels), labels=labels)
    fit = ph.fit(ph.HMM(2, PI, A, ph.Normal([0, None], 2)), data, method="mle")
    assert_allclose(fit.standard_errors["loc"], [np.nan, 2 / np.sqrt(50)], 1e-4)


@pytest.mark.parametrize("kind", ["states", "mixture", "program", "program's mixture"])
def test_an_angles_circle_is_cut_opposite_its_mean(kind):
    weights, locs = np.array([0.7, 0.3]), np.array([3.0, -2.5])
    angles = np.array([np.pi, -np.pi, 3.14, -3.14, 0.0, 0.5, 5.0, np.nan])
    turns, chances = dist.VonMises(torch.tensor(locs), 2.0), torch.tensor(weights)
    mixed = dist.MixtureSameFamily(dist.Categorical(chances[None]), turns.expand((1, 2)))
    family = ph.Mixture(ph.Emission(dist.VonMises, loc=locs[None], concentration=2.0), 2, weights[None])
    model = {
        "states": ph.HMM(2, weights, [weights] * 2, ph.Emission(dist.VonMises, loc=locs, concentration=2.0)),
        "mixture": ph.HMM(1, [1], [[1]], family),
        "program": lambda y: ph.hidden_chain("z", chances, chances.expand(2, 2), turns, obs=y),
        "program's mixture": lambda y: ph.hidden_chain("z", [1.0], [[1.0]], mixed, obs=y),
    }[kind]
    cut = np.angle(weights @ np.exp(1j * locs)) - np.pi
    grid = cut + np.linspace(0, 2 * np.pi, 20001)
    cdf = integrate.cumulative_trapezoid(stats.vonmises.pdf(grid[:, None], 2, locs) @ weights, grid, initial=0)
    expected = np.interp(cut + (angles - cut) % (2 * np.pi), grid, cdf)
    found = ph.residuals(model, angles, seed=0).uniform.filled(np.nan)
    assert_allclose(found, expected, atol=0.03 if kind == "program's mixture" else 1e-6)  # that one is by rank


def test_held_out_scores_come_with_their_own_data():
    trained = ph.posterior_predictive(GAUSSIAN, [0.0, 1.0, 2.0], as_posterior(GAUSSIAN), seed=0)
    assert hasattr(ph.pointwise_log_likelihood(GAUSSIAN, [0.0, 1.0, 2.0], trained), "posterior_predictive")
    scored = ph.pointwise_log_likelihood(GAUSSIAN, [4.0, 5.0], trained)
    assert scored.observed_data["z_obs"].to_numpy().tolist() == [4, 5]
    assert not hasattr(scored, "posterior_predictive")


def test_replicated_streams_are_named_and_count_angles_as_the_data_do():
    turns = ph.Emission(dist.VonMises, loc=-1.0, concentration=200.0)
    model = ph.HMM(2, [0.5, 0.5], np.eye(2), ph.Independent(step=ph.Normal([50, 50], [1, 1]), angle=turns))
    frame = pd.DataFrame({"angle": np.linspace(5.2, 5.4, 9), "step": np.linspace(49, 51, 9)})
    found = ph.posterior_predictive(model, frame, as_posterior(model).isel(draw=[0] * 20), seed=0)
    means = found.posterior_predictive["z_obs"].mean(["chain", "draw", "step"]).sel(column=["step", "angle"])
    assert_allclose(means, [50, 2 * np.pi - 1], rtol=0.01)


@pytest.mark.parametrize("wrap", [lambda family: family, ph.Mixture])
def test_multinomial_replicates_keep_each_rows_own_total(wrap):
    counts, probs = np.array([[1, 0, 1], [30, 5, 5], [np.nan] * 3, [0, 0, 0], [2, 3, 4]]), np.array([0.2, 0.0, 0.8])
    model = ph.HMM(2, [0.5, 0.5], [[0.5, 0.5]] * 2, wrap(ph.Emission(dist.Multinomial)))
    shapes = model.resolve(counts).shapes
    draw = {
        name: np.broadcast_to(probs if name == "probs" else 0.5, shapes[name]) for name in shapes.keys() - {"pi", "A"}
    }
    drawn = ph.posterior_predictive(model, counts, cases.posterior_of(*[draw] * 500), seed=0).posterior_predictive[
        "z_obs"
    ][0]
    assert (drawn.sum(axis=-1) == [2, 40, 40, 0, 9]).all()
    assert_allclose(drawn[:, 1].mean(axis=0), 40 * probs, atol=4 * (40 * 0.16 / 500) ** 0.5)
    assert ph.simulate(model, counts, draw, seed=0).observations.sum(1).tolist() == [2, 40, 40, 0, 9]


@pytest.mark.parametrize(
    "emission",
    [
        ph.Poisson(ph.Formula("lag(y)")),
        ph.Normal(scale=ph.Formula("lag(y)")),
        ph.Emission(dist.Gamma, rate=ph.Formula("lag(y)")),
        ph.Normal(ph.Formula("lag(y)", dist.Normal(1e3, 1.0))),
    ],
)
def test_a_simulation_that_explodes_is_an_error(emission):
    values = 1.0 + np.random.default_rng(0).poisson(3, 120)
    model = ph.HMM(2, emission=emission).resolve(values)
    with pytest.raises(ValueError, match=r"exploded at step \d+.*log1p"):
        for seed in range(100):
            ph.simulate(model, values, seed=seed)


def test_the_remedy_for_an_explosion_works():
    values, lagged = np.random.default_rng(0).poisson(3, 120), ph.Formula("log1p(lag(y))", dist.Normal(0.0, 0.3))
    drawn = ph.prior_predictive(ph.HMM(2, emission=ph.Poisson(lagged)), values, draws=100, seed=0).prior_predictive
    assert (drawn["z_obs"] >= 0).all()


@pytest.mark.parametrize("most", [7, 2**22])
def test_a_counts_residual_lies_within_its_jump_however_the_sum_is_divided(most, monkeypatch):
    monkeypatch.setattr("ppl_hmm.engine.margins.MOST_AT_ONCE", most)
    counts = np.arange(25)
    model = ph.HMM(2, [0.3, 0.7], [[0.3, 0.7]] * 2, ph.Poisson([4, 11]))
    below, upto = (stats.poisson([4, 11]).cdf(ends[:, None]) @ [0.3, 0.7] for ends in (counts - 1, counts))
    shares = (ph.residuals(model, counts, seed=0).uniform - below) / (upto - below)
    assert 0 < shares.min() < 0.2 and 0.8 < shares.max() < 1
