"""One model, in each way of writing it, gives one result from every verb."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from scipy import stats

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import dirichlet, draws_of, quick_posterior, simulated, tensor
from tests.support.own_families import Geometric
from tests.support.workflow_cases import posterior_of

PI, A, MOVES = [0.3, 0.7], np.array([[0.8, 0.2], [0.3, 0.7]]), dirichlet([[4, 2], [2, 4]])


class OwnNormal(ph.Family):
    def distribution(self, loc, scale):
        return dist.Normal(loc, scale)


class OwnPoisson(ph.Family):
    def distribution(self, rate):
        return dist.Poisson(rate)


@dataclass
class Kind:
    """A family's unknown `name` has a prior that tells the states apart. Its other arguments are `fixed`."""

    family: type
    subclass: type | None
    distribution: type
    twin: Callable  # in SciPy
    name: str
    truth: list
    prior: dist.Distribution
    link: Callable
    fixed: dict = field(default_factory=dict)


KINDS = {
    "normal": Kind(
        ph.Normal,
        OwnNormal,
        dist.Normal,
        lambda loc: stats.norm(loc, 0.8),
        *("loc", [0, 2.5], dist.Normal(tensor([0, 3]), 1.0), np.asarray, {"scale": 0.8}),
    ),
    "poisson": Kind(
        ph.Poisson, OwnPoisson, dist.Poisson, stats.poisson, "rate", [1, 7], dist.Gamma(tensor([3, 14]), 2.0), np.log
    ),
    "the manual's": Kind(
        Geometric,
        None,
        dist.Geometric,
        lambda probs: stats.geom(probs, -1),
        *("probs", [0.7, 0.1], dist.Beta(tensor([9, 2]), tensor([3, 14])), lambda p: np.log(p) - np.log1p(-p)),
    ),
}


@dataclass
class Spelling:
    model: Callable
    site: str  # that stands for the kind's unknown
    coded: Callable = np.asarray  # its value, from the unknown's
    has_the_prior: bool = True

    def params(self, value, A=A):
        return {"A": A, self.site: self.coded(np.array(value, float))}


@cache
def spellings(kind):
    kind = KINDS[kind]
    name, arguments = kind.name, {kind.name: kind.prior, **kind.fixed}

    def program(y):
        A, unknown = pyro.sample("A", MOVES.to_event(1)), pyro.sample(name, kind.prior.to_event(1))
        ph.hidden_chain("z", tensor(PI), A, kind.distribution(**{name: unknown}, **kind.fixed), obs=y)

    def hmm(emission):
        return ph.HMM(2, PI, MOVES, emission)

    def with_idle_component(value):
        return np.stack([value, kind.truth], -1)

    # A Mixture needs two components, so the second has no weight.
    idle = ph.Partial([[None, each] for each in kind.truth], type(kind.prior)(*by_component(kind.prior)))
    mixture = ph.Mixture(kind.family(**arguments | {name: idle}), 2, [[1, 0], [1, 0]])
    regression = kind.family(**arguments | {name: ph.Formula("1")})
    found = {
        "plain": Spelling(hmm(kind.family(**arguments)), name),
        "Independent": Spelling(hmm(ph.Independent(y=kind.family(**arguments))), f"y_{name}"),
        "Emission": Spelling(hmm(ph.Emission(kind.distribution, **arguments)), name),
        "Formula": Spelling(hmm(regression), f"{name}_coef", lambda value: kind.link(value)[..., None], False),
        "Mixture": Spelling(hmm(mixture), name, with_idle_component),
        "ZeroInflated": Spelling(hmm(ph.ZeroInflated(kind.family(**arguments), 0.0)), name),
        "program": Spelling(program, name),
    }
    return found | ({"subclass": Spelling(hmm(kind.subclass(**arguments)), name)} if kind.subclass else {})


def by_component(prior):
    names = ("concentration1", "concentration0") if isinstance(prior, dist.Beta) else prior.arg_constraints
    return [getattr(prior, name)[:, None] for name in names]


def every(*left_out):
    pairs = [(kind, name) for kind in KINDS for name in spellings(kind) if name not in left_out]
    return pytest.mark.parametrize(("kind", "name"), pairs)


