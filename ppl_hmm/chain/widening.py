"""Computing a program's density in float64, while its comparisons, masks and writes stay those of float32.

torch's default dtype is the whole process's, so it is left alone, and a mode does the work:

- What torch would create in float32 by default, or by `.float()`, is created in float64. So is the result of an
  operation on both precisions, and all that a distribution or this package computes.
- The program's own operations on float32 tensors alone run as they are. Views and writes therefore reach them.
- Where the program's own code makes a tensor wider than torch would, the call is kept as its *recipe*. A decision
  (a comparison, a rounding, a cast to integers) follows the recipes again, and is taken on torch's own values.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_hmm import _compat
from ppl_hmm.chain.generators import RANDOM, Generators
from ppl_hmm.chain.serial import serial_torch


def _with_operators(*names: str) -> set[str]:
    return {form for name in names for form in (name, f"__{name}__", f"__r{name}__", f"__i{name}__", f"{name}_")}


_TESTS = _with_operators(
    *("eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater", "greater_equal", "equal"),
    *("isin", "isclose", "allclose", "contains", "bucketize", "searchsorted", "argmax", "argmin", "argsort"),
    *("nonzero", "argwhere", "count_nonzero", "any", "all", "logical_and", "logical_or", "logical_not", "logical_xor"),
    *("bool", "byte", "char", "short", "int", "long"),
)
_ROUNDINGS = _with_operators(
    *("floor", "ceil", "round", "trunc", "fix", "frac", "sign", "sgn", "heaviside", "unique", "histc"),
    *("remainder", "fmod", "mod", "floor_divide", "floordiv"),
)
_CASTS = {"float", "double", "to", "type", "type_as"}
_DECISIONS_AND_CASTS = _TESTS | _ROUNDINGS | _CASTS
_FACTORIES = {"zeros", "ones", "empty", "eye", "linspace", "logspace", "rand", "randn"}
_FROM_DATA = {"tensor", "as_tensor", "asarray"}
_MAKERS = _FACTORIES | _FROM_DATA
# A program may go on to write its unknowns into these.
_BUFFERS = {"clone", "repeat", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_UNSET = {"empty", "empty_like", "new_empty"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__", "__imod__", "__ifloordiv__"}
_UNTOUCHED = {"__set__", "__hash__", "__len__", "size", "dim", "numel", "is_floating_point"}
_WRAPPERS = {"torch._tensor", "torch.functional", "torch.nn.functional", "torch.overrides", "torch._jit_internal"}
_SCORING = ("ppl_hmm.", "torch.distributions.", "pyro.distributions.")
_MOST_REPLAYED = 64  # calls behind one tensor. Past that, it is rounded to float32 as it stands
# An argument is float32 (or names that dtype); or float64, with a recipe or without one.
_FLOAT32, _RECIPE, _DOUBLE = 1, 2, 4

Call = Callable[..., Any]


class _Recipe(NamedTuple):
    func: Call | None  # None if the call cannot be made again
    args: Any = ()
    kwargs: Any = None
    part: int | None = None  # of the tuple that the call returns
    size: int = 1
    is_double: bool = False  # whether torch's own tensor is float64 too


class InFloat64(TorchFunctionMode):
    """The mode that does all this, and that sends random functions to `generators`."""

    generators: Generators

    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[int, _Recipe] = {}
        self._watched: dict[int, Any] = {}  # weak references, which drop a recipe with its tensor

    def __exit__(self, *error: Any) -> None:
        self._watched.clear()
        self._recipes.clear()
        super().__exit__(*error)

    def __torch_function__(self, func: Call, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) == "__get__":
            return self._attribute(func, args[0])
        kwargs = kwargs or {}
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        call = partial(self._draw, func) if name in RANDOM else func
        if name in _MAKERS and _takes_default_dtype(name, args, kwargs):
            result = call(*args, **kwargs | {"dtype": torch.float64})
            if _is_called_by_program():
                self._keep(result, _Recipe(None) if name in RANDOM or name in _UNSET else _Recipe(func, args, kwargs))
            return result
        found = self._scan(args) | self._scan(kwargs.values()) if kwargs else self._scan(args)
        if found & _FLOAT32 or name == "float" or (found & _RECIPE and _needs_care(name, kwargs)):
            return self._with_care(name, call, args, kwargs, _is_called_by_program())
        result = call(*args, **kwargs)
        if type(result) is Tensor and result.dtype is torch.float32:  # by torch's default
            result, found = _in_double(name, call, args, kwargs, result), _RECIPE
        if found == _RECIPE and _is_called_by_program():
            self._note(result, name, call, args, kwargs)
        return result

    def _draw(self, func: Call, *args: Any, **kwargs: Any) -> Any:
        return self.generators.call(func, args, kwargs)

    def _attribute(self, getter: Call, tensor: Tensor) -> Any:
        value = getter(tensor)
        if value is torch.float32 and _caller().startswith("torch.nn."):
            return torch.float64  # a recurrent network refuses an input whose dtype is not its weights'
        if id(tensor) in self._recipes and type(value) is Tensor and getter.__self__.__name__ in ("T", "mT", "data"):  # type: ignore[attr-defined]
            self._note(value, "", getter, (tensor,), {})
        return value

    def _scan(self, values: Iterable[Any]) -> int:
        """Which of `_FLOAT32`, `_RECIPE` and `_DOUBLE` are among these arguments."""
        found = 0
        for value in values:
            if type(value) in (list, tuple):
                found |= self._scan(value)
            elif (dtype := getattr(value, "dtype", value)) is torch.float32:
                found |= _FLOAT32
            elif dtype is torch.float64 and isinstance(value, Tensor):
                found |= _RECIPE if id(value) in self._recipes else _DOUBLE
        return found

    def _with_care(self, name: str, call: Call, args: Any, kwargs: dict[str, Any], is_program: bool) -> Any:
        if _is_write(name) or kwargs.get("out") is not None:
            return self._write(name, call, args, kwargs, is_program)
        if not is_program:
            return _wide(name, call, args, kwargs)
        found = self._scan(_tensors((args, *kwargs.values())))
        has_double = found & _DOUBLE
        is_rounding = name in _ROUNDINGS or kwargs.get("rounding_mode")
        if name in _TESTS or (is_rounding and not has_double) or (name in _CASTS and _names_integers(args, kwargs)):
            args, kwargs = self._as_in_torch(args), self._as_in_torch(kwargs)
            try:
                return call(*args, **kwargs)
            except RuntimeError:  # it takes one dtype, and an unknown is float64 only here
                return _wide(name, call, args, kwargs)
        if found == _FLOAT32 and name not in _BUFFERS and name not in _UNSET:
            return call(*args, **kwargs)
        result = _wide(name, call, args, kwargs)
        if name in _CASTS and result is args[0]:
            own = self._as_in_torch(args)
            if call(*own, **self._as_in_torch(kwargs)) is own[0]:
                return result
            result = result.clone()  # as torch's is a copy, which a write must not carry back
        if not has_double or name == "float" or _names_float32(args, kwargs):
            self._note(result, name, call, args, kwargs)
        return result

    def _write(self, name: str, call: Call, args: Any, kwargs: dict[str, Any], is_program: bool) -> Any:
        """The target stays itself, and the values are brought to its dtype."""
        out = kwargs.get("out")
        target = next(_tensors((out,) if out is not None else (args, *kwargs.values())))
        if is_program and out is None and (name in _TESTS or name in _ROUNDINGS) and id(target) in self._recipes:
            return target.copy_(call(*self._as_in_torch(args), **self._as_in_torch(kwargs)))
        convert: Call
        if target.dtype is torch.float64:
            convert = _widened
        elif target.dtype is torch.float32:
            convert = partial(map_tensors, lambda value: value.float() if value.dtype is torch.float64 else value)
        else:
            convert = self._as_in_torch
        return call(*convert(args), **convert(kwargs))

    def _note(self, result: Any, name: str, call: Call, args: Any, kwargs: dict[str, Any]) -> None:
        """Keep the recipe of each new float64 tensor in a result."""
        inputs, size = set(), 1
        is_double = name == "double" or _names(torch.float64, args, kwargs)
        for value in _tensors((*args, *kwargs.values())):
            inputs.add(id(value))
            if recipe := self._recipes.get(id(value)):
                size, is_double = size + recipe.size, is_double or recipe.is_double
        if is_double and (name == "float" or _names_float32(args, kwargs)):
            is_double = False
        is_repeatable = size <= _MOST_REPLAYED and name not in RANDOM and name not in _UNSET
        for part, tensor in enumerate(result) if isinstance(result, tuple | list) else [(None, result)]:
            if type(tensor) is Tensor and tensor.dtype is torch.float64 and id(tensor) not in inputs:
                if is_repeatable:
                    self._keep(tensor, _Recipe(call, args, kwargs, part, size, is_double))
                elif not is_double:
                    self._keep(tensor, _Recipe(None))

    def _keep(self, tensor: Tensor, recipe: _Recipe) -> None:
        key = id(tensor)
        self._recipes[key], self._watched[key] = recipe, weakref.ref(tensor, partial(self._forget, key))

    def _forget(self, key: int, _: Any) -> None:
        self._watched.pop(key, None)
        self._recipes.pop(key, None)

    def _as_in_torch(self, values: Any) -> Any:
        return map_tensors(self._replayed, values)

    def _replayed(self, tensor: Tensor) -> Tensor:
        """The value that torch would hold in place of this one."""
        if (recipe := self._recipes.get(id(tensor))) is None:
            return tensor
        func, args, kwargs, part, _, is_double = recipe
        rounded = tensor if is_double else tensor.float()
        if func is None:
            return rounded
        with suppress(RuntimeError, IndexError):  # an argument has been changed in place, beyond use
            wide = _wide(func.__name__, func, args, kwargs)
            own = func(*self._as_in_torch(args), **self._as_in_torch(kwargs))
            wide, own = (wide, own) if part is None else (wide[part], own[part])
            if wide.shape == own.shape == tensor.shape:
                # An entry that has been written since, or whose inputs have, no longer follows its recipe.
                return torch.where(wide == tensor, own, rounded)
        return rounded


@lru_cache(maxsize=1024)
def _is_write(name: str) -> bool:
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def _needs_care(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call on a tensor with a recipe may be a decision, a write or a cast."""
    return name in _DECISIONS_AND_CASTS or _is_write(name) or "out" in kwargs or "rounding_mode" in kwargs


