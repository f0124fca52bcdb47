"""Covariates: names, the coding of new data, random effects, and what is refused."""

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from ppl_hmm.data.sequences import read as read_steps

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning", "error::ppl_hmm.SlowProgramWarning")


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"id": np.repeat(list("pqrs"), 60), "site": np.resize([3, 1, 2], 240), "x": rng.normal(50, 9, 240)}
    )
    return frame.assign(y=rng.normal(5 * (np.cumsum(rng.random(240) < 0.1) % 2) + frame.x / 10))


def read(frame, **roles):
    return ph.Sequences(frame, columns="y", by="id", **roles)


def regression(text, **structure):
    return ph.HMM(["calm", "busy"], emission=ph.Normal(ph.Formula(text)), **structure)


@pytest.mark.parametrize(
    "text",
    ["scale(x) + C(site)", "bs(x, df=4)", "poly(x, 2) + id", "cr(x, df=3) - 1", "np.log(x):C(site)", "C(x > 50)"],
)
def test_new_data_are_coded_as_the_first_were(frame, text):
    model = regression(text)
    fit, part = ph.fit(model, read(frame), seed=0), frame[frame.id == "r"]
    whole = ph.log_likelihood(model, read(frame), fit, by="sequence")
    assert ph.log_likelihood(model, read(part), fit) == pytest.approx(whole[2])
    assert_allclose(ph.filter(fit.model, read(part[:2])).probs, ph.filter(fit.model, read(part)).probs[:2])


def test_a_stored_posterior_keeps_its_names_and_coding(frame, tmp_path):
    model = regression("scale(x) + C(site)", A=ph.Formula("lag(x, 2)"))
    posterior = ph.sample_posterior(model, read(frame), draws=20, warmup=50, chains=2, seed=0)
    posterior.to_netcdf(tmp_path / "posterior.nc")
    stored = az.from_netcdf(tmp_path / "posterior.nc")
    assert {"loc_coef[busy, C(site)[T.3]]", "A_coef[calm -> busy, lag(x, 2)]"} <= set(
        az.summary(stored, kind="stats").index
    )
    expected = ph.filter(model, read(frame), posterior).probs[:5]
    assert_allclose(ph.filter(model, read(frame[:5]), stored).probs, expected)


def test_covariates_follow_their_rows_into_time_order(frame):
    model = regression("x + lag(y)", A=ph.Formula("x"))
    fit, timed = ph.fit(model, read(frame), seed=0), frame.assign(t=range(240)).sample(frac=1, random_state=0)
    assert ph.log_likelihood(model, read(timed, time="t"), fit) == pytest.approx(fit.log_likelihood)


def test_the_units_of_a_covariate_change_nothing_else(frame):
    model = regression("x")
    first, second = (ph.fit(model, read(frame.assign(x=frame.x * unit)), seed=0) for unit in (1, 1e6))
    assert_allclose(second.params["loc_coef"] * [1, 1e6], first.params["loc_coef"], 1e-4)


def test_random_effects_shift_each_group(frame):
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("1 + (1 + x | id)"), 2))
    z = np.random.default_rng(0).normal(size=(4, 1, 2))
    values = {"pi": [1], "A": [[1]], "loc_coef": [[3]], "loc_id_scale": [[2, 0.1]], "loc_id_z": z}
    effects = np.repeat(z[:, 0] * [2, 0.1], 60, 0)
    expected = stats.norm.logpdf(frame.y, 3 + effects[:, 0] + effects[:, 1] * frame.x, 2).sum()
    assert ph.log_likelihood(model, read(frame), values) == pytest.approx(expected)


