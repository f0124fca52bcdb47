"""The loops of EM (Baum-Welch) and of Gibbs sampling, on a matrix `theta` with a row for each state.

Each loop is written once. Compiled, it takes the `Passes` and `Priors` of conjugate.py, and runs on one core. Called
from Python, it uses all the cores for each pass, and takes any `Data` and `Learner`: families written in NumPy, blocks
with no closed form, or data that lie on a cluster.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_hmm.kernels.conjugate import Passes, Priors, Statistics
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.jit import either_way, kernel, outer
from ppl_hmm.kernels.random_keys import new_key
from ppl_hmm.kernels.simd import at


class Data(Protocol):
    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics: ...

    def drawn(self, theta: np.ndarray, key: int) -> Statistics: ...


class Learner(Protocol):
    def step(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        """The M-step, or with a generator a draw. Return the weight of a state whose variance collapsed, or 0."""

    def objective(self, theta: np.ndarray, log_likelihood: float) -> float:
        """With the log prior added, up to a constant."""


_expected = either_way(lambda self, theta, with_statistics: self.expected(theta, with_statistics), Passes.expected)
_drawn = either_way(lambda self, theta, key: self.drawn(theta, key), Passes.drawn)
_step = either_way(lambda self, sums, theta, rng, relax: self.step(sums, theta, rng, relax), Priors.step)
_objective = either_way(lambda self, theta, log_likelihood: self.objective(theta, log_likelihood), Priors.objective)


class Climb(NamedTuple):
    updates: int
    log_likelihood: float
    converged: bool
    collapsed: float  # the weight of a state whose variance collapsed, or zero


def baum_welch(data: Data, learner: Learner, theta: np.ndarray, tol: float, history: np.ndarray) -> Climb:
    """Run EM on `theta` in place, for at most `len(history) - 1` updates, and record the objective in `history`."""
    updates, collapsed, gain = 0, 0.0, np.inf
    while True:
        last = updates == len(history) - 1
        log_likelihood, counts = _expected(data, theta, not last)
        history[updates] = _objective(learner, theta, log_likelihood)
        converged = False
        if updates and tol > 0:
            # Gains shrink about geometrically, so the slower they shrink, the more is still to come.
            earlier, gain = gain, history[updates] - history[updates - 1]
            ratio = min(gain / earlier, 0.999) if earlier > 0 else 0.999
            converged = gain / (1 - max(ratio, 0.0)) < tol or gain < 1e-15 * abs(history[updates])
        if last or converged or log_likelihood == -np.inf:
            return Climb(updates, log_likelihood, converged, collapsed)
        collapsed = max(collapsed, _step(learner, counts, theta, None, 0.0))
        updates += 1


compiled_baum_welch = outer(baum_welch)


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


@kernel
def _scaled(sums: Any, power: float) -> Any:
    _copy(sums, sums, power)
    return sums


_tempered = either_way(lambda sums, power: sums * power, lambda sums, power: _scaled(sums, power))


def gibbs(
    data: Data,
    learner: Learner,
    swaps: Swaps,
    theta: np.ndarray,
    rng: np.random.Generator,
    sweeps: int,
    power: float,
    relax: float,
    draws: np.ndarray,
    lp: np.ndarray,
) -> int:
    """Blocked Gibbs. Advance `theta` in place, and keep it in `draws` once in every `sweeps`.

    Return how many swaps were accepted. A `power` below one flattens the likelihood, to scatter a start.
    """
    accepted = 0
    for turn in range(len(draws) * sweeps):
        candidate, counts, density = theta, np.zeros((0, 0)), -np.inf
        # A swap is judged with the paths summed out, and brings the paths that were drawn under it.
        for is_swap in range(1 + (len(swaps.pairs) > 0 and rng.random() < swaps.rate)):
            if is_swap:
                pair = int(rng.random() * len(swaps.pairs))
                candidate = _swapped(theta, swaps.free, swaps.pairs[pair, 0], swaps.pairs[pair, 1])
            log_likelihood, new_counts = _drawn(data, candidate, new_key(rng))
            new_density = _objective(learner, candidate, log_likelihood)
            if not is_swap or np.log(rng.random()) < new_density - density:
                counts, density, accepted = new_counts, new_density, accepted + is_swap
                _copy(candidate, theta, 1.0)
        if (turn + 1) % sweeps == 0:
            _copy(theta, draws[turn // sweeps], 1.0)
            lp[turn // sweeps] = density
        if power < 1:
            counts = _tempered(counts, power)
        _step(learner, counts, theta, rng, relax)
    return accepted


compiled_gibbs = outer(gibbs)
