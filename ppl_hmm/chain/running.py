"""Running a user's Pyro program exactly, and apart from the rest of the process: no other thread sees any of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from inspect import getattr_static
from typing import Any

import pyro
import torch
from pyro.distributions.distribution import COERCIONS
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as dist

from ppl_hmm import _compat
from ppl_hmm.chain.densities import given_as_probs, multinomial, safe_log, stable_log_prob
from ppl_hmm.chain.generators import Generators, sample_von_mises
from ppl_hmm.chain.widening import InFloat64, built_directly
from ppl_hmm.process import fork_safe

Message = dict[str, Any]  # what Pyro hands to a handler

_LIBRARIES = ("torch.distributions.", "pyro.distributions.")
_DENSITY = ("log_prob", "probs", "logits")


class _ThreadState(threading.local):
    mode: InFloat64 | None = None
    validates = True


_STATE = _ThreadState()
# Here, after the kernels' own locks, which its holder may go on to take: a fork waits for the last one first.
fork_safe(_compat.LOCK)


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """A block that runs in float64, on a private generator, a copy of the parameter store, and no outer handler.

    Without a seed, the generator starts as a copy of the one outside the block. A von Mises draw always ends.
    """
    generators = Generators(seed)
    with _compat.own_runtime(generators.cpu):
        if (mode := _STATE.mode) is not None:
            outer, mode.generators = mode.generators, generators
            try:
                yield
            finally:
                mode.generators = outer
            return
        _STATE.mode = mode = InFloat64()
        mode.generators = generators
        COERCIONS.append(_built_if_isolated)
        try:
            with mode, _compat.own_method(dist.VonMises, "sample", sample_von_mises):
                yield
        finally:
            COERCIONS.remove(_built_if_isolated)
            _STATE.mode = None


def _built_if_isolated(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return None if _STATE.mode is None else built_directly(kind, args, kwargs)


@contextmanager
def unvalidated() -> Iterator[None]:
    """A block in which neither distributions nor chains check their arguments."""
    before, _STATE.validates = _STATE.validates, False
    try:
        with _compat.own_validation_default(False):
            yield
    finally:
        _STATE.validates = before


def is_validating() -> bool:
    """Whether checks that read a tensor's numbers are wanted."""
    return _STATE.validates and pyro.distributions.is_validation_enabled()


@contextmanager
def untraced() -> Iterator[None]:
    """Read what belongs to the data, such as which values are missing, unseen by a compiler that is tracing."""
    with _compat.without_function_modes(), _compat.without_dispatch_modes():
        yield


def scores_as(distribution: Any, *kinds: type) -> bool:
    """`isinstance`, for whoever would substitute a formula: false of a subclass with a density of its own."""
    kind: type = type(distribution)
    return "log_prob" not in vars(distribution) and _keeps_density(kind, kinds)


@lru_cache(maxsize=1024)
def _keeps_density(subclass: type, kinds: tuple[type, ...]) -> bool:
    for kind in kinds:
        if issubclass(subclass, kind):
            # Pyro's twin of a torch class may replace its methods, but not its density.
            twin = getattr(pyro.distributions, kind.__name__, kind)
            base = twin if issubclass(subclass, twin) else kind
            return all(getattr_static(subclass, name, None) is getattr_static(base, name, None) for name in _DENSITY)
    return False


def has_custom_log_prob(distribution: Any) -> bool:
    """Whether its `log_prob` is neither torch's, Pyro's nor this package's."""
    return not (getattr(distribution.log_prob, "__module__", None) or "").startswith((*_LIBRARIES, "ppl_hmm."))


def exact_logits(distribution: dist.Categorical) -> Tensor:
    """A Categorical's log-probabilities. torch's own are clamped at machine epsilon."""
    return safe_log(distribution.probs) if given_as_probs(distribution) else distribution.logits


