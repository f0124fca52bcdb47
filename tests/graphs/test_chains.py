"""A chain's factor graph agrees with the chain verbs."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import ppl_hmm as ph

PI, A, B = [0.5, 0.5, 0], [[0.6, 0.4, 0], [0.1, 0.55, 0.35], [0.3, 0, 0.7]], [[0.8, 0.2], [0.35, 0.65], [0, 1]]


def symbols(data):
    ph.hidden_chain("z", PI, A, dist.Categorical(torch.tensor(B, dtype=torch.float64)), obs=data)


def moves_by_step(data):
    moves = torch.stack([torch.tensor(A, dtype=torch.float64).roll(step, 0) for step in range(5)])[None]
    ph.hidden_chain(
        "z", PI, moves if isinstance(data[0], list) else moves[0], dist.Normal(torch.arange(3.0), 0.7), data
    )


MODELS = [ph.HMM(3, PI, A, ph.Categorical(B)), ph.HMM(3, PI, A, ph.Poisson([0.2, 1, 3])), symbols, moves_by_step]
DATA = [[0, 1, 1, 0, 1], [None, 1, None, 0, 1], [[0, 1], [1, None, 1, 1, 0], [1]]]


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("model", MODELS)
def test_sum_product_and_max_product_agree_with_the_verbs(model, data):
    graph, smoothed, best = ph.FactorGraph.from_program(model, data), ph.smooth(model, data), ph.viterbi(model, data)
    summed, top = graph.sum_product(), graph.max_product()
    names = [
        f"z_{step}[{sequence}]" if len(smoothed) > 1 else f"z_{step}"
        for sequence, length in enumerate(smoothed.lengths)
        for step in range(length)
    ]
    assert not graph.has_loops
    assert summed.log_evidence == pytest.approx(ph.log_likelihood(model, data))
    assert_allclose([summed.marginals[name] for name in names], smoothed.probs, atol=1e-12)
    assert top.log_prob == pytest.approx(best.log_prob)
    assert ph.log_joint(model, data, [top.assignment[name] for name in names]) == pytest.approx(best.log_prob)


def test_labels_and_params_reach_the_graph():
    model, data = ph.HMM(3, PI, emission=ph.Categorical(B)), ph.Sequences([0, 1, 1], labels=[None, 1, None])
    summed = ph.FactorGraph.from_program(model, data, {"A": np.full((3, 3), 1 / 3)}).sum_product()
    assert summed.log_evidence == pytest.approx(ph.log_likelihood(model, data, {"A": np.full((3, 3), 1 / 3)}))
    assert summed.marginals["z_1"].tolist() == [0, 1, 0]