@cache
def observed(kind, *lengths):
    """Ragged sequences, with one step missing."""
    rng, kind = np.random.default_rng(0), KINDS[kind]
    states = np.cumsum(rng.random(sum(lengths)) < 0.25) % 2
    values = kind.twin(np.array(kind.truth)[states]).rvs(random_state=rng).astype(float)
    values[2] = np.nan
    return np.split(values, np.cumsum(lengths)[:-1])


def together(kind, *lengths):
    """Independent would take a list of arrays as rows."""
    return ph.Sequences(np.concatenate(observed(kind, *lengths)), lengths=lengths)


def scores(kind, y, value):
    twin = KINDS[kind].twin(np.asarray(value))
    return np.nan_to_num((twin.logpmf if hasattr(twin.dist, "logpmf") else twin.logpdf)(y[:, None]))


def two_draws(kind, spelling):
    truth = np.array(KINDS[kind].truth)
    return posterior_of(spelling.params(truth), spelling.params(0.9 * truth, np.array([[0.6, 0.4], [0.1, 0.9]])))


@cache
def answers(kind, name):
    """Of every verb that takes given parameters. Its seed fixes those that draw only states."""
    spelling, data, (first, second) = spellings(kind)[name], together(kind, 7, 4), observed(kind, 7, 4)
    model, params = spelling.model, spelling.params(KINDS[kind].truth)
    model = model.resolve(data) if name == "Formula" else model  # a Stream needs a formula's coding
    posterior, best = two_draws(kind, spelling), ph.viterbi(model, data, params)
    found = {
        "forward": ph.forward(model, data, params),
        "backward": ph.backward(model, data, params),
        "viterbi": best.to_frame(),
        "log_prob": best.log_prob,
        "log_joint": ph.log_joint(model, data, 1 - best.path, params),
        "best_paths": [[each.log_prob, *each.path] for each in ph.best_paths(model, first, params, k=3)],
        "all_paths": ph.all_paths(model, first, params).log_joint,
    }
    for by in ("step", "next", "sequence"):
        found[f"pointwise {by}"] = ph.pointwise_log_likelihood(model, data, posterior, by=by).log_likelihood["z_obs"]
    for over, given in {"values": params, "draws": posterior}.items():
        derived, stream = ph.derived(model, data, given, draws=50, seed=0), ph.Stream(model, given, lag=1)
        own = {
            "log_likelihood": ph.log_likelihood(model, data, given, by="sequence"),
            "filter": ph.filter(model, data, given).to_frame(),
            "smooth": ph.smooth(model, data, given).to_frame(),
            "sample_paths": ph.sample_paths(model, data, given, draws=20, seed=0),
            "chance_of": ph.chance_of(model, second, given, after=first, log=True),
            "residuals": ph.residuals(model, data, given, seed=0).uniform.filled(-1).ravel(),
            "derived": derived.summary,
            "switch_probs": derived.switch_probs,
            "forecast": ph.forecast(model, data, given, steps=2, draws=2, seed=0).probs,
            "stream": [np.ravel(stream.update([value])) for value in first],
            "stream's log_likelihood": stream.log_likelihood,
        }
        found |= {f"{verb} over {over}": answer for verb, answer in own.items()}
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_spelling_agrees_with_enumeration(kind):
    exact = [brute_force.by_enumeration(PI, A, scores(kind, y, KINDS[kind].truth)) for y in observed(kind, 7, 4)]
    found = answers(kind, "plain")
    assert_allclose(found["log_likelihood over values"], [each.log_likelihood for each in exact])
    assert_allclose(found["smooth over values"], np.vstack([each.smoothed for each in exact]), atol=1e-12)
    assert_allclose(found["stream over values"], exact[0].filtered, atol=1e-12)
    assert_allclose(found["log_prob"], sum(each.best for each in exact))
    assert_allclose(found["forecast over values"][::2], [each.filtered[-1] @ A for each in exact])


