"""The distribution of each observed column in each state: its cumulative probabilities, and its density."""

from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import scipy  # scipy.stats is slow to import, and loads on first use
import torch
from torch import Tensor
from torch import distributions as dist

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.chain.running import bounded_log_prob, scores_as, support_of

_MOST_SUMMED = 10**4  # past this count, a discrete distribution is not summed from zero
_SAMPLES = 4000  # in all, for an emission whose cdf has no formula
MOST_AT_ONCE = 2**22


def resultant(emission: dist.Distribution | None, values: Tensor) -> Tensor:
    """The mean sine and cosine, of the columns that hold angles."""
    zeros = torch.zeros(torch.broadcast_shapes(values.shape, () if emission is None else emission.shape()))
    if emission is None:
        return torch.stack([zeros, zeros + 1])
    if scores_as(inner := _margins(emission), dist.MixtureSameFamily):
        axis, weights = -1 - len(inner.event_shape), inner.mixture_distribution.probs
        each = resultant(inner.component_distribution, values.unsqueeze(axis))
        return (weights[(..., *[None] * len(inner.event_shape))] * each).sum(axis)
    if scores_as(inner, dist.VonMises):
        length = torch.special.i1e(inner.concentration) / torch.special.i0e(inner.concentration)
    elif (length := getattr(inner, "mean_cosine", None)) is None:
        return torch.stack([zeros, zeros])
    length = length + zeros
    return torch.stack([length * inner.loc.sin(), length * inner.loc.cos()])


def cumulative(draws: int, emission: dist.Distribution | None, values: Tensor) -> Tensor:
    """P(X < x) and P(X <= x), which are to be averaged over so many `draws` of the parameters.

    Where there is no formula, that average is the observation's rank among the samples of all the draws, which is as
    uniform. Angles run from -pi to pi.
    """
    if emission is None:
        return torch.stack([values > 0, values >= 0])
    if scores_as(emission, dist.Multinomial):  # its score is given each step's own total
        least, most = (totals := values.sum(-1, keepdim=True)).aminmax()
        emission = dist.Binomial(most if least == most else totals, emission.probs, validate_args=False)
    return torch.stack(_by_formula(_margins(emission), values) or _by_rank(emission, values, draws))


def _margins(emission: dist.Distribution) -> dist.Distribution:
    """Its columns one by one, as a last batch dimension, where they have a form of their own."""
    while scores_as(emission, dist.Independent):
        emission = emission.base_dist
    if scores_as(emission, dist.MultivariateNormal):
        return dist.Normal(emission.loc, emission.variance.sqrt())
    if scores_as(emission, dist.Dirichlet):
        return dist.Beta(emission.concentration, emission.concentration.sum(-1, keepdim=True) - emission.concentration)
    return emission


def _by_formula(emission: dist.Distribution, values: Tensor) -> tuple[Tensor, Tensor] | None:
    if emission.event_shape:
        return None
    if support_of(emission).is_discrete:
        least = torch.as_tensor(getattr(emission.support, "lower_bound", 0))
        if not 0 <= values.min() <= values.max() <= _MOST_SUMMED or (least < 0).any():
            return None
        return _summed(emission, values)
    if scores_as(emission, dist.VonMises):
        twin = scipy.stats.vonmises(as_numpy(emission.concentration), as_numpy(emission.loc))
        return (upto := torch.from_numpy(twin.cdf(as_numpy(values)) - twin.cdf(-np.pi))), upto
    if (twin := _in_scipy(emission)) is not None:
        return (upto := torch.from_numpy(twin.cdf(as_numpy(values)))), upto
    with suppress(NotImplementedError, ValueError):
        return (upto := emission.cdf(values).nan_to_num()), upto  # NaN below the support
    return None


def _summed(emission: dist.Distribution, values: Tensor) -> tuple[Tensor, Tensor]:
    counts = torch.arange(float(values.max()) + 1)
    below = upto = torch.zeros(torch.broadcast_shapes(values.shape, emission.batch_shape))
    emission = copy(emission)
    _compat.set_validation(emission, False)  # a count may exceed one state's bound
    for part in counts.split(max(1, MOST_AT_ONCE // emission.batch_shape.numel())):
        probs = bounded_log_prob(emission, part.reshape(-1, *[1] * below.dim())).exp()
        totals = torch.cat([torch.zeros_like(probs[:1]), probs.cumsum(0)]).expand(-1, *below.shape)
        places = (values - part[0]).long()
        below, upto = (
            so_far + totals.gather(0, ends.clamp(0, len(part)).expand(1, *below.shape))[0]
            for so_far, ends in ((below, places), (upto, places + 1))
        )
    return below, upto


def _in_scipy(emission: dist.Distribution) -> Any:
    """Common distributions for which torch has no cdf."""
    if scores_as(emission, dist.StudentT):
        return scipy.stats.t(*map(as_numpy, (emission.df, emission.loc, emission.scale)))
    if scores_as(emission, dist.Beta):
        return scipy.stats.beta(*map(as_numpy, (emission.concentration1, emission.concentration0)))
    return None


def _by_rank(emission: dist.Distribution, values: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    below = upto = torch.zeros(torch.broadcast_shapes(values.shape, emission.shape()))
    size, samples = max(1, MOST_AT_ONCE // below.numel()), -(-_SAMPLES // draws)
    for start in range(0, samples, size):
        drawn = emission.sample((min(size, samples - start),))
        drawn = drawn.reshape(len(drawn), *[1] * (below.dim() + 1 - drawn.dim()), *drawn.shape[1:])
        below, upto = below + (drawn < values).sum(0), upto + (drawn <= values).sum(0)
    own = 1 / draws  # the observation counts once among all the samples, not once among each draw's
    return below / (samples + own), (upto + own) / (samples + own)


NO_MARGINS = "emission: a column of {} has no density of its own to draw. Use ph.posterior_predictive or ph.residuals."


def declared_log_densities(origin: Declaration, column: int, grid: np.ndarray) -> Tensor:
    """(grid, steps, K)."""
    margins, event = _margins(origin.emission), len(origin.emission.event_shape)
    if margins.event_shape:
        raise ValueError(NO_MARGINS.format(type(margins).__name__))
    margins = copy(margins)
    _compat.set_validation(margins, False)
    logs = bounded_log_prob(margins, torch.tensor(grid).reshape(-1, *[1] * len(margins.batch_shape)))
    return origin.observed.flatten((logs.flatten(-event)[..., column] if event else logs).movedim(0, -2), 2).movedim(
        1, 0
    )


def holds_angles(emission: Any) -> bool:
    while wrapped := getattr(emission, "base_dist", None) or getattr(emission, "component_distribution", None):
        if isinstance(emission, torch.distributions.TransformedDistribution):
            return False
        emission = wrapped
    return isinstance(emission, torch.distributions.VonMises)
