"""Restarts and chains on an executor give what they give here."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")

TRUTH = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ph.Normal([1, 4], 0.3))
VALUES = np.abs(ph.simulate(TRUTH, 120, seed=0).observations)


class Counting(ThreadPoolExecutor):
    tasks = 0

    def submit(self, *arguments, **options):
        self.tasks += 1
        return super().submit(*arguments, **options)


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("cluster")
        return
    with (
        Counting(3)
        if request.param == "threads"
        else ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool
    ):
        yield pool


def model_of(kind):
    def program(values):  # local, and reading a parameter that only this process has learned
        A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        loc = pyro.sample("loc", dist.Normal(0, 5).expand([2]).to_event(1))
        scale = pyro.param("scale", torch.tensor(2.0), dist.constraints.positive)
        ph.hidden_chain("z", [0.5, 0.5], A, dist.StudentT(4, loc, scale), obs=values)

    if kind == "program":
        return program
    return ph.HMM(2, emission=ph.Normal() if kind == "conjugate" else ph.Emission(dist.Gamma))


@pytest.mark.parametrize("kind", ["conjugate", "structured", "program"])
def test_the_same_seed_gives_the_same_fit_and_draws(executor, kind):
    model, options, before = model_of(kind), {"draws": 20, "warmup": 30, "chains": 2}, getattr(executor, "tasks", 0)
    with pyro.get_param_store().scope():
        pyro.param("scale", torch.tensor(0.3), dist.constraints.positive)
        fits = [ph.fit(model, VALUES, restarts=8, seed=0, executor=given) for given in (executor, None)]
        assert getattr(executor, "tasks", np.inf) >= before + 8
        drawn = [ph.sample_posterior(model, VALUES, seed=0, executor=given, **options) for given in (executor, None)]
    assert_allclose(fits[0].history, fits[1].history, 1e-12)
    for name, draws in drawn[0].posterior.data_vars.items():
        assert_allclose(draws, drawn[1].posterior[name], 1e-9)
        assert not np.allclose(draws[0], draws[1])


@pytest.mark.parametrize("method", ["map", "mle"])
@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (ph.HMM(2, "stationary", emission=ph.Normal(loc=ph.Formula("lag(y)"))), 120),
        (ph.HMM(3, emission=ph.Normal(scale=ph.Shared())), 120),
        (ph.HMM(2, emission=ph.Mixture(ph.Normal(), components=3)), 30),  # without priors, some of its starts collapse
    ],
    ids=["regression", "shared", "mixture"],
)
def test_the_starts_of_a_structured_em_are_spread_too(executor, model, steps, method):
    data, before = ph.Sequences(pd.DataFrame({"y": VALUES[:steps]}), columns="y"), getattr(executor, "tasks", 0)
    spread, here = (ph.fit(model, data, method=method, restarts=8, seed=0, executor=own) for own in (executor, None))
    assert getattr(executor, "tasks", np.inf) >= before + 8
    assert_allclose(spread.history, here.history, 1e-9)
    for name, values in here.params.items():
        assert_allclose(spread.params[name], values, 1e-6, 1e-9)


def test_anything_else_is_refused():
    with pytest.raises(
        TypeError, match=r"executor: expected a concurrent\.futures\.Executor or a Dask client, got int"
    ):
        ph.fit(model_of("conjugate"), VALUES, executor=4)
