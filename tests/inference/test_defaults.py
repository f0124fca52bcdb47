"""Default priors leave the data alone: where the data identify a quantity, they move it by a fraction of its error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from tests.support.common import draws_of, quick_posterior

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.DegenerateWarning")


def runs(steps, length=25, states=2):
    """States that take turns."""
    return np.arange(steps) // length % states


def noise(*shape):
    return np.random.default_rng(7).normal(size=shape)


def with_covariates(y, **columns):
    return ph.Sequences(pd.DataFrame({"y": y, **columns}), columns="y")


def share_decoded(model, data, fit, states):
    agreed = np.mean(ph.viterbi(model, data, fit).path == states)
    return max(agreed, 1 - agreed)


def assert_within_half_an_error(scales, expected, counts):
    """A standard deviation from n values has a relative error of 1 / sqrt(2 n)."""
    assert np.abs((scales / np.asarray(expected) - 1) * np.sqrt(2 * counts)).max() < 0.5


def least_squares(design, y):
    coef, (squares,), *_ = np.linalg.lstsq(design, y)
    scale = (squares / (len(y) - design.shape[1])) ** 0.5
    return coef, scale, scale * np.linalg.norm(np.linalg.pinv(design), axis=1)


@pytest.mark.parametrize("is_shared", [False, True])
def test_regressions_with_little_noise(is_shared):
    states, load = runs(200), np.random.default_rng(1).uniform(500, 9000, 200)
    y = np.array([40, 45])[states] + np.array([0.7, 0.9])[states] * load + 0.02 * noise(200)
    model = ph.HMM(2, emission=ph.Normal(ph.Formula("load"), ph.Shared() if is_shared else None))
    design, data = np.column_stack([np.ones(200), load]), with_covariates(y, load=load)
    coef, scales, errors = map(np.array, zip(*[least_squares(design[states == k], y[states == k]) for k in (0, 1)]))
    scales = np.mean(scales**2) ** 0.5 if is_shared else scales
    fit = ph.fit(model, data, seed=0)
    assert np.abs((fit.params["loc_coef"] - coef) / errors).max() < 0.25
    assert_within_half_an_error(fit.params["scale"], scales, 100)
    drawn = draws_of(quick_posterior(model, data, draws=500, chains=1), "scale")[0]
    assert_within_half_an_error(np.median(drawn, 0), scales, 100)


def test_an_autoregression_that_wanders_far_beyond_its_noise():
    y = 5000 + np.cumsum(3 + 0.05 * noise(150))
    coef, scale, errors = least_squares(np.column_stack([np.ones(149), y[:-1]]), y[1:])
    fit = ph.fit(ph.HMM(1, emission=ph.Normal(ph.Formula("lag(y)"))), y, seed=0)
    assert np.abs((fit.params["loc_coef"] - coef) / errors).max() < 0.25
    assert_within_half_an_error(fit.params["scale"], scale, 149)


@pytest.mark.parametrize("family", [ph.Normal(), ph.Gamma()], ids=["Normal", "Gamma"])
def test_a_state_thousands_of_times_narrower_than_another(family):
    states = runs(200)
    y = np.array([0.5, 900])[states] + np.array([0.01, 60])[states] * noise(200)
    params = ph.fit(ph.HMM(2, emission=family), y, restarts=4, seed=0).params
    assert_within_half_an_error(
        params.get("scale", params.get("sd")), [y[states == k].std(ddof=1) for k in (0, 1)], 100
    )


def test_columns_that_nearly_add_up():
    states, (a, b, error) = runs(200), noise(3, 200)
    y = np.column_stack([20 * a + 150 * states, 10 * b, 20 * a + 150 * states + 10 * b + 0.01 * error])
    covariances = ph.fit(ph.HMM(2, emission=ph.MultivariateNormal()), y, seed=0).params["covariance"]
    expected = [(y[states == k] @ [1, 1, -1]).std(ddof=1) for k in (0, 1)]
    assert_within_half_an_error(np.sqrt(covariances @ [1, 1, -1] @ [1, 1, -1]), expected, 100)


@pytest.mark.parametrize(
    ("family", "grid", "origin"),
    [(ph.Normal(), 0.25, 0), (ph.Normal(), 5 / 9, -160 / 9), (ph.Gamma(), 0.25, 0)],
    ids=["quarters", "from Fahrenheit", "Gamma"],
)
def test_rounding_collapses_no_state(family, grid, origin):
    states = runs(600, 60)
    y = origin + grid * np.round(70.2 + 1.5 * states + 0.55 * noise(600))
    fit = ph.fit(model := ph.HMM(2, emission=family), y, seed=0)
    assert_allclose(fit.params.get("scale", fit.params.get("sd")), [y[states == k].std() for k in (0, 1)], 0.1)
    assert share_decoded(model, y, fit, states) > 0.95


@pytest.mark.parametrize("constant", [0.0, -273.15])
@pytest.mark.parametrize(
    "family",
    [ph.MultivariateNormal(), ph.DiagonalNormal(), ph.Independent(u=ph.Normal(), v=ph.Normal())],
    ids=["full", "diagonal", "Independent"],
)
def test_a_constant_column_tells_no_states_apart(family, constant):
    y = 2.2 * (np.arange(240) % 80 < 20) + noise(240)
    alone, both = ph.HMM(2, emission=ph.Normal()), ph.HMM(2, emission=family)
    wide = np.column_stack([y, np.full(240, constant)])
    found, expected = (ph.smooth(m, data, ph.fit(m, data, seed=0)).probs for m, data in ((both, wide), (alone, y)))
    assert_allclose(found, expected, atol=0.03)


@pytest.mark.parametrize("fill", [-9999.0, 9.96921e36])
def test_a_fill_value_takes_a_state_that_is_named_and_spoils_no_other(fill):
    states = runs(200)
    y = 12 + 0.8 * states + 0.1 * noise(200)
    y[[61, 140]], states[[61, 140]] = fill, -1
    with pytest.warns(ph.DegenerateWarning, match="holds only 2 of the steps.*step 61.*step 140"):
        params = ph.fit(ph.HMM(3, emission=ph.Normal()), y, seed=0).params
    ordinary = slice(1, 3) if fill < 0 else slice(2)
    assert_allclose(params["loc"][ordinary], [y[states == k].mean() for k in (0, 1)], atol=0.0025)
    assert_within_half_an_error(params["scale"][ordinary], [y[states == k].std(ddof=1) for k in (0, 1)], 100)


def test_a_totals_row_is_named_by_its_index():
    counts = pd.Series(np.random.default_rng(0).poisson(6, 60), [f"week {number}" for number in range(60)])
    counts["total"] = counts.sum()
    with pytest.warns(ph.DegenerateWarning, match="holds only 1 of the steps.*total"):
        ph.fit(ph.HMM(2, emission=ph.Poisson()), counts, seed=0)


def test_an_empty_state_is_not_passed_over():
    counts = np.random.default_rng(0).poisson(6, 60)
    with pytest.warns(ph.ConvergenceWarning, match="State 1 is empty"):
        ph.fit(ph.HMM(2, emission=ph.Poisson()), counts, method="mle", init={"rate": [6, 500]})


@pytest.mark.parametrize("count", [4, 50])
def test_long_stays_are_no_shorter_among_many_states(count):
    states, counts = runs(count * 600 + 1, 150, count), np.zeros((count, count))  # each is left four times
    np.add.at(counts, (states[:-1], states[1:]), 1)
    model = ph.HMM(count, emission=ph.Poisson())
    counts += model.resolve(states).A.concentration.numpy()
    A = counts / counts.sum(1, keepdims=True)
    assert np.abs(1 / (1 - A.diagonal()) - 150).max() < 0.25 * 150 / 4**0.5
    if count == 4:  # more would compile another size of kernel
        assert_allclose(ph.fit(model, ph.Sequences(states, labels=states)).params["A"], A)


@pytest.mark.parametrize("method", ["map", "mle"])
def test_a_cubic_in_calendar_years(method):
    year = np.linspace(2001, 2024, 120)
    y = 0.002 * (year - 2010) ** 3 + 0.3 * noise(120)
    coef, _, errors = least_squares(np.vander(year - 2010, 4), y)
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("year + I(year ** 2) + I(year ** 3)")))
    fit = ph.fit(model, with_covariates(y, year=year), method=method, seed=0)
    curve = np.polyval(fit.params["loc_coef"][0, ::-1], year)
    assert_allclose(curve, np.polyval(coef, year - 2010), atol=0.01)
    assert_allclose(fit.standard_errors["loc_coef"][0, 3], errors[0], 0.03)


@pytest.mark.parametrize("where", ["emission", "transitions"])
def test_map_coordinates_behave_as_small_numbers(where):
    states, northing = runs(200, 10), np.random.default_rng(2).uniform(-2, 2, 200)
    y = np.random.default_rng(3).poisson(np.exp(0.5 + 2.2 * states + 0.2 * northing))
    formula, site = ph.Formula("northing"), "rate_coef" if where == "emission" else "A_coef"
    model = (
        ph.HMM(2, emission=ph.Poisson(formula)) if where == "emission" else ph.HMM(2, A=formula, emission=ph.Poisson())
    )
    near, far = (
        ph.fit(model, with_covariates(y, northing=x), restarts=2, seed=0) for x in (northing, 5.4e6 + 100 * northing)
    )
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-3)
    assert_allclose(100 * far.params[site][:, 1], near.params[site][:, 1], atol=1e-3)
    assert_allclose(100 * far.standard_errors[site][:, 1], near.standard_errors[site][:, 1], 0.01)


def test_a_coefficient_that_runs_away_loses_only_its_own_error():
    site = np.repeat(["a", "b", "c"], 30)
    y = stats.poisson.rvs(np.repeat([4, 9, 0], 30), random_state=0)
    model = ph.HMM(1, emission=ph.Poisson(ph.Formula("site")))
    fit = ph.fit(model, with_covariates(y, site=site), method="mle", seed=0)
    a, b = y[:30].sum(), y[30:60].sum()
    assert_allclose(fit.standard_errors["rate_coef"][0], [a**-0.5, (1 / a + 1 / b) ** 0.5, np.nan], 0.01)
    notes = fit.summary()["note"].filter(like="rate_coef")
    assert notes.astype(bool).tolist() == [False, False, True] and "c" in notes.index[2].partition("site")[2]


@pytest.mark.parametrize("loc", ["(1 | id)", "x"])
def test_under_mle_no_default_floor_holds_up_a_scale_that_collapses(loc):
    frame = pd.DataFrame({"id": np.arange(200) // 20, "x": np.arange(200) % 2})
    frame["y"] = np.random.default_rng(0).normal(size=10).round(2)[frame.x if loc == "x" else frame.id]
    model = ph.HMM(1, emission=ph.Normal(ph.Formula(loc)))
    with pytest.warns(ph.DegenerateWarning):
        assert not ph.fit(model, ph.Sequences(frame, columns="y", by="id"), method="mle", seed=0).converged
