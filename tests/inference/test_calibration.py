"""The quick form of benchmarks/calibration.py."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from scipy.special import softmax

import ppl_hmm as ph
from benchmarks import calibration
from benchmarks.calibration import REJECTED_BELOW, gibbs, nuts, structured
from ppl_hmm.chain.running import isolated
from tests.support.common import GAUSSIAN, PI, A, draws_of, quick_posterior, simulated


@pytest.mark.parametrize("family", calibration.FAMILIES)
def test_gibbs_is_calibrated_and_its_forecasts_cover(family):
    found = gibbs(family, 60)
    assert found.p_value > REJECTED_BELOW
    assert stats.kstest(found.places, "uniform").pvalue > REJECTED_BELOW


@pytest.mark.parametrize("name", calibration.COMPILED)
def test_compiled_blocks_are_calibrated(name):
    assert structured(name, 30).p_value > REJECTED_BELOW


def test_so_few_data_sets_reject_a_block_that_overcounts_them():
    assert structured("shared variance", 30, weight=9).p_value < REJECTED_BELOW


def distances(name, weight=1):
    """From the exact posterior's means, and in the logs of its standard deviations; both in standard deviations.

    That posterior is found by weighting draws from the prior with their likelihood.
    """
    model, columns = calibration.STRUCTURES[name]
    steps = 12 // len(columns)
    data, seen = (calibration.simulated(name, np.random.default_rng(1), steps, each)[1] for each in (1, weight))
    model, exact, found = model.resolve(data), {}, []
    with isolated(0):
        for site, parameter in model.parameters.items():
            if (prior := parameter.prior) is not None:
                shape = model.shapes[site][: len(model.shapes[site]) - len(prior.event_shape)]
                exact[site] = prior.expand(shape).sample((2000 if name == "durations" else 10_000,)).numpy()
    draws = xr.Dataset({site: (("chain", "draw", *model.parameters[site].dims), v[None]) for site, v in exact.items()})
    scored = ph.pointwise_log_likelihood(model, data, xr.DataTree.from_dict({"posterior": draws}), by="sequence")
    weights = softmax(scored.log_likelihood["z_obs"].to_numpy().ravel())
    assert 1 / (weights @ weights) > 150
    posterior = quick_posterior(model, seen, method="gibbs", draws=300, chains=1, relabel=False)
    for site, values in exact.items():
        mean, drawn = np.average(values, 0, weights), draws_of(posterior, site)[0]
        sd = np.average((values - mean) ** 2, 0, weights) ** 0.5
        found += [np.ravel((drawn.mean(0) - mean) / sd), np.log(drawn.std(0) / sd).ravel()]
    return np.abs(np.concatenate(found))


@pytest.mark.parametrize("name", calibration.IN_PYTHON)
def test_blocks_that_are_too_slow_for_many_data_sets_give_the_exact_posterior_of_one(name):
    assert distances(name).max() < 0.45  # four standard errors, if 80 of the draws count


def test_one_data_set_rejects_a_block_that_overcounts_it():
    assert distances("ZeroInflated", weight=4).max() > 0.45


def test_nuts_is_calibrated():
    assert nuts(60, together=60).p_value > REJECTED_BELOW


def test_a_sampler_that_overcounts_the_data_is_rejected():
    assert gibbs("Normal", 60, weight=4).p_value < REJECTED_BELOW


def test_intervals_cover_at_their_stated_rate():
    series = simulated(GAUSSIAN, 2000 * 8).reshape(2000, 8)

    def misses_by(model, level):
        lower, upper = ph.forecast(model, list(series[:, :6]), steps=2, draws=500, seed=0).interval(level)
        later = series[:, 6:].reshape(-1)
        return abs(np.mean((lower <= later) & (later <= upper)) - level) / (level * (1 - level) / 2000) ** 0.5

    assert misses_by(GAUSSIAN, 0.5) < 3.5 and misses_by(GAUSSIAN, 0.9) < 3.5
    assert misses_by(ph.HMM(2, PI, A, ph.Normal([0, 3], 0.7)), 0.9) > 3.5
