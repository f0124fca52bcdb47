"""The exact verbs on small chains, against known values and a listing of every path."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import EXAMPLES, WEATHER, A, B, M, assert_every_verb, dirichlet

DAYS = ["walk", "shop", "clean"]


def test_weather():
    assert_allclose(np.exp(ph.log_joint(WEATHER, DAYS, ["rain"] * 3)), 0.00588)
    assert_allclose(np.exp(ph.log_joint(WEATHER, DAYS, [1, 1, 0])), 0.00864)
    assert_allclose(np.exp(ph.log_likelihood(WEATHER, DAYS)), 0.033612)
    assert_allclose(np.exp(ph.forward(WEATHER, DAYS)), [[0.06, 0.24], [0.0552, 0.0486], [0.02904, 0.004572]])
    assert_allclose(np.exp(ph.backward(WEATHER, DAYS)), [[0.1298, 0.1076], [0.38, 0.26], [1, 1]])
    assert_allclose(ph.filter(WEATHER, DAYS).probs[:, 0], [0.2, 0.531792, 0.863977], atol=1e-6)
    assert_allclose(ph.smooth(WEATHER, DAYS).probs[:, 0], [0.231703, 0.624063, 0.863977], atol=1e-6)
    best = ph.viterbi(WEATHER, DAYS)
    assert best.states.tolist() == ["sun", "rain", "rain"]
    assert_allclose(np.exp([best.log_prob, ph.log_joint(WEATHER, DAYS, best)]), 0.01344)


def lists(values, size):
    return st.lists(st.sampled_from(values), min_size=size, max_size=size)


def chances(draw, rows, width):
    weights = np.array([draw(lists([1.0, 0.3, 0.0, 2.0, 1e-30, 1e-200], width).filter(any)) for _ in range(rows)])
    return weights / weights.sum(1, keepdims=True)


def family(draw, name, states):
    """An emission, some values that it might see, and its reference scores."""
    if name == "symbols":
        B = chances(draw, states, 3)
        return ph.Categorical(B), [0, 1, 2, None], lambda seen: brute_force.symbol_scores(B, seen)
    if name == "counts":
        rate = draw(lists([1.0, 0.0, 1e-3, 7.5, 900.0], states))
        return ph.Poisson(rate), [0, 1, 6, 1000, None], lambda seen: brute_force.poisson_scores(rate, seen)
    loc, scale = draw(lists([0.0, 1.0, 50.0, -100.0], states)), draw(lists([1.0, 0.1, 30.0], states))
    if name == "normal":
        values = [0.0, 0.7, 50.0, -100.0, 1000.0, None]
        return ph.Normal(loc, scale), values, lambda seen: brute_force.normal_scores(loc, scale, seen)
    means, covariance = np.outer(loc, [1, -1, 0]), np.multiply.outer(scale, [[2, 1, 0.5], [1, 3, -1], [0.5, -1, 1]])
    rows = [[0, 1, 2], [50, -50, 0], [None, 1, 2], [900, None, 0], [None, None, 3], [None] * 3]
    return (
        ph.MultivariateNormal(means, covariance),
        rows,
        lambda seen: brute_force.multivariate_scores(means, covariance, seen),
    )


@pytest.mark.parametrize(("name", "most_states"), [("symbols", 4), ("counts", 4), ("normal", 4), ("multivariate", 2)])
@settings(max_examples=60)
@given(st.data())
def test_every_verb_equals_the_listing_of_all_paths(name, most_states, source):
    draw = source.draw
    states = draw(st.integers(1, most_states))
    emission, values, score = family(draw, name, states)
    model = ph.HMM(states, chances(draw, 1, states)[0], chances(draw, states, states), emission)
    lengths = draw(st.lists(st.integers(0, 4), min_size=1, max_size=6).filter(any))
    sequences = [draw(lists(values, length)) for length in lengths]
    choices = [None] * 6 + list(range(states)) if draw(st.booleans()) else [None]
    labels = [draw(lists(choices, length)) for length in lengths]
    scores = [brute_force.with_labels(score(seen), known) for seen, known in zip(sequences, labels)]
    assert_every_verb(model, ph.Sequences(sequences, labels=labels) if len(choices) > 1 else sequences, scores)


def test_whole_paths_are_drawn_as_often_as_they_should_be():
    seen, paths = [0, 2, 1, 2], brute_force.every_path(2, 4)
    exact = np.exp(brute_force.log_joints(M.pi, A, brute_force.symbol_scores(B, seen), paths))
    counts = np.bincount(ph.sample_paths(M, seen, draws=40_000, seed=0) @ [8, 4, 2, 1], minlength=16)
    assert stats.chisquare(counts, 40_000 * exact / exact.sum()).pvalue > 1e-3
    # Negative control: steps drawn one by one, each with the right chances.
    apart = ph.smooth(M, seen).probs[np.arange(4), paths].prod(1)
    assert stats.chisquare(counts, 40_000 * apart).pvalue < 1e-9


def test_weights_multiply_the_likelihood_and_leave_the_states_alone():
    weighted, copies = ph.Sequences([[0, 2], [1], [2]], weights=[3, 0, 1]), [[0, 2]] * 3 + [[2]]
    assert_allclose(ph.log_likelihood(M, weighted), ph.log_likelihood(M, copies))
    assert_allclose(ph.viterbi(M, weighted).log_prob, ph.viterbi(M, copies).log_prob)
    assert_allclose(ph.smooth(M, weighted).probs, ph.smooth(M, [[0, 2], [1], [2]]).probs)


def test_log_joint_sums_over_gaps_and_respects_labels():
    either = [ph.log_joint(M, [0, 2, 1], [0, state, 1]) for state in (0, 1)]
    assert_allclose(ph.log_joint(M, [0, 2, 1], [0, None, 1]), np.logaddexp(*either))
    labelled = ph.Sequences([0, 2, 1], labels=[None, 1, None])
    assert_allclose(ph.log_joint(M, labelled, [0, None, 1]), either[1])
    assert ph.log_joint(M, labelled, [0, 0, 1]) == -np.inf
    uncounted = ph.Sequences([[0], [2]], labels=[0, 1], weights=[1, 0])
    assert_allclose(ph.log_joint(M, uncounted, [0, 0]), np.log(0.8 * 0.5))


@pytest.mark.parametrize("model", EXAMPLES.values(), ids=EXAMPLES)
def test_simulations_follow_the_model(model):
    run = ph.simulate(model, 40_000, seed=0)
    moves = np.zeros((2, 2))
    np.add.at(moves, (run.path[:-1], run.path[1:]), 1)
    assert_allclose(moves / moves.sum(1, keepdims=True), model.A, atol=0.015)
    for state in range(2):
        seen, emission = run.observations[run.path == state], model.emission
        if isinstance(emission, ph.Categorical):
            assert_allclose(np.bincount(seen) / len(seen), emission.B[state], atol=0.015)
        elif isinstance(emission, ph.Poisson):
            assert_allclose([seen.mean(), seen.var()], emission.rate[state], rtol=0.05)
        else:
            assert_allclose(seen.mean(0), emission.loc[state], atol=0.05)
            assert_allclose(np.cov(seen.T), emission.covariance[state] if seen.ndim == 2 else 1, atol=0.08)


def test_each_simulated_sequence_starts_from_pi():
    run = ph.simulate(M, [[0, 0]] * 5000, seed=0)
    assert run.lengths.tolist() == [2] * 5000
    assert_allclose(run.path[::2].mean(), 0.2, atol=0.025)


def test_simulation_draws_unknowns_from_declared_priors_only():
    model = ph.HMM(2, [1, 0], dirichlet([[8, 2], [2, 8]]), ph.Categorical(B))
    stays = [ph.simulate(model, 1, seed=seed).params["A"][0, 0] for seed in range(200)]
    assert stats.kstest(stays, stats.beta(8, 2).cdf).pvalue > 1e-3
    vague = ph.HMM(2, emission=ph.Normal())
    with pytest.raises(ValueError, match=r"default prior.*model.resolve\(data\)"):
        ph.simulate(vague, 5)
    assert np.isfinite(ph.simulate(vague.resolve([0.0, 1.0, 5.0]), 5, seed=0).observations).all()


@pytest.mark.parametrize("scale", [None, ph.Shared()])
def test_parameters_that_change_between_calls_are_read_again(scale):
    model, values = ph.HMM(1, emission=ph.Normal(scale=scale)), [0.5, 2.0, -1.0]
    fit = ph.fit(model, values, seed=0)
    for loc in (0.0, 0.0, 3.0):
        fit.params["loc"][:] = loc
        expected = stats.norm(loc, fit.params["scale"].item()).logpdf(values).sum()
        assert_allclose(ph.log_likelihood(model, values, fit), expected)
    fit.params["loc"][:] = np.nan
    with pytest.raises(ValueError, match="loc: expected numbers"):
        ph.log_likelihood(model, values, fit)


def test_the_same_values_may_stand_for_other_symbols():
    model = ph.HMM(1, emission=ph.Categorical())
    first, second = (ph.fit(model, text, method="mle") for text in ("aaab", "bbbc"))
    found = [ph.log_likelihood(model, "b", fit) for fit in (first, second, first)]
    assert_allclose(np.exp(found), [0.25, 0.75, 0.25])
    given = dict(first.params)
    assert_allclose(np.exp([ph.log_likelihood(model, text, given) for text in ("aab", "xyy")]), [9 / 64, 3 / 64])


def test_a_model_is_freed_after_a_verb():
    model = ph.HMM(1, [1], [[1]], ph.Poisson())
    ph.log_likelihood(model, [1, 2], {"rate": np.ones(1)})
    reference = weakref.ref(model)
    del model
    assert reference() is None