@every("plain")
def test_given_parameters_give_the_same_answers(kind, name):
    for verb, expected in answers(kind, "plain").items():
        if isinstance(expected, pd.DataFrame):
            pd.testing.assert_frame_equal(answers(kind, name)[verb], expected, atol=1e-9, rtol=1e-9, obj=verb)
        else:
            assert_allclose(answers(kind, name)[verb], expected, 1e-9, 1e-9, err_msg=verb)


def assert_drawn_from(twin, values):
    """By a Kolmogorov-Smirnov test, with each count spread over its own chance."""
    values = np.asarray(values, float).reshape(twin.mean().shape)
    chance = twin.pmf(values) if hasattr(twin.dist, "pmf") else 0
    places = twin.cdf(values) - chance * np.random.default_rng(0).random(values.shape)
    assert stats.kstest(places.ravel(), "uniform").pvalue > 1e-4


@every()
def test_what_is_simulated_has_the_same_distribution(kind, name):
    spelling, twin, truth = spellings(kind)[name], KINDS[kind].twin, np.array(KINDS[kind].truth)
    drawn = ph.simulate(spelling.model, 2000, spelling.params(truth), seed=0)
    assert_drawn_from(twin(truth[drawn.path]), drawn.observations)
    moves = pd.crosstab(*np.transpose(list(pairwise(drawn.path))), normalize="index")
    assert_allclose(moves, A, atol=0.07)
    ahead = ph.forecast(spelling.model, observed(kind, 7)[0], spelling.params(truth), steps=2, draws=500, seed=0)
    assert_drawn_from(twin(truth[ahead.paths]), ahead.observations)
    assert_allclose(ahead.paths.mean(0), ahead.probs[:, 1], atol=0.09)


@cache
def fitted(kind, name, method):
    spelling = spellings(kind)[name]
    return ph.fit(
        spelling.model, together(kind, 50, 30), method=method, init=spelling.params(KINDS[kind].truth), tol=1e-10
    )


@every("plain")
def test_fits_are_the_same(kind, name):
    spelling = spellings(kind)[name]
    for method in ("mle", "map") if spelling.has_the_prior else ("mle",):
        found, expected = fitted(kind, name, method), fitted(kind, "plain", method)
        assert found.converged
        assert_allclose(found.history[-1], expected.history[-1], atol=1e-6)
        assert_allclose([found.aic, found.bic], [expected.aic, expected.bic], atol=1e-3)
        for site, value in spelling.params(expected.params[KINDS[kind].name], expected.params["A"]).items():
            assert_allclose(found.params[site], value, atol=1e-4)
    errors = [fitted(kind, each, "mle").standard_errors["A"] for each in (name, "plain")]
    assert_allclose(*errors, rtol=1e-3)


