"""Finding the best optima: varied starts race in rounds, and starts near the winner then race too."""

from typing import Any, Protocol

import numpy as np

MODE_GAP = 5.0  # an optimum whose log density is within this of the best is a rival
RACE_TOL = 1e-3
_SAME_OPTIMUM = 0.05


class Climbing(Protocol):
    """One start, as far as it has climbed."""

    history: list[float]
    converged: bool
    collapsed: Any  # true if a scale fell to zero, where the objective has no bound and so says nothing


class Optimiser[Run: Climbing](Protocol):
    @property
    def rounds(self) -> tuple[tuple[int, float], ...]:
        """The updates that a run has had by the end of each, and the share that go on."""

    def starts(self, count: int, rng: np.random.Generator) -> list[Run]: ...

    def near(self, best: Run, count: int, rng: np.random.Generator) -> list[Run]:
        """Starts that may lead from this optimum to a better one, for a race that began with `count`."""

    def advanced(self, runs: list[Run], updates: int) -> list[Run]:
        """Each with so many updates in all, unless it converges first."""


def rank(run: Climbing) -> tuple[bool, bool, float]:
    """Smaller is better."""
    return not run.history[-1] > -np.inf, bool(run.collapsed), -run.history[-1]


def best_optima[Run: Climbing](optimiser: Optimiser[Run], count: int, rng: np.random.Generator) -> list[Run]:
    """The distinct optima that it finds, best first, each close to converged."""
    runs = _race(optimiser, optimiser.starts(count, rng))
    # Where the finalists disagree there are many optima, and it pays to be patient.
    patience = (
        0 if count < 2 else 1 if len(_distinct(runs[: max(3, round(optimiser.rounds[-1][1] * count))])) == 1 else 3
    )
    for _ in range(8):
        if patience == 0 or not (nearby := optimiser.near(best := runs[0], count, rng)):
            break
        runs = sorted(runs + _race(optimiser, nearby), key=rank)
        patience -= runs[0].history[-1] < best.history[-1] + _SAME_OPTIMUM
    return _distinct(runs)


def _race[Run: Climbing](optimiser: Optimiser[Run], runs: list[Run]) -> list[Run]:
    count = len(runs)
    for updates, share in optimiser.rounds:
        going = optimiser.advanced([run for run in runs if not run.converged], updates)
        runs = sorted([run for run in runs if run.converged and not any(run is own for own in going)] + going, key=rank)
        kept = max(3, round(share * count))
        runs = runs[:kept] + [run for run in runs[kept:] if run.converged]
    return runs


def _distinct[Run: Climbing](runs: list[Run]) -> list[Run]:
    gaps = np.abs(np.diff([max(run.history[-1], -1e300) for run in runs], prepend=np.inf))
    return [run for run, gap in zip(runs, gaps) if gap > _SAME_OPTIMUM]


def rivals[Run: Climbing](runs: list[Run]) -> list[Run]:
    """The best, and those within MODE_GAP of it."""
    return [
        run
        for run in runs
        if run is runs[0] or (not run.collapsed and run.history[-1] > runs[0].history[-1] - MODE_GAP)
    ]
