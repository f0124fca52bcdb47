"""Watch a program's tensor operations to learn which hidden sites each tensor was computed from."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ppl_hmm import _compat

Sites = frozenset[str]
NO_SITES: Sites = frozenset()

# No table over this many sites can be made. A set stops growing here, or a running total would take quadratic time.
TOO_MANY_SITES = 64
# These tell Python nothing about a tensor's values. Validation (`_is_all_true`) can only raise.
BLIND = {"__get__", "__len__", "__hash__", "dim", "ndimension", "size", "numel", "stride", "is_contiguous"}
BLIND |= {"is_floating_point", "is_complex", "_is_all_true", "_is_any_true", "result_type"}
# These give away values through the shape of their result.
SHAPED_BY_VALUES = {"arange", "argwhere", "bincount", "empty", "masked_select", "nonzero", "ones", "unique", "zeros"}


class Dependence(TorchFunctionMode):
    """While active, results inherit the marks of their arguments.

    `escaped` holds the sites whose values have reached Python (`if z:`, `z.item()`, `table[z]` on a list), where they
    cannot be followed: anything later may depend on them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.escaped = NO_SITES
        # A write shows through every view of a tensor, so it marks the storage. Holding that keeps its address unique.
        self._written: dict[int, tuple[Sites, torch.UntypedStorage]] = {}

    def mark(self, tensor: torch.Tensor, sites: Sites) -> None:
        tensor.__dict__["_hidden_sites"] = sites

    def sites(self, value: Any) -> Sites:
        """Return the hidden sites behind a tensor, or behind those in nested lists."""
        found = NO_SITES
        for tensor in tensors_in((value,)):
            found = joined(found, tensor.__dict__.get("_hidden_sites", NO_SITES))
            if self._written:
                with _compat.without_function_modes():
                    found = joined(found, self._written.get(tensor.untyped_storage().data_ptr(), (NO_SITES,))[0])
        return found

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in BLIND:
            result = func(*args, **kwargs)
            if name == "__get__" and isinstance(result, torch.Tensor) and result is not args[0]:  # .T, .data
                self.mark(result, self.sites(args[0]))
            return result
        if name == "__bool__" and sys._getframe(1).f_globals.get("__name__") == "torch.distributions.constraints":
            return func(*args)  # the check of a covariance matrix branches, but only on its way to raising
        inputs = tensors_in((args, *kwargs.values()))
        sites = self.sites(inputs)
        if not sites:
            return func(*args, **kwargs)

        versions = _versions(inputs)
        result = func(*args, **kwargs)
        written = [tensor for tensor, old, new in zip(inputs, versions, _versions(inputs)) if old != new]
        for tensor in written:
            storage = tensor.untyped_storage()
            self._written[storage.data_ptr()] = (sites, storage)
        outputs = tensors_in((result,))
        for output in outputs:
            if not any(output is tensor for tensor in inputs):  # `constant.type_as(z)` hands back the constant itself
                self.mark(output, sites)
        if name in SHAPED_BY_VALUES or not (outputs or written):
            self.escaped = joined(self.escaped, sites)
        elif name == "__getitem__":
            for index in args[1] if isinstance(args[1], tuple) else args[1:]:
                if isinstance(index, slice) or getattr(index, "dtype", None) == torch.bool:
                    self.escaped = joined(self.escaped, self.sites(index))
        return result


def joined(first: Sites, second: Sites) -> Sites:
    if not first or len(second) >= TOO_MANY_SITES:
        return second
    return first if len(first) >= TOO_MANY_SITES or second <= first else first | second


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    """Return how often each tensor has been written to."""
    with _compat.without_function_modes():
        return list(map(_compat.write_count, tensors))


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, slice):
            found += tensors_in((value.start, value.stop, value.step))
    return found
