"""The quick form of benchmarks/calibration.py."""

import numpy as np
import pytest
from scipy import stats

import ppl_hmm as ph
from benchmarks import calibration
from benchmarks.calibration import REJECTED_BELOW, gibbs, nuts
from tests.support.common import GAUSSIAN, PI, A, simulated


@pytest.mark.parametrize("family", calibration.FAMILIES)
def test_gibbs_is_calibrated_and_its_forecasts_cover(family):
    found = gibbs(family, 60)
    assert found.p_value > REJECTED_BELOW
    assert stats.kstest(found.places, "uniform").pvalue > REJECTED_BELOW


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
