"""Test problems, and their answers from NumPy in log space. Nothing here is shared with the kernels."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ppl_hmm.kernels import cuda

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
logsumexp = np.logaddexp.reduce


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def tensor(values):
    return torch.as_tensor(np.asarray(values), device=DEVICE)


class Case(NamedTuple):
    pi: np.ndarray
    A: np.ndarray
    scores: np.ndarray
    offsets: np.ndarray

    def tensors(self):
        return [tensor(field) for field in self]

    def sequences(self):
        """Yield each sequence that has steps: its number, its rows, log pi, log A for each step, and its scores."""
        K = self.scores.shape[1]
        for n, (start, stop) in enumerate(itertools.pairwise(self.offsets)):
            A = self.A[start:stop] if self.A.ndim == 3 else self.A[n] if self.A.ndim == 4 else self.A
            pi = self.pi[n] if self.pi.ndim == 2 else self.pi
            if stop > start:
                log_A = np.broadcast_to(log(A), (stop - start, K, K))
                yield n, slice(start, stop), log(pi), log_A, self.scores[start:stop]


def single(pi, A, scores):
    return Case(np.array(pi, float), np.array(A, float), np.array(scores, float), np.array([0, len(scores)]))


def random_case(K, lengths, sharing="shared", *, spread=2.0, zeros=0.0, seed=0):
    """A wide ``spread`` of scores, with ``zeros`` in pi and A, drives states to underflow."""
    rng = np.random.default_rng(seed)
    N, steps = len(lengths), sum(lengths)

    def rows(*shape):
        weights = rng.gamma(1.0, size=(*shape, K))
        weights *= (rng.random(weights.shape) >= zeros) | (weights == weights.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    A = rows(*{"shared": (), "sequence": (N, 1), "step": (steps,)}[sharing], K)
    scores = spread * rng.normal(size=(steps, K))
    scores[rng.random(scores.shape) < zeros / 4] = -np.inf
    return Case(rows() if sharing == "shared" else rows(N), A, scores, np.cumsum([0, *lengths]))


def every_path(log_pi, log_A, scores):
    """List all the paths of one sequence, with their log joint probabilities."""
    T, K = scores.shape
    paths = np.array(list(itertools.product(range(K), repeat=T)))
    moves = log_A[np.arange(1, T), paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, log_pi[paths[:, 0]] + moves + scores[np.arange(T), paths].sum(1)


def solve(case, weights):
    N, (steps, K) = len(case.offsets) - 1, case.scores.shape
    total, best, path = np.zeros(N), np.zeros(N), np.full(steps, -1)
    filtered, smoothed, moves = np.zeros((steps, K)), np.zeros((steps, K)), np.zeros(case.A.shape)
    for n, rows, log_pi, log_A, scores in case.sequences():
        alpha, delta, beta = [log_pi + scores[0]], [log_pi + scores[0]], [np.zeros(K)]
        for t in range(1, len(scores)):
            alpha.append(logsumexp(alpha[-1][:, None] + log_A[t], 0) + scores[t])
            delta.append((delta[-1][:, None] + log_A[t]).max(0) + scores[t])
            beta.append(logsumexp(log_A[-t] + scores[-t] + beta[-1], 1))
        alpha, beta = np.array(alpha), np.array(beta[::-1])
        total[n], best[n] = logsumexp(alpha[-1]), delta[-1].max()
        filtered[rows] = np.exp(alpha - np.maximum(logsumexp(alpha, 1, keepdims=True), -1e300))
        if total[n] == -np.inf:
            continue
        smoothed[rows] = np.exp(alpha + beta - total[n])
        pairs = weights[n] * np.exp(alpha[:-1, :, None] + log_A[1:] + (scores + beta)[1:, None, :] - total[n])
        if case.A.ndim == 3:
            moves[rows][1:] = pairs
        else:
            moves[n if case.A.ndim == 4 else ...] += pairs.sum(0)
        states = [delta[-1].argmax()]
        for t in range(len(scores) - 1, 0, -1):
            states.append((delta[t - 1] + log_A[t][:, states[-1]]).argmax())
        path[rows] = states[::-1]
    return total, filtered, smoothed, moves, path, best


def close(actual, expected, tolerance=1e-9):
    assert_allclose(actual.detach().cpu().numpy(), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def check_against_reference(case):
    weights = np.linspace(0.5, 2.0, len(case.offsets) - 1)
    total, filtered, smoothed, moves, path, best = solve(case, weights)
    arguments = case.tensors()
    expected = cuda.expect(*arguments, tensor(weights))
    close(expected.log_likelihood, total)
    close(expected.probs, smoothed)
    close(expected.moves, moves)
    assert not expected.moves[arguments[1] == 0].any()
    close(cuda.filter(*arguments).probs, filtered)
    decoded = cuda.viterbi(*arguments)
    close(decoded.log_prob, best)
    assert_array_equal(decoded.path.cpu(), path)
