"""A formula on the rates of a chain in continuous time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_hmm.model.arrays import Array, Coords, Values, library_of, like
from ppl_hmm.model.formula import Regression

_LEVEL_WIDTH = (
    3.0  # of a log rate. Panel data barely tell a small rate from a tiny one, where a wider prior would drift
)


class RateRegression(Regression):
    """Each allowed move has a log-linear rate."""

    def _predictors(self, coords: Coords) -> tuple[tuple[str, ...], Coords]:
        states, given = coords["state"], np.asarray(self.argument.values)
        self.allowed = self.is_free = np.isnan(given)
        self.references = np.arange(len(states))  # the diagonal, which has no predictor
        if not self.is_free.any() or (given > 0).any():
            raise ValueError(
                f"{self.name}: beside a Formula, expected 0 for a forbidden move and None for the others, "
                f"got {given.tolist()}."
            )
        return ("move",), {"move": [f"{states[i]} -> {states[j]}" for i, j in np.argwhere(self.is_free)]}

    def _linked(self, linear: Array) -> Array:
        xp, places = library_of(linear), self.is_free.cumsum().reshape(self.is_free.shape) * self.is_free
        return xp.concatenate([xp.zeros_like(linear[..., :1, :]), xp.exp(linear)], -2)[:, like(linear, places)]

    def _unlinked(self, value: np.ndarray) -> np.ndarray:
        rates = value[:, self.is_free]
        return np.log(np.maximum(rates, 1e-10 * rates.max(-1, keepdims=True)))

    def _level(self, prior: Any, typical: Callable[[], Values]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        centre = np.log(typical()[self.name][:, self.is_free].mean())
        return centre, np.array(_LEVEL_WIDTH), np.array(2.5)
