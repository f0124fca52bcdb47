"""What pandas makes of an untidy CSV gives the tidy file's answer, or an error that names the column and the cause."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl_hmm as ph
from tests.support.common import COUNTS, PLANE, WEATHER

TEXT = """\
who,day,did,sky,calls,x,y,site
ann,2024-03-02,shop,,3,0.5,1.25,north
bob,2024-03-01,clean,rain,0,1.5,2.5,south
ann,2024-03-01,walk,sun,,2.5,,north
ann,2024-03-03,café,,7,3.5,0.75,south
"""
READERS = {
    "plain": {},
    "text": {"dtype": str, "keep_default_na": False},
    "objects": {"dtype": object},
    "categories": {"dtype": "category"},
    "nullable": {"dtype_backend": "numpy_nullable", "parse_dates": ["day"]},
    "arrow": {"dtype_backend": "pyarrow"},
    "arrow with dates": {"dtype_backend": "pyarrow", "engine": "pyarrow"},
}
DIARY = ph.HMM(
    WEATHER.states,
    WEATHER.pi,
    WEATHER.A,
    ph.Categorical([[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]], ["walk", "shop", "clean", "café"]),
)


def frame_of(text=TEXT, **options):
    return pd.read_csv(io.StringIO(text), **options)


def regression(text, coefficients=None):
    return ph.HMM(1, emission=ph.Normal(ph.Formula(text, coefficients), 1))


@pytest.mark.parametrize("reader", READERS)
def test_every_dtype_gives_the_same_answer(reader):
    frame = frame_of(TEXT + ",,,,,,,\n", **READERS[reader])
    words = ph.Sequences([["walk", "shop", "café"], ["clean"]], labels=[["sun", None, None], ["rain"]])
    for model, options, plain in [
        (COUNTS, {"columns": "calls"}, [[None, 3, 7], [0]]),
        (PLANE, {"columns": ["x", "y"]}, [[[2.5, None], [0.5, 1.25], [3.5, 0.75]], [[1.5, 2.5]]]),
        (DIARY, {"columns": "did", "labels": "sky"}, words),
    ]:
        data = ph.Sequences(frame, by="who", time="day", **options)
        assert ph.log_likelihood(model, data) == ph.log_likelihood(model, plain)
    found = ph.log_likelihood(regression("site + log(x)", [[0, 1, 2]]), ph.Sequences(frame, columns="y"))
    assert found == pytest.approx(stats.norm.logpdf([1.25, 2.5, 0.75], [0, 1, 1] + 2 * np.log([0.5, 1.5, 3.5])).sum())


def test_a_column_without_a_heading_is_not_a_measurement():
    frame = frame_of()[["x", "y"]]
    for wrap in (pd.DataFrame, ph.Sequences):
        trailing = frame_of(frame.to_csv(index=False).replace("\n", ",\n"))
        assert ph.log_likelihood(PLANE, wrap(trailing)) == ph.log_likelihood(PLANE, frame)
        with pytest.raises(ValueError, match=r"'Unnamed: 0' has no heading.*index_col=0"):
            ph.fit(ph.HMM(2, emission=ph.MultivariateNormal()), wrap(frame_of(frame.to_csv())))
    dated = frame_of(frame.set_axis(pd.date_range("2024", periods=4)).to_csv())
    assert ph.log_likelihood(PLANE, ph.Sequences(dated, time="Unnamed: 0")) == ph.log_likelihood(PLANE, frame)


@pytest.mark.parametrize(
    ("formula", "old", "new", "message"),
    [
        ("x", "1.5,", '"1,5",', "covariate 'x' looks like numbers or times stored as text, such as '1,5'.*decimal="),
        ("x", "1.5,", "unknown,", r"covariate 'x' looks like.*'unknown'.*C\(x\)"),
        (
            "log(x)",
            "1.5,",
            "unknown,",
            r"covariate 'x', sequence 0, step 1 \(row 1\): expected a number, got 'unknown'",
        ),
        ("I(site * 10**12)", "", "", "covariate 'site', .*expected a number, got 'north'"),
        ("site", "2.5,south", "2.5,South ", "covariate 'site': 'South ' and 'south' differ only in case"),
        ("(1 | site)", "2.5,south", "2.5,South", "column 'site': 'South' and 'south' differ only in case"),
    ],
)
def test_untidy_covariates_are_named(formula, old, new, message):
    with pytest.raises(ValueError, match=message):
        regression(formula).resolve(ph.Sequences(frame_of(TEXT.replace(old, new)), columns="y"))


@pytest.mark.parametrize(
    ("model", "options", "old", "new", "message"),
    [
        (COUNTS, {"columns": "calls"}, ",7,", ",7.5,", r"data, column 'calls', .*\(row 3\): expected a count"),
        (COUNTS, {"columns": "calls"}, ",7,", ',"7,000",', "data, column 'calls', .*'7,000'.*thousands="),
        (PLANE, {"columns": ["x", "y"]}, "0.75", "about 1", r"data, column 'y', .*\(row 3\): expected a number"),
        (PLANE, {"columns": ["x", "y"]}, "3.5", "inf", r"data, column 'x', .*\(row 3\): expected a finite"),
        (DIARY, {"columns": "did"}, "shop", "run", "data, column 'did', .*'run' is not one of the 4 symbols"),
        (DIARY, {"columns": "did", "labels": "sky"}, "sun", "fog", "labels, column 'sky', .*'fog' is not one of"),
        (DIARY, {"columns": "did"}, "bob", "Ann", "by, column 'who': 'ann' and 'Ann' differ only in case"),
        (DIARY, {"columns": "did"}, "bob", "", r"by: column 'who', .*\(row 1\) has an observation but no"),
        (
            DIARY,
            {"columns": "did"},
            "2024-03-03",
            "Total",
            "time, column 'day': expected numbers or dates, got 'Total'",
        ),
        (DIARY, {"columns": "did"}, "2024-03-03", "2024-03-02", "time: 2024-03-02.* is repeated, at column 'day'"),
    ],
)
def test_an_error_names_its_column(model, options, old, new, message):
    with pytest.raises(ValueError, match=message):
        ph.smooth(model, ph.Sequences(frame_of(TEXT.replace(old, new)), by="who", time="day", **options))


def test_a_series_is_named_too():
    with pytest.raises(ValueError, match="data, column 'x', sequence 0, step 0"):
        ph.smooth(COUNTS, frame_of()["x"])


def test_an_accent_may_be_written_either_way():
    assert ph.log_likelihood(DIARY, ["cafe\u0301"]) == ph.log_likelihood(DIARY, ["caf\xe9"])


def test_a_term_is_not_made_of_every_row():
    frame = pd.DataFrame({"y": np.arange(20_000.0), "day": pd.date_range("1970", periods=20_000).astype(str)})
    for formula, message in (
        ("day", r"'day' looks like numbers or times.*C\(day\)"),
        ("C(day)", "limit of 10,000 terms"),
    ):
        with pytest.raises(ValueError, match=message):
            regression(formula).resolve(ph.Sequences(frame, columns="y"))


def with_an_empty_column():
    values = np.random.default_rng(0).normal(np.repeat([0, 4], 30))
    return pd.DataFrame({"x": values, "y": np.nan})


@pytest.mark.parametrize("learn", [ph.fit, partial(ph.fit, method="mle"), ph.sample_posterior])
@pytest.mark.parametrize(
    "emission",
    [
        ph.MultivariateNormal(),
        ph.MultivariateNormal(covariance=ph.Shared()),
        ph.DiagonalNormal(),
        ph.Mixture(ph.MultivariateNormal()),
        ph.Independent(y=ph.Poisson(), x=ph.Normal()),
    ],
)
def test_nothing_is_learned_of_an_empty_column(emission, learn):
    with pytest.raises(ValueError, match="column 'y': every value is missing"):
        learn(ph.HMM(2, emission=emission), with_an_empty_column())


@pytest.mark.parametrize("emission", [ph.Normal(), ph.Poisson(), ph.Normal(scale=ph.Shared())])
def test_a_default_prior_does_not_pass_for_a_posterior(emission):
    with pytest.raises(ValueError, match="column 'y': every value is missing"):
        ph.sample_posterior(ph.HMM(2, emission=emission), with_an_empty_column()[["y"]])


@pytest.mark.parametrize("known", [ph.Poisson(3), ph.Normal(ph.Formula("1", [[0.0], [1.0]]), 1)])
def test_an_empty_column_may_have_known_parameters(known):
    frame = with_an_empty_column().rename(columns={"x": "y_x"})
    both = ph.fit(ph.HMM(2, emission=ph.Independent(y_x=ph.Normal(), y=known)), frame, method="mle", seed=0)
    alone = ph.fit(ph.HMM(2, emission=ph.Normal()), frame["y_x"], method="mle", seed=0)
    assert both.log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-4)
