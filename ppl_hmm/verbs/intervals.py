"""Central intervals of draws."""

import math
from typing import Any

import numpy as np

from ppl_hmm.inference.unconstrained import check_prob


def interval_of(draws: np.ndarray, prob: Any) -> tuple[np.ndarray, np.ndarray]:
    """Equal-tailed, along the first axis. The ends are draws themselves, so those of counts are counts."""
    check_prob(prob)
    # np.quantile's "inverted_cdf", which takes twenty times as long on the few draws of one switch.
    places = [max(math.ceil(len(draws) * (share / 2) - 1), 0) for share in (1 - prob, 1 + prob)]
    lower, upper = np.sort(draws, 0)[places]  # sorting is vectorised, and selecting two places is not
    return lower, upper
