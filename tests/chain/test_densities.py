"""Densities and their gradients at extreme parameters, against the textbook formulas in 80 digits."""

import math

import mpmath as mp
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from mpmath import exp, log, log1p, loggamma
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from ppl_hmm.chain.running import bounded_log_prob, exact_log_prob
from ppl_hmm.tape import compile_density


@pytest.fixture(autouse=True)
def double_precision_without_validation():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with pyro.validation_enabled(False), mp.workdps(80):
        yield
    torch.set_default_dtype(previous)


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def student(square, df, size=1):
    constant = loggamma((df + size) / 2) - loggamma(df / 2) - size * log(df * mp.pi) / 2
    return constant - (df + size) / 2 * log1p(square / df)


def gamma(x, shape, rate):
    return shape * log(rate) + (shape - 1) * log(x) - rate * x - loggamma(shape)


def beta(x, a, b):
    return (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b)


def binomial(wins, losses, odds):
    orders = loggamma(wins + losses + 1) - loggamma(wins + 1) - loggamma(losses + 1)
    return orders - wins * log1p(1 / odds) - losses * log1p(odds)


def negative_binomial(count, size, odds):
    return binomial(count, size - 1, odds) - log1p(odds)


def beta_binomial(count, a, b):
    return log(mp.binomial(20, count)) + log_beta(a + count, b + 20 - count) - log_beta(a, b)


