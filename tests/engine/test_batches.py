"""Structured models and programs at a block of draws at once, against each draw on its own."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import ppl_hmm as ph
from ppl_hmm.engine import bound_hmm
from ppl_hmm.engine.binding import bind
from ppl_hmm.engine.programs import vectorised
from tests.support.common import PI, A
from tests.support.structured_cases import CASES
from tests.support.workflow_cases import posterior_of, program

COUNT = 7
VALUES = torch.tensor([0.3, 2.5, 3.1, -0.4, 1.2, 2.8, 0.1, 3.3], dtype=torch.float64)
LOCS = [{"loc": np.array([0.4 * number - 1, 3 - 0.3 * number])} for number in range(COUNT)]


def scattered(model, values, count=COUNT):
    """Draws about these values."""
    rng, draws = np.random.default_rng(0), [{} for _ in range(count)]
    for draw in draws:
        for name, value in values.items():
            support = getattr(model.parameters[name], "support", None)
            draw[name] = value * rng.uniform(0.8, 1.05, () if support == "covariance" else value.shape)
            draw[name] /= draw[name].sum(-1, keepdims=True) if support == "simplex" else 1
    return draws


def sizes_of(model, data, draws):
    return [len(b.numbers) for b in bind(model, data, posterior_of(*draws), any_chain=True).batches()]


def assert_as_each_draw(model, data, draws, **chain):
    posterior = posterior_of(*draws)
    logs = [ph.log_likelihood(model, data, draw) for draw in draws]
    assert np.ptp(logs) > 1e-3
    assert_allclose(ph.log_likelihood(model, data, posterior), logsumexp(logs) - np.log(len(draws)), 0, 1e-8)
    mean = np.mean([ph.smooth(model, data, draw, **chain).probs for draw in draws], 0)
    assert_allclose(ph.smooth(model, data, posterior, **chain).probs, mean, atol=1e-8)
    return mean


@pytest.mark.parametrize("name", CASES)
def test_every_structure_is_batched_and_equals_its_draws(name):
    case = CASES[name]
    frame = case.simulated([40, 9], seed=0)
    frame.loc[103, list(case.columns)] = np.nan
    data = case.read(frame.assign(truth=frame.truth.where(frame.index % 9 == 0)), labels="truth")
    draws = scattered(case.model.resolve(data), case.values)
    assert sizes_of(case.model, data, draws) == [COUNT]
    assert_as_each_draw(case.model, data, draws)


@pytest.mark.parametrize("name", ["autoregression", "covariate moves", "stationary durations"])
def test_the_workflow_over_several_blocks_equals_its_draws(name, monkeypatch):
    case = CASES[name]
    frame, model = case.simulated([30], seed=0), case.model
    data, ahead = case.read(frame), {"future": frame[["x", "site"]][:3]} if name == "covariate moves" else {}
    draws = scattered(model := model.resolve(data), case.values)
    posterior = posterior_of(*draws)
    for module in (vectorised, bound_hmm):
        monkeypatch.setattr(module, "MOST_ENTRIES", 10_000 if "durations" in name else 400)
    assert 1 < len(sizes_of(model, data, draws)) < COUNT
    mean = assert_as_each_draw(model, data, draws)
    paths = ph.sample_paths(model, data, posterior, draws=400 * COUNT, seed=0)
    assert np.abs(paths.mean(0) - mean[:, 1]).max() < 4 * 0.5 / len(paths) ** 0.5
    assert_array_equal(paths, ph.sample_paths(model, data, posterior, draws=400 * COUNT, seed=0))

    probs = np.mean([ph.forecast(model, data, draw, steps=3, draws=1, **ahead).probs for draw in draws], 0)
    assert_allclose(ph.forecast(model, data, posterior, steps=3, draws=10, **ahead).probs, probs, atol=1e-8)
    stream = ph.Stream(model, posterior, columns="y")
    assert_allclose(stream.update(frame), np.mean([ph.filter(model, data, draw).probs for draw in draws], 0), atol=1e-8)
    assert_allclose(stream.forecast(3, draws=10, **ahead).probs, probs, atol=1e-8)
    scored = ph.pointwise_log_likelihood(model, data, posterior, by="next").log_likelihood["z_obs"]
    assert_allclose(scored.sum("step")[0], [ph.log_likelihood(model, data, draw) for draw in draws], 0, 1e-8)


def located():
    return pyro.sample("loc", dist.Normal(0.0, 5.0).expand([2]).to_event(1))


def with_more_evidence(values):
    pyro.sample("survey", dist.Normal((loc := located())[0], 1.0), obs=torch.tensor(0.5))
    ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=values)
    with pyro.poutine.scale(scale=2.0):
        ph.hidden_chain("w", PI, A, dist.Poisson(loc.exp()), obs=values.abs().round())


def with_a_covariance(values):
    covariance = torch.eye(2) * (1 + (loc := located())[:, None, None] ** 2)
    emission = dist.MultivariateNormal(loc[:, None].expand(2, 2), covariance)
    ph.hidden_chain("z", PI, A, emission, obs=values.reshape(-1, 2))


def with_residuals(values):
    ph.hidden_chain("z", PI, A, dist.Normal(torch.tensor([0.0, 3.0]), 1.0), obs=values - located()[0])


def as_a_loop(values):
    loc, chances = located(), torch.tensor(PI)
    for step in pyro.markov(range(len(values))):
        state = pyro.sample(f"z_{step}", dist.Categorical(chances))
        pyro.sample(f"y_{step}", dist.Normal(loc[state], 1.0), obs=values[step])
        chances = torch.tensor(A)[state]


def with_a_branch(values):
    ph.hidden_chain("z", PI, A, dist.Normal(loc := located(), 1.0 if loc[0] < 0 else 2.0), obs=values)


def with_numpy(values):
    ph.hidden_chain("z", PI, A, dist.Normal(torch.tensor(np.sin(located().numpy())), 1.0), obs=values)


def that_catches_errors(values):
    loc, scale = located(), 1.0
    with suppress(RuntimeError):
        scale = float(loc[1])
    ph.hidden_chain("z", PI, A, dist.Normal(loc, scale), obs=values)


def that_catches_errors_beside_its_chain(values):
    loc, scale = located(), 1.0
    with suppress(RuntimeError):
        scale = float(loc[1])
    pyro.sample("other", dist.Normal(0.0, scale), obs=torch.tensor(4.0))
    ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=values)


def with_uneven_weights(values):
    loc = located()
    with pyro.poutine.scale(scale=loc[1]):
        ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=values)


BATCHED = [program, with_more_evidence, with_a_covariance, with_residuals, as_a_loop]
OTHERS = [with_a_branch, with_numpy, that_catches_errors, that_catches_errors_beside_its_chain, with_uneven_weights]


@pytest.mark.parametrize("model", BATCHED + OTHERS)
def test_a_program_equals_its_draws_whether_or_not_it_can_be_batched(model):
    assert sizes_of(model, VALUES, LOCS) == ([COUNT] if model in BATCHED else [1] * COUNT)
    assert_as_each_draw(model, VALUES, LOCS, **{"chain": "w"} if model is with_more_evidence else {})


def test_a_joint_probability_and_a_chance_take_each_draws_other_evidence():
    path, posterior, model = [0, 1, 1, 0, 0, 1, 0, 1], posterior_of(*LOCS), with_more_evidence
    chances = [ph.chance_of(model, VALUES[5:], draw, after=VALUES[:5]) for draw in LOCS]
    assert_allclose(ph.chance_of(model, VALUES[5:], posterior, after=VALUES[:5]), np.mean(chances))

    def surveyed(values):
        pyro.sample("survey", dist.Normal((loc := located())[0], 1.0), obs=torch.tensor(0.5))
        ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=values)

    joints = [ph.log_joint(surveyed, VALUES, path, draw) for draw in LOCS]
    assert_allclose(ph.log_joint(surveyed, VALUES, path, posterior), logsumexp(joints) - np.log(COUNT))


def test_a_later_draw_that_is_invalid_or_rules_the_data_out_is_named():
    def free(values):
        moves = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        chances = pyro.sample("chances", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        ph.hidden_chain("z", PI, moves, dist.Bernoulli(chances), obs=values)

    good = {"A": A, "chances": [0.2, 0.7]}
    faults = {"sum to 1": {"A": 2 * np.array(A)}, "probs": {"chances": [0.2, 1.5]}, "step 1: imp": {"chances": [0, 0]}}
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            ph.smooth(free, torch.tensor([0.0, 1.0]), posterior_of(good, good, good | fault, good))


@pytest.mark.parametrize("name", ["pi", "A"])
@pytest.mark.parametrize("faulty", [[2], [1, 2, 3]])
def test_later_draws_whose_chances_do_not_sum_to_one_are_refused(name, faulty):
    def scaled(values):
        chances = {"pi": torch.tensor(PI), "A": torch.tensor(A)}
        chances[name] = chances[name] * pyro.sample("factor", dist.LogNormal(0.0, 1.0))
        ph.hidden_chain("z", *chances.values(), dist.Normal(torch.tensor([0.0, 3.0]), 1.0), obs=values)

    assert sizes_of(scaled, VALUES, [{"factor": 1.0}] * 4) == [4]
    posterior = posterior_of(*[{"factor": 1.01 if number in faulty else 1.0} for number in range(4)])
    for verb in (ph.log_likelihood, ph.smooth, ph.posterior_predictive):
        with pytest.raises(ValueError, match=f"{name}.*sum to 1, got a sum of 1.01"):
            verb(scaled, VALUES, posterior)


@pytest.mark.parametrize("model", [ph.HMM(2, PI, A, ph.Normal(scale=1.0)), program, with_a_branch])
def test_new_observations_come_from_their_own_draw(model):
    """Each draw's means lie a thousand from the next's, and each state's a hundred from the other's."""
    posterior = posterior_of(*[{"loc": [1000 * number - 2000, 1000 * number - 1900]} for number in range(40)])
    replicated = ph.posterior_predictive(model, VALUES, posterior, seed=0).posterior_predictive["z_obs"].to_numpy()[0]
    assert_array_equal((replicated / 1000).round(), np.arange(-2, 38)[:, None].repeat(len(VALUES), 1))
    for draws in (13, 100):
        ahead = ph.forecast(model, VALUES, posterior, steps=3, draws=draws, seed=0)
        owners = (ahead.observations / 1000).round()
        noise = ahead.observations - 1000 * owners - 100 * ahead.paths
        assert (owners == owners[:, :1]).all() and np.abs(noise).max() < 10 and len(np.unique(noise)) == noise.size
        assert set(np.unique(owners[:, 0], return_counts=True)[1]) <= {draws // 40, draws // 40 + 1}


def test_results_do_not_depend_on_the_threads(monkeypatch):
    case, found, before = CASES["gamma"], [], torch.get_num_threads()
    data = case.read(case.simulated([700, 300], seed=0))
    jobs = [(case.model, data, posterior_of(*scattered(case.model, case.values, 50)))]
    jobs += [(program, VALUES.repeat(125), posterior_of(*LOCS * 7))]
    try:
        for count in (1, 3):
            monkeypatch.setattr("ppl_hmm.kernels.threads.THREADS", count)
            torch.set_num_threads(count)
            found.append([ph.smooth(*job).probs for job in jobs])
            found[-1] += [ph.sample_paths(*job, draws=60, seed=0) for job in jobs]
            found[-1] += [ph.forecast(*job, steps=3, draws=60, seed=0).observations for job in jobs]
    finally:
        torch.set_num_threads(before)
    for alone, together in zip(*found):
        assert_array_equal(alone, together)


def test_memory_does_not_grow_with_the_draws():
    case, peaks = CASES["gamma"], []
    data = case.read(case.simulated([2000], seed=0))
    for posterior in [posterior_of(*scattered(case.model, case.values, count)) for count in (3, 400, 2000)]:
        tracemalloc.start()
        sizes = [len(batch.numbers) for batch in bind(case.model, data, posterior).batches()]
        ph.smooth(case.model, data, posterior)
        peaks.append((tracemalloc.get_traced_memory()[1], max(sizes)))
        tracemalloc.stop()
    assert peaks[2][0] - peaks[1][0] < 0.02 * (2000 * 2000 * 2 * 8)
    assert 1 < peaks[2][1] == peaks[1][1] < 400  # torch's own memory is not traced
