"""`best_paths` and `all_paths` against a listing of every path."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph
from models.weather import DAYS, weather
from tests.support.brute_force import every_path, log, log_joints, symbol_scores, with_labels


def coarse_chances(rng, *shape):
    """Rows with many zeros and ties."""
    weights = rng.integers(3, size=shape) + np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])]
    return weights / weights.sum(-1, keepdims=True)


def random_case(seed):
    """A model, ragged data with gaps, labels and weights, and the log-probability of every joint path."""
    rng = np.random.default_rng(seed)
    states, lengths = rng.integers(1, 4), rng.integers(1, 4, size=rng.integers(1, 3))
    pi, A, B = coarse_chances(rng, states), coarse_chances(rng, states, states), coarse_chances(rng, states, 3)
    model, weights = ph.HMM(states, pi, A, ph.Categorical(B)), rng.integers(1, 3, len(lengths))
    drawn = [ph.simulate(model, length, seed=rng) for length in lengths]
    values = [np.where(rng.random(len(one.path)) < 0.2, np.nan, one.observations) for one in drawn]
    labels = [np.where(rng.random(len(one.path)) < 0.9, np.nan, one.path) for one in drawn]
    listings = []
    for seen, known, weight in zip(values, labels, weights):
        paths = every_path(states, len(seen))
        logs = weight * log_joints(pi, A, with_labels(symbol_scores(B, seen), known), paths)
        listings.append(list(zip(map(tuple, paths.tolist()), logs)))
    exact = {sum((path for path, _ in parts), ()): [log for _, log in parts] for parts in itertools.product(*listings)}
    data = ph.Sequences(np.concatenate(values), lengths=lengths, labels=np.concatenate(labels), weights=weights)
    return model, data, exact


@pytest.mark.parametrize("seed", range(60))
def test_the_best_paths_are_the_head_of_the_listing(seed):
    model, data, exact = random_case(seed)
    possible = sorted((sum(logs) for logs in exact.values() if sum(logs) > -np.inf), reverse=True)
    for k in (1, 3, 1000):
        found = ph.best_paths(model, data, k=k)
        assert_allclose([path.log_prob for path in found], possible[:k], atol=1e-12)
        assert len({tuple(path.path) for path in found}) == len(found)
        for path in found:
            assert_allclose([part.log_prob for part in path], exact[tuple(path.path)], atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_all_paths_is_the_listing(seed):
    model, data, exact = random_case(seed)
    table = ph.all_paths(model, data)
    assert sorted(table["path"]) == sorted(exact)
    assert_allclose(table["log_joint"], [sum(exact[path]) for path in table["path"]], atol=1e-12)
    assert_allclose(table["posterior"], table["joint"] / table["joint"].sum())
    assert table["joint"].is_monotonic_decreasing


def test_a_program_with_moves_by_step_a_pi_for_each_sequence_and_other_evidence():
    rng = np.random.default_rng(0)
    pi, A = rng.dirichlet([1, 1], 2), rng.dirichlet([1, 1], (2, 3, 2))

    def program(data):
        pyro.factor("aside", torch.tensor(-1.5))
        ph.hidden_chain("z", pi, A, dist.Normal(torch.tensor([0.0, 1.0]), 1.0), obs=data)

    data = [[0.1, 0.9, 0.4], [1.2, -0.3]]
    found, table = ph.best_paths(program, data, k=99), ph.all_paths(program, data)
    assert [tuple(path.path) for path in found] == list(table["path"])
    assert_allclose([path.log_prob for path in found], [ph.log_joint(program, data, path.path) for path in found])
    assert_allclose(table["log_joint"], [path.log_prob for path in found])


def test_a_long_sequence_with_an_outlier():
    model = ph.HMM(2, [0.8, 0.2], [[0.7, 0.3], [0.4, 0.6]], ph.Normal([0, 3], [1, 1]))
    levels = ph.simulate(model, 20_000, seed=0).observations
    levels[7] = 1000
    found = ph.best_paths(model, levels, k=30)
    assert found[0].path.tolist() == ph.viterbi(model, levels).path.tolist()
    assert len({path.path.tobytes() for path in found}) == 30
    assert_allclose([p.log_prob for p in found], [ph.log_joint(model, levels, p.path) for p in found], rtol=1e-12)
    assert (np.diff([path.log_prob for path in found]) <= 0).all()


def test_when_every_path_ties():
    model = ph.HMM(2, [0.5, 0.5], np.full((2, 2), 0.5), ph.Categorical([[1.0], [1.0]]))
    found = ph.best_paths(model, [0] * 50, k=500)
    assert len({path.path.tobytes() for path in found}) == 500
    assert_allclose([path.log_prob for path in found], 50 * log(0.5))


def test_refusals():
    with pytest.raises(ValueError, match=r"about 10\^30103 paths.*at most 20 steps.*best_paths"):
        ph.all_paths(weather, ["walk"] * 100_000)
    with pytest.raises(ValueError, match="k: expected a whole number"):
        ph.best_paths(weather, DAYS, k=0)
    with pytest.raises(ValueError, match="GiB"):
        ph.best_paths(weather, DAYS * 100, k=10**12)
    assert len(ph.best_paths(weather, DAYS, k=10**12)) == 8
    for verb in (ph.best_paths, ph.all_paths):
        with pytest.raises(ValueError, match="step 1: impossible"):
            verb(ph.HMM(2, [1, 0], np.eye(2), ph.Categorical(np.eye(2))), [0, 1])
