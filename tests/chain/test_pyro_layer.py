"""Pyro's own machinery on our chains."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, infer_discrete
from pyro.infer.autoguide import AutoNormal

import ppl_hmm as ph
from tests.support.pyro_reference import PI, A, B, forward_in_logs, model_m, tensor

BY_STEP = tensor([[[0.5, 0.5], [0.5, 0.5]], [[0.9, 0.1], [0.2, 0.8]], [[0.3, 0.7], [0.6, 0.4]]])
MEANS, COVARIANCE = tensor([[0, 1], [2, -1]]), tensor([[1, 0.3], [0.3, 2]])


def chain(pi, A, emission):
    return lambda data: ph.hidden_chain("z", pi, A, emission, obs=data)


CASES = {
    "one": (model_m, [0, 2, 1]),
    "ragged": (model_m, [[0, 2, 1], [2], [1, 2]]),
    "missing": (model_m, [[0, None, 2], [2, 2]]),
    "labelled": (model_m, ph.Sequences([0, 2, 1], labels=[None, 0, None])),
    "moves by step": (chain(PI, BY_STEP, dist.Categorical(B)), [0, 2, 1]),
    "emission by step": (chain(PI, A, dist.Normal(tensor([[0, 1], [2, 0], [1, 3]]), 1.0)), [0.1, np.nan, 2.5]),
    "by sequence": (chain(PI, BY_STEP[1:, None], dist.Poisson(tensor([[[1, 4]], [[6, 2]]]))), [[0, 5, 3], [7, 1]]),
    "multivariate": (chain(PI, A, dist.MultivariateNormal(MEANS, COVARIANCE)), np.array([[0, 1], [2, 0], [1, -2.0]])),
    "float32": (chain(PI.float(), A.float(), dist.Categorical(B.float())), torch.tensor([0, 2, 1])),
    "HMM": (ph.HMM(2, PI, A, ph.Categorical(B, symbols="abc")), [list("acb"), ["c", None]]),
    "HMM by step": (ph.HMM(2, PI, BY_STEP, ph.Normal([0, 2], [1, 2])), [0.3, 1.9, -1.0]),
    "HMM multivariate": (ph.HMM(2, PI, A, ph.MultivariateNormal(MEANS, COVARIANCE)), np.array([[0, 1], [2, 0.0]])),
}


def no_guide(data):
    pass


def enumerated(program, data):
    return -TraceEnum_ELBO(max_plate_nesting=1).loss(program, no_guide, data)


def summed(program, data):
    return float(poutine.trace(ph.marginalize(program)).get_trace(data).log_prob_sum())


@pytest.fixture(autouse=True)
def private_store_and_seed():
    with pyro.get_param_store().scope(), poutine.seed(rng_seed=0):
        yield


@pytest.mark.parametrize(("program", "data"), CASES.values(), ids=CASES)
def test_enumeration_agrees_with_the_verbs(program, data):
    total, smoothed, best = ph.log_likelihood(program, data), ph.smooth(program, data), ph.viterbi(program, data)
    assert enumerated(program, data) == pytest.approx(total, abs=1e-5)
    assert summed(program, data) == pytest.approx(total, abs=1e-5)
    marginals = TraceEnum_ELBO(max_plate_nesting=1).compute_marginals(program, no_guide, data)
    decoded = poutine.trace(infer_discrete(program, first_available_dim=-2, temperature=0)).get_trace(data).nodes
    for sequence in range(len(ph.log_likelihood(program, data, by="sequence"))):
        for step, probs in enumerate(smoothed[sequence].probs):
            np.testing.assert_allclose(marginals[f"z_{step}"].probs.reshape(-1, 2)[sequence], probs, atol=1e-5)
            assert decoded[f"z_{step}"]["value"].reshape(-1)[sequence] == best[sequence].path[step]


@pytest.mark.parametrize("density", [enumerated, summed, ph.log_likelihood])
def test_a_conditioned_state_is_honoured(density):
    known = poutine.condition(model_m, {"z_0": torch.tensor(1), "z_1": torch.tensor(0)})
    assert density(known, [0, 2, 1]) == pytest.approx(np.log(0.2 * 0.1 * 0.4 * 0.1 * (0.7 * 0.4 + 0.3 * 0.3)))


def test_a_condition_outside_marginalize_is_honoured_or_refused():
    outside = poutine.condition(ph.marginalize(model_m), {"z_0": torch.tensor(1)})
    assert float(poutine.trace(outside).get_trace([2]).log_prob_sum()) == pytest.approx(np.log(0.2 * 0.6))
    with pytest.raises(ValueError, match="z_obs_0"):
        poutine.condition(ph.marginalize(model_m), {"z_obs_0": torch.tensor(1)})([2])


@pytest.mark.parametrize("wrap", [lambda program: program, ph.marginalize])
def test_predictive_simulates(wrap):
    def program():
        pyro.deterministic("y", ph.hidden_chain("z", PI, A, dist.Categorical(B), lengths=[2] * 200))

    drawn = Predictive(wrap(program), num_samples=20)()["y"].reshape(-1, 2)
    for step, states in enumerate([PI, PI @ A]):
        np.testing.assert_allclose(np.bincount(drawn[:, step]) / 4000, states @ B, atol=4 * np.sqrt(0.25 / 4000))


def unknown_start(data):
    first = pyro.sample("first", dist.Beta(tensor(1.0), tensor(1.0)))
    ph.hidden_chain("z", torch.stack([first, 1 - first]), A, dist.Categorical(tensor([[1, 0], [0, 1]])), obs=data)


@pytest.mark.parametrize("wrap", [lambda program: program, ph.marginalize])
def test_pyros_nuts_runs(wrap):
    mcmc = MCMC(NUTS(wrap(unknown_start), max_tree_depth=2), 30, 30, disable_progbar=True)
    mcmc.run([[0, 1]] * 17 + [[1]])
    assert float(mcmc.get_samples()["first"].mean()) == pytest.approx(18 / 20, abs=4 * 0.066 / np.sqrt(5))


def minibatched(data):
    first = pyro.sample("first", dist.Beta(tensor(1.0), tensor(1.0)))
    with pyro.plate("sequences", len(data), subsample_size=20) as batch:
        pi, emission = torch.stack([first, 1 - first]), dist.Categorical(tensor([[1, 0], [0, 1]]))
        ph.hidden_chain("z", pi, A, emission, obs=data[batch], lengths=[2] * len(batch))


def test_minibatches_are_scaled_by_svi_and_ignored_by_the_verbs():
    data, program = torch.tensor([[0, 1]] * 150 + [[1, 1]] * 50), ph.marginalize(minibatched)
    guide = AutoNormal(program)
    svi = SVI(program, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99, "clip_norm": 1e3}), Trace_ELBO())
    for _ in range(300):
        svi.step(data)
    low, middle, high = guide.quantiles([0.16, 0.5, 0.84])["first"].tolist()
    assert middle == pytest.approx(0.75, abs=0.04)
    assert (high - low) / 2 < 0.06  # the exact sd is 0.03, and one unscaled batch would give 0.09
    expected = 150 * np.log(0.5 * 0.3) + 50 * np.log(0.5 * 0.6)
    assert ph.log_likelihood(minibatched, data, {"first": 0.5}) == pytest.approx(expected)
    assert ph.fit(minibatched, data).params["first"] == pytest.approx(0.75, abs=1e-4)


@pytest.mark.parametrize("leading", [(), (1, 4), (2, 1), (2, 4)])
def test_gradients_pass_gradcheck(leading):
    def log_prob(start, moves, loc, values):
        values = torch.where(tensor([[0, 1, 0, 0], [0, 0, 0, 0]]) > 0, torch.nan, values)
        return ph.HiddenMarkov(start.softmax(-1), moves.softmax(-1), dist.Normal(loc, 1.0), [4, 2]).log_prob(values)

    shapes = [(2, 3), (*leading, 3, 3), (*leading, 3), (2, 4)]
    assert torch.autograd.gradcheck(log_prob, [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes])


def test_hidden_markov_broadcasts_and_samples():
    starts = tensor([[1, 0], [0, 1], [0.5, 0.5]])
    chains = ph.HiddenMarkov(starts, A, dist.Normal(tensor([0, 10]), 1.0), lengths=5)
    drawn = chains.sample((400,))
    assert (chains.batch_shape, chains.event_shape, drawn.shape) == ((3,), (5,), (400, 3, 5))
    np.testing.assert_allclose((drawn[..., 1] > 5).double().mean(0), (starts @ A)[:, 1], atol=4 * 0.025)
    scores = chains.emission.log_prob(drawn[7, 2, :, None])
    assert chains.log_prob(drawn)[7, 2] == pytest.approx(forward_in_logs(starts[2], A, scores))
    assert chains.expand((2, 3)).log_prob(drawn[7, 2])[1, 2] == pytest.approx(forward_in_logs(starts[2], A, scores))


@pytest.mark.parametrize(
    ("program", "data", "message"),
    [
        (chain(PI, BY_STEP[1:], dist.Categorical(B)), [0, 2, 1], "first is unused"),
        (chain(PI, BY_STEP[1:], dist.Categorical(B)), [[0, 2], [1, 1]], "sequence or the step"),
        (chain(PI, A, dist.Categorical(B).to_event(1)), [0], "last batch dimension"),
        (chain(PI, A.T, dist.Categorical(B)), [0], "transposed"),
        (chain(PI, A, dist.Normal(tensor([0, 1]), 1.0)), torch.zeros(5, 3), "shape"),
        (model_m, [0, 3], "step 1"),
        (chain(PI, A, dist.Poisson(tensor([1, 2]))), [0] * 70 + [-1], "step 70"),
    ],
)
@pytest.mark.parametrize("verb", [ph.log_likelihood, ph.fit])
def test_bad_shapes_and_values_are_named(verb, program, data, message):
    with pytest.raises(ValueError, match=message):
        verb(program, data)


def test_verbs_on_programs_are_thread_safe():
    def answer(number):
        first = (number + 1) / 50
        if number % 8 == 0:
            return (
                ph.fit(unknown_start, [[0]] * (number + 1) + [[1]] * (49 - number), restarts=1).params["first"] - first
            )
        return ph.log_likelihood(unknown_start, [0, 1], {"first": first}) - np.log(first * 0.3)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(answer, range(40))), 0, atol=1e-3)
