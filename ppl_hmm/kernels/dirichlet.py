"""Conjugate updates of probabilities under Dirichlet priors, and of the rows of A under a stationary start.

EM and Gibbs share each update. Without a generator it takes the mode, and with one it draws. A prior is given as the
pseudo-counts that it adds, which differ between the two; `FIXED` marks an entry that is not learned.

Paths and parameters hold each other back, so plain Gibbs creeps. With `relax` between 0 and 1, a parameter is
overrelaxed: it jumps to the far side of its conditional distribution, which stays the same. That halves the sweeps.
"""

import numpy as np

from ppl_hmm.kernels.jit import Pointer, kernel, small
from ppl_hmm.kernels.matrices import matrix_at, solve
from ppl_hmm.kernels.simd import at

Random = np.random.Generator | None

FIXED = -1.0
TINY = 1e-300  # a draw is never exactly zero, which would call possible data impossible


@small
def log_gamma_draw(shape: float, current: float, rng: np.random.Generator, relax: float) -> float:
    """The log of a draw from Gamma(shape), or of a move from `current` that leaves that distribution as it is."""
    if relax == 0 or shape < 10:
        draw = np.log(rng.standard_gamma(shape + (shape < 1)))
        return draw + np.log1p(-rng.random()) / shape if shape < 1 else draw  # draws of a small shape would underflow
    # The cube root is almost Normal. Reflect it through that Normal's mean, and let Metropolis correct the "almost".
    mean, scale, old = np.cbrt(shape - 1 / 3), np.cbrt(shape - 1 / 3) / np.sqrt(9 * shape - 3), np.cbrt(current)
    new = mean - relax * (old - mean) + scale * np.sqrt(1 - relax * relax) * rng.standard_normal()
    gain = (
        (3 * shape - 1) * np.log(new / old)
        - new**3
        + current
        + ((new - mean) ** 2 - (old - mean) ** 2) / (2 * scale**2)
    )
    return 3 * np.log(new if np.log(rng.random()) < gain else old)


@small
def update_simplex(
    added: Pointer, size: int, counts: Pointer, apart: int, probs: Pointer, step: int, rng: Random, relax: float
) -> None:
    """Update a probability vector. Its free entries share what the fixed ones leave."""
    mass, total, peak = 1.0, 0.0, -np.inf
    for index in range(size):
        if added[index] < 0:
            mass -= probs[index * step]
        else:
            total += added[index] + counts[index * apart]
    if total <= 0:  # nothing is free, or nothing was seen and there is no prior
        return
    if rng is not None:
        # A Dirichlet is independent gammas over their sum. Drawing that sum gives the gammas behind the current values.
        scale = rng.standard_gamma(total) / mass if relax else 0.0
        for index in range(size):
            if added[index] >= 0:
                shape = added[index] + counts[index * apart]
                probs[index * step] = log_gamma_draw(shape, scale * probs[index * step], rng, relax)
                peak = max(peak, probs[index * step])
        total = 0.0
        for index in range(size):
            if added[index] >= 0:
                probs[index * step] = max(np.exp(probs[index * step] - peak), TINY)
                total += probs[index * step]
    for index in range(size):
        if added[index] >= 0:
            weight = added[index] + counts[index * apart] if rng is None else probs[index * step]
            probs[index * step] = weight / total * mass


@small
def log_powers(added: Pointer, size: int, values: Pointer, step: int, is_drawn: bool) -> float:
    """The log of the product of the free values, each to the power that a Dirichlet or Gamma density gives it."""
    total = 0.0
    for index in range(size):
        power = added[index] - is_drawn
        if power != 0 and added[index] >= 0:
            total += power * np.log(values[index * step])
    return total


