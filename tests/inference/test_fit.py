"""Point estimates: their values, their objective, and the order of their states."""

import numpy as np
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import (
    COUNTS,
    EXAMPLES,
    GAUSSIAN,
    PLANE,
    STICKY,
    A,
    B,
    dirichlet,
    draws_of,
    quick_posterior,
    simulated,
    tensor,
    unknown,
)

LABELLED = ph.Sequences([[0, 0, 2, 1], [2, 2]], labels=[[0, 0, 1, 0], [1, 1]], weights=[2, 1])
COUNTED = {"pi": np.array([2, 1]), "A": np.array([[2, 2], [2, 1]]), "B": np.array([[4, 2, 0], [0, 0, 4]])}


@pytest.mark.parametrize(
    ("method", "prior", "added"), [("mle", 3, 0), ("map", 3, 2), ("map", 1, 0), ("map", None, 0.5)]
)
def test_labelled_data_are_counted_in_one_update(method, prior, added):
    two, three = (prior and dirichlet([prior] * size) for size in (2, 3))
    fit = ph.fit(ph.HMM(2, two, two, ph.Categorical(three)), LABELLED, method=method)
    for name, counts in COUNTED.items():
        assert_allclose(fit.params[name], (counts + added) / (counts + added).sum(-1, keepdims=True))
    assert fit.converged
    assert len(fit.history) == 3 and fit.history[1] == fit.history[2]
    assert_allclose([fit.aic, fit.bic], np.array([2, np.log(10)]) * 7 - 2 * ph.log_likelihood(fit.model, LABELLED))


def test_labelled_measurements_give_the_sample_moments():
    run = ph.simulate(PLANE, 100, seed=0)
    rows = run.observations * 1e-3 + 1e4 * run.path[:, None]
    params = ph.fit(unknown(PLANE), ph.Sequences(rows, labels=run.path), method="mle").params
    for state in range(2):
        assert_allclose(params["loc"][state], rows[run.path == state].mean(0))
        assert_allclose(params["covariance"][state], np.cov(rows[run.path == state].T, ddof=0), rtol=1e-6)


WISHART = ph.InverseWishart(5, tensor([[2, 0.5], [0.5, 1]]))
DECLARED = {
    "symbols": (STICKY, ph.Categorical(dirichlet([[3, 2, 1.5], [1, 2, 3]]))),
    "counts": (COUNTS, ph.Poisson(dist.Gamma(tensor([2, 5]), 0.5))),
    "exponential": (COUNTS, ph.Poisson(dist.Exponential(tensor(0.25)))),
    "variance": (GAUSSIAN, ph.Normal(dist.Normal(tensor([0, 2]), 2), variance=dist.InverseGamma(tensor(3), 2))),
    "default scale": (GAUSSIAN, ph.Normal()),
    "fixed loc": (GAUSSIAN, ph.Normal([0, 3])),
    "default multivariate": (PLANE, ph.MultivariateNormal()),
    "multivariate": (PLANE, ph.MultivariateNormal(dist.MultivariateNormal(tensor([1, 1]), 3 * WISHART.scale), WISHART)),
}


def log_posterior(model, data, values, at_mode=False):
    """By the priors' own densities. A default spread's mode is taken in other coordinates."""
    priors = {name: p.prior for name, p in model.parameters.items() if p.prior is not None}
    values = {name: values[name] for name in priors}
    log_prior = sum(float(prior.log_prob(tensor(values[name])).sum()) for name, prior in priors.items())
    for name, prior in priors.items():
        if at_mode and hasattr(prior, "log_mode_factor"):
            log_prior += float(prior.log_mode_factor(tensor(values[name])).sum())
    return ph.log_likelihood(model, data, values) + log_prior


