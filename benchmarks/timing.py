"""Timing rivals side by side."""

import time
from collections.abc import Callable


def best_times(
    rivals: dict[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.02, budget: float = float("inf")
) -> dict[str, float]:
    """Each warm rival's best time in seconds. They take turns, so that a busy moment falls on all alike.

    No round begins after `budget` seconds.
    """
    best, deadline = dict.fromkeys(rivals, float("inf")), time.perf_counter() + budget
    for turn in range(rounds):
        if time.perf_counter() > deadline:
            break
        for name, call in rivals.items():
            if turn >= 2 and best[name] > 3 * sorted(best.values())[:2][-1]:
                continue  # far behind the two that matter
            began = time.perf_counter()
            while True:
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
                if time.perf_counter() - began > seconds:
                    break
    return best
