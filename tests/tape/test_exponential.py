import mpmath
import numpy as np
import pytest
import torch

from ppl_hmm.tape import compile_density
from ppl_hmm.tape.exponential import exponentials


def generator(rates):
    rates = np.array(rates, float)
    return rates - np.diag(rates.sum(1))


GENERATORS = {
    "repeated eigenvalues": generator(np.eye(4, k=1)),
    "complex eigenvalues": generator(np.roll(np.eye(3), 1, 1) * 2),
    "stiff": generator([[0, 1e4, 0, 0], [3e3, 0, 1e-4, 0], [0, 2e-4, 0, 1e-4], [0, 0, 0, 0]]),
    "wider than a vector": generator(np.eye(6, k=1) * 0.7 + np.eye(6, k=-2) * 1e-3),
    "still": np.zeros((2, 2)),
}
GAPS = [0, 1e-9, 1e-3, 0.7, 30, 1e6]


def exactly(Q, gap, change=0):
    """In 120 digits, with the diagonal made exactly."""
    rates = mpmath.matrix((Q * (1 - np.eye(len(Q)))).tolist()) + change
    for i in range(len(Q)):
        rates[i, i] = -sum(rates[i, :])
    return mpmath.expm(rates * gap)


def matrices(rates, gaps):
    size = len(rates)
    Q = rates * (1 - torch.eye(size))
    routine = exponentials(size, 1, np.zeros(len(gaps), int), are_generators=True)
    return routine(Q - Q.sum(1).diag(), torch.tensor(gaps, dtype=torch.float64)).reshape(-1, size, size)


@pytest.mark.parametrize("name", GENERATORS)
def test_every_entry_keeps_its_digits_and_a_zero_is_exact(name):
    Q = GENERATORS[name]
    with mpmath.workdps(120):
        expected = np.array([exactly(Q, gap).tolist() for gap in GAPS], float)
    np.testing.assert_allclose(matrices(torch.tensor(Q), GAPS), expected, rtol=1e-11, atol=1e-100)
    assert (matrices(torch.tensor(Q), GAPS)[:, np.linalg.matrix_power(np.eye(len(Q)) + (Q > 0), 6) == 0] == 0).all()


@pytest.mark.parametrize("name", list(GENERATORS)[:4])
@pytest.mark.parametrize("gap", [1e-9, 0.7, 1e6])
def test_the_gradient_of_a_log_probability_in_the_log_rates(name, gap):
    Q, last = GENERATORS[name], len(GENERATORS[name]) - 1
    rates = torch.tensor(Q, requires_grad=True)
    matrices(rates, [gap])[0, 0, last].log().backward()
    with mpmath.workdps(120):
        for i, j in np.argwhere(Q > 0).tolist():
            change = mpmath.zeros(len(Q))
            change[i, j] = Q[i, j] * mpmath.mpf("1e-40")
            expected = float(mpmath.log(exactly(Q, gap, change)[0, last] / exactly(Q, gap)[0, last]) * 10**40)
            assert rates.grad[i, j].item() * Q[i, j] == pytest.approx(expected, rel=1e-7, abs=1e-9)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_a_program_may_use_torchs_matrix_exponential(size):
    rng = np.random.default_rng(size)
    scales, weights = torch.tensor([0.01, 1.0, -3.0])[:, None, None], torch.tensor(rng.normal(size=(3, size, size)))

    def function(x):
        return (torch.linalg.matrix_exp(x.reshape(size, size) * scales) * weights).sum()

    x = torch.tensor(rng.normal(size=size * size), requires_grad=True)
    value, slope = compile_density(function, np.zeros(size * size)).new_evaluator()(x.detach().numpy())
    assert value == pytest.approx(function(x).item(), rel=1e-11)
    np.testing.assert_allclose(slope, torch.autograd.grad(function(x), x)[0], rtol=1e-9)


def test_an_infinite_rate_is_a_bad_point():
    assert matrices(torch.tensor([[0, np.inf], [1, 0]], dtype=torch.float64), [1.0]).isnan().any()
