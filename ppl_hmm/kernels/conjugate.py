"""A model whose every update is compiled: its passes over the data, and its priors.

Its parameters lie in one matrix, `theta`, with a row for each state: pi, the row of A, any sites of A's prior,
then the emission's. What the states share is repeated in every row.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_hmm.kernels.counts import CountPrior, Counts
from ppl_hmm.kernels.dirichlet import Random, draw_stationary, log_powers, maximise_stationary, update_simplex
from ppl_hmm.kernels.emitters import Emitter, Joint
from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.forward_backward import emitter_row, forward_backward
from ppl_hmm.kernels.jit import compile_methods, kernel, outer, small
from ppl_hmm.kernels.matrices import matrix_at
from ppl_hmm.kernels.paths import count_paths
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.random_keys import Key
from ppl_hmm.kernels.regression import GaussianPrior, Measurements
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import aligned, at, keep_alive
from ppl_hmm.kernels.sweeps import Chain
from ppl_hmm.kernels.transitions import Lanes, make_transitions, padded

# The log-likelihood, and the sufficient statistics: a row for pi, K for A, then the emission's. They add up over data.
Statistics = tuple[float, np.ndarray]

_FIRST: Any = np.int64(0)  # of the columns. Numba would compile once more for a literal

# Without a prior, EM drives unused transitions towards zero. Smaller ones add nothing, and send passes to log space.
LEAST_TRANSITION = 1e-30


class Observations(Protocol):
    def emitter(self, lanes: Lanes, theta: np.ndarray, column: int) -> Emitter:
        """At the parameters that begin at this `column` of theta."""

    def statistics(self, emitter: Any, tallies: np.ndarray) -> np.ndarray:
        """Its emitter's tallies as sufficient statistics, which all data lay out alike."""


class Prior(Protocol):
    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        """Move to the conditional mode, or to a draw. Return the weight of a state whose variance collapsed, or 0."""

    def log_density(self, theta: np.ndarray, column: int) -> float:
        """Up to a constant."""


compile_methods(Observations, allocating=("emitter", "statistics"))
compile_methods(Prior, allocating=("update", "log_density"))


@kernel
def emitter_at(observations: Observations, lanes: Lanes, theta: np.ndarray) -> Emitter:
    return observations.emitter(lanes, theta, _FIRST)


@kernel
def score_each(observations: Observations, lanes: Lanes, thetas: np.ndarray, log_probs: np.ndarray) -> None:
    """Fill in the log densities (draws, steps, states) at each of `thetas`."""
    draws, steps, states = log_probs.shape
    stride = padded(lanes, states)
    block = aligned(256 * stride)
    for draw in range(draws):
        emitter = emitter_at(observations, lanes, thetas[draw])
        for first in range(0, steps, 256):
            emitter.score(lanes, states, first, min(256, steps - first), at(block, 0))
            for step in range(min(256, steps - first)):
                for state in range(states):
                    log_probs[draw, first + step, state] = block[step * stride + state]
        keep_alive(emitter)


@kernel
def weighted_statistics(
    observations: Observations, lanes: Lanes, theta: np.ndarray, weights: np.ndarray, key: Key
) -> np.ndarray:
    """From the weight (steps, states) of each step in each state. With a `key`, unseen values are drawn."""
    (steps, states), emitter = weights.shape, emitter_at(observations, lanes, theta)
    stride = padded(lanes, states)
    block, tallies = np.zeros((256, stride)), np.zeros((emitter.tallies(), stride))
    for first in range(0, steps, 256):
        for step in range(min(256, steps - first)):
            for state in range(states):
                block[step, state] = weights[first + step, state]
        emitter.tally(lanes, states, first, min(256, steps - first), at(block, 0), at(tallies, 0), key)
    keep_alive(block)
    return observations.statistics(emitter, tallies)


