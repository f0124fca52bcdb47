"""Climbing a density: L-BFGS, restarted from the measured curvature so that the parameters' units do not matter."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_hmm.process import serial_blas

Evaluator = Callable[[np.ndarray], tuple[float, np.ndarray]]

_PROBES = 13
_GUIDED_UPDATES, _MOST_GUIDED = 3, 15  # between measurements of a guide, and in all


def checked(evaluate: Evaluator, x: np.ndarray) -> tuple[float, np.ndarray]:
    value, slope = evaluate(x)
    return (value, slope) if np.isfinite(value + slope @ slope) else (-np.inf, np.zeros_like(x))


def curvatures(evaluate: Evaluator, x: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus the Hessian, and each coordinate's standard error given the others, at which `widths` are a guess."""
    (value, slope), hessian = checked(evaluate, x), np.zeros((len(x), len(x)))
    for index, step in enumerate(1e-5 * widths + 1e-11 * np.abs(x)):
        moved = x.copy()
        moved[index] += step
        while -np.inf < (found := checked(evaluate, moved))[0] < value - 1 - abs(
            slope[index]
        ) * step * 2 and step > 1e-13 * abs(x[index]):
            moved[index] = x[index] + (step := step / 30)  # it had stepped off a narrow peak
        if found[0] > -np.inf:
            hessian[index] = (slope - found[1]) / (moved[index] - x[index])
    # Where the density is almost linear, no step may promise more than its whole value.
    curvature = np.maximum(np.abs(hessian.diagonal()), slope**2 / (1 + abs(value)))
    return hessian, np.where(curvature > 1e-100, np.maximum(curvature, 1e-100) ** -0.5, widths)


