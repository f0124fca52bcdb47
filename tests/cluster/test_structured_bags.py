"""Every model whose statistics add up is learned from a Dask bag as it is in memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.support.common import quick_posterior
from tests.support.structured_cases import CASES

db = pytest.importorskip("dask.bag")


def both_ways(name):
    case = CASES[name]
    frame = case.simulated([60, 5, 90, 45], seed=0)
    frame.loc[frame.index[7::31], case.columns[0]] = np.nan
    parts = [case.read(part, weights=[1 + number % 2]) for number, part in frame.groupby("id")]
    return db.from_sequence(parts, npartitions=2), case.read(frame, weights=[1, 2, 1, 2])


@pytest.mark.parametrize(
    "name", ["diagonal", "autoregression", "trials in a column", "streams", "mixture", "the manual's family"]
)
def test_em_takes_the_same_steps(client, name):
    case = CASES[name]
    found, expected = (ph.fit(case.model, data, init=case.values, tol=0, max_iter=3) for data in both_ways(name))
    assert repr(found.resolved) == repr(expected.resolved)
    assert_allclose([*found.history, found.bic], [*expected.history, expected.bic], 1e-9)
    for site, value in expected.params.items():
        assert_allclose(found.params[site], value, 1e-7, 1e-9)


@pytest.mark.parametrize("name", ["autoregression", "the manual's family"])
def test_gibbs_takes_the_same_steps(client, name):
    options = {"method": "gibbs", "draws": 4, "warmup": 2, "chains": 1}
    found, expected = (quick_posterior(CASES[name].model, data, **options).posterior for data in both_ways(name))
    for site, drawn in expected.data_vars.items():
        assert_allclose(found[site], drawn, 1e-6, 1e-9)
