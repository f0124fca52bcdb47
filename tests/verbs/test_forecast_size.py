"""A forecast's memory grows in proportion to the subjects."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import ppl_hmm as ph


def peak_bytes(formula, subjects):
    rng, names = np.random.default_rng(0), [f"subject {number}" for number in range(subjects)]
    frame = pd.DataFrame({"id": np.repeat(names, 4), "x": rng.random(4 * subjects), "y": rng.random(4 * subjects)})
    future = pd.DataFrame({"id": np.repeat(names, 2), "x": rng.random(2 * subjects)})
    data = ph.Sequences(frame, columns="y", by="id")
    model = ph.HMM(2, [0.5, 0.5], ph.Formula(formula), ph.Normal(ph.Formula(formula), 1)).resolve(data)
    params = {name: rng.random(model.shapes[name]) for name, site in model.parameters.items() if not site.is_fixed}
    tracemalloc.start()
    try:
        ph.forecast(model, data, params, steps=2, future=future, draws=2, seed=0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("formula", ["x + (1 | id)", "lag(y) + (1 + x | id)"])
def test_with_covariates_and_random_effects(formula):
    peak_bytes(formula, 10)  # loads the kernels
    assert peak_bytes(formula, 2000) < 5 * peak_bytes(formula, 500)
