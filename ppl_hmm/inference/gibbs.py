"""Blocked Gibbs: draw every path given the parameters, then the parameters given the paths."""

import itertools
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.inference.diagnostics import GOOD_R_HAT, Diagnosis, diagnose
from ppl_hmm.inference.em import Climber
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.symmetry import Symmetry, relabelled
from ppl_hmm.kernels.expect import expect
from ppl_hmm.kernels.forward import NO_PROBS
from ppl_hmm.kernels.learning import Swaps, chain_at, gibbs
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.queries.checks import check_size

MODE_GAP = 5.0  # chains also start at any optimum whose log density is within this of the best
MOST_PATH_STEPS = 10**10


class Sampled(NamedTuple):
    thetas: np.ndarray  # (chains, draws, K, columns)
    lp: np.ndarray  # (chains, draws)
    diagnosis: Diagnosis
    thin: int
    modes: int


class Gibbs:
    def __init__(self, problem: Problem, chains: int, rng: np.random.Generator, bar: Any) -> None:
        self._problem, self._bar = problem, bar
        self._priors, self._log_constant = problem.priors("draw")
        self._evidence = problem.evidence_under(self._priors)
        self._nanoseconds = 2000 + _path_steps(problem) * problem.nanoseconds_a_step + 40 * problem.free.size
        self._plan = problem.steps.plan(problem.states, in_order=True, weighted=True)
        self._symmetry = Symmetry.of(problem.resolved, problem.evidence.labels)

        optima = Climber(problem, problem.priors("map").counts, 1000).optima(None, rng)
        if optima[0].log_likelihood == -np.inf:
            problem.bound_at(optima[0].theta).refuse_impossible()
        modes = [run.theta for run in optima if run.history[-1] > optima[0].history[-1] - MODE_GAP][:chains]
        self._thetas, self._modes = [modes[chain % len(modes)].copy() for chain in range(chains)], len(modes)
        self._rngs, self._relax = rng.spawn(chains), 0.0
        self._swaps = Swaps(self._near_symmetries(modes[0]), problem.free, 0.5)

    def _near_symmetries(self, theta: np.ndarray) -> np.ndarray:
        """Pairs of states that differ, but whose free parameters can be exchanged and stay valid."""
        states, free = self._problem.states, self._problem.free
        # A row's free probabilities must keep their total, which is what its fixed ones leave.
        totals = [(theta * free)[:, 1 : 1 + states].sum(1).round(12)]
        if "B" in self._problem.model.parameters:
            totals.append((theta * free)[:, 1 + states :].sum(1).round(12))
        possible = Symmetry([free[:, 0], free[:, 1 + states :], *totals], [free[:, 1 : 1 + states].astype(float)])
        homes = {state: members[0] for members in self._symmetry.classes for state in members}
        pairs = [pair for members in possible.classes for pair in itertools.combinations(members, 2)]
        return np.array([(a, b) for a, b in pairs if homes[a] != homes[b]], np.int64).reshape(-1, 2)

    def _advance(self, draws: int, thin: int, power: float = 1.0) -> tuple[np.ndarray, np.ndarray, int]:
        """Move every chain on. Return its draws, their log densities, and the number of swaps accepted."""
        chains, relax = len(self._thetas), self._relax
        thetas, lp, swapped = np.empty((chains, draws, *self._thetas[0].shape)), np.empty((chains, draws)), [0] * chains
        block, stop = max(1, int(5e7 / (self._nanoseconds * thin))), threading.Event()  # short, so that Ctrl-C is heard

        def run(chain: int) -> None:
            try:
                for first in range(0, draws, block):
                    if stop.is_set():
                        return
                    kept = slice(first, first + block)
                    swapped[chain] += gibbs(
                        self._evidence, self._priors, self._plan, self._swaps, self._thetas[chain],
                        self._rngs[chain], thin, power, relax, thetas[chain, kept], lp[chain, kept],
                    )  # fmt: skip
                    self._bar.update(len(lp[chain, kept]) * thin)
            except BaseException:
                stop.set()
                raise

        try:
            in_parallel(run, chains)
        finally:
            stop.set()
        return thetas, lp + self._log_constant, sum(swapped)

    def _expect(self, sweeps: int) -> None:
        self._bar.total = self._bar.n + len(self._thetas) * sweeps

    def _aligned(self, thetas: np.ndarray, lp: np.ndarray) -> tuple[np.ndarray, Diagnosis]:
        model = self._problem.model
        flat = relabelled(model, self._symmetry, thetas.reshape(-1, *thetas.shape[2:]), int(lp.argmax()))
        aligned = flat.reshape(thetas.shape)
        return aligned, diagnose(model.unpack(aligned))

    def sample(self, draws: int, warmup: int, thin: int | None, relabel: bool) -> Sampled:
        """Unless `thin` is given, run as many sweeps for each draw as the chains need, within a budget."""
        check_size("The posterior", (len(self._thetas), max(draws, warmup), self._thetas[0].size))
        self._expect(2 + warmup + draws * (thin or 1))
        self._advance(2, 1, power=0.25)  # scatter the starts about twice as widely as the posterior
        self._advance(warmup // 10, 1)
        self._relax = 0.8
        thetas, lp, swapped = self._advance(warmup - warmup // 10, 1)
        if warmup >= 100 and not swapped:
            self._swaps = self._swaps._replace(rate=0.05)
        most = thin or int(np.clip(5e6 / self._nanoseconds, 8, 256))
        if thin is None:
            settled = slice(warmup // 4, None)
            ess = self._aligned(thetas[:, settled], lp[:, settled])[1].ess if warmup >= 40 else np.inf
            needed = (
                lp[:, settled].size / ess
            )  # sweeps for an independent draw, which is worth having if they are cheap
            thin = int(np.clip(math.ceil(min(needed, max(0.4 * needed, 1e5 / self._nanoseconds))), 1, most // 4))
        self._expect(draws * thin)
        thetas, lp, _ = self._advance(draws, thin)
        while True:
            aligned, diagnosis = self._aligned(thetas, lp)
            is_enough = diagnosis.ess >= lp.size / 5 and (diagnosis.r_hat < GOOD_R_HAT - 0.001 or lp.size < 4000)
            if is_enough or 2 * thin > most or draws < 8:
                return Sampled(aligned if relabel else thetas, lp, diagnosis, thin, self._modes)
            # Run as far again and keep every other draw: twice the thinning, with nothing wasted.
            self._expect(draws * thin)
            more = self._advance(draws, thin)[:2]
            thetas, lp = (np.concatenate(parts, 1)[:, 1::2].copy() for parts in zip((thetas, lp), more))
            thin *= 2

    def idle_states(self, thetas: np.ndarray) -> int:
        """How many states typically hold under one in a hundred steps, or under two steps."""
        problem, idle = self._problem, []
        for theta in thetas[:, -1]:
            chain, plan = (
                chain_at(problem.evidence, theta.copy(), False),
                problem.steps.plan(problem.states, weighted=True),
            )
            visits = expect(chain, plan, NO_PROBS, 1 + problem.states).counts.sum(0)[: problem.states]
            idle.append((visits < max(2, min(10, visits.sum() / 100))).sum())
        return int(np.median(idle) + 0.5)


def _path_steps(problem: Problem) -> float:
    """A sequence of weight w needs w paths: one path counted w times would be a different model."""
    steps = problem.steps
    if steps.weights is None:
        return len(steps.values)
    if (steps.weights != np.round(steps.weights)).any():
        raise FractionalWeights(
            "weights: Gibbs draws a path for each copy of a sequence, so they must be whole numbers. Round them."
        )
    if (total := float(steps.weights @ steps.lengths)) > MOST_PATH_STEPS:
        raise ValueError(
            f"weights: they make {total:.3g} steps in all, past the limit of {MOST_PATH_STEPS:.0e}. Scale them down."
        )
    return total


class FractionalWeights(ValueError):
    """Weights that are not whole numbers, which Gibbs cannot honour."""
