"""Log densities that keep their digits, and their gradients, at the extremes that an optimiser reaches.

The usual formulas subtract log-gamma terms of size x log x to leave a number near 1, so by x = 1e15 only rounding is
left, and a fit climbs it. Here the large parts cancel on paper. Nothing branches on a value, so all of it compiles.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyro.distributions as pyro_dist
import torch
from torch import Tensor, where
from torch import distributions as dist
from torch.nn.functional import logsigmoid

from ppl_hmm import _compat

_LARGE = 100.0  # Below, lgamma cancels to within 1e-13. Above, two terms of Stirling's series are as good.


def stable_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """`distribution.log_prob(value)`, by a better formula where there is one. A subclass keeps a density of its own."""
    owner = next((kind for kind in type(distribution).__mro__ if kind in _FORMULAS or "log_prob" in vars(kind)), None)
    if owner not in _FORMULAS:
        return distribution.log_prob(value)
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        value = torch.as_tensor(value, dtype=torch.float64)
    _compat.validate_sample(distribution, value)
    density = _FORMULAS[owner](distribution, value)
    shape = distribution.batch_shape  # whose repeats a formula may have skipped
    return density.expand(np.broadcast_shapes(density.shape, shape)).contiguous()


def safe_log(probs: Tensor) -> Tensor:
    """log, with a gradient of zero rather than NaN at zero."""
    if not torch.is_grad_enabled():
        return probs.log()
    positive = probs > 0
    return where(positive, where(positive, probs, 1.0).log(), -torch.inf)


def given_as_probs(distribution: dist.Distribution) -> bool:
    return "probs" in vars(distribution) and _compat.given_parameter(distribution) is distribution.probs


def _unrepeated(x: Tensor) -> Tensor:
    """Undo a broadcast, such as that of a state's one `df` over a `loc` for every step."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x


def _or_one(count: Tensor) -> Tensor:
    return where(count > 0, count, 1.0)


def _stirling(x: Tensor) -> Tensor:
    """log x! - (x log x - x), which grows only as log x / 2."""
    x = _unrepeated(x)
    log_x, inverse = _or_one(x).log(), x.clamp(min=_LARGE).reciprocal()
    series = (log_x + math.log(2 * math.pi)) / 2 + inverse * (1 / 12 - inverse * inverse / 360)
    return where(x > _LARGE, series, (x + 1).lgamma() - x * (log_x - 1))


def _rest_of_lgamma(x: Tensor) -> Tensor:
    """lgamma(x) - (x log x - x)."""
    return _stirling(x) - x.log()


def _log_rising(x: Tensor, steps: Tensor | float) -> Tensor:
    """lgamma(x + steps) - lgamma(x)."""
    end = x + steps
    return _stirling(end) - _stirling(x) + (x - 1) * (steps / x).log1p() + steps * (end.log() - 1)


def _log_ratio(count: Tensor, gap: Tensor, log_mean: Tensor) -> Tensor:
    """count log(mean / count), where mean = count + gap. Near the count the gap has the digits, and far off the log."""
    is_near, divisor = gap.abs() < count / 2, _or_one(count)
    logs = where(is_near, (where(is_near, gap, 0.0) / divisor).log1p(), log_mean - divisor.log())
    return _times(count, logs)


def _times(count: Tensor, logs: Tensor) -> Tensor:
    """Zero times the log of an impossible outcome is zero."""
    return count * where(count > 0, logs, 0.0)


def _from_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    return logsigmoid(logits), logsigmoid(-logits)


def _from_probs(probs: Tensor) -> tuple[Tensor, Tensor]:
    return safe_log(probs), where(probs < 1, (-where(probs < 1, probs, 0.0)).log1p(), -torch.inf)


def _log_probs(d: Any) -> tuple[Tensor, Tensor]:
    """Of a success and of a failure. torch clamps both at machine epsilon."""
    return _from_probs(_unrepeated(d.probs)) if given_as_probs(d) else _from_logits(_unrepeated(d.logits))


