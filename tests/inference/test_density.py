"""The compiled density against a forward pass written in torch, and the hard cases through programs."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.distributions import constraints
from scipy import special

import ppl_hmm as ph
from ppl_hmm.inference.coordinates import coordinates_for
from ppl_hmm.inference.density import Density
from tests.support.pyro_reference import PI, A, B, forward_in_logs, tensor

EMISSIONS = [
    lambda v: dist.Normal(v, v.sigmoid() + 0.5),
    lambda v: dist.Poisson(v.exp()),
    lambda v: dist.Categorical(logits=v[..., None] * tensor([0, 1, -1])),
    lambda v: dist.StudentT(3.0, v, 1.0),
    lambda v: dist.NegativeBinomial(v.exp(), logits=v),
]


@settings(max_examples=30)
@given(
    states=st.sampled_from([1, 2, 3, 4, 9]),
    lengths=st.lists(st.sampled_from([1, 2, 5, 70]), min_size=1, max_size=3),
    emission=st.sampled_from(EMISSIONS),
    varies=st.lists(st.booleans(), min_size=9, max_size=9),
    seed=st.integers(0, 99),
)
def test_random_programs_compile_to_their_own_density(states, lengths, emission, varies, seed):
    rng, count, longest = np.random.default_rng(seed), len(lengths), max(lengths)
    *leading, by_sequence, has_gaps, has_labels, has_weights, has_two = varies
    pattern = [count, longest] * 2
    shapes = [size if is_full else 1 for size, is_full in zip(pattern, leading)]
    tilt, shift = tensor(rng.normal(size=(*shapes[:2], states, states))), tensor(rng.normal(size=(*shapes[2:], 1)))
    values = [np.where(rng.random(n) < 0.3 * has_gaps, np.nan, rng.integers(3, size=n)) for n in lengths]
    labels = [np.where(rng.random(n) < 0.3 * has_labels, rng.integers(states, size=n), np.nan) for n in lengths]
    weights = rng.uniform(0.2, 3, count) if has_weights else np.ones(count)

    def parts(x):
        pi = (x[:states] * tensor(np.arange(1, count + 1) if by_sequence else [1])[:, None]).softmax(-1)
        return pi, (x[-1] * tilt).softmax(-1), x[states:-1] + shift

    def program(data):
        pi, moves, level = parts(pyro.sample("x", dist.Normal(0.0, 2.0).expand([2 * states + 1]).to_event(1)))
        for name in "ab"[: 1 + has_two]:
            ph.hidden_chain(name, pi, moves, emission(level), obs=data)

    density = Density(program, ph.Sequences(values, labels=labels, weights=weights), "draw")
    assert density.compiled is not None
    x = tensor(rng.normal(size=2 * states + 1)).requires_grad_()
    pi, moves, level = parts(x)
    expected = dist.Normal(tensor(0), 2.0).log_prob(x).sum()
    for i, n in enumerate(lengths):
        seen, label = tensor(values[i])[:, None], tensor(labels[i])[:, None]
        scores = emission(level.expand(count, longest, -1)[i, :n]).log_prob(seen.nan_to_num()) * ~seen.isnan()
        scores = torch.where(label.isnan() | (label == torch.arange(states)), scores, -1e4)
        total = forward_in_logs(pi.expand(count, -1)[i], moves.expand(count, longest, -1, -1)[i, :n], scores)
        expected = expected + (1 + has_two) * weights[i] * total
    value, gradient = density.new_evaluator()(x.detach().numpy())
    np.testing.assert_allclose(value, expected.item(), rtol=1e-9)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, x)[0], rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("layout", ["tensor", "column", "list", "padded"])
def test_observations_may_depend_on_the_parameters(layout):
    y = tensor([0.3, 2.0, np.nan, 1.1, -0.4, 0.9])

    def program(y):
        residuals = y - pyro.sample("trend", dist.Normal(0.0, 1.0)) * torch.arange(6)
        obs = {"tensor": residuals, "column": residuals[:, None], "list": [residuals], "padded": residuals[None]}
        lengths = [6] if layout == "padded" else None
        ph.hidden_chain("z", PI, A, dist.Normal(tensor([0, 1]), 1.0), obs=obs[layout], lengths=lengths)

    density, trend = Density(program, y, "mle"), tensor(0.2).requires_grad_()
    scores = dist.Normal(tensor([0, 1]), 1.0).log_prob((y.nan_to_num() - trend * torch.arange(6))[:, None])
    expected = forward_in_logs(PI, A, scores * ~y.isnan()[:, None])
    value, gradient = density.compiled.new_evaluator()(np.array([0.2]))
    assert (value, gradient[0]) == pytest.approx((expected.item(), torch.autograd.grad(expected, trend)[0].item()))


@pytest.mark.parametrize(
    ("support", "size", "entries"),
    [
        (constraints.simplex, 3, slice(3)),
        (constraints.positive_definite, 6, tuple(torch.tril_indices(3, 3))),
        (constraints.lower_cholesky, 6, tuple(torch.tril_indices(3, 3))),
    ],
)
def test_our_transforms_have_the_right_inverse_and_jacobian(support, size, entries):
    transform, free = coordinates_for("x", support)[0], tensor(np.random.default_rng(0).normal(size=size))
    jacobian = torch.autograd.functional.jacobian(lambda x: transform(x)[entries], free)
    assert transform.log_abs_det_jacobian(free, transform(free)) == pytest.approx(jacobian.slogdet()[1])
    np.testing.assert_allclose(transform.inv(transform(free)), free)


ONWARD = (tensor([1, 0, 0]), tensor([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]))
HALVES = (tensor([0.5, 0.5]), tensor([[1, 0], [0, 1]]))


def normal(loc, scale=1.0):
    return lambda nudge: dist.Normal(tensor(loc) + nudge, scale)


def symbols(chances):
    return lambda nudge: dist.Categorical(torch.as_tensor(chances, dtype=torch.float64) * (1 + nudge))


@pytest.mark.parametrize(
    ("moves", "emission", "data", "expected"),
    [
        ((PI, A), symbols(B), [2], -1.609438),
        ((PI, A), symbols(B), np.array([0, 2, 1], np.uint8), -3.281177),
        ((PI, A), symbols(B), [[0, 2, 1], [2]], -4.890615),
        ((PI, A), symbols(B), [0, None, 2], -2.081043),
        (ONWARD, normal([0, 50, 100]), [0, 100, 100], -1254.143110),
        (ONWARD, normal([0, 50, 100]), [0, 100, 100, 0, 0], -5007.367),
        (ONWARD, normal([0, 50, 100]), [0, 0, 100, 100], -1254.657),
        ((PI, A), normal([0, 3]), [0, 1000, 3], -497009.181840),
        (HALVES, symbols([[0.9, 0.1], [0.1, 0.9]]), [0] * 400 + [1] * 401, -963.871391),
        ((PI, A), normal([0, 0], 0.001), [0.0] * 200, 1197.763349),
        (ONWARD, symbols([[1, 0], [0, 1], [0.5, 0.5]]), [0, 1, 0], np.log(0.125)),
        ((PI, A), symbols([[0.25] * 4] * 2), np.arange(10**5) % 4, -138629.4361),
    ],
)
def test_hard_cases_have_exact_values_and_finite_gradients(moves, emission, data, expected):
    def program(data):
        nudge = pyro.sample("nudge", dist.ImproperUniform(constraints.real, (), ()))
        ph.hidden_chain("z", moves[0] * nudge.exp() ** 1e-9, moves[1] * nudge.exp() ** 1e-9, emission(nudge), obs=data)

    nudge = tensor(0).requires_grad_()
    eager = poutine.trace(ph.marginalize(poutine.condition(program, {"nudge": nudge}))).get_trace(data).log_prob_sum()
    value, gradient = Density(program, data, "mle").compiled.new_evaluator()(np.zeros(1))
    assert [value, eager.item(), ph.log_likelihood(program, data, {"nudge": 0})] == pytest.approx([expected] * 3, 1e-6)
    assert gradient[0] == pytest.approx(torch.autograd.grad(eager, nudge)[0].item(), rel=1e-5, abs=1e-5)


def test_a_sparse_beta_keeps_both_its_tails():
    def program(y):
        pyro.sample("p", dist.Beta(torch.tensor([0.05, 2.0], dtype=torch.float64), 0.1).to_event(1))
        ph.hidden_chain("z", [1.0], [[1.0]], dist.Categorical(torch.ones(1, 1)), obs=y)

    evaluate, a = Density(program, [0], "draw").new_evaluator(), np.array([0.05, 2.0])
    for logit in (-60.0, 0.3, 60.0):
        exact = a * special.log_expit(logit) + 0.1 * special.log_expit(-logit) - special.betaln(a, 0.1)
        assert evaluate(np.full(2, logit))[0] == pytest.approx(exact.sum())
