"""The distribution of each observed column in each state: its cumulative probabilities, and its density."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import scipy  # scipy.stats is slow to import, and loads on first use
import torch
from torch import Tensor
from torch import distributions as dist

from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.chain.running import bounded_log_prob, isolated, scores_as, support_of, unvalidated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.model.composite import Independent, Mixture, ZeroInflated
from ppl_hmm.model.emission import Emission
from ppl_hmm.model.part import Tensors
from ppl_hmm.queries.bound import Bound
from ppl_hmm.workflow.emissions import MOST_AT_ONCE, family_of, numbers_of

_MOST_SUMMED = 10**4  # past this count, a discrete distribution is not summed from zero
_SAMPLES = 4000  # in all, for an emission whose cdf has no formula
_ROWS = 100  # that stand for all the steps, where the emission changes from one to the next


# Two expectations at some values, under a distribution or, for None, under a point mass at zero.
Measure = Callable[[dist.Distribution | None, Tensor], Tensor]


def cumulative(bound: Bound, values: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """P(X < x) and P(X <= x) for each of the `values` in each state: (2, steps, K, ...), anything where x is missing.

    They are to be averaged over so many `draws` of the parameters. Where there is no formula, that average is the
    observation's rank among the samples of all the draws, which is as uniform. Angles run from -pi to pi.
    """
    return _measured(bound, partial(_cumulative, draws), values, seed)


def resultants(bound: Bound) -> np.ndarray:
    """The mean sine and cosine (2, steps, K, ...) in each state, of the columns that hold angles."""
    return _measured(bound, _resultant, numbers_of(bound), None)


@serial_torch()
def _measured(bound: Bound, measure: Measure, values: np.ndarray, seed: int | None) -> np.ndarray:
    numbers = torch.tensor(values, dtype=torch.float64)
    numbers = torch.where(numbers.isnan(), numbers.nanmedian(0).values.nan_to_num(), numbers)
    with isolated(seed), torch.no_grad(), unvalidated():
        if not isinstance(origin := bound.origin, Declaration):
            return as_numpy(_of_part(*family_of(bound), numbers[:, None], measure))
        laid_out = origin.observed.pad(numbers, numbers[0]).unsqueeze(-numbers.dim())
        found = measure(origin.emission, laid_out)
        return np.stack([as_numpy(origin.observed.flatten(each, numbers.dim())) for each in found])


def _of_part(part: Any, values: Tensors, numbers: Tensor, measure: Measure) -> Tensor:
    """`numbers` are (steps, 1 for each dimension that the part is repeated over, ...)."""
    if isinstance(part, Independent):
        streams = zip(part.streams.items(), numbers.unbind(-1))
        return torch.stack(
            [_of_part(each, part._own(key, values), column, measure) for (key, each), column in streams], -1
        )
    if not isinstance(part, Mixture | ZeroInflated):
        return measure(part.distribution(**values), numbers)
    chances, inner = part._split(values)
    if isinstance(part, ZeroInflated):
        drawn = _of_part(part.family, inner, numbers, measure)
        return chances * measure(None, numbers) + (1 - chances) * drawn
    axis, event = -1 - part.event_dim, (None,) * part.event_dim
    return (chances[(..., *event)] * _of_part(part.family, inner, numbers.unsqueeze(axis), measure)).sum(axis)


def _resultant(emission: dist.Distribution | None, values: Tensor) -> Tensor:
    zeros = torch.zeros(torch.broadcast_shapes(values.shape, () if emission is None else emission.shape()))
    if emission is None:
        return torch.stack([zeros, zeros + 1])
    if scores_as(inner := _margins(emission), dist.MixtureSameFamily):
        axis, weights = -1 - len(inner.event_shape), inner.mixture_distribution.probs
        each = _resultant(inner.component_distribution, values.unsqueeze(axis))
        return (weights[(..., *[None] * len(inner.event_shape))] * each).sum(axis)
    if not scores_as(inner, dist.VonMises):
        return torch.stack([zeros, zeros])
    length = torch.special.i1e(inner.concentration) / torch.special.i0e(inner.concentration) + zeros
    return torch.stack([length * inner.loc.sin(), length * inner.loc.cos()])


def _cumulative(draws: int, emission: dist.Distribution | None, values: Tensor) -> Tensor:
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
    emission._validate_args = False  # a count may exceed one state's bound
    for part in counts.split(max(1, MOST_AT_ONCE // emission.batch_shape.numel())):
        chances = bounded_log_prob(emission, part.reshape(-1, *[1] * below.dim())).exp()
        totals = torch.cat([torch.zeros_like(chances[:1]), chances.cumsum(0)]).expand(-1, *below.shape)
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


@serial_torch()
def densities(bound: Bound, column: int, grid: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """One column's density (grid, K) in each state, times the state's share of the steps, as `probs` give it."""
    rows = np.flatnonzero(probs.any(1))
    rows = rows[:: -(-len(rows) // _ROWS)]
    with isolated(), torch.no_grad(), unvalidated():
        if isinstance(origin := bound.origin, Declaration):
            logs = _declared_logs(origin, column, grid)[:, rows]
        else:
            (part, values), shape = family_of(bound), numbers_of(bound).shape[1:]
            rows = rows if any(len(value) > 1 for value in values.values()) else rows[:1]
            if isinstance(getattr(part, "family", part), Emission) and shape:
                raise ValueError(_NO_MARGINS.format(part.title()))
            numbers = np.full((len(grid) * len(rows), *shape), np.nan)  # so that the other columns are summed out
            numbers.reshape(len(numbers), -1)[:, column] = grid.repeat(len(rows))
            tiled = torch.from_numpy(np.tile(rows, len(grid)))  # here, torch would read NumPy's indices one by one
            values = {name: value[tiled] if len(value) > 1 else value for name, value in values.items()}
            logs = part.scores(values, numbers, 1).reshape(len(grid), len(rows), -1)
    weights = probs[rows] + 1e-300
    return (
        (np.nan_to_num(np.exp(as_numpy(logs)), posinf=0) * weights / weights.sum(0)).sum(1) * probs.sum(0) / probs.sum()
    )


_NO_MARGINS = "emission: a column of {} has no density of its own to draw. Use ph.posterior_predictive or ph.residuals."


def _declared_logs(origin: Declaration, column: int, grid: np.ndarray) -> Tensor:
    """(grid, steps, K)."""
    margins, event = _margins(origin.emission), len(origin.emission.event_shape)
    if margins.event_shape:
        raise ValueError(_NO_MARGINS.format(type(margins).__name__))
    margins = copy(margins)
    margins._validate_args = False
    logs = bounded_log_prob(margins, torch.tensor(grid).reshape(-1, *[1] * len(margins.batch_shape)))
    return origin.observed.flatten((logs.flatten(-event)[..., column] if event else logs).movedim(0, -2), 2).movedim(
        1, 0
    )
