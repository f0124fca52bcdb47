"""Penalised cubic splines, as designs whose coefficients are independent and have one scale."""

from typing import Any, NamedTuple

import numpy as np
import scipy

FEWEST_KNOTS, MOST_KNOTS = 3, 200

State = dict[str, Any]  # its "options", its "knots", and each term's "values" there (knots, terms)


class Spline(NamedTuple):
    """A cubic spline through `k` knots, with a penalty on its squared second derivative, summed by trapezoids.

    The knots are quantiles of the distinct values, beyond which it goes on straight; or are even over a `period`.
    What has no penalty is left out: the constant, and without a period the line.
    """

    k: int = 10
    period: float | None = None

    def learned(self, title: str, x: np.ndarray) -> State:
        """Over these values, its terms are orthogonal to each other and to the line, and their variances sum to 1."""
        free, distinct = 1 if self.period else 2, np.unique(x % self.period if self.period else x)
        if len(distinct) <= free:
            raise ValueError(f"{title}: expected over {free} distinct values, got {len(distinct)}. Leave out the s().")
        if self.period:
            knots, values = np.linspace(0, self.period, self.k + 1), np.eye(self.k)[np.arange(self.k + 1) % self.k]
        else:
            knots = np.quantile(distinct, np.linspace(0, 1, min(self.k, len(distinct))))
            values = np.eye(len(knots))
        places, gaps = self._places(knots, knots), np.pad(np.diff(knots) / np.ptp(knots), 1)
        bends = self._curves(knots, values)(places, 2) * np.sqrt(gaps[1:] + gaps[:-1])[:, None]
        _, sizes, directions = np.linalg.svd(bends, full_matrices=False)
        values, line = values @ directions[:-free].T / sizes[:-free], np.vander(places, free)
        design, lines = (self.design(x, {"knots": knots, "values": each}) for each in (values, line))
        trend = np.linalg.lstsq(lines, design)[0]
        sizes, directions = np.linalg.eigh((design := design - lines @ trend).T @ design / len(x))
        values = (values - line @ trend) @ directions[:, ::-1] / np.sqrt(sizes.sum())
        signs = np.where(np.exp(4 * places) @ values < 0, -1, 1)  # which would otherwise depend on the library
        values[-1] = values[0 if self.period else -1]  # to the last digit
        return {"options": list(self), "knots": knots.tolist(), "values": (values * signs).tolist()}

    def design(self, x: np.ndarray, state: State) -> np.ndarray:
        curves, places = self._curves(state["knots"], state["values"]), self._places(x, state["knots"])
        if self.period:
            return curves(places)
        within = places.clip(0, 1)
        return curves(within) + (places - within)[:, None] * curves([0, 1], 1)[(places > 1) * 1]

    def _places(self, x: Any, knots: Any) -> np.ndarray:
        return (np.asarray(x) - knots[0]) / (knots[-1] - knots[0])

    def _curves(self, knots: Any, values: Any) -> Any:
        ends = "periodic" if self.period else "natural"
        return scipy.interpolate.CubicSpline(self._places(knots, knots), values, bc_type=ends)

    def is_sound(self, state: Any, terms: int) -> bool:
        """Whether it could have learned this, which any file may have held."""
        if (
            not isinstance(state, dict)
            or state.keys() != {"options", "knots", "values"}
            or state["options"] != list(self)
        ):
            return False
        knots, values = (np.array(state[key], object) for key in ("knots", "values"))
        return (
            (knots.shape, values.shape) == ((terms + 2,), (terms + 2, terms))
            and all(type(value) is float and np.isfinite(value) for value in (*knots, *values.flat))
            and bool((np.diff(knots) > 0).all())
            and (not self.period or list(values[0]) == list(values[-1]))
        )
