"""Each block of EM against SciPy's optimiser, and the compiled loops against the same ones in Python."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logit

import ppl_hmm as ph
from ppl_hmm.inference.blocks import Blocks
from ppl_hmm.inference.dispatch import problem_for
from ppl_hmm.kernels import learning
from tests.support.own_families import LogNormal
from tests.support.structured_cases import CASES, LEVELS, Case, normal, of_family

COUNT, STEPS = 25, 12  # of the sequences
WEIGHTS = np.resize([1, 2, 3], COUNT)
COMPILED = {
    "shared scale": Case(ph.Normal(scale=ph.Shared()), {"loc": [0, 4], "scale": 1}, normal),
    "stationary": Case(ph.Normal(), LEVELS, normal, structure={"pi": "stationary"}),
    "two streams": Case(
        ph.Independent(size=ph.Normal(), count=ph.Poisson()),
        {"size_loc": [0, 3], "size_scale": [1, 2], "count_rate": [2, 7]},
        lambda y, f, v: (
            np.nan_to_num(stats.norm.logpdf(y[..., 0], v["size_loc"], v["size_scale"]))
            + np.nan_to_num(stats.poisson.logpmf(y[..., 1], v["count_rate"]))
        ),
        ("size", "count"),
    ),
} | {
    name: CASES[name]
    for name in ("diagonal", "shared covariance", "vector regression", "autoregression", "trials in a column")
}
IN_NUMPY = {name: CASES[name] for name in ("mixture", "extra zeros", "streams", "the manual's family")} | {
    "own, shared": of_family(
        LogNormal(variance=ph.Shared()),
        lambda v: stats.lognorm(v["variance"] ** 0.5, scale=np.exp(v["loc"])),
        loc=[0, 2],
        variance=0.3,
    )
}
BLOCKS = COMPILED | IN_NUMPY


@cache
def frame_of(name):
    """With some steps missing, and some partly. A lag needs the values before it."""
    case = BLOCKS[name]
    frame = case.simulated([STEPS] * COUNT, seed=4)
    if name != "autoregression":
        frame.loc[frame.index[3::17], case.columns[0]] = frame.loc[frame.index[3::23], case.columns[-1]] = np.nan
    return frame


def log_likelihood(case, frame, values):
    """The forward recursion, on SciPy's densities."""
    y, A = frame[list(case.columns)].to_numpy(), values["A"]
    scores = np.nan_to_num(case.density(y if len(case.columns) == 1 else y[:, None], frame, values))
    scores = scores.reshape(COUNT, STEPS, 2)
    if case is CASES["autoregression"]:
        scores[:, 0] = 0
    ahead = values.get("pi", A[[1, 0], [0, 1]] / (A[1, 0] + A[0, 1]))
    for chances in np.exp(scores).swapaxes(0, 1):
        ahead = (ahead * chances) @ A
    return WEIGHTS @ np.log(ahead.sum(1))


def from_cholesky(free):
    lower = np.zeros((*free.shape[:-1], 2, 2))
    lower[..., [0, 1, 1], [0, 0, 1]] = free
    return lower @ lower.mT


# From each support to unconstrained numbers, and back. Every simplex here has two entries.
CODINGS = {
    "real": (np.asarray, np.asarray),
    "positive": (np.log, np.exp),
    "nonnegative": (np.log, np.exp),
    "unit": (logit, expit),
    "simplex": (lambda value: logit(value[..., 0]), lambda free: expit(np.stack([free, -free], -1))),
    "covariance": (lambda value: np.linalg.cholesky(value)[..., [0, 1, 1], [0, 0, 1]], from_cholesky),
}


