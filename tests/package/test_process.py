"""What the verbs do to the process around them: generators, threads, signals, memory and the compiler."""

import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_array_equal
from tqdm import tqdm

import ppl_hmm as ph
from tests.support.common import EXAMPLES, STICKY, B, dirichlet, draws_of, quick_posterior, simulated

PRIOR = ph.HMM(2, [0.5, 0.5], dirichlet([2, 2]), ph.Categorical(B))


def random_results(seed, steps=200):
    data = simulated(STICKY, steps)
    return [
        ph.simulate(PRIOR, 50, seed=seed).observations,
        ph.sample_paths(STICKY, data, draws=5, seed=seed),
        ph.fit(ph.HMM(2), data, restarts=4, seed=seed).history,
        draws_of(quick_posterior(PRIOR, data, seed=seed), "A"),
    ]


def global_state():
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return pickle.dumps([generators, str(torch.get_default_dtype()), list(pyro.get_param_store())])


def test_seeds_repeat_and_no_global_generator_is_touched():
    before = global_state()
    for first, again, other, unseeded in zip(*map(random_results, (1, 1, 2, None))):
        assert_array_equal(first, again)
        assert not np.array_equal(first, other)
        assert not np.array_equal(first, unseeded)
    assert global_state() == before


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_threads_get_the_answers_that_they_would_alone():
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(random_results, range(8)))
    for seed, results in enumerate(together):
        assert all(map(np.array_equal, results, random_results(seed)))


IN_A_NEW_PROCESS = """
import pickle, sys
from numba.core import event
from tests.package.test_process import random_results
with event.install_recorder("numba:compile") as compiled:
    results = random_results(1, 50_000)
sys.stdout.buffer.write(pickle.dumps((results, [str(each.data["dispatcher"]) for _, each in compiled.buffer])))
"""


@pytest.mark.parametrize("threads", [1, 5])
def test_a_second_process_compiles_nothing_and_agrees_at_any_thread_count(threads):
    here = random_results(1, 50_000)
    output = subprocess.check_output(
        [sys.executable, "-c", IN_A_NEW_PROCESS],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_NUM_THREADS": str(threads)},
    )
    there, compiled = pickle.loads(output)
    assert compiled == []
    assert all(map(np.array_equal, here, there))


def test_ctrl_c_stops_every_chain(monkeypatch):
    data, blocks, once = simulated(STICKY, 2000), [], threading.Lock()

    def interrupt_once(bar, sweeps):
        blocks.append(sweeps)
        if once.acquire(blocking=False):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(tqdm, "update", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        ph.sample_posterior(ph.HMM(2), data, warmup=100_000, seed=0)
    monkeypatch.undo()
    assert sum(blocks) < 50_000
    assert draws_of(quick_posterior(ph.HMM(2), data), "A").shape == (4, 20, 2, 2)


INTERRUPTED = """
import os, signal, threading
import numpy as np, ppl_hmm as ph
signal.signal(signal.SIGINT, signal.default_int_handler)
data = np.random.default_rng(0).integers(5, size=20_000)
ph.fit(ph.HMM(4), data, max_iter=2, tol=0)
for _ in range(10):
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            ph.fit(ph.HMM(4), data, seed=0)
    except KeyboardInterrupt:
        print("heard")
"""


def test_ctrl_c_inside_a_kernel_does_not_crash_the_process():
    output = subprocess.check_output([sys.executable, "-c", INTERRUPTED], cwd=Path(__file__).parents[2], timeout=600)
    assert output.split() == [b"heard"] * 10


@pytest.mark.parametrize("model", EXAMPLES.values(), ids=EXAMPLES)
def test_the_likelihood_needs_no_memory_for_each_step(model):
    data = simulated(model, 2_000_000)
    ph.log_likelihood(model, data[:50_000])
    tracemalloc.start()
    try:
        ph.log_likelihood(model, data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Seams grow as the square root of the steps. One more byte a step would go over.
    assert peak < 1.5 * len(data)
