"""Models and checks that several test files use."""

import warnings

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.support import brute_force

PI, A, B = [0.8, 0.2], [[0.7, 0.3], [0.4, 0.6]], [[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]]
M = ph.HMM(2, PI, A, ph.Categorical(B))
WEATHER = ph.HMM(
    ["rain", "sun"], [0.6, 0.4], A, ph.Categorical([[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]], ["walk", "shop", "clean"])
)
GAUSSIAN = ph.HMM(2, PI, A, ph.Normal([0, 3], 1))
COUNTS = ph.HMM(2, PI, A, ph.Poisson([1, 9]))
PLANE = ph.HMM(2, PI, A, ph.MultivariateNormal([[0, 0], [3, 6]], [[[1, 0.5], [0.5, 1]], [[1, -0.3], [-0.3, 2]]]))
STICKY = ph.HMM(2, [0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], ph.Categorical([[0.8, 0.15, 0.05], [0.05, 0.15, 0.8]]))
EXAMPLES = {"symbols": STICKY, "counts": COUNTS, "normal": GAUSSIAN, "multivariate": PLANE}
NEED_A_PATH = [ph.filter, ph.smooth, ph.viterbi, ph.sample_paths]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def dirichlet(concentration):
    return dist.Dirichlet(tensor(concentration))


def unknown(model):
    """A model of the same size and family, with nothing fixed."""
    return ph.HMM(len(model.states), emission=type(model.emission)())


def simulated(model, steps, seed=0):
    return ph.simulate(model, steps, seed=seed).observations


def quick_posterior(model, data, **options):
    """Too few draws to trust, for tests that do not look at their distribution."""
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):
        return ph.sample_posterior(model, data, **{"draws": 20, "warmup": 20, "thin": 1, "seed": 0} | options)


def draws_of(posterior, name):
    return posterior.posterior[name].to_numpy()


def assert_every_verb(model, data, scores, reference=brute_force.by_enumeration, atol=1e-9):
    """Compare all the exact verbs with a reference, given the `scores` of each sequence."""
    pi, A = model.pi, model.A
    answers = [reference(pi, A, part) for part in scores if len(part)]
    totals = np.zeros(len(scores))
    totals[[len(part) > 0 for part in scores]] = [each.log_likelihood for each in answers]

    def joined(name):
        return np.concatenate([getattr(each, name) for each in answers])

    def joints(paths):
        parts = np.split(paths, np.cumsum([len(part) for part in scores])[:-1], 1)
        return sum(brute_force.log_joints(pi, A, *pair) for pair in zip(scores, parts) if len(pair[0]))

    close = {"rtol": 1e-11, "atol": atol, "equal_nan": False}
    assert_allclose(ph.log_likelihood(model, data, by="sequence"), totals, **close)
    assert_allclose(ph.log_likelihood(model, data), totals.sum(), **close)
    assert_allclose(ph.forward(model, data), joined("log_alpha"), **close)
    assert_allclose(ph.backward(model, data), joined("log_beta"), **close)
    if totals.min() == -np.inf:
        sequence = int(totals.argmin())
        step = int((reference(pi, A, scores[sequence]).log_alpha.max(1) == -np.inf).argmax())
        for verb in NEED_A_PATH:
            with pytest.raises(ValueError, match=f"sequence {sequence}, step {step}: impossible"):
                verb(model, data)
        return
    close["atol"] += 1e-14 * np.abs(totals).max()  # the reference's own rounding
    assert_allclose(ph.filter(model, data).probs, joined("filtered"), **close)
    assert_allclose(ph.smooth(model, data).probs, joined("smoothed"), **close)
    best, decoded = sum(each.best for each in answers), ph.viterbi(model, data)
    found = [decoded.log_prob, joints(decoded.path[None])[0], ph.log_joint(model, data, decoded.path)]
    assert_allclose(found, best, **close)

    draws = 200
    paths, smoothed = ph.sample_paths(model, data, draws=draws, seed=0), joined("smoothed")
    assert np.isfinite(joints(paths)).all()
    shares = np.stack([(paths == state).mean(0) for state in range(len(pi))], 1)
    assert (np.abs(shares - smoothed) <= 5.5 * np.sqrt(np.abs(smoothed * (1 - smoothed)) / draws) + 6 / draws).all()
