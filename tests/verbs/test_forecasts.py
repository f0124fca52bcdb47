"""Forecasts against closed forms, published figures and their own stated coverage."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl_hmm as ph
from tests.support import workflow_cases as cases
from tests.support.common import GAUSSIAN, PI, WEATHER, A, M
from tests.support.workflow_cases import NORMAL, case, data_of, posterior_of, random_draws, regimes


def test_the_published_earthquake_forecasts(published):
    counts = pd.read_csv(published / "earthquakes/earthquakes.csv", index_col="year")["count"]
    model = ph.HMM(3, "stationary", emission=ph.Poisson())
    found = ph.forecast(model, counts, ph.fit(model, counts, method="mle", seed=0), steps=30).to_frame()
    expected = {
        2007: (0.951, 0.028, 0.021),
        2008: (0.909, 0.053, 0.038),
        2009: (0.871, 0.077, 0.052),
        2016: (0.674, 0.220, 0.107),
        2026: (0.538, 0.328, 0.134),
        2036: (0.482, 0.373, 0.145),
    }
    assert_allclose(found.loc[list(expected)], list(expected.values()), atol=6e-4)


@pytest.mark.parametrize("name", cases.MODELS)
def test_states_to_come_are_those_of_missing_steps(name):
    model, frame, _ = case(name)
    future = frame[["x"]].iloc[6:10] if name == "covariates" else None
    found = ph.forecast(model, data_of(name, 6), steps=4, future=future, draws=2000, seed=0)
    assert_allclose(found.probs, ph.filter(model, data_of(name, 10, range(6, 10))).probs[6:], atol=1e-8)
    assert np.abs(found.paths.mean(0) - found.probs[:, 1]).max() < 4 * 0.5 / 2000**0.5
    assert list(found.summary().index) == list(found.to_frame().index) == [6, 7, 8, 9]


def test_a_posterior_gives_the_mixture_of_its_draws():
    draws, data = random_draws(4), [[0.0, 3.0, 2.0], [1.0]]
    found = ph.forecast(NORMAL, data, posterior_of(*draws), steps=2, draws=8000, seed=0)
    probs = np.array([ph.filter(NORMAL, [data[1][0], None, None], draw).probs[1:] for draw in draws])
    assert_allclose(found[1].probs, probs.mean(0))

    def cdf(x):
        return np.mean([stats.norm.cdf(x[:, None], d["loc"], d["scale"]) @ p[1] for d, p in zip(draws, probs)], 0)

    assert stats.kstest(found[1].observations[:, 1], cdf).pvalue > 0.01
    assert_allclose(cdf(np.array(found[1].interval(0.8))[:, 1]), [0.1, 0.9], atol=0.015)
    assert stats.kstest(ph.forecast(NORMAL, data[1], draws[0], steps=2, seed=0).observations[:, 1], cdf).pvalue < 1e-3


def test_symbols_get_probabilities():
    found = ph.forecast(WEATHER, ["walk", "clean"], steps=2, draws=20000, seed=0)
    assert list(found.summary()) == ["walk", "shop", "clean"]
    assert_allclose(found.summary(), found.probs @ WEATHER.emission.B, atol=0.015)
    with pytest.raises(TypeError, match="symbols"):
        found.interval()


def test_an_autoregression_widens_as_it_should():
    model = ph.HMM(1, [1], [[1]], ph.Normal(ph.Formula("lag(y) + x", [[1, 0.8, 2]]), 1))
    frame = pd.DataFrame({"id": list("aabb"), "y": [0, 10, 0, -10.0], "x": 0.0})
    future = pd.DataFrame({"id": list("bababa"), "x": [0, 1, 0, 2, 0, 3.0]})
    found = ph.forecast(model, ph.Sequences(frame, columns="y", by="id"), steps=3, future=future, draws=8000, seed=0)
    assert_allclose(found.mean, [11, 13.8, 18.04, -7, -4.6, -2.68], atol=0.07)
    assert_allclose(found.observations.var(0), [1, 1.64, 2.0496] * 2, rtol=0.07)


def test_moves_that_read_the_last_observation():
    model = regimes(ph.Normal([-1, 1], 1), ph.Formula("lag(y)", [[0, 50], [0, -50]]))  # it follows the sign
    found = ph.forecast(model, [0.5, 2.0], steps=2, draws=8000, seed=0)
    assert_allclose(found.probs[:, 1], [1, stats.norm.cdf(1)], atol=0.02)


def test_each_group_and_draw_keeps_its_own_effect():
    model = ph.HMM(1, [1], [[1]], ph.Normal(ph.Formula("1 + (1 | id)"), 1e-9))
    data = ph.Sequences(pd.DataFrame({"id": list("aabb"), "y": np.nan}).assign(y=[0, None, 0, None]), by="id")
    draws = [{"loc_coef": [[0]], "loc_id_scale": [[scale]], "loc_id_z": [[[1]], [[-2]]]} for scale in (1, 10)]
    found = ph.forecast(model, data, posterior_of(*draws), steps=1, draws=2).observations
    assert_allclose(sorted(found.tolist()), [[1, -2], [10, -20]], atol=1e-6)


def test_programs():
    known = ph.forecast(GAUSSIAN, [0.0, 1.0, 3.0], steps=3)
    found = ph.forecast(cases.program, [0.0, 1.0, 3.0], {"loc": [0, 3]}, steps=3, seed=0)
    assert_allclose(found.probs, known.probs)
    assert_allclose(found.mean, known.probs @ [0, 3], atol=0.12)
    slopes, data = {"slope": [2.0, 2.0]}, (torch.ones(3), torch.full((3,), 2.0))
    found = ph.forecast(cases.regression, data, slopes, steps=2, future=([5.0, -1.0], None), seed=0)
    assert_allclose(found.mean, [10, -2], atol=0.01)
    assert_allclose(ph.forecast(cases.autoregression, data[1], slopes, steps=1, seed=0).mean, 4, atol=0.07)
    with pytest.raises(ValueError, match="future: This program's moves or emissions change by step"):
        ph.forecast(cases.regression, data, slopes, steps=2)


def test_a_program_that_reads_its_past_reads_its_own_draws():
    def threshold(y):  # a lag that is still to come would pass for a negative one
        ph.hidden_chain("z", PI, A, dist.Normal((y[:-1, None] > 0) * torch.ones(2), 1.0), obs=y[1:])

    first, second = ph.forecast(threshold, torch.tensor([1.0, -1.0, 2.0, 3.0]), steps=2, seed=0).observations.T
    assert_allclose([first.mean(), second[first > 0].mean(), second[first < 0].mean()], [1, 1, 0], atol=0.15)


def test_a_matrix_for_each_step():
    moves = [A, A, [[0, 1], [1, 0]]]
    found = ph.forecast(ph.HMM(2, PI, moves, M.emission), [0, 2], steps=1)
    assert_allclose(found.probs[0], ph.filter(M, [0, 2]).probs[-1, ::-1])


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-31", periods=6, freq="ME"),
        pd.period_range("2020Q1", periods=6, freq="Q"),
        pd.date_range("2021-03-10", periods=6, tz="America/New_York"),
        pd.Index(range(1990, 2020, 5)),
    ],
)
def test_the_data_s_times_go_on(times):
    frame = pd.DataFrame({"t": list(times[:4]), "y": 0.0})
    for data in (frame.set_index("t")["y"], ph.Sequences(frame[::-1], time="t")):
        assert list(ph.forecast(GAUSSIAN, data, steps=2, draws=1).to_frame().index) == list(times[4:])


def test_seeds():
    first, again, other = (ph.forecast(case("lags")[0], data_of("lags", 5), steps=2, seed=s) for s in (0, 0, 1))
    assert_array_equal(first.observations, again.observations)
    assert (first.observations != other.observations).all()


@pytest.mark.parametrize(
    ("name", "hidden", "options", "message"),
    [
        ("normal", [], {"steps": 0}, "steps: expected a whole number"),
        ("normal", [], {"steps": 10**12}, "past the limit"),
        ("durations", [], {"steps": 10**12}, "past the limit"),
        ("normal", [], {"steps": 1, "future": {"x": [1]}}, "no covariates"),
        ("covariates", [], {"steps": 2}, "reads the covariate 'x'"),
        ("covariates", [], {"steps": 2, "future": {"x": [1.0]}}, "a row for each of the 2 steps, got 1"),
        ("covariates", [], {"steps": 2, "future": {"x": [1.0, np.nan]}}, "'x' is missing"),
        ("lags", [4], {"steps": 2}, "step 4.*reads it as a lag"),
    ],
)
def test_refusals(name, hidden, options, message):
    with pytest.raises(ValueError, match=message):
        ph.forecast(case(name)[0], data_of(name, 5, hidden), **options)


def test_angles_are_summarised_on_the_circle():
    turns = ph.Emission(dist.VonMises, loc=3.1, concentration=20.0)
    expected = [3.1, *stats.vonmises(20, loc=3.1).interval(0.9)]

    def program(values):
        ph.hidden_chain("z", [1.0], [[1.0]], dist.VonMises(torch.tensor([3.1]), torch.tensor([20.0])), obs=values)

    for model in (ph.HMM(1, [1], [[1]], turns), program):
        found = ph.forecast(model, [3.0, 3.1, 3.0], steps=2, seed=0)
        assert_allclose(found.summary(), [expected] * 2, atol=0.03)
        assert_allclose(np.transpose([found.mean, *found.interval()]), found.summary())
    both = ph.HMM(1, [1], [[1]], ph.Independent(far=ph.Normal([50], [1]), turn=turns))
    found = ph.forecast(both, np.array([[50, 3.0], [50, -3.1]]), steps=2, seed=0)
    assert_allclose(found.mean, [[50, 3.1]] * 2, atol=0.05)
    assert_allclose(found.summary()["turn"], [expected] * 2, atol=0.03)
    ax = ph.plot_forecast(found, probs=(0.9,), column="turn")
    heights = ax.collections[0].get_paths()[0].vertices[:, 1] + 2 * np.pi  # the fan opens from -3.1
    assert_allclose([heights.min(), heights.max()], expected[1:], atol=0.03)
    plt.close(ax.figure)


def test_the_future_is_read_by_its_times():
    model = ph.HMM(1, [1], [[1]], ph.Normal(ph.Formula("x", [[0, 1]]), 1e-9))
    frame = pd.DataFrame({"quarter": ["2010Q3", "2010Q4"], "x": [0.0, 1], "y": [0.0, 1]})
    data, future = ph.Sequences(frame, columns="y", time="quarter"), {"quarter": ["2011Q2", "2011Q1"], "x": [7.0, 5]}
    assert_allclose(ph.forecast(model, data, steps=2, future=future, draws=2).mean, [5, 7])
    for wrong in (["2011Q1", "2011Q3"], ["2011Q1", "2011Q1"]):
        with pytest.raises(ValueError, match="expected the times 2011Q1 to 2011Q2"):
            ph.forecast(model, data, steps=2, future=future | {"quarter": wrong})
    days = pd.date_range("2020", periods=4)
    data, later = ph.Sequences(frame.set_index(days[:2]), columns="y"), pd.DataFrame({"x": [7.0, 5]}, days[:1:-1])
    assert_allclose(ph.forecast(model, data, steps=2, future=later, draws=2).mean, [5, 7])


def test_long_stays_are_drawn_without_a_matrix_for_each_copy(monkeypatch):
    stays = ph.Emission(dist.NegativeBinomial, total_count=0.6)
    model = ph.HMM(3, "stationary", [[0, 0.2, 0.8], [0.5, 0, 0.5], [1, 0, 0]], ph.Normal([0, 3, 6], 1), durations=stays)
    posterior = posterior_of({"durations_probs": [0.99, 0.5, 0.8]}, {"durations_probs": [0.7, 0.99, 0.2]})
    monkeypatch.setattr("ppl_hmm.model.transitions.semi_markov._MOST_ENTRIES", (3 * 2 * 32) ** 2)  # one matrix
    ahead = ph.forecast(model, np.zeros(20), posterior, steps=12, seed=0)
    assert_allclose(np.eye(3)[ahead.paths].mean(0), ahead.probs, atol=0.03)


@pytest.mark.parametrize("low", [1.5, 1.0])
def test_residuals_are_refused_even_if_only_a_ratio_makes_them(low):
    def program(y):
        top, bottom, edge = (pyro.sample(name, dist.Exponential(1.0)) for name in ("top", "bottom", "edge"))
        pyro.sample("spare", dist.Bernoulli(2 - edge), obs=torch.tensor(1.0))  # at 1, it cannot be nudged
        ph.hidden_chain("z", PI, A, dist.Normal(torch.arange(len(PI)).double(), 1.0), obs=y - top / bottom)

    with pytest.raises(ValueError, match="residuals"):
        ph.forecast(program, torch.ones(5), {"top": 2.0, "bottom": 2.0, "edge": low}, steps=2)


def test_residuals_are_refused_even_if_their_parameter_is_zero():
    def program(y):
        slope = pyro.sample("log_slope", dist.Normal(0.0, 1.0)).exp()
        ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(torch.zeros(1), 1), obs=y[1:] - slope * y[:-1])

    with pytest.raises(ValueError, match="residuals"):
        ph.forecast(program, torch.arange(6.0), {"log_slope": 0.0}, steps=1)


def mixture_with(weights):
    parts = dist.Normal(torch.tensor([[0.0, 10], [100, 110]]), 0.25)
    return lambda y: ph.hidden_chain("z", PI, A, dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=y)


def test_a_mixture_whose_states_share_their_weights_is_drawn():
    program = mixture_with(torch.tensor([0.25, 0.75]))
    ahead = ph.forecast(program, np.zeros(3), steps=1, draws=2000, seed=0).observations
    for drawn in (ahead, ph.simulate(program, 2000, seed=0).observations):
        assert stats.binomtest(int(np.sum((np.asarray(drawn) + 5) % 100 > 10)), 2000, 0.75).pvalue > 0.001


@pytest.mark.parametrize("kind", [float, int])
def test_a_component_of_weight_zero_emits_nothing(kind):
    expected = np.log(PI[0]) + stats.norm.logpdf(10, 0, 0.25)
    assert ph.log_likelihood(mixture_with(torch.eye(2)), np.array([10], kind)) == pytest.approx(expected)
