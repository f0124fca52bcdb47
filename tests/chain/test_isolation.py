"""What a verb's run of a program may skip, and what it must not."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.distribution import COERCIONS

import ppl_hmm as ph
from tests.support.pyro_reference import PI, A, B, forward_in_logs, tensor


def test_an_argument_that_turns_invalid_is_refused_however_often_it_passed():
    spread = tensor([1.0, 2.0])

    def program(y):
        ph.hidden_chain("z", PI, A, dist.Normal(pyro.sample("loc", dist.Normal(0.0, spread).to_event(1)), 1.0), obs=y)

    first, again = (ph.log_likelihood(program, [0.5], {"loc": [0, 1]}) for _ in range(2))
    assert first == again
    spread.numpy()[1] = -2
    with pyro.validation_enabled(False):
        ph.log_likelihood(program, [0.5], {"loc": [0, 1]})
    with pytest.raises(ValueError, match="Expected parameter scale"):
        ph.log_likelihood(program, [0.5], {"loc": [0, 1]})
    assert not COERCIONS


def test_a_distribution_that_is_built_again_still_checks_its_values():
    def program(count):
        pyro.sample("count", dist.Poisson(3.0), obs=tensor(count))
        ph.hidden_chain("z", PI, A, dist.Categorical(B), obs=[0])

    ph.log_likelihood(program, 2)
    with pytest.raises(ValueError, match="within the support"):
        ph.log_likelihood(program, -2)


def test_a_chain_keeps_the_moves_that_it_was_declared_with():
    def program(y):
        moves = A.clone()
        ph.hidden_chain("z", PI, moves, dist.Categorical(B), obs=y)
        moves.fill_(0.5)

    assert ph.log_likelihood(program, [0, 2, 1]) == pytest.approx(forward_in_logs(PI, A, B.log().T[[0, 2, 1]]).item())


def test_a_program_cannot_change_the_values_that_it_is_given():
    def program(y):
        ph.hidden_chain("z", PI, A, dist.Poisson(pyro.sample("rate", dist.Gamma(PI, 1.0).to_event(1)).add_(1)), obs=y)

    ph.log_likelihood(program, [1, 2], {"rate": (rate := np.array([1.0, 5.0]))})
    assert rate.tolist() == [1, 5]


def test_float32_arguments_are_widened():
    narrow = torch.tensor([[0.1, 0.2, 0.3], [0.7, 0.1, 0.1]], dtype=torch.float32)
    logs = (narrow.double() / narrow.double().sum(1, keepdim=True)).log()
    found = ph.log_likelihood(lambda y: ph.hidden_chain("z", PI, A, dist.Categorical(narrow), obs=y), [0, 2, 1])
    assert found == pytest.approx(forward_in_logs(PI, A, logs.T[[0, 2, 1]]).item(), abs=1e-13)
