"""Declaring a model, giving it parameters, and reading the results."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl_hmm as ph
from tests.support.common import EXAMPLES, GAUSSIAN, PI, PLANE, WEATHER, A, B, M, dirichlet, simulated, tensor, unknown


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ph.HMM(0), "states: expected from 1 to 4096, got 0"),
        (lambda: ph.HMM(10**30), "states: expected from 1 to 4096"),
        (lambda: ph.HMM(2.0), "states: expected a list"),
        (lambda: ph.HMM(["a", "a"]), "states: .*'a' is repeated"),
        (lambda: ph.HMM({"a", "b"}), "in order, got set"),
        (lambda: ph.HMM(2, [0.2, 0.3, 0.5]), r"pi: expected shape \(2,\).*got \(3,\)"),
        (lambda: ph.HMM(2, np.log(PI)), r"pi\[0\]: expected a probability.*logs"),
        (lambda: ph.HMM(2, [np.nan, 1]), "pi: .*NaN.*None"),
        (lambda: ph.HMM(2, A=[[1], [0.5, 0.5]]), "A: .*rows of one length"),
        (lambda: ph.HMM(2, A=PI), r"A: expected shape \(2, 2\)"),
        (lambda: ph.HMM(3, [0.7, 0.7, None]), "pi: the fixed entries sum to 1.4"),
        (lambda: ph.HMM(2, A=dirichlet([1, 1, 1])), r"A: expected a prior that broadcasts to shape \(2, 2\)"),
        (lambda: ph.HMM(2, dist.Normal(0, 1)), "A Dirichlet suits it"),
        (lambda: ph.HMM(2, emission=ph.Normal), r"emission: expected a family, such as ph.Categorical\(\)"),
        (lambda: ph.HMM(3, emission=ph.Categorical(B)), r"B: expected shape \(3, 3\)"),
        (lambda: ph.HMM(2, emission=ph.Categorical(B, "ab")), r"B: expected shape \(2, 2\)"),
        (lambda: ph.HMM(["a", "b"], {"a": 0.5, "c": 0.5}), r"pi.*expected the names \['a', 'b'\].*got \['a', 'c'\]"),
        (lambda: ph.Categorical(symbols=["a", None]), "symbols: .*mean missing"),
        (lambda: ph.Categorical(unknown="skip"), 'unknown: expected "error" or "missing"'),
        (lambda: ph.Poisson([1, -1]), r"rate\[1\]: expected a finite nonnegative number.*-1"),
        (lambda: ph.Normal([0, np.inf]), r"loc\[1\]: expected a finite"),
        (lambda: ph.Normal(0, [1, 0]), r"scale\[1\]: expected a finite positive"),
        (lambda: ph.Normal(0, 1e-200), "scale: .*from 1e-150"),
        (lambda: ph.Normal(0, 1e200), r"scale: .*to 1e\+150"),
        (lambda: ph.Normal(scale=1, variance=1), "only one of them"),
        (lambda: ph.MultivariateNormal(covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: ph.MultivariateNormal(covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: ph.MultivariateNormal([[0, None], [0, 0]]), "wholly fixed or wholly free"),
        (lambda: ph.InverseWishart(1, np.eye(2)), "df above D - 1"),
    ],
)
def test_bad_declarations(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ph.smooth(unknown(M), [0, 1]), "params: the model does not fix pi, A, B. Pass params="),
        (lambda: ph.smooth(M, [0], {"C": B}), r"params: .*\['pi', 'A', 'B'\], but not 'C'"),
        (lambda: ph.smooth(M, [0], {"A": np.eye(3)}), r"A: expected shape \(2, 2\)"),
        (lambda: ph.smooth(M, [0], [PI, A]), "params: expected a dict"),
        (lambda: ph.smooth(GAUSSIAN, [0], {"scale": 2, "variance": 2}), "scale and variance.*disagree"),
        (lambda: ph.smooth([0], M), "model: expected an HMM"),
        (lambda: ph.smooth(M, [0], chain="x"), "chain: .*'z'"),
        (lambda: ph.simulate(M, 1, chain="x"), "chain: .*'z'"),
        (lambda: ph.log_likelihood(M, [0], by="step"), 'by: expected None or "sequence"'),
        (lambda: ph.log_joint(M, [0, 1], [0]), "path: expected an entry for each step"),
        (lambda: ph.log_joint(M, [0, 1], [0, 2]), "path, sequence 0, step 1: 2 is not one of the states"),
        (lambda: ph.sample_paths(M, [0], draws=0), "draws: expected a whole number of 1 or more"),
        (lambda: ph.sample_paths(M, [0], seed=-1), "seed: "),
        (lambda: ph.sample_paths(M, [0] * 1000, draws=10**8), "past the limit of 16 GiB"),
        (lambda: ph.sample_paths(M, [0], draws=10**30), "past the limit of 16 GiB"),
        (lambda: ph.simulate(M, 10**12), "past the limit of 16 GiB"),
        (lambda: ph.simulate(M, 2.5), "like: expected a whole number"),
        (lambda: ph.fit(unknown(M), [0, 1], method="em"), "method: expected"),
        (lambda: ph.fit(unknown(M), [0, 1], tol=-1), "tol: expected"),
        (lambda: ph.sample_posterior(M, [0]), "every parameter is fixed"),
        (lambda: ph.sample_posterior(unknown(M), [0, 1], draws=10**10), "past the limit of 16 GiB"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("verb", [ph.forward, ph.backward, ph.filter, ph.smooth])
def test_a_table_too_large_is_refused(verb):
    model = ph.HMM(300, np.eye(300)[0], np.eye(300), ph.Poisson(1))
    with pytest.raises(ValueError, match=r"\(8000000, 300\), would take 18 GiB"):
        verb(model, np.zeros(8_000_000, np.uint8))


def test_named_values_are_matched_by_name():
    days, states, symbols = ["walk", "clean", "shop"], ["rain", "sun"], ["walk", "shop", "clean"]
    moves = pd.DataFrame(A, states, states).iloc[::-1, ::-1]
    emits = pd.DataFrame(WEATHER.emission.B, states, symbols).iloc[::-1].sort_index(axis=1)
    expected, pi = ph.forward(WEATHER, days), {"sun": 0.4, "rain": 0.6}
    for model, params in [
        (ph.HMM(states, pd.Series(pi), moves, ph.Categorical(emits, symbols)), None),
        (ph.HMM(states, pi, moves.to_dict("index"), ph.Categorical(emits.to_dict("index"))), None),
        (ph.HMM(states), {"pi": pi, "A": {"sun": A[1], "rain": A[0]}, "B": emits}),
    ]:
        assert_allclose(ph.forward(model, days, params), expected)


def test_scale_and_variance_stand_for_each_other():
    expected = ph.log_likelihood(ph.HMM(2, PI, A, ph.Normal([0, 3], [2, 3])), [0.5, 4])
    for model in (GAUSSIAN, ph.HMM(2, PI, A, ph.Normal([0, 3], variance=1))):
        for params in ({"scale": [2, 3]}, {"variance": [4, 9]}, {"scale": [2, 3], "variance": [4, 9]}):
            assert_allclose(ph.log_likelihood(model, [0.5, 4], params), expected)


def test_default_priors_are_as_documented():
    assert_array_equal(ph.HMM(2).resolve(range(100)).emission.B.concentration, np.full(100, 0.03))
    assert_array_equal(ph.HMM(2).resolve([0]).A.concentration, np.full((2, 2), 0.5))
    assert_array_equal(ph.HMM(6).resolve([0]).A.concentration, np.where(np.eye(6), 0.5, 0.1))
    assert "rate ~ Gamma(concentration=0.5, rate=0.025)" in str(ph.HMM(2, emission=ph.Poisson()).resolve([3, 20]))
    model = unknown(GAUSSIAN).resolve([0, 0.5, 10])
    assert "loc ~ Normal(loc=5, scale=10)" in str(model)
    assert f"scale ~ HalfStudentT(df=4, scale={np.std([0, 0.5, 10]):.4g}, " in str(model)
    assert str(model.resolve([1e3, 5e3])) == str(model)


def test_inverse_wishart_agrees_with_scipy():
    scale, value = [[2, 0.5], [0.5, 1]], [[1, -0.2], [-0.2, 0.7]]
    prior = ph.InverseWishart(9, tensor(scale))
    assert_allclose(prior.log_prob(tensor(value)), stats.invwishart(9, scale).logpdf(value))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert_allclose(prior.sample((40_000,)).mean(0), np.divide(scale, 6), atol=0.005)


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("truth", EXAMPLES.values(), ids=EXAMPLES)
def test_models_and_their_copies_are_immutable(truth, duplicate):
    data = simulated(truth, 30)
    fit, model = ph.fit(unknown(truth), data, seed=0), duplicate(truth)
    assert ph.log_likelihood(model, duplicate(ph.Sequences(data))) == ph.log_likelihood(truth, data)
    assert_allclose(ph.log_likelihood(duplicate(fit.resolved), data, duplicate(fit)), fit.log_likelihood)
    assert_array_equal(duplicate(ph.viterbi(model, data))[0].states, ph.viterbi(model, data).states)
    for subject, name in ((model, "A"), (model, "other"), (model.emission, "rate")):
        with pytest.raises(AttributeError):
            setattr(subject, name, 1)
    for parameter in model.parameters.values():
        with pytest.raises(ValueError, match="read-only"):
            parameter.values[...] = 0


def test_a_model_keeps_its_own_values():
    moves, rate = np.array(A), torch.ones(2, dtype=torch.float64)
    model = ph.HMM(2, PI, moves, ph.Poisson(rate))
    moves[:], rate[:] = 0.5, 9
    ph.simulate(model, 1).params["rate"][:] = 9
    assert_allclose(ph.log_likelihood(model, [0]), -1)
    assert_allclose(model.A, A)


def test_results_by_sequence():
    data = [["walk", "shop"], [], ["clean"]]
    smoothed, best = ph.smooth(WEATHER, data), ph.viterbi(WEATHER, data)
    assert [len(part.probs) for part in smoothed] == [2, 0, 1]
    assert_array_equal(smoothed[-1].probs, ph.smooth(WEATHER, data[2]).probs)
    assert best[2].states.tolist() == ["rain"]
    assert_allclose([part.log_prob for part in best], np.log([0.24 * 0.6 * 0.3, 1, 0.3]))
    assert smoothed.to_frame().index.tolist() == [(0, 0), (0, 1), (2, 0)]
    assert smoothed.to_frame().columns.tolist() == ["rain", "sun"]
    with pytest.raises(IndexError, match="3 sequence"):
        best[3]
    with pytest.raises(TypeError, match="sequence's number"):
        best[:2]


def test_frames_keep_the_datas_own_index():
    series = pd.Series([0, 2, 1], pd.date_range("2020", periods=3, tz="UTC", name="day"))
    for result in (ph.filter(M, series), ph.smooth(M, series)[0], ph.viterbi(M, series), ph.simulate(M, series)):
        pd.testing.assert_index_equal(result.to_frame().index, series.index)
    like = pd.DataFrame(np.zeros((3, 2)), columns=["x", "y"])
    assert ph.simulate(PLANE, like)[0].to_frame().columns.tolist() == ["state", "x", "y"]
