"""Kinds of input on which HMM libraries are known to go wrong."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import (
    EXAMPLES,
    GAUSSIAN,
    NEED_A_PATH,
    PI,
    A,
    B,
    M,
    assert_every_verb,
    dirichlet,
    draws_of,
    quick_posterior,
    simulated,
    unknown,
)

LEFT_TO_RIGHT = ph.HMM(3, [1, 0, 0], [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], ph.Normal([0, 50, 100], 1))


@pytest.mark.parametrize(
    ("sequences", "expected"), [([[2]], -1.609438), ([[0, 2, 1], [2]], -4.890615), ([[0, None, 2]], -2.081043)]
)
def test_one_step_ragged_and_missing(sequences, expected):
    assert_allclose(ph.log_likelihood(M, sequences), expected, atol=1e-6)
    assert_every_verb(M, sequences, [brute_force.symbol_scores(B, seen) for seen in sequences])


def test_no_move_is_counted_across_a_boundary():
    data = ph.Sequences([[0, 0, 1], [1, 1]], labels=[[0, 0, 0], [1, 1]])
    assert_array_equal(ph.fit(unknown(M), data, method="mle").params["A"], np.eye(2))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("container", [np.asarray, torch.from_numpy, pd.Series])
def test_any_dtype(container, dtype):
    data = container(np.array([0, 2, 1], dtype))
    assert_allclose(ph.log_likelihood(M, data), -3.281177, atol=1e-6)
    assert_allclose(ph.smooth(M, data).probs[:, 0], [0.926990, 0.283525, 0.551724], atol=1e-6)


def test_per_step_moves():
    moves = np.array([A, [[0.9, 0.1], [0.2, 0.8]], [[0.3, 0.7], [0.6, 0.4]]])
    model, seen, paths = ph.HMM(2, PI, moves, ph.Categorical(B)), [0, 2, 1], brute_force.every_path(2, 3)
    joints = np.array([PI[a] * moves[1, a, b] * moves[2, b, c] * B[a][0] * B[b][2] * B[c][1] for a, b, c in paths])
    assert_allclose(ph.log_likelihood(model, seen), -3.725212, atol=1e-6)
    assert_allclose(np.exp(ph.forward(model, seen) + ph.backward(model, seen)).sum(1), joints.sum())
    assert_allclose(ph.smooth(model, seen).probs[:, 1], joints @ paths / joints.sum())
    assert_allclose(
        ph.sample_paths(model, seen, draws=20_000, seed=0).mean(0), joints @ paths / joints.sum(), atol=0.015
    )
    assert_allclose(ph.viterbi(model, seen).log_prob, np.log(joints.max()))
    flip = ph.HMM(2, [1, 0], [np.eye(2), np.eye(2), np.eye(2)[::-1]], ph.Categorical(B))
    assert ph.simulate(flip, 3).path.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="first is unused"):
        ph.log_likelihood(ph.HMM(2, PI, moves[1:], ph.Categorical(B)), seen)


@pytest.mark.parametrize(
    ("model", "seen", "expected"),
    [
        (LEFT_TO_RIGHT, [0, 100, 100], "-1254.143110"),
        (LEFT_TO_RIGHT, [0, 100, 100, 0, 0], "-5007.367"),
        (LEFT_TO_RIGHT, [0, 0, 100, 100], "-1254.657"),
        (GAUSSIAN, [0, 1000, 3], "-497009.181840"),
    ],
)
def test_unreachable_states_and_outliers(model, seen, expected):
    assert f"{ph.log_likelihood(model, seen):.{len(expected.split('.')[1])}f}" == expected
    assert_every_verb(model, seen, [brute_force.normal_scores(model.emission.loc, 1, seen)])


def test_a_state_underflows_and_then_wins():
    B, seen = [[0.9, 0.1], [0.1, 0.9]], [0] * 400 + [1] * 401
    model = ph.HMM(2, [0.5, 0.5], np.eye(2), ph.Categorical(B))
    assert_allclose(ph.log_likelihood(model, seen), -963.871391, atol=1e-6)
    assert_allclose(ph.smooth(model, seen).probs, [[0.1, 0.9]] * 801)
    assert_every_verb(model, seen, [brute_force.symbol_scores(B, seen)], brute_force.by_recursion)
    start_unknown = ph.HMM(2, None, np.eye(2), ph.Categorical(B))
    fit = ph.fit(start_unknown, seen, method="mle", init={"pi": [0.5, 0.5]}, max_iter=1, tol=0)
    assert_allclose(fit.params["pi"], [0.1, 0.9])


def test_densities_far_above_one():
    model = ph.HMM(2, PI, A, ph.Normal(0, 0.001))
    assert_allclose(ph.log_likelihood(model, np.zeros(200)), 1197.763349, atol=1e-6)
    assert_every_verb(model, np.zeros(200), [np.full((200, 2), 1197.7633491554928 / 200)], brute_force.by_recursion)


def test_a_million_steps_in_float32():
    model = ph.HMM(2, torch.tensor(PI), torch.tensor(A), ph.Categorical(torch.full((2, 4), 0.25)))
    assert_allclose(ph.log_likelihood(model, (torch.arange(10**6) % 4).float()), -1386294.361, rtol=0, atol=1e-3)


def test_zeros_stay_exactly_zero():
    emission = ph.Categorical([[None, None, 0], [None, None, None]])
    model, data = ph.HMM(2, [1, 0], [[None, None], [0, 1]], emission), [[0, 1, 0, 2, 2, 1], [0, 0, 2]]
    for method in ("map", "mle"):
        params = ph.fit(model, data, method=method, seed=0).params
        assert params["pi"][1] == params["A"][1, 0] == params["B"][0, 2] == 0
    posterior = quick_posterior(model, data)
    assert not draws_of(posterior, "A")[..., 1, 0].any()
    assert not draws_of(posterior, "B")[..., 0, 2].any()
    assert (np.diff(ph.sample_paths(model, data[0], posterior, seed=0)) >= 0).all()
    assert (np.diff(ph.simulate(model, 50, posterior, seed=0).path) >= 0).all()


def test_impossible_data():
    emission, data = ph.Categorical([[0.5, 0.5, 0], [0, 0, 1]]), [[0], [1, 0, 2, 2]]
    model = ph.HMM(2, [1, 0], np.eye(2), emission)
    assert ph.log_likelihood(model, data, by="sequence").tolist() == [np.log(0.5), -np.inf]
    learning = ph.HMM(2, [1, 0], [[1, 0], [None, None]], emission)
    for verb, subject in [*((verb, model) for verb in NEED_A_PATH), (ph.fit, learning), (quick_posterior, learning)]:
        with pytest.raises(ValueError, match=r"sequence 1, step 2: impossible.*emits 2"):
            verb(subject, data)


def test_the_best_states_are_not_the_best_path():
    model = ph.HMM(3, [0.4, 0.35, 0.25], [[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]], ph.Poisson(1))
    best = ph.viterbi(model, [None, None])
    assert best.path.tolist() == [1, 0]
    assert_allclose(best.log_prob, np.log(0.35))
    assert ph.smooth(model, [None, None]).probs.argmax(1).tolist() == [0, 0]


@pytest.mark.parametrize("method", ["map", "mle"])
@pytest.mark.parametrize("init", [None, {"rate": [1, 2, 1e6]}])
def test_a_state_is_never_visited(method, init):
    fit = ph.fit(ph.HMM(3, emission=ph.Poisson()), [1, 1, 1, 1], method=method, init=init, seed=0)
    assert_allclose([fit.params["pi"].sum(), *fit.params["A"].sum(1)], 1)
    assert np.isfinite([*fit.params["rate"], *fit.history]).all()


def test_a_symbol_is_absent_from_training():
    model = ph.HMM(2, emission=ph.Categorical(symbols="abc"))
    fit = ph.fit(model, "abbaab", seed=0)
    assert fit.params["B"].shape == (2, 3)
    assert np.isfinite(ph.log_likelihood(model, "acb", fit))


def test_concentration_below_one():
    model = ph.HMM(2, dirichlet([0.5] * 2), dirichlet([0.5] * 2), ph.Categorical(dirichlet([0.5] * 3)))
    fit = ph.fit(model, [0, 0, 0, 0, 2, 2, 2], init={"B": B}, seed=0)
    assert all(values.min() > 0 and np.allclose(values.sum(-1), 1) for values in fit.params.values())
    assert np.isfinite(fit.history).all()
    assert (np.diff(fit.history) > 0).all()


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_tiny_concentration():
    model = ph.HMM(2, [1, 0], np.eye(2), ph.Categorical(dirichlet([0.001, 0.001, 0.002])))
    posterior = ph.sample_posterior(model, [0, 0, 1], draws=2000, seed=0)
    rows = draws_of(posterior, "B").reshape(-1, 2, 3)
    assert_allclose(rows.sum(-1), 1)
    assert_allclose(rows.mean(0), [[2.001 / 3.004, 1.001 / 3.004, 0.002 / 3.004], [0.25, 0.25, 0.5]], atol=0.025)
    assert (rows[:, 1].max(-1) < 0.9).mean() < 0.012
    assert np.isfinite(posterior.sample_stats["lp"]).all()
    assert np.mean([ph.simulate(model, 1, seed=seed).params["B"].max(1) < 0.9 for seed in range(150)]) < 0.03


def test_repeated_values():
    values = np.concatenate([np.random.default_rng(0).normal(0, 1, 70), np.full(30, 2.5)])
    fit = ph.fit(unknown(GAUSSIAN), values, seed=0)
    assert fit.converged
    assert fit.params["scale"].min() > 0.01
    assert draws_of(quick_posterior(unknown(GAUSSIAN), values), "scale").min() > 0.01
    with pytest.warns(ph.DegenerateWarning, match=r'degenerate.*about 30 repeated.*method="map"'):
        assert np.isfinite(ph.fit(unknown(GAUSSIAN), values, method="mle", seed=0).log_likelihood)


@pytest.mark.parametrize("second", [lambda x: x, lambda x: 0 * x, lambda x: 0 * x + 7])
def test_a_duplicated_or_constant_column(second):
    values = simulated(ph.HMM(2, PI, A, ph.Normal([0, 10], 1)), 300)
    model, rows = ph.HMM(2, emission=ph.MultivariateNormal()), np.column_stack([values, second(values)])
    fit = ph.fit(model, rows, seed=0)
    assert fit.converged
    assert_allclose(fit.params["loc"][:, 0], [0, 10], atol=0.4)
    assert np.isfinite(ph.log_likelihood(model, rows, quick_posterior(model, rows)))


@pytest.mark.parametrize("factor", [0, 1], ids=["constant", "duplicated"])
def test_a_redundant_column_does_not_merge_close_states(factor):
    values = simulated(GAUSSIAN, 300)
    fit = ph.fit(ph.HMM(2, emission=ph.MultivariateNormal()), np.column_stack([values, factor * values]), seed=0)
    assert_allclose(fit.params["loc"][:, 0], [0, 3], atol=0.4)


@pytest.mark.parametrize("method", ["map", "mle"])
@pytest.mark.parametrize("truth", EXAMPLES.values(), ids=EXAMPLES)
def test_em_never_goes_down(truth, method):
    values = simulated(truth, 200).astype(float)
    values[np.random.default_rng(0).random(values.shape) < 0.15] = np.nan
    data = ph.Sequences(values, lengths=[120, 80], weights=[1, 2.5], labels=[1] + [None] * 199)
    for seed in range(5):
        history = ph.fit(unknown(truth), data, method=method, init={}, max_iter=40, tol=0, seed=seed).history
        assert len(history) == 41
        assert np.diff(history).min() > -1e-9
        assert history[-1] > history[0]


def test_false_convergence():
    with pytest.warns(ph.ConvergenceWarning, match=r"not converged.*max_iter=2.*Raise max_iter") as caught:
        fit = ph.fit(unknown(M), simulated(M, 300), max_iter=2, seed=0)
    assert not fit.converged
    assert len(fit.history) == 3
    assert caught[0].filename == __file__


def test_new_data_lack_a_symbol():
    model, training = unknown(M), "aaaaabaabccccbccccaaaaab"
    fit = ph.fit(model, training, seed=0)
    declared = ph.HMM(2, emission=ph.Categorical(symbols="abc"))
    for params in (fit, fit.params, fit.params.copy(), fit.params | {"pi": PI}, quick_posterior(model, training)):
        assert_array_equal(ph.smooth(model, "acca", params).probs, ph.smooth(declared, "acca", params).probs)
    with pytest.raises(ValueError, match=r"3 columns, but the data hold 2 symbols.*symbols="):
        ph.smooth(model, "acca", dict(fit.params))


def test_rounded_input():
    with pytest.raises(ValueError, match=r"B\[1\]: .*sum to 1, got a sum of 0.99\. .*divide"):
        ph.Categorical([B[0], [0.33] * 3])
    with pytest.raises(ValueError, match=r"A\[0\]: .*sum of 1.1\. .*transposed.*A\.T"):
        ph.HMM(2, A=np.transpose(A))
    assert_allclose(ph.Categorical(np.full((2, 3), 1 / 3, np.float32)).B, 1 / 3, rtol=1e-15)
