"""The exact verbs over a posterior, against each draw on its own."""

import subprocess
import sys
import tracemalloc
import warnings
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import GAUSSIAN, M, quick_posterior, simulated
from tests.support.workflow_cases import NORMAL, posterior_of, program, random_draws


@pytest.mark.parametrize("count", [3, 21])
def test_the_batch_is_the_mean_of_the_enumerated_draws(count):
    draws, parts, weights = random_draws(count), [[0.1, np.nan, 3.2, 2.0], [1.0], [4.0, -1.0]], [2, 1, 3]
    data, posterior = ph.Sequences(parts, weights=weights), posterior_of(*draws)
    each = [
        [brute_force.by_enumeration(d["pi"], d["A"], brute_force.normal_scores(d["loc"], d["scale"], p)) for p in parts]
        for d in draws
    ]
    for verb, field in ((ph.filter, "filtered"), (ph.smooth, "smoothed")):
        mean = np.mean([np.concatenate([getattr(part, field) for part in draw]) for draw in each], 0)
        assert_allclose(verb(NORMAL, data, posterior).probs, mean, atol=1e-12)
    logs = np.array([[part.log_likelihood for part in draw] for draw in each]) * weights
    assert_allclose(ph.log_likelihood(NORMAL, data, posterior, by="sequence"), logsumexp(logs, 0) - np.log(count))
    assert_allclose(ph.log_likelihood(NORMAL, data, posterior), logsumexp(logs.sum(1)) - np.log(count))
    paths = ph.sample_paths(NORMAL, data, posterior, draws=400 * count, seed=0)
    assert np.abs(paths.mean(0) - mean[:, 1]).max() < 4 * 0.5 / len(paths) ** 0.5


def test_a_sequence_that_is_cut_into_pieces():
    draws, values = random_draws(3), simulated(GAUSSIAN, 9000)
    for verb in (ph.filter, ph.smooth):
        mean = np.mean([verb(NORMAL, values, draw).probs for draw in draws], 0)
        assert_allclose(verb(NORMAL, values, posterior_of(*draws)).probs, mean, atol=1e-10)


def test_data_that_one_draw_rules_out():
    posterior = posterior_of({"B": M.emission.B}, {"B": [[0.5, 0.5, 0], [0.5, 0.5, 0]]})
    assert_allclose(ph.log_likelihood(M, [0, 2], posterior), ph.log_likelihood(M, [0, 2]) - np.log(2))
    for verb in (ph.filter, ph.smooth, ph.sample_paths, ph.pointwise_log_likelihood, ph.residuals):
        with pytest.raises(ValueError, match="step 1: impossible"):
            verb(M, [0, 2], posterior)


def test_memory_does_not_grow_with_the_draws():
    values, peaks = simulated(GAUSSIAN, 2000), []
    for posterior in [posterior_of(*random_draws(count)) for count in (16, 400, 4000)]:
        tracemalloc.start()
        ph.smooth(NORMAL, values, posterior)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.02 * (4000 * 2000 * 2 * 8)  # of a table for each draw; the parameters are copied


def test_the_posterior_of_another_model_is_refused():
    values = simulated(GAUSSIAN, 50)
    posterior = quick_posterior(NORMAL, values)
    others = [
        ph.HMM(3, emission=ph.Normal()),
        ph.HMM(["calm", "wild"], emission=ph.Normal()),
        ph.HMM(2, emission=ph.Poisson()),
        ph.HMM(2, A=[[None, None], [0, 1]], emission=ph.Normal()),
        ph.HMM(2, "stationary", emission=ph.Normal()),
        ph.HMM(2, emission=ph.Normal(scale=ph.Shared())),
        ph.HMM(2, emission=ph.Normal(ph.Formula("lag(y)"))),
        ph.HMM(2, emission=ph.Emission(dist.Laplace)),
        ph.HMM(2, [0.5, 0.5], emission=ph.Normal()),
        program,
    ]
    scoring = partial(ph.pointwise_log_likelihood, by="next")
    verbs = [ph.smooth, scoring, ph.posterior_predictive, ph.residuals, ph.derived]
    for other in others:
        for verb in [*verbs, lambda model, data, params: ph.Stream(model, params).update(data)]:
            with pytest.raises(ValueError, match=r"params|scale"):
                verb(other, np.abs(values.round()), posterior)


