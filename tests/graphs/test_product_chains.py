"""Loops with several hidden sites a step, a history, or a site for a whole sequence, against their factor graphs."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from pyro.ops.indexing import Vindex

import ppl_hmm as ph
from tests.graphs import markov_programs as programs
from tests.graphs.markov_programs import PARALLEL, ROLLS, A, B, tensor

STAY, FLIP = tensor([[0.8, 0.2], [0.3, 0.7]]), tensor([[0.1, 0.9], [0.6, 0.4]])
MOVES = torch.stack([STAY, FLIP])
LEVELS = torch.tensor(np.random.default_rng(0).normal(0.5, 1, (3, 2, 3)))  # animal, herd, step
LENGTHS = torch.tensor([[3, 2], [0, 3], [1, 3]])


def coupled(rolls):
    """Of two sizes, and with a number in a name that is no step."""
    w = x = 0
    for t in pyro.markov(range(len(rolls))):
        w = pyro.sample(f"layer1_{t}", dist.Categorical(STAY[w]), infer=PARALLEL)
        x = pyro.sample(f"x{t}", dist.Categorical(Vindex(torch.stack([A, B]))[w, x]), infer=PARALLEL)
        pyro.sample(f"y_{t}", dist.Categorical(B[x]), obs=rolls[t])


def mixed_emission(rolls):
    """With a site that comes only at some steps."""
    x = 0
    for t in pyro.markov(range(len(rolls))):
        x = pyro.sample(f"x_{t}", dist.Categorical(STAY[x]), infer=PARALLEL)
        part = pyro.sample(f"part_{t}", dist.Categorical(FLIP[x]), infer=PARALLEL) if t != 1 else 0
        pyro.sample(f"y_{t}", dist.Categorical(B[x + part]), obs=rolls[t])


def herds(data):
    """A discrete effect of each herd, and of each animal in it. One animal is all padding."""
    levels, lengths = data
    with pyro.plate("herds", 2, dim=-1):
        herd = pyro.sample("herd", dist.Categorical(STAY[1]), infer=PARALLEL)
        with pyro.plate("animals", 3, dim=-2), poutine.mask(mask=lengths > 0):
            animal, x = pyro.sample("animal", dist.Bernoulli(0.2 + 0.5 * herd.double()), infer=PARALLEL), 0
            for t in pyro.markov(range(levels.shape[-1])):
                with poutine.mask(mask=t < lengths):
                    x = pyro.sample(f"x_{t}", dist.Categorical(Vindex(MOVES)[herd, x]), infer=PARALLEL)
                    pyro.sample(f"y_{t}", dist.Normal(x - animal, 0.7), obs=levels[..., t])


def mixture_in_python(levels):
    for i, own in enumerate(levels):
        kind, x = pyro.sample(f"kind_{i}", dist.Categorical(STAY[1]), infer=PARALLEL), 0
        for t in pyro.markov(range(len(own) - i)):
            x = pyro.sample(f"x_{i}_{t}", dist.Categorical(Vindex(MOVES)[kind, x]), infer=PARALLEL)
            pyro.sample(f"y_{i}_{t}", dist.Normal(x.double(), 0.7), obs=own[t])


CASES = [
    (programs.factorial, ROLLS),
    (programs.second_order, ROLLS),
    (programs.emits_on_the_move, ROLLS),
    (coupled, ROLLS),
    (mixed_emission, ROLLS),
    (herds, (LEVELS, LENGTHS)),
    (mixture_in_python, LEVELS[:2, 0]),
]


@pytest.mark.parametrize(("program", "data"), CASES)
def test_results_are_those_of_each_site(program, data):
    graph = ph.FactorGraph.from_program(program, data)
    exact, top = graph.sum_product(), graph.max_product()
    assert ph.log_likelihood(program, data, by="sequence").sum() == pytest.approx(exact.log_evidence)
    smoothed, best = ph.smooth(program, data).to_frame(), ph.viterbi(program, data)
    assert sorted(smoothed.index) == sorted(graph.variables)
    for site, probs in smoothed.iterrows():
        assert_allclose(probs[: len(exact.marginals[site])], exact.marginals[site], atol=1e-12)
    assert best.to_frame()["state"].to_dict() == top.assignment
    assert best.log_prob == pytest.approx(top.log_prob) == ph.log_joint(program, data, best)


def test_nested_effects_have_pyros_likelihood_and_a_sequence_for_each_herd():
    by_pyro = -TraceEnum_ELBO(max_plate_nesting=2).loss(herds, lambda _: None, (LEVELS, LENGTHS))
    each = ph.log_likelihood(herds, (LEVELS, LENGTHS), by="sequence")
    assert len(each) == 2 and each.sum() == pytest.approx(by_pyro)


def test_a_history_is_no_part_of_the_results():
    assert ph.smooth(programs.second_order, ROLLS).probs.shape == (4, 3)
    assert ph.sample_paths(programs.second_order, ROLLS, draws=50, seed=0).max() == 2
    assert ph.simulate(programs.second_order, ROLLS.repeat(5), seed=0).path.max() == 2
    ahead = ph.forecast(programs.second_order, ROLLS, steps=2, seed=0)
    longer = torch.cat([ROLLS, torch.full((2,), torch.nan)])
    assert_allclose(ahead.probs, ph.smooth(programs.second_order, longer).probs[-2:])
    assert_allclose(np.eye(3)[ahead.paths].mean(0), ahead.probs, atol=0.03)
    assert_allclose(np.eye(3)[ahead.observations.astype(int)].mean(0), ahead.probs @ B.numpy(), atol=0.03)


def test_a_mixture_of_chains_is_fitted():
    def program(levels):
        moves = pyro.sample("moves", dist.Dirichlet(torch.full((2, 2, 2), 2.0)).to_event(2))
        with pyro.plate("sequences", len(levels)):
            kind, x = pyro.sample("kind", dist.Categorical(torch.ones(2))), 0
            for t in pyro.markov(range(levels.shape[1])):
                x = pyro.sample(f"x_{t}", dist.Categorical(moves[kind, x]))
                pyro.sample(f"y_{t}", dist.Normal(x.double(), 0.2), obs=levels[:, t])

    rng, is_restless = np.random.default_rng(0), np.arange(12) % 2
    states = (rng.random((12, 30)) < np.where(is_restless, 0.9, 0.1)[:, None]).cumsum(1) % 2
    levels = torch.tensor(rng.normal(states, 0.2))
    fit = ph.fit(program, levels, seed=0)
    kinds = ph.viterbi(program, levels, fit).to_frame()["state"].filter(like="kind").to_numpy()
    assert len(set(kinds ^ is_restless)) == 1
    assert_allclose(np.sort(fit.params["moves"][:, 0, 1]), [0.1, 0.9], atol=0.08)


def test_a_product_past_the_limit_is_refused_with_its_size():
    def program(levels):
        states = [0, 0, 0]
        for t in range(len(levels)):
            states = [
                pyro.sample(f"{name}_{t}", dist.Categorical(torch.eye(20)[x] + 1)) for name, x in zip("uvw", states)
            ]
            pyro.sample(f"y_{t}", dist.Normal(1.0 * sum(states), 1.0), obs=levels[t])

    with pytest.raises(ValueError, match=r"8,000 states, past the limit of 4,096: 'u_\{t\}' has 20"):
        ph.fit(program, torch.zeros(5))