@pytest.mark.parametrize(("truth", "emission"), DECLARED.values(), ids=DECLARED)
def test_the_objective_is_the_declared_density_and_the_fit_its_mode(truth, emission):
    data = ph.Sequences(simulated(truth, 60), lengths=[40, 20], weights=[1, 2])
    model = ph.HMM(2, dirichlet([2, 3]), dirichlet([[4, 2], [1.5, 3]]), emission).resolve(data)
    fit = ph.fit(model, data, tol=1e-11, seed=0)
    assert_allclose(fit.history[-1], log_posterior(model, data, fit.params, at_mode=True))
    for name, value in fit.params.items():
        nudge = 1e-4 * np.random.default_rng(0).normal(size=value.shape)
        nudge = nudge - nudge.mean(-1, keepdims=True) if name in ("pi", "A", "B") else nudge
        nudge = nudge + nudge.mT if name == "covariance" else nudge
        for moved in (value + nudge, value - nudge):
            assert log_posterior(model, data, fit.params | {name: moved}, at_mode=True) < fit.history[-1] + 1e-11

    posterior = quick_posterior(model, data)
    for place in [(0, 0), (3, 19)]:
        values = {name: draws_of(posterior, name)[place] for name in posterior.posterior.data_vars}
        assert_allclose(posterior.sample_stats["lp"][place], log_posterior(model, data, values))


@pytest.mark.parametrize("name", ["B", "pi"])
def test_partly_fixed_rows_have_the_declared_density(name):
    row, seen = [0.4, None, None], [0, 1, 1, 2]
    if name == "B":
        model = ph.HMM(1, [1], [[1]], ph.Categorical(ph.Partial([row], dirichlet([9, 3, 2]))))
    else:
        model = ph.HMM(3, ph.Partial(row, dirichlet([9, 3, 2])), np.eye(3), ph.Poisson([1, 2, 3]))
        seen = ph.Sequences([[1]] * 4, labels=seen)
    fit = ph.fit(model, seen, seed=0)
    assert_allclose(fit.params[name].ravel(), [0.4, 0.4, 0.2])
    assert_allclose(fit.history[-1], fit.log_likelihood + stats.beta(3, 2).logpdf(2 / 3))
    assert fit.free_parameters == 1


def test_partly_missing_rows_give_the_maximum_of_their_likelihood():
    rows = np.random.default_rng(0).multivariate_normal([1, 2], [[1, 0.8], [0.8, 2]], 20)
    rows[:5, 0] = rows[5:9, 1] = np.nan

    def unpacked(x):
        lower = np.array([[x[2], 0], [x[3], x[4]]])
        return [x[:2]], [lower @ lower.T]

    best = optimize.minimize(lambda x: -brute_force.multivariate_scores(*unpacked(x), rows).sum(), [1, 2, 1, 0.8, 1])
    fit = ph.fit(ph.HMM(1, emission=ph.MultivariateNormal()), ph.Sequences(rows, labels=[0] * 20), method="mle")
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-5)
    assert_allclose(fit.params["covariance"], unpacked(best.x)[1], atol=5e-3)


@pytest.mark.parametrize("truth", EXAMPLES.values(), ids=EXAMPLES)
def test_the_truth_is_recovered_in_order_of_mean(truth):
    data = simulated(truth, 6000)
    for seed in range(2):
        params = ph.fit(unknown(truth), data, seed=seed).params
        for name, parameter in truth.parameters.items():
            if name != "pi":
                assert_allclose(params[name], parameter.values, atol=0.04 if name in "AB" else 0.15)


@pytest.mark.parametrize("truth", EXAMPLES.values(), ids=EXAMPLES)
def test_a_weight_is_that_many_copies(truth):
    first, second = simulated(truth, 40), simulated(truth, 30, seed=1)
    model, init = unknown(truth).resolve(first), {name: p.values for name, p in truth.parameters.items()}
    weighted, copied = (
        ph.fit(model, data, init=init, max_iter=5, tol=0)
        for data in (ph.Sequences([first, second, first], weights=[3, 1, 0]), [first] * 3 + [second])
    )
    assert_allclose([*weighted.history, weighted.bic], [*copied.history, copied.bic])


