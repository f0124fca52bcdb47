"""The default fit reaches the optimum that the true parameters lead to."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_hmm as ph
from benchmarks.recovery_problems import problem
from tests.support.common import GAUSSIAN, STICKY, simulated


def shortfall(model, data, truth, **options):
    return ph.fit(model, data, init=truth).history[-1] - ph.fit(model, data, **options).history[-1]


def test_splits_and_merges_mend_what_one_start_misses():
    problems = [own for own in map(problem, range(60)) if 5 <= len(own.model.states) <= 8 and own.family != "Gamma"]
    lone = [shortfall(own.model, own.data, own.truth, seed=0, restarts=1) for own in problems]
    assert np.sum(np.array(lone) > 20) >= 3
    assert max(shortfall(own.model, own.data, own.truth, seed=0, restarts=2) for own in problems) < 3


@pytest.mark.parametrize("is_cycle", [False, True])
def test_states_are_arranged_to_suit_forbidden_transitions(is_cycle):
    A = 0.9 * np.eye(7) + 0.1 * np.roll(np.eye(7), 1, 1)
    A[-1] = A[-1] if is_cycle else np.eye(7)[-1]
    model = ph.HMM(7, np.eye(7)[0], np.where(A > 0, None, 0).tolist(), ph.Normal())
    truth = {"A": A, "loc": [0, 12, 4, 20, 0, 8, 16], "scale": 1}
    data = [ph.simulate(model, 90, truth, seed=seed).observations for seed in range(12)]
    assert max(shortfall(model, data, truth, seed=seed) for seed in range(3)) < 0.1


def test_a_rare_state_is_found_in_long_data():
    y = simulated(GAUSSIAN, 600_000)
    y[123_456:123_486] = y[500_000:500_030] = np.random.default_rng(0).normal(-8, 1, 30)
    assert ph.fit(ph.HMM(3, emission=ph.Normal()), y, seed=0).params["loc"] == pytest.approx([-8, 0, 3], abs=0.4)


def test_a_program_escapes_too():
    def program(y):
        A = pyro.sample("A", dist.Dirichlet(torch.ones(4, 4)).to_event(1))
        loc = pyro.sample("loc", dist.StudentT(3.0, 0.0, 100.0).expand([4]).to_event(1))
        ph.hidden_chain("z", torch.full((4,), 0.25), A, dist.Normal(loc, 1.0), obs=y)

    y = np.repeat([0.0, 4, 0, 4, 60, 0, 4, 200, 0, 4], [60, 60, 60, 60, 5, 60, 60, 5, 60, 60])
    y += np.random.default_rng(0).normal(size=len(y))
    for seed in range(2):
        assert ph.fit(program, y, restarts=2, seed=seed).params["loc"] == pytest.approx([0, 4, 60, 200], abs=1)


def test_a_covariate_never_fits_worse():
    frame = pd.DataFrame({"y": simulated(GAUSSIAN, 300), "x": np.random.default_rng(1).normal(size=300)})
    data = ph.Sequences(frame, columns="y")
    plain = ph.fit(ph.HMM(3, emission=ph.Normal(scale=1)), data, method="mle", seed=0)
    richer = ph.fit(ph.HMM(3, A=ph.Formula("x"), emission=ph.Normal(scale=1)), data, method="mle", restarts=1, seed=1)
    assert richer.log_likelihood >= plain.log_likelihood - 1e-3


def test_a_fit_says_when_its_optimum_was_reached_once(tmp_path):
    model, y = ph.HMM(2, emission=ph.Normal()), simulated(GAUSSIAN, 200)
    ph.save(ph.fit(model, y, restarts=1, seed=0), tmp_path / "fit.json")
    assert "Only one start" in repr(ph.load(tmp_path / "fit.json"))
    assert (fit := ph.fit(model, y, seed=0)).times_found > 2
    assert "Only one start" not in repr(fit)


def test_a_sequence_of_weight_zero_may_be_impossible():
    rolls = simulated(STICKY, 200).tolist()
    data = ph.Sequences([rolls[:100], rolls[100:], [3, 3]], weights=[1, 1, 0])
    alone = ph.fit(ph.HMM(2), [rolls[:100], rolls[100:]], method="mle", seed=0)
    assert ph.fit(ph.HMM(2), data, method="mle", seed=0).log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-3)


def test_a_state_spent_on_a_repeated_fill_value_is_named():
    y = simulated(GAUSSIAN, 300)
    y[[10, 100, 200, 250, 260]] = -999
    with pytest.warns(ph.DegenerateWarning, match=r"only 5 of the steps: -999.0 at sequence 0, step 10"):
        fit = ph.fit(ph.HMM(2, emission=ph.Normal()), y, seed=0)
    assert not fit.standard_errors["loc"][0] > 1e-3


def test_a_gamma_refuses_zero_by_name():
    with pytest.raises(ValueError, match=r"step 1.*ZeroInflated"):
        ph.fit(ph.HMM(2, emission=ph.Gamma()), [1.0, 0.0, 2.0, 3.0])
