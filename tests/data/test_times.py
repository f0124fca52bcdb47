"""Rows put in order by their times."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ppl_hmm as ph
from tests.support.common import M

SEEN = [0, 2, 1, 1, 0]
REGULAR = {
    "integers": pd.Index([8, 9, 10, 11, 12]),
    "unsigned": pd.Index([0, 5, 10, 15, 20], dtype="uint8"),
    "tenths": pd.Index(np.arange(5) * 0.1),
    "hours as the clocks change": pd.date_range("2021-10-31", periods=5, freq="h", tz="Europe/Paris"),
    "days as the clocks change": pd.date_range("2021-03-26", periods=5, tz="Europe/Paris"),
    "weeks": pd.date_range("2021-02-01", periods=5, freq="7D"),
    "month starts": pd.date_range("2020-01-01", periods=5, freq="MS"),
    "month ends": pd.date_range("2019-12-31", periods=5, freq="ME"),
    "thirtieths": pd.to_datetime(["2021-01-30", "2021-02-28", "2021-03-30", "2021-04-30", "2021-05-30"]),
    "years": pd.date_range("2019", periods=5, freq="YS"),
    "periods": pd.period_range("2020Q3", periods=5, freq="Q"),
    "durations": pd.to_timedelta(np.arange(5), "min"),
}
DAYS = pd.date_range("2021-01-30", periods=5)
SPELT = {
    "numbers as text": ["8", " 9", "10", "11.0", "12"],
    "nullable": pd.array([1, 2, 3, 4, 5]),
    "categories": pd.Categorical([1, 2, 3, 4, 5], [5, 4, 3, 2, 1]),
    "dates": DAYS.date,
    "numpy days": DAYS.to_numpy().astype("M8[D]"),
    "months": ["2020-11", "2020-12", "2021-01", "2021-02", "2021-03"],
    "quarters": ["2020Q3", "2020Q4", "2021Q1", "2021Q2", "2021Q3"],
    "offsets": REGULAR["hours as the clocks change"].astype(str),
    "days with offsets": REGULAR["days as the clocks change"].astype(str),
    "mixed": ["2021-01-30", "31 Jan 2021", "Feb 1, 2021", "2021/02/02", "2021-02-03"],
    **{form: DAYS.strftime(form) for form in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y")},
    "months as numbers": [202011, 202012, 202101, 202102, 202103],
    "digits only": DAYS.strftime("%Y%m%d"),
    "digits as numbers": DAYS.strftime("%Y%m%d").astype(int),
}


def ordered(times, rows, **options):
    return ph.Sequences(pd.DataFrame({"when": times, "y": SEEN}).iloc[rows], time="when", **options)


@pytest.mark.parametrize("kind", REGULAR | SPELT)
def test_rows_are_sorted_and_gaps_are_filled(kind):
    times = (REGULAR | SPELT)[kind]
    result = ph.smooth(M, ordered(times, [3, 0, 4, 2, 1]))
    assert_array_equal(result.probs, ph.smooth(M, SEEN).probs)
    assert result.to_frame().index.tolist() == [0, 1, 2, 3, 4]
    filled = ph.smooth(M, ordered(times, [4, 0, 1], gaps="missing"))
    assert_array_equal(filled.probs, ph.smooth(M, [0, 2, None, None, 0]).probs)
    if kind in REGULAR:
        assert filled.to_frame().index.tolist() == (pytest.approx(list(times)) if kind == "tenths" else list(times))


def test_gaps_are_refused_unless_ignored():
    with pytest.raises(
        ValueError,
        match=r'uneven at column .when., sequence 0, step 2.*9 to 12.*gaps="missing".*gaps="ignore".*ContinuousTime',
    ):
        ph.log_likelihood(M, ordered(REGULAR["integers"], [0, 1, 4]))
    ignored = ordered(REGULAR["integers"], [4, 1, 0], gaps="ignore")
    assert ph.log_likelihood(M, ignored) == ph.log_likelihood(M, [0, 2, 0])


def test_each_sequence_has_its_own_clock():
    frame = pd.DataFrame({"id": list("babab"), "t": [13, 2, 10, 1, 11], "y": SEEN, "z": [1, None, None, 0, None]})
    result = ph.smooth(M, ph.Sequences(frame, by="id", time="t", labels="z", gaps="missing"))
    plain = ph.Sequences([[1, 0, None, 0], [1, 2]], labels=[[None, None, None, 1], [0, None]])
    assert_array_equal(result.probs, ph.smooth(M, plain).probs)
    assert result.to_frame().index.tolist() == [("b", 10), ("b", 11), ("b", 12), ("b", 13), ("a", 1), ("a", 2)]


def test_months_are_even_from_any_day():
    dates = ["2021-01-05", "2021-02-05", "2021-03-05", "2021-01-31", "2021-02-28"]
    data = ph.Sequences(SEEN, by=list("aaabb"), time=dates)
    assert ph.log_likelihood(M, data) == ph.log_likelihood(M, [SEEN[:3], SEEN[3:]])


@pytest.mark.parametrize(
    ("times", "gaps", "message"),
    [
        ([1, 2, 2], "ignore", "time: 2 is repeated, at sequence 0, step 2.*by="),
        ([1, None, 2], None, "time: sequence 0, step 1 has an observation but no"),
        ([0, 2, 5], "missing", "multiples of the shortest"),
        ([0, 1, 10**12], "missing", "past the limit"),
        (["01/02/2021", "02/02/2021", "03/02/2021"], None, "could be 02 January 2021 or 01 February 2021.*format="),
        (["2021-01-01", "soon", "2021-01-03"], None, "expected numbers or dates, got 'soon'"),
        (["1", "2", "three"], None, "expected numbers or dates"),
        ([1, 2, np.inf], None, "time: expected"),
    ],
)
def test_bad_times(times, gaps, message):
    with pytest.raises(ValueError, match=message):
        ph.Sequences([0, 1, 2], time=times, gaps=gaps)


@pytest.mark.parametrize("index", [REGULAR["weeks"], pd.period_range("2020", periods=5, freq="Q")])
def test_a_dated_index_that_runs_backwards_is_refused(index):
    series = pd.Series(SEEN, index)
    for data in (series[::-1], series.to_frame().iloc[[0, 2, 1]], [series, series[::-1]], pd.concat([series] * 2)):
        with pytest.raises(ValueError, match=r"goes back in time.*sort_index"):
            ph.log_likelihood(M, data)
    with pytest.raises(ValueError, match="goes back in time"):
        ph.Sequences(series[::-1], labels=[None] * 5)
    twice = ph.Sequences(pd.concat([series] * 2), lengths=[5, 5])
    assert ph.log_likelihood(M, twice) == ph.log_likelihood(M, [series] * 2) == 2 * ph.log_likelihood(M, SEEN)
    assert ph.log_likelihood(M, series.iloc[[0, 0, 1]]) == ph.log_likelihood(M, [0, 0, 2])
