"""For a pyro.markov loop, each workflow verb gives what the hidden_chain gives, or names the loop as the cause."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.support.workflow_cases import posterior_of

PI, Y = torch.tensor([0.3, 0.7]).double(), torch.tensor([0.1, -0.4, 2.2, 3.0, 2.5, 0.3, 2.8]).double()
POSTERIOR = posterior_of({"A": [[0.9, 0.1], [0.3, 0.7]], "loc": [0, 3]}, {"A": [[0.6, 0.4], [0.2, 0.8]], "loc": [1, 2]})


def unknowns():
    A = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    return A, pyro.sample("loc", dist.Normal(torch.tensor([0.0, 3.0]), 1).to_event(1))


def chained(y):
    A, loc = unknowns()
    ph.hidden_chain("z", PI, A, dist.Normal(loc, 1), obs=y)


def loop(gaps="mask", shift=lambda y, t, last: 0, moves=lambda A, y, t: A):
    def program(data):
        (A, loc), z, last, y = unknowns(), None, 0, data[0] if isinstance(data, tuple) else data
        for t in pyro.markov(range(len(y))):
            z = pyro.sample(f"z_{t}", dist.Categorical(PI if z is None else moves(A, data, t)[z]))
            if gaps == "mask" or not y[t].isnan():
                with pyro.poutine.mask(mask=~y[t].isnan()):
                    last = pyro.sample(f"y_{t}", dist.Normal(loc[z] + shift(data, t, last), 1), obs=y[t].nan_to_num())

    return program


@pytest.mark.parametrize(("gaps", "missing"), [("mask", []), ("mask", [2]), ("skip", [2])])
def test_a_loop_without_lags_is_scored_as_its_chain(gaps, missing):
    y = Y.clone()
    y[missing] = torch.nan
    ours, theirs = (ph.pointwise_log_likelihood(m, y, POSTERIOR).log_likelihood for m in (loop(gaps), chained))
    assert_allclose(ours["markov_chain_obs"], theirs["z_obs"])


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_a_loop_does_not_change_the_score_of_a_comparison():
    table = ph.compare({"loop": loop(), "chain": chained}, Y, method="laplace", draws=100, chains=1, seed=0)
    assert list(table["by"]) == ["step", "step"]


def test_a_covariate_is_no_lag():
    ph.pointwise_log_likelihood(loop(shift=lambda data, t, last: data[1][t]), (Y, Y.cos()), POSTERIOR)


@pytest.mark.parametrize(
    "lagged",
    [
        loop(shift=lambda y, t, last: y[t - 1] if t else 0),
        loop(shift=lambda y, t, last: last),
        loop(moves=lambda A, y, t: A if y[t - 1] > 1 else A.flip(1)),
    ],
)
def test_a_loop_with_lags_is_found_out(lagged):
    with pytest.raises(ValueError, match="lagged observations"):
        ph.pointwise_log_likelihood(lagged, Y, POSTERIOR)


def test_a_loop_has_a_long_run_if_its_moves_are_alike():
    ours, theirs = (ph.derived(model, Y, POSTERIOR, draws=10, seed=0).draws for model in (loop(), chained))
    for name in ("stationary", "mean_stay"):
        assert_allclose(ours[name], theirs[name])
    assert "mean over" not in ph.plot_transitions(loop(), Y, POSTERIOR).get_title()
    changing = loop(moves=lambda A, y, t: A if t % 2 else A.flip(1))
    assert "stationary" not in ph.derived(changing, Y, POSTERIOR, draws=10, seed=0).draws
    ph.plot_states(loop(), Y, POSTERIOR)
    plt.close("all")


@pytest.mark.parametrize(
    "verb",
    [
        lambda model: ph.forecast(model, Y, POSTERIOR, steps=1),
        lambda model: ph.forecast(model, Y, POSTERIOR, steps=3),
        lambda model: ph.Stream(model, POSTERIOR).update(1.0),
        lambda model: ph.Stream(model, POSTERIOR).update(np.ones(4)),
        lambda model: ph.residuals(model, Y, POSTERIOR, by="step"),
        lambda model: ph.plot_emissions(model, Y, POSTERIOR),
        lambda model: ph.prior_predictive(model, Y),
        lambda model: ph.posterior_predictive(model, Y, POSTERIOR),
        lambda model: ph.simulate(model, Y),
    ],
)
def test_what_needs_the_emission_itself_names_a_loop_that_has_none(verb):
    def program(y):
        (A, loc), z = unknowns(), 0
        for t in pyro.markov(range(len(y))):
            z = pyro.sample(f"z_{t}", dist.Categorical(A[z]))
            pyro.factor(f"y_{t}", -((y[t] - loc[z]) ** 2))

    with pytest.raises(ValueError, match=r"pyro\.markov loop.*Replace the loop by ph\.hidden_chain"):
        verb(program)


@pytest.mark.parametrize("gaps", ["mask", "skip"])
@pytest.mark.parametrize(
    "verb",
    [
        lambda model, y: ph.forecast(model, y, POSTERIOR, steps=3, draws=20, seed=0).observations,
        lambda model, y: ph.residuals(model, y, POSTERIOR, by="step", seed=0).to_frame().to_numpy(),
        lambda model, y: (
            ph.posterior_predictive(model, y, POSTERIOR, seed=0).posterior_predictive.to_dataset().to_array()
        ),
        lambda model, y: ph.simulate(model, y, POSTERIOR, seed=0).observations,
        lambda model, y: ph.Stream(model, POSTERIOR).update(y[:2]),
    ],
)
def test_a_uniform_loop_is_its_chain(verb, gaps):
    y = Y.index_fill(0, torch.tensor(2), torch.nan)
    assert_allclose(verb(loop(gaps), y), verb(chained, y))


def test_a_forecast_follows_a_branch_that_the_data_do_not_reach():
    later, same = loop(shift=lambda y, t, last: 50 * (t > len(Y))), loop()
    ours, theirs = (ph.forecast(model, Y, POSTERIOR, steps=3, draws=400, seed=0) for model in (later, same))
    assert_allclose(ours.probs, theirs.probs)
    assert_allclose(np.ravel(ours.mean - theirs.mean), [0, 50, 50], atol=0.5)


def test_a_forecast_follows_a_lag_that_the_data_keep_constant():
    def program(y):
        z, before = 0, torch.cat([torch.zeros(1), y[:-1]])
        for t in pyro.markov(range(len(y))):
            z = pyro.sample(f"z_{t}", dist.Categorical(PI.expand(2, 2)[z]))
            pyro.sample(f"y_{t}", dist.Bernoulli(torch.tensor([[0.3, 1.0]] * 2)[z, before[t].long()]), obs=y[t])

    ahead = ph.forecast(program, torch.zeros(4), steps=3, draws=2000, seed=0)
    assert_allclose(np.ravel(ahead.mean), 1 - 0.7 ** np.arange(1, 4), atol=0.04)


def moves_last(y):
    (A, loc), z = unknowns(), pyro.sample("z_0", dist.Categorical(PI))
    for t in pyro.markov(range(len(y))):
        pyro.sample(f"y_{t}", dist.Normal(loc[z], 1), obs=y[t])
        z = pyro.sample(f"z_{t + 1}", dist.Categorical(A[z]))


def test_a_state_past_the_data_is_not_taken_for_a_missing_step():
    with pytest.raises(ValueError, match="after its last observed site"):
        ph.forecast(moves_last, Y, POSTERIOR, steps=2)
    y = Y.index_fill(0, torch.tensor(len(Y) - 1), torch.nan)
    assert_allclose(*[ph.forecast(model, y, POSTERIOR, steps=2).probs for model in (loop("skip"), chained)])


@pytest.mark.parametrize(
    "program",
    [
        loop(shift=lambda y, t, last: 50 * (t % 7 == 6)),
        loop(moves=lambda A, y, t: A if y[t - 1] > 1 else A.flip(1)),
    ],
)
def test_a_stream_refuses_a_loop_whose_steps_only_look_alike_one_at_a_time(program):
    stream = ph.Stream(program, POSTERIOR)
    with pytest.raises(ValueError, match="treats every step alike"):
        list(map(stream.update, Y.tolist()))
