"""Routes that only some inputs take: sparse moves, Gibbs on cut sequences, and accelerated EM."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import assert_every_verb

STATES = 70


def ring(rng):
    """Three moves out of each state, which is few enough for the kernels to go link by link."""
    A = sum(np.roll(np.eye(STATES), shift, 1) * rng.random((STATES, 1)) for shift in (0, 1, 7))
    return A / A.sum(1, keepdims=True)


def expected_moves(pi, A, scores):
    with np.errstate(divide="ignore"):
        log_A, alpha, beta = np.log(A), [np.log(pi) + scores[0]], [np.zeros(len(pi))]
    for ahead, behind in zip(scores[1:], scores[:0:-1]):
        alpha.append(logsumexp(alpha[-1][:, None] + log_A, axis=0) + ahead)
        beta.insert(0, logsumexp(log_A + behind + beta[0], axis=1))
    total = logsumexp(alpha[-1])
    return sum(np.exp(a[:, None] + log_A + s + b - total) for a, s, b in zip(alpha, scores[1:], beta[1:]))


@pytest.mark.parametrize("concentration", [1.0, 0.01])  # the second underflows, and so runs in logs
def test_a_sparse_chain_agrees_with_the_textbook_recursions(concentration):
    rng = np.random.default_rng(0)
    pi, A = rng.dirichlet(np.ones(STATES)), ring(rng)
    B = rng.dirichlet(np.full(4, concentration), STATES) + 1e-200
    sequences = [rng.integers(4, size=length) for length in (1500, 30, 1, 12, 9, 2)]
    scores = [brute_force.symbol_scores(B, sequence) for sequence in sequences]
    assert_every_verb(ph.HMM(STATES, pi, A, ph.Categorical(B)), sequences, scores, brute_force.by_recursion, atol=1e-8)

    model = ph.HMM(STATES, pi, emission=ph.Categorical(B))
    learned = ph.fit(model, sequences, method="mle", init={"A": A}, max_iter=1, tol=0).params["A"]
    moves = sum(expected_moves(pi, A, table) for table in scores)
    visited = moves.sum(1) > 1e-6
    assert visited.sum() > 10
    assert_allclose(learned[visited], moves[visited] / moves[visited].sum(1, keepdims=True), atol=1e-8)


def test_gibbs_counts_each_move_of_a_cut_sequence_once():
    # Revealing symbols make the posterior of A a known Dirichlet. A rare move lies on a seam, and one beside it.
    seen = np.zeros(300_000, int)
    seen[[131_072, 262_143]] = 1
    model = ph.HMM(2, [1, 0], emission=ph.Categorical(np.eye(2)))
    A = ph.sample_posterior(model, ph.Sequences([seen], weights=[2]), draws=200, warmup=0, thin=1, seed=0).posterior[
        "A"
    ]
    leaves = A.values[..., 0, 1] * 600_000  # about Gamma(4.5)
    error = 4 * np.sqrt(4.5 / 200)  # overrelaxed draws alternate, so a quarter of them is a safe ESS
    assert abs(leaves.mean() - 4.5) < error < abs(leaves.mean() - 2.5)


def test_the_default_fit_leaps_to_where_plain_em_crawls():
    truth = ph.HMM(2, [0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], ph.Categorical([[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]]))
    days, model = ph.simulate(truth, 20_000, seed=0).observations, ph.HMM(2)
    fit = ph.fit(model, days, seed=0)
    assert fit.converged
    assert len(fit.history) < 1000
    assert (np.diff(fit.history) > -1e-9).all()
    assert ph.fit(model, days, init=fit, max_iter=2000, tol=0).history[-1] < fit.history[-1] + 1e-3
