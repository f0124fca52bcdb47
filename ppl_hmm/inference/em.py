"""EM (Baum-Welch), as an optimiser for the multistart, and its acceleration by SQUAREM."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.blocks import Blocks
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.guesses import Neighbours, fresh_guesses
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.multistart import RACE_TOL, Optima, best_optima, distinct, escaped, may_rival, race, rank
from ppl_hmm.inference.split_merge import Proposal, Segmentation
from ppl_hmm.inference.tracks import Track
from ppl_hmm.kernels.conjugate import Passes, Statistics
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.kernels.learning import baum_welch, compiled_baum_welch
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.parameters import Params
from ppl_hmm.progress import tick

_STRIDE = 5  # updates between the points that are extrapolated
_ESCAPES = 7  # starts near the best optimum, in each round
_DEAR = 5e5  # nanoseconds of a pass, past which the races are leaner
_MOST_A_CALL = 10_000  # updates
_MOST_HALVINGS = 16


@dataclass
class Run:
    """One start, as far as it has climbed."""

    theta: np.ndarray
    history: list[float] = field(default_factory=list)
    log_likelihood: float = -np.inf
    converged: bool = False
    collapsed: float = 0.0  # the weight of a state whose variance collapsed


class _Counted(NamedTuple):
    """Data whose passes show as progress."""

    data: Any

    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics:
        tick()
        return self.data.expected(theta, with_statistics)


class _Backtracking:
    """Data and their learner, where a Newton step may overshoot: it is halved until the objective does not fall."""

    def __init__(self, data: Any, learner: Any) -> None:
        self._data, self._learner = data, learner
        self._ahead: Statistics | None = None  # the pass that judged the last step

    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics:
        return self._ahead or self._data.expected(theta, with_statistics)

    def objective(self, theta: np.ndarray, log_likelihood: float) -> float:
        self._height = self._learner.objective(theta, log_likelihood)
        return self._height

    def step(self, sums: np.ndarray, theta: np.ndarray, rng: Random, relax: float) -> float:
        before, collapsed = theta.copy(), self._learner.step(sums, theta, rng, relax)
        whole = theta.copy()
        # If no part of it gains, the start lay outside a prior's floor, and the whole step is what mends that.
        for share in (*0.5 ** np.arange(_MOST_HALVINGS), 1.0):
            theta[:] = whole if share == 1 else before + share * (whole - before)
            self._ahead = self._data.expected(theta, True)
            if self._learner.objective(theta, self._ahead[0]) >= self._height - 1e-13 * abs(self._height):
                break
        return collapsed


def climb(blocks: Blocks, run: Run, updates: int, tol: float, alone: bool = True) -> Run:
    """Until it has had so many `updates` in all. A run that is `alone` has all the cores for each."""
    is_linked = any(blocks.model.links[name].argument.support != "real" for name in blocks.model.formulas)
    may_overshoot = is_linked and not blocks.numerical
    is_compiled = isinstance(blocks.data, Passes) and not (
        may_overshoot or (alone and len(blocks.data.plan.groups) > 1)
    )
    data: Any = blocks.data if is_compiled or (blocks.is_compiled and not alone) else _Counted(blocks.data)
    data, learner = (_Backtracking(data, blocks.learner),) * 2 if may_overshoot else (data, blocks.learner)
    seconds = 1e-9 * (blocks.steps + 1) * blocks.nanoseconds_a_step
    most = min(int(0.3 / seconds) + 50, _MOST_A_CALL) if is_compiled else _MOST_A_CALL  # so that progress shows
    while True:
        done = max(len(run.history) - 1, 0)
        history = np.empty(min(max(updates - done, 0), most) + 1)
        result = (compiled_baum_welch if is_compiled else baum_welch)(data, learner, run.theta, tol, history)
        run.history[done:] = history[: result.updates + 1].tolist()
        run.log_likelihood, run.converged = result.log_likelihood, result.converged
        run.collapsed = max(run.collapsed, result.collapsed)
        tick(result.updates * (is_compiled and alone))
        if result.updates < most or run.converged:
            return run


class EM:
    def __init__(self, problem: HMMProblem, max_iter: int, executor: Executor | None = None) -> None:
        self._problem, self._blocks, self._max_iter, self._executor = problem, problem.blocks, max_iter, executor
        self.worst_collapse = 0.0

    def _race_on(self, track: HMMProblem) -> None:
        self._track, self._neighbours = Copies(track.blocks, self._executor), Neighbours(track)
        self._is_dear = track.steps() * track.blocks.nanoseconds_a_step + track.blocks.nanoseconds_a_pass > _DEAR
        self._is_settled = False

    @property
    def patience(self) -> int:
        return min(2 + self._blocks.states, (1 if self._is_settled else 4) if self._is_dear else 8)

    def rounds(self, count: int, is_near: bool) -> list[tuple[int, int]]:
        if is_near:
            return [(3, 3), (8, 2), (20, 1), (45, 1)] if self._is_dear else [(8, 4), (20, 3), (45, 2), (305, 2)]
        schedule, least = ((4, 12, 45), 2) if self._is_dear else ((8, 20, 45, 105, 305), 3)
        return [(updates, max(least, count >> n)) for n, updates in enumerate(schedule, 1)]

    def starts(self, count: int, rng: np.random.Generator) -> list[Run]:
        return list(map(Run, self._blocks.pack(fresh_guesses(self._problem, count, rng))))

    def start_at(self, init: Params, rng: Callable[[], np.random.Generator]) -> Run:
        """Whatever `init` leaves out is guessed."""
        problem = self._problem
        given = problem.checked(init) | problem.model.fixed_values
        given = given if len(given) == len(problem.model.parameters) else fresh_guesses(problem, 1, rng()) | given
        return Run(self._blocks.pack(problem.with_fixed(given))[0])

    def near(self, best: Run, failures: int, rng: np.random.Generator) -> list[Run]:
        def propose(segmentation: Segmentation) -> list[Proposal]:
            self._is_settled = segmentation.is_settled
            return segmentation.proposals(_ESCAPES, failures)

        values = self._neighbours.proposed(self._blocks.unpack(best.theta[None]), propose, rng)
        return list(map(Run, self._blocks.pack(values))) if values else []

    def advanced(self, runs: list[Run], updates: int) -> list[Run]:
        tol = 0.05 if self._is_dear else RACE_TOL
        tasks = [(run, min(updates, self._max_iter) * (not run.collapsed), tol, False) for run in runs]
        runs = self._track.each(climb, tasks, threads=self._blocks.is_compiled)
        self.worst_collapse = max([self.worst_collapse, *(run.collapsed for run in runs)])
        tick(len(runs))
        return runs

    def optima(self, restarts: int | None, rng: np.random.Generator) -> Optima[Run]:
        """Long data are raced on a sample, and escape on a smaller one with the stretches that it explains worst."""
        blocks, track = self._blocks, Track(self._problem, rng)
        cost = blocks.nanoseconds_a_step + blocks.nanoseconds_a_pass / 1000
        count = restarts or min(int(np.clip(1600 / cost, 8, 48)), 2**25 // blocks.free.size + 1)
        check_size("The starts", (4, count, blocks.free.size))  # they are made through a few copies
        self._race_on(track.problem)
        found = best_optima(self, count, rng, escapes=not track.is_sample)
        if not track.is_sample:
            return found
        finalists, times = distinct(found.runs)[:3], found.times_found
        if count > 1 and finalists[0].log_likelihood > -np.inf:
            track.turn_to_worst(blocks.unpack(finalists[0].theta[None]))
            self._race_on(track.problem)
            again = Optima(race(self, [Run(finalists[0].theta.copy())]), 0)
            better = escaped(self, again, rng, is_plain=False)
            finalists, times = [better.runs[0], *finalists], min(times, better.times_found or times)
        return Optima(self._final([Run(run.theta) for run in finalists]), times)

    def _final(self, runs: list[Run]) -> list[Run]:
        """A sample's best optima, on all the data. Passes are dear, so those that cannot catch up are dropped."""
        for updates in (2, 4, 14):
            best, *others = sorted([self.advance(run, updates, RACE_TOL) for run in runs], key=rank)
            runs = [best, *(run for run in others if may_rival(run, best.history[-1]))]
            if len(runs) == 1:
                break
        return distinct(runs)

    def advance(self, run: Run, updates: int, tol: float) -> Run:
        """So many updates more, on all the data."""
        climb(self._blocks, run, min(max(len(run.history) - 1, 0) + updates, self._max_iter), tol)
        self.worst_collapse = max(self.worst_collapse, run.collapsed)
        return run

    def finish(self, run: Run, tol: float) -> Run:
        """Climb to the top, on all the data. With `tol=0` every update is plain EM."""
        self.advance(run, 30 if tol else self._max_iter, tol)
        reach = 4.0
        while tol and not run.converged and run.history[-1] > -np.inf and len(run.history) <= self._max_iter:
            reach = self._leap(run, tol, reach)
        if run.log_likelihood == -np.inf:
            self._problem.refuse_impossible(self._blocks.unpack(run.theta[None]))
        return run

    def _leap(self, run: Run, tol: float, reach: float) -> float:
        """Take two strides and extrapolate them, if that gains. Return how far the next leap may reach."""
        points = [run.theta.copy(), *(self.advance(run, _STRIDE, tol).theta.copy() for _ in range(2))]
        first, bend = points[1] - points[0], points[2] - 2 * points[1] + points[0]
        units = np.maximum(np.ptp(points[2], axis=0), 1e-3 * np.abs(points[2]).max(0)) + 1e-300
        length = min(reach, float(np.linalg.norm(first / units) / (np.linalg.norm(bend / units) + 1e-300)))
        room = self._max_iter + 1 - len(run.history)
        if run.converged or run.collapsed or room < _STRIDE or length <= 1:
            return reach
        if (values := self._valid(points[0] + 2 * length * first + length**2 * bend, points[2])) is not None:
            trial = climb(self._blocks, Run(self._blocks.pack(values)[0]), _STRIDE, 0.0)
            if not trial.collapsed and len(trial.history) > 1 and trial.history[-1] > run.history[-1]:
                run.history += [value for value in trial.history[1:] if value > run.history[-1]]
                run.theta, run.log_likelihood = trial.theta, trial.log_likelihood
                return reach * 4 if length == reach else reach
        return max(length / 4, 2.0)

    @np.errstate(invalid="ignore")
    def _valid(self, theta: np.ndarray, near: np.ndarray) -> Values | None:
        """An extrapolated theta, kept inside its support by the valid one `near` it; or None if that cannot be done."""
        values, valid = self._blocks.unpack(theta[None]), self._blocks.unpack(near[None])
        for name, site in self._blocks.model.parameters.items():
            if site.support == "covariance" and np.linalg.eigvalsh(values[name]).min() <= 0:
                return None
            if site.support in ("simplex", "unit", "positive", "nonnegative"):
                most = 1 - (1 - valid[name]) / 10 if site.support == "unit" else np.inf
                values[name] = np.fmin(np.fmax(values[name], valid[name] / 10), most)
        return self._problem.with_fixed(values)
