"""Distributions, transforms and whole programs, against eager Pyro."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import constraints, transforms

from tests.tape.programs import assert_matches_torch, flatten

# Each takes three real vectors and three positive ones, all of length 3.
FAMILIES = {
    "Normal": lambda r, p: dist.Normal(r[0], p[0]),
    "HalfNormal": lambda r, p: dist.HalfNormal(p[0]),
    "LogNormal": lambda r, p: dist.LogNormal(r[0], p[0]),
    "Cauchy": lambda r, p: dist.Cauchy(r[0], p[0]),
    "HalfCauchy": lambda r, p: dist.HalfCauchy(p[0]),
    "StudentT": lambda r, p: dist.StudentT(p[1], r[0], p[0]),
    "Laplace": lambda r, p: dist.Laplace(r[0], p[0]),
    "Logistic": lambda r, p: dist.Logistic(r[0], p[0]),
    "Gumbel": lambda r, p: dist.Gumbel(r[0], p[0]),
    "Uniform": lambda r, p: dist.Uniform(-3 - p[0], 3 + p[1]),
    "Exponential": lambda r, p: dist.Exponential(p[0]),
    "Gamma": lambda r, p: dist.Gamma(p[0], p[1]),
    "InverseGamma": lambda r, p: dist.InverseGamma(p[0], p[1]),
    "Chi2": lambda r, p: dist.Chi2(p[0]),
    "Weibull": lambda r, p: dist.Weibull(p[0], p[1]),
    "Pareto": lambda r, p: dist.Pareto(p[0] / (1 + p[0]), p[1]),
    "Beta": lambda r, p: dist.Beta(p[0], p[1]),
    "Dirichlet": lambda r, p: dist.Dirichlet(p),
    "Categorical by probs": lambda r, p: dist.Categorical(p),
    "Categorical by logits": lambda r, p: dist.Categorical(logits=r),
    "OrderedLogistic": lambda r, p: dist.OrderedLogistic(r[0], p[0].cumsum(0)),
    "Bernoulli by probs": lambda r, p: dist.Bernoulli(r[0].sigmoid()),
    "Bernoulli by logits": lambda r, p: dist.Bernoulli(logits=r[0]),
    "Binomial": lambda r, p: dist.Binomial(7, r[0].sigmoid()),
    "BetaBinomial": lambda r, p: dist.BetaBinomial(p[0], p[1], 7),
    "Geometric": lambda r, p: dist.Geometric(r[0].sigmoid()),
    "Poisson": lambda r, p: dist.Poisson(p[0]),
    "NegativeBinomial": lambda r, p: dist.NegativeBinomial(p[0], logits=r[0]),
    "GammaPoisson": lambda r, p: dist.GammaPoisson(p[0], p[1]),
    "ZeroInflatedPoisson": lambda r, p: dist.ZeroInflatedPoisson(p[0], gate=r[0].sigmoid()),
    "ZeroInflatedNegativeBinomial": lambda r, p: dist.ZeroInflatedNegativeBinomial(p[0], logits=r[0], gate_logits=r[1]),
    "Multinomial": lambda r, p: dist.Multinomial(5, p),
    "DirichletMultinomial": lambda r, p: dist.DirichletMultinomial(p, 5),
    "VonMises": lambda r, p: dist.VonMises(r[0], 3 * p[0]),
    "MultivariateNormal by scale": lambda r, p: dist.MultivariateNormal(r, scale_tril=r.tril(-1) + p[0].diag()),
    "MultivariateNormal by covariance": lambda r, p: dist.MultivariateNormal(r[0], r @ r.T + p.diag_embed()),
    "MultivariateNormal by precision": lambda r, p: dist.MultivariateNormal(r[0], None, r @ r.T + p[0].diag()),
    "LowRankMultivariateNormal": lambda r, p: dist.LowRankMultivariateNormal(r[0], r[:, 1:], p[0]),
    "MultivariateStudentT": lambda r, p: dist.MultivariateStudentT(p[1, 0], r[0], r.tril(-1) + p[0].diag()),
    "LKJCholesky": lambda r, p: dist.LKJCholesky(3, p[0, 0]),
    "MixtureSameFamily": lambda r, p: dist.MixtureSameFamily(dist.Categorical(p[1]), dist.Normal(r[0], p[0])),
    "TransformedDistribution": lambda r, p: dist.TransformedDistribution(
        dist.Normal(r[0], p[0]), [transforms.AffineTransform(r[1], p[1]), transforms.SoftplusTransform()]
    ),
}
SUPPORTS = {
    "simplex": (constraints.simplex, (4,)),
    "ordered_vector": (constraints.ordered_vector, (5,)),
    "positive_ordered_vector": (constraints.positive_ordered_vector, (3,)),
    "interval": (constraints.interval(-1.0, 3.0), ()),
    "less_than": (constraints.less_than(2.0), ()),
    "softplus_positive": (constraints.softplus_positive, ()),
    "corr_cholesky": (constraints.corr_cholesky, (4, 4)),
    "corr_matrix": (constraints.corr_matrix, (3, 3)),
}


def simulate(family, count):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return family(torch.zeros(3, 3), torch.ones(3, 3)).sample([count])


def is_continuous(family):
    return not family(torch.zeros(3, 3), torch.ones(3, 3)).support.is_discrete


@pytest.mark.parametrize("name", FAMILIES)
def test_family_as_likelihood_and_as_prior(name):
    family = FAMILIES[name]
    data = simulate(family, 21)
    data = data + 1 if name == "Pareto" else data.clamp(-3, 3) if name == "Uniform" else data
    has_bijection = is_continuous(family) and name != "MixtureSameFamily"

    def program():
        real = pyro.sample("real", dist.Normal(torch.zeros(3, 3), 1.0).to_event())
        positive = pyro.sample("positive", dist.LogNormal(torch.zeros(3, 3), 1.0).to_event())
        distribution = family(real, positive).to_event()
        with pyro.plate("rows", len(data)):
            pyro.sample("y", distribution, obs=data)
        if has_bijection:
            pyro.sample("latent", distribution)

    assert_matches_torch(*flatten(program))


@pytest.mark.parametrize("name", SUPPORTS)
def test_support_of_an_improper_prior(name):
    support, event_shape = SUPPORTS[name]

    def program():
        value = pyro.sample("value", dist.ImproperUniform(support, (2,), event_shape).to_event())
        pyro.factor("tilt", value.sin().sum())

    assert_matches_torch(*flatten(program))


def test_lower_cholesky_and_rounded_measurements():
    def function(x):
        factor = torch.distributions.transform_to(constraints.lower_cholesky)(x.reshape(3, 3))
        normal, y = dist.Normal(factor[1, 0], 1 + factor.diagonal()), torch.arange(-2.0, 3.0)[:, None]
        return (normal.cdf(y + 0.5) - normal.cdf(y - 0.5)).log().sum()

    assert_matches_torch(function, 9)


LINKS = [torch.tanh, torch.sin, lambda v: v.softmax(-1), lambda v: v.cumsum(-1) / 3, lambda v: v.flip(0), lambda v: v]
VECTOR_FAMILIES = ["Normal", "StudentT", "Gamma", "Beta", "Poisson", "Binomial", "Categorical by logits", "VonMises"]
STATEMENTS = st.fixed_dictionaries(
    {
        "family": st.sampled_from(VECTOR_FAMILIES).map(FAMILIES.get),
        "links": st.tuples(st.sampled_from(LINKS), st.sampled_from(LINKS)),
        "parents": st.tuples(st.integers(0, 9), st.integers(0, 9)),
        "rows": st.sampled_from([1, 2, 7, 8, 9, 40]),
        "observed": st.booleans(),
        "mask_every": st.sampled_from([1, 2, 5]),
        "scale": st.sampled_from([1.0, 0.5]),
    }
)


@settings(deadline=None, derandomize=True, database=None, max_examples=40)
@given(st.lists(STATEMENTS, min_size=1, max_size=4))
def test_random_program(statements):
    data = [simulate(statement["family"], statement["rows"]) for statement in statements]

    def program():
        values = [pyro.sample("root", dist.Normal(torch.zeros(3, 3), 1.0).to_event())]
        for i, statement in enumerate(statements):
            family, rows = statement["family"], torch.arange(statement["rows"])
            real, free = (link(values[j % len(values)]) for link, j in zip(statement["links"], statement["parents"]))
            observed = statement["observed"] or not is_continuous(family)
            mask = rows % statement["mask_every"] == 0
            with (
                pyro.plate(f"rows{i}", len(rows)),
                pyro.poutine.mask(mask=mask),
                pyro.poutine.scale(scale=statement["scale"]),
            ):
                value = pyro.sample(
                    f"v{i}", family(real, free.tanh().exp()).to_event(), obs=data[i] if observed else None
                )
            summary = value[torch.arange(3) % len(rows)] + value.double().mean(0)
            values.append(pyro.deterministic(f"d{i}", summary.tanh() * real))

    assert_matches_torch(*flatten(program))
