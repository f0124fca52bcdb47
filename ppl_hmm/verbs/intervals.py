"""Central intervals of draws."""

import math
from typing import Any

import numpy as np


def interval_of(draws: np.ndarray, prob: Any) -> tuple[np.ndarray, np.ndarray]:
    """Equal-tailed, along the first axis. The ends are draws themselves, so those of counts are counts."""
    if not isinstance(prob, float | np.floating) or not 0 < prob < 1:
        raise ValueError(f"prob: expected a probability between 0 and 1, such as 0.9, got {prob!r}.")
    # np.quantile's "inverted_cdf", which takes twenty times as long on the few draws of one switch.
    places = [max(math.ceil(len(draws) * (share / 2) - 1), 0) for share in (1 - prob, 1 + prob)]
    lower, upper = np.partition(draws, places, 0)[places]
    return lower, upper
