"""EM on an HMM with conjugate priors, and the race among starts that finds the best optimum."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ppl_hmm.inference.executors import each_of
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import variations, varied_starts
from ppl_hmm.kernels.learning import Passes, Priors, climb, compiled_climb
from ppl_hmm.queries.checks import check_size

# Each round of a race: how many updates the runners get, and the share of the starts that go on to the next.
_ROUNDS = ((8, 1 / 2), (12, 1 / 4), (25, 1 / 8), (60, 1 / 16), (200, 1 / 16))
MODE_GAP = 5.0  # an optimum whose log density is within this of the best is a rival
_STRIDE = 5
_SAME_OPTIMUM = 0.05
_RACE_TOL = 1e-3
_RACE_STEPS = 50_000  # longer data are raced on a sample


@dataclass
class Run:
    """One start, as far as it has climbed."""

    theta: np.ndarray
    history: list[float] = field(default_factory=list)
    log_likelihood: float = -np.inf
    converged: bool = False
    collapsed: float = 0.0  # the weight of a state whose variance collapsed

    @property
    def rank(self) -> tuple[bool, float]:
        """Smaller is better. A collapsed run's likelihood is unbounded, and so says nothing."""
        return self.collapsed > 0, -self.history[-1]

    @property
    def reach(self) -> float:
        """The most that it is likely to gain yet."""
        return 50 * (self.history[-1] - self.history[-2:][0])


def _advanced(passes: Passes, priors: Priors, max_iter: int, updates: int, tol: float, alone: bool, run: Run) -> Run:
    """Give a run more updates, within `max_iter`. One that is `alone` has all the cores for each update."""
    done = max(len(run.history) - 1, 0)
    history = np.empty(min(updates, max_iter - done) + 1)
    is_compiled = isinstance(passes, Passes) and not (alone and len(passes.plan.groups) > 1)
    result = (compiled_climb if is_compiled else climb)(passes, priors, run.theta, tol, history)
    run.history[done:] = history[: result.updates + 1].tolist()
    run.log_likelihood, run.converged = result.log_likelihood, result.converged
    run.collapsed = max(run.collapsed, result.collapsed)
    return run