@pytest.mark.parametrize("by", ["id", ["id", "id"], None])
def test_an_effect_by_sequence_follows_its_sequence(frame, by):
    parts = [part.y.to_numpy() for _, part in frame.groupby("id")]
    data = ph.Sequences(frame, columns="y", by=by) if by else parts
    model = ph.HMM(1, [1], [[1]], ph.Normal(ph.Formula("1 + (1 | sequence)"), 2)).resolve(data)
    values = {"loc_coef": [[3]], "loc_sequence_scale": [[2]], "loc_sequence_z": np.arange(4.0).reshape(4, 1, 1)}
    expected = [stats.norm.logpdf(part, 3 + 2 * number, 2).sum() for number, part in enumerate(parts)]
    assert_allclose(ph.log_likelihood(model, data, values, by="sequence"), expected)
    third = ph.Sequences(frame[frame.id == "r"], columns="y", by=by) if by else ph.Sequences(parts[2], by=[2] * 60)
    assert ph.log_likelihood(model, third, values) == pytest.approx(expected[2])
    for given, means in ((data, [3, 5, 7, 9]), (third, [7])):
        assert_allclose(np.ravel(ph.forecast(model, given, values, steps=1, seed=0).mean), means, atol=0.15)
    with pytest.raises(ValueError, match=r"no names to match them by.*by="):
        ph.log_likelihood(model, parts[2], values)
    stream = ph.Stream(model, values)
    with pytest.raises(ValueError, match="a column 'sequence'"):
        stream.update(parts[2])
    if by is None:
        stream.update(pd.DataFrame({"y": parts[2], "sequence": 2}))
        assert stream.log_likelihood == pytest.approx(expected[2])


def test_random_effects_on_the_moves_are_learned():
    rng, chances = np.random.default_rng(0), np.geomspace(0.02, 0.5, 8)
    data = [rng.normal(6 * (np.cumsum(rng.random(200) < chance) % 2)) for chance in chances]
    model = ph.HMM(2, A=ph.Formula("1 + (1 | sequence)"), emission=ph.Normal())
    draws = ph.sample_posterior(model, data, draws=150, warmup=150, chains=2, seed=0).posterior
    effects = (draws["A_sequence_z"] * draws["A_sequence_scale"]).mean(["chain", "draw", "move", "A_sequence_term"])
    assert np.corrcoef(effects, np.log(chances))[0, 1] > 0.9
    modes = ph.fit(model, data, method="mle", seed=0).params["A_sequence_z"].mean((1, 2))
    assert np.corrcoef(modes, np.log(chances))[0, 1] > 0.9


def test_forbidden_moves_stay_forbidden_beside_a_formula(frame):
    model = ph.HMM(2, [1, 0], ph.Partial([[None, None], [0, 1]], ph.Formula("x")), ph.Normal())
    fit = ph.fit(model, read(frame), seed=0)
    assert fit.params.coords["move"] == ["0 -> 1"]
    assert (np.diff(ph.sample_paths(model, read(frame[:60]), fit, draws=50, seed=0)) >= 0).all()


def test_a_shared_regression_has_one_set_of_coefficients(frame):
    fit = ph.fit(ph.HMM(1, emission=ph.Normal(ph.Shared(ph.Formula("x")))), read(frame), method="mle", seed=0)
    assert_allclose(fit.params["loc_coef"], np.polyfit(frame.x, frame.y, 1)[::-1], 1e-3)


def test_an_autoregression_is_simulated_from_a_length():
    model = ph.HMM(1, [1], [[1]], ph.Normal(ph.Formula("lag(y) + lag(y, 2)", [[1, 0.5, -0.3]]), 1e-9))
    y = ph.simulate(model, 12, seed=0).observations
    assert_allclose(y[2:], 1 + 0.5 * y[1:-1] - 0.3 * y[:-2], atol=1e-7)
    assert ph.simulate(model, y + 1, seed=0).observations[:2].tolist() == (y[:2] + 1).tolist()


