"""The opaque operations: compiled routines that give a scalar and its gradient, or a vector and its adjoint."""

import ctypes
from typing import Any

import numpy as np
import torch
from numba import types
from numpy.typing import ArrayLike
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function

_DOUBLES = types.CPointer(types.float64)
FOREIGN_SIGNATURE = types.float64(_DOUBLES, _DOUBLES, types.CPointer(types.int64))
_C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 3)


class Foreign:
    """A compiled routine as a differentiable torch function, which `compile_density` calls without Python.

    `routine` is a `numba.cfunc` of `FOREIGN_SIGNATURE`, or any object whose `address` is that of a C function

        double routine(const double *values, double *gradient, const int64_t *integers)

    - `values`: the tensors of the call, each flattened in C order, one after another. Do not write to it.
    - `gradient`: the same length and layout, zero on entry. Write or add the result's derivatives here.
      Those for a constant tensor (weights, say) are ignored and may be left at zero.
    - `integers`: the array given here (sizes, offsets, symbols). Threads share it, so do not write to it.

    The routine must not raise. At a bad point (`values` may hold anything, NaN included) it returns -inf
    or NaN. A `Foreign` is cheap: make one for each call, with the sizes of that call.

    >>> import numba
    >>> @numba.cfunc(FOREIGN_SIGNATURE)
    ... def dot(values, gradient, integers):
    ...     n, total = integers[0], 0.0
    ...     for i in range(n):
    ...         total += values[i] * values[n + i]
    ...         gradient[i], gradient[n + i] = values[n + i], values[i]
    ...     return total
    >>> Foreign(dot, integers=[2])(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])).item()
    11.0
    """

    def __init__(self, routine: Any, integers: ArrayLike = ()):
        self.routine = routine
        self.integers = np.array(integers, dtype=np.int64, order="C")
        self.owned: Any = None  # Whatever `integers` holds addresses of, so that it lives as long.

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        """The routine's result for these CPU tensors, as a float64 scalar with first derivatives."""
        if has_torch_function(tensors):  # This is how a tracer sees the call as one operation.
            return handle_torch_function(self, tensors, *tensors)
        return self._eagerly(torch.cat([tensor.double().reshape(-1) for tensor in tensors]))

    def _eagerly(self, flat: torch.Tensor) -> torch.Tensor:
        return _EagerCall.apply(self, flat)

    def run(self, values: np.ndarray, size: int) -> tuple[float, np.ndarray]:
        """What it returns, and the so many numbers that it writes."""
        written = np.zeros(size)
        pointers = (array.ctypes.data for array in (values, written, self.integers))
        return _C_FUNCTION(self.routine.address)(*pointers), written


class ForeignMap(Foreign):
    """A routine that writes its result, `size` numbers, where a `Foreign` writes its gradient.

    Its `adjoint` maps the same values, followed by the gradient in that result, to the gradient in the values.
    """

    def __init__(self, routine: Any, integers: ArrayLike, size: int, adjoint: "ForeignMap | None" = None):
        super().__init__(routine, integers)
        self.size, self.adjoint = size, adjoint

    def _eagerly(self, flat: torch.Tensor) -> torch.Tensor:
        return _EagerMap.apply(self, flat)


class _EagerMap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, foreign: ForeignMap, flat: torch.Tensor) -> torch.Tensor:
        context.adjoint = foreign.adjoint
        context.save_for_backward(flat)
        return torch.from_numpy(foreign.run(flat.detach().numpy(), foreign.size)[1])

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, context.adjoint(context.saved_tensors[0], upstream)


class _EagerCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, foreign: Foreign, flat: torch.Tensor) -> torch.Tensor:
        result, gradient = foreign.run(flat.detach().numpy(), len(flat))
        context.save_for_backward(torch.from_numpy(gradient))
        return flat.new_tensor(result)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, upstream * context.saved_tensors[0]
