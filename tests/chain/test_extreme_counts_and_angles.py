"""Multinomial densities at huge counts, the slope of xlogy at zero, and von Mises draws at any concentration."""

import math

import mpmath as mp
import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from ppl_hmm.chain.running import exact_log_prob, unvalidated
from ppl_hmm.tape import compile_density


def log_orders(counts):
    return mp.loggamma(sum(counts) + 1) - sum(mp.loggamma(count + 1) for count in counts)


def multinomial(counts, weights):
    return log_orders(counts) + sum(count * mp.log(weight / sum(weights)) for count, weight in zip(counts, weights))


def dirichlet_multinomial(counts, shapes):
    each = sum(mp.loggamma(shape + count) - mp.loggamma(shape) for count, shape in zip(counts, shapes))
    return log_orders(counts) + each - mp.loggamma(sum(shapes) + sum(counts)) + mp.loggamma(sum(shapes))


FAMILIES = {
    "probs": (lambda n, x: dist.Multinomial(n, x), multinomial),
    "logits": (lambda n, x: dist.Multinomial(n, logits=x.log()), multinomial),
    "DirichletMultinomial": (lambda n, x: dist.DirichletMultinomial(x, n), dirichlet_multinomial),
    "BetaBinomial": (lambda n, x: dist.BetaBinomial(x[0], x[1], n), dirichlet_multinomial),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("counts", "parameters"),
    [
        ([3e9 + 4e4, 7e9], [3, 7]),
        ([3e9 + 4e4, 7e9], [3e9, 7e9]),
        ([3e14 + 2e7, 7e14], [3e17, 7e17]),
        ([3e14 + 2e7, 7e14], [3e9, 7e9]),
        ([1e12, 0], [1e12, 2]),
        ([1e12, 3], [1, 1e-12]),
        ([2e12, 0, 5e12 + 1e6], [2e12, 0.5, 5e12]),
    ],
)
def test_huge_counts_keep_their_digits(name, counts, parameters):
    family, formula = FAMILIES[name]
    if name == "BetaBinomial":
        counts, parameters = counts[:2], parameters[:2]
    value, point = torch.tensor(counts, dtype=torch.float64), np.array(parameters, float)

    @unvalidated()
    def density(x):
        return exact_log_prob(family(int(sum(counts)), x), value[0] if name == "BetaBinomial" else value)

    with mp.workdps(80):
        whole, exact, step = list(map(mp.mpf, counts)), list(map(mp.mpf, parameters)), mp.mpf(10) ** -30
        expected = formula(whole, exact)
        nudged = [[x * (1 + step * (i == j)) for j, x in enumerate(exact)] for i in range(len(exact))]
        slopes = [float((formula(whole, moved) - expected) / step) for moved in nudged]  # in the parameters' logs
    eager = density(leaf := torch.tensor(point, requires_grad=True))
    compiled = compile_density(density, np.ones(len(point))).new_evaluator()(point)
    for found, gradient in [(eager.item(), torch.autograd.grad(eager, leaf)[0].numpy()), compiled]:
        assert found == pytest.approx(float(expected), abs=1e-7)
        assert_allclose(gradient * point, slopes, rtol=1e-6, atol=1e-7)


def test_a_model_scores_huge_multinomial_counts():
    counts, probs = [2 * 10**12, 10**12 + 10**6, 5 * 10**12], [0.25, 0.125, 0.625]
    with mp.workdps(80):
        expected = float(multinomial(list(map(mp.mpf, counts)), list(map(mp.mpf, probs))))
    model = ph.HMM(1, [1], [[1]], ph.Emission(dist.Multinomial, probs=[probs]))
    assert ph.log_likelihood(model, np.array([counts])) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("function", "edge"), [(torch.xlogy, 0.0), (torch.special.xlog1py, -1.0)])
def test_zero_times_a_log_has_that_log_as_its_slope(function, edge):
    evaluate = compile_density(lambda x: function(x[0], x[1]), [1.0, 5.0]).new_evaluator()
    for y, slope in [(edge + 3, math.log(3)), (edge, 0), (math.inf, 0)]:
        value, gradient = evaluate(np.array([0, y]))
        assert (value, *gradient) == pytest.approx((0, slope, 0))


@pytest.mark.parametrize("concentration", [1e-320, 1e-12, 2.0, 1e9, 1e17, 1e22])
def test_von_mises_draws_end_and_have_the_right_spread(concentration):
    def program(y):
        kappa = torch.tensor([concentration], dtype=torch.float64)
        ph.hidden_chain("z", [1.0], [[1.0]], dist.VonMises(torch.ones(1), kappa), obs=y)

    models = [program]
    if concentration > 1e-150:  # the least that a family takes
        models.append(ph.HMM(1, [1], [[1]], ph.Emission(dist.VonMises, loc=[1], concentration=[concentration])))
    exact = stats.norm(0, concentration**-0.5) if concentration > 1e6 else stats.vonmises(max(concentration, 1e-12))
    for model in models:
        for angles in (
            ph.simulate(model, 2000, seed=0).observations,
            ph.forecast(model, [1.0] * 3, steps=1, draws=2000, seed=0).observations,
        ):
            turned = np.angle(np.exp(1j * (np.ravel(angles) - 1)))
            assert stats.kstest(turned, exact.cdf).pvalue > 1e-3 > stats.kstest(0.7 * turned, exact.cdf).pvalue


def test_a_von_mises_draw_at_no_concentration_ends_and_torch_is_left_as_it_was():
    def program(y):
        ph.hidden_chain("z", [1.0], [[1.0]], dist.VonMises(0.0, torch.tensor([math.nan]), validate_args=False), obs=y)

    before = vars(torch.distributions.VonMises)["sample"]
    assert np.isnan(ph.simulate(program, 3, seed=0).observations).all()
    assert vars(torch.distributions.VonMises)["sample"] is before
