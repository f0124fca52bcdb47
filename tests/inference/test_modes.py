"""Each mode gets its own weight. The posteriors have two unknowns, so quadrature gives the truth."""

import json

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import softmax

import ppl_hmm as ph
from tests.support.common import draws_of

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.ConvergenceWarning")

A = np.array([[0.9, 0.1], [0.1, 0.9]])
GRID = np.stack(np.meshgrid(*[np.linspace(-3, 15, 181)] * 2), -1).reshape(-1, 2)
NOISE = np.random.default_rng(0).normal(0, 0.5, 20)
THREE_LEVELS = np.concatenate([NOISE, 6 + NOISE - NOISE.mean(), 12 - NOISE])  # which two states explain in two ways
TWO_LEVELS = np.concatenate([NOISE, 6 + NOISE])


def by_quadrature(pi, centre, y):
    logs, alpha = stats.norm.logpdf(GRID, centre, 3).sum(1), np.array(pi)
    for value in y:
        alpha = alpha * stats.norm.pdf(value, GRID, 1.5)
        logs += np.log(total := alpha.sum(1))
        alpha = alpha / total[:, None] @ A
    return softmax(logs)


def model_of(pi, centre, spelling):
    def program(y):
        loc = pyro.sample("loc", dist.Normal(centre, 3.0).expand([2]).to_event(1))
        ph.hidden_chain("z", torch.tensor(pi), torch.tensor(A), dist.Normal(loc, 1.5), obs=y)

    return program if spelling == "program" else ph.HMM(2, pi, A, ph.Normal(dist.Normal(centre, 3.0), 1.5))


ROUTES = [("HMM", "gibbs"), ("HMM", "nuts"), ("program", "nuts")]


@pytest.mark.parametrize(("spelling", "method"), ROUTES)
def test_rival_modes_have_their_true_weights(spelling, method):
    truth = by_quadrature([0.5, 0.5], 4.6, THREE_LEVELS) @ (GRID.min(1) < 1.5)
    assert 0.65 < truth < 0.85  # so neither equal weights nor the best mode alone would pass
    posterior = ph.sample_posterior(model_of([0.5, 0.5], 4.6, spelling), THREE_LEVELS, method=method, draws=500, seed=0)
    is_low = draws_of(posterior, "loc")[..., 0] < 1.5
    assert is_low.mean() == pytest.approx(truth, abs=0.04)
    assert json.loads(posterior.posterior.attrs["mode_weights"])[0] == pytest.approx(truth, abs=0.02)
    assert np.array_equal(posterior.sample_stats["mode"] == 0, is_low)


@pytest.mark.parametrize(("spelling", "method"), ROUTES)
def test_nearly_symmetric_labels_have_their_true_weights(spelling, method):
    truth = by_quadrature([0.75, 0.25], 3.0, TWO_LEVELS) @ (GRID[:, 0] < GRID[:, 1])
    posterior = ph.sample_posterior(model_of([0.75, 0.25], 3.0, spelling), TWO_LEVELS, method=method, draws=500, seed=0)
    assert (np.diff(draws_of(posterior, "loc")) > 0).mean() == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_init_chooses_the_mode_and_the_order(method):
    model = model_of([0.5, 0.5], 4.6, "HMM")
    posterior = ph.sample_posterior(model, THREE_LEVELS, method=method, init={"loc": [12, 3]}, draws=400, seed=0)
    assert draws_of(posterior, "loc").mean((0, 1)) == pytest.approx([12, 3], abs=0.3)


def test_labellings_of_equal_height_all_count():
    def sampled(pi):
        model = ph.HMM(len(pi), pi, np.full((len(pi),) * 2, 1 / len(pi)), ph.Normal(dist.Normal(6.0, 20.0), 0.5))
        y = np.concatenate([NOISE + 6 * state for state in range(len(pi))])
        return draws_of(ph.sample_posterior(model, y, method="nuts", draws=500, seed=0), "loc")

    # The first step is low, so each state is the low one as often as it starts, and the rest split evenly.
    assert (sampled([0.5, 0.3, 0.2]) > 9).mean((0, 1)) == pytest.approx([0.25, 0.35, 0.4], abs=0.05)
    with pytest.warns(ph.ConvergenceWarning, match="at least 8 modes"):
        sampled([0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize(("spelling", "method"), ROUTES)
def test_modes_of_equal_height_both_count(spelling, method):
    truth = by_quadrature([0.5, 0.5], 6.0, THREE_LEVELS) @ (GRID.min(1) < 1.5)
    posterior = ph.sample_posterior(model_of([0.5, 0.5], 6.0, spelling), THREE_LEVELS, method=method, draws=400, seed=0)
    assert (draws_of(posterior, "loc")[..., 0] < 1.5).mean() == pytest.approx(truth, abs=0.05)
