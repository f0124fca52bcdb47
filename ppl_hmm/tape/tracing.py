"""Run a torch function once and record what it does with its input.

Each storage that holds a value derived from the input has a *shadow*: an array of cells with the same
layout. A tensor's cells are that shadow seen through the tensor's own strides, so views need no rules,
and a write through one view is seen by all the others, as it is in torch.
"""

import inspect
import math
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ppl_hmm import _compat
from ppl_hmm.tape import elementwise, linalg, reductions
from ppl_hmm.tape.foreign import Foreign
from ppl_hmm.tape.graph import Cells, Graph, constant, is_variable
from ppl_hmm.tape.refusal import CannotCompile, blame_user
from ppl_hmm.tape.symbolic import Symbolic, where

_RULES = elementwise.RULES | reductions.RULES | linalg.RULES
# These only move elements, so torch itself runs them on cells. Their indices must be constant.
_TRANSITIONS = {
    *("cat", "stack", "clone", "constant_pad_nd", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag"),
    *("index", "index_select", "gather", "take", "masked_select", "embedding", "index_put", "index_copy", "index_fill"),
    *("scatter", "masked_scatter", "select_scatter", "slice_scatter", "diagonal_scatter", "diagonal_copy"),
}
_INDEX_ARGUMENTS = {"index", "indices", "mask"}
_SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "is_same_size"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
# These read a tensor's memory without passing through the dispatcher.
_READERS = {"numpy", "__array__", "tolist", "__dlpack__", "data_ptr", "__reduce_ex__", "apply_", "map_", "__float__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class Tracer:
    """The results of the `opaque` operations are known only to depend on the input, which is quicker to record."""

    def __init__(self, x: torch.Tensor, opaque: Collection[str] = ()):
        self._opaque = opaque
        self.graph = Graph(len(x))
        self.single_precision = False  # Whether torch rounded a traced value, which the tape will not do.
        self.noise: tuple[Cells, CannotCompile] | None = None  # The cell of every random draw, and the first line.
        self._refusal: CannotCompile | None = None
        self._shadows: dict[int, tuple[Any, Cells]] = {}
        self._input = x
        self._write(x, self.graph.inputs)

    def run(self, function: Callable[[torch.Tensor], Any]) -> Any:
        """The function's result. A refusal waits until it has returned, so no `except` clause can swallow one."""
        with _CallWatcher(self), _compat.dispatching_to(self._dispatch):
            result = function(self._input)
        if self._refusal is not None:
            raise self._refusal
        return result

    def refuse(self, reason: str) -> None:
        self._refusal = self._refusal or blame_user(reason, entry=Tracer.run.__code__)

    def _as_noise(self, result: Any) -> Any:
        """A random draw matters only if it is used: the initial value of a `pyro.param` is not."""
        if self.noise is None:
            cell = (Symbolic(self.graph, self.graph.inputs[0]) + math.nan).cells
            self.noise = cell, blame_user("it draws random numbers", entry=Tracer.run.__code__)
        for tensor in _tensors_in(result):
            self._write(tensor, self.noise[0])
        return result

    def cells(self, tensor: torch.Tensor) -> Cells:
        shadow = self._shadow(tensor)
        return constant(tensor.detach().double().numpy()) if shadow is None else shadow.copy()

    def depends_on_input(self, tree: Any) -> bool:
        shadows = map(self._shadow, _tensors_in(tree))
        return any(shadow is not None and is_variable(shadow).any() for shadow in shadows)

    def call_foreign(self, foreign: Foreign, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        with _compat.without_dispatch_modes():
            result = foreign(*tensors)
            if self.depends_on_input(tensors):
                values = np.concatenate([self.cells(tensor).ravel() for tensor in tensors])
                self._write(result, self.graph.call(foreign, values))
        return result

    def _dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._as_noise(func(*args, **kwargs))
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if self._refusal or name in _SHAPE_ONLY or (is_view and func is not torch.ops.aten.view.dtype):
            return func(*args, **kwargs)
        if not self.depends_on_input((args, kwargs)):
            result = func(*args, **kwargs)
            if _compat.schema_of(func).is_mutable:
                for tensor in _tensors_in(result):
                    if self._shadow(tensor) is not None:
                        self._write(tensor, constant(tensor.detach().double().numpy()))
            return result
        # Operands are read first, since the operation may overwrite one.
        operands, options = self._read(args), {key: self._read(value) for key, value in kwargs.items() if key != "out"}
        result = func(*args, **kwargs)
        try:
            self._record(func, name.removesuffix("_"), operands, options, result)
        except NotImplementedError as error:
            self.refuse(f"it uses {error}")
        except Exception as error:  # torch accepted the call, so the fault is a rule's, and eager is still right.
            self.refuse(f"the compiler could not translate this use of {func}: {error!r}")
        return result

    def _read(self, given: Any) -> Any:
        if isinstance(given, (list, tuple)):
            return type(given)(map(self._read, given))
        return _Operand(self, given) if isinstance(given, torch.Tensor) else given

    def _record(self, func: Any, name: str, args: tuple, options: dict, result: Any) -> None:
        tensors = _tensors_in(result)
        if any(tensor.is_complex() or not tensor.is_cpu or tensor.layout != torch.strided for tensor in tensors):
            raise NotImplementedError("a tensor that is complex, sparse or not on the CPU")
        self.single_precision |= any(t.is_floating_point() and t.dtype != torch.float64 for t in tensors)
        values = [] if name in self._opaque else _translate(func, name, args, options, tensors)
        values = [values] if isinstance(values, Symbolic) else list(values)
        # Results that a rule leaves out are workspaces and error codes: NaN, and variable so that no branch is taken.
        values += [self._unknown for _ in tensors[len(values) :]]
        for tensor, value in zip(tensors, values):
            cells = value.cells
            self._write(tensor, cells.reshape(tensor.shape) if cells.size == tensor.numel() else cells)

    @cached_property
    def _unknown(self) -> Symbolic:
        return Symbolic(self.graph, self.graph.inputs[0]) * math.nan

    def _shadow(self, tensor: torch.Tensor) -> Cells | None:
        if tensor.layout != torch.strided:
            return None
        if (entry := self._shadows.get(_compat.storage_id(tensor.untyped_storage()))) is None:
            return None
        strides = [8 * stride for stride in tensor.stride()]
        offset = 8 * tensor.storage_offset() if tensor.numel() else 0
        return np.ndarray(tuple(tensor.shape), np.int64, entry[1], offset, strides)

    def _write(self, tensor: torch.Tensor, cells: Cells) -> None:
        storage = tensor.untyped_storage()
        if (key := _compat.storage_id(storage)) not in self._shadows:
            whole = tensor.detach().as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
            # Holding the storage stops its address from being reused.
            self._shadows[key] = storage, constant(whole.double().numpy())
        self._shadow(tensor)[...] = cells  # type: ignore[index]


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, (list, tuple, dict)):
        return [tensor for part in (tree.values() if isinstance(tree, dict) else tree) for tensor in _tensors_in(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class _Operand(Symbolic):
    """A tensor argument: its cells, and the tensor itself for when it serves as an index."""

    def __init__(self, tracer: Tracer, tensor: torch.Tensor):
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_complex():
            super().__init__(tracer.graph, tracer.cells(tensor))
        else:
            tracer.refuse("it uses a tensor that is complex, sparse or not on the CPU")
            super().__init__(tracer.graph, constant(np.zeros(tensor.shape)))
        self.tensor = tensor

    def as_index(self) -> torch.Tensor:
        if is_variable(self.cells).any():
            raise NotImplementedError("an index or boolean mask that depends on the parameters")
        return self.tensor

    def as_data(self) -> torch.Tensor:
        return torch.from_numpy(self.cells.view(np.float64))


class _CallWatcher(TorchFunctionMode):
    """Sees the calls that never reach the dispatcher."""

    def __init__(self, tracer: Tracer):
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, Foreign):
            return self.tracer.call_foreign(func, args)
        name = getattr(func, "__name__", "")
        if name in _READERS and self.tracer.depends_on_input(args):
            self.tracer.refuse(f"it takes a value that depends on the parameters out of torch, by {name}()")
        if name in _CONSTRUCTORS:
            lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
            if self.tracer.depends_on_input(lists):
                self.tracer.refuse(f"{name}() of a list cuts its entries off from their gradients; use torch.stack")
        return func(*args, **kwargs)


def _translate(func: Any, name: str, args: tuple, options: dict, results: list[torch.Tensor]) -> Any:
    """The symbolic results of one ATen operation, whose tensor arguments are `_Operand`s."""
    if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose", "_is_all_true", "_is_any_true"):
        raise NotImplementedError("a value that depends on the parameters in a Python branch, or as a Python number")
    if name in ("_to_copy", "copy"):
        return _cast(args[name == "copy"], results[0].dtype)
    if results and results[0].dtype == torch.bool:
        name = "logical_or" if name == "add" else name.replace("bitwise", "logical")
    if name == "index_put":
        return _index_put(func, *args, **options)
    if name == "scatter_add":
        x, dim, index, source = args
        targets = _numbered(x).gather(dim, index.as_index())
        return _accumulate(x, targets, source[tuple(map(slice, index.shape))])
    if name == "index_add":
        x, dim, index, source = args
        return _accumulate(x, _numbered(x).index_select(dim, index.as_index()), source * options.get("alpha", 1))
    if name in _TRANSITIONS and "reduce" not in options:
        return _move(func, name, args, options)
    try:
        _signature(name).bind(*args, **options)
    except (KeyError, TypeError):
        raise NotImplementedError(f"the operation {func}, which the compiler does not know") from None
    return _RULES[name](*args, **options)


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(_RULES[name])


def _cast(x: _Operand, dtype: torch.dtype) -> Symbolic:
    if dtype == torch.bool:
        return elementwise.truth(x)
    return elementwise.truncate(x) if x.tensor.is_floating_point() and not dtype.is_floating_point else x


def _converted(convert: Callable[[_Operand], torch.Tensor], argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_converted(convert, part) for part in argument]
    return convert(argument) if isinstance(argument, _Operand) else argument


def _move(func: Any, name: str, args: tuple, options: dict) -> Symbolic:
    leaves = [leaf for argument in args for leaf in (argument if isinstance(argument, list | tuple) else [argument])]
    graph = next(leaf.graph for leaf in leaves if isinstance(leaf, _Operand))
    arguments = [
        _converted(_Operand.as_index if formal.name in _INDEX_ARGUMENTS else _Operand.as_data, argument)
        for formal, argument in zip(_compat.schema_of(func).arguments, args)
    ]
    return Symbolic(graph, getattr(torch.ops.aten, name)(*arguments, **options).numpy().view(np.int64))


def _index_put(func: Any, x: _Operand, indices: list, values: _Operand, accumulate: bool = False) -> Symbolic:
    if accumulate:
        targets = torch.ops.aten.index(_numbered(x), _converted(_Operand.as_index, indices))
        return _accumulate(x, targets, values)
    mask = indices[0]
    if len(indices) == 1 and mask.tensor.dtype == torch.bool and values.cells.size == 1:
        # `x[mask] = scalar` has a fixed shape even when the mask varies. torch's distributions rely on it.
        trailing = (None,) * (len(x.shape) - len(mask.shape))
        return where(mask[(..., *trailing)], values.moved(np.reshape, ()), x)
    return _move(func, "index_put", (x, indices, values), {})


def _numbered(x: Symbolic) -> torch.Tensor:
    return torch.arange(x.cells.size, device="cpu").reshape(x.shape)


def _accumulate(x: Symbolic, targets: torch.Tensor, values: Symbolic) -> Symbolic:
    terms = np.broadcast_to(values.cells, targets.shape).ravel()
    return x + Symbolic(x.graph, x.graph.sum_by(targets.numpy().ravel(), terms, x.cells.size).reshape(x.shape))
