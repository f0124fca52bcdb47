"""A Fit's intervals and covariance, and the model at chosen covariates."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import ppl_hmm as ph
from tests.support.common import GAUSSIAN, PI, A, simulated
from tests.support.workflow_cases import NORMAL, case, data_of, posterior_of, regimes

COEFFICIENTS = np.array([[-2.0, 1.0], [-1.5, -0.5]])
MOVING = ph.HMM(["rest", "move"], PI, ph.Formula("x"), ph.Normal([0, 3], 1))
AT = pd.DataFrame({"x": [-1.5, 0.0, 1.0]})


def tracks(seed, steps=600, *, is_labelled=False):
    frame = pd.DataFrame({"x": np.random.default_rng(seed).uniform(-2, 2, steps), "y": np.nan})
    drawn = ph.simulate(MOVING, ph.Sequences(frame, columns="y"), {"A_coef": COEFFICIENTS}, seed=seed)
    frame = frame.assign(y=drawn.observations, z=drawn.path)
    return frame, ph.Sequences(frame, columns="y", labels="z" if is_labelled else None)


@cache
def labelled_fit():
    """With the states known, the moves out of each are a logistic regression."""
    frame, data = tracks(0, is_labelled=True)
    rows = frame[frame["z"].shift() == 0]
    return ph.fit(MOVING, data, method="mle", seed=0), sm.Logit(rows["z"], sm.add_constant(rows["x"])).fit(disp=0)


@cache
def subjects_fit():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat(list("abcdefgh"), 40)})
    frame["y"] = 5 + rng.normal(0, 2, 8).repeat(40) + rng.normal(size=320)
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("1 + (1 | id)")))
    return model, frame, ph.fit(model, ph.Sequences(frame, by="id"), method="mle", seed=0)


def test_coefficients_have_the_intervals_and_covariance_of_a_logistic_regression():
    fit, theirs = labelled_fit()
    names = ["A_coef[rest -> move, Intercept]", "A_coef[rest -> move, x]"]
    assert_allclose(fit.summary(0.8).loc[names, ["lower", "upper"]], theirs.conf_int(0.2), atol=1e-3)
    assert_allclose(fit.covariance.loc[names, names], theirs.cov_params(), rtol=2e-3)
    assert_allclose(np.diag(fit.covariance) ** 0.5, fit.summary()["se"].dropna())


def test_intervals_are_taken_in_logs_and_logits():
    drawn = ph.simulate(GAUSSIAN, 60, seed=0)
    fit = ph.fit(NORMAL, ph.Sequences(drawn.observations, labels=drawn.path), method="mle")
    table, reach = fit.summary()[["lower", "upper"]], np.array([-1.96, 1.96])
    stays, exits = np.bincount(drawn.path[1:][drawn.path[:-1] == 0])
    assert_allclose(table.loc["A[0, 1]"], expit(np.log(exits / stays) + reach * (1 / stays + 1 / exits) ** 0.5), 1e-3)
    spread = (2 * (drawn.path == 0).sum()) ** -0.5
    assert_allclose(table.loc["scale[0]"], fit.params["scale"][0] * np.exp(reach * spread), 1e-3)
    with pytest.raises(ValueError, match="prob: expected"):
        fit.summary(95)


def test_a_program_s_intervals_keep_to_its_supports():
    def program(values):
        loc, scale = pyro.sample("loc", dist.Uniform(2.0, 3.1)), pyro.sample("scale", dist.HalfNormal(5.0))
        ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(loc[None], scale), obs=values)

    table = ph.fit(program, [1.0, 5.0, 2.5] * 10, method="mle", seed=0).summary(0.999)
    assert 2 <= table.loc["loc", "lower"] < 2.1 and 3 < table.loc["loc", "upper"] <= 3.1
    assert_allclose(table.loc["scale", ["lower", "upper"]].prod(), table.loc["scale", "estimate"] ** 2)


def test_a_fit_prints_matrices_coefficients_and_scales():
    lines = [line.split() for line in repr(labelled_fit()[0]).splitlines()]
    assert ["rest", "move"] not in lines and ["estimate", "se", "2.5%", "97.5%"] in lines
    assert ["x", f"{labelled_fit()[1].params['x']:.4g}"] in [line[:2] for line in lines]
    fit = ph.fit(ph.HMM(["a", "b"], PI, emission=GAUSSIAN.emission), simulated(GAUSSIAN, 100), seed=0)
    (_, move), (_, error) = fit.params["A"][0], fit.standard_errors["A"][0]
    assert any(line.startswith("  a ") and line.endswith(f"{move:.4g} ({error:.2g})") for line in repr(fit).split("\n"))
    assert "marginal" not in repr(fit)
    printed = repr(subjects_fit()[2])
    assert "marginal log-likelihood" in printed and "over 8 values of id" in printed and "_z" not in printed


def test_a_fit_s_bands_are_those_of_a_logistic_regression():
    fit, theirs = labelled_fit()
    found, expected = ph.parameters_at(MOVING, AT, fit, seed=0), theirs.get_prediction(sm.add_constant(AT))
    estimate, lower, upper = (getattr(found, end)["A"][:, 0, 1] for end in ("estimate", "lower", "upper"))
    assert_allclose(estimate, expected.predicted, 1e-3)
    assert_allclose(np.column_stack([lower, upper]), expected.conf_int(alpha=0.1), 0.04)


def test_each_quantity_of_each_draw():
    draws = COEFFICIENTS + np.random.default_rng(0).normal(0, 0.3, (101, 2, 2))
    found = ph.parameters_at(MOVING, AT, posterior_of(*[{"A_coef": draw} for draw in draws]), prob=0.8)
    exits = expit(draws[:, None, :, 0] + draws[:, None, :, 1] * AT[["x"]].to_numpy())
    assert_allclose(found.draws["mean_stay"], 1 / exits)
    assert_allclose(found.draws["stationary"], shares := exits[..., ::-1] / exits.sum(-1, keepdims=True))
    assert_allclose(found.estimate["stationary"], shares.mean(0))
    assert_allclose([found.lower["stationary"], found.upper["stationary"]], np.quantile(shares, [0.1, 0.9], 0))
    table = found.to_frame().query("quantity == 'A' and state == 'move' and to_state == 'rest'")
    assert_allclose(table[["x", "estimate"]], np.column_stack([AT["x"], exits[..., 1].mean(0)]))


@pytest.mark.parametrize(
    ("emission", "name", "mean"),
    [
        (ph.Categorical([[0.5, 0.5, 0], [0, 0, 1]], [1, 2, 10]), "mean", [1.5, 10]),
        (ph.Mixture(ph.Normal([[0, 2], [6, 9]], 1), 2, [[0.3, 0.7], [0.5, 0.5]]), "mean", [1.4, 7.5]),
        (ph.ZeroInflated(ph.Gamma([2, 4], 1), [0.5, 0.1]), "overall_mean", [1, 3.6]),
        (ph.Independent(a=ph.Poisson([1, 2]), b=ph.Binomial("n", [0.1, 0.5])), "mean", [[1, 2], [2, 10]]),
        (ph.Normal(ph.Formula("lag(y) + lag(y, 2)", [[0, 1, 0], [1, 0, 2]]), 1), "mean", [3, 9]),
    ],
)
def test_the_emission_s_mean(emission, name, mean):
    assert_allclose(ph.parameters_at(regimes(emission), {"n": 20, "y": 3, "lag(y, 2)": 4}).estimate[name][0], mean)


def test_stays_with_durations_and_a_long_run_that_is_not_unique():
    assert_allclose(ph.parameters_at(case("durations")[0], None).estimate["mean_stay"], [[2, 3]])
    found = ph.parameters_at(regimes(case("symbols")[0].emission, np.eye(2)), None).estimate
    assert "stationary" not in found and "mean" not in found and np.isinf(found["mean_stay"]).all()


def test_typical_known_and_new_subjects():
    model, frame, fit = subjects_fit()
    found = ph.parameters_at(model, {"id": [None, "c", "new"]}, fit, seed=0).draws["loc"][..., 0]
    scale, noise, means = fit.params["loc_id_scale"].item(), fit.params["scale"].item(), frame.groupby("id")["y"].mean()
    own = noise**2 / 40
    assert_allclose(found.mean("draw")[:2], [means.mean(), means["c"]], atol=0.05)
    assert_allclose(found.std("draw")[:2], [((scale**2 + own) / 8) ** 0.5, own**0.5], 0.04)
    assert 1.0 < found.std("draw")[2] / (scale * (1 + 1 / 8) ** 0.5) < 1.15  # the scale is uncertain too
    with pytest.warns(UserWarning, match=r"no column 'id'.*\['ID'\]"):
        ph.parameters_at(model, {"ID": "c"}, fit)
    assert ph.parameters_at(model, None, fit).estimate["loc"].item() == fit.params["loc_coef"].item()


def test_a_spline_s_band_is_that_of_its_mixed_model():
    x = np.linspace(0, 1, 300)
    frame = pd.DataFrame({"x": x, "y": np.sin(7 * x) + np.random.default_rng(0).normal(0, 0.3, 300)})
    model, data = ph.HMM(1, emission=ph.Normal(ph.Formula("s(x)"))), ph.Sequences(frame, columns="y")
    fit = ph.fit(model, data, method="mle", seed=0)
    line, bends = (design.matrix for design in fit.resolved.laid_out(data.read(0))[1].designs["loc"])
    design, penalty = np.hstack([line, bends]), np.append([0, 0], np.full(8, fit.params["loc_s_x_scale"] ** -2))
    covariance = np.linalg.inv(design.T @ design / fit.params["scale"] ** 2 + np.diag(penalty))
    found = ph.parameters_at(model, frame[::30], fit, seed=0).draws["loc"][..., 0]
    assert_allclose(found.std("draw"), np.diag(design @ covariance @ design.T)[::30] ** 0.5, 0.06)
    assert f" {8 - penalty @ covariance.diagonal():.1f} " in repr(fit).split("edf")[-1]


def test_a_spline_through_a_line_uses_no_degrees_of_freedom():
    x = np.linspace(0, 1, 100)
    data = ph.Sequences(pd.DataFrame({"x": x, "y": x + (-1) ** np.arange(100)}), columns="y")
    printed = repr(ph.fit(ph.HMM(1, emission=ph.Normal(ph.Formula("s(x)"))), data, seed=0))
    assert printed.split("edf")[-1].splitlines()[1].split()[:2] == ["0", "0"]


def test_subjects_who_barely_differ_leave_nothing_unidentified():
    """Their means vary just more than the noise alone would make them."""
    frame = pd.DataFrame({"id": np.arange(320) // 40})
    frame["y"] = (-1.0) ** np.arange(320) + 0.168 * (-1.0) ** frame["id"]
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("1 + (1 | id)")))
    fit = ph.fit(model, ph.Sequences(frame, by="id"), method="mle", seed=0)
    scale = fit.summary().loc["loc_id_scale[0, Intercept]"]
    assert scale["estimate"] > 0.03 and scale["note"] == "at a boundary" and "do not settle" not in repr(fit)


def test_a_random_effect_that_the_states_share():
    frame = subjects_fit()[1].assign(z=np.arange(320) // 10 % 2).eval("y = y + 4 * z")
    model = ph.HMM(2, PI, A, ph.Normal(ph.Formula("1 + shared(1 | id)"), 1))
    fit = ph.fit(model, ph.Sequences(frame, by="id", labels="z"), method="mle", seed=0)
    loc = ph.parameters_at(model, {"id": ["c", None, "new"]}, fit, seed=0).draws["loc"].to_numpy()
    assert_allclose(np.ptp(np.diff(loc), axis=1), 0, atol=1e-9)
    assert_allclose(loc[:, 0].mean(-1).std(), 40**-0.5, 0.05)
    assert "over 8 values of id" in repr(fit)


@pytest.mark.parametrize("seed", [2, 3, 6])
def test_a_covariate_that_separates_the_data_has_no_interval(seed):
    x = np.random.default_rng(seed).normal(size=400)
    data = ph.Sequences(pd.DataFrame({"x": x, "y": 1.0 * (x > 0)}), columns="y")
    fit = ph.fit(ph.HMM(1, emission=ph.Bernoulli(ph.Formula("x"))), data, method="mle", seed=0)
    assert fit.summary().loc["probs_coef[0, x]", "note"] == "not identified"


def test_moves_that_were_never_seen_do_not_bend_the_others_bands():
    labels = np.arange(800) // 20 % 4
    model = ph.HMM(4, np.eye(4)[0], dist.Dirichlet(torch.full((4,), 0.05)), ph.Normal(np.arange(4.0), 1))
    found = ph.parameters_at(model, None, ph.fit(model, ph.Sequences(1.0 * labels, labels=labels), seed=0), seed=0)
    assert_allclose([found.lower["A"][0, 0, 0], found.upper["A"][0, 0, 0]], stats.beta.interval(0.9, 190, 10.15), 0.012)


def test_drawn_covariances_are_positive_definite_and_as_wide_as_their_errors():
    model = regimes(ph.MultivariateNormal())
    fit = ph.fit(model, data_of("multivariate"), seed=0)
    drawn = ph.parameters_at(model, None, fit, seed=0).draws["covariance"][:, 0].to_numpy()
    assert np.linalg.eigvalsh(drawn).min() > 0
    assert_allclose(drawn.std(0), fit.standard_errors["covariance"], 0.06)


def test_bands_cover_at_their_rate():
    """benchmarks/bands.py is the long version, with posteriors, subjects and splines."""
    truth, is_covered = (
        ph.parameters_at(MOVING, AT[2:], {"A_coef": COEFFICIENTS}).estimate["mean_stay"],
        {0.8: [], 0.4: []},
    )
    for seed in range(30):
        fit = ph.fit(MOVING, tracks(seed)[1], init={"A_coef": COEFFICIENTS})
        for prob, own in is_covered.items():
            found = ph.parameters_at(MOVING, AT[2:], fit, prob=prob, seed=seed)
            own += ((found.lower["mean_stay"] < truth) & (truth < found.upper["mean_stay"])).to_numpy()[0].tolist()
    assert stats.binomtest(sum(is_covered[0.8]), 60, 0.8).pvalue > 0.01
    assert stats.binomtest(sum(is_covered[0.4]), 60, 0.8).pvalue < 0.01


def test_a_stored_fit_keeps_its_bands(tmp_path):
    model, _, fit = subjects_fit()
    ph.save(fit, path := tmp_path / "fit.json")
    loaded, at = ph.load(path), {"id": ["a", None]}
    assert repr(loaded) == repr(fit) and loaded.covariance.equals(fit.covariance)
    assert ph.parameters_at(model, at, loaded, seed=0).lower.equals(ph.parameters_at(model, at, fit, seed=0).lower)


def test_what_is_not_known_is_said():
    early = ph.fit(NORMAL, simulated(GAUSSIAN, 100), max_iter=1, tol=0, seed=0)
    with pytest.warns(ph.ConvergenceWarning, match="intervals are NaN.*not converged"):
        assert np.isnan(ph.parameters_at(NORMAL, None, early).lower["loc"]).all()
    with pytest.raises(ValueError, match="covariance: this fit has none"):
        early.covariance  # noqa: B018
    model = ph.HMM(1, emission=ph.Poisson(ph.Formula("site")))
    data = ph.Sequences(pd.DataFrame({"y": [3, 5, 0, 0] * 9, "site": list("aabb") * 9}), columns="y")
    with pytest.warns(ph.ConvergenceWarning, match=r"do not settle rate_coef\[0, site\[T.b\]\]"):
        ph.parameters_at(model, {"site": "b"}, ph.fit(model, data, method="mle", seed=0))


def test_bad_rows_are_named():
    fit = labelled_fit()[0]
    with pytest.warns(UserWarning, match="'x' is 40 in row 'b' of at, far outside the data") as caught:
        ph.parameters_at(MOVING, pd.DataFrame({"x": [2.3, 40]}, ["a", "b"]), fit)
    assert [warning.filename for warning in caught] == [__file__]
    scaled = regimes(ph.Normal(ph.Formula("scale(x)", [[0, 1], [1, 1]]), 1), A)
    for model, at, params, message in [
        (MOVING, {"w": [1]}, fit, r"A reads the column 'x', but at has \['w'\]"),
        (MOVING, {"x": [0, None]}, fit, "'x' is missing in row 1 of at"),
        (MOVING, {"x": [0, np.inf]}, fit, "row 1 of at: the term 'x' is inf"),
        (MOVING, AT[:0], fit, "at least one row"),
        (MOVING, AT, None, "does not fix A_coef"),
        (MOVING, pd.DataFrame({"x": np.zeros(10**6)}), fit, "past the limit"),
        (scaled, AT, None, r"model.resolve\(data\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            ph.parameters_at(model, at, params)
    with pytest.raises(TypeError, match="the fit as params"):
        ph.parameters_at(fit, AT)


def test_a_series_is_a_row_or_a_column():
    values = {"A_coef": COEFFICIENTS}
    assert [ph.parameters_at(MOVING, at, values).estimate.sizes["row"] for at in (AT.iloc[0], AT["x"])] == [1, 3]


def test_columns_of_at_never_hide_a_dimension():
    found = ph.parameters_at(MOVING, AT.assign(state="Ohio", A=1), labelled_fit()[0]).to_frame("A")
    assert list(found.columns) == [
        "row",
        "x",
        "state_",
        "A_",
        "quantity",
        "state",
        "to_state",
        "estimate",
        "lower",
        "upper",
    ]


def test_a_result_finds_a_sequence_by_its_name():
    def by(*names):
        return ph.smooth(GAUSSIAN, ph.Sequences([0.0, 1, 2, 3, 4, 5], by=np.repeat(names, [1, 2, 3])))

    assert len(by("a", "b", "c")["b"].probs) == 2 and len(by(107, 103, 105)[105].probs) == 3
    with pytest.warns(UserWarning, match=r"named 2, and not the one named 1.*\['1'\]"):
        assert len(by(1, 2, 3)[1].probs) == 2  # a number is a place, if it can be
    with warnings.catch_warnings(action="error"):
        assert len(by(1, 2, 3)["1"].probs) == 1 and len(by(0, 1, 2)[1].probs) == 2
        assert [len(own.probs) for own in by(1, 2, 3)] == [1, 2, 3]
    with pytest.raises(IndexError, match=r"\['3'\]"):
        by(1, 2, 3)[3]
    with pytest.raises(KeyError, match="No sequence is named 'd'"):
        by("a", "b", "c")["d"]
