"""HiddenMarkov, marginalize and SVI on CUDA tensors, against the same on the CPU."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, infer_discrete
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ppl_hmm as ph
from tests.cuda.reference import DEVICE, close
from tests.cuda.wiring import error_of, needs_gpu, on_gpu

VALUES = torch.tensor([[1, 0, np.nan, 3, 1], [np.nan] * 5, [2, 2, 0, np.nan, np.nan]], dtype=torch.float64)
LENGTHS = [5, 0, 3]
EMISSIONS = {
    "symbols": ((3, 4), lambda raw: dist.Categorical(raw.softmax(-1))),
    "counts": ((3,), lambda raw: dist.Poisson(raw.exp())),
    "regression": ((3, 5, 3), lambda raw: dist.Normal(raw, 0.7)),
}


def leaves_on(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def check_value_and_gradients(compute, tolerance=1e-10):
    """`compute(device)` returns log densities, and the leaves that they depend on."""

    def answers(device):
        densities, leaves = compute(device)
        return densities, *torch.autograd.grad(densities, leaves, densities.detach().cos())

    expected = answers("cpu")
    with on_gpu() as device:
        for actual, wanted in zip(answers(device), expected, strict=True):
            assert (actual.device.type, actual.dtype, actual.shape) == (device, wanted.dtype, wanted.shape)
            close(actual, wanted.detach().numpy(), tolerance)


@pytest.mark.parametrize(
    ("emission", "starts", "leading", "dtype"),
    [
        ("symbols", (), (), torch.float64),
        ("symbols", (3,), (3, 1), torch.float32),
        ("counts", (3,), (3, 1), torch.float64),
        ("counts", (), (1, 5), torch.float64),
        ("regression", (), (3, 5), torch.float64),
        ("regression", (), (), torch.float32),
    ],
)
def test_log_prob_and_its_gradient(emission, starts, leading, dtype):
    def compute(device):
        shape, family = EMISSIONS[emission]
        pi, A, raw = leaves = leaves_on(device, dtype, (*starts, 3), (*leading, 3, 3), shape)
        chain = ph.HiddenMarkov(pi.softmax(-1), A.softmax(-1), family(raw), torch.tensor(LENGTHS, device=device))
        return chain.log_prob(VALUES.to(device, dtype)), leaves

    check_value_and_gradients(compute, 1e-10 if dtype == torch.float64 else 1e-4)


def test_many_counts_are_scored_once_each():
    def compute(device):
        (raw,) = leaves_on(device, torch.float64, (3,))
        chain = ph.HiddenMarkov([0.2, 0.3, 0.5], np.full((3, 3), 0.1) + 0.7 * np.eye(3), dist.Poisson(raw.exp()))
        return chain.log_prob(torch.arange(70, device=device).reshape(14, 5) % 4), [raw]

    check_value_and_gradients(compute)


def test_marginalize_with_labels_weights_and_conditions():
    def compute(device):
        A, loc = leaves = leaves_on(device, torch.float64, (3, 3), (3,))
        labels = [[None, 2, None, None, 0], [], None]
        data = ph.Sequences(VALUES.to(device), lengths=LENGTHS, labels=labels, weights=[2.0, 1.0, 0.5])
        with poutine.trace() as tracer, poutine.condition(data={"z_2": torch.tensor(1)}), ph.marginalize():
            ph.hidden_chain("z", [0.5, 0.0, 0.5], A.softmax(-1), dist.Normal(loc, 1.0), obs=data)
        return tracer.trace.log_prob_sum(), leaves

    check_value_and_gradients(compute)


@pytest.mark.parametrize(("moves", "loc"), [([[0.5, 0.6], [0.5, 0.5]], 0.0), ([[0.5, 0.5], [0.5, 0.5]], np.nan)])
def test_faults_are_named_as_on_the_cpu(moves, loc):
    def density(device, moves, loc):
        emission = dist.Normal(torch.tensor([1.0, loc], device=device), 1.0, validate_args=False)
        return ph.HiddenMarkov([0.5, 0.5], moves, emission).log_prob(torch.zeros(3, device=device))

    expected = error_of(density, "cpu", moves, loc)
    with on_gpu() as device:
        assert density(device, np.eye(2), 0.0).isfinite()
        assert error_of(density, device, moves, loc) == expected


class Downloads(TorchDispatchMode):
    """Records the most numbers that one operation took off the GPU."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(torch.is_tensor(part) and part.is_cuda for part in tree_leaves(args)):
            sizes = [part.numel() for part in tree_leaves(result) if torch.is_tensor(part) and not part.is_cuda]
            self.most = max([self.most, *sizes])
        return result


def svi_losses(device, dtype):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 12))
    network.to(device, dtype)

    def model(inputs, values):
        loc, moves = pyro.module("network", network)(inputs[..., None]).split([3, 9], -1)
        pi = pyro.param("pi", values.new_full((3,), 1 / 3), dist.constraints.simplex)
        A = moves.unflatten(-1, (3, 3)).softmax(-1)
        ph.hidden_chain("z", pi, A, dist.Normal(loc, 1.0), obs=values, lengths=LENGTHS)

    data = torch.linspace(-1, 1, 15).reshape(3, 5).to(device, dtype), VALUES.to(device, dtype)
    with pyro.get_param_store().scope():
        svi = SVI(ph.marginalize(model), lambda *data: None, pyro.optim.SGD({"lr": 0.01}), Trace_ELBO())
        return [svi.step(*data) for _ in range(3)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_svi_trains_a_network_as_on_the_cpu(dtype, tolerance):
    expected = svi_losses("cpu", dtype)
    with on_gpu() as device:
        assert svi_losses(device, dtype) == pytest.approx(expected, rel=tolerance)
    assert expected[2] < expected[0] - 0.1


@needs_gpu
def test_svi_takes_only_single_numbers_off_the_gpu():
    with on_gpu(), Downloads() as downloads:
        svi_losses("cuda", torch.float32)
        assert downloads.most <= 1
        torch.zeros(7, device="cuda").cpu()
    assert downloads.most == 7


def test_enumerated_sites_have_the_density_of_the_kernels():
    pi, A, B = (raw.softmax(-1) for raw in leaves_on(DEVICE, torch.float64, (3,), (3, 5, 3, 3), (3, 4)))

    def model():
        ph.hidden_chain("z", pi, A, dist.Categorical(B), obs=VALUES.to(DEVICE), lengths=LENGTHS)

    with on_gpu():
        enumerated = TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda: None)
        assert Trace_ELBO().loss(ph.marginalize(model), lambda: None) == pytest.approx(enumerated, rel=1e-10)
        decoded = poutine.trace(infer_discrete(model, first_available_dim=-2, temperature=0)).get_trace()
    assert decoded.nodes["z_1"]["value"].device.type == DEVICE


@needs_gpu
def test_draws_lie_on_the_gpu():
    pi, A = torch.eye(3, device="cuda")[0], torch.eye(3, device="cuda").roll(1, 1)
    emission = dist.Categorical(logits=torch.eye(3, device="cuda").log())
    chain = ph.HiddenMarkov(pi, A, emission, lengths=[4, 4])
    for drawn in chain.sample(), ph.hidden_chain("z", pi, A, emission, lengths=[4, 4]):
        assert drawn.is_cuda and drawn.tolist() == [[0, 1, 2, 0]] * 2
