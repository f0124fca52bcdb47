"""Families whose log density is linear in their parameters and those parameters' logs, with conjugate updates.

Symbols, counts, successes and waiting times are all of this kind, and so is any product of them:

    log p(y | state) = constant(y) + the sum over entries of power(y) log theta[state, entry] - exposure(y) theta[...]

A run of entries is a probability vector with a Dirichlet prior, or one rate with a Gamma prior.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.dirichlet import TINY, Random, log_gamma_draw, log_powers, update_simplex
from ppl_hmm.kernels.emitters import Codes, Table, make_table
from ppl_hmm.kernels.jit import small
from ppl_hmm.kernels.matrices import matrix_at
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.transitions import Lanes


class Counts(NamedTuple):
    """The terms of the log density of each distinct observation. `codes` give each step's row."""

    codes: Codes
    entries: np.ndarray  # (rows, terms): the parameter that each term holds
    powers: np.ndarray
    exposures: np.ndarray
    constants: np.ndarray  # (rows,)
    width: int  # how many parameters a state has

    def emitter(self, lanes: Lanes, theta: np.ndarray, column: int) -> Table:
        return make_table(lanes, self.codes, count_log_probs(self, theta, column), self.codes.size == 0)

    def statistics(self, emitter: Any, tallies: np.ndarray) -> np.ndarray:
        return count_statistics(self, tallies if self.codes.size else emitter.weights)


@small
def count_log_probs(counts: Counts, theta: np.ndarray, column: int) -> np.ndarray:
    """Log densities (rows, K), from the parameters that begin at this `column` of theta."""
    states, log_probs = len(theta), np.empty((len(counts.constants), len(theta)))
    values, logs = np.empty((counts.width, states)), np.empty((counts.width, states))
    for entry in range(counts.width):
        for state in range(states):
            values[entry, state], logs[entry, state] = (
                theta[state, column + entry],
                np.log(theta[state, column + entry]),
            )
    for row in range(len(log_probs)):
        for state in range(states):
            log_probs[row, state] = counts.constants[row]
        for term in range(counts.entries.shape[1]):
            entry, power, exposure = counts.entries[row, term], counts.powers[row, term], counts.exposures[row, term]
            for state in range(states):
                log_probs[row, state] += (power * logs[entry, state] if power else 0.0) - exposure * values[
                    entry, state
                ]
    return log_probs


@small
def count_statistics(counts: Counts, weights: np.ndarray) -> np.ndarray:
    """Each entry's total power, and then each one's total exposure, from the weight (rows, states) on each row."""
    sums = np.zeros((2 * counts.width, weights.shape[1]))
    for row in range(len(counts.constants)):
        for term in range(counts.entries.shape[1]):
            entry, power, exposure = counts.entries[row, term], counts.powers[row, term], counts.exposures[row, term]
            for state in range(weights.shape[1]):
                sums[entry, state] += power * weights[row, state]
                sums[counts.width + entry, state] += exposure * weights[row, state]
    return sums


class CountPrior(NamedTuple):
    """Dirichlet and Gamma priors, as what they add to the statistics."""

    added: np.ndarray  # (K, width): to the powers, or FIXED
    exposures: np.ndarray  # (K, width)
    runs: np.ndarray  # (runs, 4): the first entry, the size, whether it is a rate, and whether the states share it
    is_drawn: bool  # whether `added` is the concentration itself, and so one more than the density's power

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        width, stride, one = self.added.shape[1], sums.shape[1], np.int64(1)
        sums = matrix_at(at(sums, 0), 2 * width, stride, stride)
        for run in range(len(self.runs)):
            first, size, is_shared = self.runs[run, 0], self.runs[run, 1], self.runs[run, 3]
            for state in range(1, len(theta) if is_shared else 0):
                for entry in range(first, first + size):
                    sums[entry, 0] += sums[entry, state]
                    sums[width + entry, 0] += sums[width + entry, state]
            for state in range(len(theta)):
                values, added = at(theta[state], column + first), at(self.added[state], first)
                exposure = self.exposures[state, first] + sums[width + first, state]
                if is_shared and state:
                    for entry in range(size):
                        values[entry] = theta[0, column + first + entry]
                elif not self.runs[run, 2]:
                    update_simplex(added, size, at(sums[first], state), stride, values, one, rng, relax)
                elif added[0] >= 0 and exposure > 0:
                    events = added[0] + sums[first, state]
                    if rng is not None:
                        events = max(np.exp(log_gamma_draw(events, values[0] * exposure, rng, relax)), TINY * exposure)
                    values[0] = events / exposure
        return 0.0

    def log_density(self, theta: np.ndarray, column: int) -> float:
        total = 0.0
        for run in range(len(self.runs)):
            first, size = self.runs[run, 0], self.runs[run, 1]
            for state in range(1 if self.runs[run, 3] else len(theta)):
                values = at(theta[state], column + first)
                total += log_powers(at(self.added[state], first), size, values, np.int64(1), self.is_drawn)
                total -= self.exposures[state, first] * values[0]
        return total
