"""How functions are compiled. No fastmath anywhere: it assumes finite values, and we write "impossible" as -inf."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import overload, overload_method

# The target of a raw pointer or a vector register has no Python type.
Pointer = Any
Vector = Any

_PRIVATE = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}


@functools.cache
def _digest(folder: Path) -> str:
    sources = [*sorted(folder.glob("*.py")), Path(__file__).with_name("simd.py")]
    return f"{zlib.crc32(b''.join(source.read_bytes() for source in sources)):08x}"


def kernel(function: Callable[..., Any]) -> Any:
    """An entry point: callable from Python, without the GIL, and cached on disk."""
    # Numba checks only the function's own file for changes, so the cache's name covers those it calls into.
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename).parent)
    return numba.njit(cache=True, nogil=True, _nrt=True, no_cfunc_wrapper=True, error_model="numpy")(function)


def helper(function: Callable[..., Any]) -> Any:
    """Callable from compiled code only. It may make and return arrays."""
    return numba.njit(_nrt=True, **_PRIVATE)(function)


def inner(function: Callable[..., Any]) -> Any:
    """Callable from compiled code only. It counts no references, so it must neither make nor return an array."""
    return numba.njit(_nrt=False, **_PRIVATE)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """As `inner`, and merged into its caller."""
    return numba.njit(_nrt=False, forceinline=True, **_PRIVATE)(function)


def either_way(function: Any, when_compiled: Any = None) -> Any:
    """Plain Python when called from Python. In compiled code, it or `when_compiled` is pasted into the caller.

    Numba optimises all that a function calls once more with it, so a thin layer of its own would cost seconds.
    """
    source = when_compiled or function
    overload(function, strict=False)(functools.wraps(source)(lambda *_: source))
    function.py_func, function.targetoptions = source, {"inline": "always"}  # what Numba's inliner looks for
    return function


def compile_methods(interface: type, allocating: tuple[str, ...] = ()) -> None:
    """Let compiled code call a Protocol's methods on any NamedTuple that has them.

    A kernel is then specialised to the class that it is given. The methods are `inlined`, but for those `allocating`.
    """
    for name, method in vars(interface).items():
        if not name.startswith("_"):
            options = {"_nrt": True} if name in allocating else {"_nrt": False, "forceinline": True}
            choose = functools.wraps(method)(lambda self, *_, name=name: getattr(self.instance_class, name, None))
            # On the base class, so that a tuple's own field of the same name comes first.
            overload_method(types.BaseTuple, name, jit_options={"error_model": "numpy", **options})(choose)
