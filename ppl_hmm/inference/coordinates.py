"""Unconstrained coordinates for a site's support."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.distributions import Transform, biject_to, constraints

from ppl_hmm.chain.transforms import Sticks, Triangle

Kind = Literal["real", "positive", "bounded", "simplex"]


@dataclass(frozen=True)
class Unknown:
    """A site's place in the vector."""

    shape: tuple[int, ...]  # of its value
    free_shape: tuple[int, ...]
    place: slice
    kind: Kind

    def axes_of_size(self, size: int) -> list[int]:
        """The axes along which its value can be permuted. The inside of a Cholesky factor, say, cannot."""
        count = len(self.shape) - (0 if len(self.shape) == len(self.free_shape) else 2)
        return [axis for axis in range(count) if self.shape[axis] == size]

    def permuted(self, free: np.ndarray, axes: tuple[int, ...], order: np.ndarray) -> np.ndarray:
        """Rows of its coordinates, with its value put in `order` along these axes."""
        values = free.reshape(len(free), *self.free_shape)
        crosses_sticks = self.kind == "simplex" and len(self.shape) - 1 in axes
        if crosses_sticks:
            values = Sticks.logs(torch.from_numpy(values)).numpy()
        for axis in axes:
            values = values.take(order, axis + 1)
        return (Sticks.from_logs(torch.from_numpy(values)).numpy() if crosses_sticks else values).reshape(free.shape)


def coordinates_for(name: str, support: Any) -> tuple[Transform, Kind]:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.simplex)):
        return Sticks(), "simplex"
    if support in (constraints.positive_definite, constraints.lower_cholesky):
        return Triangle(squared=support is constraints.positive_definite), "positive"
    try:
        transform = biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"model: the site {name!r} has the support {support}, but gradient methods need a continuous one. Observe "
            "it, write it as a ph.hidden_chain, or sum it out with torch.logsumexp and pyro.factor."
        ) from None
    if hasattr(support, "lower_bound"):
        return transform, "bounded" if hasattr(support, "upper_bound") else "positive"
    return transform, "real"
