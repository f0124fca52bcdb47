"""Semi-Markov chains: absorbing states, gradients, and memory that grows in proportion to the reach."""

import itertools
import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import logsumexp

import ppl_hmm as ph
from ppl_hmm.inference.dispatch import problem_for

PI, LOC = np.array([0.6, 0.3, 0.1]), np.array([0.0, 2.0, 4.0])
A = np.array([[0, 0.7, 0.3], [0.6, 0, 0.4], [0, 0, 1]])
RATES = np.array([1.5, 0.8])
Y = np.array([0.3, -0.4, 1.7, 2.6, 0.9, 3.8])


def ending(durations=None, A=A, emission=None):
    return ph.HMM(3, PI, A, emission or ph.Normal(LOC, 1), durations=durations or ph.Poisson())


def log_prior_of(path, rates):
    """Stay by stay. The last is unfinished, and one in state 2 never ends."""
    stays = [(state, len(list(steps))) for state, steps in itertools.groupby(path)]
    chance = PI[path[0]]
    for (state, length), (later, _) in itertools.pairwise(stays):
        chance *= 0 if state == 2 else stats.poisson.pmf(length - 1, rates[state]) * A[state, later]
    state, length = stays[-1]
    with np.errstate(divide="ignore"):
        return np.log(chance) + (0 if state == 2 else stats.poisson.logsf(length - 2, rates[state]))


def every_path(y, rates=RATES):
    paths = np.array(list(itertools.product(range(3), repeat=len(y))))
    scores = np.nansum(stats.norm.logpdf(y, LOC[paths]), 1)
    return paths, scores + [log_prior_of(path, rates) for path in paths]


def marginals(y):
    paths, logs = every_path(y)
    return np.einsum("p,ptk->tk", np.exp(logs - logsumexp(logs)), np.eye(3)[paths])


def test_the_exact_verbs_with_an_absorbing_state_agree_with_every_path():
    model, params = ending(), {"durations_rate": [*RATES, 0.5]}
    (paths, logs), smoothed = every_path(Y), marginals(Y)
    assert ph.log_likelihood(model, Y, params) == pytest.approx(logsumexp(logs), abs=1e-10)
    assert_allclose(ph.smooth(model, Y, params).probs, smoothed, atol=1e-12)
    assert ph.viterbi(model, Y, params).path.tolist() == paths[logs.argmax()].tolist()
    assert_allclose([found.log_prob for found in ph.best_paths(model, Y, params, k=4)], np.sort(logs)[:-5:-1])

    stream = ph.Stream(model, params, lag=len(Y))
    assert_allclose([stream.update(value) for value in Y][-1], smoothed[-1], atol=1e-12)
    assert_allclose(stream.smoothed, smoothed, atol=1e-12)
    ahead = marginals(np.append(Y[:3], [np.nan] * 3))[3:]
    assert_allclose(ph.forecast(model, Y[:3], params, steps=3, draws=1).probs, ahead, atol=1e-12)


def test_drawn_paths_have_the_right_shares_and_never_leave_an_absorbing_state():
    model, draws = ending(ph.Poisson([*RATES, 1])), 20_000
    given = ph.sample_paths(model, Y, draws=draws, seed=0)
    prior = ph.simulate(model, np.zeros((draws, len(Y))).tolist(), seed=0).path.reshape(draws, -1)
    for paths, y in ((given, Y), (prior, Y * np.nan)):
        assert_allclose(np.eye(3)[paths].mean(0), marginals(y), atol=4 * 0.5 / np.sqrt(draws))
        assert (paths[:, 1:][paths[:, :-1] == 2] == 2).all()


def test_the_fit_with_an_absorbing_state_is_the_maximum_over_every_path():
    data = [Y[:5], Y[[2, 3, 0, 1, 5]], Y[[0, 1, 1, 2, 3]]]
    best = optimize.minimize(lambda x: -sum(logsumexp(every_path(y, np.exp(x))[1]) for y in data), [0, 0])
    fit = ph.fit(ending(), data, method="mle", seed=0)
    assert fit.free_parameters == 2
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    assert_allclose(fit.params["durations_rate"][:2], np.exp(best.x), rtol=2e-3)


def test_an_absorbing_state_s_table_of_stays_is_not_learned():
    model = ending(ph.Categorical(symbols=range(2)), emission=ph.Categorical(np.eye(3)))
    fit = ph.fit(model, np.repeat([0, 1, 0, 1, 0, 1, 2], [1, 2, 1, 2, 2, 1, 5]), method="mle", seed=0)
    assert fit.free_parameters == 2
    assert_allclose(fit.params["durations_B"][:2], [[2 / 3, 1 / 3], [1 / 3, 2 / 3]], atol=1e-3)