@kernel
def stationary_of(A: np.ndarray, recurrent: np.ndarray) -> np.ndarray:
    """The stationary distribution on the `recurrent` states, by Grassmann, Taksar and Heyman's elimination.

    It never subtracts, so rare transitions lose no digits.
    """
    A, pi, total = matrix_at(at(A, 0), len(A), len(A), len(A)), np.zeros(len(A)), 1.0
    for count in range(len(recurrent) - 1, 0, -1):
        last, leaving = recurrent[count], TINY
        for j in recurrent[:count]:
            leaving += A[last, j]
        for i in recurrent[:count]:
            A[i, last] /= leaving
            for j in recurrent[:count]:
                A[i, j] += A[i, last] * A[last, j]
    pi[recurrent[0]] = 1.0
    for count in range(1, len(recurrent)):
        for i in recurrent[:count]:
            pi[recurrent[count]] += pi[i] * A[i, recurrent[count]]
        total = 1 + pi[recurrent[count]]
        for i in recurrent[: count + 1]:  # as it goes, or the ratios of nearly absorbing states would overflow
            pi[i] /= total
    return pi


@small
def log_start(theta: np.ndarray, recurrent: np.ndarray, firsts: np.ndarray) -> float:
    """Make theta's pi the stationary distribution of its A, and return the log-probability of the first states."""
    states, total = len(theta), 0.0
    pi = stationary_of(matrix_at(at(theta, 1), states, states, theta.shape[1]), recurrent)
    for state in range(states):
        theta[state, 0] = pi[state]
        total += firsts[state] * np.log(pi[state]) if firsts[state] > 0 else 0.0
    return total


@small
def _expected_log_density(added: np.ndarray, counts: np.ndarray, theta: np.ndarray, recurrent: np.ndarray) -> float:
    total = log_start(theta, recurrent, counts[0])
    for i in range(len(theta)):
        for j in range(len(theta)):
            total += (added[i, j] + counts[1 + i, j]) * np.log(theta[i, 1 + j] + TINY) * (added[i, j] >= 0)
    return total


@small
def maximise_stationary(added: np.ndarray, counts: np.ndarray, theta: np.ndarray, recurrent: np.ndarray) -> None:
    """An M-step for A. The first states' gradient joins the counts, and the step is halved until it gains."""
    states, one = len(theta), np.int64(1)
    before, old = _expected_log_density(added, counts, theta, recurrent), np.zeros((states, states))
    system, pull = np.zeros((states, states)), np.zeros(states)
    for i in range(states):
        pull[i] = counts[0, i] / theta[i, 0] if counts[0, i] > 0 else 0.0
        for j in range(states):
            old[i, j], system[i, j] = theta[i, 1 + j], (i == j) - theta[i, 1 + j] + 1
    solve(system, pull)  # a change dA moves pi by pi dA times this system's inverse
    least, boosted = np.inf, np.zeros(states)
    for j in range(states):
        least = min(least, pull[j])
    for i in range(states):
        for j in range(states):
            boosted[j] = counts[1 + i, j] + old[i, j] * (theta[i, 0] * (pull[j] - least) + 1e-100)
        update_simplex(at(added, i * states), states, at(boosted, 0), one, at(theta[i], 1), one, None, 0.0)
    for halvings in range(12):
        if _expected_log_density(added, counts, theta, recurrent) >= before - 1e-10:
            return
        for i in range(states):
            for j in range(states):
                theta[i, 1 + j] = (theta[i, 1 + j] + old[i, j]) / 2 if halvings < 10 else old[i, j]


@small
def draw_stationary(
    added: np.ndarray, counts: np.ndarray, theta: np.ndarray, recurrent: np.ndarray, rng: Random, relax: float
) -> None:
    """A Metropolis step for each row of A: proposed from its transitions alone, and judged by the first states."""
    if rng is None:
        return
    states, one, current = len(theta), np.int64(1), log_start(theta, recurrent, counts[0])
    for i in range(states):
        row = at(theta[i], 1)
        old = matrix_at(row, one, states, states)
        update_simplex(at(added, i * states), states, at(counts[1 + i], 0), one, row, one, rng, relax)
        proposed = log_start(theta, recurrent, counts[0])
        if np.log(rng.random()) < proposed - current:
            current = proposed
            continue
        for j in range(states):
            row[j] = old[0, j]
    log_start(theta, recurrent, counts[0])
