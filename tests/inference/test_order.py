"""Names land on the right states."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_hmm as ph
from tests.support.common import draws_of, quick_posterior, simulated


def regimes(loc, scale, steps=1500):
    A = 0.95 * np.eye(len(loc)) + 0.05 / len(loc)
    return simulated(ph.HMM(len(loc), np.full(len(loc), 1 / len(loc)), A, ph.Normal(loc, scale)), steps)


@pytest.mark.parametrize(
    ("loc", "scale", "by"),
    [
        ([0.2, -0.2], [0.7, 2.5], "spread"),
        ([0, 4], [2, 0.5], "mean"),
        ([0.2, -0.2, 9], [0.5, 2, 1], "mean, and of spread where the means are close"),
    ],
)
def test_spreads_decide_where_means_are_close(loc, scale, by):
    model, y = ph.HMM(len(loc), emission=ph.Normal()), regimes(loc, scale)
    fit = ph.fit(model, y, seed=0)
    assert fit.params["scale"] == pytest.approx(scale, rel=0.15)
    assert f"in order of {by}." in repr(fit)
    assert draws_of(quick_posterior(model, y), "scale").mean((0, 1)) == pytest.approx(scale, rel=0.15)


@pytest.mark.parametrize(("order_by", "first"), [("mean", 0), ("-mean", 4), ("spread", 4), ("-scale", 0), ("loc", 0)])
def test_order_by(order_by, first, tmp_path):
    ph.save(ph.HMM(2, emission=ph.Normal(), order_by=order_by), tmp_path / "model.json")
    model, y = ph.load(tmp_path / "model.json"), regimes([0, 4], [2, 0.5])
    assert ph.fit(model, y, seed=0).params["loc"][0] == pytest.approx(first, abs=0.3)
    assert draws_of(quick_posterior(model, y), "loc")[..., 0].mean() == pytest.approx(first, abs=0.3)


def test_order_by_names_what_it_takes():
    with pytest.raises(ValueError, match=r"order_by: expected one of .*'rate'.* got 'rates'"):
        ph.HMM(2, emission=ph.Poisson(), order_by="rates")


@pytest.mark.parametrize("structure", [{"pi": ph.Formula("x")}, {"A": ph.Shared(ph.Formula("x"))}])
def test_a_reference_category_does_not_stop_the_ordering(structure):
    frame = pd.DataFrame({"y": regimes([0, 4, 8], 1, 600), "id": np.arange(600) // 6})
    data = ph.Sequences(frame.assign(x=np.sin(frame.id)), columns="y", by="id")
    model = ph.HMM(3, emission=ph.Normal(), **structure)
    for start in ([8, 0, 4], [4, 8, 0]):
        assert ph.fit(model, data, method="mle", init={"loc": start}).params["loc"] == pytest.approx(start, abs=0.3)
    for order_by, loc in (("mean", [0, 4, 8]), ("-mean", [8, 4, 0])):
        model = ph.HMM(3, emission=ph.Normal(), order_by=order_by, **structure)
        fit = ph.fit(model, data, method="mle", restarts=2, seed=0)
        assert fit.params["loc"] == pytest.approx(loc, abs=0.3)
        assert ph.log_likelihood(model, data, fit) == pytest.approx(fit.log_likelihood)


def test_a_programs_states_and_components_are_aligned():
    def program(y):
        A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        loc = pyro.sample("loc", dist.Normal(0.0, 30.0).expand([2, 2]).to_event(2))
        emission = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(loc, 1.0))
        ph.hidden_chain("z", torch.full((2,), 0.5), A, emission, obs=y)

    y = regimes([0, 20], 1, 300) + 6 * (np.random.default_rng(0).random(300) < 0.3)
    for seed in range(2):
        posterior = quick_posterior(program, y, warmup=60, seed=seed)
        assert np.abs(draws_of(posterior, "loc") - [[0, 6], [20, 26]]).max() < 1.2
        assert draws_of(posterior, "weights")[..., 1].mean() == pytest.approx(0.3, abs=0.07)


def test_order_by_overrules_init_and_says_when_it_cannot_act():
    y = regimes([0, 4], 1, 200)
    fit = ph.fit(ph.HMM(2, emission=ph.Normal(), order_by="-mean"), y, init={"loc": [0, 4]}, seed=0)
    assert fit.params["loc"] == pytest.approx([4, 0], abs=0.3)
    with pytest.warns(UserWarning, match="only states that are interchangeable"):
        ph.fit(ph.HMM(2, [0.6, 0.4], emission=ph.Normal(), order_by="-mean"), y, seed=0)


def test_an_angle_does_not_decide_the_order():
    model = ph.HMM(2, emission=ph.Independent(angle=ph.WrappedCauchy(), step=ph.Exponential()))
    truth = {"pi": [0.5, 0.5], "A": [[0.9, 0.1]] * 2, "angle_loc": [2.5, 0], "angle_concentration": 0.8}
    drawn = ph.simulate(model, 300, truth | {"step_rate": [1, 0.05]}, seed=0).observations
    fit = ph.fit(model, pd.DataFrame(drawn, columns=["angle", "step"]), seed=0)
    assert fit.params["step_rate"] == pytest.approx([1, 0.05], rel=0.4)


def test_a_users_prior_on_three_logits_keeps_its_reference():
    frame = pd.DataFrame({"y": regimes([0, 4, 8], 1, 300), "id": np.arange(300) // 6})
    data = ph.Sequences(frame.assign(x=np.sin(frame.id)), columns="y", by="id")
    model = ph.HMM(3, ph.Formula("x", dist.Normal(0.0, 0.3)), emission=ph.Normal())
    fit = ph.fit(model, data, restarts=2, seed=0)
    assert ph.fit(model, data, init=fit).history[0] == pytest.approx(fit.history[-1])