@pytest.mark.parametrize("method", ["nuts", "gibbs"])
def test_the_posterior_with_an_absorbing_state_is_the_exact_one(method):
    # The symbols reveal the path, so the first rate's posterior is Gamma(2 + 3 + 5, 1 + 2) in closed form.
    model = ending(ph.Poisson(dist.Gamma(2.0, 1.0)), emission=ph.Categorical(np.eye(3)))
    path = np.repeat([0, 1, 0, 2], [4, 2, 6, 30])
    rate = (
        ph.sample_posterior(model, path, method=method, draws=500, thin=1, seed=0)
        .posterior["durations_rate"]
        .values[..., 0]
    )
    assert abs(rate.mean() - 10 / 3) < 4 * az.mcse(rate, method="mean") < abs(rate.mean() - 12 / 3)


def frame_of(steps, stay, states=2):
    rng = np.random.default_rng(0)
    path = np.repeat(np.arange(steps) % states, 1 + rng.poisson(stay, steps))[:steps]
    return ph.Sequences(pd.DataFrame({"x": rng.normal(size=steps), "y": rng.normal(2.0 * path)}), columns="y")


def density_at(model, data, reach):
    problem = problem_for(model, data, "mle")
    problem.space = problem.model.state_space(reach)
    return problem.density


FREE_MOVES = [[0, None, None], [None, 0, None], [0, 0, 1]]
MODELS = {
    "absorbing": ending(A=FREE_MOVES, emission=ph.Normal()),
    "covariate on the stays": ending(ph.Poisson(ph.Formula("x")), FREE_MOVES),
    "covariate on the moves": ph.HMM(3, A=ph.Formula("x"), emission=ph.Normal(LOC, 1), durations=ph.Poisson()),
    "stationary": ph.HMM(3, "stationary", emission=ph.Normal(LOC, 1), durations=ph.NegativeBinomial()),
    "in logs": ph.HMM(3, emission=ph.Normal(LOC, 0.02), durations=ph.Poisson(ph.Formula("x"))),
}


@pytest.mark.parametrize(("name", "reach"), [*((name, 14) for name in MODELS), ("absorbing", 2)])
def test_gradients_agree_with_finite_differences(name, reach):
    density = density_at(MODELS[name], frame_of(40, 4, 3), reach)
    point = density.survey.centre + np.random.default_rng(1).normal(0, 0.3, density.dimension)
    assert density.compiled is not None
    for evaluate in (density.new_evaluator(), density.evaluate_eagerly):
        differences = [(evaluate(point + h)[0] - evaluate(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(len(point))]
        assert np.abs(differences).max() > 0.1
        assert_allclose(evaluate(point)[1], differences, rtol=1e-5, atol=1e-5)


def test_a_gradient_s_memory_grows_in_proportion_to_the_reach():
    model, data = ph.HMM(2, emission=ph.Normal(), durations=ph.Poisson(ph.Formula("x"))), frame_of(40, 5)

    def peak_bytes(reach):
        density = density_at(model, data, reach)
        tracemalloc.start()
        try:
            density.new_evaluator()(density.survey.centre)
            assert density.compiled is not None  # whose arrays are NumPy's, and so are traced
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(8)  # loads the kernels
    assert peak_bytes(256) < 4.5 * peak_bytes(64)


def test_a_long_series_with_a_covariate_on_its_stays_has_a_gradient_without_compiling():
    model = ph.HMM(2, [0.5, 0.5], emission=ph.Normal([0, 2], 1), durations=ph.Poisson(ph.Formula("x")))
    density = density_at(model, data := frame_of(2000, 50), 140)
    point = density.locate({"durations_rate_coef": (coef := np.array([[3.9, 0.05], [3.8, 0]]))})[0]
    value, slope = density.new_evaluator()(point)
    assert density.compiled is None
    assert value == pytest.approx(ph.log_likelihood(model, data, {"durations_rate_coef": coef}), abs=1e-6)
    higher, lower = (density.log_likelihood(point + step) for step in (1e-5, -1e-5))
    assert slope.sum() == pytest.approx((higher - lower) / 2e-5, rel=1e-5)


def test_stays_of_thousands_of_steps_have_their_exact_likelihood():
    model = ph.HMM(2, [1, 0], emission=ph.Categorical(np.eye(2)), durations=ph.Poisson([2500, 2400]))
    expected = stats.poisson.logpmf([2519, 2379], [2500, 2400]).sum() + stats.poisson.logsf(2448, 2500)
    assert ph.log_likelihood(model, np.repeat([0, 1, 0], [2520, 2380, 2450])) == pytest.approx(expected, abs=1e-8)


def test_stays_past_the_limit_are_refused():
    model = ph.HMM(2, [1, 0], emission=ph.Categorical(np.eye(2)), durations=ph.Poisson(1e5))
    with pytest.raises(ValueError, match="past the limit of 32,768 pairs"):
        ph.log_likelihood(model, np.zeros(10**5, int))
