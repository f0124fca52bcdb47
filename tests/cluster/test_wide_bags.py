"""One family over many columns, on a bag."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph

bag = pytest.importorskip("dask.bag")


@pytest.mark.parametrize("family", [ph.Poisson(), ph.Categorical()], ids=["counts", "symbols"])
def test_a_bag_gives_the_fit_of_its_arrays(client, family):
    rng = np.random.default_rng(0)
    # The long one is scored by a matrix product, and the short ones by a table.
    parts = [rng.poisson(0.5 + np.arange(steps)[:, None] // 20 % 2, (steps, 8)) for steps in (30, 700, 50)]
    model, options = ph.HMM(2, emission=ph.Independent(family)), {"restarts": 1, "max_iter": 4, "tol": 0, "seed": 0}
    here, there = (ph.fit(model, data, **options) for data in (parts, bag.from_sequence(parts, npartitions=3)))
    assert there.params.coords == here.params.coords
    assert_allclose(there.history, here.history)
