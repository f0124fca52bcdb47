"""Computing in float64, whatever tensors a program closes over."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from pyro.distributions.distribution import COERCIONS
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_hmm.chain.serial import serial_torch

_MOST_REMEMBERED, _MOST_ENTRIES = 256, 4096  # distributions, and entries of one argument
_VALID: set[tuple[Any, ...]] = set()  # each a class and its arguments' values, which have passed its validation


class InFloat64(TorchFunctionMode):
    """Widen the float32 tensors that a program closes over, wherever it reads them."""

    def __enter__(self) -> None:
        COERCIONS.append(_built_directly)
        super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        COERCIONS.remove(_built_directly)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attribute access and in-place writes must reach the tensor itself, not a wider copy.
        if (name := getattr(func, "__name__", "")) == "__get__":
            return func(*args)
        if name == "float":
            return args[0].double()
        # Most calls have nothing to widen, and looking is quicker than rebuilding their arguments.
        if not (_is_narrow(args) or (kwargs and _is_narrow(kwargs.values()))):
            return func(*args, **kwargs) if kwargs else func(*args)
        kept = int(name in ("__set__", "__setitem__", "__hash__") or (name[-1:] == "_" != name[-2:-1]))
        return func(*args[:kept], *_widened(args[kept:]), **{k: _widened(v) for k, v in (kwargs or {}).items()})


def _is_narrow(values: Any) -> bool:
    for value in values:
        if _is_narrow(value) if type(value) in (list, tuple) else getattr(value, "dtype", value) is torch.float32:
            return True
    return False


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return torch.float64 if value is torch.float32 else value


def _built_directly(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Building distributions is most of a small program's time. One of Pyro's own with nothing to widen needs no
    mode, and the very values that have passed its validation would pass again. None leaves the work to Pyro."""
    is_alone = torch._C._len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is InFloat64
    if not is_alone or "validate_args" in kwargs or not kind.__module__.startswith(("pyro.", "ppl_hmm.")):
        return None
    with torch._C.DisableTorchFunction():
        if None in (key := (kind, *kwargs, *map(_contents, (*args, *kwargs.values())))):
            return None
    # However small its matrices, a factorisation would wake torch's threads.
    threads = serial_torch() if issubclass(kind, torch.distributions.MultivariateNormal) else nullcontext()
    with torch._C.DisableTorchFunction(), threads:
        if key in _VALID:
            (built := kind.__new__(kind))._validate_args = False
            built.__init__(*args, **kwargs)
            del built._validate_args
            return built
        built = type.__call__(kind, *args, **kwargs)
    if len(_VALID) >= _MOST_REMEMBERED:
        _VALID.clear()
    if getattr(kind, "_validate_args", False) and "_validate_args" not in vars(built):
        _VALID.add(key)
    return built


def _contents(value: Any) -> Any:
    """Of a number or a small, plain float64 tensor; else None."""
    if type(value) in (float, int):
        return value
    if type(value) is Tensor and value.dtype is torch.float64 and value.numel() <= _MOST_ENTRIES:
        with suppress(RuntimeError, TypeError):  # it needs a gradient, or is not an array in the CPU's memory
            return value.shape, value.numpy().tobytes()
    return None
