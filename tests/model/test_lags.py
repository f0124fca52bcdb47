"""Lags of all the observed columns, and covariates that begin late."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")

SWITCHING = ph.HMM(2, emission=ph.MultivariateNormal(ph.Formula("lags(y, 2)")))
TRUTH = {
    "pi": [0.5, 0.5],
    "A": [[0.95, 0.05], [0.05, 0.95]],
    "loc_coef": np.array(
        [[[-2, 0.5, -0.3, 0.1, 0], [0, 0.2, 0.6, 0, -0.2]], [[2, 0, 0.4, 0, 0.2], [1, -0.5, 0, 0.3, 0]]]
    ),
    "covariance": np.array([[[1, 0.3], [0.3, 0.5]], [[0.3, 0], [0, 1]]]),
}


@pytest.fixture(scope="module")
def y():
    return ph.simulate(SWITCHING, 1500, TRUTH, seed=0).observations


def lagged(y):
    return np.c_[np.ones(len(y) - 2), y[1:-1], y[:-2]]


def terms_of(text, data):
    return ph.HMM(1, emission=ph.DiagonalNormal(ph.Formula(text))).resolve(data).coords()["loc_term"][1:]


def test_one_state_is_least_squares(y):
    fit = ph.fit(ph.HMM(1, emission=SWITCHING.emission), y, method="mle")
    assert_allclose(fit.params["loc_coef"][0].T, np.linalg.lstsq(lagged(y), y[2:])[0], atol=1e-8)
    assert fit.params.coords["loc_term"] == ["Intercept", "lag(y[0])", "lag(y[1])", "lag(y[0], 2)", "lag(y[1], 2)"]


def test_gibbs_finds_a_simulated_vector_autoregression(y):
    posterior = ph.sample_posterior(SWITCHING, y, draws=200, seed=0).posterior
    coef = posterior["loc_coef"]
    assert posterior.attrs["method"] == "gibbs"
    assert np.abs((coef.mean(["chain", "draw"]) - TRUTH["loc_coef"]) / coef.std(["chain", "draw"])).max() < 4
    assert coef.std(["chain", "draw"]).max() < 0.15


def test_us_growth_matches_dynamax(published):
    frame = pd.read_csv(published / "us_macro/us_macro.csv").iloc[:, 2:]
    theirs = json.loads((published / "us_macro/fits.json").read_text())
    model = ph.HMM(2, "stationary", emission=ph.MultivariateNormal(ph.Formula("lag(y)")))
    assert ph.fit(ph.HMM(1, emission=model.emission), frame, method="mle").log_likelihood == pytest.approx(-812.972814)
    assert ph.fit(model, frame, method="mle", seed=0).log_likelihood > theirs["loglik"] - 0.5


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("lag(y, 2)", ["lag(a, 2)", "lag(b`+c, 2)"]),
        ("lags(a, 3)", ["lag(a)", "lag(a, 2)", "lag(a, 3)"]),
        ("tanh(lags(y, 2))", ["tanh(lag(a))", "tanh(lag(b`+c))", "tanh(lag(a, 2))", "tanh(lag(b`+c, 2))"]),
        ("I(lag(y) - lag(y, 2))", ["I(lag(a) - lag(a, 2))", "I(lag(b`+c) - lag(b`+c, 2))"]),
        ("x:lag(y)", ["x:lag(a)", "x:lag(b`+c)"]),
        ("lag(y) - lag(a)", ["lag(b`+c)"]),
    ],
)
def test_each_factor_is_repeated_for_each_column_and_lag(y, text, terms):
    frame = pd.DataFrame({"a": y[:50, 0], "b`+c": y[:50, 1], "x": y[50:100, 0]})
    assert terms_of(text, ph.Sequences(frame, columns=["a", "b`+c"])) == terms


def test_quoted_text_is_only_text(y):
    frame = pd.DataFrame({"y": y[:50, 0], "a|b~": y[:50, 1], "lag(y)": y[50:100, 0], "w": ["np.a", "b"] * 25})
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("`a|b~` + `lag(y)` + I(w == 'np.a')")))
    design = model.laid_out(model.read(ph.Sequences(frame, columns="y")))[1].emitting["loc"][0].matrix
    assert_allclose(design[:, 1:], np.c_[frame.iloc[:, 1:3], frame.w == "np.a"])


def test_a_column_named_y_is_only_itself(y):
    with pytest.warns(UserWarning, match="its lags are that column's alone"):
        assert terms_of("lag(y)", pd.DataFrame(y, columns=["x", "y"])) == ["lag(y)"]


def test_columns_are_matched_by_name_or_else_in_order(y, tmp_path):
    frame = pd.DataFrame(y[:200], columns=["a", "b"])
    ph.save(ph.fit(SWITCHING, frame, init=TRUTH), tmp_path / "fit.json")
    fit = ph.load(tmp_path / "fit.json")
    expected = ph.forecast(SWITCHING, frame, fit, steps=3, seed=0).mean
    for data in (frame, frame[["b", "a"]], y[:200]):
        assert ph.log_likelihood(SWITCHING, data, fit) == pytest.approx(fit.log_likelihood)
        assert_allclose(ph.forecast(SWITCHING, data, fit, steps=3, seed=0).mean, expected)
        assert_allclose(*(ph.simulate(SWITCHING, own, fit, seed=0).observations for own in (data, frame)))


def test_a_stream_and_a_forecast_read_every_column(y):
    gappy = y[:30].copy()
    gappy[10, 1] = np.nan
    stream = ph.Stream(SWITCHING.resolve(y), TRUTH)
    assert_allclose([stream.update(row) for row in gappy], ph.filter(SWITCHING, gappy, TRUTH).probs)
    found = stream.forecast(1, seed=0)
    assert_allclose(found.mean[0], found.probs[0] @ (TRUTH["loc_coef"] @ np.r_[1, y[29], y[28]]), atol=0.15)
    with pytest.raises(ValueError, match=r"step 10.*the forecast reads it as a lag"):
        ph.forecast(SWITCHING, gappy[:11], TRUTH, steps=1)


def test_too_many_lags_are_refused():
    with pytest.raises(ValueError, match="limit of 512"):
        ph.Formula("lags(y, 1000000000000)")
    with pytest.raises(ValueError, match=r"loc: its lags times columns come to 40,000, past the limit of 512"):
        terms_of("lags(y, 400)", np.zeros((500, 100)))


def test_a_covariate_that_begins_late_is_conditioned_on():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [0] * 9 + [1] + [2] * 10, "y": rng.normal(size=20), "x": rng.normal(size=20)})
    frame["before"], values = (
        frame.groupby("id").x.shift(2),
        {"A_coef": [[-1, 1], [0, 2]], "loc_coef": [[0, 1], [1, 0]]},
    )

    def log_likelihood(text, rows=frame):
        model = ph.HMM(2, [0.3, 0.7], ph.Formula(text), ph.Normal(ph.Formula(text), 1))
        return ph.log_likelihood(model, ph.Sequences(rows, columns="y", by="id"), values)

    assert log_likelihood("before") == pytest.approx(log_likelihood("lag(x, 2)"))
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("before", [[0, 1]]), 1))
    stream = ph.Stream(model.resolve(ph.Sequences(frame, columns="y", by="id")))
    for row in frame[:9].to_dict("records"):
        stream.update(row)
    assert stream.log_likelihood == pytest.approx(stats.norm.logpdf(frame.y[2:9], frame.before[2:9]).sum())
    late = pd.concat([frame] * 3).assign(id=0, before=lambda rows: rows.x.where(np.arange(60) >= 45))
    with pytest.warns(UserWarning, match="'before' has no value yet at 45 of the 60 steps"):
        log_likelihood("before", late)
    with pytest.raises(ValueError, match="'before' is missing"):
        log_likelihood("before", late.assign(before=np.nan))
    with pytest.raises(ValueError, match=r"sequence 2, step \d .*'before' is missing"):
        log_likelihood("before", frame.assign(before=frame.before[:10]))
