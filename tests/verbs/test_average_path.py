"""`viterbi` over a posterior, against a listing of every path at every draw."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import ppl_hmm as ph

DATA = [np.array([0.4, 1.1, np.nan, 0.9, 0.2, 1.3]), np.array([1.0, 0.6, 0.8])]
LABELS = [[None] * 5 + [1], [None] * 3]


def program(data):
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    loc = pyro.sample("loc", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    return ph.hidden_chain("z", torch.ones(2) / 2, A, dist.Normal(loc, 0.5), obs=data)


MODELS = {
    "HMM": ph.HMM(2, [0.5, 0.5], emission=ph.Normal(scale=0.5)),
    "program": program,
    "durations": ph.HMM(2, [0.5, 0.5], emission=ph.Normal(scale=0.5), durations=ph.Poisson([1.0, 2.0])),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_sequence_gets_the_best_path_that_is_likeliest_on_average(name):
    model, data, is_first_draws = MODELS[name], ph.Sequences(DATA, labels=LABELS, weights=[2, 1]), []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        drawn = {"loc": (("draw", "state"), rng.normal([0.3, 1.2], 0.5, (6, 2)))}
        drawn |= {} if name == "durations" else {"A": (("draw", "state", "to_state"), rng.dirichlet([1, 1], (6, 2)))}
        posterior, draws = xr.Dataset(drawn), [{key: own[n] for key, (_, own) in drawn.items()} for n in range(6)]
        found = ph.viterbi(model, data, posterior)
        for number, (values, labels) in enumerate(zip(DATA, LABELS)):
            tables = [ph.all_paths(model, ph.Sequences(values, labels=labels), draw) for draw in draws]
            means = sum(table.set_index("path")["posterior"] for table in tables)
            best = max((table["path"][0] for table in tables), key=dict(means.items()).__getitem__)
            assert tuple(found[number].path) == best
            is_first_draws.append(best == tables[0]["path"][0])
        assert_allclose(found.log_prob, ph.log_joint(model, data, found, posterior))
    assert not all(is_first_draws)


def test_draws_that_agree_give_their_own_path():
    model, values = MODELS["HMM"], {"A": [[0.9, 0.1], [0.2, 0.8]], "loc": [0.0, 1.0]}
    dims = {"A": ("draw", "state", "to_state"), "loc": ("draw", "state")}
    posterior = xr.Dataset({name: (dims[name], list(itertools.repeat(own, 300))) for name, own in values.items()})
    found, expected = ph.viterbi(model, DATA, posterior), ph.viterbi(model, DATA, values)
    assert found.path.tolist() == expected.path.tolist()
    assert_allclose([found.log_prob, found[1].log_prob], [expected.log_prob, expected[1].log_prob])
