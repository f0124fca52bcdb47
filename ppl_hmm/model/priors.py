"""Priors that Pyro lacks, and reading the conjugate ones as arrays."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import gammaln
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_hmm.chain.declaration import as_numpy, as_tensor
from ppl_hmm.kernels.dirichlet import FIXED

# What a prior is wanted for. It adds nothing for "mle", and its mode and its draws differ in what it adds.
Use = Literal["mle", "map", "draw"]


class InverseWishart(dist.TorchDistribution):
    """The conjugate prior of a covariance matrix (D, D). Its mean is `scale / (df - D - 1)`."""

    arg_constraints: ClassVar[dict[str, Any]] = {"df": constraints.positive, "scale": constraints.positive_definite}
    support = constraints.positive_definite

    def __init__(self, df: Any, scale: Any, validate_args: bool | None = None) -> None:
        scale = as_tensor(scale)
        df = as_tensor(df).to(scale.dtype)
        if validate_args is not False and (scale.dim() < 2 or not (df > scale.shape[-1] - 1).all()):
            raise ValueError(
                f"InverseWishart: expected a scale (D, D) and df above D - 1, "
                f"got {tuple(scale.shape)} and {df.tolist()}."
            )
        batch = df.shape if df.shape == scale.shape[:-2] else torch.broadcast_shapes(df.shape, scale.shape[:-2])
        self.df, self.scale = df.expand(batch), scale.expand(*batch, -1, -1)
        super().__init__(batch, scale.shape[-2:], validate_args=validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "InverseWishart":
        return InverseWishart(self.df.expand(batch_shape), self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        spare = (self.df - self.event_shape[0] - 1)[..., None, None]
        return torch.where(spare > 0, self.scale / spare, torch.nan)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        size = self.event_shape[0]
        diagonal = dist.Chi2(self.df[..., None] - torch.arange(size)).sample(sample_shape).sqrt()
        bartlett = (
            torch.randn(self._extended_shape(sample_shape), dtype=diagonal.dtype).tril(-1) + diagonal.diag_embed()
        )
        root = torch.linalg.solve_triangular(bartlett, torch.linalg.cholesky(self.scale).mT, upper=False)
        return root.mT @ root

    def log_prob(self, value: Tensor) -> Tensor:
        size, lower = self.event_shape[0], torch.linalg.cholesky(value)
        root = torch.linalg.cholesky(self.scale).to(lower.dtype)
        whitened = torch.linalg.solve_triangular(lower, root, upper=False)
        return (
            self.df * (root.diagonal(0, -2, -1).log().sum(-1) - size * math.log(2) / 2)
            - torch.mvlgamma(self.df / 2, size)
            - (self.df + size + 1) * lower.diagonal(0, -2, -1).log().sum(-1)
            - whitened.square().sum((-2, -1)) / 2
        )


class RootInverseGamma(dist.TorchDistribution):
    """A standard deviation whose square is `InverseGamma(concentration, rate)`."""

    arg_constraints: ClassVar[dict[str, Any]] = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.positive

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = torch.broadcast_tensors(as_tensor(concentration), as_tensor(rate))
        super().__init__(self.rate.shape, validate_args=validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "RootInverseGamma":
        return RootInverseGamma(self.concentration.expand(batch_shape), self.rate, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return dist.Gamma(self.concentration, self.rate).sample(sample_shape).rsqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        return dist.Gamma(self.concentration, self.rate).log_prob(value**-2) + math.log(2) - 3 * value.log()


class FlatInLogs(dist.TorchDistribution):
    """Nearly flat in log x within a factor `reach` of `centre`, and falling fast beyond, so that x cannot run off.

    It is the generalised inverse Gaussian with density proportional to exp(-(x / centre + centre / x) / reach) / x.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"centre": constraints.positive, "reach": constraints.positive}
    support = constraints.positive

    def __init__(self, centre: Any, reach: Any = 200.0, validate_args: bool | None = None) -> None:
        self.centre, self.reach = torch.broadcast_tensors(as_tensor(centre), as_tensor(reach))
        super().__init__(self.centre.shape, validate_args=validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "FlatInLogs":
        return FlatInLogs(self.centre.expand(batch_shape), self.reach, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape, limit = self._extended_shape(sample_shape), (1 + 20 * self.reach).acosh()
        logs = torch.full(shape, torch.nan, dtype=self.centre.dtype)
        while logs.isnan().any():
            tried = limit * (2 * torch.rand_like(logs) - 1)
            is_kept = logs.isnan() & (torch.rand_like(logs).log() < 2 * (1 - tried.cosh()) / self.reach)
            logs = torch.where(is_kept, tried, logs)
        return self.centre * logs.exp()

    def log_prob(self, value: Tensor) -> Tensor:
        ratio, log_constant = value / self.centre, (2 * torch.special.modified_bessel_k0(2 / self.reach)).log()
        return -(ratio + 1 / ratio) / self.reach - value.log() - log_constant


class BetaPrime(dist.TorchDistribution):
    """A rate: like x ** (concentration1 - 1) below `scale`, and x ** -(concentration0 + 1) above. MAP takes it in logs.

    However far the data lie from `scale`, it counts for no more events than its concentrations.
    """

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("concentration1", "concentration0", "scale"), constraints.positive
    )
    support = constraints.positive

    def __init__(self, concentration1: Any, concentration0: Any, scale: Any, validate_args: bool | None = None) -> None:
        given = torch.broadcast_tensors(*map(as_tensor, (concentration1, concentration0, scale)))
        self.concentration1, self.concentration0, self.scale = given
        super().__init__(self.scale.shape, validate_args=validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> "BetaPrime":
        return BetaPrime(self.concentration1, self.concentration0, self.scale.expand(batch_shape), validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        above, below = (dist.Gamma(own, 1.0).sample(sample_shape) for own in (self.concentration1, self.concentration0))
        return self.scale * above / below

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, ratio = self.concentration1, self.concentration0, value / self.scale
        constant = (a + b).lgamma() - a.lgamma() - b.lgamma() - self.scale.log()
        return constant + (a - 1) * ratio.log() - (a + b) * ratio.log1p()

    def log_mode_factor(self, value: Tensor) -> Tensor:
        return value.log()


def is_exactly(prior: Distribution | None, name: str) -> bool:
    return is_class(type(prior), name) and "log_prob" not in vars(prior)


def is_class(kind: type, name: str) -> bool:
    """Whether this is torch's or Pyro's distribution of that name. A subclass may have any density."""
    return kind in (getattr(dist, name), getattr(torch.distributions, name, None))


def argument(prior: Distribution, name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(shape)
    array[...] = as_numpy(getattr(prior, name))
    return array


class PseudoCounts(NamedTuple):
    """What a prior adds to the counts, or FIXED; and the constant that completes the kernels' log density."""

    added: np.ndarray
    log_constant: float


def dirichlet_counts(concentration: np.ndarray | None, values: np.ndarray | None, shape: Any, use: Use) -> PseudoCounts:
    """Of a Dirichlet on the shares that a row's free entries take of what its fixed `values` leave; or of no prior."""
    if concentration is None:
        return PseudoCounts(np.zeros(shape) if values is None else np.where(np.isnan(values), 0.0, FIXED), 0.0)
    free = np.ones(shape, bool) if values is None else np.isnan(values)
    concentration = np.where(free, concentration, 1.0)
    totals = (concentration * free).sum(-1)
    log_constant = float(gammaln(totals[totals > 0]).sum() - gammaln(concentration).sum())
    if use == "map":
        # With a concentration below one the density has no mode, so that row's is taken in softmax coordinates.
        concentration -= concentration.min(-1, keepdims=True) >= 1
    if values is not None:  # the kernels take the density of the entries themselves, not of their shares
        left = np.where(free.any(-1), 1 - np.nansum(values, -1), 1.0)
        log_constant -= float((((concentration - (use == "draw")) * free).sum(-1) * np.log(left)).sum())
    return PseudoCounts(np.where(free, concentration, FIXED), log_constant)


def describe(prior: Distribution) -> dict[str, Any]:
    """A prior's name and arguments, without the dimensions along which they repeat."""
    arguments = {}
    for name in ("covariance_matrix", "loc") if is_exactly(prior, "MultivariateNormal") else prior.arg_constraints:
        if isinstance(
            value := vars(prior).get(name, getattr(prior, name, None) if name not in ("probs", "logits") else None),
            Tensor,
        ):
            array = as_numpy(value)
            while array.ndim and (array == array[0]).all():
                array = array[0]
            arguments[name] = array.tolist()
    return {"distribution": type(prior).__name__, **arguments}