READ_BACK = """
import sys, arviz as az, numpy as np, ppl_hmm as ph
model, posterior, days = ph.load(sys.argv[1]), az.from_netcdf(sys.argv[2]), ["b", "c", "c", "b"]
ph.sample_paths(model, days, posterior), ph.simulate(model, 3, posterior), ph.residuals(model, days, posterior)
ph.posterior_predictive(model, days, posterior), ph.derived(model, days, posterior)
stream = ph.Stream(model, posterior)
stream.update(days)
scored = ph.pointwise_log_likelihood(model, days, posterior)
print(ph.smooth(model, days, posterior).probs[0, 0], ph.forecast(model, days, posterior, steps=1).probs[0, 0])
print(stream.log_likelihood, float(scored.log_likelihood["z_obs"].sum()))
"""


def test_a_posterior_from_netcdf_works_in_a_new_process(tmp_path):
    model, days = ph.HMM(["<b>", "$x$"]), ["b", "c", "c", "b"]
    data = list("aabbbcccab" * 3)
    posterior = ph.pointwise_log_likelihood(model, data, quick_posterior(model, data))
    ph.posterior_predictive(model, data, posterior).to_netcdf(str(tmp_path / "posterior.nc"))
    ph.save(model, tmp_path / "model.json")
    command = [sys.executable, "-c", READ_BACK, tmp_path / "model.json", tmp_path / "posterior.nc"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [
        ph.smooth(model, days, posterior).probs[0, 0],
        ph.forecast(model, days, posterior, steps=1).probs[0, 0],
        ph.log_likelihood(model, days, posterior),
        ph.pointwise_log_likelihood(model, days, posterior).log_likelihood["z_obs"].sum(),
    ]
    assert_allclose(np.array(done.stdout.split(), float), expected)


def test_a_structured_posterior_keeps_its_coding_in_netcdf(tmp_path):
    rng, path = np.random.default_rng(0), str(tmp_path / "posterior.nc")
    frame = pd.DataFrame({"id": np.repeat(list("abc"), 9), "y": rng.gamma(2, size=27), "k": rng.choice(["u", "v"], 27)})
    emission = ph.Independent(y=ph.Emission(dist.Gamma), k=ph.Categorical())
    model = ph.HMM(2, A=ph.Formula("lag(y) + (1 | id)"), emission=emission)
    data = ph.Sequences(frame, columns=["k", "y"], by="id")
    posterior = quick_posterior(model, data, draws=5, chains=1)
    posterior.to_netcdf(path)
    read_back, last = az.from_netcdf(path), frame[frame["id"] == "c"]
    stream = ph.Stream(model, read_back, columns=["k", "y"])
    assert_allclose(stream.update(last), ph.filter(model, data, posterior)[2].probs)
    assert_allclose(stream.forecast(1, draws=5).probs, ph.forecast(model, data, posterior, steps=1, draws=5)[2].probs)


def test_the_posterior_of_other_durations_is_refused():
    def staying(durations):
        return ph.HMM(2, [0.5, 0.5], emission=ph.Normal([0, 2], 1), durations=durations)

    model, values = staying(ph.Emission(torch.distributions.Geometric)), [0.0, 0.5, 2.0, 2.5]
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):
        posterior = ph.sample_posterior(model, values, draws=10, warmup=20, chains=1, seed=0)
    assert np.isfinite(ph.log_likelihood(model, values, posterior))
    with pytest.raises(ValueError, match="its durations are Geometric, and this one's Binomial"):
        ph.log_likelihood(staying(ph.Emission(torch.distributions.Binomial, total_count=9)), values, posterior)
