"""EM and Gibbs on regressions: Newton steps for logistic and Poisson ones, and the updates of vector ones."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import ppl_hmm as ph

PI, A = np.array([0.4, 0.6]), np.array([[0.95, 0.05], [0.1, 0.9]])
INPUTS = "a + b + c + d"
COEF = np.random.default_rng(0).normal(0, 0.8, (2, 2, 5)) + np.array([-1, 1])[:, None, None] * [1, 1, 0, 0, 0]


def simulated(model, values, columns, steps=1500):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(steps, 4)), columns=list("abcd")).assign(n=1 + np.arange(steps) % 5)
    frame[columns] = np.nan
    drawn = ph.simulate(model, ph.Sequences(frame, columns=columns), values, seed=0)
    frame[columns] = np.where(rng.random((steps, len(columns))) < 0.05, np.nan, drawn.observations.reshape(steps, -1))
    return frame.assign(state=drawn.path)


GLMS = {
    "Bernoulli": (ph.Bernoulli(ph.Formula(INPUTS)), {"probs_coef": COEF[:, 0]}, ["y"]),
    "Binomial": (ph.Binomial("n", ph.Formula(INPUTS)), {"probs_coef": COEF[:, 0]}, ["y"]),
    "Poisson": (ph.Poisson(ph.Formula(f"{INPUTS} + offset(log(n))")), {"rate_coef": COEF[:, 0]}, ["y"]),
    "Categorical": (ph.Categorical(ph.Formula(INPUTS), symbols=range(3)), {"B_coef": COEF}, ["y"]),
    "columns": (ph.Independent(ph.Bernoulli(ph.Formula(INPUTS))), {"probs_coef": COEF}, ["u", "v"]),
}


def assert_is_a_maximum(model, data, fit, name):
    """SciPy, which sees only the likelihood, can gain nothing along this site."""

    def loss(flat):
        return -ph.log_likelihood(model, data, fit.params | {name: flat.reshape(fit.params[name].shape)})

    assert -loss(fit.params[name].ravel()) == pytest.approx(fit.log_likelihood, abs=1e-8)
    assert -minimize(loss, fit.params[name].ravel(), options={"maxiter": 1}).fun < fit.log_likelihood + 1e-5


@pytest.mark.parametrize("name", GLMS)
def test_newton_steps_reach_the_maximum_and_never_fall(name):
    emission, values, columns = GLMS[name]
    model, (site,) = ph.HMM(2, PI, A, emission), values
    frame = simulated(model, values, columns)
    data = ph.Sequences(frame, columns=columns)
    fit = ph.fit(model, data, method="mle", seed=0, tol=1e-8)
    assert_is_a_maximum(model, data, fit, site)
    assert fit.log_likelihood > ph.log_likelihood(model, data, values)
    # With the states known it is Newton's method itself, which needs few steps even from far away.
    known = ph.Sequences(frame, columns=columns, labels="state")
    far = ph.fit(model, known, method="mle", init={site: -2 * values[site]}, tol=1e-8)
    assert np.diff(far.history).min() > -1e-8 and len(far.history) < 40
    assert_is_a_maximum(model, known, far, site)


def test_inputs_on_the_transitions_are_fitted_by_em_too():
    allowed = [[None, None, 0], [None, None, None], [None, None, 0]]  # the last state has no staying to refer to
    model = ph.HMM(3, [1, 0, 0], ph.Partial(allowed, ph.Formula("a")), ph.Poisson(ph.Formula("b")))
    values = {"A_coef": [[-2, 1], [-2, -1], [-1, 0.5], [0, 1]], "rate_coef": [[0, 0.5], [2, -0.3], [3.5, 0.2]]}
    data = ph.Sequences(simulated(model, values, ["y"]), columns="y")
    fit = ph.fit(model, data, method="mle", seed=0, tol=1e-8)
    assert_is_a_maximum(model, data, fit, "A_coef")
    assert 0 < fit.log_likelihood - ph.log_likelihood(model, data, values) < fit.free_parameters
    steps = ph.fit(model, data, method="mle", init=values, max_iter=8, tol=0)
    assert steps.history[-1] == pytest.approx(fit.log_likelihood, abs=1e-3)


def test_the_objective_of_em_is_the_log_posterior_density():
    prior, values = dist.Normal(torch.linspace(-1, 1, 5), 0.1), {"rate_coef": COEF[:, 0]}
    model = ph.HMM(2, PI, A, ph.Poisson(ph.Formula(INPUTS, prior)))
    data = ph.Sequences(simulated(model, values, ["y"]), columns="y")
    fit = ph.fit(model, data, init=values, tol=1e-9)

    def density(coef):
        return ph.log_likelihood(model, data, {"rate_coef": coef}) + prior.log_prob(torch.tensor(coef)).sum().item()

    assert fit.history[-1] == pytest.approx(density(best := fit.params["rate_coef"]))
    assert all(density(best + 1e-3 * step.reshape(2, 5)) < density(best) for step in [*np.eye(10), *-np.eye(10)])


@pytest.mark.parametrize("is_separable", [True, False])
def test_vector_regressions_have_the_exact_conditional(is_separable):
    """With the states and the covariances known, the coefficients' posterior is Normal."""
    covariance, coef = (
        np.array([[1, 0.8, 0.3], [0.8, 2, -0.5], [0.3, -0.5, 1]]),
        np.dstack([COEF.mT, COEF.mT])[..., :3].mT,
    )
    scale = np.outer([0.1, 0.3, 1], [1, 2, 0.5, 1, 3]) * (1 if is_separable else 1 + np.eye(3, 5))
    formula = ph.Formula(INPUTS, dist.Normal(torch.tensor(0.5).double(), torch.tensor(scale)))
    model, columns = ph.HMM(2, PI, A, ph.MultivariateNormal(formula, [covariance, 2 * covariance])), list("uvw")
    frame = simulated(model, {"loc_coef": coef}, columns, 150).dropna()
    own, data = frame[frame.state == 0], ph.Sequences(frame, columns=columns, labels="state")
    x, precision = np.column_stack([np.ones(len(own)), own[list("abcd")]]), np.linalg.inv(covariance)
    spread = np.linalg.inv(np.kron(precision, x.T @ x) + np.diag(scale.ravel() ** -2))
    mean = spread @ ((precision @ own[columns].to_numpy().T @ x).ravel() + 0.5 / scale.ravel() ** 2)
    assert_allclose(ph.fit(model, data).params["loc_coef"][0].ravel(), mean, atol=1e-8)
    draws = ph.sample_posterior(model, data, seed=0).posterior["loc_coef"][:, :, 0].to_numpy().reshape(-1, 15)
    whitened = (draws - mean) @ np.linalg.cholesky(np.linalg.inv(spread))
    assert np.abs(whitened.mean(0)).max() < 0.08 and np.abs(np.cov(whitened.T) - np.eye(15)).max() < 0.15


@pytest.mark.skipif("PPL_HMM_DATA" not in os.environ, reason="needs the data sets")
def test_a_switching_vector_autoregression_reaches_dynamaxs_optimum():
    """dynamax's start is that of the first row that it scores, so the row before is only a covariate here."""
    folder, columns = Path(os.environ["PPL_HMM_DATA"], "us_macro"), ["realgdp", "realcons", "realinv"]
    frame = pd.read_csv(folder / "us_macro.csv")[columns]
    frame = frame.join(frame.shift().add_prefix("last_")).iloc[1:]
    model = ph.HMM(2, [0.5, 0.5], emission=ph.MultivariateNormal(ph.Formula(" + ".join(frame.columns[3:]))))
    fit = ph.fit(model, ph.Sequences(frame, columns=columns), method="mle", seed=0)
    assert fit.log_likelihood == pytest.approx(-763.477473, abs=1e-5)
