"""The sticky HDP: a prior of `A` under which the data use as many of the states as they need."""

import math
from numbers import Real
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppl_hmm.model.hierarchical import Hierarchical
from ppl_hmm.model.parameters import Parameter, Partial, Shared
from ppl_hmm.model.priors import is_exactly

MOST_HDP_STATES = 200
LEAST_SHARE = 0.01  # of the steps, in a state that counts as used
SCALARS = ("A_alpha", "A_gamma", "A_kappa")
_RANGE = 1e-6, 1e12  # of a concentration, within which the ratios of gamma functions keep some digits


class WeakLimit(Hierarchical):
    """Dirichlet(gamma / K): the states' overall popularity, beta."""

    reads = ("A_gamma",)

    def _concentration(self, *sites: torch.Tensor) -> torch.Tensor:
        return (sites[0] / self.states).expand(self.states)


class AboutBeta(Hierarchical):
    """Dirichlet(alpha beta): a sequence starts as if by a move, so in the states that are used."""

    reads = ("A_alpha", "A_beta")

    def _concentration(self, *sites: torch.Tensor) -> torch.Tensor:
        return sites[0] * sites[1]


class StickyHDP(Hierarchical):
    """The weak limit of the sticky HDP-HMM's prior of `A`. The model's number of states is then only a limit.

        beta ~ Dirichlet(gamma / K),    A[i] ~ Dirichlet(alpha beta + kappa [j = i])

    A larger `gamma` uses more states, a larger `alpha` makes their rows more alike, and `kappa` lengthens the stays.
    Each is a number, a Gamma or LogNormal prior, or left out and learned. Results name them `A_alpha` and so on.
    Unless `pi` is given, it is Dirichlet(alpha beta).

    >>> import ppl_hmm as ph
    >>> list(ph.HMM(30, A=StickyHDP(kappa=50), emission=ph.Poisson()).parameters)
    ['pi', 'A_alpha', 'A_gamma', 'A_kappa', 'A_beta', 'A', 'rate']
    """

    reads = ("A_alpha", "A_beta", "A_kappa")

    def __init__(self, alpha: Any = None, gamma: Any = None, kappa: Any = None, *, states: int = 0) -> None:
        self.alpha = _checked("alpha", alpha, dist.LogNormal(*_doubles(1.0, 1.5)))
        # A state split into two twins fits as well as before, so under a vaguer gamma twins take much of the mass.
        self.gamma = _checked("gamma", gamma, dist.Gamma(*_doubles(4.0, 100.0)))
        self.kappa = _checked("kappa", kappa, dist.LogNormal(*_doubles(3.0, 2.5)))
        super().__init__(states)

    def __repr__(self) -> str:
        return f"StickyHDP(alpha={self.alpha!r}, gamma={self.gamma!r}, kappa={self.kappa!r})"

    def _concentration(self, *sites: torch.Tensor) -> torch.Tensor:
        alpha, beta, kappa = sites
        return alpha * beta + kappa * torch.eye(self.states, dtype=torch.float64)

    def sites(self) -> dict[str, Parameter]:
        supports, given = ("positive", "positive", "nonnegative"), (self.alpha, self.gamma, self.kappa)
        sites = [Parameter(name, support, ()).given(own) for name, support, own in zip(SCALARS, supports, given)]  # type: ignore[arg-type]
        return {
            site.name: site
            for site in [*sites, Parameter("A_beta", "simplex", ("state",), prior=WeakLimit(self.states))]
        }


def with_sized_prior(pi: Any, A: Any, count: int, durations: Any) -> tuple[Any, Any]:
    """`HMM`'s arguments, with any StickyHDP made for so many states."""
    if isinstance(A, Partial | Shared) and isinstance(A.prior, StickyHDP):
        raise ValueError("A: a StickyHDP is the prior of the whole matrix. Pass it alone, as A=ph.StickyHDP().")
    if not isinstance(A, StickyHDP):
        return pi, A
    if count > MOST_HDP_STATES:
        raise ValueError(
            f"states: a StickyHDP takes at most {MOST_HDP_STATES}, which is the limit, got {count}. Ask for fewer: "
            "two or three times as many as you expect is enough."
        )
    if durations is not None:
        raise ValueError("durations: a StickyHDP has its own law of stays, set by kappa. Leave out one of the two.")
    return AboutBeta(count) if pi is None else pi, StickyHDP(A.alpha, A.gamma, A.kappa, states=count)


def _doubles(*values: float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _checked(name: str, given: Any, default: Distribution) -> float | Distribution:
    if given is None:
        return default
    if any(is_exactly(given, kind) for kind in ("Gamma", "LogNormal")) and not given.batch_shape:
        return given
    number = given.item() if isinstance(given, np.ndarray | torch.Tensor) and given.ndim == 0 else given
    least = 0.0 if name == "kappa" else _RANGE[0]
    if isinstance(number, Real) and not isinstance(number, bool) and least <= float(number) <= _RANGE[1]:
        return float(number)
    raise ValueError(
        f"{name}: expected a number from {least:g} to {_RANGE[1]:g}, or one Gamma or LogNormal prior, "
        f"got {given!r:.60}. Leave it out to learn it under the default prior."
    )


def log_density_terms(prior: Any) -> tuple[float, float, float, float]:
    """The log density of a scalar's log: the factors of that log, of its square and of the scalar, and a constant."""
    if is_exactly(prior, "Gamma"):
        shape, rate = float(prior.concentration), float(prior.rate)
        return shape, 0.0, -rate, shape * math.log(rate) - math.lgamma(shape)
    loc, variance = float(prior.loc), float(prior.scale) ** 2
    return loc / variance, -0.5 / variance, 0.0, -(loc**2 / variance + math.log(2 * math.pi * variance)) / 2
