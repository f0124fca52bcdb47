"""A posterior as an ArviZ object, and as the `params` of other verbs."""

import json

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from tests.support.common import EXAMPLES, GAUSSIAN, PI, STICKY, A, draws_of, quick_posterior, simulated, unknown

NAMED = ph.HMM(["rain", "sun"])
DAYS = ["walk", "walk", None, "shop", "clean", "clean", "walk"]


def each_draw(posterior):
    names = list(posterior.posterior.data_vars)
    shape = draws_of(posterior, names[0]).shape[:2]
    return [{name: draws_of(posterior, name)[place] for name in names} for place in np.ndindex(shape)]


@pytest.mark.parametrize("truth", EXAMPLES.values(), ids=EXAMPLES)
def test_verbs_average_over_the_draws(truth):
    model, data = unknown(truth), [simulated(truth, 12), simulated(truth, 5, seed=1)]
    posterior = quick_posterior(model, data, draws=3)
    draws = each_draw(posterior)
    for verb in (ph.filter, ph.smooth):
        assert_allclose(verb(model, data, posterior).probs, np.mean([verb(model, data, v).probs for v in draws], 0))
    each = np.exp([ph.log_likelihood(model, data, values, by="sequence") for values in draws])
    assert_allclose(ph.log_likelihood(model, data, posterior, by="sequence"), np.log(each.mean(0)))
    assert_allclose(ph.log_likelihood(model, data, posterior), np.log(each.prod(1).mean()))
    joints = np.exp([ph.log_joint(model, data, [0] * 17, values) for values in draws])
    assert_allclose(ph.log_joint(model, data, [0] * 17, posterior), np.log(joints.mean()))
    paths = ph.sample_paths(model, data, posterior, draws=10_001, seed=0)
    assert_allclose(paths.mean(0), ph.smooth(model, data, posterior).probs[:, 1], atol=0.02)
    assert ph.sample_paths(model, data, posterior, draws=5).shape == (5, 17)
    for verb in (ph.forward, ph.backward):
        with pytest.raises(ValueError, match=r"no average over a posterior.*Fit"):
            verb(model, data, posterior)


def test_draws_of_scale_serve_a_model_of_variance():
    data = simulated(GAUSSIAN, 20)
    posterior = quick_posterior(unknown(GAUSSIAN), data)
    other = ph.HMM(2, emission=ph.Normal(variance=dist.InverseGamma(2, 2)))
    assert_allclose(ph.log_likelihood(other, data, posterior), ph.log_likelihood(unknown(GAUSSIAN), data, posterior))


@pytest.mark.parametrize("value", [np.nan, -0.5, 7.0])
def test_every_draw_is_checked(value):
    posterior = quick_posterior(NAMED, DAYS)
    draws_of(posterior, "A")[2, 5, 0, 0] = value
    with pytest.raises(ValueError, match=r"^A\b"):
        ph.smooth(NAMED, DAYS, posterior)


def test_arviz_summarises_and_plots():
    posterior = quick_posterior(NAMED, DAYS, draws=100)
    assert {"pi[rain]", "A[rain, sun]", "B[sun, walk]"} <= set(az.summary(posterior).index)
    assert len(az.summary(posterior)) == 12
    assert_array_equal(posterior.observed_data["z_obs"], [2, 2, np.nan, 1, 0, 0, 2])
    attrs = posterior.posterior.attrs
    assert (attrs["method"], attrs["seed"]) == ("gibbs", "0")
    assert json.loads(attrs["priors"])["B"] == {"distribution": "Dirichlet", "concentration": 0.5}
    plt.switch_backend("agg")
    az.plot_trace(posterior, var_names=["pi"])
    assert plt.gcf().axes[0].has_data()
    plt.close("all")


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (NAMED, DAYS),
        (ph.HMM([1, "b"]), [1, "a", 2.5, 1]),
        (ph.HMM([1, 2.5]), [0.5, 1, 3]),
        (ph.HMM([False, True]), [True, False, True]),
        (ph.HMM(2), [(0, 1), (1, 1), (0, 1)]),
        (ph.HMM(2), "to be"),
        (ph.HMM(2, emission=ph.Categorical(symbols=["a", "A", "1", " "])), "aA1 a"),
        (ph.HMM(2, PI, A, ph.Poisson()), pd.Series([1, 5, 2], pd.date_range("2020", periods=3, tz="UTC"))),
        (unknown(GAUSSIAN), ph.Sequences([[0.1, 3], [2]], labels=[0, None, 1], weights=[2, 1])),
        (ph.HMM(2, emission=ph.MultivariateNormal()), pd.DataFrame({"y": [0, 1, 5], "x": [2, 1, 4]})),
    ],
)
def test_a_posterior_read_from_netcdf_gives_the_same_answers(model, data, tmp_path):
    posterior = quick_posterior(model, data, draws=3)
    posterior.to_netcdf(str(tmp_path / "posterior.nc"))
    restored = az.from_netcdf(str(tmp_path / "posterior.nc"))
    assert_array_equal(ph.smooth(model, data, restored).probs, ph.smooth(model, data, posterior).probs)


def test_parameters_learned_under_other_names_are_refused():
    fit = ph.fit(NAMED, DAYS, seed=0)
    with pytest.raises(ValueError, match=r"learned for the states \['rain', 'sun'\]"):
        ph.smooth(ph.HMM(["sun", "rain"]), DAYS, fit)
    with pytest.raises(ValueError, match=r"learned on the symbols \['clean', 'shop', 'walk'\]"):
        ph.smooth(ph.HMM(["rain", "sun"], emission=ph.Categorical(symbols=["walk", "shop", "clean"])), DAYS, fit)
    with pytest.raises(TypeError, match=r"pass fit\.model"):
        ph.smooth(fit, DAYS)


def test_relabelling_only_permutes_states():
    data = [0, 1, 2, 2, 0]
    raw, aligned = (quick_posterior(ph.HMM(2), data, relabel=relabel) for relabel in (False, True))
    assert not np.array_equal(draws_of(raw, "B"), draws_of(aligned, "B"))
    likelihoods = [[ph.log_likelihood(ph.HMM(2), data, v) for v in each_draw(each)] for each in (raw, aligned)]
    assert_allclose(*likelihoods)


def test_a_poor_posterior_is_explained():
    data = simulated(STICKY, 300)
    with pytest.warns(ph.ConvergenceWarning, match=r"R-hat is .*ESS is .*Ask for more draws") as caught:
        ph.sample_posterior(ph.HMM(2), data, draws=10, seed=0)
    assert caught[0].filename == __file__
    noise = np.random.default_rng(0).integers(3, size=5000)
    with pytest.warns(ph.ConvergenceWarning, match=r"not reliable yet.*(fewer|number of) states"):
        ph.sample_posterior(ph.HMM(2), noise, draws=500, thin=1, seed=0, progress=False)
