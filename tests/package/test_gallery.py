"""The gallery's structured chains, each on data simulated without it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph
from models.factorial import factorial
from models.geyser import geyser
from models.left_to_right import left_to_right
from models.mixture_of_hmms import memberships, mixture_of_hmms
from models.second_order import second_order

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning")


def switches(chance, steps, rng):
    return np.cumsum(rng.random(steps) < chance) % 2


def test_left_to_right_finds_the_change_points():
    stages = np.repeat([0, 1, 2], [40, 25, 50])
    y = np.random.default_rng(0).normal(np.array([5, 0, 9])[stages], 0.7)
    fit = ph.fit(left_to_right(3, ph.Normal()), y, seed=0)
    assert ph.viterbi(fit.model, y).path.tolist() == stages.tolist()
    assert np.tril(fit.params["A"], -1).sum() == fit.params["A"][0, 2] == 0


def test_second_order_learns_what_first_order_cannot():
    rng, path = np.random.default_rng(0), [0, 0]
    for is_flipped in rng.random(800) < 0.9:
        path.append(path[-2] ^ is_flipped)
    y = rng.normal(2.0 * np.array(path) - 1, 0.4)
    fit = ph.fit(second_order, y, seed=0)
    assert_allclose([fit.params["moves"][i, j, i] for i in (0, 1) for j in (0, 1)], 0.1, atol=0.06)
    assert fit.log_likelihood > ph.fit(ph.HMM(2, emission=ph.Normal()), y, seed=0).log_likelihood + 100


def test_factorial_separates_the_loads():
    rng = np.random.default_rng(0)
    fit = ph.fit(factorial, rng.normal(2 * switches(0.2, 1000, rng) + 5 * switches(0.05, 1000, rng), 0.4), seed=0)
    assert_allclose([fit.params[name] for name in ("small", "large", "noise")], [2, 5, 0.4], atol=0.1)
    assert_allclose(fit.params["moves"][:, 0, 1], [0.2, 0.05], atol=0.05)


def test_a_mixture_of_hmms_sorts_sequences_by_their_moves():
    rng = np.random.default_rng(0)
    data = [rng.poisson(1 + 9 * switches(chance, 60, rng)) for chance in [0.05, 0.8] * 8]
    model = mixture_of_hmms(2, 2, ph.Poisson())
    clusters = np.argmax(memberships(model, data, ph.fit(model, data, seed=0), 2), 1)
    assert clusters.tolist() in ([0, 1] * 8, [1, 0] * 8)


def test_rounding_is_not_taken_for_spread():
    rng = np.random.default_rng(0)
    y = np.round(rng.normal(0.3 + 4 * switches(0.1, 2000, rng), 0.45))
    assert_allclose(ph.fit(geyser(2), y, seed=0).params["scale"], 0.45, atol=0.03)
    assert y[y < 2].std() > 0.5
