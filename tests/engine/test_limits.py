"""Counts that could only fill the memory or run for days are refused before any work."""

import numpy as np
import pytest
import xarray as xr

import ppl_hmm as ph
from ppl_hmm.inference.nutpie_adapter import sample_nuts
from tests.support.common import COUNTS, unknown

MODEL, UNREAD = unknown(COUNTS), object()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 10**5}, "chains: expected at most 10,000,"),
        ({"thin": 2**64}, "thin: expected at most 100,000,"),
        ({"warmup": np.int64(10**9), "method": "svi"}, "warmup: expected at most 10,000,000,"),
        ({"draws": 10**9, "method": "nuts"}, "past the limit of 16 GiB"),
        ({"draws": np.int32(10**5), "thin": np.int32(10**5)}, "40,000,000,000 sweeps, past the limit"),
    ],
)
def test_a_posterior(options, message):
    with pytest.raises(ValueError, match=message):
        ph.sample_posterior(MODEL, UNREAD, **options)


def test_nuts_counts_what_it_holds_beside_the_draws():
    with pytest.raises(ValueError, match="every NUTS draw"):
        sample_nuts(UNREAD, np.zeros((4, 1)), draws=10**8)


def test_a_prior():
    with pytest.raises(ValueError, match=r"draws: .* past the limit of 16 GiB"):
        ph.prior_predictive(MODEL, UNREAD, draws=10**7)


def test_a_fit():
    with pytest.raises(ValueError, match="max_iter: expected at most 100,000,000,"):
        ph.fit(MODEL, UNREAD, max_iter=10**12)
    assert ph.fit(MODEL, [0, 1, 9, 8], max_iter=10**8, init={"rate": [1, 9]}).converged


def test_a_stream():
    with pytest.raises(ValueError, match="lag: expected at most 1,000,000,"):
        ph.Stream(COUNTS, lag=2**63)
    with pytest.raises(ValueError, match=r"lag: .* past the limit of 16 GiB"):
        ph.Stream(COUNTS, xr.Dataset({"rate": (("draw", "state"), np.ones((4000, 2)))}), lag=10**6)
    assert ph.Stream(COUNTS, lag=np.int64(10**6)).update([1, 9]).shape == (2, 2)
