"""Programs with a `pyro.markov` loop and no `hidden_chain`, through `fit` and `sample_posterior`."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine

import ppl_hmm as ph
from ppl_hmm.graphs.adapter import WithChain
from ppl_hmm.inference.density import Density
from tests.graphs import markov_programs as programs
from tests.graphs.markov_programs import PARALLEL, tensor

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning")

SEEN = torch.tensor([0, 0, 1, 0, 2, 2, 1, 2, 2, 0])
SAME_AS_AN_HMM = ph.HMM(
    2,
    dist.Dirichlet(torch.ones(2)),
    dist.Dirichlet(tensor([[4, 1], [1, 4]])),
    ph.Categorical(dist.Dirichlet(tensor([[4, 2, 1], [1, 2, 4]]))),
)


def test_the_posterior_means_are_the_exact_ones():
    result = ph.sample_posterior(programs.with_priors, SEEN, seed=0, progress=False)
    assert set(result.posterior.data_vars) == {"pi", "A", "B"}
    exact = {
        "pi": [0.618252, 0.381748],
        "A": [[0.756190, 0.243810], [0.182844, 0.817156]],
        "B": [[0.608791, 0.254307, 0.136902], [0.161842, 0.248653, 0.589505]],
    }
    means, errors = result.posterior.mean(("chain", "draw")), az.mcse(result)
    for name, values in exact.items():
        assert (np.abs(means[name].values - values) < 4 * errors[name].values).all()
    assert abs(means["pi"][0] - 0.5) > 4 * errors["pi"][0]  # precise enough to tell from the prior

    few = result.isel(draw=slice(3))
    assert_allclose(ph.smooth(programs.with_priors, SEEN, few).probs, ph.smooth(SAME_AS_AN_HMM, SEEN, few).probs)


def test_a_fit_finds_the_mode_that_em_does_and_serves_new_data():
    rolls = torch.cat([SEEN, SEEN.flip(0)])
    fit, by_em = ph.fit(programs.with_priors, rolls, seed=0), ph.fit(SAME_AS_AN_HMM, rolls, seed=0, tol=1e-10)
    for name in ("A", "B"):
        assert_allclose(fit.params[name], by_em.params[name], atol=2e-3)
    assert fit.log_likelihood == pytest.approx(ph.log_likelihood(programs.with_priors, rolls, fit))
    assert fit.observations == len(rolls)
    assert_allclose(ph.smooth(fit.model, SEEN[:4]).probs, ph.smooth(by_em.model, SEEN[:4]).probs, atol=2e-3)


def test_a_pyro_param_is_fitted_and_the_store_left_alone():
    counts = tensor([1, 0, 2, 1, 21, 19, 20, 1])
    assert_allclose(ph.fit(programs.with_params, counts, seed=0).params["rate"], [1, 20], atol=1e-3)
    assert "rate" not in pyro.get_param_store()


def test_padded_sequences_in_a_plate_and_states_in_order_of_mean():
    def program(data):
        levels, lengths = data
        A = pyro.sample("A", dist.Dirichlet(torch.full((2, 2), 2.0)).to_event(1))
        loc = pyro.sample("loc", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        probs = torch.full((2,), 0.5)
        with pyro.plate("sequences", len(levels)):
            for t in pyro.markov(range(levels.shape[1])):
                with poutine.mask(mask=t < lengths):
                    x = pyro.sample(f"x_{t}", dist.Categorical(probs), infer=PARALLEL)
                    pyro.sample(f"y_{t}", dist.Normal(loc[x], 1.0), obs=levels[:, t])
                probs = A[x]

    levels, lengths = tensor([[-3, -2, -3, -4, 5], [4, -3, -2, 99, 99], [-3, 6, 99, 99, 99]]), torch.tensor([5, 3, 2])
    emission = ph.Normal(dist.Normal(0.0, 10.0), [1, 1])
    model = ph.HMM(2, [0.5, 0.5], dist.Dirichlet(torch.full((2,), 2.0)), emission)
    by_em = ph.fit(model, ph.Sequences(levels, lengths=lengths), seed=0)
    fit = ph.fit(program, (levels, lengths), seed=0)
    for name in ("A", "loc"):
        assert_allclose(fit.params[name], by_em.params[name], atol=2e-3)


def test_a_branch_on_an_unknown_may_change_the_structure():
    def program(flips):
        p, states = pyro.sample("p", dist.Uniform(0.0, 1.0)), [0, 0]
        for t in pyro.markov(range(len(flips)), history=2):
            states.append(pyro.sample(f"z_{t}", dist.Bernoulli(0.1 + 0.8 * states[-2 if p > 0.7 else -1])))
            pyro.sample(f"flip_{t}", dist.Bernoulli(0.05 + 0.9 * p * states[-1]), obs=flips[t])

    flips = tensor([0, 1, 0, 1, 0, 1])
    with pytest.warns(ph.SlowProgramWarning):
        evaluate = Density(WithChain(program), flips, "mle").new_evaluator()
    for p in (0.5, 0.9):
        exact, beside = (ph.log_likelihood(program, flips, {"p": each}) for each in (p, p + 1e-7))
        value, slope = evaluate(np.log([p / (1 - p)]))
        assert value == pytest.approx(exact)
        assert slope[0] == pytest.approx((beside - exact) / 1e-7 * p * (1 - p), rel=1e-4)


def test_a_branch_on_the_weights_of_a_module_may_change_the_structure():
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(net.weight, -1.0)

    def program(flips):
        weight, states = pyro.module("net", net)(torch.ones(1))[0], [0, 0]
        for t in pyro.markov(range(len(flips)), history=2):
            states.append(pyro.sample(f"z_{t}", dist.Bernoulli(0.1 + 0.8 * states[-2 if weight > 0 else -1])))
            pyro.sample(f"flip_{t}", dist.Bernoulli(0.05 + 0.9 * weight.sigmoid() * states[-1]), obs=flips[t])

    flips = tensor([0, 1, 0, 1, 0, 1])
    with pytest.warns(ph.SlowProgramWarning):
        evaluate = Density(WithChain(program), flips, "mle").new_evaluator()
    for weight in (-1.0, 2.0):
        found = evaluate(np.array([weight]))[0]
        torch.nn.init.constant_(net.weight, weight)
        assert found == pytest.approx(ph.FactorGraph.from_program(program, flips).sum_product().log_evidence)
