"""Running a user's Pyro program exactly, and without a trace left on global state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch import distributions as dist
from torch._C import _len_torch_dispatch_stack
from torch.utils._python_dispatch import _disable_current_modes

from ppl_hmm.chain.densities import given_as_probs, safe_log, stable_log_prob
from ppl_hmm.chain.widening import InFloat64
from ppl_hmm.process import fork_safe

Message = dict[str, Any]  # what Pyro hands to a handler

# Pyro's handler stack, its parameter store and torch's default dtype and generator are all global.
_LOCK = fork_safe(threading.RLock())


class _Alone(Messenger):
    """As `poutine.block()`, at a fraction of its cost."""

    def _process_message(self, message: Message) -> None:
        message["stop"] = True


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """Run Pyro code alone and in float64, then put back the generator, default dtype and parameter store."""
    store, generator = vars(pyro.get_param_store()), torch.default_generator
    with _LOCK:
        params, state, dtype = store.copy(), generator.get_state(), torch.get_default_dtype()
        try:
            store.update({name: table.copy() for name, table in params.items()})
            torch.set_default_dtype(torch.float64)
            if seed is not None:
                generator.manual_seed(seed)
            with _Alone(), InFloat64():
                yield
        finally:
            store.update(params)
            torch.set_default_dtype(dtype)
            generator.set_state(state)


@contextmanager
def untraced() -> Iterator[None]:
    """Read what belongs to the data, such as which values are missing, unseen by a compiler that is tracing."""
    with torch._C.DisableTorchFunction(), _disable_current_modes() if _len_torch_dispatch_stack() else nullcontext():
        yield


def exact_logits(distribution: dist.Categorical) -> Tensor:
    """A Categorical's log-probabilities. torch's own are clamped at machine epsilon."""
    return safe_log(distribution.probs) if given_as_probs(distribution) else distribution.logits


def exact_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """`distribution.log_prob(value)`, but accurate at extreme parameters, and a probability of 0 or 1e-30 stays so."""
    if isinstance(distribution, dist.Independent):
        inside = exact_log_prob(distribution.base_dist, value)
        count = distribution.reinterpreted_batch_ndims
        return inside.sum(tuple(range(-count, 0))) if count else inside
    if isinstance(distribution, pyro.distributions.MaskedDistribution) and distribution._mask is not False:
        return torch.where(torch.as_tensor(distribution._mask), exact_log_prob(distribution.base_dist, value), 0.0)
    if isinstance(distribution, dist.Categorical | dist.OneHotCategorical | dist.Multinomial):
        return _category_log_prob(distribution, value)
    if type(distribution).log_prob is dist.MixtureSameFamily.log_prob:
        _validate(distribution, value)
        parts = exact_log_prob(distribution.component_distribution, distribution._pad(value))
        return (parts + exact_logits(distribution.mixture_distribution)).logsumexp(-1)
    return stable_log_prob(distribution, value)


def base_of(distribution: dist.Distribution) -> Any:
    """The distribution within any `.to_event`."""
    while isinstance(distribution, dist.Independent):
        distribution = distribution.base_dist
    return distribution


def support_of(distribution: dist.Distribution) -> Any:
    """Its support, or the real numbers if it declares none."""
    with suppress(NotImplementedError):
        if not (distribution.support is None or dist.constraints.is_dependent(distribution.support)):
            return distribution.support
    return dist.constraints.independent(dist.constraints.real, len(distribution.event_shape))


def bounded_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    """As `exact_log_prob`, and -inf outside the support, which may depend on the parameters."""
    density = exact_log_prob(distribution, value)
    if isinstance(distribution, pyro.distributions.Unit | pyro.distributions.MaskedDistribution):
        return density
    return torch.where(support_of(distribution).check(value), density, -torch.inf)


def _validate(distribution: dist.Distribution, value: Tensor) -> None:
    if distribution._validate_args:
        distribution._validate_sample(value)


def _category_log_prob(distribution: dist.Distribution, value: Tensor) -> Tensor:
    _validate(distribution, value)
    if not isinstance(distribution, dist.Categorical):
        logits = exact_logits(distribution._categorical)
        return _counts_log_prob(logits, value.to(logits.dtype))
    index, logits = value.long().unsqueeze(-1), exact_logits(distribution)
    if value.shape != distribution.batch_shape:
        index, logits = torch.broadcast_tensors(index, logits)
        index = index[..., :1]
    return logits.gather(-1, index).squeeze(-1)


def _counts_log_prob(logits: Tensor, counts: Tensor) -> Tensor:
    orders = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
    return orders + (counts * torch.where(counts > 0, logits, 0.0)).sum(-1)
