"""Penalised splines as designs whose coefficients are independent, with one scale (Eilers and Marx, 1996)."""

from typing import Any, NamedTuple

import numpy as np

FEWEST_KNOTS, MOST_KNOTS = 4, 200

# The four cubic B-splines that cover an interval, by power of the place within it.
_CUBICS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6

State = dict[str, Any]  # its "ends", and the "map" (k, terms) from its coefficients to the B-splines'


class Spline(NamedTuple):
    """`k` cubic B-splines on even knots, with a penalty on their coefficients' second differences.

    What has no penalty is left out: the constant, and unless it has a `period` the straight line.
    """

    k: int = 10
    period: float | None = None

    def learned(self, title: str, x: np.ndarray) -> State:
        """Over these values, its terms are orthogonal to each other and to the line, and the curve's variance is 1."""
        free = 1 if self.period else 2
        if (count := len(np.unique(x % self.period if self.period else x))) <= free:
            raise ValueError(f"{title}: expected over {free} distinct values, got {count}. Make it an ordinary term.")
        margin = np.ptp(x) / 1000
        ends = [0.0, self.period] if self.period else [float(x.min() - margin), float(x.max() + margin)]
        eye, basis = np.eye(self.k), self._basis(x, ends)
        bends = np.roll(eye, 1, 0) - 2 * eye + np.roll(eye, -1, 0) if self.period else np.diff(eye, 2, 0)
        whitened, line = np.linalg.pinv(bends, 1e-9), np.vander(np.linspace(-1, 1, self.k), free)
        whitened -= line @ np.linalg.lstsq(basis @ line, basis @ whitened)[0]
        whitened = whitened @ np.linalg.svd(whitened, full_matrices=False)[2][: self.k - free].T
        sizes, directions = np.linalg.eigh(whitened.T @ (basis.T @ basis / len(x)) @ whitened)
        found = whitened @ directions[:, ::-1] / np.sqrt(sizes.sum())
        signs = np.sign(np.sqrt(np.arange(2, self.k + 2)) ** 9 @ found)  # which would otherwise depend on the library
        return {"ends": ends, "map": (found * np.where(signs, signs, 1)).tolist()}

    def design(self, x: np.ndarray, state: State) -> np.ndarray:
        return self._basis(x, state["ends"]) @ np.array(state["map"])

    def _basis(self, x: np.ndarray, ends: list[float]) -> np.ndarray:
        """The B-splines (values, k). Beyond their ends they go on as straight lines."""
        intervals = self.k if self.period else self.k - 3
        places = ((x % self.period if self.period else x) - ends[0]) / (ends[1] - ends[0]) * intervals
        first = np.floor(places).clip(0, intervals - 1).astype(np.int64)
        within = (places - first).clip(0, 1)
        powers = np.vander(within, 4, increasing=True)
        powers[:, 1:] += (places - first - within)[:, None] * np.arange(1, 4) * powers[:, :3]
        basis = np.zeros((len(x), self.k))
        np.put_along_axis(basis, (first[:, None] + np.arange(4)) % self.k, powers @ _CUBICS, 1)
        return basis

    def is_sound(self, state: Any, terms: int) -> bool:
        """Whether it could have learned this, which any file may have held."""
        if not isinstance(state, dict) or state.keys() != {"ends", "map"}:
            return False
        ends, found = (np.array(state[key], object) for key in ("ends", "map"))
        return (
            (ends.shape, found.shape) == ((2,), (self.k, terms))
            and all(type(value) is float and np.isfinite(value) for value in (*ends, *found.flat))
            and ends[0] < ends[1]
        )
