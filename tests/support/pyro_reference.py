"""Answers that share no code with the package, and the small model that most tests use."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import gammaln, logsumexp

import ppl_hmm as ph


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


PI, A, B = tensor([0.8, 0.2]), tensor([[0.7, 0.3], [0.4, 0.6]]), tensor([[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]])


def model_m(data):
    ph.hidden_chain("z", PI, A, dist.Categorical(B), obs=data)


def forward_in_logs(pi, A, scores):
    """One sequence's log-likelihood, differentiably. `A` is (K, K) or (steps, K, K), without zeros."""
    log_A, alpha = A.log().expand(len(scores), -1, -1), pi.log() + scores[0]
    for step in range(1, len(scores)):
        alpha = (alpha[:, None] + log_A[step]).logsumexp(0) + scores[step]
    return alpha.logsumexp(0)


SEEN = [0, 0, 1, 0, 2, 2, 1, 2, 2, 0]
ALPHAS = {"pi": [1.0, 1.0], "A": [[4.0, 1.0], [1.0, 4.0]], "B": [[4.0, 2.0, 1.0], [1.0, 2.0, 4.0]]}


def small_program(data):
    start, moves, emits = (
        pyro.sample(name, dist.Dirichlet(tensor(alpha)).to_event())
        for name, alpha in zip(["start", "moves", "emits"], ALPHAS.values())
    )
    ph.hidden_chain("regime", start, moves, dist.Categorical(emits), obs=data)


def exact_means(alphas):
    """The posterior means of pi, A and B given SEEN: each path's, weighted by its Dirichlet-multinomial chance."""
    weights, means = [], []
    for path in itertools.product(range(2), repeat=len(SEEN)):
        pi, A, B = counts = [np.array(alpha) for alpha in alphas.values()]
        pi[path[0]] += 1
        np.add.at(A, (path[:-1], path[1:]), 1)
        np.add.at(B, (path, SEEN), 1)
        weights.append(sum((gammaln(c).sum(-1) - gammaln(c.sum(-1))).sum() for c in counts))
        means.append(np.concatenate([(c / c.sum(-1, keepdims=True)).ravel() for c in counts]))
    return np.exp(weights - logsumexp(weights)) @ np.array(means)


def errors_in_mcse(posterior, names, expected):
    """How many Monte Carlo standard errors the mean of each entry lies from `expected`."""
    import arviz as az

    draws = np.concatenate([posterior[name].values.reshape(*posterior[name].shape[:2], -1) for name in names], -1)
    errors = [draws[..., i].std() / np.sqrt(float(az.ess(draws[..., i]))) for i in range(draws.shape[-1])]
    return np.abs(draws.mean((0, 1)) - expected) / errors


def two_levels(steps=300, low=0.0, gap=4.0, seed=0):
    model = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ph.Normal([low, low + gap], [gap / 4, gap / 5]))
    return ph.simulate(model, steps, seed=seed).observations
