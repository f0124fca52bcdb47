"""The distributions that serve as default priors. They are weak at every scale, so that the data decide."""

import math
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from ppl_hmm.chain.declaration import as_tensor
from ppl_hmm.chain.transforms import FlooredCovariance, Triangle
from ppl_hmm.model.priors import InverseWishart


def default_dirichlet(width: int) -> Distribution:
    """At most 3 over a row, so that a large vocabulary is not drowned by its prior."""
    return dist.Dirichlet(torch.full((width,), min(0.5, 3 / width), dtype=torch.float64), validate_args=False)


def default_transitions(allowed: np.ndarray) -> Distribution:
    """Half a count for staying, and half a count shared by all the ways of leaving, however many there are."""
    is_staying = np.eye(len(allowed), dtype=bool)
    exits = np.maximum((allowed & ~is_staying).sum(1, keepdims=True), 1)
    return dist.Dirichlet(torch.from_numpy(np.where(is_staying, 0.5, 0.5 / exits)), validate_args=False)


def default_beta() -> Distribution:
    return dist.Beta(*torch.tensor([0.5, 0.5], dtype=torch.float64), validate_args=False)


class HalfStudentT(dist.TorchDistribution):
    """A positive number x, or `squared` its square: flat from `least` to about `scale`, and then falling as a power.

    Its density leaves out the constant that the floor `least` adds, and a draw below the floor is raised to it.
    MAP takes the mode of the density times x ** max(df - 2, 1). For the standard deviation about a regression on
    df - 3 terms, that is the mode in logs with the coefficients integrated out, which no few points can collapse.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "df": constraints.positive,
        "scale": constraints.positive,
        "least": constraints.nonnegative,
    }

    def __init__(
        self, df: Any, scale: Any, least: Any = 0.0, squared: bool = False, validate_args: bool | None = None
    ) -> None:
        self.df, self.scale, self.least = torch.broadcast_tensors(*map(as_tensor, (df, scale, least)))
        self.squared = bool(squared)
        super().__init__(self.scale.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.greater_than(self.least ** (1 + self.squared) * (1 - 1e-9))  # EM stops on the floor itself

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "HalfStudentT":
        return HalfStudentT(self.df.expand(batch_shape), self.scale, self.least, self.squared, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        drawn = dist.StudentT(self.df, 0.0, self.scale).sample(sample_shape).abs()
        return drawn.maximum(self.least) ** (1 + self.squared)

    def log_prob(self, value: Tensor) -> Tensor:
        df, ratio = self.df, value / self.scale**2 if self.squared else (value / self.scale) ** 2
        constant = ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (math.pi * df).log() / 2 - self.scale.log()
        return constant - (df + 1) / 2 * (ratio / df).log1p() + (-value.log() / 2 if self.squared else math.log(2))

    def log_mode_factor(self, value: Tensor) -> Tensor:
        power = (self.df - 2).clamp(min=1)
        return (power + 1) / 2 * value.log() if self.squared else power * value.log()


class MatrixF(dist.TorchDistribution):
    """A covariance matrix (D, D): `HalfStudentT` in every direction (Mulder and Pericchi, 2018), with `scale` squared.

    `least` is the floor of each value's standard deviation, given the values before it.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "df": constraints.positive,
        "scale": constraints.positive_definite,
        "least": constraints.independent(constraints.nonnegative, 1),
    }

    def __init__(self, df: Any, scale: Any, least: Any, validate_args: bool | None = None) -> None:
        self.df, self.scale, self.least = map(as_tensor, (df, scale, least))
        if self.scale.dim() != 2:
            raise ValueError(f"MatrixF: expected a scale (D, D), got {tuple(self.scale.shape)}.")
        super().__init__(self.df.shape, self.scale.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> Any:
        return FlooredCovariance(self.least * (1 - 1e-6))

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "MatrixF":
        return MatrixF(self.df.expand(batch_shape), self.scale, self.least, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        size = self.event_shape[0]
        root = torch.linalg.cholesky(self.df[..., None, None] * self.scale)
        root = root @ torch.randn(self._extended_shape(sample_shape), dtype=root.dtype)
        standard = InverseWishart(self.df + size - 1, torch.eye(size, dtype=root.dtype)).sample(sample_shape)
        lower = torch.linalg.qr((root @ torch.linalg.cholesky(standard)).mT, "r")[1].mT
        lower = lower * (self.least / lower.diagonal(0, -2, -1).abs()).clamp(min=1)[..., None, :]
        return lower @ lower.mT

    def log_prob(self, value: Tensor) -> Tensor:
        size, scale = self.event_shape[0], self.df[..., None, None] * self.scale
        tail = self.df + size - 1
        constant = torch.mvlgamma((tail + size) / 2, size) - torch.mvlgamma(tail / 2, size)
        constant = constant - torch.mvlgamma(torch.full_like(tail, size / 2), size) + tail * _log_root(scale)
        return constant - _log_root(value) - (tail + size) * _log_root(value + scale)

    def log_mode_factor(self, value: Tensor) -> Tensor:
        return (self.df + self.event_shape[0] - 2) * _log_root(value)


def _log_root(matrix: Tensor) -> Tensor:
    """Half the log determinant."""
    return torch.linalg.cholesky(matrix).diagonal(0, -2, -1).log().sum(-1)


@biject_to.register(FlooredCovariance)
def _(support: FlooredCovariance) -> Triangle:
    return Triangle(squared=True, floors=support.lower_bound)


class OrthogonalNormal(dist.TorchDistribution):
    """Coefficients (terms,) that are independent Normals in an orthogonal design: `root` @ coefficients are."""

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
        "root": constraints.independent(constraints.real, 2),
    }
    support = constraints.real_vector

    def __init__(self, loc: Any, scale: Any, root: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = torch.broadcast_tensors(as_tensor(loc), as_tensor(scale))
        self.root = as_tensor(root)
        if self.root.shape != self.loc.shape[-1:] * 2 or not self.loc.dim():
            raise ValueError(f"OrthogonalNormal: expected a root (terms, terms), got {tuple(self.root.shape)}.")
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:], validate_args=validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "OrthogonalNormal":
        return OrthogonalNormal(self.loc.expand(*batch_shape, -1), self.scale, self.root, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        drawn = dist.Normal(self.loc, self.scale).sample(sample_shape)
        return torch.linalg.solve_triangular(self.root, drawn[..., None], upper=True)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        each = dist.Normal(self.loc, self.scale, validate_args=False).log_prob(value @ self.root.T)
        return (each + self.root.diagonal().abs().log()).sum(-1)
