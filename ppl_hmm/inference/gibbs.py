"""Blocked Gibbs: draw every path given the parameters, then the parameters given the paths."""

import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.inference.diagnostics import GOOD_R_HAT, Diagnosis, diagnose
from ppl_hmm.inference.em import MODE_GAP, Climber
from ppl_hmm.inference.executors import each_of
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.symmetry import Symmetry, relabelled
from ppl_hmm.kernels.learning import Passes, Priors, Swaps, compiled_gibbs, gibbs
from ppl_hmm.queries.checks import check_size

MOST_PATH_STEPS = 10**10


class Sampled(NamedTuple):
    thetas: np.ndarray  # (chains, draws, K, columns)
    lp: np.ndarray  # (chains, draws)
    diagnosis: Diagnosis
    thin: int
    modes: int


class _Sweeps(NamedTuple):
    """What every chain is to do next."""

    passes: Passes
    priors: Priors
    swaps: Swaps
    draws: int
    thin: int
    power: float
    relax: float
    nanoseconds: float  # of a sweep

    def run(self, goes_on: Callable[[int], bool] | None, chain: tuple[np.ndarray, Any]) -> tuple[Any, ...]:
        """Return the chain, its draws, their log densities and the swaps accepted. `goes_on` hears of the sweeps."""
        (theta, rng), swapped = chain, 0
        thetas, lp = np.empty((self.draws, *theta.shape)), np.empty(self.draws)
        loop = compiled_gibbs if isinstance(self.passes, Passes) and self.nanoseconds < 2e7 else gibbs
        # Short, so that Ctrl-C is heard.
        block = max(1, int(5e7 / (self.nanoseconds * self.thin))) if isinstance(self.passes, Passes) else 1
        for first in range(0, self.draws, block):
            kept = slice(first, first + block)
            swapped += loop(
                self.passes,
                self.priors,
                self.swaps,
                theta,
                rng,
                self.thin,
                self.power,
                self.relax,
                thetas[kept],
                lp[kept],
            )
            if goes_on and not goes_on(len(lp[kept]) * self.thin):
                break
        return chain, thetas, lp, swapped


class Gibbs:
    def __init__(
        self, problem: Problem, chains: int, rng: np.random.Generator, bar: Any, executor: Executor | None
    ) -> None:
        self._problem, self._bar, self._executor = problem, bar, executor
        self._priors, self._log_constant = problem.priors("draw")
        self._passes = problem.passes(problem.blur_under(self._priors))
        self._nanoseconds = 2000 + _path_steps(problem) * problem.nanoseconds_a_step + 40 * problem.free.size
        self._symmetry = Symmetry.of(problem.resolved, problem.evidence.labels)

        optima = Climber(problem, problem.priors("map").counts, 1000, executor).optima(None, rng)
        if optima[0].log_likelihood == -np.inf:
            problem.refuse_impossible(optima[0].theta)
        modes = [run.theta for run in optima if run.history[-1] > optima[0].history[-1] - MODE_GAP][:chains]
        self._chains = [(modes[chain % len(modes)].copy(), own) for chain, own in enumerate(rng.spawn(chains))]
        self._modes, self._relax = len(modes), 0.0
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
        sweeps = _Sweeps(self._passes, self._priors, self._swaps, draws, thin, power, self._relax, self._nanoseconds)
        stop = threading.Event()

        def goes_on(done: int) -> bool:
            self._bar.update(done)
            return not stop.is_set()

        def run_here(chain: tuple[np.ndarray, Any]) -> tuple[Any, ...]:
            try:
                return sweeps.run(goes_on, chain)
            except BaseException:
                stop.set()
                raise

        try:
            run = partial(sweeps.run, None) if self._executor else run_here
            chains, thetas, lp, swapped = zip(*each_of(run, self._chains, self._executor))
        finally:
            stop.set()
        self._chains = list(chains)
        self._bar.update(len(chains) * draws * thin if self._executor else 0)
        return np.array(thetas), np.array(lp) + self._log_constant, sum(swapped)

    def _expect(self, sweeps: int) -> None:
        self._bar.total = self._bar.n + len(self._chains) * sweeps

    def _aligned(self, thetas: np.ndarray, lp: np.ndarray) -> tuple[np.ndarray, Diagnosis]:
        model = self._problem.model
        flat = relabelled(model, self._symmetry, thetas.reshape(-1, *thetas.shape[2:]), int(lp.argmax()))
        aligned = flat.reshape(thetas.shape)
        return aligned, diagnose(model.unpack(aligned))

    def sample(self, draws: int, warmup: int, thin: int | None, relabel: bool) -> Sampled:
        """Unless `thin` is given, run as many sweeps for each draw as the chains need, within a budget."""
        check_size("The posterior", (len(self._chains), max(draws, warmup), self._problem.free.size))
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
        states, idle = self._problem.states, []
        for theta in thetas[:, -1]:
            visits = self._passes.expected(theta.copy(), True)[1][: 1 + states, :states].sum(0)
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
