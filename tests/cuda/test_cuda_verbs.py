"""`device="cuda"` against the same verbs on the CPU."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from ppl_hmm.kernels import cuda
from tests.cuda.reference import DEVICE
from tests.cuda.wiring import error_of, needs_gpu, on_gpu

RNG = np.random.default_rng(0)
PI, A, B = RNG.dirichlet(np.ones(3)), RNG.dirichlet(np.ones(3), 3), RNG.dirichlet(np.ones(4), 3)
LOC, NAN = np.array([-1.0, 0.3, 2.0]), np.nan
SYMBOLS = ph.HMM(3, PI, A, ph.Categorical(B))
NORMAL = ph.HMM(3, PI, A, ph.Normal(LOC, [0.5, 1.0, 2.0]))
ROLLS, VALUES = [[0, 3, None, 1, 2], [], [2, 1]], [[0.1, NAN, 2.5, 900.0], [-1.2, 0.4]]
ROOTS = RNG.normal(size=(3, 2, 2))
VECTORS = ph.HMM(3, PI, A, ph.MultivariateNormal(RNG.normal(size=(3, 2)), ROOTS @ ROOTS.mT + np.eye(2)))
POSTERIOR = xr.Dataset({"A": (("chain", "draw", "i", "j"), RNG.dirichlet(np.ones(3), (1, 2, 3)))})


def program_on(device, family):
    def program(data):
        loc = pyro.sample("loc", dist.Normal(torch.zeros(3, device=device), 1.0).to_event(1))
        pyro.sample("other", dist.Normal(loc[0], 1.0), obs=loc.new_tensor(0.5))
        ph.hidden_chain("z", PI, A, family(loc, 1.5), obs=data)

    return program


CASES = {
    "labels and weights": (
        SYMBOLS,
        ph.Sequences(ROLLS, labels=[[None, 2, None, None, 0], [], None], weights=[2.0, 1.0, 0.0]),
    ),
    **{f"{kind} symbols": (SYMBOLS, np.array([3, 0, 1, 2, 2], kind)) for kind in ("int8", "int16", "uint32", "int64")},
    "Poisson": (ph.HMM(3, PI, A, ph.Poisson([0.5, 3.0, 9.0])), [4, 0, None, 700, 2]),
    "Normal with an outlier": (NORMAL, VALUES),
    **{f"{kind} Normal": (NORMAL, np.array([3, 0, 1, 2], kind)) for kind in ("float32", "int8", "uint16")},
    "vectors": (VECTORS, np.array([[0.1, 1.0], [NAN, NAN], [2.0, -1.0]])),
    "vectors partly missing": (VECTORS, np.array([[0.1, NAN], [NAN, NAN], [2.0, -1.0], [NAN, 0.3]])),
    "A by step": (ph.HMM(3, PI, RNG.dirichlet(np.ones(3), (4, 3)), ph.Categorical(B)), [0, 3, 1, 1]),
    "A by sequence": (ph.HMM(3, PI, RNG.dirichlet(np.ones(3), (3, 1, 3)), ph.Categorical(B)), ROLLS),
    "durations": (
        ph.HMM(2, [0.3, 0.7], [[0, 1], [1, 0]], ph.Categorical(B[:2]), durations=ph.Poisson([0.5, 2.0])),
        pd.Series([0, 3, 1, 1]),
    ),
    "program": (program_on("cpu", dist.Laplace), VALUES, {"loc": LOC}),
}


def check_verbs(on_cpu, on_cuda):
    expected = [verb(*on_cpu) for verb in (ph.log_likelihood, ph.filter, ph.smooth, ph.viterbi)]
    with on_gpu():
        assert ph.log_likelihood(*on_cuda, device="cuda") == pytest.approx(expected[0], rel=1e-12)
    for verb, result in zip((ph.filter, ph.smooth), expected[1:]):
        with on_gpu():
            pd.testing.assert_frame_equal(verb(*on_cuda, device="cuda").to_frame(), result.to_frame(), rtol=1e-9)
    with on_gpu():
        best = ph.viterbi(*on_cuda, device="cuda")
    assert_array_equal(best.path, expected[3].path, strict=True)
    assert best.log_prob == pytest.approx(expected[3].log_prob, rel=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_verbs_answer_as_on_the_cpu(name):
    check_verbs(CASES[name], CASES[name])


@needs_gpu
@pytest.mark.parametrize("family", [dist.Normal, dist.Laplace])
def test_a_program_of_cuda_tensors(family):
    check_verbs(*[(program_on(device, family), VALUES, {"loc": LOC}) for device in ("cpu", "cuda")])


@needs_gpu
def test_long_sequences():
    case = NORMAL, [RNG.normal(size=steps) for steps in (200_000, 3, 5000)]
    check_verbs(case, case)


def test_a_posterior_is_averaged_over():
    case = ph.HMM(3, PI, None, ph.Categorical(B)), ROLLS, POSTERIOR
    with on_gpu():
        totals = ph.log_likelihood(*case, by="sequence", device="cuda")
    with on_gpu():
        probs = ph.smooth(*case, device="cuda").probs
    assert_allclose(totals, ph.log_likelihood(*case, by="sequence"), atol=1e-12)
    assert_allclose(probs, ph.smooth(*case).probs, atol=1e-12)


def test_paths_have_the_smoothed_frequencies_and_follow_the_seed():
    case, draws = (ph.HMM(3, PI, None, ph.Categorical(B)), ROLLS, POSTERIOR), 4000
    with on_gpu():
        paths, again = (ph.sample_paths(*case, draws=draws, seed=1, device="cuda") for _ in range(2))
    assert_array_equal(paths, again)
    frequencies, tolerance = np.eye(3)[paths].mean(0), 4 * 0.5 / np.sqrt(draws)
    assert abs(frequencies - ph.smooth(*case).probs).max() < tolerance < abs(frequencies - ph.filter(*case).probs).max()


def test_impossible_data_are_treated_as_on_the_cpu():
    case = ph.HMM(3, [1, 0, 0], np.eye(3), ph.Categorical(np.eye(3))), [[0, 0], [0, 0, 1, 0]]
    with on_gpu():
        assert ph.log_likelihood(*case, by="sequence", device="cuda").tolist() == [0, -np.inf]
    for verb in ph.filter, ph.smooth, ph.viterbi, ph.sample_paths:
        expected = error_of(verb, *case)
        with on_gpu():
            assert error_of(verb, *case, device="cuda") == expected


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(RuntimeError, match=r"no such GPU.*Leave device= out"):
        ph.smooth(SYMBOLS, [0], device="cuda" if DEVICE == "cpu" else "cuda:99")
    with pytest.raises(ValueError, match='device: expected "cpu", "cuda"'):
        ph.viterbi(SYMBOLS, [0], device="gpu")
    assert ph.log_likelihood(SYMBOLS, [0], device=torch.device("cpu")) == pytest.approx(np.log(PI @ B[:, 0]))


def test_a_job_too_large_is_given_its_size(monkeypatch):
    def exhausted(*arguments, **options):
        cuda.log_likelihood(*arguments)
        if DEVICE == "cpu":
            raise torch.cuda.OutOfMemoryError
        torch.empty(2**50, device=DEVICE)

    monkeypatch.setattr(cuda, "sample_paths", exhausted)
    size = "8 steps of 3 states: .* the table of paths takes 0.0625 GiB. Pass fewer sequences or draws"
    with on_gpu(), pytest.raises(torch.cuda.OutOfMemoryError, match=size):
        ph.sample_paths(SYMBOLS, [0] * 8, draws=2**20, device="cuda")


def test_triton_waits_for_its_first_use():
    subprocess.run([sys.executable, "-c", "import ppl_hmm, sys; assert 'triton' not in sys.modules"], check=True)
