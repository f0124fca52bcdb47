"""A program that reads its own lags, forecast several steps ahead."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.support.workflow_cases import posterior_of

A, FLOOR = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).double(), torch.tensor([0.2, 1.0]).double()
Y = np.array([0.3, -0.5, 0.2, 1.0, -4.0])


def variances(y):
    """Of a GARCH in each state, which all run side by side."""
    shock, found = pyro.sample("shock", dist.Uniform(0.0, 1.0)), [FLOOR]
    for last in y[:-1]:
        found.append(FLOOR + shock * last**2 + 0.5 * found[-1])
    return found


def garch(data):
    y = torch.as_tensor(data["y"].to_numpy(copy=True) if isinstance(data, pd.DataFrame) else data)
    ph.hidden_chain("z", A[0], A, dist.Normal(0.0, torch.stack(variances(y)).sqrt()), obs=y)


def garch_loop(y):
    z = 0
    for t, variance in pyro.markov(enumerate(variances(y))):
        z = pyro.sample(f"z_{t}", dist.Categorical(A[z]))
        pyro.sample(f"y_{t}", dist.Normal(0.0, variance[z].sqrt()), obs=y[t])


def mean_squares(shock):
    """Of the next three values, by a recursion on E[variance, state]."""
    floor, moves, variance = FLOOR.numpy(), A.numpy(), FLOOR.numpy()
    for last in Y:
        variance = floor + shock * last**2 + 0.5 * variance
    probs = ph.filter(garch, Y, {"shock": shock}).probs[-1] @ moves
    joint, found = np.outer(probs, variance), []
    for _ in range(3):
        found.append(joint.trace())
        joint, probs = (
            moves.T @ (np.outer(probs, floor) + shock * joint.diagonal()[:, None] + 0.5 * joint),
            probs @ moves,
        )
    return found


@pytest.mark.parametrize(("program", "data"), [(garch, Y), (garch_loop, torch.tensor(Y))])
def test_a_switching_garch_has_its_exact_variances(program, data):
    posterior = posterior_of({"shock": 0.1}, {"shock": 0.4})
    squares = ph.forecast(program, data, posterior, steps=3, draws=20_000, seed=0).observations ** 2
    errors, exact = squares.std(0) / np.sqrt(len(squares)), np.mean([mean_squares(0.1), mean_squares(0.4)], 0)
    assert (np.abs(squares.mean(0) - exact) < 4 * errors).all()
    assert abs(squares.mean(0)[2] - exact[0]) > 4 * errors[2]


def test_a_table_is_run_draw_by_draw():
    frame = pd.DataFrame({"note": "a", "unused": 1.0, "y": Y})
    found = ph.forecast(garch, frame, {"shock": 0.3}, steps=2, draws=5, seed=0)
    assert found.observations.shape == (5, 2)
    assert_allclose(found.probs[1], found.probs[0] @ A.numpy())


def test_moves_that_read_the_last_value():
    def program(y):
        is_high = torch.cat([y[:1], y[:-1]]) > 5
        moves = torch.eye(2)[1 - is_high.long()][:, None].expand(-1, 2, 2)
        ph.hidden_chain("z", A[0], moves, dist.Normal(torch.tensor([0.0, 10.0]), 0.1), obs=y)

    found = ph.forecast(program, torch.tensor([0.0, 10.0, 0.0]), steps=4, draws=10, seed=0)
    assert_allclose(found.probs[:, 1], [1, 0, 1, 0])
    assert_allclose(found.mean, [10, 0, 10, 0], atol=0.2)


def test_observations_that_are_not_the_data_are_refused():
    with pytest.raises(ValueError, match="no column of those is what its chain observes"):
        ph.forecast(lambda y: garch(y / 2), Y, {"shock": 0.3}, steps=2)