class Climber:
    def __init__(self, problem: Problem, priors: Priors, max_iter: int, executor: Executor | None = None) -> None:
        self.problem, self.priors, self.max_iter, self._executor = problem, priors, max_iter, executor
        self.worst_collapse = 0.0
        self._blur = problem.blur_under(priors)
        self._passes = problem.passes(self._blur)

    def advance(self, run: Run, updates: int, tol: float) -> None:
        _advanced(self._passes, self.priors, self.max_iter, updates, tol, True, run)
        self.worst_collapse = max(self.worst_collapse, run.collapsed)

    def finish(self, run: Run, tol: float, *, leap: bool = False) -> Run:
        """Climb to the top, on all the data. With `leap`, EM is accelerated where it crawls."""
        self.advance(run, 30 if leap and tol else self.max_iter, tol)
        reach = 4.0
        while leap and tol and not run.converged and run.history[-1] > -np.inf and len(run.history) <= self.max_iter:
            reach = self._leap(run, tol, reach)
        if run.log_likelihood == -np.inf:
            self.problem.refuse_impossible(run.theta)
        if self._blur is not None:
            run.log_likelihood = self.problem.passes().expected(run.theta, False)[0]
        return run

    def _leap(self, run: Run, tol: float, reach: float) -> float:
        """Take two strides and extrapolate them (SQUAREM), if that gains. Return how far the next leap may reach."""
        points = [run.theta.copy()]
        for _ in range(2):
            self.advance(run, _STRIDE, tol)
            points.append(run.theta.copy())
        first, bend = points[1] - points[0], points[2] - 2 * points[1] + points[0]
        units = np.maximum(np.ptp(points[2], axis=0), 1e-3 * np.abs(points[2]).max(0)) + 1e-300
        length = min(reach, float(np.linalg.norm(first / units) / (np.linalg.norm(bend / units) + 1e-300)))
        room = self.max_iter + 1 - len(run.history)
        if run.converged or run.collapsed or room < _STRIDE or length <= 1:
            return reach
        if (theta := self.problem.made_valid(points[0] + 2 * length * first + length**2 * bend, points[2])) is not None:
            self.advance(trial := Run(theta), _STRIDE, 0.0)
            if not trial.collapsed and trial.history[-1] > run.history[-1]:
                run.history += [value for value in trial.history[1:] if value > run.history[-1]]
                run.theta, run.log_likelihood = trial.theta, trial.log_likelihood
                return reach * 4 if length == reach else reach
        return max(length / 4, 2.0)

    def optima(self, restarts: int | None, rng: np.random.Generator) -> list[Run]:
        """The best few optima that a race finds, best first, each close to converged."""
        problem = self.problem
        count = restarts or min(int(np.clip(6400 / problem.nanoseconds_a_step, 8, 64)), 2**25 // problem.free.size + 1)
        check_size("The starts", (4, count, problem.free.size))  # they are made through a few copies
        passes, is_sample = self._track(rng)
        runs = self._race(varied_starts(problem, count, rng), passes)
        # Search about the best. Where the finalists disagree there are many optima, and it pays to be patient.
        patience = 0 if count < 8 or problem.states == 1 else 1 if len(_distinct(runs)) == 1 else 3
        for _ in range(8):
            if patience == 0:
                break
            best, fresh = runs[0], varied_starts(problem, min(count, 4 * problem.states), rng)
            nearby = self._race(variations(problem, best.theta, fresh, rng), passes)
            runs = sorted(runs + nearby, key=lambda run: run.rank)
            patience -= runs[0].history[-1] < best.history[-1] + _SAME_OPTIMUM
        return self._final([Run(run.theta) for run in _distinct(runs)[:3]]) if is_sample else _distinct(runs)

    def _final(self, runs: list[Run]) -> list[Run]:
        """A sample's best optima, on all the data. Passes are dear, so those that cannot catch up are dropped."""
        for updates in (2, 4, 14):
            for run in runs:
                self.advance(run, updates, _RACE_TOL)
            best, *others = sorted(runs, key=lambda run: run.rank)
            runs = [best, *(run for run in others if run.history[-1] + run.reach + MODE_GAP > best.history[-1])]
            if len(runs) == 1:
                break
        return runs

    def _race(self, thetas: np.ndarray, passes: Passes) -> list[Run]:
        runs = [Run(np.ascontiguousarray(theta)) for theta in thetas]
        for updates, share in _ROUNDS:
            advance = partial(_advanced, passes, self.priors, self.max_iter, updates, _RACE_TOL, False)
            going = [number for number, run in enumerate(runs) if not run.converged and not run.collapsed]
            for number, run in zip(going, each_of(advance, [runs[number] for number in going], self._executor)):
                runs[number], self.worst_collapse = run, max(self.worst_collapse, run.collapsed)
            runs = sorted(runs, key=lambda run: run.rank)[: max(2, round(share * len(thetas)))]
        return runs

    def _track(self, rng: np.random.Generator) -> tuple[Passes, bool]:
        """What to race on: all the data, or if they are long, blocks from all over them. Also whether it is those."""
        problem, steps = self.problem, self.problem.steps
        weights, lengths = steps.copies, steps.lengths * (steps.copies > 0)
        if lengths.sum() <= 2 * _RACE_STEPS:
            return problem.sample(steps.offsets[:-1], lengths, weights, self._blur), False
        # A block from mid-sequence does not start from pi, which matters if the model rules some starts out.
        pi = problem.model.parameters["pi"].values
        block = lengths.max() if pi is not None and (pi == 0).any() else 2000
        if block > _RACE_STEPS:
            return self._passes, False
        counts = -(-lengths // block)
        sequence = np.repeat(np.arange(steps.count), counts)
        skipped = (np.arange(len(sequence)) - np.repeat(counts.cumsum() - counts, counts)) * block
        sizes, order = np.minimum(lengths[sequence] - skipped, block), rng.permutation(len(sequence))
        kept = np.sort(order[: np.searchsorted(sizes[order].cumsum(), _RACE_STEPS) + 1])
        starts = steps.offsets[sequence] + skipped
        return problem.sample(starts[kept], sizes[kept], weights[sequence[kept]], self._blur), True


def _distinct(runs: list[Run]) -> list[Run]:
    gaps = np.abs(np.diff([max(run.history[-1], -1e300) for run in runs], prepend=np.inf))
    return [run for run, gap in zip(runs, gaps) if gap > _SAME_OPTIMUM]