@outer
def update(prior: Prior, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
    return prior.update(sums, theta, _FIRST, rng, relax)


@kernel
def log_density(prior: Prior, theta: np.ndarray) -> float:
    return prior.log_density(theta, _FIRST)


@small
def _stacked(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
    both = np.empty((len(upper) + len(lower), upper.shape[1]))
    for index in range(both.size):
        at(both, index)[0] = at(upper, index)[0] if index < upper.size else at(lower, index - upper.size)[0]
    return both


class MixedObservations(NamedTuple):
    """Measurements beside counts, whose parameters come last."""

    measurements: Measurements
    counts: Counts

    def emitter(self, lanes: Lanes, theta: np.ndarray, column: int) -> Joint:
        second = self.counts.emitter(lanes, theta, theta.shape[1] - self.counts.width)
        return Joint(self.measurements.emitter(lanes, theta, column), second)

    def statistics(self, emitter: Any, tallies: np.ndarray) -> np.ndarray:
        first = emitter.first.tallies()
        return _stacked(tallies[:first], self.counts.statistics(emitter.second, tallies[first:]))


class MixedPrior(NamedTuple):
    measurements: GaussianPrior
    counts: CountPrior

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        width = self.counts.added.shape[1]
        self.counts.update(sums[len(sums) - 2 * width :], theta, theta.shape[1] - width, rng, relax)
        return self.measurements.update(sums[: len(sums) - 2 * width], theta, column, rng, relax)

    def log_density(self, theta: np.ndarray, column: int) -> float:
        second = self.counts.log_density(theta, theta.shape[1] - self.counts.added.shape[1])
        return self.measurements.log_density(theta, column) + second


class ChainPrior(NamedTuple):
    """The Dirichlet priors of pi and of the rows of A, as pseudo-counts."""

    pi: np.ndarray  # (K,)
    A: np.ndarray  # (K, K)
    recurrent: np.ndarray  # the states of a stationary start; empty with any other
    is_drawn: bool

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        states, one = len(theta), np.int64(1)
        if len(self.recurrent):
            if rng is None:
                maximise_stationary(self.A, sums, theta, self.recurrent)
            else:
                draw_stationary(self.A, sums, theta, self.recurrent, rng, relax)
            return 0.0
        update_simplex(at(self.pi, 0), states, at(sums, 0), one, at(theta, 0), theta.shape[1], rng, relax)
        for state in range(states):
            added, row = at(self.A[state], 0), at(theta[state], 1)
            update_simplex(added, states, at(sums[1 + state], 0), one, row, one, rng, relax)
            for j in range(states if rng is None else 0):
                if 0 < row[j] < LEAST_TRANSITION and added[j] >= 0:
                    row[j] = LEAST_TRANSITION
        return 0.0

    def log_density(self, theta: np.ndarray, column: int) -> float:
        states = len(theta)
        total = log_powers(at(self.pi, 0), states, at(theta, 0), theta.shape[1], self.is_drawn)
        for state in range(states):
            total += log_powers(at(self.A[state], 0), states, at(theta[state], 1), np.int64(1), self.is_drawn)
        return total


class Priors(NamedTuple):
    """Of a whole model. It is a `Learner`."""

    chain: Any  # a Prior
    emission: Any
    column: int  # of theta, at which the emission's begin

    def update(self, sums: np.ndarray, theta: np.ndarray, column: int, rng: Random, relax: float) -> float:
        self.chain.update(sums, theta, column, rng, relax)
        return self.emission.update(sums[1 + len(theta) :], theta, self.column, rng, relax)

    def log_density(self, theta: np.ndarray, column: int) -> float:
        return self.chain.log_density(theta, column) + self.emission.log_density(theta, self.column)

    def step(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        return update(self, sums, theta, rng, relax)

    def objective(self, theta: np.ndarray, log_likelihood: float) -> float:
        return log_likelihood + log_density(self, theta)


@kernel
def _chain_at(lanes: Lanes, observations: Observations, labels: np.ndarray, theta: np.ndarray, column: int) -> Chain:
    states, width = theta.shape
    pi, A = matrix_at(at(theta, 0), states, np.int64(1), width), matrix_at(at(theta, 1), states, states, width)
    square, same = np.zeros((0, 0), np.int64), np.zeros(0, np.int64)
    transitions = make_transitions(
        lanes, pi.reshape(1, states), A.reshape(1, states, states), square, same, np.bool_(False)
    )
    return Chain(transitions, observations.emitter(lanes, theta, column), labels)


@kernel
def _summed(passes: "Passes", chain: Chain, totals: np.ndarray, counts: np.ndarray) -> Statistics:
    log_likelihood, first = 0.0, emitter_row(chain.transitions)
    for piece in range(len(totals)):
        log_likelihood += passes.plan.weights[piece] * totals[piece]
    if len(counts):
        counts = _stacked(counts[:first], passes.observations.statistics(chain.emitter, counts[first:]))
    return log_likelihood, counts


class Passes(NamedTuple):
    """Data at hand, and the passes over them."""

    lanes: Lanes
    observations: Any  # Observations
    labels: np.ndarray
    plan: Plan
    first: int  # the place of its first step among all the data's
    column: int  # of theta, at which the emission's begin

    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics:
        """The E-step."""
        chain, nothing = _chain_at(self.lanes, self.observations, self.labels, theta, self.column), np.zeros((0, 0))
        if with_statistics:
            totals, counts = forward_backward(
                chain, self.plan, nothing, emitter_row(chain.transitions) + chain.emitter.tallies()
            )
        else:
            totals, counts = walk(Summing(nothing), chain, self.plan, False, False).totals, nothing
        return _summed(self, chain, totals, counts)

    def drawn(self, theta: np.ndarray, key: int) -> Statistics:
        """Forward filtering and backward sampling."""
        chain = _chain_at(self.lanes, self.observations, self.labels, theta, self.column)
        totals, counts = count_paths(chain, self.plan, key, self.first)
        return _summed(self, chain, totals, counts)
