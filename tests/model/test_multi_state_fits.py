"""The published fits of R's msm and of MARK, from default starts."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import ppl_hmm as ph

N = None
TWO_WAY = [[0, N, 0, N], [N, 0, N, N], [0, N, 0, N], [0, 0, 0, 0]]
ONE_WAY = [[0, N, 0, N], [0, 0, N, N], [0, 0, 0, N], [0, 0, 0, 0]]
ERRORS = ph.Categorical([[N, N, 0, 0], [N, N, N, 0], [0, N, N, 0], [0, 0, 0, 1]], [1, 2, 3, 4])
CENSORED = ph.Observed({99: [1, 2, 3]})
CAV = {
    "cav_panel": ("conditional", TWO_WAY, (), ph.Observed()),
    "cav_deaths": ("conditional", TWO_WAY, 4, ph.Observed()),
    "cav_sex": ("conditional", ph.Partial(TWO_WAY, ph.Formula("sex")), 4, ph.Observed()),
    "cav_dage": ("conditional", ph.Partial(TWO_WAY, ph.Formula("dage")), 4, ph.Observed()),
    "cav_piecewise": ("conditional", ph.Partial(TWO_WAY, ph.Formula("I(years >= 5)")), 4, ph.Observed()),
    "cav_censored": ("conditional", TWO_WAY, (), CENSORED),
    "cav_censored_deaths": ("conditional", TWO_WAY, 4, CENSORED),
    "cav_misclassified": ("conditional", ONE_WAY, 4, ERRORS),
    "cav_misclassified_no_obstrue": ([1, 0, 0, 0], ONE_WAY, 4, ERRORS),
}


@pytest.mark.parametrize("name", CAV)
def test_heart_transplants(published, name):
    frame, msm = pd.read_csv(published / "cav/cav.csv"), json.loads((published / "cav/msm.json").read_text())[name]
    if name == "cav_piecewise":
        spans = frame.groupby("PTNUM").years.agg(lambda years: years.max() > 5 and 5 not in years.values)
        frame = pd.concat([frame, pd.DataFrame({"PTNUM": spans.index[spans], "years": 5.0})], ignore_index=True)
    pi, rates, exact, emission = CAV[name]
    labels = frame.state.where(frame.firstobs == 1) if name == "cav_misclassified" else None
    data = ph.Sequences(
        frame, columns="state_cens" if "cens" in name else "state", by="PTNUM", time="years", labels=labels
    )
    fit = ph.fit(ph.HMM([1, 2, 3, 4], pi, ph.ContinuousTime(rates, exact=exact), emission), data, method="mle", seed=0)
    assert -2 * fit.log_likelihood == pytest.approx(msm["minus2loglik"], abs=0.01)
    if "Q" in fit.params:
        rows = fit.summary().loc[[f"Q[{i + 1}, {j + 1}]" for i, j in np.argwhere(np.array(msm["Q"]) > 1e-3)]]
        for column, key in (("estimate", "Q"), ("lower", "Q_lower"), ("upper", "Q_upper")):
            assert_allclose(rows[column], np.array(msm[key])[np.array(msm["Q"]) > 1e-3], 0.02)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("psor_plain", None),
        ("psor_free", ph.Formula("ollwsdrt + hieffusn")),
        ("psor_tied", ph.Formula("ollwsdrt + shared(ollwsdrt + hieffusn)", prior=[[N, 0], [N, 0], [N, N]])),
    ],
)
def test_psoriatic_arthritis(published, name, formula):
    frame, msm = pd.read_csv(published / "psor/psor.csv"), json.loads((published / "psor/msm.json").read_text())
    frame = frame[frame.ollwsdrt.notna() | (frame.ptnum != frame.ptnum.shift(-1))] if formula else frame
    rates = ph.ContinuousTime(ph.Partial(np.where(np.eye(4, k=1), N, 0).tolist(), formula))
    data = ph.Sequences(frame, columns="state", by="ptnum", time="months")
    fit = ph.fit(ph.HMM([1, 2, 3, 4], "conditional", rates, ph.Observed()), data, method="mle", seed=0)
    assert -2 * fit.log_likelihood == pytest.approx(msm[name]["minus2loglik"], abs=0.01)


def test_lung_function_as_msm_fits_it(published):
    rates = ph.ContinuousTime([[0, N, N], [0, 0, N], [0, 0, 0]], exact=999)
    model = ph.HMM([1, 2, 999], [1, 0, 0], rates, ph.Normal(ph.Formula("shared(acute)")))
    data = ph.Sequences(pd.read_csv(published / "fev/fev.csv"), columns="fev", by="ptnum", time="days")
    assert -2 * ph.fit(model, data, method="mle", seed=0).log_likelihood == pytest.approx(51597.891, abs=0.01)


def test_bronchiolitis_with_every_move_timed_has_a_closed_form(published):
    frame = pd.read_csv(published / "bos/bos.csv")
    gaps = frame.assign(gap=frame.groupby("ptnum").time.diff().shift(-1), to=frame.state.shift(-1)).dropna()
    expected = pd.crosstab(gaps.state, gaps.to).reindex(columns=range(1, 6), fill_value=0)
    expected = expected.div(gaps.groupby("state").gap.sum(), axis=0).to_numpy() * (1 - np.eye(4, 5))
    rates = np.where(np.vstack([expected, np.zeros(5)]) > 0, N, 0).tolist()
    model = ph.HMM(range(1, 6), "conditional", ph.ContinuousTime(rates, exact="all"), ph.Observed())
    fit = ph.fit(model, ph.Sequences(frame, by="ptnum", time="time"), method="mle")
    assert_allclose(fit.params["Q"][:4].clip(0), expected, 1e-3)


@pytest.mark.parametrize(
    ("survival", "capture", "deviance"),
    [
        (None, None, 666.8376626),
        (ph.Formula("flood"), None, 660.1027746),
        (ph.Formula("sex"), None, 666.6762043),
        (ph.Formula("C(year)"), None, 659.7300853),
        (None, ph.Formula("C(year)"), 664.4801711),
        (ph.Formula("C(year)"), ph.Formula("C(year)"), 656.9502119),
    ],
)
def test_dippers(published, survival, capture, deviance):
    frame = (
        pd.wide_to_long(pd.read_csv(published / "dipper/dipper.csv"), "y", "bird", "year").sort_index().reset_index()
    )
    frame = frame.assign(y=frame.y.where(frame.groupby("bird").y.cummax() > 0), flood=frame.year.isin([1983, 1984]))
    A, emission = ph.Partial([[N, N], [0, 1]], survival), ph.Bernoulli(ph.Partial([N, 0], capture))
    data = ph.Sequences(frame, columns="y", by="bird", time="year")
    fit = ph.fit(ph.HMM(["alive", "dead"], "conditional", A, emission), data, method="mle", seed=0)
    assert -2 * fit.log_likelihood == pytest.approx(deviance, abs=0.001)
    if survival is capture is None:
        found = fit.summary().loc[["A[alive, alive]", "probs[alive]"], ["estimate", "se", "lower", "upper"]]
        assert_allclose(
            found, [[0.560243, 0.025133, 0.510549, 0.608758], [0.902584, 0.028586, 0.830483, 0.946011]], atol=1e-4
        )


@pytest.mark.parametrize("text", ["x", "shared(x)"])
def test_a_rate_keeps_its_zero_beside_a_formula(text, tmp_path):
    rng = np.random.default_rng(0)
    x, state = rng.normal(size=300), np.arange(300) // 50 % 2
    frame = pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 + x / 2)) * state})
    model = ph.HMM(2, emission=ph.Poisson(ph.Partial([0, N], ph.Formula(text))))
    data = ph.Sequences(frame, columns="y", labels=state)
    fit = ph.fit(model, data, method="mle", seed=0)
    glm = sm.GLM(frame.y[state == 1], sm.add_constant(x[state == 1]), sm.families.Poisson()).fit()
    ph.save(fit, tmp_path / "fit.json")
    for own in (fit, ph.load(tmp_path / "fit.json")):
        rates = ph.parameters_at(own.model, {"x": [0, 1]}, own, seed=0).estimate["rate"]
        assert_allclose(rates, np.outer(glm.predict([[1, 0], [1, 1]]), [0, 1]), 1e-4)
    drawn = ph.sample_posterior(model, data, draws=500, seed=0)
    assert_allclose(ph.parameters_at(model, {"x": [0, 1]}, drawn).estimate["rate"], rates, 0.03)
    for wrong in (ph.Poisson(ph.Partial([2, N], ph.Formula(text))), ph.Normal(ph.Partial([0, N], ph.Formula(text)))):
        with pytest.raises(ValueError, match="Expected 0 or None"):
            ph.fit(ph.HMM(2, emission=wrong), data)
