"""Every size of kernel, with sequences long enough to be cut into pieces, against the textbook recursions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import assert_every_verb


def chain(kind, states, rng):
    pi = rng.dirichlet(np.ones(states))
    if kind == "identity":
        return pi, np.eye(states)
    if kind == "cycle":
        return pi, np.roll(np.eye(states), 1, 1)
    if kind == "left to right":
        A = 0.999 * np.eye(states) + 0.001 * np.eye(states, k=1)
        return np.eye(states)[0], A / A.sum(1, keepdims=True)
    A = rng.random((states, states)) * (rng.random((states, states)) < 0.7) + np.eye(states)
    A += 1e6 * np.eye(states) * (kind == "sticky")
    return pi, A / A.sum(1, keepdims=True)


def check(model, sequences, score, labels=None):
    scores = [score(sequence) for sequence in sequences]
    if labels is not None:
        scores = [brute_force.with_labels(*pair) for pair in zip(scores, labels)]
    assert_every_verb(model, ph.Sequences(sequences, labels=labels), scores, brute_force.by_recursion, atol=1e-8)


@pytest.mark.parametrize(
    ("states", "kind", "longest"),
    [
        (1, "mixing", 4200),
        (2, "identity", 4097),
        (2, "sticky", 4225),
        (3, "cycle", 4226),
        (4, "left to right", 5000),
        (5, "mixing", 4096),
        (8, "sticky", 4300),
        (9, "left to right", 4300),
        (16, "mixing", 4300),
        (17, "identity", 4300),
        (33, "mixing", 6700),
        (256, "left to right", 1030),
        (300, "mixing", 900),
    ],
)
def test_long_short_and_empty_sequences_together(states, kind, longest):
    rng = np.random.default_rng(states)
    B = rng.dirichlet(np.full(5, 0.5), states)
    sequences = [rng.integers(5, size=length).astype(float) for length in (3, 0, longest, 1, 40, 17, 2, 0)]
    sequences[2][rng.random(longest) < 0.05] = np.nan
    model = ph.HMM(states, *chain(kind, states, rng), ph.Categorical(B))
    check(model, sequences, lambda seen: brute_force.symbol_scores(B, seen))


@pytest.mark.parametrize("kind", ["mixing", "left to right", "identity"])
def test_far_apart_states_with_outliers_on_the_seams(kind):
    rng, loc = np.random.default_rng(0), [0, 50, 100]
    sequences = [rng.normal(np.repeat([0, 100, 50, 100], length)) for length in (1100, 5, 1200)]
    sequences[0][[127, 128, 256, 257, 4399]] = 400
    model = ph.HMM(3, *chain(kind, 3, rng), ph.Normal(loc, 1))
    check(model, sequences, lambda seen: brute_force.normal_scores(loc, 1, seen))


def test_labels_on_the_seams_and_large_counts():
    rng, rate = np.random.default_rng(1), [3.0, 4.0, 900.0, 950.0, 0.0, 1.0]
    counts, labels = rng.poisson(np.repeat([3, 920, 0], 1500)), np.full(4500, np.nan)
    labels[::64] = rng.integers(4, size=71)
    model = ph.HMM(6, np.ones(6) / 6, rng.dirichlet(np.ones(6), 6), ph.Poisson(rate))
    check(model, [counts], lambda seen: brute_force.poisson_scores(rate, seen), [labels])


def test_each_drawn_path_keeps_its_own_state_across_the_seams():
    model = ph.HMM(2, [0.5, 0.5], np.eye(2), ph.Poisson(1))
    paths = ph.sample_paths(model, np.ones(300_000, int), draws=20, seed=0)
    assert (paths == paths[:, :1]).all()
    assert set(paths[:, 0]) == {0, 1}


@pytest.mark.parametrize("step", [0, 128, 129, 2500, 4499])
def test_the_first_impossible_step_is_found_in_any_piece(step):
    B, seen = [[0.6, 0.4, 0], [0.3, 0.7, 0]], np.arange(4500) % 2
    seen[[step, -1]] = 2
    model = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ph.Categorical(B))
    check(model, [[0, 1], seen], lambda seen: brute_force.symbol_scores(B, seen))


@pytest.mark.parametrize("kind", ["mixing", "left to right", "cycle"])
def test_an_em_update_counts_every_move_once(kind):
    rng, rate, weights = np.random.default_rng(2), np.array([2.0, 5.0, 300.0]), [2.0, 0.5, 0.0, 1.0]
    pi, A = chain(kind, 3, rng)
    sequences = [rng.poisson(np.repeat([2, 300, 6], length)) for length in (1500, 4, 9, 1400)]
    starts, moves, events, visits = 0, 0, 0, 0
    for counts, weight in zip(sequences, weights):
        answers = brute_force.by_recursion(pi, A, scores := brute_force.poisson_scores(rate, counts))
        starts, moves = (
            starts + weight * answers.smoothed[0],
            moves + weight * brute_force.expected_moves(A, scores, answers),
        )
        events, visits = events + weight * counts @ answers.smoothed, visits + weight * answers.smoothed.sum(0)
    data, init = ph.Sequences(sequences, weights=weights), {"pi": pi, "A": A, "rate": rate}
    found = ph.fit(ph.HMM(3, emission=ph.Poisson()), data, method="mle", init=init, max_iter=1, tol=0).params
    assert_allclose(found["pi"], starts / starts.sum(), atol=1e-7)
    assert_allclose(found["A"], moves / moves.sum(1, keepdims=True), atol=1e-7)
    assert_allclose(found["rate"], events / visits, rtol=1e-7)