def exact_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """`distribution.log_prob(value)`, but accurate at extreme parameters, and a probability of 0 or 1e-30 stays so."""
    if scores_as(distribution, dist.Independent):
        inside = exact_log_prob(distribution.base_dist, value)
        count = distribution.reinterpreted_batch_ndims
        return inside.sum(tuple(range(-count, 0))) if count else inside
    if scores_as(distribution, pyro.distributions.MaskedDistribution) and not is_masked_out(distribution):
        mask = torch.as_tensor(_compat.mask_of(distribution))
        return torch.where(mask, exact_log_prob(distribution.base_dist, value), 0.0)
    if scores_as(distribution, dist.Categorical, dist.OneHotCategorical, dist.Multinomial):
        return _category_log_prob(distribution, value)
    if scores_as(distribution, dist.MixtureSameFamily):
        _compat.validate_sample(distribution, value)
        parts = exact_log_prob(distribution.component_distribution, value.unsqueeze(-1 - len(distribution.event_shape)))
        return (parts + exact_logits(distribution.mixture_distribution)).logsumexp(-1)
    if scores_as(distribution, pyro.distributions.MaskedMixture):
        _compat.validate_sample(distribution, value)
        components = (distribution.component1, distribution.component0)
        return torch.where(distribution.mask, *[exact_log_prob(own, onto_bounds(own, value)) for own in components])
    if type(distribution) is ExpandedDistribution:
        inside = exact_log_prob(distribution.base_dist, value)
        return inside.expand(torch.broadcast_shapes(inside.shape, distribution.batch_shape))
    if isinstance(distribution, dist.Categorical) and value.is_floating_point():  # its subclass may index by them
        _compat.validate_sample(distribution, value)
        value = value.long()
    return distribution.log_prob(value) if has_custom_log_prob(distribution) else stable_log_prob(distribution, value)


def is_masked_out(distribution: dist.Distribution) -> bool:
    """Whether it is some distribution's `.mask(False)`."""
    return scores_as(distribution, pyro.distributions.MaskedDistribution) and _compat.mask_of(distribution) is False


def base_of(distribution: dist.Distribution) -> Any:
    """The distribution within any `.to_event`."""
    while scores_as(distribution, dist.Independent):
        distribution = distribution.base_dist
    return distribution


def support_of(distribution: dist.Distribution) -> Any:
    """Its support, or the real numbers if it declares none."""
    with suppress(NotImplementedError):
        if not (distribution.support is None or dist.constraints.is_dependent(distribution.support)):
            return distribution.support
    return dist.constraints.independent(dist.constraints.real, len(distribution.event_shape))


def is_in_support(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """A subclass that inherits a fixed support may score more than that, as a LogNormal with a mass at zero does."""
    inside, base = support_of(distribution).check(value), base_of(distribution)
    if has_custom_log_prob(base) and "support" not in vars(base):
        owner = next((kind for kind in type(base).__mro__ if "support" in vars(kind)), type(base))
        if owner.__module__.startswith(_LIBRARIES) and not isinstance(vars(owner)["support"], property):
            return torch.ones_like(inside)
    return inside


def onto_bounds(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """The value, moved onto a bound that it passes only by rounding: float32's 0.7 lies within Uniform(0.7, 1)."""
    support = support_of(base := base_of(distribution))
    if support.is_discrete or not value.is_floating_point():
        return value
    lower, upper = (getattr(support, name, 0) for name in ("lower_bound", "upper_bound"))
    is_point = isinstance(base, pyro.distributions.Delta) and base.v is not value
    for bound, passes in [(base.v, torch.ne)] if is_point else [(lower, torch.lt), (upper, torch.gt)]:
        if not bound.requires_grad if isinstance(bound, Tensor) else bound % 1 > 0:
            bound = torch.as_tensor(bound, dtype=value.dtype, device=value.device)
            value = torch.where(passes(value, bound) & (value == in_float32(bound)), bound, value)
    return value


def in_float32(tensor: Tensor) -> Tensor:
    """`tensor.float()`, which within `isolated` would be float64."""
    with _compat.without_function_modes():
        return tensor.float()


def bounded_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """As `exact_log_prob`, and -inf outside the support, which may depend on the parameters."""
    density = exact_log_prob(distribution, value)
    if isinstance(distribution, pyro.distributions.Unit | pyro.distributions.MaskedDistribution):
        return density
    return torch.where(is_in_support(distribution, value), density, -torch.inf)


def _category_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    _compat.validate_sample(distribution, value)
    if not isinstance(distribution, dist.Categorical):
        logits = exact_logits(_compat.categorical_within(distribution))
        return _counts_log_prob(logits, value.to(logits.dtype))
    index, logits = value.long().unsqueeze(-1), exact_logits(distribution)
    if value.shape != distribution.batch_shape:
        index, logits = torch.broadcast_tensors(index, logits)
        index = index[..., :1]
    return logits.gather(-1, index).squeeze(-1)


def _counts_log_prob(logits: Tensor, counts: Tensor) -> Tensor:
    with untraced():
        are_many = _compat.any_true(counts.sum(-1) > 1e4)
    if are_many:  # with fewer, the plain formula is good to 1e-10, and much cheaper
        return multinomial(logits, counts)
    orders = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
    return orders + (counts * torch.where(counts > 0, logits, 0.0)).sum(-1)