def rough_widths(evaluate: Evaluator, x: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The same standard errors from a few gradients, by moving many coordinates at once, as most hardly interact."""
    (value, slope), curvature = checked(evaluate, x), np.zeros(len(x))
    steps = (1e-5 * widths + 1e-11 * np.abs(x)) * np.random.default_rng(0).choice([-1, 1], len(x))
    for first in range(min(_PROBES, len(x))):
        moved, own = x.copy(), slice(first, None, _PROBES)
        moved[own] += steps[own]
        if (found := checked(evaluate, moved))[0] > -np.inf:
            curvature[own] = np.abs((slope - found[1]) / steps)[own]
    curvature = np.maximum(curvature, slope**2 / (1 + abs(value)))
    return np.minimum(np.maximum(curvature, 1e-100) ** -0.5, 3 * np.maximum(widths, 1))


def covariance_root(evaluate: Evaluator, x: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """A square root of the inverse of minus the Hessian, made positive definite. `widths` guess its rows' lengths."""
    hessian, scales = curvatures(evaluate, x, widths)
    scaled = np.clip(np.nan_to_num((hessian + hessian.T) / 2 * scales * scales[:, None]), -1, 1)
    np.fill_diagonal(scaled, 1.0)
    with serial_blas:
        sizes, directions = np.linalg.eigh(scaled)
    return scales[:, None] * directions / np.sqrt(np.maximum(np.abs(sizes), 1e-8))


class LBFGS:
    """One start, as far as it has climbed. Its `history` never falls.

    A `guide` is a cheaper density that curves as this one does near the highest point yet. It is measured instead.
    """

    def __init__(
        self, evaluate: Evaluator, x: np.ndarray, *, measures_curvature: bool, guide: Evaluator | None = None
    ) -> None:
        self._evaluate, self._measures, self._guide = evaluate, measures_curvature, guide
        self._least_share = 1e-4 if guide else 0.0  # of a step that is worth trying. What needs a guide is dear
        self.start = self.x = x
        self.value, self.slope = checked(evaluate, x)
        self.history, self.converged, self.collapsed = [self.value], False, ""
        self.widths = np.ones(len(x))
        self._pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=10)
        self._metric: np.ndarray | None = None
        self._gain, self._age = 1 / max(1.0, float(np.linalg.norm(self.slope))), np.inf

    def __getstate__(self) -> dict[str, Any]:
        """An evaluator belongs to one thread, so a copy is given its own by `using`."""
        return vars(self) | {"_evaluate": None}

    def using(self, evaluate: Evaluator) -> "LBFGS":
        self._evaluate = evaluate
        return self

    @np.errstate(all="ignore")
    def climb(self, updates: int, tol: float) -> "LBFGS":
        """Until it has had `updates` in all, or less than `tol` is left to gain, or it can rise no further."""
        self.converged = False
        while len(self.history) <= updates and self.value > -np.inf:
            if self._age >= self._lifetime():
                self._restart()
            direction = self._direction()
            left = self.slope @ direction / 2
            # Without the curvature, what is left is only a guess, so the last updates must have gained little too.
            is_near = left < tol and (
                self._measures or (len(self.history) > 1 and self.value - self.history[-10:][0] < tol)
            )
            if not is_near and self._step(direction):
                self._age += 1
            elif self._age > 0 and (self._measures or not is_near):
                self._age = np.inf
            else:
                self.converged = bool(left < max(tol, 1e-6, 1e-11 * abs(self.value)))
                break
        return self

    def _lifetime(self) -> int:
        """The updates after which the curvature is measured again."""
        if not self._measures:
            return max(40, len(self.history) // 3)
        return _GUIDED_UPDATES if self._guide else 20 + 2 * len(self.x)

    def fallen(self) -> np.ndarray:
        """Which coordinates have gone far down and still gain. A rate that tends to zero gains ever less."""
        return (self.x - self.start < -7) & (np.abs(self.slope) > 0.1)

    def _restart(self) -> None:
        self._pairs.clear()
        if self._measures and len(self.history) > _MOST_GUIDED:  # a good guide would have led to the top by now
            self._guide = None
        self._age = 0
        if self._measures:
            root = covariance_root(self._guide or self._evaluate, self.x, self.widths)
            with serial_blas:
                self._metric, self._gain = root @ root.T, 1.0
            self.widths = np.minimum(np.sqrt(self._metric.diagonal()), 1e3 * (1 + np.abs(self.x)))
        else:
            for _ in range(1 + (len(self.history) == 1)):  # the first widths are no guide to the steps
                self.widths, self._gain = rough_widths(self._guide or self._evaluate, self.x, self.widths), 1.0

    def _scaled(self, vector: np.ndarray) -> np.ndarray:
        return vector * self.widths**2 if self._metric is None else self._metric @ vector

    def _direction(self) -> np.ndarray:
        direction, shares = self.slope, []
        for moved, turned, product in reversed(self._pairs):
            shares.append(moved.dot(direction) / product)
            direction = direction - shares[-1] * turned
        direction = self._gain * self._scaled(direction)
        for (moved, turned, product), share in zip(self._pairs, reversed(shares)):
            direction += (share - turned.dot(direction) / product) * moved
        return direction

    def _step(self, direction: np.ndarray) -> bool:
        """A line search to Wolfe's weak conditions. Return whether it rose."""
        rise, low, high, size, best = self.slope @ direction, 0.0, np.inf, 1.0, None
        for _ in range(40):
            if not size * rise > max(1e-15 * abs(self.value), self._least_share * min(rise, 1)):
                break
            value, slope = checked(self._evaluate, x := self.x + size * direction)
            if value > self.value + 1e-4 * size * rise:
                low, best = size, (x, value, slope)
                if slope @ direction < 0.9 * rise or high < 1.5 * low:
                    break
            else:
                high = size
            size = 4 * size if high == np.inf else (low + high) / 2 if low else size / 4
        if best is None:
            return False
        moved, turned = best[0] - self.x, self.slope - best[2]
        if (product := moved @ turned) > 0 and (norm := turned @ self._scaled(turned)) > 0:
            self._pairs.append((moved, turned, product))
            self._gain = product / norm
        self.x, self.value, self.slope = best
        self.history.append(self.value)
        return True
