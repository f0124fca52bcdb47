"""Maps from unconstrained coordinates onto supports, where torch has none or its own loses digits."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.nn.functional import pad, softplus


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


class Triangle(Transform):
    """A Cholesky factor, or `squared` its covariance: the diagonal's logs, then each row over its diagonal entry.

    With `floors`, the logs are of what the diagonal has above them.
    """

    domain, codomain = constraints.real_vector, constraints.lower_cholesky

    def __init__(self, squared: bool, floors: Tensor | float = 0.0) -> None:
        super().__init__()
        self._squared, self._floors = squared, floors

    def _call(self, free: Tensor) -> Tensor:
        size = math.isqrt(2 * free.shape[-1])
        unit = torch.eye(size, dtype=free.dtype).repeat(*free.shape[:-1], 1, 1)
        unit[(..., *torch.tril_indices(size, size, -1))] = free[..., size:]
        lower = unit * (self._floors + free[..., :size].exp())[..., None]
        return lower @ lower.mT if self._squared else lower

    def _inverse(self, value: Tensor) -> Tensor:
        lower, size = torch.linalg.cholesky(value) if self._squared else value, value.shape[-1]
        diagonal = lower.diagonal(0, -2, -1)
        return torch.cat(
            [
                (diagonal - self._floors).clamp(min=1e-9 * diagonal).log(),
                (lower / diagonal[..., None])[(..., *torch.tril_indices(size, size, -1))],
            ],
            -1,
        )

    def log_abs_det_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        size = value.shape[-1]
        logs = free[..., :size] if isinstance(self._floors, float) else (self._floors + free[..., :size].exp()).log()
        powers = size if self._squared else torch.arange(size)
        return (free[..., :size] + powers * logs).sum(-1) + self._squared * size * math.log(2)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


class FlooredCovariance(constraints.Constraint):
    """Covariance matrices whose Cholesky factors have diagonals above `lower_bound`."""

    event_dim = 2

    def __init__(self, lower_bound: Tensor) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return constraints.positive_definite.check(value)  # the floor is too fine for a matrix's rounding


class Linear(Transform):
    """Coefficients, from those of the orthonormal design that the upper triangle `root` maps onto theirs."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, root: np.ndarray, inverse: np.ndarray) -> None:
        super().__init__()
        self._root, self._inverse_root = torch.tensor(root), torch.tensor(inverse)

    def _call(self, free: Tensor) -> Tensor:
        return free @ self._inverse_root.T

    def _inverse(self, value: Tensor) -> Tensor:
        return value @ self._root.T

    def log_abs_det_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return self._inverse_root.diagonal().log().sum().expand(free.shape[:-1])
