"""Finding a program's best optima: a race among starts, most of them fitted to a guess at the states."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.inference.general.ascent import Ascent
from ppl_hmm.inference.general.density import Density

# `starts(count, rng)` gives up to `count` dicts of values by site name. Sites may be left out.
Starts = Callable[[int, np.random.Generator], list[Mapping[str, Any]]]

# Each round of the race: the updates that the runners have had by its end, and the share that go on to the next.
_ROUNDS = ((20, 1 / 2), (50, 1 / 4), (400, 1 / 4))
_RACE_TOL = 1e-3
_EVALUATIONS_A_START = 150


class Search:
    def __init__(self, density: Density, rng: np.random.Generator, max_iter: int) -> None:
        self._density, self._rng, self._max_iter = density, rng, max_iter
        self._evaluate = density.new_evaluator()
        self._is_chance, self._is_positive = density.of_kind("simplex", "bounded"), density.of_kind("positive")

    def ascent(self, x: np.ndarray) -> Ascent:
        is_cheap = len(x) <= 300 and len(x) * self._density.seconds < 0.2
        return Ascent(self._evaluate, x, measures_curvature=is_cheap)

    def scattered(self, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
        return centre + np.nan_to_num(spread) * self._rng.normal(0, 0.5, len(centre))

    def collapsed(self, run: Ascent) -> str:
        """The site of a scale that is falling to zero, where the density has no bound and says nothing, if any."""
        fallen = (run.x - run.start < -7) & self._is_positive & (not run.converged)
        return next((name for name, unknown in self._density.unknowns.items() if fallen[unknown.place].any()), "")

    def optima(self, restarts: int | None, starts: Starts, seconds: float) -> list[Ascent]:
        """The distinct optima, best first. By default there are as many starts as `seconds` of work allow."""
        density = self._density
        cost = (_EVALUATIONS_A_START + 3 * min(density.dimension, 300)) * density.seconds
        count = restarts or int(np.clip(seconds / cost, 6, 32))
        points = [self.scattered(*density.locate(values)) for values in starts(count // 2, self._rng)]
        runs = self._race(points + [self._guided_start(number) for number in range(count - len(points))])
        if count > 1 and np.abs(runs[0].x[self._is_chance]).max(initial=0) > 8:
            runs = self._ranked(runs + self._race([self._revived(runs[0].x)]))
        return [run for before, run in zip([None, *runs], runs) if not before or abs(before.value - run.value) > 0.05]

    def _race(self, points: list[np.ndarray]) -> list[Ascent]:
        runs = [self.ascent(point) for point in points]
        for updates, share in _ROUNDS:
            for run in runs:
                if not run.converged:
                    run.climb(min(updates, self._max_iter), _RACE_TOL)
            runs, kept = self._ranked(runs), max(3, round(share * len(points)))
            runs = runs[:kept] + [run for run in runs[kept:] if run.converged]
        return runs

    def _ranked(self, runs: list[Ascent]) -> list[Ascent]:
        return sorted(runs, key=lambda run: (run.value == -np.inf, bool(self.collapsed(run)), -run.value))

    def _revived(self, x: np.ndarray) -> np.ndarray:
        """A probability near zero has almost no gradient, and would never come back."""
        return np.where(self._is_chance, np.clip(x, -4, 4), x)

    def _guided_start(self, number: int) -> np.ndarray:
        """Fit the program as if its states were known. That brings each to the data, wherever its prior lies."""
        density, survey = self._density, self._density.survey
        point = self.scattered(survey.centre, survey.spread)
        if number % 8 == 7:
            return point
        with density.guided({name: _guess_states(chain, number, self._rng) for name, chain in survey.chains.items()}):
            run = self.ascent(point).climb(100, 0.5)
        if run.value == -np.inf or self.collapsed(run):  # the guess breaks the model's zeros, or isolates a value
            return point
        return self._revived(run.x)


def _guess_states(chain: Declaration, number: int, rng: np.random.Generator) -> np.ndarray:
    """Labels by level, by nearness, by time or by spread. Half are in ascending order, for priors that order states."""
    states, steps, kind = chain.states, chain.observed.steps, number % 8
    points = as_numpy(chain.filled[0]).reshape(len(steps.values), -1)
    points = (points - points.mean(0)) / np.maximum(points.std(0), 1e-300)
    cuts = np.arange(1, states) / states if number == 0 else np.sort(rng.uniform(0.03, 0.97, states - 1))
    if kind in (1, 4):
        nearest, labels = np.full(len(points), np.inf), np.zeros(len(points), np.int64)
        for state in range(states):  # seeds far apart find small clusters
            chances = np.cumsum((np.sqrt(nearest) if state else np.ones(len(points))) + 1e-300)
            distances = np.square(points - points[np.searchsorted(chances, rng.random() * chances[-1])]).sum(1)
            labels[distances < nearest], nearest = state, np.minimum(nearest, distances)
        sizes = np.maximum(np.bincount(labels, minlength=states), 1)
        labels = np.argsort(np.argsort(np.bincount(labels, points[:, 0], states) / sizes))[labels]
    elif kind == 3:
        sequence, step = steps.positions()
        labels = np.searchsorted(cuts, step / steps.lengths[sequence])
    else:
        key = points[:, 0] if number == 0 else points @ np.abs(rng.normal(size=points.shape[1]))
        if kind in (2, 6) and chain.emission.support.is_discrete and not chain.emission.event_shape:
            codes = np.unique(key, return_inverse=True)[1]
            key = rng.normal(size=codes.max() + 1)[codes] + rng.normal(0, 0.5, len(key))
        elif kind == 6:
            key = np.abs(key - np.median(key))
        if kind in (2, 5):
            key = np.convolve(key, np.ones(min(rng.integers(3, 20), len(key))), "same")
        key = key + rng.normal(0, 0.1 * key.std() + 1e-9, len(key))
        labels = np.searchsorted(np.quantile(key, cuts), key)
    if number % 3 == 2 and kind != 3:
        labels = rng.permutation(states)[labels]
    known = chain.observed.labels
    return labels.astype(np.int16) if known is None else np.where(known < 0, labels, known).astype(np.int16)
