"""The loops of EM and Gibbs, on `theta` as conjugate.py lays it out.

Each loop is written once. Compiled, it runs on one core. Called from Python, it uses all the cores for each pass over
the data, and takes anything with the two methods of `Passes`, such as data that lie on a cluster.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.conjugate import Random, log_density_of_chances, update_chances
from ppl_hmm.kernels.expect import emitter_row, expect
from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.jit import either_way, kernel, outer
from ppl_hmm.kernels.keys import new_key
from ppl_hmm.kernels.moves import Lanes, make_moves
from ppl_hmm.kernels.paths import count_paths
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.sweeps import Chain

# The log-likelihood, and the counts of pi, of A and of the emission. Those of separate data add up.
Statistics = tuple[float, np.ndarray]

# Without a prior, EM drives unused moves towards zero. Smaller ones add nothing, and send passes to log space.
_LEAST_MOVE = 1e-30


class Evidence(NamedTuple):
    lanes: Lanes
    observations: Any  # Observations
    labels: np.ndarray


class Priors(NamedTuple):
    pi: np.ndarray  # (K,), added to the counts
    A: np.ndarray  # (K, K)
    emission: Any  # a Prior
    is_drawn: bool


class Climb(NamedTuple):
    updates: int
    log_likelihood: float
    converged: bool
    collapsed: float  # the weight of a state whose variance collapsed, or zero


@kernel
def chain_at(evidence: Evidence, theta: np.ndarray, as_logs: bool) -> Chain:
    states = len(theta)
    pi, A = np.zeros((1, states)), np.zeros((1, states, states))
    for i in range(states):
        pi[0, i] = theta[i, 0]
        for j in range(states):
            A[0, i, j] = theta[i, 1 + j]
    moves = make_moves(evidence.lanes, pi, A, np.zeros(0, np.int64), as_logs)
    return Chain(moves, evidence.observations.emitter(evidence.lanes, theta), evidence.labels)


@kernel
def _statistics(
    observations: Any, weights: np.ndarray, totals: np.ndarray, counts: np.ndarray, first: int
) -> Statistics:
    log_likelihood = 0.0
    for piece in range(len(totals)):
        log_likelihood += weights[piece] * totals[piece]
    return log_likelihood, observations.condensed(counts, first) if len(counts) else counts


class Passes(NamedTuple):
    """Data at hand, and the passes over them."""

    evidence: Evidence
    plan: Plan
    first: int  # the place of its first step among all the data's

    def expected(self, theta: np.ndarray, with_counts: bool) -> Statistics:
        chain, nothing = chain_at(self.evidence, theta, np.bool_(False)), np.zeros((0, 0))
        first = emitter_row(chain.moves)
        if with_counts:
            totals, counts = expect(chain, self.plan, nothing, first + chain.emitter.statistics())
        else:
            totals, counts = walk(Summing(nothing), chain, self.plan, False, False).totals, nothing
        return _statistics(self.evidence.observations, self.plan.weights, totals, counts, first)

    def drawn(self, theta: np.ndarray, key: int) -> Statistics:
        chain = chain_at(self.evidence, theta, np.bool_(False))
        totals, counts = count_paths(chain, self.plan, key, self.first)
        return _statistics(self.evidence.observations, self.plan.weights, totals, counts, emitter_row(chain.moves))


_expected = either_way(lambda self, theta, with_counts: self.expected(theta, with_counts), Passes.expected)
_drawn = either_way(lambda self, theta, key: self.drawn(theta, key), Passes.drawn)


@outer
def _update(priors: Priors, counts: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
    states, width, one = len(theta), theta.shape[1], np.int64(1)
    update_chances(priors.pi, at(counts, 0), one, at(theta, 0), width, rng, relax)
    for state in range(states):
        added, row = priors.A[state], at(theta, state * width + 1)
        update_chances(added, at(counts[1 + state], 0), one, row, one, rng, relax)
        for column in range(states if rng is None else 0):
            if row[column] < _LEAST_MOVE and row[column] > 0 and added[column] >= 0:
                row[column] = _LEAST_MOVE
    return priors.emission.update(counts[1 + states :], theta, rng, relax)


@kernel
def _log_prior(priors: Priors, theta: np.ndarray) -> float:
    """Up to a constant."""
    width = theta.shape[1]
    total = log_density_of_chances(priors.pi, at(theta, 0), width, priors.is_drawn)
    for state in range(len(theta)):
        total += log_density_of_chances(priors.A[state], at(theta, state * width + 1), np.int64(1), priors.is_drawn)
    return total + priors.emission.log_density(theta)


def climb(passes: Passes, priors: Priors, theta: np.ndarray, tol: float, history: np.ndarray) -> Climb:
    """Run EM on `theta` in place, for at most `len(history) - 1` updates, and record the objective in `history`."""
    updates, collapsed, gain = 0, 0.0, np.inf
    while True:
        last = updates == len(history) - 1
        log_likelihood, counts = _expected(passes, theta, not last)
        history[updates] = log_likelihood + _log_prior(priors, theta)
        converged = False
        if updates and tol > 0:
            # Gains shrink about geometrically, so the slower they shrink, the more is still to come.
            earlier, gain = gain, history[updates] - history[updates - 1]
            ratio = min(gain / earlier, 0.999) if earlier > 0 else 0.999
            converged = gain / (1 - max(ratio, 0.0)) < tol or gain < 1e-15 * abs(history[updates])
        if last or converged or log_likelihood == -np.inf:
            return Climb(updates, log_likelihood, converged, collapsed)
        collapsed = max(collapsed, _update(priors, counts, theta, None, 0.0))
        updates += 1


compiled_climb = outer(climb)


class Swaps(NamedTuple):
    """Pairs of states that are nearly symmetric, whose free parameters Gibbs proposes to exchange."""

    pairs: np.ndarray  # (pairs, 2)
    free: np.ndarray  # the shape of theta
    rate: float  # proposals a sweep


@kernel
def _swapped(theta: np.ndarray, free: np.ndarray, a: int, b: int) -> np.ndarray:
    proposal = np.zeros(theta.shape)
    for row in range(len(theta)):
        other_row = a + b - row if row == a or row == b else row  # noqa: SIM109
        for column in range(theta.shape[1]):
            other = a + b + 2 - column if column == a + 1 or column == b + 1 else column
            proposal[row, column] = theta[other_row, other] if free[row, column] else theta[row, column]
    return proposal


@kernel
def _copy(source: np.ndarray, target: np.ndarray, factor: float) -> None:
    for index in range(source.size):
        at(target, index)[0] = at(source, index)[0] * factor


def gibbs(
    passes: Passes,
    priors: Priors,
    swaps: Swaps,
    theta: np.ndarray,
    rng: np.random.Generator,
    sweeps: int,
    power: float,
    relax: float,
    draws: np.ndarray,
    lp: np.ndarray,
) -> int:
    """Advance `theta` in place, and keep it in `draws` once in every `sweeps`. Return how many swaps were accepted.

    A `power` below one flattens the likelihood, to scatter a start.
    """
    accepted = 0
    for turn in range(len(draws) * sweeps):
        candidate, counts, density = theta, np.zeros((0, 0)), -np.inf
        # A swap is judged with the paths summed out, and brings the paths that were drawn under it.
        for is_swap in range(1 + (len(swaps.pairs) > 0 and rng.random() < swaps.rate)):
            if is_swap:
                pair = int(rng.random() * len(swaps.pairs))
                candidate = _swapped(theta, swaps.free, swaps.pairs[pair, 0], swaps.pairs[pair, 1])
            log_likelihood, new_counts = _drawn(passes, candidate, new_key(rng))
            new_density = log_likelihood + _log_prior(priors, candidate)
            if not is_swap or np.log(rng.random()) < new_density - density:
                counts, density, accepted = new_counts, new_density, accepted + is_swap
                _copy(candidate, theta, 1.0)
        if (turn + 1) % sweeps == 0:
            _copy(theta, draws[turn // sweeps], 1.0)
            lp[turn // sweeps] = density
        if power < 1:
            _copy(counts, counts, power)
        _update(priors, counts, theta, rng, relax)
    return accepted


compiled_gibbs = outer(gibbs)
