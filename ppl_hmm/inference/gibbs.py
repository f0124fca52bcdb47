"""Blocked Gibbs: draw every path given the parameters, then each block of the parameters given the paths."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.blocks import Blocks
from ppl_hmm.inference.diagnostics import GOOD_R_HAT, Diagnosis, diagnose, explain
from ppl_hmm.inference.em import EM
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.modes import Request
from ppl_hmm.inference.multistart import RACE_TOL, rivals, unlike
from ppl_hmm.inference.open_passes import OpenPasses
from ppl_hmm.inference.output import Drawn, Labelling, Ordered
from ppl_hmm.inference.problem import NoClosedForm, Problem
from ppl_hmm.inference.relabel import Symmetry
from ppl_hmm.inference.starts import modes_of
from ppl_hmm.kernels.conjugate import Passes
from ppl_hmm.kernels.learning import Swaps, compiled_gibbs, gibbs
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.parameters import Params
from ppl_hmm.progress import progress_bar

MOST_PATH_STEPS = 10**10


class _Sweeps(NamedTuple):
    """What every chain is to do next."""

    swaps: Swaps
    draws: int
    thin: int
    power: float
    relax: float
    nanoseconds: float  # of a sweep


def _run(
    blocks: Blocks, sweeps: _Sweeps, chain: tuple[np.ndarray, Any], goes_on: Callable[[int], bool] | None
) -> tuple[Any, ...]:
    """Return the chain, its draws, their log densities and the swaps accepted. `goes_on` hears of the sweeps."""
    (theta, rng), (swaps, draws, thin, power, relax, nanoseconds), swapped = chain, sweeps, 0
    thetas, lp, is_here = (
        np.empty((draws, *theta.shape)),
        np.empty(draws),
        blocks.data is blocks or isinstance(blocks.data, Passes | OpenPasses),
    )
    loop = compiled_gibbs if isinstance(blocks.data, Passes) and nanoseconds < 2e7 else gibbs
    size = max(1, int(5e7 / (nanoseconds * thin))) if is_here else 1  # short, so that Ctrl-C is heard
    for first in range(0, draws, size):
        kept = slice(first, first + size)
        swapped += loop(blocks.data, blocks.learner, swaps, theta, rng, thin, power, relax, thetas[kept], lp[kept])
        if goes_on and not goes_on(len(lp[kept]) * thin):
            break
    return chain, thetas, lp, swapped


class Gibbs:
    """A `Sampler`. Its results are in the sites of `shown`, which may be a program that is this HMM."""

    _bar: Any
    _chains: list[tuple[np.ndarray, np.random.Generator]]

    def __init__(
        self,
        shown: Problem,
        problem: HMMProblem,
        init: Params | None,
        rng: np.random.Generator,
        executor: Executor | None,
    ) -> None:
        self._shown, self.problem, self._rng, self._executor = shown, problem, rng, executor
        steps, self._starts = path_steps(problem), self._find_modes(init and shown.to_hmm(init))
        self._blocks = blocks = problem.blocks
        self._copies = Copies(blocks, executor)
        self._nanoseconds = (
            2000 + blocks.nanoseconds_a_pass + steps * blocks.nanoseconds_a_step + 40 * self._starts[0].size
        )
        self._swaps = Swaps(np.zeros((0, 2), np.int64), np.zeros((0, 0), bool), 0.5)
        if not blocks.numerical and init is None:
            self._swaps = self._swaps._replace(pairs=self._near_symmetries(), free=blocks.free)

    @property
    def modes(self) -> int:
        return len(self._starts)

    def _find_modes(self, init: Params | None) -> np.ndarray:
        problem, rng = self.problem, self._rng
        if problem.blocks.numerical:
            points = np.array([mode.mean for mode in modes_of(problem, init, rng, self._executor)])
            problem.blocks.stepper.tune(points[0])
            return problem.blocks.pack(problem.values_at(points))
        em = EM(at_mode := problem.for_use("map"), 1000, self._executor)
        optima = (
            em.optima(None, rng).runs if init is None else [em.advance(em.start_at(init, lambda: rng), 30, RACE_TOL)]
        )
        if optima[0].log_likelihood == -np.inf:
            problem.refuse_impossible(at_mode.blocks.unpack(optima[0].theta[None]))
        if len(optima := rivals(optima, None)) > 1:
            optima = unlike(optima, at_mode.blocks.unpack(np.array([run.theta for run in optima])), any_order=True)
        return np.array([run.theta for run in optima])

    def _near_symmetries(self) -> np.ndarray:
        """Pairs of states that differ, but whose free parameters can be exchanged and stay valid."""
        model, states, free = self.problem.model, self._blocks.states, self._blocks.free
        if model.initial.is_stationary and np.any(getattr(model.parameters.get("A"), "values", None) != None):  # noqa: E711
            return np.zeros((0, 2), np.int64)
        # A row's free probabilities must keep their total, which is what its fixed ones leave.
        rows = [
            p for p in model.parameters.values() if p.support == "simplex" and p.dims[:1] == ("state",) and p.dims[1:]
        ]
        totals = [np.nansum(p.values, -1).round(12) for p in rows if p.values is not None and not p.is_fixed]
        possible = Symmetry([free[:, 0], free[:, 1 + states :], *totals], [free[:, 1 : 1 + states].astype(float)])
        homes = {state: members[0] for members in self.problem.relabeller.symmetry.classes for state in members}
        pairs = [pair for members in possible.classes for pair in itertools.combinations(members, 2)]
        return np.array([(a, b) for a, b in pairs if homes[a] != homes[b]], np.int64).reshape(-1, 2)

    def _advance(self, draws: int, thin: int, power: float = 1.0) -> tuple[np.ndarray, np.ndarray, int]:
        """Move every chain on. Return its draws, their log densities, and the number of swaps accepted."""
        sweeps, stop = _Sweeps(self._swaps, draws, thin, power, self._relax, self._nanoseconds), threading.Event()

        def goes_on(done: int) -> bool:
            self._bar.update(done)
            return not stop.is_set()

        def run_here(blocks: Blocks, chain: tuple[np.ndarray, Any]) -> tuple[Any, ...]:
            try:
                return _run(blocks, sweeps, chain, goes_on)
            except BaseException:
                stop.set()
                raise

        try:
            if self._executor:
                found = self._copies.each(_run, [(sweeps, chain, None) for chain in self._chains])
            else:
                found = self._copies.each(
                    run_here, [(chain,) for chain in self._chains], threads=self._blocks.is_compiled
                )
        finally:
            stop.set()
        chains, thetas, lp, swapped = zip(*found)
        self._chains = list(chains)
        self._bar.update(len(chains) * draws * thin if self._executor else 0)
        return np.array(thetas), np.array(lp) + self._blocks.log_constant, sum(swapped)

    def _expect(self, sweeps: int) -> None:
        self._bar.total = self._bar.n + len(self._chains) * sweeps

    def _values(self, thetas: np.ndarray) -> Values:
        return self._blocks.unpack(thetas.reshape(-1, *thetas.shape[2:]))

    def _aligned(
        self, thetas: np.ndarray, lp: np.ndarray, labelling: Labelling = "aligned"
    ) -> tuple[Ordered, Diagnosis]:
        found = self.problem.relabeller.in_order(self._values(thetas), int(lp.argmax()), labelling)
        return found, diagnose(
            {name: value.reshape(*lp.shape, *value.shape[1:]) for name, value in found.values.items()}
        )

    def sample(self, starts: Sequence[int], request: Request) -> Drawn:
        generators = enumerate(self._rng.spawn(request.chains))
        self._chains = [(self._starts[starts[chain % len(starts)]].copy(), own) for chain, own in generators]
        with progress_bar("Gibbs", " sweeps") as self._bar:
            thetas, lp, thin, aligned, diagnosis = self._sampled(request)
        drawn = self._drawn(thetas, lp, aligned, request.labelling)
        drawn.record["thin"] = thin
        if not diagnosis.is_good:
            drawn.record.setdefault("warning", self._trouble(drawn, thetas, diagnosis, thin, len(starts)))
        return drawn

    def _drawn(self, thetas: np.ndarray, lp: np.ndarray, aligned: Ordered, labelling: Labelling) -> Drawn:
        values = self._shown.from_hmm(self._values(thetas) if labelling == "raw" else aligned.values)
        record = {"modes": 1, "ordered_by": aligned.by}
        return Drawn(values, {"lp": lp}, {}, record, partial(self._points, aligned.values, lp.size))

    def _trouble(self, drawn: Drawn, thetas: np.ndarray, diagnosis: Diagnosis, thin: int, modes: int) -> str:
        lp, slow = drawn.stats["lp"], f"run more sweeps for each draw, such as thin={4 * thin}"
        named = self._shown.variables(drawn.values, len(lp), {})
        return explain(diagnosis, named, lp, modes, self._idle_states(thetas[:, -1]), slow)

    def _points(self, values: Values, count: int) -> np.ndarray:
        return np.array(
            [self.problem.density.coordinates(self.problem.sites_of(values, draw)) for draw in range(count)]
        )

    def _sampled(self, request: Request) -> tuple[np.ndarray, np.ndarray, int, Ordered, Diagnosis]:
        """Unless `thin` is given, run as many sweeps for each draw as the chains need, within a budget."""
        _, draws, warmup, thin, labelling = request
        self._relax, self._swaps = 0.0, self._swaps._replace(rate=0.5)
        check_size("The posterior", (len(self._chains), max(draws, warmup), self._chains[0][0].size))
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
            # The sweeps for an independent draw, which is worth having if they are cheap.
            needed = lp[:, settled].size / ess
            thin = int(np.clip(round(min(needed, max(0.4 * needed + 0.5, 1e5 / self._nanoseconds))), 1, most // 4))
        # What already mixes well is only mirrored by strong overrelaxation, and comes back at every other sweep.
        self._relax = 0.8 if thin > 2 else 0.4
        self._expect(draws * thin)
        thetas, lp, _ = self._advance(draws, thin)
        while True:
            aligned, diagnosis = self._aligned(thetas, lp, "aligned" if labelling == "raw" else labelling)
            is_enough = diagnosis.ess >= lp.size / 5 and (diagnosis.r_hat < GOOD_R_HAT - 0.001 or lp.size < 4000)
            if is_enough or 2 * thin > most or draws < 8:
                return thetas, lp, thin, aligned, diagnosis
            # Run as far again and keep every other draw: twice the thinning, with nothing wasted.
            self._expect(draws * thin)
            more = self._advance(draws, thin)[:2]
            thetas, lp = (np.concatenate(parts, 1)[:, 1::2].copy() for parts in zip((thetas, lp), more))
            thin *= 2

    def _idle_states(self, thetas: np.ndarray) -> int:
        """How many states typically hold under one in a hundred steps, or under two steps."""
        if self._blocks.numerical or self.problem.layout.moving:
            return 0
        each = map(self._blocks.visits, thetas)
        return int(np.median([(visits < max(2, min(10, visits.sum() / 100))).sum() for visits in each]) + 0.5)


def path_steps(problem: HMMProblem) -> float:
    """A sequence of weight w needs w paths: one path counted w times would be a different model."""
    steps = problem.source.steps
    if steps.weights is None:
        return len(steps.values)
    if (steps.weights != np.round(steps.weights)).any():
        raise NoClosedForm(
            "weights: Gibbs draws a path for each copy of a sequence, so they must be whole numbers. Round them."
        )
    if (total := float(steps.weights @ steps.lengths)) > MOST_PATH_STEPS:
        raise ValueError(
            f"weights: they make {total:.3g} steps in all, past the limit of {MOST_PATH_STEPS:.0e}. Scale them down."
        )
    return total
