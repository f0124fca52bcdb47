"""Updates of the transitions under the weak limit of the sticky HDP (Fox, Sudderth, Jordan and Willsky, 2011).

    beta ~ Dirichlet(gamma / K),    A[i] ~ Dirichlet(alpha beta + kappa [j = i]),    pi ~ Dirichlet(alpha beta)

Given A, whose unused entries are all but zero, the rest could hardly move. So they are drawn with A summed out, and
gamma with beta summed out too. `counts` have a row for pi, and then one for each state.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl_hmm.kernels.conjugate import LEAST_TRANSITION, ChainPrior
from ppl_hmm.kernels.dirichlet import Random, log_start, update_simplex
from ppl_hmm.kernels.jit import kernel, small
from ppl_hmm.kernels.matrices import matrix_at
from ppl_hmm.kernels.simd import at

# Its columns of theta, which follow A's. A share is that of the steps that the state held in the last update.
BETA, SHARE, SCALARS, WIDTH = 0, 1, 2, 5
ALPHA, GAMMA, KAPPA = range(3)  # among the scalars
_TRIES = 6  # Metropolis steps at a time


class HDPPrior(NamedTuple):
    """EM moves only pi and A, to their conditional means."""

    chain: ChainPrior  # without A's pseudo-counts
    has_pi: bool  # whether pi is drawn about beta too
    is_free: np.ndarray  # of each scalar
    terms: np.ndarray  # (3, 3): the log density of a scalar's log is linear in that log, its square and the scalar

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        states, total = len(theta), 1e-300
        for j in range(states):
            theta[j, 1 + states + SHARE] = 0.0
            for row in range(1 + states):
                theta[j, 1 + states + SHARE] += sums[row, j]
                total += sums[row, j]
        for j in range(states):
            theta[j, 1 + states + SHARE] /= total
        if rng is not None:
            _draw_all(self, sums, theta, rng)
        if rng is None or len(self.chain.recurrent):
            _dirichlets(self, theta, self.chain.recurrent).update(sums, theta, column, rng, 0.0)
        for i in range(states):
            for j in range(0 if self.has_pi else 1, 1 + states):
                theta[i, j] = max(theta[i, j], LEAST_TRANSITION)
        return 0.0

    def log_density(self, theta: np.ndarray, column: int) -> float:
        states, chain = len(theta), _dirichlets(self, theta, self.chain.recurrent)
        beta, scalars = _held(theta)
        alpha, gamma, kappa = scalars[ALPHA], scalars[GAMMA], scalars[KAPPA]
        total = chain.log_density(theta, column) + math.lgamma(gamma) + states * math.lgamma(alpha + kappa)
        total += math.lgamma(alpha) * self.has_pi
        for j in range(states):
            total += (gamma / states - chain.is_drawn) * np.log(beta[j]) - math.lgamma(gamma / states)
            total -= (states - 1 + self.has_pi) * math.lgamma(alpha * beta[j]) + math.lgamma(alpha * beta[j] + kappa)
        for which in range(3):
            if self.is_free[which]:
                total += _log_prior(self, which, scalars[which]) - chain.is_drawn * np.log(scalars[which])
        return total


@small
def _held(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """beta and the scalars."""
    states = len(theta)
    beta = matrix_at(at(theta, 1 + states + BETA), states, np.int64(1), theta.shape[1])
    return beta.reshape(states), matrix_at(at(theta, 1 + states + SCALARS), np.int64(1), np.int64(3), states)[0]


@small
def _dirichlets(prior: HDPPrior, theta: np.ndarray, recurrent: np.ndarray) -> ChainPrior:
    """The prior of pi and A, given the rest."""
    (beta, scalars), states = _held(theta), len(theta)
    pi, A = np.zeros(states), np.zeros((states, states))
    for j in range(states):
        pi[j] = scalars[ALPHA] * beta[j] if prior.has_pi else prior.chain.pi[j]
        for i in range(states):
            A[i, j] = scalars[ALPHA] * beta[j] + scalars[KAPPA] * (i == j)
    return ChainPrior(pi, A, recurrent, prior.chain.is_drawn)


@small
def _log_prior(prior: HDPPrior, which: int, value: float) -> float:
    if not prior.is_free[which]:
        return 0.0
    terms, log = prior.terms[which], np.log(value)
    return terms[0] * log + terms[1] * log * log + terms[2] * value


@kernel
def log_paths(prior: HDPPrior, counts: np.ndarray, beta: np.ndarray, alpha: float, kappa: float) -> float:
    """The log joint density of paths with these counts, log alpha and log kappa, given beta."""
    total = _log_prior(prior, np.int64(ALPHA), alpha) + _log_prior(prior, np.int64(KAPPA), kappa)
    for row in range(0 if prior.has_pi else 1, 1 + len(beta)):
        moves = 0.0
        for j in range(len(beta)):
            if counts[row, j] > 0:
                added = alpha * beta[j] + kappa * (row == 1 + j)
                total += math.lgamma(added + counts[row, j]) - math.lgamma(added)
                moves += counts[row, j]
        if moves > 0:
            total += math.lgamma(alpha + kappa * (row > 0)) - math.lgamma(alpha + kappa * (row > 0) + moves)
    return total


@kernel
def log_tables(prior: HDPPrior, tables: np.ndarray, gamma: float) -> float:
    """The log joint density of so many draws of each state from beta, and of log gamma."""
    total, drawn, added = _log_prior(prior, np.int64(GAMMA), gamma), 0.0, gamma / len(tables)
    for count in tables:
        if count > 0:
            total, drawn = total + math.lgamma(added + count) - math.lgamma(added), drawn + count
    return total + math.lgamma(gamma) - math.lgamma(gamma + drawn)


@small
def _factor(rng: np.random.Generator) -> float:
    """Of a random walk in logs. Its scale is drawn afresh from a wide range, so that nothing needs tuning."""
    return np.exp(rng.standard_normal() * np.exp(1 - 3 * rng.random()))


@small
def _move_alpha_and_kappa(
    prior: HDPPrior, counts: np.ndarray, beta: np.ndarray, scalars: np.ndarray, rng: np.random.Generator
) -> None:
    """Either, or both at once, as the data settle their ratio far better than their sum."""
    current = log_paths(prior, counts, beta, scalars[ALPHA], scalars[KAPPA])
    for _ in range(_TRIES * (prior.is_free[ALPHA] or prior.is_free[KAPPA])):
        factor, choice = _factor(rng), rng.random()
        alpha = scalars[ALPHA] * (factor if prior.is_free[ALPHA] and choice < 0.75 else 1.0)
        kappa = scalars[KAPPA] * (factor if prior.is_free[KAPPA] and choice > 0.25 else 1.0)
        proposed = log_paths(prior, counts, beta, alpha, kappa)
        if np.log(rng.random()) < proposed - current:
            scalars[ALPHA], scalars[KAPPA], current = alpha, kappa, proposed


@small
def _move_gamma_and_beta(
    prior: HDPPrior, counts: np.ndarray, beta: np.ndarray, scalars: np.ndarray, rng: np.random.Generator
) -> None:
    """In a Pólya urn each move copies an earlier one, stays by kappa, or is drawn from beta: it opens a table."""
    states, one = len(beta), np.int64(1)
    tables, added = np.zeros(states), np.zeros(states)
    for row in range(0 if prior.has_pi else 1, 1 + states):
        for j in range(states):
            fresh, sticky = scalars[ALPHA] * beta[j], scalars[KAPPA] * (row == 1 + j)
            for earlier in range(math.ceil(counts[row, j])):
                tables[j] += rng.random() * (fresh + sticky + earlier) <= fresh
    current = log_tables(prior, tables, scalars[GAMMA])
    for _ in range(_TRIES * prior.is_free[GAMMA]):
        gamma = scalars[GAMMA] * _factor(rng)
        proposed = log_tables(prior, tables, gamma)
        if np.log(rng.random()) < proposed - current:
            scalars[GAMMA], current = gamma, proposed
    for j in range(states):
        added[j] = scalars[GAMMA] / states
    update_simplex(at(added, 0), states, at(tables, 0), one, at(beta, 0), one, rng, 0.0)


@small
def _draw_all(prior: HDPPrior, counts: np.ndarray, theta: np.ndarray, rng: np.random.Generator) -> None:
    """The moves read the same backwards, so together they are a proposal that a stationary start can judge."""
    (states, width), (beta, scalars), recurrent = theta.shape, _held(theta), prior.chain.recurrent
    _move_alpha_and_kappa(prior, counts, beta, scalars, rng)
    _move_gamma_and_beta(prior, counts, beta, scalars, rng)
    _move_alpha_and_kappa(prior, counts, beta, scalars, rng)
    new = matrix_at(at(theta, 0), states, 1 + states + WIDTH, width)
    for state in range(states):
        new[state, 1 + states + BETA] = beta[state]
        for which in range(3):
            new[state, 1 + states + SCALARS + which] = scalars[which]
    _dirichlets(prior, new, recurrent[:0]).update(counts, new, np.int64(0), rng, 0.0)
    gain = log_start(new, recurrent, counts[0]) - log_start(theta, recurrent, counts[0]) if len(recurrent) else 0.0
    for state in range(states if np.log(rng.random()) < gain else 0):
        for column in range(new.shape[1]):
            theta[state, column] = new[state, column]
