"""Pyro's own vectorised tools: `Predictive(parallel=True)`, and an ELBO's particles."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, TraceEnum_ELBO

import ppl_hmm as ph

ONE, RAGGED = torch.tensor([0.1, 2.0, 2.5, -0.3]), [torch.tensor([0.1, 2.0, 2.5, -0.3]), torch.tensor([1.0, 3.0])]
DRAWS = {
    "A": torch.tensor([[[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.2, 0.8]], [[0.5, 0.5], [0.9, 0.1]]]),
    "loc": torch.tensor([[0.0, 3.0], [1.0, 2.0], [-1.0, 1.0]]),
}


def program(y):
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    loc = pyro.sample("loc", dist.Normal(torch.zeros(2), 5.0).to_event(1))
    ph.hidden_chain("z", A[..., 0, :], A, dist.Normal(loc, 0.5), obs=y)


@pytest.mark.parametrize("data", [ONE, RAGGED])
@pytest.mark.parametrize(("elbo", "model"), [(Trace_ELBO, ph.marginalize(program)), (TraceEnum_ELBO, program)])
def test_each_particle_has_its_own_likelihood(elbo, model, data):
    def guide(_):
        for name, draws in DRAWS.items():
            pyro.sample(name, dist.Delta(draws[:, None], event_dim=draws.dim() - 1))

    found = -elbo(num_particles=3, vectorize_particles=True, max_plate_nesting=1).loss(model, guide, data)
    each = [ph.log_likelihood(program, data, {name: own[n] for name, own in DRAWS.items()}) for n in range(3)]
    assert found == pytest.approx((sum(each) + dist.Normal(0, 5).log_prob(DRAWS["loc"]).sum().item()) / 3, rel=1e-5)


@pytest.mark.parametrize("data", [ONE, RAGGED])
@pytest.mark.parametrize("model", [program, ph.marginalize(program)])
def test_parallel_draws_follow_their_own_parameters(model, data):
    draws = {"A": torch.eye(2)[torch.tensor([[0, 0], [1, 1], [1, 0]])], "loc": 100 * DRAWS["loc"]}
    with poutine.seed(rng_seed=0):
        together, in_turn = (Predictive(poutine.uncondition(model), draws, parallel=p)(data) for p in (True, False))
    assert together.keys() == in_turn.keys()
    for name, drawn in together.items():
        steps = (..., slice(2)) if name == "z" else ...  # past those lies padding
        assert_allclose(drawn[steps], in_turn[name][steps], atol=0.1 if drawn.dtype == torch.int64 else 5)


def test_draws_from_the_prior_and_an_ambiguous_count():
    assert Predictive(program, num_samples=5, parallel=True)(RAGGED)["z_3"].shape == (5, 2)
    with pytest.raises(ValueError, match="could be the 4 particles"):
        Predictive(program, num_samples=4, parallel=True)(ONE)
