"""Central intervals of draws."""

from typing import Any

import numpy as np


def interval_of(draws: np.ndarray, prob: Any) -> tuple[np.ndarray, np.ndarray]:
    """Equal-tailed, along the first axis. The ends are draws themselves, so those of counts are counts."""
    if not isinstance(prob, float | np.floating) or not 0 < prob < 1:
        raise ValueError(f"prob: expected a probability between 0 and 1, such as 0.9, got {prob!r}.")
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0, method="inverted_cdf")
    return lower, upper
