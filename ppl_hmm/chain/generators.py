"""torch's random functions, drawing from private generators; and a sampler that cannot hang."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import VonMises

from ppl_hmm import _compat

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "binomial", "multinomial", "poisson"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
    *("_standard_gamma", "_sample_dirichlet", "kaiming_uniform_"),
}
_SHAPED_LIKE = {"rand_like": torch.rand, "randn_like": torch.randn, "randint_like": torch.randint}
_DRAW_WITHIN = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "rrelu"),
    *("gumbel_softmax", "multi_head_attention_forward", "scaled_dot_product_attention"),
    *("gru", "lstm", "rnn_relu", "rnn_tanh"),
}
RANDOM = {*_TAKE_A_GENERATOR, *_SHAPED_LIKE, *_DRAW_WITHIN}


class Generators:
    """A generator for each device. Without a seed they go on from the present state, and leave that as it is."""

    def __init__(self, seed: int | None) -> None:
        self.cpu = torch.Generator()
        if seed is None:
            self.cpu.set_state(torch.get_rng_state())
        else:
            self.cpu.manual_seed(seed)
        self._others: dict[torch.device, torch.Generator] = {}

    def on(self, device: torch.device) -> torch.Generator:
        if device.type == "cpu":
            return self.cpu
        if device not in self._others:
            # Not a draw from the CPU's generator, which `torch.vmap` would make once for each of its batch.
            self._others[device] = torch.Generator(device).manual_seed(self.cpu.initial_seed())
        return self._others[device]

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call one of the `RANDOM` functions."""
        name = func.__name__
        if name in _DRAW_WITHIN:
            with _compat.dispatching_to(self._dispatch):
                return func(*args, **kwargs)
        if name in _SHAPED_LIKE:  # older versions of torch give these no generator
            kwargs = {key: value for key, value in kwargs.items() if key != "memory_format" and value is not None}
            like, *bounds = args or [kwargs.pop("input")]
            bounds += [kwargs.pop(key) for key in ("low", "high") if key in kwargs]
            func, args = _SHAPED_LIKE[name], (*bounds, like.shape)
            kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
        return func(*args, **self._with_generator(args, kwargs))

    def _dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        options = [argument.name for argument in _compat.schema_of(operation).arguments[len(args) :]]
        return operation(*args, **(self._with_generator(args, kwargs) if "generator" in options else kwargs))

    def _with_generator(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        given = (*args, *kwargs.values())
        if any(type(value) is torch.Generator for value in given):
            return kwargs
        device = kwargs.get("device") or next((value.device for value in given if isinstance(value, Tensor)), None)
        return kwargs | {"generator": self.on(torch.empty(0).device if device is None else torch.device(device))}


@torch.no_grad()
def sample_von_mises(sample: Callable[..., Tensor], self: VonMises, sample_shape: Any = ()) -> Tensor:
    """torch's `sample` rejects for ever at a concentration that is NaN, near zero or huge, so it gets an ordinary one.

    Below that range every draw is uniform. Above it they are Normal, to within 1e-8, and so only need narrowing.
    """
    ordinary = self.concentration.nan_to_num(1.0).clamp(1e-30, 1e8)
    angles = sample(VonMises(torch.zeros_like(ordinary), ordinary, validate_args=False), sample_shape)
    angles = self.loc + angles * (ordinary / self.concentration).clamp(max=1).sqrt()
    return (angles + math.pi) % (2 * math.pi) - math.pi