def _binomial(wins: Tensor, losses: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """The counts need not be whole."""
    total, gap = wins + losses, losses * log_p.exp() - wins * log_q.exp()
    log_total = _or_one(total).log()
    many = _log_ratio(wins, gap, log_total + log_p) + _log_ratio(losses, -gap, log_total + log_q)
    # The same to 1e-10 for few wins, and at half the cost once compiled: they are data, so only one branch is kept.
    few = _times(wins, log_p + (log_total - _or_one(wins).log()))
    few = few + _times(losses, log_q + (wins.clamp(min=0) / _or_one(losses)).log1p())
    return where(wins > 1e4, many, few) + (_stirling(total) - _stirling(wins) - _stirling(losses))


def _negative_binomial(size: Tensor, count: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    size = _unrepeated(size)
    last_is_a_loss = safe_log(size / where(count > 0, size + count, 1.0))
    return _binomial(count, size, log_p, log_q) + where(count > 0, last_is_a_loss, 0.0)


def _poisson(d: Any, count: Tensor) -> Tensor:
    # Both large terms take the same rounded ratio, so its error cancels between them.
    unit = _or_one(count)
    ratio = d.rate / unit
    return count * where(count > 0, ratio, 1.0).log() - unit * (ratio - count / unit) - _stirling(count)


def _gamma(shape: Tensor, rate: Tensor, value: Tensor) -> Tensor:
    """Under a large shape the value is taken as a ratio to the mean, as in `_poisson`. Under a small one that could
    underflow. Only the coefficients differ, so each value still costs one log."""
    shape = _unrepeated(shape)
    is_large, log_rate = shape > _LARGE, rate.log()
    ratio = value * where(is_large, rate / shape, 1.0)
    constant = where(is_large, log_rate - _stirling(shape), shape * log_rate - shape.lgamma())
    linear = where(is_large, shape, rate) * (ratio - is_large.to(ratio.dtype))
    # xlogy's slope at a value of 0 would make the rate's NaN, so it takes only the value itself.
    power = (shape - 1) * where(value > 0, ratio, 1.0).log() + torch.xlogy(shape - 1, where(value > 0, 1.0, value))
    return power - linear + constant


def _dirichlet(shapes: Tensor, value: Tensor) -> Tensor:
    """Independent Gammas, given that their sum is 1."""
    total = shapes.sum(-1)
    return _gamma(shapes, total[..., None], value).sum(-1) + _rest_of_lgamma(total)


def multinomial(logits: Tensor, counts: Tensor) -> Tensor:
    """Independent Poissons, given their total. The gaps sum to zero, and take with them the rounding of the logits."""
    total = counts.sum(-1, keepdim=True)
    gaps = total * logits.exp() - counts
    each = _log_ratio(counts, gaps, _or_one(total).log() + logits) - gaps - _stirling(counts)
    return each.sum(-1) + _stirling(total[..., 0])


def _dirichlet_multinomial(shapes: Tensor, counts: Tensor) -> Tensor:
    """The counts and the shapes are each compared with their pooled shares, which miss them by opposite gaps."""
    possible = counts.clamp(min=0)  # a negative count is -inf by its factorial
    total, weight, pooled = possible.sum(-1, keepdim=True), shapes.sum(-1, keepdim=True), shapes + possible
    whole = total + weight
    gaps, log_shares = total * (shapes / whole) - possible * (weight / whole), pooled.log() - whole.log()
    each = _log_ratio(possible, gaps, _or_one(total).log() + log_shares) - _stirling(counts)
    each = (
        each
        + _log_ratio(shapes, -gaps, weight.log() + log_shares)
        + (_rest_of_lgamma(pooled) - _rest_of_lgamma(shapes))
    )
    return each.sum(-1) + (_stirling(total) + _rest_of_lgamma(weight) - _rest_of_lgamma(whole))[..., 0]


def _pair(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, second), -1)


def _student(df: Tensor, squares: Tensor, log_scale: Tensor, size: int) -> Tensor:
    half = _unrepeated(df) / 2
    half = half.clamp(max=torch.finfo(half.dtype).max ** 0.5)  # so that infinity gives the Normal
    constant = _log_rising(half, size / 2) - size / 2 * (2 * math.pi * half).log() - log_scale
    return constant - (half + size / 2) * (squares / (2 * half)).log1p()


def _multivariate_student(d: Any, value: Tensor) -> Tensor:
    whitened = torch.linalg.solve_triangular(d.scale_tril, (value - d.loc)[..., None], upper=False)
    log_scale = d.scale_tril.diagonal(0, -2, -1).log().sum(-1)
    return _student(d.df, whitened.square().sum((-2, -1)), log_scale, d.event_shape[0])


def _fisher(d: Any, value: Tensor) -> Tensor:
    probs = _from_logits((d.df1 / d.df2 * value).log())
    return _binomial(d.df1 / 2, d.df2 / 2, *probs) - (2 / d.df1 + 2 / d.df2).log() - value.log()


def _von_mises(d: Any, value: Tensor) -> Tensor:
    # The midpoint rule, over the angles at which the density is above exp(-32) of its peak, is good to 1e-11.
    twice = 2 * _unrepeated(d.concentration)
    reach = (32 / twice.clamp(min=32)).sqrt()  # as a share of the circle
    halves = reach[..., None] * ((torch.arange(16, dtype=twice.dtype, device=twice.device) + 0.5) * (math.pi / 32))
    area = 2 * math.pi * reach * (-twice[..., None] * halves.sin().square()).exp().mean(-1)
    return -twice * ((value - d.loc) / 2).sin().square() - area.log()


def _log_of_exponential(z: Tensor) -> Tensor:
    """An overflow in one state would make every gradient NaN."""
    is_beyond = z > math.log(torch.finfo(z.dtype).max) - 1
    return where(is_beyond, -torch.inf, z - where(is_beyond, 0.0, z).exp())


def _weibull(d: Any, value: Tensor) -> Tensor:
    return _log_of_exponential(d.concentration * (value / d.scale).log()) + d.concentration.log() - value.log()


def _kumaraswamy(d: Any, value: Tensor) -> Tensor:
    a, b = d.concentration1, d.concentration0
    z = a * value.log()
    log_rest = where(z < -1, (-z.clamp(max=-1).exp()).log1p(), (-z.expm1()).log())
    return (a * b).log() + (a - 1) * value.log() + (b - 1) * log_rest


def _skew_logistic(d: Any, value: Tensor) -> Tensor:
    below, above = _from_logits((value - d.loc) / d.scale)
    return (d.asymmetry / d.scale).log() + d.asymmetry * below + above


def _bernoulli(d: Any, value: Tensor) -> Tensor:
    log_p, log_q = _log_probs(d)
    return _times(value, log_p) + _times(1 - value, log_q)


def _geometric(d: Any, value: Tensor) -> Tensor:
    given = next(name for name in vars(d) if name in ("probs", "logits"))  # the other is stored once it is derived
    log_p, log_q = _from_probs(d.probs) if given == "probs" else _from_logits(d.logits)
    return log_p + _times(value, log_q)


def _zero_inflated(d: Any, value: Tensor) -> Tensor:
    log_gate, log_rest = _from_probs(d.gate) if "gate" in vars(d) else _from_logits(d.gate_logits)
    drawn = log_rest + stable_log_prob(d.base_dist, value)
    return where(value == 0, torch.logaddexp(log_gate, where(value == 0, drawn, 0.0)), drawn)


def _around_base(d: Any, value: Tensor) -> Tensor:
    """Its own formula, with its base's stable one inside."""
    twin, base = copy.copy(d), d.base_dist
    twin.base_dist = SimpleNamespace(log_prob=partial(stable_log_prob, base), event_shape=base.event_shape)
    _compat.set_validation(twin, False)
    return twin.log_prob(value)


_BY_NAME: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "Bernoulli": _bernoulli,
    "Beta": lambda d, x: _dirichlet(_compat.dirichlet_within(d).concentration, _pair(x, 1 - x)),
    "BetaBinomial": lambda d, x: _dirichlet_multinomial(
        _pair(d.concentration1, d.concentration0), _pair(x, d.total_count - x)
    ),
    "Binomial": lambda d, x: _binomial(x, d.total_count - x, *_log_probs(d)),
    "Dirichlet": lambda d, x: _dirichlet(d.concentration, x),
    "DirichletMultinomial": lambda d, x: _dirichlet_multinomial(d.concentration, x),
    "FisherSnedecor": _fisher,
    "FoldedDistribution": _around_base,
    "Gamma": lambda d, x: _gamma(d.concentration, d.rate, x),  # and Chi2
    "GammaPoisson": lambda d, x: _negative_binomial(d.concentration, x, *_from_logits(-d.rate.log())),
    "Geometric": _geometric,
    "Gumbel": lambda d, x: _log_of_exponential((d.loc - x) / d.scale) - d.scale.log(),
    "Independent": _around_base,
    "Kumaraswamy": _kumaraswamy,
    "MultivariateStudentT": _multivariate_student,
    "NegativeBinomial": lambda d, x: _negative_binomial(d.total_count, x, *_log_probs(d)),
    "Poisson": _poisson,
    "SkewLogistic": _skew_logistic,
    "StudentT": lambda d, x: _student(d.df, ((x - d.loc) / d.scale).square(), d.scale.log(), 1),
    "TransformedDistribution": _around_base,  # and InverseGamma
    "VonMises": _von_mises,
    "Weibull": _weibull,
    "ZeroInflatedDistribution": _zero_inflated,
}
_FORMULAS = {
    getattr(library, name): formula
    for name, formula in _BY_NAME.items()
    for library in (dist, pyro_dist)
    if hasattr(library, name)
}
