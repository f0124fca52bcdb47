"""Unconstrained coordinates for a site's support."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.nn.functional import pad, softplus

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


class Sticks(Transform):
    """Stick-breaking, in logs. torch's own clips at machine epsilon, which would truncate a sparse Dirichlet."""

    domain, codomain = constraints.real_vector, constraints.simplex

    @staticmethod
    def logs(free: Tensor) -> Tensor:
        shifted = free - _log_remaining(free)
        # Not logsigmoid, which wakes torch's threads however few the values.
        return -pad(softplus(-shifted, threshold=40), (0, 1)) - pad(softplus(shifted, threshold=40).cumsum(-1), (1, 0))

    @staticmethod
    def from_logs(logs: Tensor) -> Tensor:
        free = logs[..., :-1] - logs.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:]
        return free + _log_remaining(free)

    def _call(self, free: Tensor) -> Tensor:
        return self.logs(free).exp()

    def _inverse(self, value: Tensor) -> Tensor:
        return self.from_logs(value.clamp(min=1e-15).log())

    def log_abs_det_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return self.logs(free).sum(-1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - 1)


def _log_remaining(free: Tensor) -> Tensor:
    return torch.arange(free.shape[-1], 0, -1, dtype=free.dtype).log()


class _Triangle(Transform):
    """A Cholesky factor, or `squared` its covariance: the diagonal's logs, then each row over its diagonal entry."""

    domain, codomain = constraints.real_vector, constraints.lower_cholesky

    def __init__(self, squared: bool) -> None:
        super().__init__()
        self._squared = squared

    def _call(self, free: Tensor) -> Tensor:
        size = math.isqrt(2 * free.shape[-1])
        unit = torch.eye(size, dtype=free.dtype).repeat(*free.shape[:-1], 1, 1)
        unit[(..., *torch.tril_indices(size, size, -1))] = free[..., size:]
        lower = unit * free[..., :size, None].exp()
        return lower @ lower.mT if self._squared else lower

    def _inverse(self, value: Tensor) -> Tensor:
        lower, size = torch.linalg.cholesky(value) if self._squared else value, value.shape[-1]
        diagonal = lower.diagonal(0, -2, -1)
        return torch.cat(
            [diagonal.log(), (lower / diagonal[..., None])[(..., *torch.tril_indices(size, size, -1))]], -1
        )

    def log_abs_det_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        size = value.shape[-1]
        if self._squared:
            return (size + 1) * free[..., :size].sum(-1) + size * math.log(2)
        return (free[..., :size] * torch.arange(1, size + 1)).sum(-1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


def coordinates_for(name: str, support: Any) -> tuple[Transform, Kind]:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.simplex)):
        return Sticks(), "simplex"
    if support in (constraints.positive_definite, constraints.lower_cholesky):
        return _Triangle(squared=support is constraints.positive_definite), "positive"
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
