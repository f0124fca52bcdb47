"""Programs that have no factor graph of a usable size get an error, never a wrong answer."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_hmm.graphs import FactorGraph

A = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.1, 0.15, 0.75]])


def site_in_one_branch():
    if pyro.sample("a", dist.Bernoulli(0.5)):
        pyro.sample("b", dist.Bernoulli(0.5))


def support_depends_on_a_parent():
    pyro.sample("b", dist.Binomial(1 + pyro.sample("a", dist.Bernoulli(0.5)), 0.5))


def long_chain_through_python():
    z = 0
    for t in range(100):
        z = pyro.sample(f"z{t}", dist.Categorical(A[z])).item()


def mixes_a_plate():
    with pyro.plate("items", 3):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(x.flip(0), 1), obs=torch.ones(3))


def draws_outside_pyro():
    pyro.sample("x", dist.Bernoulli(torch.rand(())))


def reads_a_large_plate_from_outside():
    with pyro.plate("items", 50):
        x = pyro.sample("x", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(x.sum(), 1), obs=torch.tensor(20.0))


def a_huge_plate():
    with pyro.plate("items", 2_000_001):
        pyro.sample("x", dist.Bernoulli(0.5))


def wide_factors_in_a_plate():
    with pyro.plate("items", 1000):
        pyro.sample("y", dist.Poisson(1.0 + sum(pyro.sample(f"x{n}", dist.Bernoulli(0.5)) for n in range(19))), obs=0.0)


def site_at_one_pair_of_states():
    first = pyro.sample("a", dist.Categorical(torch.ones(9)))
    if pyro.sample("b", dist.Categorical(logits=first * torch.arange(9.0))) + 9 * first == 67:
        pyro.factor("rare", torch.tensor(1.0))


def subsamples():
    with pyro.plate("items", 10, subsample_size=2):
        pyro.sample("x", dist.Bernoulli(0.5))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: pyro.sample("bias", dist.Beta(2.0, 5.0)), "'bias' is Beta, which is continuous.*params="),
        (lambda: pyro.sample("n", dist.Poisson(1.0)), "'n' is Poisson.*no finite list"),
        (site_in_one_branch, "'b' exists.*only for some values"),
        (support_depends_on_a_parent, "'b' exists, or has its shape or support"),
        (long_chain_through_python, r"'z12' involves 13 hidden variables.*z\.item\(\)"),
        (mixes_a_plate, r"'y\[0\]' depends on more than"),
        (draws_outside_pyro, "'x' scored the same values differently"),
        (reads_a_large_plate_from_outside, "'y' involves 50 hidden variables.*outside a plate"),
        (a_huge_plate, "'x' and the others have 2,000,001 elements"),
        (wide_factors_in_a_plate, "'y' involves 19 hidden variables.*more than 100,000,000 times"),
        (lambda: pyro.sample("n", dist.Binomial(10**12, 0.5)), "'n' has too many values"),
        (lambda: pyro.sample("n", dist.OneHotCategorical(torch.ones(10**6))), "'n' has too many values"),
        (site_at_one_pair_of_states, "'rare' exists"),
        (subsamples, "'items' draws a random subsample"),
        (lambda: [pyro.sample("x", dist.Bernoulli(0.5)) for _ in range(2)], "two sites named 'x'"),
        (lambda: pyro.sample("y", dist.Categorical(A[0]), obs=torch.tensor(3)), "Site 'y'.*support"),
        (lambda: pyro.sample("y", dist.Normal(0, 1), obs=math.nan), "'y'.*NaN.*poutine.mask"),
        (lambda: pyro.factor("odd", torch.tensor(math.inf)), "'odd'.*is inf"),
    ],
)
def test_what_cannot_be_answered_is_refused(program, message):
    with pytest.raises(ValueError, match=message):
        FactorGraph.from_program(program)


@pytest.mark.parametrize("observed", [None, torch.tensor(0)])
def test_invalid_parameters_are_refused_with_or_without_hidden_sites(observed):
    with pytest.raises(ValueError, match="Simplex"):
        FactorGraph.from_program(lambda: pyro.sample("x", dist.Categorical(torch.tensor([-1.0, 2.0])), obs=observed))


def test_a_variable_with_too_many_states_is_refused():
    with pytest.raises(ValueError, match="at most 1,048,576 states"):
        FactorGraph({"x": 10**12}, {})
