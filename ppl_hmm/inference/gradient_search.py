"""L-BFGS on a problem's density, as an optimiser for the multistart; and Laplace's approximation at its modes."""

import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
from torch.distributions import Categorical

from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.engine.bound_program import BoundProgram
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.initialize import Points, guess_labels
from ppl_hmm.inference.lbfgs import LBFGS, Evaluator
from ppl_hmm.inference.mixture_starts import chain_of_mixtures, regrouped
from ppl_hmm.inference.multistart import MOST_RIVALS, RACE_TOL, Optima, best_optima, may_rival, rank
from ppl_hmm.inference.split_merge import MOST_ENTRIES, Proposal, Segmentation
from ppl_hmm.model.as_program import Program
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Params
from ppl_hmm.progress import tick

type Propose = Callable[[Segmentation], list[Proposal]]
type Sites = Mapping[str, Any]  # values by site name. Some may be left out


class Starts(Protocol):
    """What a model knows of where to start."""

    def fresh(self, count: int, rng: np.random.Generator) -> list[Sites]: ...

    def near(self, x: np.ndarray, propose: Propose, rng: np.random.Generator) -> list[Sites]: ...


MOST_DENSE = 2000  # unknowns for which a covariance matrix is worth its cost
FIT_ERROR = 1e-6  # in the log-likelihood, from a state space that is cut short
_EVALUATIONS_A_START = 150
_DEAR = 1e-3  # seconds of an evaluation, past which the races are leaner
_SCOUTS, _AGREEING = 10, 4  # the first starts go one by one. Once so many reach the best optimum, more are no news
_ESCAPES = 4  # starts near the best optimum, in each round