def test_states_that_something_tells_apart_keep_their_places():
    counts = [20, 22, 19, 1, 0, 2, 1, 21, 18, 1]
    free, labelled = ph.HMM(2, emission=ph.Poisson()), ph.Sequences(counts, labels=[0] + [None] * 9)
    for model, data in [
        (ph.HMM(2, emission=ph.Poisson(dist.Gamma(tensor([20, 1]), 1))), counts),
        (ph.HMM(2, emission=ph.Poisson([None, 1])), counts),
        (ph.HMM(2, [1, 0], emission=ph.Poisson()), counts),
        (free, labelled),
    ]:
        assert ph.fit(model, data, seed=0).params["rate"][0] > 15
        assert draws_of(quick_posterior(model, data), "rate")[..., 0].mean() > 15
    assert ph.fit(free, counts, init={"rate": [20, 1]}, seed=0).params["rate"][0] > 15
    assert ph.fit(free, counts, seed=0).params["rate"][0] < 2


@pytest.mark.parametrize("truth", [GAUSSIAN, PLANE], ids=["normal", "multivariate"])
@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e12, 0), (1.8, 1e5)])
def test_a_change_of_units_changes_nothing_else(truth, factor, shift):
    data, model = simulated(truth, 200), unknown(truth)
    factor = factor if truth is GAUSSIAN else np.array([factor, 1])
    before, after = (ph.fit(model, values, tol=1e-10, seed=0).params for values in (data, data * factor + shift))
    assert_allclose(after["A"], before["A"], atol=1e-5)
    assert_allclose((after["loc"] - shift) / factor, before["loc"], atol=1e-5)
    posterior = quick_posterior(model, data * factor + shift, draws=200)
    assert_allclose(draws_of(posterior, "A").mean((0, 1)), before["A"], atol=0.03)


def test_one_far_outlier_does_not_widen_the_other_states():
    values = simulated(GAUSSIAN, 300)
    scale = ph.fit(unknown(GAUSSIAN), [*values, 1e9], seed=0).params["scale"]
    assert_allclose(scale[0], values.std(), rtol=0.01)


def test_the_history_begins_at_init_and_a_fit_resumes():
    data, init = simulated(STICKY, 100), {"pi": [0.5, 0.5], "A": A, "B": B}
    first, whole = (ph.fit(ph.HMM(2), data, method="mle", init=init, max_iter=n, tol=0) for n in (3, 6))
    assert_allclose(first.history[0], ph.log_likelihood(ph.HMM(2), data, init))
    assert_array_equal(first.history, whole.history[:4])
    assert_allclose(ph.fit(ph.HMM(2), data, method="mle", init=first, max_iter=3, tol=0).history, whole.history[3:])


def test_moves_that_the_likelihood_drives_to_zero_stop_where_they_no_longer_matter():
    rng = np.random.default_rng(0)
    data = [np.sort(rng.integers(3, size=12)) for _ in range(50)]  # so no move goes back
    init = {"pi": np.ones(3) / 3, "A": np.ones((3, 3)) / 3, "B": 0.7 * np.eye(3) + 0.1}
    fit = ph.fit(ph.HMM(3), data, method="mle", init=init, max_iter=300, tol=0)
    counted = ph.fit(ph.HMM(3), ph.Sequences(data, labels=data), method="mle")
    assert (np.diff(fit.history) > -1e-9).all()
    assert_allclose(fit.log_likelihood, counted.log_likelihood, 1e-9)
    assert set(fit.params["A"][np.tril_indices(3, -1)]) <= {0, 1e-30}
    assert not counted.params["A"][np.tril_indices(3, -1)].any()


def test_too_many_restarts_are_refused():
    with pytest.raises(ValueError, match="restarts: expected at most 10,000"):
        ph.fit(ph.HMM(2), [0, 1, 1], restarts=10**10)


def test_a_mixture_with_partly_fixed_chances():
    symbols = np.random.default_rng(0).choice(3, 200, p=[0.2, 0.3, 0.5])
    family = ph.Categorical([[[None, None, 0], [None, None, None]]])
    fit = ph.fit(ph.HMM(1, emission=ph.Mixture(family, 2)), symbols, method="mle", seed=0, restarts=2)
    assert fit.params["B"][0, 0, 2] == 0
    assert_allclose(fit.params["mixture_weights"][0] @ fit.params["B"][0], np.bincount(symbols) / 200, atol=2e-3)
