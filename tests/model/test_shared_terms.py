"""Terms that all states share, and offsets."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning", "error::ppl_hmm.SlowProgramWarning")


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    state, x, days = np.cumsum(rng.random(300) < 0.08) % 2, rng.normal(size=300), rng.lognormal(9, 1.5, 300)
    y, count = rng.normal(4 * state + 1.5 * x), rng.poisson(days * 1e-3 * (1 + 2 * state))
    return pd.DataFrame({"y": y, "x": x, "site": rng.choice(list("abc"), 300), "days": days, "count": count})


def read(frame, column="y"):
    return ph.Sequences(frame, columns=column)


def regression(text, states=2, **priors):
    return ph.HMM(states, "stationary", emission=ph.Normal(ph.Formula(text, **priors), ph.Shared()))


def test_shared_terms_and_their_intervals_match_statsmodels(published):
    from statsmodels.tsa.api import MarkovRegression

    rates = pd.read_csv(published / "fedfunds/fedfunds.csv")
    fit = ph.fit(regression("lag(y) + shared(ogap + inf)"), read(rates, "fedfunds"), method="mle", seed=0)
    rows = rates.assign(before=rates.fedfunds.shift())[4:]  # inflation begins in the fifth quarter
    model = MarkovRegression(
        rows.fedfunds.to_numpy(),
        2,
        exog=rows[["before", "ogap", "inf"]].to_numpy(),
        switching_exog=[True, False, False],
    )
    theirs = model.fit([0.8, 0.2, 0, 0, 0.8, 1, 0.1, 0.1, 0.4], cov_type="approx", gtol=1e-7, maxiter=500)
    assert fit.log_likelihood == pytest.approx(theirs.llf, abs=1e-4)
    table = fit.summary()
    found = table[table.index.astype(str).str.contains("loc_shared_coef")]
    assert_allclose(found[["lower", "upper"]], theirs.conf_int()[6:8], atol=3e-4)


@pytest.mark.parametrize("text", ["x + shared(C(site))", "C(site) + shared(1 + x)", "shared(x) + shared(site)"])
def test_one_state_is_least_squares_however_its_terms_are_divided(frame, text):
    design = np.column_stack([np.ones(300), frame.x, frame.site == "b", frame.site == "c"])
    expected = dict(zip(["Intercept", "x", "b]", "c]"], np.linalg.lstsq(design, frame.y)[0]))
    params = ph.fit(regression(text, 1), read(frame), method="mle", restarts=1, seed=0).params
    terms = [term.split(".")[-1] for term in params.coords["loc_term"] + params.coords["loc_shared_term"]]
    assert dict(zip(terms, np.append(params["loc_coef"], params["loc_shared_coef"]))) == pytest.approx(
        expected, abs=1e-3
    )


def test_the_origin_and_units_of_a_shared_covariate_change_nothing_else(frame):
    first, second = (
        ph.fit(regression("shared(x)"), read(frame.assign(x=x)), seed=0) for x in (frame.x, 2e4 + frame.x / 10)
    )
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-3)
    assert_allclose(second.params["loc_shared_coef"] / 10, first.params["loc_shared_coef"], 1e-4)
    assert first.params["loc_shared_coef"] == pytest.approx([1.5], abs=0.15)


@pytest.mark.parametrize("text", ["x + shared(I(x ** 2))", "site + shared(x + x:site)"])
def test_nor_does_the_origin_where_shared_terms_overlap_the_others(frame, text):
    bent = frame.assign(y=frame.y + frame.x**2 + frame.x * (frame.site == "b"))
    first, second = (ph.fit(regression(text), read(bent.assign(x=frame.x + year)), seed=0) for year in (0, 2000))
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=2e-3)
    assert_allclose(second.params["loc_shared_coef"], first.params["loc_shared_coef"], atol=2e-3)


def test_a_shared_term_is_the_same_term_in_every_state_and_move(frame, tmp_path):
    def model(text, **priors):
        return ph.HMM(2, [0.5, 0.5], ph.Formula(text), ph.Normal(ph.Formula(text, **priors), 1))

    tied = {"A_coef": [[-2], [-1]], "A_shared_coef": [0.3, 0.1], "loc_coef": [[0], [4]]}
    free = {"A_coef": [[-2, 0.3, 0.1], [-1, 0.3, 0.1]], "loc_coef": [[0, 1, 0.2], [4, 1, 0.2]]}
    ph.save(model("shared(x + lag(y))", shared_prior=[1, 0.2]), tmp_path / "model.json")
    shared, plain = ph.load(tmp_path / "model.json"), model("x + lag(y)")
    assert ph.log_likelihood(shared, read(frame), tied) == pytest.approx(ph.log_likelihood(plain, read(frame), free))
    assert_allclose(*(ph.simulate(m, read(frame), v, seed=0).observations for m, v in ((shared, tied), (plain, free))))


def test_a_shared_lag_is_simulated_in_one_pass():
    model = ph.HMM(2, [1, 0], [[0, 1], [1, 0]], ph.Normal(ph.Formula("lag(y, 2) + shared(lag(y))"), 1e-9))
    y = ph.simulate(model, 9, {"loc_coef": [[1, 0.1], [2, -0.2]], "loc_shared_coef": [0.5]}, seed=0).observations
    assert_allclose(y[2:], np.resize([1, 2], 7) + np.resize([0.1, -0.2], 7) * y[:-2] + 0.5 * y[1:-1], atol=1e-7)


@pytest.mark.parametrize("text", ["shared(x) + shared(1 | site)", "shared(x + (1 | site))", "shared((1 | site) + x)"])
def test_a_shared_random_effect_moves_every_state_alike(frame, text):
    effects, values = np.array([1.0, -2, 0.5]), {"A": [[0.9, 0.1], [0.2, 0.8]], "loc_coef": [[0], [4]], "scale": 1}
    values |= {"loc_shared_coef": [1.5]}
    found = ph.log_likelihood(
        regression(text), read(frame), values | {"loc_site_scale": [2], "loc_site_z": effects[:, None]}
    )
    rest = frame.assign(y=frame.y - 2 * effects[pd.factorize(frame.site)[0]])
    assert found == pytest.approx(ph.log_likelihood(regression("shared(x)"), read(rest), values))


def test_an_offset_makes_a_count_a_rate(frame):
    def rates(states, days=frame.days, **options):
        model = ph.HMM(states, emission=ph.Poisson(ph.Formula("offset(log(days))")))
        return np.exp(
            ph.fit(model, read(frame.assign(days=days), "count"), seed=0, **options).params["rate_coef"][:, 0]
        )

    assert rates(1, method="mle") == pytest.approx([frame["count"].sum() / frame.days.sum()], rel=1e-4)
    assert (found := rates(2)) == pytest.approx([1e-3, 3e-3], rel=0.05)
    assert rates(2, frame.days * 86400) * 86400 == pytest.approx(found, rel=1e-4)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda f: ph.Formula("x + shared(x)"), "'x' is both shared and each state's own"),
        (lambda f: ph.Formula("0 + shared(x)"), r"Shared\(Formula"),
        (lambda f: ph.Formula("x:shared(w)"), "a term of its own"),
        (lambda f: ph.Formula("x - offset(w)"), "a term of its own"),
        (lambda f: ph.HMM(2, ph.Formula("shared(x)")), "pi: its logits are taken against one of the states"),
        (lambda f: regression("offset(site)").resolve(read(f)), "an offset takes one number a step"),
        (lambda f: regression("offset(log(0 * x))").resolve(read(f)), "step 0.*is -inf"),
        (
            lambda f: regression("shared(x)", shared_prior=dist.Normal(0, 1).expand([3])).resolve(read(f)),
            r"shape \(1,\)",
        ),
    ],
)
def test_a_slip_is_told_its_remedy(frame, slip, message):
    with pytest.raises(ValueError, match=message):
        slip(frame)