def _caller() -> str:
    """The module whose code made the call that a mode is handling."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__") in _WRAPPERS:
        frame = frame.f_back
    return frame.f_globals.get("__name__") or ""


def _is_called_by_program() -> bool:
    return not _caller().startswith(_SCORING)


def _wide(name: str, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result, in float64 wherever torch's would be float32."""
    if name == "float":
        return args[0].double()
    if _takes_default_dtype(name, args, kwargs):
        return call(*args, **kwargs | {"dtype": torch.float64})
    args, kwargs = _widened(args), _widened(kwargs)
    result = call(*args, **kwargs)
    is_narrow = type(result) is Tensor and result.dtype is torch.float32
    return _in_double(name, call, args, kwargs, result) if is_narrow else result


def _in_double(name: str, call: Call, args: Any, kwargs: dict[str, Any], narrow: Tensor) -> Tensor:
    """Make a call again, whose result took torch's default dtype."""
    if name in _FROM_DATA and args and hasattr(args[0], "dtype"):
        return narrow  # a float32 array, whose memory it may share
    if name == "where":
        given = [*args, *kwargs.values()]
        return call(given[0], *[torch.as_tensor(x, dtype=torch.float64, device=narrow.device) for x in given[1:]])
    tensors = list(_tensors((args, *kwargs.values())))
    try:
        if name in _FROM_DATA or name in ("arange", "full") or not tensors:
            return call(*args, **kwargs | {"dtype": torch.float64})
        doubled = partial(map_tensors, Tensor.double)
        return call(*doubled(args), **doubled(kwargs)).double()
    except (TypeError, RuntimeError, IndexError):  # it takes no dtype, or some of its integers are indices
        return narrow.double()


