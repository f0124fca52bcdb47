"""Checks that need a process of their own. They share one, which prints the name of each that passes."""

import collections
import faulthandler
import gc
import multiprocessing
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import joblib
import numba
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph
from ppl_hmm.kernels.jit import kernel

Y = np.random.default_rng(0).normal(size=120) + 4 * (np.arange(120) // 15 % 2)
KNOWN = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Normal([0, 4], 1))
DATA = ph.Sequences(pd.DataFrame({"y": Y, "x": np.cos(np.arange(120))}), columns="y")


def program(y):
    loc = pyro.sample("loc", dist.Normal(2.0, 5.0).expand([2]).to_event(1))
    ph.hidden_chain("z", [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], dist.Laplace(loc, 1.0), obs=y)


def answers(executor=None):
    """Through our threads, nutpie's, torch's and BLAS's."""
    faulthandler.dump_traceback_later(500, exit=True) if multiprocessing.parent_process() else None
    short = {"draws": 5, "warmup": 10, "chains": 2, "seed": 0, "progress": True, "executor": executor}
    posterior = ph.sample_posterior(program, Y, **short)
    return [
        ph.fit(ph.HMM(2, A=ph.Formula("x"), emission=ph.Normal()), DATA, restarts=2, seed=0, executor=executor).aic,
        float(ph.sample_posterior(ph.HMM(2, emission=ph.Normal()), Y, **short).posterior["loc"].sum()),
        ph.log_likelihood(program, Y, posterior),
        ph.log_likelihood(program, np.tile(Y, 1000), {"loc": [0.0, 4.0]}),
    ]


class Sorted(collections.namedtuple("Sorted", "low high")):
    def __new__(cls, a, b):
        return super().__new__(cls, *sorted((a, b)))


def numba_builds_other_peoples_results_as_it_did():
    assert numba.njit(lambda a, b: Sorted(a, b))(2, 1) == (1, 2)


class Found(NamedTuple):
    values: np.ndarray
    count: int


_raise = numba.types.ExternalFunction("raise", numba.int32(numba.int32))


@kernel
def interrupted(number):
    _raise(number)
    return Found(np.empty(3), 1), np.empty(2)


def ctrl_c_in_a_kernel_is_raised_after_it():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert interrupted(np.int32(0))[0].count == 1
    try:
        interrupted(np.int32(signal.SIGINT))
        time.sleep(5)
    except KeyboardInterrupt:
        return
    raise AssertionError("it was not heard")


def the_start_method_and_the_filters_are_left_alone():
    filters, before = warnings.filters, list(warnings.filters)
    answers()
    ph.Sequences([1, 2], time=["13/01/2020", "14/01/2020"])
    assert (
        warnings.filters is filters
        and [entry for entry in filters if entry[0] == "ignore" or entry in before] == before
    )
    assert multiprocessing.get_start_method(allow_none=True) is None


def forked_workers_give_the_same_answers():
    expected, forking = answers(), multiprocessing.get_context("fork")
    torch.ones(10**6).exp().sum()  # starts OpenMP's threads, as a user's own work would
    with ProcessPoolExecutor(1, forking) as pool:
        assert answers(pool) == expected
    with forking.Pool(1) as pool:
        assert pool.apply(answers) == expected
    assert joblib.Parallel(2, backend=forking)([joblib.delayed(answers)()]) == [expected]


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def a_forked_worker_lets_go_of_its_data():
    def work():
        held = weakref.ref(long := np.tile(Y, 3000))
        ph.smooth(KNOWN, long)
        del long
        time.sleep(0.2)
        gc.collect()
        assert held() is None

    work()
    in_a_child(work)


def a_fork_waits_for_a_program_on_another_thread():
    began, params = threading.Event(), {"loc": [0.0, 4.0]}

    def slow(y):
        began.set()
        time.sleep(0.3)
        program(y)

    (thread := threading.Thread(target=ph.log_likelihood, args=(slow, Y, params))).start()
    began.wait()
    in_a_child(lambda: ph.log_likelihood(program, Y, params))
    thread.join()


CHECKS = [
    numba_builds_other_peoples_results_as_it_did,
    ctrl_c_in_a_kernel_is_raised_after_it,
    the_start_method_and_the_filters_are_left_alone,
    forked_workers_give_the_same_answers,
    a_forked_worker_lets_go_of_its_data,
    a_fork_waits_for_a_program_on_another_thread,
]

if __name__ == "__main__":
    warnings.simplefilter("ignore", ph.ConvergenceWarning)
    for check in CHECKS:
        check()
        print(check.__name__, flush=True)