@cache
def exact_posterior(kind):
    """The unknown's mean and standard deviation, by weighting draws from the prior."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        values, moves = KINDS[kind].prior.sample((40_000,)).numpy(), MOVES.sample((40_000,)).numpy()
    ahead = np.tile(PI, (len(values), 1))
    for y in observed(kind, 12)[0]:
        ahead = np.einsum("di,dij->dj", ahead * np.exp(scores(kind, np.full(1, y), values)), moves)
    mean = np.average(values, 0, ahead.sum(1))
    return mean, np.average((values - mean) ** 2, 0, ahead.sum(1)) ** 0.5


@pytest.mark.parametrize(
    ("kind", "name"),
    [("poisson", name) for name in spellings("poisson") if name != "Formula"],
)
def test_posteriors_are_the_exact_one(kind, name):
    spelling, (mean, sd) = spellings(kind)[name], exact_posterior(kind)
    method = "nuts" if name == "subclass" else "gibbs"
    posterior = quick_posterior(spelling.model, observed(kind, 12)[0], method=method, draws=400, warmup=100, chains=1)
    drawn = draws_of(posterior, spelling.site).reshape(400, 2, -1)[..., 0]
    assert np.abs((drawn.mean(0) - mean) / sd).max() < 0.3  # four standard errors, if 180 of the draws count
    assert_allclose(drawn.std(0), sd, rtol=0.25)


# A small change to a plain model changes nothing else.

Y = simulated(ph.HMM(2, PI, A, ph.Normal([0, 4], 1)), 60)
FRAME = pd.DataFrame({"y": Y, "other": Y[::-1], "x": np.cos(np.arange(60))})


@pytest.mark.parametrize(
    ("emission", "columns"),
    [
        (ph.Normal(scale=ph.Shared()), "y"),
        (ph.MultivariateNormal(covariance="diagonal"), ["y", "other"]),
        (ph.Independent(y=ph.Normal(), other=ph.Normal()), ["y", "other"]),
        (ph.Normal(ph.Formula("x")), "y"),
    ],
    ids=["shared", "diagonal", "Independent", "Formula"],
)
def test_gibbs_is_still_the_default(emission, columns):
    posterior = quick_posterior(ph.HMM(2, emission=emission), ph.Sequences(FRAME, columns=columns), chains=1)
    assert posterior.posterior.attrs["method"] == "gibbs"


def test_one_stream_takes_the_plain_familys_compiled_updates():
    plain, wrapped = (
        ph.fit(ph.HMM(2, emission=each), Y, seed=0) for each in (ph.Normal(), ph.Independent(y=ph.Normal()))
    )
    assert wrapped._problem.blocks.is_compiled
    assert_allclose(wrapped.history, plain.history)


@pytest.mark.parametrize("pi", [None, "stationary"])
def test_the_start_changes_nothing_that_is_shown(pi):
    posterior = quick_posterior(ph.HMM(2, pi), [10, 30, 20, 10], chains=1)
    assert_array_equal(posterior.observed_data["z_obs"], [10, 30, 20, 10])
    model = ph.HMM(2, pi, [[0.9, 0.1], [None, None]], ph.Normal(variance=dist.InverseGamma(2.0, 1.0)))
    assert_array_equal(model.A, [[0.9, 0.1], [np.nan, np.nan]])
    params = ph.fit(model, Y, seed=0).params
    assert_allclose(params["scale"] ** 2, params["variance"])


def test_a_fixed_matrix_for_each_step_goes_with_any_family():
    moves, y = np.random.default_rng(0).dirichlet([1, 1], (4, 2)), np.array([0, 3, 0, 7])
    model = ph.HMM(2, PI, moves, ph.ZeroInflated(ph.Poisson([1, 5]), [0.3, 0.1]))
    chances = [0.3, 0.1] * (y[:, None] == 0) + [0.7, 0.9] * stats.poisson.pmf(y[:, None], [1, 5])
    ahead = PI * chances[0]
    for matrix, chance in zip(moves[1:], chances[1:]):
        ahead = ahead @ matrix * chance
    assert ph.log_likelihood(model, y) == pytest.approx(np.log(ahead.sum()))


def test_a_subclass_of_a_built_in_family_is_its_own_distribution_everywhere():
    class Doubled(ph.Poisson):
        def distribution(self, rate):
            return dist.Poisson(2 * rate)

    y, model = observed("poisson", 7)[0], ph.HMM(2, PI, A, Doubled([0.5, 3.5]))
    expected = brute_force.by_enumeration(PI, A, scores("poisson", y, [1, 7])).log_likelihood
    assert ph.log_likelihood(model, y) == pytest.approx(expected)
    assert poutine.trace(ph.marginalize(model)).get_trace(y).log_prob_sum().item() == pytest.approx(expected)
    drawn = ph.simulate(model, 500, seed=0)
    assert_drawn_from(stats.poisson(np.array([1, 7])[drawn.path]), drawn.observations)
    fit = ph.fit(ph.HMM(1, emission=Doubled()), y, method="mle", restarts=1, seed=0)
    assert_allclose(fit.params["rate"], np.nanmean(y) / 2, rtol=1e-3)


def test_a_mixture_has_gibbs_though_nuts_is_its_default():
    model, data = ph.HMM(2, emission=ph.Mixture(ph.Normal())), ph.Sequences(FRAME, columns="y")
    found = [quick_posterior(model, data, chains=1, method=method) for method in ("auto", "gibbs")]
    assert [each.posterior.attrs["method"] for each in found] == ["nuts", "gibbs"]
