"""Inputs on which scaled recursions are known to go wrong."""

import numpy as np
import pytest
import torch

from ppl_hmm.kernels import cuda
from tests.cuda.reference import DEVICE, Case, check_against_reference, close, log, single, tensor

PI, A = [0.8, 0.2], [[0.7, 0.3], [0.4, 0.6]]
SYMBOLS = np.log([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])
LEFT_TO_RIGHT = [1, 0, 0], [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]


def normal(values, means, sd=1.0):
    return -0.5 * ((np.array(values)[:, None] - means) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


KNOWN = {
    "one step": (single(PI, A, SYMBOLS[[2]]), -1.609438),
    "missing": (single(PI, A, [SYMBOLS[0], [0, 0], SYMBOLS[2]]), -2.081043),
    "per-step": (single(PI, [A, [[0.9, 0.1], [0.2, 0.8]], [[0.3, 0.7], [0.6, 0.4]]], SYMBOLS[[0, 2, 1]]), -3.725212),
    "unreachable": (single(*LEFT_TO_RIGHT, normal([0, 100, 100], [0, 50, 100])), -1254.143110),
    "no way out": (single(*LEFT_TO_RIGHT, normal([0, 100, 100, 0, 0], [0, 50, 100])), -5007.367),
    "late start": (single(*LEFT_TO_RIGHT, normal([0, 0, 100, 100], [0, 50, 100])), -1254.657),
    "outlier": (single(PI, A, normal([0, 1000, 3], [0, 3])), -497009.181840),
    "vast outlier": (single(PI, A, [[0, 0], [-1e15, -1e15 - 1e3], [0, 0]]), -1e15),
    "tiny move": (single([1, 0], [[1, 1e-300], [0, 1]], [[0, 0], [-2000, 0]]), -690.775528),
    "tiny start": (single([1, 1e-300], np.eye(2), [[0, 0], [-2000, 0]]), -690.775528),
    "impossible": (single(*LEFT_TO_RIGHT, log([[1, 1, 1], [0, 0, 1], [1, 1, 1], [1, 1, 1]])), -np.inf),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_log_likelihoods(schedule, name):
    case, expected = KNOWN[name]
    close(cuda.log_likelihood(*case.tensors()), [expected], 5e-7)


@pytest.mark.parametrize("name", ["no way out", "outlier", "tiny move", "impossible"])
def test_every_other_answer(schedule, name):
    check_against_reference(KNOWN[name][0])


@pytest.mark.parametrize("name", ["no way out", "impossible"])
def test_gradients_are_finite_and_zero_at_zeros(name):
    *leaves, offsets = KNOWN[name][0].tensors()
    total = cuda.differentiable_log_likelihood(*(leaf.requires_grad_() for leaf in leaves), offsets)
    gradients = torch.autograd.grad(total.sum(), leaves)
    for leaf, gradient in zip(leaves[:2], gradients):
        assert not gradient[leaf == 0].any()
    assert all(gradient.isfinite().all() and gradient.any() == (name != "impossible") for gradient in gradients)


@pytest.mark.parametrize("K", [2, 16])
def test_the_gradient_of_a_tiny_move_is_not_inflated(K):
    pi, moves, scores, offsets = single(np.full(K, 1 / K), np.eye(K) + 1e-300, np.zeros((2, K))).tensors()
    cuda.differentiable_log_likelihood(pi, moves.requires_grad_(), scores, offsets).backward()
    close(moves.grad, np.full((K, K), 1 / K))


def test_a_state_underflows_then_wins():
    case = single([0.5, 0.5], np.eye(2), np.log([[0.9, 0.1]] * 400 + [[0.1, 0.9]] * 401))
    probs, total = cuda.smooth(*case.tensors())
    close(total, [-963.871391])
    close(probs, [[0.1, 0.9]] * 801)


def test_a_state_fades_slowly_then_wins_within_one_lane(schedule):
    case = single([0.5, 0.5], np.eye(2), [[0, -100]] * 9 + [[-100, 0]] * 10)
    close(cuda.smooth(*case.tensors()).probs, [[0, 1]] * 19)


def test_a_nan_score_is_not_taken_for_an_impossible_one():
    assert cuda.log_likelihood(*single(PI, A, [[0, 0], [np.nan, 0], [0, 0]]).tensors()).isnan().all()


@pytest.mark.parametrize("score", [-1e7, -1e12, -1e300])
def test_a_vast_score_leaves_its_neighbours_exact(score):
    vast, plain = (single(PI, A, [SYMBOLS[0], row, SYMBOLS[2]]) for row in ([score, 2 * score], [0, -np.inf]))
    close(cuda.smooth(*vast.tensors()).probs, cuda.smooth(*plain.tensors()).probs.cpu().numpy(), 1e-13)


def test_densities_far_above_one():
    pi, moves, scores, offsets = single(PI, A, normal(np.zeros(200), [0, 0], 0.001)).tensors()
    close(cuda.log_likelihood(pi, moves, scores, offsets), [1197.763349])


def test_a_long_float32_sequence_does_not_drift():
    steps = 1_000_000
    scores = torch.full((steps, 2), np.log(0.25), dtype=torch.float32, device=DEVICE)
    total = cuda.log_likelihood(tensor(PI), tensor(A), scores, tensor([0, steps]))
    close(total, [steps * scores[0, 0].item()], 1e-12)


def test_the_best_path_is_not_the_best_states():
    case = single([0.4, 0.35, 0.25], [[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]], np.zeros((2, 3)))
    assert cuda.viterbi(*case.tensors()).path.tolist() == [1, 0]


@pytest.mark.parametrize("K", [3, 70])
def test_ties_go_to_the_lowest_state(schedule, K):
    scores = np.zeros((5, K))
    scores[2, 0] = -1
    case = Case(np.full(K, 1 / K), np.full((K, K), 1 / K), scores, np.array([0, 5]))
    assert cuda.viterbi(*case.tensors()).path.tolist() == [0, 0, 1, 0, 0]