def scipy_optimum(case, frame):
    codings = {name: CODINGS[case.model.parameters[name].support] for name in case.values}
    start = {name: codings[name][0](value) for name, value in case.values.items()}
    ends = np.cumsum([free.size for free in start.values()])[:-1]

    def decoded(point):
        return {
            name: codings[name][1](free.reshape(start[name].shape)) for name, free in zip(start, np.split(point, ends))
        }

    point = np.concatenate([free.ravel() for free in start.values()])
    best = optimize.minimize(lambda x: -log_likelihood(case, frame, decoded(x)) / 100, point, tol=1e-5)
    return -100 * best.fun, decoded(best.x)


def by_em(name, method):
    case = BLOCKS[name]
    data = case.read(frame_of(name), weights=WEIGHTS)
    fit = ph.fit(case.model, data, method=method, init=case.values, tol=1e-9)
    assert fit.converged and "density" not in vars(fit._problem)  # so EM did it
    assert np.diff(fit.history).min() > -1e-9 and fit.history[-1] > fit.history[0] + 0.5
    return fit, data


@pytest.mark.parametrize("name", BLOCKS)
def test_em_climbs_to_the_maximum_that_scipy_finds(name):
    (fit, _), (height, values) = by_em(name, "mle"), scipy_optimum(BLOCKS[name], frame_of(name))
    assert fit.log_likelihood == pytest.approx(height, abs=1e-4)
    for site, value in values.items():
        assert_allclose(fit.params[site], value, 2e-3, 2e-3, err_msg=site)


@pytest.mark.parametrize("name", BLOCKS)
def test_em_climbs_to_where_the_density_with_default_priors_is_level(name):
    fit, data = by_em(name, "map")
    density = (problem := problem_for(BLOCKS[name].model, data, "map")).density
    height, slope = density.new_evaluator()(density.locate(problem.to_sites(fit.params))[0])
    assert height == pytest.approx(fit.history[-1], abs=1e-6)
    assert np.abs(slope).max() < 0.01


def both_ways(name, use, monkeypatch):
    """The compiled blocks and the same ones in NumPy, each with the true theta."""
    case = BLOCKS[name]
    problems = [problem_for(case.model, case.read(frame_of(name), weights=WEIGHTS), use) for _ in range(2)]
    assert problems[0].blocks.is_compiled
    monkeypatch.setattr(Blocks, "is_compiled", property(lambda _: False, lambda *_: None), raising=False)
    assert problems[1].blocks.data is problems[1].blocks
    return [
        (each.blocks.data, each.blocks.learner, each.blocks.pack(each.checked(case.values))[0]) for each in problems
    ]


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_em_is_the_loop_in_python(name, monkeypatch):
    compiled, in_numpy = both_ways(name, "map", monkeypatch)
    runs = [(learning.compiled_baum_welch, compiled), (learning.baum_welch, compiled), (learning.baum_welch, in_numpy)]
    found = []
    for loop, (data, learner, theta) in runs:
        loop(data, learner, theta := theta.copy(), 0.0, history := np.zeros(6))
        found.append(np.r_[history, theta.ravel()])
    assert_allclose(found[1:], [found[0]] * 2, 1e-9, 1e-9)


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_gibbs_is_the_loop_in_python(name, monkeypatch):
    compiled, in_numpy = both_ways(name, "draw", monkeypatch)
    runs = [(learning.compiled_gibbs, compiled), (learning.gibbs, compiled), (learning.gibbs, in_numpy)]
    if name in ("two streams", "shared covariance", "vector regression"):
        runs.pop()  # in NumPy, the streams and the gaps in rows take their random numbers in another order
    swaps, found = learning.Swaps(np.zeros((0, 2), np.int64), np.zeros((0, 0), bool), 0.5), []
    for loop, (data, learner, theta) in runs:
        draws, lp = np.zeros((6, *theta.shape)), np.zeros(6)
        loop(data, learner, swaps, theta.copy(), np.random.default_rng(0), 1, 1.0, 0.8, draws, lp)
        found.append(np.r_[lp, draws.ravel()])
    assert np.ptp(lp) > 0.1
    assert_allclose(found[1:], [found[0]] * (len(runs) - 1), 1e-8, 1e-8)
