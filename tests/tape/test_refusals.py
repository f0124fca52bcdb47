"""What cannot be compiled is refused, with the user's line."""

import contextlib
import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_hmm.tape import CannotCompile, compile_density
from tests.tape.programs import assert_matches_torch, flatten

REFUSED = [
    ("Python branch", lambda x: x if x[0] > 0 else -x),
    ("Python number", lambda x: x * x[0].item()),
    ("__float__", lambda x: x * math.exp(x.detach()[0])),
    ("__float__", lambda x: x * torch.Tensor([x.detach()[0], 1.0])),
    ("Python number", lambda x: x[x.argmax()]),
    ("Python branch", lambda x: x * torch.equal(x, x.flip(0))),
    ("Python branch", lambda x: x if torch.linalg.cholesky_ex(x.diag()).info == 0 else -x),
    ("numpy", lambda x: x * x.detach().numpy()[0]),
    ("__array__", lambda x: x * np.asarray(x.detach())[0]),
    ("tolist", lambda x: x * x.tolist()[0]),
    ("torch.stack", lambda x: x * torch.tensor([x.detach()[0], 1.0])),
    ("boolean mask", lambda x: x[x > 0]),
    ("index", lambda x: x[x.argsort()]),
    ("nonzero", lambda x: x.nonzero()),
    ("random", lambda x: x * torch.randn(2)),
    ("random", lambda x: dist.Gamma(x, 1.0).rsample()),
    ("eigh", lambda x: torch.linalg.eigvalsh(x.diag())),
    ("complex", lambda x: torch.fft.fft(x).real),
    ("sort of more than", lambda x: x.repeat(40).sort().values),
]


@pytest.mark.parametrize(("reason", "operation"), REFUSED)
def test_refusal_names_the_reason_and_the_line(reason, operation):
    with pytest.raises(CannotCompile, match=reason) as caught:
        compile_density(lambda x: operation(x).sum(), [0.5, 1.0])
    refusal = caught.value
    assert reason in refusal.reason
    assert (refusal.filename, refusal.lineno) == (__file__, operation.__code__.co_firstlineno)
    assert refusal.source.startswith(f'("{reason}", lambda')


def test_the_line_is_the_users_when_the_branch_is_inside_pyro():
    def program():
        scale = pyro.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.sample("y", dist.Normal(0.0, scale, validate_args=True), obs=torch.tensor(1.0))

    with pytest.raises(CannotCompile) as caught:
        compile_density(flatten(program)[0], [0.0])
    assert caught.value.lineno == program.__code__.co_firstlineno + 2
    assert "validate_args=True" in str(caught.value)


def test_the_function_cannot_swallow_a_refusal():
    def function(x):
        with contextlib.suppress(Exception):
            x = x * bool(x[0] < 100)
        return x.sum()

    with pytest.raises(CannotCompile, match="branch"):
        compile_density(function, [0.0])


def test_branches_on_data_and_shapes_are_fine():
    data = torch.tensor([1.0, math.nan, 3.0])

    def function(x):
        padded = torch.cat([x, data])
        if data.isnan().any() and padded[-1] > 0 and len(x) == 3 and not torch.zeros_like(x).any():
            return (x - data)[~data.isnan()].square().sum() * data.numpy()[2] * data.tolist()[0]

    assert_matches_torch(function, 3)


def test_hidden_state_fails_the_check():
    calls = itertools.count(1)
    with pytest.raises(CannotCompile, match="log density") as caught:
        compile_density(lambda x: x.sum() * next(calls), [1.0])
    assert caught.value.lineno is None


def test_a_stopped_gradient_fails_the_check():
    with pytest.raises(CannotCompile, match="compiled gradient"):
        compile_density(lambda x: (x * x.detach()).sum(), [1.0])


@pytest.mark.parametrize(("error", "mistake"), [(KeyError, lambda x: {}["a"]), (RuntimeError, lambda x: x @ x[:1])])
def test_the_users_own_error_keeps_its_traceback(error, mistake):
    with pytest.raises(error) as caught:
        compile_density(mistake, [1.0, 2.0])
    assert mistake.__code__ in [entry.frame.code.raw for entry in caught.traceback]
    assert caught.value.__context__ is None
