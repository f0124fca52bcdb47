"""Emission(dist.Multinomial) on arrays. To build torch's distribution takes longer than a short verb."""

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import gammaln

from ppl_hmm.model.family import row_sums


def is_one(part: Any) -> bool:
    """A subclass may have a density of its own."""
    return vars(part).get("kind") in (dist.Multinomial, torch.distributions.Multinomial)


def is_legal(counts: np.ndarray, most: float) -> np.ndarray:
    return (row_sums(np.abs(counts - np.floor(np.abs(counts)))) == 0) & (row_sums(counts) <= most)


def log_orders(counts: np.ndarray) -> np.ndarray:
    """The log of the number of orders in which each step's counts could have come."""
    return gammaln(row_sums(counts) + 1) - row_sums(gammaln(counts + 1))


def scores(probs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(steps, K), from `probs` (K, D). A missing step scores as one with no trials does: zero."""
    counts, is_zero = np.fmax(counts, 0), probs == 0
    found = counts @ np.log(probs + is_zero).T + log_orders(counts)[:, None]
    return np.where(counts @ is_zero.T > 0, -np.inf, found) if is_zero.any() else found