def test_a_covariate_may_be_missing_where_it_does_not_act(frame):
    gappy = frame.copy()
    gappy.loc[7, ["x", "y"]] = np.nan
    assert np.isfinite(ph.fit(regression("x"), read(gappy), seed=0).log_likelihood)
    with pytest.raises(ValueError, match=r"A, sequence 'p', step 7 .*covariate 'x' is missing"):
        ph.fit(ph.HMM(2, A=ph.Formula("x"), emission=ph.Normal()), read(gappy))


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        ("x", lambda f: f.assign(x=f.x.where(f.index != 65)), r"loc, sequence 'q', step 5 .*'x' is missing"),
        ("x", lambda f: f.drop(columns="x"), r"reads the column 'x', but the data have \['id', 'site', 'y'\]"),
        ("C(site)", lambda f: f.assign(site=f.site.where(f.index != 3, 9)), r"step 3 .*'site' is 9, a category"),
        ("id", lambda f: f.assign(id=f.id.replace("s", "t")), "'id' is 't', a category"),
        ("1 + (1 | id)", lambda f: f.assign(id=f.id.replace("s", "S ")), "'s' and 'S ' differ only in case"),
        ("C(site // 2)", lambda f: f.assign(site=f.site + 1), r"C\(site // 2\) is 2, a category"),
        ("x", lambda f: f.assign(x=pd.date_range("2020", periods=240)), "'x' holds times"),
        ("I(pi * x)", lambda f: f.assign(pi=1.0), "the number or the data's column"),
        ("log(x)", lambda f: f.assign(x=0.0), r"the term 'log\(x\)' is -inf"),
        ("x", lambda f: f.assign(x=f.x.astype(str)), "stored as text"),
        ("bs(x, df=4)", lambda f: f.assign(x=f.x + 100), "beyond"),
    ],
)
def test_bad_covariates_are_named(frame, text, change, message):
    fit = ph.fit(regression(text), read(frame), seed=0, restarts=1, max_iter=2)
    with pytest.raises(ValueError, match=message):
        ph.smooth(regression(text), read(change(frame)), fit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x", "right-hand side"),
        ("print(x)", "got 'print"),
        ("I(x.real)", "got 'x.real'"),
        ("lag(log(x))", r"lag\(column, steps\)"),
        ("x + (", "cannot be read"),
    ],
)
def test_only_known_terms_are_read(text, message):
    with pytest.raises(ValueError, match=message):
        ph.Formula(text)


def test_an_observation_is_not_its_own_covariate(frame):
    with pytest.raises(ValueError, match=r"Write lag\(y\)"):
        ph.fit(regression("y"), read(frame))


def test_each_column_has_a_default_prior_in_its_own_units(frame):
    model = ph.HMM(2, emission=ph.DiagonalNormal(scale=ph.Formula("site")))
    first, second = (
        model.resolve(ph.Sequences(frame.assign(x=frame.x * unit), columns=["y", "x"])).parameters["scale_coef"].prior
        for unit in (1, 1e8)
    )
    assert_allclose(second.loc - first.loc, [[0, 0], [np.log(1e8), 0]], atol=1e-6)


def test_the_default_prior_allows_a_steep_logistic_curve():
    rng, model = np.random.default_rng(0), ph.HMM(1, emission=ph.Bernoulli(ph.Formula("x")))
    x = rng.normal(size=400)
    data = ph.Sequences(pd.DataFrame({"x": x, "y": 1 * (rng.logistic(size=400) < 10 * x)}), columns="y")
    default, best = (ph.fit(model, data, method=method, seed=0) for method in ("map", "mle"))
    moved = (default.params["probs_coef"] - best.params["probs_coef"]) / best.standard_errors["probs_coef"]
    assert np.abs(moved).max() < 0.25


def test_a_sequence_keeps_its_group_over_a_gap(frame):
    timed = frame.assign(t=np.arange(240) % 60)
    model = ph.HMM(2, [0.5, 0.5], ph.Formula("1 + (1 | id)"), ph.Normal([5, 10], 1))
    values = {"A_coef": [[-2], [-1]], "A_id_scale": [[1], [1]], "A_id_z": np.arange(8.0).reshape(4, 2, 1) / 4}
    gappy = read(timed.drop([7, 70]), time="t", gaps="missing")
    blanked = read(timed.assign(y=timed.y.drop([7, 70])), time="t")
    assert ph.log_likelihood(model, gappy, values) == pytest.approx(ph.log_likelihood(model, blanked, values))
    with pytest.raises(ValueError, match="covariate 'x' is missing"):
        ph.HMM(2, A=ph.Formula("x"), emission=ph.Normal()).resolve(gappy)


