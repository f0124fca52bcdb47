"""References that share no code with the package: a listing of every path, and the textbook recursions in logs.

`scores` is (steps, K): each observation's log density in each state, 0 where it is missing.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import stats

log_sum = np.logaddexp.reduce


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, float))


def symbol_scores(B, codes):
    codes = np.asarray(codes, float)
    return np.where(np.isnan(codes)[:, None], 0.0, log(B).T[np.nan_to_num(codes).astype(int)])


def poisson_scores(rate, counts):
    counts = np.asarray(counts, float)[:, None]
    return np.where(np.isnan(counts), 0.0, stats.poisson.logpmf(counts, rate))


def normal_scores(loc, scale, values):
    values = np.asarray(values, float)[:, None]
    return np.where(np.isnan(values), 0.0, stats.norm.logpdf(values, loc, scale))


def multivariate_scores(loc, covariance, rows):
    scores = np.zeros((len(rows), len(loc)))
    for (step, row), state in itertools.product(enumerate(np.asarray(rows, float)), range(len(loc))):
        if (seen := ~np.isnan(row)).any():
            marginal = np.asarray(loc[state])[seen], np.asarray(covariance[state])[np.ix_(seen, seen)]
            scores[step, state] = stats.multivariate_normal.logpdf(row[seen], *marginal)
    return scores


def with_labels(scores, labels):
    labels = np.asarray(labels, float)[:, None]
    return np.where(np.isnan(labels) | (labels == np.arange(scores.shape[1])), scores, -np.inf)


def every_path(states, steps):
    return np.array(list(itertools.product(range(states), repeat=steps)), int).reshape(states**steps, steps)


def log_joints(pi, A, scores, paths):
    """log p(path, data) for each row of `paths`."""
    moves = log(A)[paths[:, :-1], paths[:, 1:]].sum(1)
    return log(pi)[paths[:, 0]] + moves + scores[np.arange(len(scores)), paths].sum(1)


class Answers(NamedTuple):
    log_alpha: np.ndarray
    log_beta: np.ndarray
    best: float

    @property
    def log_likelihood(self):
        return log_sum(self.log_alpha[-1])

    @property
    def filtered(self):
        return _normalised(self.log_alpha)

    @property
    def smoothed(self):
        return _normalised(self.log_alpha + self.log_beta)


def _normalised(logs):
    return np.exp(logs - log_sum(logs, 1, keepdims=True))


def by_enumeration(pi, A, scores):
    steps, states = scores.shape
    log_alpha, log_beta = np.empty((2, steps, states))
    for step, state in np.ndindex(steps, states):
        before, after = every_path(states, step + 1), every_path(states, steps - step)
        log_alpha[step, state] = log_sum(log_joints(pi, A, scores[: step + 1], before[before[:, -1] == state]))
        later = np.vstack([np.zeros(states), scores[step + 1 :]])
        log_beta[step, state] = log_sum(log_joints(np.eye(states)[state], A, later, after))
    return Answers(log_alpha, log_beta, log_joints(pi, A, scores, every_path(states, steps)).max())


def by_recursion(pi, A, scores):
    log_A, (log_alpha, log_beta) = log(A), np.zeros((2, *scores.shape))
    log_alpha[0] = best = log(pi) + scores[0]
    for step in range(1, len(scores)):
        log_alpha[step] = _log_product(log_alpha[step - 1], log_A) + scores[step]
        log_beta[-step - 1] = _log_product(log_beta[-step] + scores[-step], log_A.T)
        best = (best[:, None] + log_A).max(0) + scores[step]
    return Answers(log_alpha, log_beta, best.max())


def _log_product(vector, matrix):
    terms = vector[:, None] + matrix
    if len(vector) < 16:
        return log_sum(terms)
    peak = np.nan_to_num(terms.max(0), neginf=0.0)
    return peak + log(np.exp(terms - peak).sum(0))


def expected_moves(A, scores, answers):
    """(K, K): how often each move is made, on average over the paths."""
    before, after = answers.log_alpha[:-1, :, None], (scores + answers.log_beta)[1:, None, :]
    return np.exp(before + log(A) + after - answers.log_likelihood).sum(0)
