"""Finding a program's best optima: a race among starts, most of them fitted to a guess at the states."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.general.ascent import Ascent, Evaluator
from ppl_hmm.inference.general.density import Density
from ppl_hmm.inference.general.guesses import guess_states
from ppl_hmm.inference.general.mixtures import chain_of_mixtures, regrouped

# `starts(count, rng)` gives up to `count` dicts of values by site name. Sites may be left out.
Starts = Callable[[int, np.random.Generator], list[Mapping[str, Any]]]

# Each round of the race: the updates that the runners have had by its end, and the share that go on to the next.
_ROUNDS = ((20, 1 / 2), (50, 1 / 4), (400, 1 / 4))
_RACE_TOL = 1e-3
_EVALUATIONS_A_START = 150


class Search:
    def __init__(self, density: Density, rng: np.random.Generator, max_iter: int, executor: Executor | None) -> None:
        self._density, self._rng, self._max_iter = density, rng, max_iter
        self._evaluate, self._copies = density.new_evaluator(), Copies(self, executor)
        self._is_chance, self._is_positive = density.of_kind("simplex", "bounded"), density.of_kind("positive")
        self._mixed = chain_of_mixtures(density)

    def __reduce__(self) -> tuple[Any, ...]:
        return Search, (self._density, self._rng, self._max_iter, None)

    def ascent(self, x: np.ndarray, evaluate: Evaluator | None = None) -> Ascent:
        is_cheap = len(x) <= 300 and len(x) * self._density.seconds < 0.2
        return Ascent(evaluate or self._evaluate, x, measures_curvature=is_cheap)

    def completed(self, point: np.ndarray, free: np.ndarray) -> np.ndarray:
        """A start with its `free` coordinates fitted to the others."""

        def holding(x: np.ndarray) -> tuple[float, np.ndarray]:
            point[free] = x
            value, slope = self._evaluate(point)
            return value, slope[free]

        if free.any() and not free.all():
            point[free] = self.ascent(point[free], holding).climb(30, 1e-6).x
        return np.where(free, self._revived(point), point)

    def scattered(self, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
        return centre + np.nan_to_num(spread) * self._rng.normal(0, 0.5, len(centre))

    def collapsed(self, run: Ascent) -> str:
        """The site of a scale that is falling to zero, where the density has no bound and says nothing, if any."""
        if run.converged or self._max_iter < len(run.history) < 50:  # cut too short to tell
            return ""
        # A rate that tends to zero gains ever less. A collapsing scale does not.
        fallen = self._is_positive & (run.x - run.start < -7) & (np.abs(run.slope) > 0.1)
        return next((name for name, unknown in self._density.unknowns.items() if fallen[unknown.place].any()), "")

    def optima(self, restarts: int | None, starts: Starts, seconds: float) -> list[Ascent]:
        """The distinct optima, best first. By default there are as many starts as `seconds` of work allow."""
        density = self._density
        cost = (_EVALUATIONS_A_START + 3 * min(density.dimension, 300)) * density.seconds
        count = restarts or int(np.clip(seconds / cost, 6, 32))
        located = [density.locate(values) for values in starts(count // 2, self._rng)]
        points = self._copies.each(Search.completed, [(self.scattered(*place), place[1] != 0) for place in located])
        guesses = [self._guess(number) for number in range(count - len(points))]
        runs = self._race(points + self._copies.each(Search._guided_start, guesses))
        if count > 1 and np.abs(runs[0].x[self._is_chance]).max(initial=0) > 8:
            runs = self._ranked(runs + self._race([self._revived(runs[0].x)]))
        return [run for before, run in zip([None, *runs], runs) if not before or abs(before.value - run.value) > 0.05]

    def _race(self, points: list[np.ndarray]) -> list[Ascent]:
        runs = [self.ascent(point) for point in points]
        for updates, share in _ROUNDS:
            runs = self._copies.each(Search._advanced, [(run, min(updates, self._max_iter)) for run in runs])
            runs, kept = self._ranked(runs), max(3, round(share * len(points)))
            runs = runs[:kept] + [run for run in runs[kept:] if run.converged]
        return [run.using(self._evaluate) for run in runs]

    def _advanced(self, run: Ascent, updates: int) -> Ascent:
        return run if run.converged else run.using(self._evaluate).climb(updates, _RACE_TOL)

    def _ranked(self, runs: list[Ascent]) -> list[Ascent]:
        return sorted(runs, key=lambda run: (run.value == -np.inf, bool(self.collapsed(run)), -run.value))

    def _revived(self, x: np.ndarray) -> np.ndarray:
        """A probability near zero has almost no gradient, and would never come back."""
        return np.where(self._is_chance, np.clip(x, -4, 4), x)

    def _guess(self, number: int) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray | None]:
        """A point; as a rule a guess at each chain's states; and for mixtures, noise to part their components."""
        survey = self._density.survey
        point, chains = self.scattered(survey.centre, survey.spread), {} if number % 8 == 7 else survey.chains
        states = {name: guess_states(chain, number, self._rng) for name, chain in chains.items()}
        return point, states, self._rng.normal(size=len(point)) if self._mixed and number % 5 != 4 else None

    def _guided_start(self, point: np.ndarray, states: dict[str, np.ndarray], noise: np.ndarray | None) -> np.ndarray:
        """Fit the program as if its states were known. That brings each to the data, wherever its prior lies."""
        if not states:
            return point
        with self._density.guided(states):
            run = self.ascent(point).climb(100, 0.5)
            if self._mixed and noise is not None and run.value > -np.inf:
                run = self.ascent(regrouped(self._density, self._mixed, self._evaluate, run.x, noise)).climb(100, 0.05)
        if run.value == -np.inf or self.collapsed(run):  # the guess breaks the model's zeros, or isolates a value
            return point
        return self._revived(run.x)
