"""Independent(family): one family in every column, against SciPy, and against a named stream for each column."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import ppl_hmm as ph
from tests.support.own_families import Geometric

PI, A = np.array([0.4, 0.6]), np.array([[0.95, 0.05], [0.1, 0.9]])
SIZE = 11  # columns: so many that rows seldom repeat, and no multiple of a vector's width
LEVELS = np.random.default_rng(0).uniform(0.15, 0.85, (2, SIZE))
SYMBOLS = np.stack([LEVELS / 2, 1 - LEVELS, LEVELS / 2], -1)

# Each family's maker, its true values, and its log density (steps, K, D) in SciPy.
FAMILIES = {
    "Poisson": (ph.Poisson, {"rate": 6 * LEVELS}, lambda y: stats.poisson.logpmf(y, 6 * LEVELS)),
    "Bernoulli": (ph.Bernoulli, {"probs": LEVELS}, lambda y: stats.bernoulli.logpmf(y, LEVELS)),
    "Binomial": (
        lambda **given: ph.Binomial(7, **given),
        {"probs": LEVELS},
        lambda y: stats.binom.logpmf(y, 7, LEVELS),
    ),
    "Exponential": (ph.Exponential, {"rate": LEVELS}, lambda y: stats.expon.logpdf(y, scale=1 / LEVELS)),
    "Normal": (ph.Normal, {"loc": 3 * LEVELS, "scale": LEVELS}, lambda y: stats.norm.logpdf(y, 3 * LEVELS, LEVELS)),
    "Categorical": (ph.Categorical, {"B": SYMBOLS}, lambda y: np.log(np.where(y == 1, 1 - LEVELS, LEVELS / 2)) + 0 * y),
    "Geometric": (Geometric, {"probs": LEVELS}, lambda y: stats.geom.logpmf(y + 1, LEVELS)),
}
every_family = pytest.mark.parametrize("name", FAMILIES)


def truth_of(name):
    make, values, _ = FAMILIES[name]
    return ph.HMM(2, PI, A, ph.Independent(make(**values)))


@cache
def drawn(name):
    y = ph.simulate(truth_of(name), 600, seed=0).observations.astype(float)
    y[np.random.default_rng(1).random(y.shape) < 0.1] = y[7] = np.nan
    return y


def by_hand(scores):
    logs = np.log(PI) + scores[0]
    for row in scores[1:]:
        logs = logsumexp(logs[:, None] + np.log(A), 0) + row
    return logsumexp(logs)


@every_family
@pytest.mark.parametrize("steps", [30, 600], ids=["table", "product"])
def test_the_likelihood_is_scipys(name, steps):
    y = drawn(name)[:steps]
    expected = by_hand(np.nansum(FAMILIES[name][2](y[:, None]), -1))
    assert ph.log_likelihood(truth_of(name), y) == pytest.approx(expected, rel=1e-12)
    assert ph.Stream(truth_of(name)).update(y) is not None


@pytest.mark.parametrize("kind", [bool, np.uint8, np.int64, np.float32, object, "frame"])
def test_any_type_of_array_is_read_alike(kind):
    y = np.nan_to_num(drawn("Bernoulli"))
    given = pd.DataFrame(y.astype(int)) if kind == "frame" else np.asfortranarray(y.astype(kind))
    assert ph.log_likelihood(truth_of("Bernoulli"), given) == pytest.approx(ph.log_likelihood(truth_of("Bernoulli"), y))


def test_a_rate_of_zero_is_exact():
    y, rate = np.nan_to_num(drawn("Poisson")), 6 * LEVELS
    rate[0, 3] = 0
    model = ph.HMM(2, PI, A, ph.Independent(ph.Poisson(rate)))
    assert ph.log_likelihood(model, y) == pytest.approx(by_hand(stats.poisson.logpmf(y[:, None], rate).sum(-1)))
    assert not ph.smooth(model, y).probs[y[:, 3] > 0, 0].any()
    rate[1, 3] = 0
    assert ph.log_likelihood(ph.HMM(2, PI, A, ph.Independent(ph.Poisson(rate))), y) == -np.inf


@every_family
@pytest.mark.parametrize("method", ["map", "mle"])
def test_em_takes_the_steps_of_a_named_stream_for_each_column(name, method):
    (make, values, _), y, stop = FAMILIES[name], drawn(name), {"method": method, "max_iter": 3, "tol": 0}
    named = ph.HMM(2, emission=ph.Independent({str(d): make() for d in range(SIZE)}))
    start = {f"{d}_{key}": value[:, d] for key, value in values.items() for d in range(SIZE)}
    expected = ph.fit(named, y, init={"pi": PI, "A": A, **start}, **stop)
    found = ph.fit(ph.HMM(2, emission=ph.Independent(make())), y, init={"pi": PI, "A": A, **values}, **stop)
    assert_allclose(found.history, expected.history, rtol=1e-11)
    for key in values:
        assert_allclose(found.params[key][:, 4], expected.params[f"4_{key}"], rtol=1e-9)


def test_gibbs_draws_the_exact_posterior_of_labelled_steps():
    y, labels = drawn("Poisson"), np.arange(600) % 2
    model = ph.HMM(2, PI, A, ph.Independent(ph.Poisson(dist.Gamma(2.0, torch.linspace(1, 60, SIZE)))))
    rate = ph.sample_posterior(model, ph.Sequences(y, labels=labels), draws=500, seed=0).posterior["rate"]
    assert rate.dims[2:] == ("state", "feature")
    events = 2 + np.array([np.nansum(y[state::2], 0) for state in (0, 1)])
    exposure = np.linspace(1, 60, SIZE) + np.array([(y[state::2] >= 0).sum(0) for state in (0, 1)])
    errors = (rate.mean(("chain", "draw")) - events / exposure) / (np.sqrt(events) / exposure)
    assert np.abs(errors).max() < 4 / np.sqrt(1000)
    assert_allclose(rate.std(("chain", "draw")), np.sqrt(events) / exposure, rtol=0.1)


def test_columns_keep_their_names_through_a_file(tmp_path):
    frame = pd.DataFrame(drawn("Categorical")).add_prefix("mark ").map({0: "a", 1: "b", 2: "c"}.get)
    fit = ph.fit(ph.HMM(2, emission=ph.Independent(ph.Categorical())), frame, seed=0)
    ph.save(fit, tmp_path / "fit.json")
    loaded = ph.load(tmp_path / "fit.json")
    assert loaded.params.coords["feature"] == list(frame) and loaded.params.coords["symbol"] == ["a", "b", "c"]
    assert ph.log_likelihood(loaded.model, frame.iloc[:, ::-1]) == pytest.approx(fit.log_likelihood)
    assert set(ph.simulate(loaded.model, 9, seed=0).observations.flat) == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("name", "prior"), [("Poisson", dist.Gamma(1.0, 0.5)), ("Bernoulli", dist.Beta(2.0, 2.0))], ids=["rate", "probs"]
)
def test_a_program_is_recognised(name, prior):
    (make, values, _), y = FAMILIES[name], drawn(name)
    (key,) = values

    def program(data):
        own = pyro.sample(key, prior.expand([2, SIZE]).to_event(2))
        ph.hidden_chain("z", torch.tensor(PI), torch.tensor(A), getattr(dist, name)(own).to_event(1), obs=data)

    model, stop = ph.HMM(2, PI, A, ph.Independent(make(prior))), {"init": values, "max_iter": 3, "tol": 0}
    assert_allclose(ph.fit(program, y, **stop).history, ph.fit(model, y, **stop).history)
    expected = ph.log_likelihood(model, y, values)
    assert ph.log_likelihood(program, y, values) == pytest.approx(expected)
    given = pyro.poutine.condition(ph.marginalize(program), {key: torch.tensor(values[key])})
    total = pyro.poutine.trace(given).get_trace(torch.tensor(y)).log_prob_sum()
    assert total - prior.log_prob(torch.tensor(values[key])).sum() == pytest.approx(expected)
    assert ph.sample_posterior(program, y, draws=200, seed=0).posterior.attrs["method"] == "gibbs"


def test_each_column_may_have_its_own_trials(tmp_path):
    trials = 1 + np.arange(SIZE)
    model = ph.HMM(2, PI, A, ph.Independent(ph.Binomial(trials)))
    y = ph.simulate(model, 600, {"probs": LEVELS}, seed=0).observations
    expected = by_hand(stats.binom.logpmf(y[:, None], trials, LEVELS).sum(-1))
    assert ph.log_likelihood(model, y, {"probs": LEVELS}) == pytest.approx(expected)
    labelled = ph.Sequences(y, labels=np.arange(600) % 2)
    ph.save(fit := ph.fit(model, labelled, method="mle"), tmp_path / "fit.json")
    assert_allclose(fit.params["probs"], [y[0::2].mean(0) / trials, y[1::2].mean(0) / trials])
    assert ph.log_likelihood(ph.load(tmp_path / "fit.json").model, labelled) == pytest.approx(fit.log_likelihood)
    with pytest.raises(ValueError, match=r"step 0: expected at most the column's total_count of 1, got 2"):
        ph.fit(model, np.full((5, SIZE), 2))
    model = ph.HMM(2, PI, A, ph.Independent(ph.Binomial("n")))
    data = ph.Sequences(pd.DataFrame(y[:, :2], columns=["a", "b"]).assign(n=2 + np.arange(600) % 3), columns=["a", "b"])
    fit, scores = ph.fit(model, data, restarts=1, seed=0), stats.binom.logpmf
    expected = by_hand(scores(y[:, None, :2], 2 + np.arange(600)[:, None, None] % 3, fit.params["probs"]).sum(-1))
    assert fit.log_likelihood == pytest.approx(expected)


def test_bad_input_is_refused_by_its_place():
    model = ph.HMM(2, emission=ph.Independent(ph.Bernoulli()))
    with pytest.raises(ValueError, match=r"column 'b', sequence 0, step 1.*got 2"):
        ph.fit(model, pd.DataFrame({"a": [0, 1, 1], "b": [1, 2, 0]}))
    with pytest.raises(ValueError, match="from 1 to 5000 values a step, got 5001"):
        ph.fit(model, np.zeros((3, 5001)))
    with pytest.raises(ValueError, match=r"rate: expected shape \(2, 3\)"):
        ph.log_likelihood(ph.HMM(2, PI, A, ph.Independent(ph.Poisson([1, 2]))), np.ones((4, 3)))
    with pytest.raises(TypeError, match=r"Add \(\)"):
        ph.Independent(ph.Poisson)


@pytest.mark.skipif("PPL_HMM_DATA" not in os.environ, reason="needs the data sets")
def test_chromatin_marks_reach_the_optimum_beyond_chromhmms():
    runs = [pd.read_csv(Path(os.environ["PPL_HMM_DATA"], "chromhmm_chr11", f"{n}.csv")) for n in ("GM12878", "K562")]
    marks = [(np.repeat(own.pattern, own.bins).to_numpy()[:, None] >> np.arange(10) & 1).astype(bool) for own in runs]
    fit = ph.fit(ph.HMM(3, emission=ph.Independent(ph.Bernoulli())), marks, method="mle", seed=0)
    assert fit.log_likelihood == pytest.approx(-889202.2285, abs=1e-3)


@pytest.mark.parametrize(
    ("emission", "values", "density"),
    [
        (
            ph.Independent(ph.Gamma()),
            {"mean": [[1, 40], [5, 10]], "sd": [[0.5, 10], [1, 5]]},
            lambda y, v: stats.gamma.logpdf(y, (v["mean"] / v["sd"]) ** 2, scale=v["sd"] ** 2 / v["mean"]).sum(-1),
        ),
        (
            ph.Independent(ph.Mixture(ph.Poisson())),
            {"rate": [[[1, 9], [2, 30]], [[20, 50], [8, 15]]], "mixture_weights": np.full((2, 2, 2), 0.5)},
            lambda y, v: logsumexp(stats.poisson.logpmf(y[..., None], v["rate"]), -1, 0.5).sum(-1),
        ),
        (
            ph.Mixture(ph.Independent(ph.Poisson())),
            {"rate": [[[1, 9], [2, 30]], [[20, 50], [18, 5]]], "mixture_weights": np.full((2, 2), 0.5)},
            lambda y, v: logsumexp(stats.poisson.logpmf(y[:, None], v["rate"]).sum(-1), -1, 0.5),
        ),
    ],
    ids=["by gradients", "mixed within columns", "mixed rows"],
)
def test_any_family_can_be_repeated_or_mixed(emission, values, density):
    model, values = ph.HMM(2, PI, A, emission), {name: np.array(value, float) for name, value in values.items()}
    y = ph.simulate(model, 300, values, seed=0).observations
    assert (at_truth := ph.log_likelihood(model, y, values)) == pytest.approx(by_hand(density(y[:, None], values)))
    fit = ph.fit(model, y, seed=0)
    assert -1 < fit.log_likelihood - at_truth < 1.5 * fit.free_parameters