class GradientSearch:
    """Without `starts`, it makes its own by fitting the density to guesses at the states."""

    patience, _sends_scouts = 3, False

    def __init__(self, density: Density, starts: Starts | None, max_iter: int, executor: Executor | None) -> None:
        self._density, self._given, self._max_iter = density, starts, max_iter
        self._evaluate, self._copies = density.new_evaluator(), Copies(self, executor)
        self._is_prob, self._is_positive = density.of_kind("simplex", "bounded"), density.of_kind("positive")
        self._mixed, self._has_revived = chain_of_mixtures(density), False

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientSearch, (self._density, None, self._max_iter, None)

    def optima(self, restarts: int | None, rng: np.random.Generator, seconds: float) -> Optima[LBFGS]:
        """By default there are as many starts as `seconds` of work allow."""
        cost = (_EVALUATIONS_A_START + 3 * min(self._density.dimension, 300)) * self._density.seconds
        count = int(np.clip(seconds / cost, 6, 32)) if self._density.needs_search else 1
        self._sends_scouts = restarts is None and count > _SCOUTS and seconds > 1
        found = best_optima(self, restarts or count, rng)
        return found if restarts or count > 1 else found._replace(times_found=0)

    def rounds(self, count: int, is_near: bool) -> list[tuple[int, int]]:
        if self._density.seconds > _DEAR:
            return [(8, 2), (25, 1), (60, 1)] if is_near else [(12, 3), (30, 2), (100, 2)]
        return [(updates, max(2 if is_near else 3, count // share)) for updates, share in ((20, 2), (50, 4), (400, 4))]

    def starts(self, count: int, rng: np.random.Generator) -> list[LBFGS]:
        runs = self._fresh(count, rng)
        for gone in range(_AGREEING, _SCOUTS + 1) if self._sends_scouts else ():
            runs[:gone] = [run if run.converged else self.advanced([run], 100)[0] for run in runs[:gone]]
            best = min(runs[:gone], key=rank)
            if sum(run.converged and run.value > best.value - 0.03 for run in runs[:gone]) >= _AGREEING:
                return runs[:gone]
        return runs

    def _fresh(self, count: int, rng: np.random.Generator) -> list[LBFGS]:
        if self._given:
            return self._runs_at_guesses(self._given.fresh(count, rng), rng)
        guesses = [self._guess(self._chains, number, rng) for number in range(count)]
        return list(map(self.run_from, self._copies.each(GradientSearch._guided_start, guesses)))

    def runs_at(self, starts: list[Sites], rng: np.random.Generator) -> list[LBFGS]:
        tasks = [(scattered(*place, rng), place[1] != 0) for place in map(self._density.locate, starts)]
        return list(map(self.run_from, self._copies.each(GradientSearch.completed, tasks)))

    def _runs_at_guesses(self, starts: list[Sites], rng: np.random.Generator) -> list[LBFGS]:
        """Those of an HMM are valid, so the program need not be run to place them."""
        if not all(start.keys() == self._density.unknowns.keys() for start in starts):
            return self.runs_at(starts, rng)
        return [self.run_from(self._density.coordinates(start)) for start in starts]

    def near(self, best: LBFGS, failures: int, rng: np.random.Generator) -> list[LBFGS]:
        is_stuck = not self._has_revived and np.abs(best.x[self._is_prob]).max(initial=0) > 8
        self._has_revived |= bool(is_stuck)
        runs = self._proposed(best.x, lambda segmentation: segmentation.proposals(_ESCAPES, failures), rng)
        return [*runs, self.run_from(self._revived(best.x))] if is_stuck else runs

    def relabellings(self, best: LBFGS, rng: np.random.Generator) -> list[LBFGS]:
        """The optima with its states in other orders, where the labels so nearly don't matter that they rival it."""

        def nearest_orders(segmentation: Segmentation) -> list[Proposal]:
            orders = map(np.array, itertools.islice(itertools.permutations(range(segmentation.states)), 1, 720))
            nearest = sorted(orders, key=lambda order: np.sum(order != np.sort(order)))
            return list(map(segmentation.relabelled, nearest[:MOST_RIVALS]))

        runs = self.advanced(self._proposed(best.x, nearest_orders, rng), 20)
        return self.advanced([run for run in runs if run.value > -np.inf and may_rival(run, best.value)], 400)

    @cached_property
    def _chains(self) -> dict[str, tuple[Points, int]]:
        return {name: (_points_of(chain), chain.states) for name, chain in self._density.survey.chains.items()}

    def _proposed(self, x: np.ndarray, propose: Propose, rng: np.random.Generator) -> list[LBFGS]:
        if self._given:
            return self._runs_at_guesses(self._given.near(x, propose, rng), rng)
        density, tasks = self._density, []
        for name, (points, states) in self._chains.items():
            if 1 < states <= MOST_ENTRIES / len(points.values):
                bound = BoundProgram(density.program, density.data, Params(density.values(x)), name)
                transitions = bound.first.chain.transitions
                allowed = np.vstack([(transitions.log_pi > -np.inf).any(0), (transitions.A > 0).any(0)])
                for path, _ in propose(Segmentation(bound, points, allowed, rng)):
                    labels = np.where(points.labels < 0, path, points.labels).astype(np.int16)
                    tasks.append((self._revived(x), {name: labels}, None))
        return list(map(self.run_from, self._copies.each(GradientSearch._guided_start, tasks)))

    def advanced(self, runs: list[LBFGS], updates: int) -> list[LBFGS]:
        tasks = [(run, min(updates, self._max_iter), RACE_TOL) for run in runs]
        return self._copies.each(GradientSearch.climbed, tasks)

    def climbed(self, run: LBFGS, updates: int, tol: float) -> LBFGS:
        """It notes the site of any scale that is falling to zero, where the density has no bound."""
        run.using(self._evaluate).climb(updates, tol)
        tick()
        fallen = self._is_positive & run.fallen()
        can_tell = not run.converged and not self._max_iter < len(run.history) < 50
        run.collapsed = next(
            (n for n, unknown in self._density.unknowns.items() if can_tell and fallen[unknown.place].any()), ""
        )
        return run

    def run_from(self, x: np.ndarray, evaluate: Evaluator | None = None) -> LBFGS:
        is_cheap = len(x) <= 300 and len(x) * self._density.seconds < 0.05
        return LBFGS(evaluate or self._evaluate, x, measures_curvature=is_cheap)

    def completed(self, point: np.ndarray, free: np.ndarray) -> np.ndarray:
        """A start with its `free` coordinates fitted to the others."""

        def holding(x: np.ndarray) -> tuple[float, np.ndarray]:
            point[free] = x
            value, slope = self._evaluate(point)
            return value, slope[free]

        if free.any() and not free.all():
            point[free] = self.run_from(point[free], holding).climb(30, 1e-6).x
        return np.where(free, self._revived(point), point)

    def _revived(self, x: np.ndarray) -> np.ndarray:
        """A probability near zero has almost no gradient, and would never come back."""
        return np.where(self._is_prob, np.clip(x, -4, 4), x)

    def _guess(self, chains: dict[str, tuple[Points, int]], number: int, rng: np.random.Generator) -> tuple[Any, ...]:
        """A point; as a rule a guess at each chain's states; and for mixtures, noise to part their components."""
        point = scattered(self._density.survey.centre, self._density.survey.spread, rng)
        states = {name: guess_labels(*chain, number, rng) for name, chain in chains.items() if number % 8 < 7}
        return point, states, rng.normal(size=len(point)) if self._mixed and number % 5 != 4 else None

    def _guided_start(self, point: np.ndarray, states: dict[str, np.ndarray], noise: np.ndarray | None) -> np.ndarray:
        """Fit the program as if its states were known. That brings each to the data, wherever its prior lies."""
        if not states:
            return point
        with self._density.guided(states):
            run = self.climbed(self.run_from(point), 100, 0.5)
            if self._mixed and noise is not None and run.value > -np.inf:
                run = self.climbed(
                    self.run_from(regrouped(self._density, self._mixed, self._evaluate, run.x, noise)), 100, 0.05
                )
        if run.value == -np.inf or run.collapsed:  # the guess breaks the model's zeros, or isolates a value
            return point
        return self._revived(run.x)


def scattered(centre: np.ndarray, spread: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return centre + np.nan_to_num(spread) * rng.normal(0, 0.5, len(centre))


def _points_of(chain: Declaration) -> Points:
    numbers, labels, steps = as_numpy(chain.filled[0]), chain.observed.labels, chain.observed.steps
    labels, are_symbols = (
        np.full(len(numbers), -1) if labels is None else labels,
        isinstance(chain.emission, Categorical),
    )
    return Points.of(numbers, None, labels, np.arange(len(numbers)), steps, are_symbols=are_symbols)


def refuse_impossible(density: Density, point: np.ndarray) -> None:
    if isinstance(whole := getattr(density, "whole", density.program), Program):  # it has the data as they were given
        values = {name: own for name, own in density.values(point[None]).items() if name in whole.model.parameters}
        BoundHMM(cast(HMM, whole.model), whole.layout, values | whole.model.fixed_values, whole.space).check_possible()
    for name in density.survey.chains:
        BoundProgram(density.program, density.data, Params(density.values(point)), name).check_possible()
    raise ValueError(
        "model: its log density or gradient is not finite at any start that was tried. Check its priors, factors and "
        "other observed sites, and that no covariate is NaN."
    )
