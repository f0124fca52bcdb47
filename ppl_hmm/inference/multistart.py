"""Finding the best optima: varied starts race in rounds, and starts near the winner then race too."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy

from ppl_hmm.process import serial_blas

MODE_GAP = 8.0  # an optimum whose log density is within this of the best is a rival
RACE_TOL = 1e-3
_SAME_OPTIMUM = 0.03
MOST_RIVALS = 8
_MOST_ESCAPES = 40  # rounds of starts near the winner


class Climbing(Protocol):
    """One start, as far as it has climbed."""

    history: list[float]
    converged: bool
    collapsed: Any  # true if a scale fell to zero, where the objective has no bound and so says nothing


class Optimiser[Run: Climbing](Protocol):
    def rounds(self, count: int, is_near: bool) -> list[tuple[int, int]]:
        """For fresh starts or near ones: the updates that a run has had by the end of each, and how many go on."""

    @property
    def patience(self) -> int:
        """How many rounds of starts near the winner may fail in a row."""

    def starts(self, count: int, rng: np.random.Generator) -> list[Run]: ...

    def near(self, best: Run, failures: int, rng: np.random.Generator) -> list[Run]:
        """Starts that may lead from this optimum to a better one, after so many rounds of them have failed."""

    def advanced(self, runs: list[Run], updates: int) -> list[Run]:
        """Each with so many updates in all, unless it converges first."""


class Optima[Run: Climbing](NamedTuple):
    runs: list[Run]  # best first, each close to converged. Several may be at one optimum
    times_found: int  # how many starts of one race reached the best


def rank(run: Climbing) -> tuple[bool, bool, float]:
    """Smaller is better."""
    return not run.history[-1] > -np.inf, bool(run.collapsed), -run.history[-1]


def may_rival(run: Climbing, height: float) -> bool:
    """Whether it could yet come near this height, at the pace of its last updates."""
    reach = 0 if run.converged else 25 * (run.history[-1] - run.history[-3:][0])
    return run.history[-1] + reach + MODE_GAP > height


@serial_blas
def best_optima[Run: Climbing](
    optimiser: Optimiser[Run], count: int, rng: np.random.Generator, escapes: bool = True
) -> Optima[Run]:
    runs = race(optimiser, optimiser.starts(count, rng))
    found = Optima(runs, _times_found(runs))
    return (
        escaped(optimiser, found, rng, is_plain=found.times_found > max(2, len(runs) / 2))
        if escapes and count > 1
        else found
    )


@serial_blas
def escaped[Run: Climbing](
    optimiser: Optimiser[Run], found: Optima[Run], rng: np.random.Generator, *, is_plain: bool
) -> Optima[Run]:
    """With whatever starts near the best lead to. A problem that `is_plain` gets one round, unless that gains."""
    (runs, times), failures = found, 0
    for _ in range(_MOST_ESCAPES):
        best, height = runs[0], runs[0].history[-1]
        if failures >= (1 if is_plain else optimiser.patience) or not height > -np.inf:
            break
        nearby = race(optimiser, optimiser.near(best, failures, rng), -np.inf if best.collapsed else height)
        runs, failures = sorted(runs + nearby, key=rank), failures + 1
        if runs[0].history[-1] > height + _SAME_OPTIMUM or runs[0].collapsed != best.collapsed:
            times, is_plain = _times_found(nearby), False
            failures *= runs[0].history[-1] < height + 1  # creeping along a ridge must come to an end
    return Optima(runs, times)


def race[Run: Climbing](optimiser: Optimiser[Run], runs: list[Run], to_beat: float = -np.inf) -> list[Run]:
    """Those that last, best first: the best of each round, and any others that are near the best but not on it."""
    for updates, kept in optimiser.rounds(len(runs), to_beat > -np.inf):
        going = optimiser.advanced([run for run in runs if not run.converged], updates)
        runs = sorted([run for run in runs if run.converged and not any(run is own for own in going)] + going, key=rank)
        if not (runs := [run for run in runs if to_beat == -np.inf or may_rival(run, to_beat)]):
            break
        near = rivals(distinct(runs))
        runs = runs[:kept] + [run for run in runs[kept:] if run.converged or any(run is own for own in near)]
    return runs


def _times_found(runs: list[Any]) -> int:
    return sum(
        abs(run.history[-1] - runs[0].history[-1]) < 10 * _SAME_OPTIMUM for run in runs if run.history[-1] > -np.inf
    )


def distinct[Run: Climbing](runs: list[Run]) -> list[Run]:
    """Best first."""
    runs = sorted(runs, key=rank)
    gaps = np.abs(np.diff([max(run.history[-1], -1e300) for run in runs], prepend=np.inf))
    return [run for run, gap in zip(runs, gaps) if gap > _SAME_OPTIMUM]


def rivals[Run: Climbing](runs: list[Run], most: int | None = MOST_RIVALS) -> list[Run]:
    """The best, and the next few within MODE_GAP of it."""
    near = [run for run in runs[1:] if not run.collapsed and run.history[-1] > runs[0].history[-1] - MODE_GAP]
    return [runs[0], *near][:most]


def unlike[Run: Climbing](runs: list[Run], values: dict[str, np.ndarray], *, any_order: bool) -> list[Run]:
    """One run for each optimum. Two may be equally high, so their `values` (runs, ...) count too."""
    heights = np.array([max(run.history[-1], -1e300) for run in runs])
    are_alike = np.abs(heights - heights[:, None]) <= _SAME_OPTIMUM
    for value in values.values():
        if len(value) == len(runs) and value[0].size > 1:
            rows = np.sort(value.reshape(len(runs), -1)) if any_order else value.reshape(len(runs), -1)
            are_alike &= (
                scipy.spatial.distance.cdist(rows, rows, "chebyshev") <= 0.2 * np.ptp(rows) + 1e-3 * np.abs(rows).max()
            )
    return [run for number, run in enumerate(runs) if not are_alike[number, :number].any()][:MOST_RIVALS]