@pytest.mark.parametrize(
    ("text", "first", "later", "term"),
    [
        ("I(x ** 2)", np.int8([20, 90]), np.int8([20, 90]), [400, 8100]),
        ("I(x ** 3)", [1, 10**7], [1, 10**7], [1, 1e21]),
        ("C(x)", [False, True], [0, 1], [0, 1]),
        ("C(x)", [0, 1], [False, True], [0, 1]),
    ],
)
def test_the_type_of_a_column_does_not_change_its_term(text, first, later, term):
    first, later = (
        ph.Sequences(pd.DataFrame({"y": np.array(term, float), "x": x}), columns="y") for x in (first, later)
    )
    model = ph.HMM(1, emission=ph.Normal(ph.Formula(text, [[0, 1]]), 1)).resolve(first)
    assert ph.log_likelihood(model, later) == pytest.approx(2 * stats.norm.logpdf(0))


@pytest.mark.parametrize(
    "emission",
    [
        ph.Normal(ph.Formula("lag(y)")),
        ph.Normal(ph.Formula("lag(y) + lag(y, 4)")),
        ph.Poisson(ph.Formula("log1p(lag(y))")),
    ],
)
def test_the_default_prior_of_an_autoregression_is_mostly_stable(frame, emission):
    model = ph.HMM(2, emission=emission).resolve(read(frame.assign(y=(10 * frame.y).round().clip(40, 100))))
    (prior,) = (site.prior for name, site in model.parameters.items() if name.endswith("_coef"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        totals = prior.sample((4000,))[:, 1:].abs().sum(1).numpy()
    assert np.mean(totals < 1) > 0.6 and np.mean(totals > 0.5) > 0.05


def test_prior_replicates_of_an_autoregression_stay_near_the_data(frame):
    drawn = ph.prior_predictive(regression("lag(y)"), frame.y, draws=100, seed=0).prior_predictive["z_obs"]
    assert np.quantile(np.abs(drawn), 0.9) < 5 * frame.y.max()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_data_without_any_lag_are_refused():
    model, values = ph.HMM(1, emission=ph.Normal(ph.Formula("lag(y)"))), [1.0, None, 2.0, None, 4.0]
    for verb in (ph.fit, type(model).resolve):
        with pytest.raises(ValueError, match="nothing is scored"):
            verb(model, values)
    with pytest.warns(UserWarning, match="nothing is scored"):
        assert ph.log_likelihood(model, values, {"loc_coef": [[0, 1]], "scale": 1}) == 0


def test_a_leading_tilde_changes_nothing(frame):
    first, second = (regression(text).resolve(read(frame)).coords() for text in ("~ (1 | id) + x", "(1 | id) + x"))
    assert first == second


@pytest.mark.parametrize(
    ("slip", "remedy"),
    [
        (lambda f: ph.Formula("lag(log(y))"), r"log\(lag\(y\)\)"),
        (lambda f: ph.HMM(2, A=ph.Formula("x"), durations=ph.Poisson()), r"durations=ph.Poisson\(Formula\('x'\)\)"),
        (lambda f: ph.HMM(2, A="x"), r"ph.Formula\('x'\)"),
        (lambda f: ph.HMM(2, emission=ph.Normal), r"Add \(\)"),
        (lambda f: ph.Normal(scale=ph.Shared), r"Add \(\)"),
        (lambda f: ph.fit(regression("x"), f[["y", "x"]]), r"^data: name the observed column with Sequences"),
        (lambda f: ph.fit(ph.HMM(2, emission=ph.Emission(dist.VonMises)), [3, -170, 20]), "step 1.*np.radians"),
    ],
)
def test_a_slip_is_told_its_remedy(frame, slip, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        slip(frame)


@pytest.mark.parametrize("text", ["x:site + I(x ** 2) - 1", "log(x) * sin(pi * site / 4)", "I(x > 50) + I(site ** 41)"])
def test_arithmetic_on_new_data_is_as_the_library_does_it(frame, text):
    first = regression(text).laid_out(steps := read_steps(read(frame), 0))
    assert_allclose(first[0].laid_out(steps)[1].emitting["loc"][0].matrix, first[1].emitting["loc"][0].matrix, 1e-14)


@pytest.mark.parametrize("last", ["lag(y, 2)", "I(lag(y, 2))"])  # in one pass, and a step at a time
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_simulated_autoregression_obeys_its_equation(frame, last, is_shared):
    coef = np.array([[1, 0.1, 0.5, -0.3], [-2, 0.2, -0.4, 0.1]])
    loc = ph.Shared(ph.Formula(f"x + lag(y) + {last}")) if is_shared else ph.Formula(f"x + lag(y) + {last}")
    model = ph.HMM(2, "stationary", [[0.8, 0.2], [0.3, 0.7]], ph.Normal(loc, [0.5, 2]))
    drawn = ph.simulate(model, read(frame), {"loc_coef": coef[0] if is_shared else coef}, seed=0)
    y, path, x = (np.reshape(each, (4, 60)) for each in (drawn.observations, drawn.path, frame.x.to_numpy()))
    assert_allclose(y[:, :2], frame.y.to_numpy().reshape(4, 60)[:, :2])
    terms = np.stack([np.ones((4, 58)), x[:, 2:], y[:, 1:-1], y[:, :-2]], -1)
    means = (terms * coef[path[:, 2:] * (not is_shared)]).sum(-1)
    assert stats.kstest(((y[:, 2:] - means) / np.array([0.5, 2])[path[:, 2:]]).ravel(), "norm").pvalue > 0.01


def test_a_simulated_vector_autoregression_reads_the_right_columns():
    coef = np.array([[[1, 0.5, -0.3], [-1, 0.2, 0.6]]])
    model = ph.HMM(1, emission=ph.DiagonalNormal(ph.Formula("lag(b) + lag(a, 2)"), [[1e-9, 1e-9]]))
    y = ph.simulate(model, pd.DataFrame({"a": np.arange(30.0), "b": 7.0}), {"loc_coef": coef}, seed=0).observations
    assert_allclose(y[2:], np.c_[np.ones(28), y[1:-1, 1], y[:-2, 0]] @ coef[0].T, atol=1e-7)
    with pytest.raises(ValueError, match="exploded at step"):
        ph.simulate(model, pd.DataFrame({"a": np.ones(999), "b": 7.0}), {"loc_coef": 100 * coef}, seed=0)


def test_a_scaled_lag_is_simulated_with_its_scale():
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("2:lag(y)"), [1e-9]))
    y = ph.simulate(model, np.zeros(4), {"loc_coef": [[1, 0.25]]}, seed=0).observations
    assert_allclose(y, [0, 1, 1.5, 1.75], atol=1e-7)


def test_a_covariate_with_a_twin_is_named(frame):
    with pytest.raises(ValueError, match="expected one column named 'x', found 2"):
        regression("x").resolve(read(pd.concat([frame, frame.x], axis=1)))


def test_a_forecast_reads_covariates_by_row_whatever_their_index(frame):
    model = ph.HMM(2, [0.5, 0.5], ph.Formula("x", [[-1, 0.02], [1, -0.04]]), ph.Normal([5, 10], [3, 3]))
    plain, turned = (
        ph.forecast(model, ph.Sequences(rows, columns="y"), steps=2, future={"x": [40, 60]}, seed=0).probs
        for rows in (frame, frame.set_axis(frame.index[::-1]))
    )
    assert_allclose(turned, plain)


def test_a_lag_reads_text_and_spares_the_covariates_of_its_first_row():
    y, x = np.random.default_rng(0).normal(size=(2, 12))
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("lag(y) + change"), 1))
    frame = pd.DataFrame({"y": y, "change": pd.Series(x).diff()})
    expected = np.linalg.lstsq(np.column_stack([np.ones(11), y[:-1], np.diff(x)]), y[1:])[0]
    for given in (frame, frame.assign(y=[f" {value}" for value in y])):
        fit = ph.fit(model, ph.Sequences(given, columns="y"), method="mle", seed=0)
        assert_allclose(fit.params["loc_coef"][0], expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"step 2 \(row 2\): the covariate 'change' is missing"):
        ph.fit(model, ph.Sequences(frame.assign(change=frame["change"].drop(2)), columns="y"))
    with pytest.raises(ValueError, match="column 'y': every value is missing"):
        ph.fit(model, ph.Sequences(frame.assign(y=np.nan), columns="y"))
