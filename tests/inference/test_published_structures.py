"""Published figures on real data, from default starts."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import ppl_hmm as ph
from models.animal_movement import animal_movement
from models.geyser import geyser
from models.hamilton import REGIMES, hamilton

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning")


@pytest.fixture
def table(published):
    return lambda name, file=None: pd.read_csv(published / name / f"{file or name}.csv")


def mle(model, data, expected, tolerance=1e-4):
    fits = [ph.fit(model, data, method="mle", seed=seed) for seed in range(2)]
    assert [fit.log_likelihood for fit in fits] == pytest.approx([expected] * 2, abs=tolerance)
    return fits[0]


@pytest.mark.parametrize(
    ("expected", "rates"),
    [
        (-342.31827, [15.472, 26.125]),
        (-329.46028, [13.146, 19.721, 29.714]),
        (-327.8316, [11.283, 13.853, 19.695, 29.7]),
    ],
)
def test_earthquakes_with_a_stationary_start(table, expected, rates):
    counts = table("earthquakes")["count"]
    fit = mle(ph.HMM(len(rates), "stationary", emission=ph.Poisson()), counts, expected)
    assert_allclose(fit.params["rate"], rates, atol=5e-3)
    if len(rates) == 3:
        assert_allclose(fit.params["pi"], [0.4436, 0.4045, 0.1519], atol=5e-4)
        assert "".join(map(str, ph.viterbi(fit.model, counts).path + 1)).startswith("1111133333322222222111122")


def test_speed(table):
    trials = table("speed")
    trials["z"] = (trials.Pacc - trials.Pacc.mean()) / trials.Pacc.std()
    both, times = ph.Independent(rt=ph.Normal(), corr=ph.Emission(dist.Bernoulli)), ph.Sequences(trials, columns="rt")
    # There, row t drives the move out of t.
    fit = mle(ph.HMM(2, A=ph.Formula("lag(z)"), emission=ph.Normal()), times, -44.199479)
    assert_allclose(fit.params["A_coef"], [[-0.9518, 1.3924], [-2.472, -3.581]], atol=0.01)
    mle(ph.HMM(2, A=ph.Formula("lag(z)"), emission=both), trials, -255.533708)
    mle(ph.HMM(2, A=ph.Formula("lag(Pacc)"), emission=both), ph.Sequences(trials, by="series"), -248.972202)
    mle(ph.HMM(2, A=ph.Formula("Pacc"), emission=both), ph.Sequences(trials, by="series"), -247.891514)


def test_fedfunds(table):
    rates = table("fedfunds").fedfunds
    fit = mle(ph.HMM(2, "stationary", emission=ph.Normal(scale=ph.Shared())), rates, -508.63592)
    reference = table("fedfunds", "reference_probabilities")
    assert_allclose(ph.smooth(fit.model, rates).probs[:, 0], reference.smoothed1, atol=1e-3)
    fit = mle(ph.HMM(2, "stationary", emission=ph.Normal(ph.Formula("lag(y)"), ph.Shared())), rates, -264.71069)
    assert_allclose(fit.params["loc_coef"], [[0.724457, 0.7631424], [-0.0988764, 1.061174]], atol=1e-3)
    assert (fit.observations, fit.free_parameters) == (225, 7)


def test_elk(table):
    tracks = ph.Sequences(table("elk"), by="ID")
    fit = mle(animal_movement, tracks, -1884.74664)
    assert_allclose(fit.params["step_concentration"] / fit.params["step_rate"], [0.3521, 3.3381], rtol=2e-3)
    mean, sd = np.array([0.35500456, 3.363565]), np.array([0.377971682, 4.328807])
    printed = fit.params | {
        "pi": [0.2483832, 0.7516168],
        "A_coef": [[-2.0505161, -0.3598238], [-0.6902015, 1.0778177]],
        "step_concentration": (mean / sd) ** 2,
        "step_rate": mean / sd**2,
        "step_zero_mass": [0.001975657, 6.43322e-9],
        "angle_loc": [-2.9956557, 0.1251057],
        "angle_concentration": [0.5997421, 0.2284823],
    }
    assert ph.log_likelihood(animal_movement, tracks, printed) == pytest.approx(-1884.78055, abs=5e-3)
    assert ph.viterbi(animal_movement, tracks, printed).path[:25].tolist() == [1, 1, 0, 0, 0, 1] + [0] * 19


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")  # one state's mean turn is almost unknown
def test_the_elk_posterior_is_compiled_and_agrees_with_the_fit(table):
    tracks = ph.Sequences(table("elk"), by="ID")
    draws = ph.sample_posterior(animal_movement, tracks, draws=200, chains=2, seed=0).posterior
    means = (draws["step_concentration"] / draws["step_rate"]).mean("draw")
    assert_allclose(means, [[0.3521, 3.3381]] * 2, rtol=0.1)
    assert draws["angle_loc"].sel(state="encamped").std() < 0.2  # near -pi, yet not split between the two ends


def test_hamilton(table):
    growth = torch.tensor(table("hamilton_gnp").growth.to_numpy())
    fit = mle(hamilton, growth, -181.26339)
    assert_allclose(fit.params["mean"], [-0.358811, 1.163516], atol=2e-3)
    assert_allclose(fit.params["phi"], [0.013486, -0.057521, -0.246983, -0.212923], atol=2e-3)
    expanding = ph.smooth(hamilton, growth, fit).probs @ REGIMES[:, 0].numpy()
    assert_allclose(expanding, table("hamilton_gnp", "reference_probabilities").smoothed2, atol=5e-3)


@pytest.mark.parametrize(("expected", "means"), [(-1092.7941, [59.213, 82.484]), (-1051.1375, [55.30, 75.30, 84.93])])
def test_geyser(table, expected, means):
    fit = mle(geyser(len(means)), table("geyser").waiting, expected, 1e-3)
    assert_allclose(fit.params["loc"], means, atol=0.03)


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")  # the run is short
def test_nonverbal_comes_near_the_group_figures(table):
    by_pair = ph.Formula("1 + (1 | id)")
    group = {
        "p_vocalizing": [[0.010, 0.972, 0.018], [0.812, 0.033, 0.155]],
        "p_looking": [[0.246, 0.754], [0.087, 0.913]],
        "t_vocalizing": [[0.822, 0.058, 0.120], [0.030, 0.956, 0.015]],
        "t_looking": [[0.045, 0.955], [0.272, 0.729]],
    }
    model = ph.HMM(2, "stationary", by_pair, ph.Independent({name: ph.Categorical(by_pair) for name in group}))
    data = ph.Sequences(table("nonverbal"), by="id")
    medians = ph.sample_posterior(model, data, draws=100, warmup=150, chains=2, seed=0).posterior.median(
        ["chain", "draw"]
    )
    assert_allclose(expit(medians["A_coef"][:, 0]), [0.073, 0.070], atol=0.025)
    for name, chances in group.items():  # their first state has the higher mean symbol, and so is our second
        assert_allclose(
            softmax(np.pad(medians[f"{name}_B_coef"][..., 0], ((0, 0), (1, 0))), 1)[::-1], chances, atol=0.05
        )