def _takes_default_dtype(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call is sure to, so that it need not be made twice."""
    if kwargs and (kwargs.get("dtype") is not None or kwargs.get("out") is not None):
        return False
    first = args
    while name in _FROM_DATA and type(first) in (list, tuple) and first:
        first = first[0]
    return name in _FACTORIES or (name in _FROM_DATA and type(first) is float)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (list, tuple):
            yield from _tensors(value)
        elif type(value) not in (int, float) and isinstance(value, Tensor):
            yield value


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Nested lists, tuples and dicts, with each of their tensors converted."""
    if type(value) in (list, tuple):
        return type(value)([map_tensors(convert, part) for part in value])
    if type(value) is dict:
        return {key: map_tensors(convert, part) for key, part in value.items()}
    return convert(value) if isinstance(value, Tensor) else value


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if type(value) is dict:
        return {key: _widened(part) for key, part in value.items()}
    if getattr(value, "dtype", None) is torch.float32:
        return value.double() if isinstance(value, Tensor) else torch.DoubleTensor
    return torch.float64 if value is torch.float32 else value


def _names(dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("dtype") is dtype or id(dtype) in map(id, args)


def _names_float32(args: Any, kwargs: dict[str, Any]) -> bool:
    return _names(torch.float32, args, kwargs) or any(value is torch.FloatTensor for value in args)


def _names_integers(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a cast is to integers or booleans."""
    dtypes = [getattr(value, "dtype", value) for value in (*args[1:], *kwargs.values())]
    return any(type(dtype) is torch.dtype and not (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes)


# Every argument of these is a real parameter, and in float64 they make no tensor of the default dtype.
COMMON = {
    *(dist.Normal, dist.LogNormal, dist.HalfNormal, dist.Cauchy, dist.HalfCauchy, dist.StudentT, dist.Laplace),
    *(dist.Gamma, dist.InverseGamma, dist.Exponential, dist.Beta, dist.Dirichlet, dist.Uniform),
    *(dist.Categorical, dist.Poisson, dist.Bernoulli, dist.MultivariateNormal),
}
_MOST_REMEMBERED, _MOST_ENTRIES = 256, 4096  # distributions, and entries of one argument
_VALID: set[tuple[Any, ...]] = set()  # each a class and its arguments' values, which have passed its validation


def built_directly(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A distribution, built with no mode; or None, to leave the work to Pyro.

    Building distributions is most of a small program's time. A common one with nothing to widen needs no mode, and
    the very values that have passed its validation would pass again.
    """
    if kind not in COMMON or "validate_args" in kwargs or _compat.function_mode_count() != 1:
        return None
    # However small its matrices, a factorisation would wake torch's threads.
    with _compat.without_function_modes(), serial_torch() if kind is dist.MultivariateNormal else nullcontext():
        given = (*args, *kwargs.values())
        if None in (key := (kind, *kwargs, *map(_contents, given))):
            return None
        if not any(type(value) is Tensor for value in given):
            number = partial(torch.tensor, dtype=torch.float64)
            args, kwargs = tuple(map(number, args)), {name: number(value) for name, value in kwargs.items()}
        if key in _VALID:
            _compat.set_validation(built := kind.__new__(kind), False)
            built.__init__(*args, **kwargs)
            _compat.set_validation(built, None)
            return built
        built = type.__call__(kind, *args, **kwargs)
    if len(_VALID) >= _MOST_REMEMBERED:
        _VALID.clear()
    if _compat.validates_by_default() and _compat.own_validation(built) is None:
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
