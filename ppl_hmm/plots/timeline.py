"""Sequences of any lengths and times, laid on the columns of one picture."""

from typing import Any, NamedTuple, Self

import numpy as np

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.hmm import HMM


class Timeline(NamedTuple):
    """A step's state holds until its sequence's next step. So it fills the columns from `starts` up to `stops`."""

    steps: Steps
    columns: int
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, steps: Steps, grid: np.ndarray, times: np.ndarray, entered: np.ndarray) -> Self:
        """With a column at each time of the `grid`. The state of each step was `entered` at or before its time."""
        starts = grid.searchsorted(entered)
        stops = np.where(is_last(steps), grid.searchsorted(times, "right"), np.roll(starts, -1))
        return cls(steps, len(grid), starts, stops)

    def _added(self, columns: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(columns, own, self.columns + 1)[:-1] for own in amounts.T])

    def shares(self, probs: np.ndarray, weights: np.ndarray, is_final: np.ndarray) -> np.ndarray:
        """Of the states (columns, K), among the sequences under way, which count by their `weights`.

        A sequence ends in a final state such as death, but stays there. Counting it for ever, while the others drop
        out, would swell that share. So it is Kaplan and Meier's estimate, and the other states divide the rest.
        """
        amounts = probs * weights.repeat(self.steps.lengths)[:, None]
        others = np.cumsum(self._added(self.starts, amounts) - self._added(self.stops, amounts), 0) * ~is_final
        others[others < 1e-9 * others.max()] = 0  # what rounding leaves of sequences that have ended
        gains = amounts - np.roll(amounts * ~is_last(self.steps)[:, None], 1, 0)
        hazards = normalised(others + self._added(self.starts, gains * is_final)) * is_final
        left = np.cumprod(1 - hazards.sum(1, keepdims=True), 0)
        return left * normalised(others) + np.cumsum(hazards * np.append([[1]], left[:-1], 0), 0)


def final_states(model: Any, count: int) -> np.ndarray:
    """Those that are never left, and at which a record in continuous time therefore ends."""
    is_continuous = isinstance(model, HMM) and model.transitions.is_continuous
    return model.transitions.is_absorbing if is_continuous else np.zeros(count, bool)


def is_last(steps: Steps) -> np.ndarray:
    return np.roll(steps.positions()[1] == 0, -1)


def normalised(totals: np.ndarray) -> np.ndarray:
    """Zero where no sequence is under way."""
    return totals / np.where((sums := totals.sum(1, keepdims=True)) > 0, sums, np.inf)
