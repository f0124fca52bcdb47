"""A stream gives what the verbs give on all the data so far."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import ppl_hmm as ph
from tests.support import workflow_cases as cases
from tests.support.common import COUNTS, GAUSSIAN, PLANE, WEATHER, M, quick_posterior, simulated
from tests.support.workflow_cases import NORMAL, case, data_of, posterior_of, random_draws


@pytest.mark.parametrize("name", cases.MODELS)
def test_rows_and_blocks_with_a_pickle_between(name):
    (model, frame, columns), data = case(name), data_of(name, 12, [4])
    frame = frame.iloc[:12].copy()
    frame.loc[4, frame.columns.drop("x")] = np.nan
    stream = ph.Stream(model, lag=3, columns=columns)
    found = [stream.update(frame.iloc[0]), stream.update(frame.iloc[1].to_dict()), *stream.update(frame.iloc[2:9])]
    stream = pickle.loads(pickle.dumps(stream))
    found += [stream.update(frame.iloc[row]) for row in range(9, 12)]
    assert_allclose(found, ph.filter(model, data).probs, atol=1e-8)
    assert_allclose(stream.smoothed, ph.smooth(model, data).probs[-4:], atol=1e-8)
    assert_allclose(stream.log_likelihood, ph.log_likelihood(model, data))
    future = {"x": [1.0, -2.0, 0.5]} if name == "covariates" else None
    ours, theirs = stream.forecast(3, future=future, seed=0), ph.forecast(model, data, steps=3, future=future, seed=1)
    assert_allclose(ours.probs, theirs.probs, atol=1e-8)
    assert list(ours.to_frame().index) == [12, 13, 14]
    if name == "lags":
        assert_allclose(ours.mean, theirs.mean, atol=0.12)


@pytest.mark.parametrize(
    ("model", "params", "values"),
    [
        (WEATHER, None, ["walk", None, " Shop", "walk"]),
        (COUNTS, None, [1, np.nan, np.int8(9), 1.0, 1]),
        (GAUSSIAN, None, [0, 1000.0, None, pd.NA, torch.tensor(3.0)]),
        (PLANE, None, [[0, 1], None, (3, None), np.array([1.0, 2.0])]),
        (NORMAL, posterior_of(*random_draws(5)), [0.0, 2.0, None, 3.5]),
        (cases.program, posterior_of({"loc": [0, 3]}, {"loc": [1, 2]}), [0.0, 2.0, None, 3.5]),
        (case("mixture")[0], None, [0.0, None, 7]),
        (case("lags")[0], None, [0.0, 1.0, 2.5]),
    ],
)
def test_bare_values(model, params, values):
    stream, whole = ph.Stream(model, params, lag=1), ph.Stream(model, params)
    expected = ph.filter(model, values, params).probs
    assert_allclose([stream.update(value) for value in values], expected, atol=1e-12)
    assert_allclose(whole.update(values), expected, atol=1e-12)
    assert_allclose([stream.log_likelihood, whole.log_likelihood], ph.log_likelihood(model, values, params))
    assert_allclose(stream.smoothed, ph.smooth(model, values, params).probs[-2:], atol=1e-12)
    assert_allclose(stream.forecast(2, draws=5).probs, ph.forecast(model, values, params, steps=2, draws=5).probs)


def test_a_state_that_underflows_and_then_wins():
    stream = ph.Stream(ph.HMM(2, [0.5, 0.5], np.eye(2), ph.Categorical([[0.9, 0.1], [0.1, 0.9]])))
    for symbol in [0] * 400 + [1] * 401:
        probs = stream.update(symbol)
    assert_allclose([*probs, stream.log_likelihood], [0.1, 0.9, -963.871391])


@pytest.mark.parametrize("cuts", [[], [1], [400], [70, 400, 401, 700]])
def test_long_blocks_keep_a_state_that_underflows(cuts):
    stream = ph.Stream(ph.HMM(2, [0.5, 0.5], np.eye(2), ph.Categorical([[0.9, 0.1], [0.1, 0.9]])))
    symbols = np.array([0] * 400 + [1] * 401)
    probs = np.concatenate([stream.update(block) for block in np.split(symbols, cuts)])
    assert_allclose(probs[:, 1], expit(np.log(9) * np.cumsum(2 * symbols - 1)), 1e-9, 1e-19)
    assert_allclose(stream.log_likelihood, -963.871391)


@pytest.mark.parametrize("lag", [0, 5])
@pytest.mark.parametrize(
    ("model", "params", "has_covariate"),
    [
        (COUNTS, None, False),
        (NORMAL, posterior_of(*random_draws(5)), False),
        (
            ph.HMM(2, [0.5, 0.5], ph.Formula("x"), ph.Poisson([2, 6])),
            {"A_coef": np.array([[-2.0, 1.0], [-1.0, -0.5]])},
            True,
        ),
    ],
)
def test_long_blocks_equal_single_steps(model, params, has_covariate, lag):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=460), "y": rng.poisson(4, 460) * 1.0})
    frame.loc[[0, 99, 200], "y"] = np.nan
    rows, steps = (frame, frame.to_dict("records")) if has_covariate else (frame["y"], frame["y"].tolist())
    model = model.resolve(ph.Sequences(frame, columns="y")) if has_covariate else model
    blocks, single = ph.Stream(model, params, lag=lag), ph.Stream(model, params, lag=lag)
    found = [*blocks.update(rows.iloc[:200]), *blocks.update(rows.iloc[200:])]
    assert_allclose(found, list(map(single.update, steps)), atol=1e-12)
    assert_allclose(blocks.log_likelihood, single.log_likelihood, 1e-12)
    assert_allclose(blocks.smoothed, single.smoothed, atol=1e-12)


@pytest.mark.parametrize("step", [0, 127, 128, 298, 299])
def test_a_long_block_names_its_impossible_step(step):
    stream = ph.Stream(ph.HMM(2, [0.5, 0.5], np.full((2, 2), 0.5), ph.Categorical([[0.9, 0.1, 0], [0.1, 0.9, 0]])))
    stream.update(0)
    with pytest.raises(ValueError, match=f"step {step + 1} of the stream"):
        stream.update([2 * (place == step) for place in range(300)])
    assert stream.steps == 1


def spells(durations, pi=(1, 0)):
    return ph.HMM(2, pi, emission=ph.Categorical([[0.5, 0.5, 0], [0, 0.5, 0.5]]), durations=durations)


@pytest.mark.parametrize("pi", [[1, 0], "stationary"])
def test_a_stay_that_is_far_too_long(pi):
    model, values = spells(ph.Poisson([3, 5]), pi), [2] * (pi == "stationary") + [0] * 90 + [1, 1, 2, 1]
    stream, whole = ph.Stream(model, lag=len(values)), ph.Stream(model)
    found = [stream.update(value) for value in values[:90]]
    if pi != "stationary":
        assert_allclose(stream.log_likelihood, stats.poisson.logsf(88, 3) + 90 * np.log(0.5), 1e-12)
        ahead = stats.poisson.sf([89, 90], 3) / stats.poisson.sf(88, 3)
        second = ahead[1] + (1 - ahead[0]) * stats.poisson.pmf(0, 5)
        assert_allclose(stream.forecast(2, draws=5).probs[:, 0], [ahead[0], second])
    assert_allclose([*found, *stream.update(values[90:])], whole.update(values), atol=1e-9)
    assert_allclose([stream.log_likelihood, whole.log_likelihood], ph.log_likelihood(model, values), 1e-11)
    assert_allclose(stream.smoothed, ph.smooth(model, values).probs, atol=1e-9)


@pytest.mark.parametrize("pi", [[0.5, 0.5], "stationary"])
def test_long_tailed_stays_are_followed_only_as_far_as_the_steps_seen(pi):
    stays = ph.Emission(dist.NegativeBinomial, total_count=0.6, probs=0.995)
    model = ph.HMM(2, pi, emission=ph.Normal([4, 10], 2), durations=stays)
    values, stream = np.random.default_rng(0).normal([4] * 30 + [9] * 15, 2), ph.Stream(model, lag=40)
    found = [*map(stream.update, values[:19]), *stream.update(values[19:])]
    assert_allclose(found, ph.filter(model, values).probs, atol=1e-10)
    assert_allclose(stream.smoothed, ph.smooth(model, values).probs[-41:], atol=1e-10)
    assert_allclose(stream.log_likelihood, ph.log_likelihood(model, values), 1e-11)
    later = ph.filter(model, [*values, *[np.nan] * 50]).probs[-50:]
    ahead = stream.forecast(50, seed=0)
    assert_allclose(ahead.probs, later, atol=1e-10)
    assert_allclose(ahead.paths.mean(0), later[:, 1], atol=0.03)


@pytest.mark.parametrize(
    "model",
    [
        GAUSSIAN,
        ph.HMM(2, [1, 0], emission=ph.Normal([0, 3], 1), durations=ph.Poisson([3, 5])),
        lambda y: ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(torch.zeros(1), 1), obs=y),
    ],
)
def test_a_forecast_continues_the_dates_that_it_was_fed(model):
    dates, stream = pd.date_range("2020-01", periods=17, freq="MS", name="month"), ph.Stream(model)
    values = pd.Series(np.arange(15.0) % 3, dates[:15])
    for part in (values[:14], values[14:]):
        stream.update(part)
    pd.testing.assert_index_equal(stream.forecast(2, draws=5).to_frame().index, dates[15:], exact=False)
    stream.update(1.0)
    assert list(stream.forecast(2, draws=5).to_frame().index) == [16, 17]


def test_a_geometric_stay_may_last_for_ever():
    stream = ph.Stream(spells(ph.Emission(dist.Geometric, probs=[0.5, 0.5])))
    stream.update([0] * 5000)
    assert_allclose(stream.log_likelihood, 9999 * np.log(0.5))


def test_a_stay_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("ppl_hmm.engine.sources.hmm_source.MOST_STATES", 100)
    stream = ph.Stream(model := spells(ph.Poisson([3, 5])))
    stream.update([0] * 5)
    with pytest.raises(ValueError, match="more than 50 steps"):
        stream.update([0] * 60)
    stream.update(2)
    assert_allclose(stream.log_likelihood, ph.log_likelihood(model, [0] * 5 + [2]))


def test_memory_is_constant():
    stream, sizes = ph.Stream(GAUSSIAN, lag=5), []
    for count in (300, 3000):
        stream.update(simulated(GAUSSIAN, count))
        for value in simulated(GAUSSIAN, count):
            stream.update(value)
        sizes.append(len(pickle.dumps(stream)))
    assert sizes[0] == sizes[1]


def test_labels_and_a_forecast_before_any_data():
    stream, data = ph.Stream(M), ph.Sequences([0, 2, 1], labels=[None, 0, None])
    assert_allclose(stream.forecast(2).probs, [M.pi, M.pi @ M.A])
    assert_allclose(stream.update(data), ph.filter(M, data).probs)


def test_an_error_leaves_the_stream_as_it_was():
    model = ph.HMM(2, [1, 0], [[0.5, 0.5], [0, 1]], ph.Categorical([[0.5, 0.5, 0], [0, 0.5, 0.5]], "abc"))
    stream = ph.Stream(model, lag=2)
    stream.update("ac")
    for bad, message in (("a", "step 2 of the stream"), ("bca", "step 4 of the stream"), ("z", "not one of the 3")):
        with pytest.raises(ValueError, match=message):
            stream.update(bad)
    stream.update("b")
    assert_allclose([stream.steps, stream.log_likelihood], [3, ph.log_likelihood(model, "acb")])


def test_what_cannot_be_streamed():
    with pytest.raises(ValueError, match="does not fix"):
        ph.Stream(NORMAL)
    with pytest.raises(ValueError, match="one sequence"):
        ph.Stream(GAUSSIAN).update([[0.0, 1.0], [2.0]])
    with pytest.raises(ValueError, match="change by step"):
        ph.Stream(cases.autoregression, {"slope": [0.1, 0.2]}).update(1.0)
    with pytest.raises(ValueError, match="reads the column 'x'"):
        ph.Stream(case("covariates")[0]).update(1)


def test_a_stream_knows_the_column_that_was_fitted(tmp_path):
    model, frame = ph.HMM(2, emission=ph.Normal(ph.Formula("x"))), case("multivariate")[1][:40]
    ph.save(fit := ph.fit(model, ph.Sequences(frame, columns="w"), restarts=1, seed=0), tmp_path / "fit.json")
    expected = ph.filter(model, ph.Sequences(frame[:1], columns="w"), fit).probs[0]
    for stream in (ph.Stream(model, fit), ph.Stream(ph.load(tmp_path / "fit.json").model)):
        with pytest.raises(ValueError, match="learned on the column 'w'"):
            stream.update({"y": 15.0, "x": 1.0})
        with pytest.raises(ValueError, match=r"pass a dict, as in update\({'w': ..., 'x': ...}\)"):
            stream.update(2.0)
        assert_allclose(stream.update(frame.iloc[0]), expected)


@pytest.mark.parametrize(
    "emission",
    [
        ph.MultivariateNormal(),
        ph.MultivariateNormal(covariance="diagonal"),
        ph.Mixture(ph.MultivariateNormal(covariance=ph.Shared())),
        ph.MultivariateNormal(ph.Formula("lag(w)")),
    ],
)
def test_bare_rows_are_the_columns_that_were_fitted(emission):
    model, frame = ph.HMM(2, emission=emission), case("multivariate")[1][:40]
    fit = ph.fit(model, frame[["y", "w"]], restarts=1, seed=0)
    stream, rows = ph.Stream(model, fit), frame[["y", "w"]].to_numpy()
    found = [stream.update(list(rows[0])), stream.update(frame.iloc[1, ::-1]), *stream.update(rows[2:4])]
    assert_allclose(found, ph.filter(model, frame[["y", "w"]][:4], fit).probs, atol=1e-10)


@pytest.mark.parametrize("time", [None, "day"])
def test_a_streams_future_is_read_by_time(time):
    model, frame, _ = case("covariates")
    frame = frame[:23].assign(day=pd.date_range("2024-01-01", periods=23))
    frame = frame if time else frame.set_index("day").rename_axis(None)
    past, future = frame[:20], frame[20:].drop(columns="y")
    expected = ph.forecast(model, ph.Sequences(past, columns="y", time=time), steps=3, future=future).probs
    stream = ph.Stream(model, columns="y")
    for part in (past[:19], past[19:]):
        stream.update(ph.Sequences(part, columns="y", time=time))
    assert_allclose(stream.forecast(3, future=future[::-1]).probs, expected)
    with pytest.raises(ValueError, match="expected the times 2024-01-21"):
        stream.forecast(2, future=future[1:])
    stream.update({"y": 1, "x": 0.0})  # with no time, so the next ones are not known, but still have their order
    assert_allclose(stream.forecast(2, future=future[:0:-1]).probs, stream.forecast(2, future=future[["x"]][1:]).probs)


@pytest.mark.parametrize("pi", [None, "stationary"])
def test_a_model_with_no_formula_knows_its_column_too(pi, tmp_path):
    model, frame = ph.HMM(2, pi, emission=ph.Normal()), case("multivariate")[1][:40]
    ph.save(fit := ph.fit(model, frame[["w"]], restarts=1, seed=0), tmp_path / "fit.json")
    posterior = quick_posterior(model, ph.Sequences(frame, columns="w"), draws=5, chains=1)
    for arguments in ((model, fit), (ph.load(tmp_path / "fit.json").model, None), (model, posterior)):
        expected = ph.filter(arguments[0], frame["w"], arguments[1]).probs
        assert_allclose((stream := ph.Stream(*arguments)).update(frame), expected)
        with pytest.raises(ValueError, match="learned on the column 'w'"):
            stream.update({"y": 15.0})


def monthly(count=30):
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01", periods=count, freq="MS").strftime("%Y-%m-%d")
    return pd.DataFrame({"day": days, "x": rng.normal(size=count), "y": rng.normal(np.arange(count) // 8 % 2 * 3)})


@pytest.mark.parametrize("loc", [None, ph.Formula("x + lag(y)")])
def test_a_stream_reads_the_times_that_its_model_was_learned_on(loc, tmp_path):
    model, frame = ph.HMM(2, emission=ph.Normal(loc)), monthly()
    data = ph.Sequences(frame, columns="y", time="day")
    ph.save(fit := ph.fit(model, data, restarts=1, seed=0), tmp_path / "fit.json")
    posterior = quick_posterior(model, data, draws=5, chains=1)
    for arguments in ((model, fit), (ph.load(tmp_path / "fit.json").model, None), (model, posterior)):
        stream = ph.Stream(*arguments)
        stream.update(frame[:20][::-1])
        stream.update(frame.iloc[20].to_dict())
        for rows, message in ((frame[20:], "already reached 2021-09-01"), (frame[22:], "expected the time 2021-10-01")):
            for value in (rows, rows.iloc[0]):
                with pytest.raises(ValueError, match=message):
                    stream.update(value)
        stream.update(frame[21:])
        assert_allclose(stream.log_likelihood, ph.log_likelihood(arguments[0], data, arguments[1]))
        future = None if loc is None else {"x": [0.0]}
        assert stream.forecast(1, future=future, draws=5).to_frame().index[0] == pd.Timestamp("2022-07-01")


@pytest.mark.parametrize("gaps", ["ignore", "missing"])
def test_a_stream_treats_gaps_as_they_were_learned(gaps):
    model, frame = ph.HMM(2, emission=ph.Normal()), monthly().drop([5, 25])
    fit = ph.fit(model, ph.Sequences(frame, columns="y", time="day", gaps=gaps), restarts=1, seed=0)
    stream = ph.Stream(model, fit)
    stream.update(frame.loc[:24])
    if gaps == "missing":
        stream.update({"day": "2022-02-01", "y": None})
    stream.update(frame.loc[26:])
    assert_allclose(stream.log_likelihood, fit.log_likelihood)


@pytest.mark.parametrize(("model", "params"), [(GAUSSIAN, None), (cases.program, {"loc": [0, 3]})])
def test_a_stream_does_not_go_back_in_time(model, params):
    series, stream = pd.Series(1.0, pd.period_range("2020", periods=6, freq="Q")), ph.Stream(model, params)
    stream.update(series[:4])
    for block, message in ((series[2:], "already reached 2020Q4"), (series[:3:-1], "goes back in time")):
        with pytest.raises(ValueError, match=message):
            stream.update(block)
    assert stream.steps == 4


def test_a_stream_continues_a_named_index():
    stream = ph.Stream(COUNTS)
    stream.update(pd.Series([1, 2, 3], pd.Index([2004, 2005, 2006], name="year")))
    assert stream.forecast(2, draws=5).to_frame().index.tolist() == [2007, 2008]


def test_threads_that_share_a_stream_take_turns():
    model, interval = case("counts")[0], sys.getswitchinterval()
    stream, alone = ph.Stream(model, lag=2), ph.Stream(model, lag=2)

    def use(number):
        stream.update([4] * (1 + number % 3) if number % 2 else 4)
        kept = pickle.loads(pickle.dumps(stream))
        return kept.steps, kept.log_likelihood, stream.smoothed

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            counts, totals, _ = zip(*pool.map(use, range(300)))
    finally:
        sys.setswitchinterval(interval)
    expected = [alone.update(4) is None or alone.log_likelihood for _ in range(450)]
    assert stream.steps == 450
    assert_allclose(totals, np.take(expected, np.subtract(counts, 1)))
    assert_allclose(stream.smoothed, alone.smoothed)
