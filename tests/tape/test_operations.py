"""Single operations and tensor idioms, against torch."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ppl_hmm.tape import Foreign, compile_density
from tests.tape.programs import assert_matches_torch, mixture_likelihood

INDEX = torch.tensor([2, 0, 2, 1])


def assign_through_views(m):
    fresh = torch.zeros(4, 4)
    row = fresh[1]
    fresh[:, 2] = m[0]
    fresh[1].add_(m[1]).mul_(2)
    fresh.diagonal().copy_(m[2].exp())
    fresh[3, 2] = 5.0
    fresh[INDEX[:2], 0] += m[3, :2]
    fresh[0].zero_()
    return fresh + row


def change_a_constant_after_use(m):
    weights = torch.ones(4)
    first = m + weights
    weights += 2
    return first + m * weights


def assign_under_a_varying_mask(m):
    copy = m.clone()
    copy[m > 0] = 0.25
    copy[m[:, 0] > 0.5] = m[0, 0]
    return copy


def stationary_distribution(m):
    return torch.linalg.solve((torch.eye(4) - m.softmax(-1) + 1).T, torch.ones(4))


def positive_definite(m):
    return m @ m.T + torch.eye(4)


UNARY = """abs neg exp expm1 exp2 sigmoid tanh sin cos tan atan sinh cosh erf erfc floor ceil trunc sign relu square
    reciprocal lgamma tril triu trace det sum mean prod max min var std norm nansum argmax argmin t"""
ON_UNIT_INTERVAL = "log log1p log2 log10 sqrt rsqrt logit asin acos atanh"
BINARY = "maximum minimum atan2 logaddexp hypot remainder fmod kron matmul lt le gt ge eq ne"
ALONG = "sum mean prod amax amin logsumexp softmax log_softmax cumsum cumprod logcumsumexp var argsort"
OPERATIONS = {
    **{name: getattr(torch, name) for name in UNARY.split()},
    **{name: lambda m, name=name: getattr(torch, name)(m.sigmoid()) for name in ON_UNIT_INTERVAL.split()},
    **{name: lambda m, name=name: getattr(torch, name)(m, m.flip(0)) for name in BINARY.split()},
    **{f"{name} along": lambda m, name=name: getattr(torch, name)(m.reshape(2, 8), -1) for name in ALONG.split()},
    **{name: getattr(F, name) for name in ["softplus", "logsigmoid", "elu", "silu", "leaky_relu", "hardtanh"]},
    "powers": lambda m: m**3 + m**-2 + m**5 + m.exp() ** 0.3 + 2**m + m.exp() ** m.T,
    "xlogy": lambda m: torch.xlogy(INDEX, m.exp()) + torch.special.xlog1py(m, m.T.exp()),
    "mvlgamma": lambda m: (m.exp() + 1).mvlgamma(3),
    "fused": lambda m: m.addcmul(m, m.T, value=2).addcdiv(m, m.exp()).lerp(m, 0.3).add(m, alpha=3),
    "clamp": lambda m: m.clamp(-0.5, 0.5) + m.clamp(max=m.T + 0.1) + m.clamp_min(0.1) + m.clamp_max(0.2),
    "logic": lambda m: m * (((m > 0) & (m.T < 0) | ~(m < 1)) ^ (m > 0).all(0) + (m > 1).any(1)),
    "casts": lambda m: (3 * m).long() * m + (3 * m).long().bool(),
    "not finite": lambda m: (m / (INDEX > 0)).isfinite() * m + m.detach().log().nan_to_num(2.0).floor(),
    "keepdim": lambda m: m.reshape(2, 4, 2).sum((0, 2), keepdim=True) * m.max(1, keepdim=True).values,
    "scalar reductions": lambda m: m[0, 0].sum(0) + m[0, 1].cumsum(0) + m[0, 2].logsumexp(0),
    "empty": lambda m: m[:0].sum(0) + m[:, :0].exp().sum() + m[0],
    "sort": lambda m: m.sort(0).values + m.flatten().sort(descending=True).values.reshape(4, 4),
    "einsum": lambda m: torch.einsum("ij,jk,lk->il", m, m, m) + m @ m[0] + m[0] @ m[1],
    "linear": lambda m: F.linear(m, m.T, m[0]) + torch.addmv(m[0], m, m[1]),
    "stack": lambda m: torch.stack([m[0], torch.ones(4), torch.cat([m[1, :2], torch.zeros(2)])], 1),
    "pad": lambda m: F.pad(m, (1, -1, 2, 0), value=3.0).roll(1, 0).repeat(1, 2),
    "diagonals": lambda m: torch.block_diag(m[0].diag(), m.diag()[None]),
    "index": lambda m: m[INDEX, INDEX.flip(0)] + m[:, INDEX] + m.gather(1, INDEX[:, None]) + m[INDEX > 0].sum(),
    "scatter": lambda m: m.scatter(1, INDEX[:, None], m[:, 1:2]) + m.masked_fill(INDEX > 1, 2.0),
    "accumulate": lambda m: m.index_add(0, INDEX, m).scatter_add(1, INDEX[None], m[:1]).index_put([INDEX], m[0], True),
    "inverse": lambda m: torch.linalg.inv(m + torch.eye(4)),
    "slogdet": lambda m: torch.stack(torch.linalg.slogdet(m)),
    "batched solve": lambda m: torch.linalg.solve(m.reshape(4, 2, 2) + torch.eye(2), m[:, :2]),
    "solve on the right": lambda m: torch.linalg.solve(m + torch.eye(4), m[:2], left=False),
    "triangular": lambda m: torch.linalg.solve_triangular(m, m[:2], upper=True, left=False, unitriangular=True),
    "cholesky solve": lambda m: torch.cholesky_solve(m, torch.linalg.cholesky(positive_definite(m), upper=True), True),
    "cholesky inverse": lambda m: torch.linalg.cholesky(positive_definite(m)).cholesky_inverse(),
    "views": assign_through_views,
    "changed constant": change_a_constant_after_use,
    "varying mask": assign_under_a_varying_mask,
    "stationary": stationary_distribution,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    def function(x):
        result = OPERATIONS[name](x.reshape(4, 4))
        weights = torch.arange(1.0, result.numel() + 1).cos()
        return (result.flatten() * weights).sum() + x[0], {"result": result}

    assert_matches_torch(function, 16)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "expm1", "sigmoid", "tanh", "sin", "cos", "softplus"])
def test_functions_are_accurate_at_every_magnitude(name):
    sizes = np.concatenate([np.logspace(-320, 308, 400), np.linspace(0, 40, 801), [700, np.inf, np.nan]])
    points = np.concatenate([sizes, -sizes])
    function = getattr(torch, name, F.softplus)
    compiled = compile_density(lambda x: (x.sum(), {"y": function(x)}), [0.5])
    expected = function(torch.tensor(points))
    np.testing.assert_allclose(compiled.extras(points[:, None])["y"][:, 0], expected, rtol=3e-15, atol=1e-307)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(x > 0, torch.where(x > 0, x, 1).log(), -1).sum(),  # guarded: a finite gradient
        lambda x: torch.where(x > 0, x.sqrt(), -1).sum(),  # unguarded: NaN, as in torch
        lambda x: torch.stack([x, torch.full((3,), -math.inf)]).logsumexp(0).sum(),
        lambda x: (x + torch.tensor([0, -math.inf, 0])).softmax(0).square().sum(),
        lambda x: x.abs().sum() + x.clamp(min=0).sum() + 3 * x.maximum(torch.zeros(3)).sum(),
    ],
)
def test_guards_infinities_and_ties_follow_torch(function):
    assert_matches_torch(function, 3, points=[[1, 0, -1], [2, 3, 4]])


@pytest.mark.parametrize("shape", [(1500, 2, 2), (30, 50, 3), (40, 9, 2), (17, 17, 1)])
def test_long_axes_with_broadcasting_masks_and_groups(shape):
    random = np.random.default_rng(0)
    data, mask = torch.tensor(random.normal(size=shape).round(1)), torch.tensor(random.random(shape) < 0.9)
    groups = torch.tensor(random.integers(0, 5, shape[0]))

    def function(x):
        logits = x[:5][groups, None, None] * data + x[5 : 5 + shape[2]] + x[8] * data.cumsum(0).sin()
        walk = (logits.log_softmax(1) * data).cumsum(0) / len(data)
        return torch.where(mask, walk.tanh(), 0).sum(), {"walk": walk}

    assert_matches_torch(function, 9)


def mixture_function(call):
    def function(x):
        weights = torch.cat([x[:2].softmax(0), torch.zeros(1)])
        scores = -((torch.linspace(-2, 2, 50)[:, None] - x[2:]) ** 2) + torch.tensor([0, 0, -math.inf])
        return (
            x[0] * call(weights, scores) + call(torch.ones(3), scores[:7].flip(1)) + call(torch.ones(3), torch.eye(3))
        )

    return function


def call_foreign(weights, scores):
    return Foreign(mixture_likelihood, scores.shape)(weights, scores)


def test_foreign_routine_agrees_eagerly_compiled_and_with_plain_torch():
    evaluate = assert_matches_torch(mixture_function(call_foreign), 5).new_evaluator()
    x = torch.linspace(-1, 1, 5, requires_grad=True)
    expected = mixture_function(lambda weights, scores: (scores.exp() @ weights).log().sum())(x)
    value, gradient = evaluate(x.detach().numpy())
    assert value == pytest.approx(expected.item(), rel=1e-12)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, x)[0], rtol=1e-10)


def test_threads_do_not_share_memory():
    compiled = compile_density(mixture_function(call_foreign), np.zeros(5))
    points = np.random.default_rng(0).normal(size=(4, 2000, 5))

    def evaluate_all(points):
        evaluate = compiled.new_evaluator()
        return np.array([evaluate(point)[1] for point in points])

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(evaluate_all, points)), [evaluate_all(part) for part in points])


def test_a_bad_point_gives_nan_and_leaves_no_trace():
    evaluate = compile_density(lambda x: torch.linalg.cholesky((x + 9).diag()).lgamma().sum(), [0, 0]).new_evaluator()
    before = evaluate(np.ones(2))[0]
    assert all(math.isnan(evaluate(np.full(2, bad))[0]) for bad in (-10, -np.inf, np.nan))
    assert evaluate(np.ones(2))[0] == before


def test_extras_keep_the_batch_shape_and_a_density_may_be_constant():
    compiled = compile_density(lambda x: (torch.tensor(2.0), {"outer": x.outer(x), "fixed": INDEX}), [0, 0])
    points = np.random.default_rng(0).normal(size=(3, 5, 2))
    extras = compiled.extras(points)
    np.testing.assert_array_equal(extras["outer"], points[..., None] * points[..., None, :])
    np.testing.assert_array_equal(extras["fixed"], np.broadcast_to(INDEX, (3, 5, 4)))
    value, gradient = compiled.new_evaluator()(points[0, 0])
    assert (value, gradient.tolist()) == (2, [0, 0])


def test_single_precision_intermediates_compile():
    evaluate = compile_density(lambda x: (x[0] * torch.ones(3, dtype=torch.float32)).exp().sum(), [0]).new_evaluator()
    assert evaluate(np.ones(1))[0] == pytest.approx(3 * math.e, rel=1e-14)


def test_a_point_of_the_wrong_length_is_refused():
    compiled = compile_density(torch.sum, [0, 0])
    with pytest.raises(ValueError, match=r"expected shape \(2,\), got \(9,\)"):
        compiled.new_evaluator()(np.zeros(9))
    with pytest.raises(ValueError, match="points: expected shape"):
        compiled.extras(np.zeros((2, 9)))
