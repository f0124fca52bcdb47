"""A stream gives what the verbs give on all the data so far."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.core.common import COUNTS, GAUSSIAN, PLANE, WEATHER, M, simulated
from tests.workflow import cases
from tests.workflow.cases import NORMAL, case, data_of, posterior_of, random_draws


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
