"""The loops of EM and Gibbs, on `theta` as conjugate.py lays it out."""

from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.kernels.conjugate import log_density_of_chances, update_chances
from ppl_hmm.kernels.emitters import Random
from ppl_hmm.kernels.expect import expect
from ppl_hmm.kernels.forward import Summing
from ppl_hmm.kernels.jit import helper, kernel
from ppl_hmm.kernels.moves import Lanes, make_moves
from ppl_hmm.kernels.paths import draw_paths
from ppl_hmm.kernels.plan import Plan
from ppl_hmm.kernels.seams import walk
from ppl_hmm.kernels.simd import at
from ppl_hmm.kernels.sweeps import Chain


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
def _update(priors: Priors, counts: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
    states, width, one = len(theta), theta.shape[1], np.int64(1)
    update_chances(priors.pi, at(counts, 0), one, at(theta, 0), width, rng, relax)
    for state in range(states):
        update_chances(priors.A[state], at(counts[1 + state], 0), one, at(theta, state * width + 1), one, rng, relax)
    return priors.emission.update(counts[1 + states :], theta, rng, relax)


@kernel
def _objective(priors: Priors, plan: Plan, totals: np.ndarray, theta: np.ndarray) -> tuple[float, float]:
    """The log-likelihood, and the log posterior density up to a constant."""
    log_likelihood, width = 0.0, theta.shape[1]
    for number in range(len(totals)):
        log_likelihood += plan.weights[number] * totals[number]
    log_prior = log_density_of_chances(priors.pi, at(theta, 0), width, priors.is_drawn)
    for state in range(len(theta)):
        log_prior += log_density_of_chances(priors.A[state], at(theta, state * width + 1), np.int64(1), priors.is_drawn)
    return log_likelihood, log_likelihood + log_prior + priors.emission.log_density(theta)


def climb(
    evidence: Evidence, priors: Priors, plan: Plan, rows: int, theta: np.ndarray, tol: float, history: np.ndarray
) -> Climb:
    """Run EM on `theta` in place, for at most `len(history) - 1` updates, and record the objective in `history`.

    Called from Python, each update uses all the cores. `compiled_climb` runs the whole loop on one.
    """
    no_probs, no = np.zeros((0, 0)), np.bool_(False)
    updates, collapsed, gain = 0, 0.0, np.inf
    while True:
        chain, last = chain_at(evidence, theta, no), updates == len(history) - 1
        if last:
            totals, counts = walk(Summing(no_probs), chain, plan, False, False).totals, no_probs
        else:
            totals, counts = expect(chain, plan, no_probs, rows)
        log_likelihood, history[updates] = _objective(priors, plan, totals, theta)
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


compiled_climb = kernel(climb)


class Swaps(NamedTuple):
    """Pairs of states that are nearly symmetric, whose free parameters Gibbs proposes to exchange."""

    pairs: np.ndarray  # (pairs, 2)
    free: np.ndarray  # the shape of theta
    rate: float  # proposals a sweep


@helper
def _swapped(theta: np.ndarray, free: np.ndarray, a: int, b: int) -> np.ndarray:
    proposal = np.zeros(theta.shape)
    for row in range(len(theta)):
        other_row = a + b - row if row == a or row == b else row  # noqa: SIM109
        for column in range(theta.shape[1]):
            other = a + b + 2 - column if column == a + 1 or column == b + 1 else column
            proposal[row, column] = theta[other_row, other] if free[row, column] else theta[row, column]
    return proposal


@helper
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(source.size):
        at(target, index)[0] = at(source, index)[0]


@kernel
def gibbs(
    evidence: Evidence,
    priors: Priors,
    plan: Plan,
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
    no_paths, no, accepted = np.zeros((0, 0), np.int64), np.bool_(False), 0
    for turn in range(len(draws) * sweeps):
        candidate, counts, density = theta, np.zeros((0, 0)), -np.inf
        # A swap is judged with the paths summed out, and brings the paths that were drawn under it.
        for is_swap in range(1 + (len(swaps.pairs) > 0 and rng.random() < swaps.rate)):
            if is_swap:
                pair = int(rng.random() * len(swaps.pairs))
                candidate = _swapped(theta, swaps.free, swaps.pairs[pair, 0], swaps.pairs[pair, 1])
            drawn = draw_paths(chain_at(evidence, candidate, no), plan, rng, no_paths)
            _, new_density = _objective(priors, plan, drawn.totals, candidate)
            if not is_swap or np.log(rng.random()) < new_density - density:
                counts, density, accepted = drawn.counts, new_density, accepted + is_swap
                _copy(candidate, theta)
        if (turn + 1) % sweeps == 0:
            _copy(theta, draws[turn // sweeps])
            lp[turn // sweeps] = density
        for index in range(counts.size if power < 1 else 0):
            at(counts, index)[0] *= power
        _update(priors, counts, theta, rng, relax)
    return accepted
