"""Long data, which are scored or drawn a block at a time."""

import tracemalloc

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import ppl_hmm as ph
from ppl_hmm.chain import declaration
from ppl_hmm.model import tables
from ppl_hmm.model.families import generic
from tests.support.structured_cases import CASES, PI, A


@pytest.mark.parametrize("name", CASES)
def test_scores_do_not_depend_on_the_blocks(name, monkeypatch):
    case = CASES[name]
    frame = case.simulated([500, 200], seed=0)
    frame.loc[frame.index[250:520], list(case.columns)] = np.nan  # all of one block
    whole = ph.smooth(case.model, case.read(frame), case.values).probs
    monkeypatch.setattr(tables, "_BLOCK", 1)
    monkeypatch.setattr(generic, "_BLOCK", 50)
    assert_allclose(ph.smooth(case.model, case.read(frame), case.values).probs, whole, atol=1e-12)


@pytest.mark.parametrize(("kind", "stray"), [(dist.Gamma, 0.0), (dist.Gamma, -1.0), (dist.Geometric, 0.5)])
def test_the_first_stray_value_is_named_in_any_block(kind, stray, monkeypatch):
    monkeypatch.setattr(generic, "_BLOCK", 50)
    y = np.arange(1.0, 301)
    y[[3, 170, 280]] = np.nan, stray, stray
    with pytest.raises(ValueError, match="step 170: expected a value inside the support"):
        ph.HMM(2, emission=ph.Emission(kind)).resolve(y)


@pytest.mark.parametrize("size", [3, 20])
def test_a_diagonal_covariance_of_any_size(size):
    rng = np.random.default_rng(0)
    loc, scale, y = rng.normal(size=(2, size)), rng.uniform(1, 2, (2, size)), rng.normal(size=(5, size))
    model = ph.HMM(2, PI, [PI, PI], ph.DiagonalNormal(loc, scale))
    expected = logsumexp(stats.norm(loc, scale).logpdf(y[:, None]).sum(-1) + np.log(PI), 1).sum()
    assert_allclose(ph.log_likelihood(model, y), expected)


def test_a_stationary_start_or_a_shared_scale_needs_no_table_of_scores():
    model, y = ph.HMM(2, "stationary", emission=ph.Normal(scale=ph.Shared())), np.resize([0.1, 0.7, 3.2], 10**6)
    y, values = y + np.linspace(0, 1, len(y)), {"A": A, "loc": [0, 3], "scale": 1.5}
    expected = ph.log_likelihood(ph.HMM(2, [2 / 3, 1 / 3], A, ph.Normal([0, 3], 1.5)), y)
    tracemalloc.start()
    found, peak = ph.log_likelihood(model, y, values), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx(expected, rel=1e-12) and peak < y.nbytes / 2


@pytest.mark.parametrize("most", [30, 2**20])
def test_a_program_draws_each_step_from_its_own_state_and_little_more(most, monkeypatch):
    monkeypatch.setattr(declaration, "_MOST_DRAWN", most)
    sizes, means = [], 100 * torch.arange(10.0).reshape(5, 2)

    class Counted(dist.MultivariateNormal):
        def sample(self, shape=()):
            sizes.append((drawn := super().sample(shape)).numel())
            return drawn

    def program(data):
        ph.hidden_chain("z", torch.ones(5) / 5, torch.ones(5, 5) / 5, Counted(means, torch.eye(2)), obs=data)

    drawn = ph.simulate(program, 2000, seed=0)
    noise = (drawn.observations - means.numpy()[drawn.path]).ravel()
    assert stats.kstest(noise, "norm").pvalue > 1e-3 and len(np.unique(noise)) == len(noise)
    assert max(sizes) <= most and sum(sizes) < 3 * len(noise)
