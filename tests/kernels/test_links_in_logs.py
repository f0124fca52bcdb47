"""With half of the moves forbidden, the sweep in logs walks only the others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import ppl_hmm as ph


@np.errstate(divide="ignore")
def test_a_ring_of_distant_states_is_exact():
    states, rng = 7, np.random.default_rng(0)
    A, rates = 0.8 * np.eye(states) + 0.2 * np.roll(np.eye(states), 1, 1), 300.0 * np.arange(1, states + 1) ** 2
    y = rng.poisson(rates[np.cumsum(rng.random(60) < 0.3) * 2 % states])  # it skips a state, as the model cannot
    scores, model = stats.poisson.logpmf(y[:, None], rates), ph.HMM(states, np.eye(states)[0], A, ph.Poisson(rates))
    alpha, beta = np.log(np.eye(states)[0]) + scores, np.zeros(scores.shape)
    for step in range(1, len(y)):
        alpha[step] = logsumexp(alpha[step - 1] + np.log(A.T), 1) + scores[step]
        beta[-1 - step] = logsumexp(beta[-step] + scores[-step] + np.log(A), 1)
    assert ph.log_likelihood(model, y) == pytest.approx(logsumexp(alpha[-1]), rel=1e-12)
    assert_allclose(ph.smooth(model, y).probs, probs := softmax(alpha + beta, 1), atol=1e-9)
    drawn = ph.sample_paths(model, y, draws=500, seed=0)
    assert_allclose(np.eye(states)[drawn].mean(0), probs, atol=0.1)
    assert A[drawn[:, :-1], drawn[:, 1:]].all()