# The distribution, its formula, and points (value, *parameters), of which the first is ordinary.
CASES = {
    "StudentT": (
        lambda df, scale: dist.StudentT(df, 0.0, scale),
        lambda x, df, scale: student((x / scale) ** 2, df) - log(scale),
        [(1, 4, 2), (1, 1e-12, 2), (3, 199.5, 1), (3, 201, 1), (3, 1e15, 2), (1e6, 1e30, 1e-12)],
    ),
    "folded StudentT": (
        lambda df: dist.FoldedDistribution(dist.StudentT(df, 0.0, 1.0)),
        lambda x, df: student(x**2, df) + log(2),
        [(1, 4), (2, 1e17)],
    ),
    "mixed StudentT": (
        lambda df: dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.StudentT(df, torch.arange(2.0), 1.0)),
        lambda x, df: log((exp(student(x**2, df)) + exp(student((x - 1) ** 2, df))) / 2),
        [(1, 4), (2, 1e17)],
    ),
    "MultivariateStudentT": (
        lambda df: dist.MultivariateStudentT(df, torch.zeros(3), 2 * torch.eye(3)),
        lambda x, df: student(3 * x**2 / 4, df, 3) - log(8),
        [(1, 4), (1, 1e-12), (2, 1e17)],
    ),
    "Gamma": (dist.Gamma, gamma, [(1, 2, 3), (2, 1, 3), (1e-307, 1e-12, 1e-20), (1, 101, 90), (1e-200, 1e17, 3)]),
    "Gamma by mean and sd": (
        lambda mean, sd: dist.Gamma((mean / sd) ** 2, mean / sd**2),
        lambda x, mean, sd: gamma(x, (mean / sd) ** 2, mean / sd**2),
        [(1, 2, 3), (3.000002, 3, 1e-6), (3 + 2e-7, 3, 1e-7), (1, 3, 1e6)],
    ),
    "Chi2": (dist.Chi2, lambda x, df: gamma(x, df / 2, mp.mpf(0.5)), [(1, 3), (1e15 + 1e8, 1e15)]),
    "InverseGamma": (
        dist.InverseGamma,
        lambda x, shape, rate: gamma(1 / x, shape, rate) - 2 * log(x),
        [(1, 2, 3), (2 + 4e-7, 1e14, 2e14)],
    ),
    "Beta": (
        dist.Beta,
        beta,
        [(0.3, 2, 3), (0.3, 1, 1), (0.3, 1e-12, 1e-12), (0.25 + 2e-8, 1e14, 3e14), (1e-17, 2, 1e17)],
    ),
    "Dirichlet": (
        lambda a, b: dist.Dirichlet(torch.stack([a, b])),
        beta,
        [(0.25, 2, 3), (0.25 + 2**-25, 1e14, 3e14)],
    ),
    "FisherSnedecor": (
        dist.FisherSnedecor,
        lambda x, m, n: beta(m * x / (m * x + n), m / 2, n / 2) + log(m * n / (m * x + n) ** 2),
        [(1.5, 3, 4), (1.5, 3, 1e17), (1.5, 1e17, 3), (1 + 2e-7, 1e14, 1e14), (2, 1e-12, 1)],
    ),
    "NegativeBinomial by mean": (
        lambda size, mean: dist.NegativeBinomial(size, logits=mean.log() - size.log()),
        lambda count, size, mean: negative_binomial(count, size, mean / size),
        [(2, 3, 4), (0, 1e-12, 4), (5, 1e-12, 4), (0, 1e17, 4), (7, 1e17, 4), (7, 1e30, 4), (1e12 + 1e6, 1e15, 1e12)],
    ),
    "NegativeBinomial by probs": (
        dist.NegativeBinomial,
        lambda count, size, p: negative_binomial(count, size, p / (1 - p)),
        [(2, 3, 0.4), (5, 1e17, 3e-17)],
    ),
    "GammaPoisson": (
        dist.GammaPoisson,
        lambda count, shape, rate: negative_binomial(count, shape, 1 / rate),
        [(2, 3, 4), (5, 3e17, 1e17), (1e12, 2, 1e-12)],
    ),
    "ZeroInflatedNegativeBinomial": (
        lambda size, odds: dist.ZeroInflatedNegativeBinomial(size, logits=(3 / size).log(), gate_logits=odds.log()),
        lambda count, size, odds: log(
            (odds * (count == 0) + exp(negative_binomial(count, size, 3 / size))) / (1 + odds)
        ),
        [(0, 3, 0.5), (0, 1e17, 1e-12), (4, 1e17, 1e17)],
    ),
    "Poisson": (
        dist.Poisson,
        lambda count, rate: count * log(rate) - rate - loggamma(count + 1),
        [(2, 3), (0, 1e17), (3, 1e-12), (101, 90), (1e15 + 3e7, 1e15)],
    ),
    "Binomial by probs": (
        lambda p: dist.Binomial(1e15, p),
        lambda count, p: binomial(count, 10**15 - count, p / (1 - p)),
        [(1e14, 0.3), (3e14 + 2e7, 0.3), (0, 1e-17), (2, 1e-15)],
    ),
    "Binomial by logits": (
        lambda logit: dist.Binomial(1e12, logits=logit),
        lambda count, logit: binomial(count, 10**12 - count, exp(logit)),
        [(1e11, 0.3), (1e12 - 1, 28), (1e12, 800), (1, -800), (1, -1e17)],
    ),
    "BetaBinomial": (
        lambda a, b: dist.BetaBinomial(a, b, 20),
        beta_binomial,
        [(7, 2, 3), (7, 1e17, 2e17), (20, 1e17, 2), (0, 1e-12, 1e-12)],
    ),
    "DirichletMultinomial": (
        lambda a, b: dist.DirichletMultinomial(torch.stack([a, b]), 20),
        beta_binomial,
        [(7, 2, 3), (7, 1e17, 2e17)],
    ),
    "Bernoulli": (
        lambda logit: dist.Bernoulli(logits=logit),
        lambda x, logit: binomial(x, 1 - x, exp(logit)),
        [(1, 0.3), (0, 800), (1, 1e17)],
    ),
    "Geometric": (dist.Geometric, lambda count, p: log(p) + count * log1p(-p), [(2, 0.3), (1e17, 1e-17), (0, 1e-30)]),
    "VonMises": (
        dist.VonMises,
        lambda x, loc, kappa: kappa * mp.cos(x - loc) - log(2 * mp.pi * mp.besseli(0, kappa)),
        [(1, 2, 3), (1, 2, 1e-12), (1, 2, 15.9), (1, 2, 16.1), (1, 2, 50), (1 + 3e-9, 1, 1e17)],
    ),
    "Weibull": (
        dist.Weibull,
        lambda x, scale, k: log(k / x) + k * log(x / scale) - (x / scale) ** k,
        [(1, 2, 3), (1, 2, 1e4), (1, 2, 1e17), (1, 2, 1e-12)],
    ),
    "Gumbel": (dist.Gumbel, lambda x, loc, s: (loc - x) / s - exp((loc - x) / s) - log(s), [(1, 2, 3), (3, 2, 1e-12)]),
    "Kumaraswamy": (
        dist.Kumaraswamy,
        lambda x, a, b: log(a * b) + (a - 1) * log(x) + (b - 1) * log1p(-(x**a)),
        [(0.3, 2, 3), (0.3, 1e-17, 3), (0.3, 2, 1e6), (0.3, 32, 1e17)],
    ),
    "SkewLogistic": (
        lambda scale, a: dist.SkewLogistic(0.0, scale, a),
        lambda x, scale, a: log(a / scale) - x / scale - (a + 1) * log1p(exp(-x / scale)),
        [(1, 2, 3), (-1, 1e-15, 1e-15), (40, 1, 1e17)],
    ),
}
VECTORS = {
    "MultivariateStudentT": lambda x: [x, x, x],
    "Dirichlet": lambda x: [x, 1 - x],
    "DirichletMultinomial": lambda x: [x, 20 - x],
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_are_accurate_eagerly_compiled_and_mapped(name):
    family, formula, points = CASES[name]
    points = np.array(points, dtype=float)

    def density(point):
        value = torch.stack(VECTORS[name](point[0])) if name in VECTORS else point[0]
        return exact_log_prob(family(*point[1:]), value)

    evaluate = compile_density(density, points[0]).new_evaluator()
    for point, mapped in zip(points, torch.vmap(density)(torch.tensor(points))):
        exact, step = mp.matrix(point), mp.mpf(10) ** -25
        expected = formula(*exact)
        nudged = [[x * (1 + step * (i == j)) for j, x in enumerate(exact)] for i in range(1, len(point))]
        slopes = [float((formula(*moved) - expected) / step) for moved in nudged]  # in the parameters' logs
        leaf = torch.tensor(point, requires_grad=True)
        eager = density(leaf)
        for value, gradient in [(eager.item(), torch.autograd.grad(eager, leaf)[0].numpy()), evaluate(point)]:
            assert_allclose([value, mapped], float(expected), rtol=1e-12, atol=1e-7, err_msg=str(point))
            assert_allclose((gradient * point)[1:], slopes, rtol=1e-6, atol=1e-7, err_msg=str(point))


def test_the_edges_of_supports_and_of_parameters():
    counts, ends = np.arange(-1.0, 5)[:, None], np.array([[0.0], [1.0]])
    chances, shapes, t = np.array([0, 0.3, 1]), np.array([0.5, 1, 2, 200]), torch.tensor
    for distribution, values, expected in [
        (dist.Poisson(t(chances)), counts, stats.poisson.logpmf(counts, chances)),
        (dist.Bernoulli(t(chances)), counts, stats.bernoulli.logpmf(counts, chances)),
        (dist.Binomial(3, t(chances)), counts, stats.binom.logpmf(counts, 3, chances)),
        (dist.Binomial(0, t(chances)), counts, stats.binom.logpmf(counts, 0, chances)),
        (dist.Binomial(3, logits=t(chances).logit()), counts, stats.binom.logpmf(counts, 3, chances)),
        (dist.Geometric(t([1.0])), counts, np.where(counts == 0, 0, -np.inf)),
        (dist.NegativeBinomial(t([0.0, 2.0]), t([0.3, 0.0])), counts, np.where(counts == [0, 0], 0, -np.inf)),
        (dist.BetaBinomial(t(shapes), 0.5, 3), counts, stats.betabinom.logpmf(counts, 3, shapes, 0.5)),
        (dist.ZeroInflatedPoisson(t([1e3]), gate=t(0.0)), counts, stats.poisson.logpmf(counts, 1e3)),
        (dist.Gamma(t(shapes), 2.0), counts, stats.gamma.logpdf(counts, shapes, scale=0.5)),
        (dist.Beta(t(shapes), 1.0), ends, stats.beta.logpdf(ends, shapes, 1)),
        (dist.StudentT(t([math.inf])), counts, stats.norm.logpdf(counts)),
    ]:
        assert_allclose(bounded_log_prob(distribution, t(values)), expected, atol=1e-11, err_msg=str(distribution))


@pytest.mark.parametrize(
    ("family", "impossible"),
    [
        (lambda x: dist.Gamma(2 * x, x), 0.0),
        (lambda x: dist.Gamma(200 * x, x), 0.0),
        (lambda x: dist.Binomial(3, x / 2), 4.0),
        (lambda x: dist.BetaBinomial(x, x, 3), 9.0),
        (lambda x: dist.Weibull(x, 1e4 * x), 2.0),
        (lambda x: dist.Gumbel(x, x), -1e4),
    ],
)
def test_a_value_that_one_state_cannot_emit_leaves_the_gradient_alone(family, impossible):
    x = torch.tensor(1.0, requires_grad=True)
    total = torch.logaddexp(exact_log_prob(family(x), torch.tensor(impossible)), -x)
    assert (total.item(), torch.autograd.grad(total, x)[0].item()) == (-1, -1)


@pytest.mark.parametrize("name", sorted(CASES.keys() - VECTORS.keys()))
def test_an_expanded_distribution_keeps_its_shape_and_gradient(name):
    family, _, ((value, *parameters), *_) = CASES[name]
    leaf, value = torch.tensor(parameters, dtype=torch.float64, requires_grad=True), torch.tensor(float(value))
    one, many = (exact_log_prob(d, value) for d in (family(*leaf), family(*leaf).expand((2, 3))))
    assert many.shape == (2, 3)
    assert_allclose(torch.autograd.grad(many.mean(), leaf)[0], torch.autograd.grad(one, leaf)[0], atol=1e-12)


def test_a_symmetric_prior_counts_every_category():
    shapes = torch.tensor(2.0).expand(3)
    for distribution, value in [
        (dist.Dirichlet(shapes), [0.2, 0.3, 0.5]),
        (dist.DirichletMultinomial(shapes, 4), [0, 1, 3]),
    ]:
        assert_allclose(exact_log_prob(distribution, torch.tensor(value)), distribution.log_prob(torch.tensor(value)))


def test_a_subclass_keeps_a_density_of_its_own_and_otherwise_inherits_the_stable_one():
    class Renamed(dist.StudentT):
        pass

    class Flat(dist.StudentT):
        def log_prob(self, value):
            return torch.zeros_like(value)

    assert_allclose(exact_log_prob(Renamed(1e17), torch.tensor(1.0)), stats.norm.logpdf(1))
    assert exact_log_prob(Flat(1e17), torch.tensor(1.0)) == 0


@pytest.mark.parametrize("name", ["StudentT", "Gamma", "Beta", "GammaPoisson", "Poisson", "VonMises", "Weibull"])
def test_single_precision_stays_single(name):
    family, formula, (point, *_) = CASES[name]
    value, *parameters = torch.tensor(point, dtype=torch.float32)
    found = exact_log_prob(family(*parameters), value)
    assert found.dtype == torch.float32
    assert_allclose(found, float(formula(*mp.matrix(point))), atol=1e-5)


def test_a_value_is_still_validated():
    with pytest.raises(ValueError, match="support"):
        exact_log_prob(dist.Poisson(2.0, validate_args=True), torch.tensor(0.5))


@pytest.mark.parametrize(
    ("family", "arguments", "limit"),
    [
        (dist.StudentT, {"df": 1e15, "loc": 1.0, "scale": 2.0}, stats.norm(1, 2)),
        (dist.NegativeBinomial, {"total_count": 1e17, "probs": 3e-17}, stats.poisson(3)),
        (dist.GammaPoisson, {"concentration": 3e15, "rate": 1e15}, stats.poisson(3)),
        (dist.BetaBinomial, {"concentration1": 1e16, "concentration0": 3e16, "total_count": 9}, stats.binom(9, 0.25)),
        (dist.Gamma, {"concentration": 1e16, "rate": 1e16}, stats.norm(1, 1e-8)),
        (dist.VonMises, {"loc": 1.0, "concentration": 1e16}, stats.norm(1, 1e-8)),
    ],
)
def test_an_emission_tends_to_its_limit(family, arguments, limit):
    y = limit.rvs(100, random_state=0)
    expected = (limit.logpmf(y) if hasattr(limit, "pmf") else limit.logpdf(y)).sum()
    model = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Emission(family, **arguments))
    assert_allclose(ph.log_likelihood(model, y), expected, atol=1e-6, rtol=0)


def test_a_student_t_fit_to_normal_data_stays_below_the_supremum():
    y = stats.norm.ppf((np.arange(400) + 0.5) / 400)  # tails a little light, so the best df is infinite
    supremum = stats.norm.logpdf(y, y.mean(), y.std()).sum()
    model = ph.HMM(1, emission=ph.Emission(dist.StudentT))
    for init in (None, {"df": [1e14], "loc": [0.1], "scale": [1.2]}):
        fit = ph.fit(model, y, method="mle", init=init, seed=0)
        assert supremum - 0.01 < fit.log_likelihood < supremum + 1e-9
