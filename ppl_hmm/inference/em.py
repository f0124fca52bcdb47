"""EM (Baum-Welch), as an optimiser for the multistart, and its acceleration by SQUAREM."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.blocks import Blocks
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.multistart import MODE_GAP, RACE_TOL, best_optima, rank
from ppl_hmm.kernels.conjugate import Passes
from ppl_hmm.kernels.learning import baum_welch, compiled_baum_welch
from ppl_hmm.model.arrays import Values

_STRIDE = 5  # updates between the points that are extrapolated
_RACE_STEPS = 50_000  # longer data are raced on a sample
_MOST_A_CALL = 10_000  # updates


@dataclass
class Run:
    """One start, as far as it has climbed."""

    theta: np.ndarray
    history: list[float] = field(default_factory=list)
    log_likelihood: float = -np.inf
    converged: bool = False
    collapsed: float = 0.0  # the weight of a state whose variance collapsed

    @property
    def reach(self) -> float:
        """The most that it is likely to gain yet."""
        return 50 * (self.history[-1] - self.history[-2:][0])


def climb(blocks: Blocks, run: Run, updates: int, tol: float, alone: bool = True) -> Run:
    """Until it has had so many `updates` in all. A run that is `alone` has all the cores for each."""
    is_compiled = isinstance(blocks.data, Passes) and not (alone and len(blocks.data.plan.groups) > 1)
    while True:
        done = max(len(run.history) - 1, 0)
        history = np.empty(min(max(updates - done, 0), _MOST_A_CALL) + 1)
        result = (compiled_baum_welch if is_compiled else baum_welch)(
            blocks.data, blocks.learner, run.theta, tol, history
        )
        run.history[done:] = history[: result.updates + 1].tolist()
        run.log_likelihood, run.converged = result.log_likelihood, result.converged
        run.collapsed = max(run.collapsed, result.collapsed)
        if result.updates < _MOST_A_CALL or run.converged:
            return run


class EM:
    rounds = ((8, 1 / 2), (20, 1 / 4), (45, 1 / 8), (105, 1 / 16), (305, 1 / 16))

    def __init__(self, problem: HMMProblem, max_iter: int, executor: Executor | None = None) -> None:
        self._problem, self._blocks, self._max_iter, self._executor = problem, problem.blocks, max_iter, executor
        self._track = Copies(self._blocks, executor)
        self.worst_collapse = 0.0

    def starts(self, count: int, rng: np.random.Generator) -> list[Run]:
        return list(map(Run, self._blocks.pack(self._problem.guesses(count, rng))))

    def near(self, best: Run, count: int, rng: np.random.Generator) -> list[Run]:
        """Its small probabilities revived, and one state moved elsewhere or onto another, so as to split that one."""
        blocks, states = self._blocks, self._blocks.states
        if count < 8 or states == 1:
            return []
        fresh = blocks.pack(others := self._problem.guesses(count := min(count, 4 * states), rng))
        thetas, every = np.repeat(best.theta[None], count, 0), np.arange(count)
        moved, source = every % states, rng.integers(states, size=count)
        share, source[0] = np.where(every // states % 2, 0.2, 1.0) * (every > 0), moved[0]
        emissions, A = thetas[..., 1 + states :], thetas[..., 1 : 1 + states]
        new, old = fresh[every, moved, 1 + states :], emissions[every, source]
        emissions[every, moved] = share[:, None] * new + (1 - share[:, None]) * old
        split, is_new = (share < 1) & (source != moved), share == 1
        A[split, moved[split]] = A[split, source[split]]
        A[split, :, moved[split]] = A[split, :, source[split]] = A[split, :, source[split]] / 2
        A[is_new, moved[is_new]] = fresh[is_new, moved[is_new], 1 : 1 + states]
        values, sites = blocks.unpack(thetas), blocks.model.parameters
        for name in (name for name, site in sites.items() if site.support in ("simplex", "unit", "nonnegative")):
            values[name] = others[name] if name == "pi" else 0.98 * values[name] + 0.02 * others[name]
        return list(map(Run, blocks.pack(self._problem.with_fixed(values))))

    def advanced(self, runs: list[Run], updates: int) -> list[Run]:
        tasks = [(run, min(updates, self._max_iter) * (not run.collapsed), RACE_TOL, False) for run in runs]
        runs = self._track.each(climb, tasks, threads=self._blocks.is_compiled)
        self.worst_collapse = max([self.worst_collapse, *(run.collapsed for run in runs)])
        return runs

    def optima(self, restarts: int | None, rng: np.random.Generator) -> list[Run]:
        """The best few, best first. Long data are raced on a sample."""
        blocks, (track, is_sample) = self._blocks, self._problem.track(_RACE_STEPS, rng)
        cost = blocks.nanoseconds_a_step + blocks.nanoseconds_a_pass / 1000
        count = restarts or min(int(np.clip(6400 / cost, 8, 64)), 2**25 // blocks.free.size + 1)
        check_size("The starts", (4, count, blocks.free.size))  # they are made through a few copies
        self._track = Copies(track, self._executor)
        runs = best_optima(self, count, rng)
        return self._final([Run(run.theta) for run in runs[:3]]) if is_sample else runs

    def _final(self, runs: list[Run]) -> list[Run]:
        """A sample's best optima, on all the data. Passes are dear, so those that cannot catch up are dropped."""
        for updates in (2, 4, 14):
            best, *others = sorted([self.advance(run, updates, RACE_TOL) for run in runs], key=rank)
            runs = [best, *(run for run in others if run.history[-1] + run.reach + MODE_GAP > best.history[-1])]
            if len(runs) == 1:
                break
        return runs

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
