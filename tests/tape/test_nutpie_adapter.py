"""The adapter against closed-form targets, and each of nutpie's traps."""

import _thread
import itertools
import threading

import arviz as az
import numpy as np
import pytest
import torch

from ppl_hmm import progress
from ppl_hmm.inference.nutpie_adapter import sample_nuts
from ppl_hmm.tape import compile_density

MEAN = np.array([1.0, -2.0])
COVARIANCE = np.array([[1.0, 9.0], [9.0, 100.0]])


def standard_normal(x):
    return -x @ x / 2, -x


def within_error(values, expected):
    return abs(values.mean() - expected) < 4 * values.std() / np.sqrt(az.ess(values, method="mean"))


def test_compiled_correlated_normal_has_the_exact_moments():
    target = torch.distributions.MultivariateNormal(torch.tensor(MEAN), torch.tensor(COVARIANCE))
    result = sample_nuts(compile_density(target.log_prob, MEAN).new_evaluator, np.zeros((4, 2)), draws=2000, seed=0)
    assert result.draws.shape == (4, 2000, 2)
    first, second = np.moveaxis(result.draws - MEAN, -1, 0)
    for values, expected in [(first, 0), (second, 0), (first**2, 1), (first * second, 9), (second**2, 100)]:
        assert within_error(values, expected)
    # Negative control: a run too noisy to reject a slightly wrong target would prove nothing above.
    assert not within_error(first, 0.15)
    assert not within_error(second**2, 125)

    stats = result.stats
    assert set(stats) == {"diverging", "energy", "tree_depth", "lp", "step_size", "n_steps", "acceptance_rate"}
    assert {values.shape for values in stats.values()} == {(4, 2000)}
    np.testing.assert_allclose(stats["lp"], target.log_prob(torch.tensor(result.draws)), rtol=1e-10)
    assert stats["diverging"].dtype == bool
    assert not stats["diverging"].any()


def test_each_chain_starts_at_its_own_start_even_where_the_gradient_is_zero():
    def separate_wells(x):
        return standard_normal(x - 100 * np.round(x / 100))

    starts = np.array([[300.0, 0], [-100, 0], [0, 200], [500, 500], [0, 0]])
    draws = sample_nuts(lambda: separate_wells, starts, draws=200, seed=0).draws
    np.testing.assert_allclose(draws.mean(1), starts, atol=1)
    assert (draws.std(1) > 0.5).all()


def test_the_seed_decides_the_draws_at_any_thread_count():
    def run(seed, threads):
        return sample_nuts(lambda: standard_normal, np.ones((3, 2)), draws=50, seed=seed, threads=threads).draws

    first = run(7, 1)
    np.testing.assert_array_equal(first, run(7, 3))
    assert not np.isin(first, run(8, 1)).any()
    assert not np.isin(first[0], first[1]).any()


def test_settings_reach_the_sampler(capsys, monkeypatch):
    def run(**settings):
        return sample_nuts(lambda: standard_normal, np.ones((1, 20)), draws=100, seed=0, **settings).stats

    assert run(target_accept=0.99)["step_size"].mean() < run(target_accept=0.6)["step_size"].mean() / 2
    assert run(max_depth=1)["tree_depth"].max() == 1
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_DELAY", 0)
    run(is_quiet=False, warmup=50)
    assert "150/150" in capsys.readouterr().err


@pytest.mark.parametrize("outside", [-np.inf, np.nan])
def test_an_impossible_point_is_a_divergence(outside):
    def half_normal(x):
        return standard_normal(x) if x[0] > 0 else (outside, np.full(1, np.nan))

    result = sample_nuts(lambda: half_normal, [[1.0]], draws=200, seed=0)
    assert (result.draws > 0).all()
    assert result.stats["diverging"].any()
    with pytest.raises(ValueError, match=r"starts\[1\]: expected a finite"):
        sample_nuts(lambda: half_normal, [[1.0], [-1.0]], draws=10)


def density_that_calls(action, at_call):
    calls = itertools.count()

    def density(x):
        if next(calls) == at_call:
            action()
        return standard_normal(x)

    return density, calls


@pytest.mark.parametrize("at_call", [0, 3, 500])
def test_an_exception_arrives_with_its_own_traceback(at_call):
    density, _ = density_that_calls(lambda: 1 / 0, at_call)
    with pytest.raises(ZeroDivisionError) as caught:
        sample_nuts(lambda: density, np.ones((3, 2)), draws=10**6, seed=0)
    assert [entry.name for entry in caught.traceback][-2:] == ["density", "<lambda>"]


def test_ctrl_c_raises_and_stops_every_chain():
    density, calls = density_that_calls(_thread.interrupt_main, 500)
    with pytest.raises(KeyboardInterrupt):
        sample_nuts(lambda: density, np.ones((3, 2)), draws=10**6, seed=0)
    assert next(calls) < 10**6
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nuts")]


@pytest.mark.parametrize("settings", [{"starts": [1.0]}, {"draws": 0}, {"warmup": 0}, {"target_accept": 1.0}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        sample_nuts(lambda: standard_normal, **{"starts": [[1.0]], "draws": 10, **settings})
