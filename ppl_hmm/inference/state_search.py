"""How many of a StickyHDP's states to use: EM, with states merged and split for as long as the evidence gains.

Gibbs alone is slow to undo a state that is split in two, or two that are merged, so its chains start from here too.
The evidence sums pi, A and beta out as Cheeseman and Stutz (1996) do, and charges the emission as BIC does.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln, xlogy

from ppl_hmm.inference.chain_blocks import HDPBlock
from ppl_hmm.inference.em import EM, Run, climb
from ppl_hmm.inference.executors import each_of
from ppl_hmm.inference.gradient_search import Propose
from ppl_hmm.inference.guesses import Neighbours
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.multistart import Optima
from ppl_hmm.inference.open_passes import OpenPasses
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.split_merge import Proposal, Segmentation
from ppl_hmm.inference.tracks import Track
from ppl_hmm.kernels import hdp
from ppl_hmm.kernels.conjugate import LEAST_TRANSITION
from ppl_hmm.kernels.dirichlet import TINY
from ppl_hmm.model.parameters import Params
from ppl_hmm.process import serial_blas
from ppl_hmm.progress import tick

_STARTS = 3
_PATIENCE = 2  # rounds of proposals that may fail in a row
_MOST_ROUNDS = 200
_LEAST_GAIN = 0.5
_EMPTY = 0.5  # steps
_PRIOR_WIDTH = 20.0  # the variance of an emission's prior over that of one step's estimate, very roughly
_DIRECTIONS = np.vstack([np.eye(3), [1, 0, 1]])  # in the scalars' logs: each alone, and alpha with kappa


@dataclass
class Sized(Run):
    evidence: float = -np.inf
    used: int = 0


class StateSearch(EM):
    """Its `optima` differ in their numbers of states, and are ranked by their evidence."""

    @serial_blas
    def optima(self, restarts: int | None, rng: np.random.Generator) -> Optima[Run]:
        """Starts with every state in use take turns with starts from one. Long data are searched on a sample."""
        track = Track(self._problem, rng)
        search, starts = _Search(track.problem), self.starts(restarts or _STARTS, rng)
        runs = [
            search.from_start(run.theta, own, from_one=number % 3 == 1)
            for number, (run, own) in enumerate(zip(starts, rng.spawn(len(starts))))
        ]
        runs.sort(key=lambda run: -run.evidence)
        times = sum(run.used == runs[0].used and run.evidence > runs[0].evidence - 1 for run in runs)
        if track.is_sample and runs[0].evidence > -np.inf:
            track.turn_to_worst(self._blocks.unpack(runs[0].theta[None]))
            runs = [_Search(track.problem).from_start(runs[0].theta, rng, from_one=False)]
            runs = [_Search(self._problem).advanced(runs[0], 2)]
        return Optima(list(runs), times)

    @staticmethod
    def rivals(runs: list[Any], gap: float) -> list[Run]:
        """The best for each number of states, if its evidence is within this gap of the best of all."""
        return list({run.used: run for run in runs[::-1] if not run.evidence < runs[0].evidence - gap}.values())[::-1]

    def start_at(self, init: Params, rng: Callable[[], np.random.Generator]) -> Run:
        """Unless `init` has the concentrations, they are set to suit it."""
        run = super().start_at(init, rng)
        return run if "A_beta" in init else _Search(self._problem).advanced(Sized(run.theta), 0)


def by_search(
    problem: HMMProblem,
    restarts: int | None,
    init: Params | None,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    sorts: bool,
) -> Estimate:
    """A fit: the mode with the number of states that has the most evidence. The other states are never entered."""
    search, blocks = StateSearch(problem, max_iter), problem.blocks
    runs, times = search.optima(restarts, rng) if init is None else ([search.start_at(init, lambda: rng)], 0)
    # A new history, as the concentrations are held from here on.
    run = search.finish(Run(search.advance(Run(runs[0].theta), int(init is None), 0.0).theta), tol)
    visits, values = blocks.visits(run.theta)[None], blocks.unpack(run.theta[None])
    values, _, by, _ = problem.relabeller.in_order(values, 0, "sorted" if sorts else "raw", visits / visits.sum())
    if isinstance(blocks.data, OpenPasses):  # the verbs may still put a wild step in a closed state
        run.log_likelihood = blocks.data.whole.expected(run.theta, False)[0]
    history = np.add(run.history, blocks.log_constant)
    return Estimate(problem.from_hmm(values), run.log_likelihood, history, run.converged, "", by, times)


class _Search:
    def __init__(self, problem: HMMProblem) -> None:
        self._problem, self._blocks, self._neighbours = problem, problem.blocks, Neighbours(problem)
        assert isinstance(problem.blocks.chain, HDPBlock)
        self._chain, model = problem.blocks.chain, problem.model
        sites = [model.parameters[site] for name in model.emitted for site in model.links[name].sites()]
        own = [site for site in sites if site.dims[:1] == ("state",)]
        self._unknowns = sum(site.degrees_of_freedom(model.shapes[site.name]) for site in own) / len(model.states)

    def from_start(self, theta: np.ndarray, rng: np.random.Generator, from_one: bool) -> Sized:
        best, failures = self.advanced(Sized(theta), 0), 0
        if from_one and best.evidence > -np.inf:
            best = next(iter(self._near(best, lambda own: [own.as_one()], rng)), best)
        best = self.advanced(best, 10)
        price = self._unknowns / 2 * np.log(self._problem.steps()) + 10  # of a state
        for _ in range(_MOST_ROUNDS):
            if failures >= _PATIENCE or best.evidence == -np.inf:
                break
            runs = self._near(best, lambda own: own.resized(price, failures), rng)  # noqa: B023
            for updates, kept in ((2, 2), (8 << failures, 1)):
                runs = each_of(lambda run: self.advanced(run, updates), runs, None)  # noqa: B023
                runs = sorted(runs, key=lambda run: -run.evidence)[:kept]
            tick(1)
            # The incumbent climbs on too, or more updates alone would seem a gain.
            best, failures = self.advanced(best, 10), failures + 1
            if runs and runs[0].evidence > best.evidence + _LEAST_GAIN:
                best, failures = runs[0], 0
        return best

    def _near(self, best: Sized, propose: Propose, rng: np.random.Generator) -> list[Sized]:
        proposals: list[Proposal] = []

        def recorded(segmentation: Segmentation) -> list[Proposal]:
            proposals.extend(propose(segmentation))
            return proposals

        values = self._neighbours.proposed(self._blocks.unpack(best.theta[None]), recorded, rng)
        thetas, states = self._blocks.pack(values) if values else (), self._blocks.states
        for theta, (path, _) in zip(thetas, proposals):
            counts = np.vstack(
                [np.zeros(states), np.bincount(path, minlength=states)[:, None] * theta[:, 1 : 1 + states]]
            )
            self._chain.columns(theta)[:] = self._chain.columns(best.theta)
            self._settle(theta, counts * (np.bincount(path, minlength=states) > 0))
        return list(map(Sized, thetas))

    def advanced(self, run: Sized, updates: int) -> Sized:
        """So many updates more, and then with concentrations that suit it."""
        if run.converged:
            return run
        found = climb(self._blocks, Run(run.theta), updates, 0.05, alone=False)
        if found.log_likelihood == -np.inf:
            return Sized(run.theta, found.history)
        counts, theta = self._blocks.counts(run.theta), run.theta
        states = self._blocks.states
        given = xlogy(counts, np.vstack([theta[:, 0], theta[:, 1 : 1 + states]]))[1 - self._chain.prior.has_pi :].sum()
        visits = (counts := _with_light_states_pooled(counts)).sum(0)
        is_used = visits >= min(_EMPTY, visits.max())
        evidence = found.log_likelihood - given + self._settle(theta, counts * is_used)
        evidence -= self._unknowns / 2 * np.log(np.minimum(_PRIOR_WIDTH * visits[is_used], visits.sum())).sum()
        return Sized(theta, found.history, found.log_likelihood, found.converged, 0.0, evidence, int(is_used.sum()))

    def _settle(self, theta: np.ndarray, counts: np.ndarray) -> float:
        """Set beta and the scalars to suit these counts, close the states that they never enter, and return the log
        probability of such paths in any labelling."""
        prior, own, states = self._chain.prior, self._chain.columns(theta), len(theta)
        is_used, scalars = counts.any(0), own[0, hdp.SCALARS :].copy()
        rows, sticky = counts[1 - prior.has_pi :], np.eye(1 + states, states, -1)[1 - prior.has_pi :]
        beta = np.maximum(is_used / is_used.sum(), TINY)
        for _ in range(4):
            fresh = scalars[hdp.ALPHA] * beta
            added = fresh + scalars[hdp.KAPPA] * sticky
            # The expected tables, of which a state that is entered at all has one.
            tables = np.maximum((fresh * (digamma(added + rows) - digamma(added))).sum(0), is_used)
            beta = np.maximum(tables / tables.sum(), TINY)

        def height(scalars: np.ndarray) -> float:
            alpha, gamma, kappa = scalars.tolist()
            return hdp.log_paths(prior, counts, beta, alpha, kappa) + hdp.log_tables(prior, tables, gamma)

        scalars = _highest(height, scalars, [own for own in _DIRECTIONS if prior.is_free[own != 0].all()])
        labellings = gammaln(states + 1) - gammaln((~is_used).sum() + 1)
        log_probability = height(scalars) - xlogy(tables, beta).sum() + labellings
        own[:, hdp.BETA], own[:, hdp.SCALARS :] = beta, scalars
        for probs in [theta[:, 1 : 1 + states], *[theta[:, 0]] * prior.has_pi]:
            probs[:] = np.where(is_used, probs + 1e-15, 0.0)
            probs[:] = np.maximum(probs / probs.sum(-1, keepdims=True), LEAST_TRANSITION)
        return log_probability


def _with_light_states_pooled(counts: np.ndarray) -> np.ndarray:
    """Unused states are twins, and share out a wild step that none of the others explains. One is to hold it."""
    visits = counts.sum(0)
    is_light = visits < _EMPTY
    heirs = np.eye(len(visits))[np.where(is_light, np.argmax(visits * is_light), np.arange(len(visits)))]
    return np.vstack([counts[0], heirs.T @ counts[1:]]) @ heirs if visits[is_light].sum() >= _EMPTY else counts


def _highest(height: Callable[[np.ndarray], float], point: np.ndarray, directions: list[np.ndarray]) -> np.ndarray:
    """A compass search in logs. SciPy's minimisers would take longer than the passes over the data."""
    best = height(point)
    for step, direction in itertools.product((1.0, 0.3, 0.1, 0.03), directions):
        for factor in (np.exp(step * direction), np.exp(-step * direction)):
            while (tried := height(point * factor)) > best + 1e-6:
                point, best = point * factor, tried
    return point
