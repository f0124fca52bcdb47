"""How functions are compiled. No fastmath anywhere: it assumes finite values, and we write "impossible" as -inf."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.extending import overload, overload_method

from ppl_hmm.kernels.internals import COUNTED, UNCOUNTED, AsLinked, Interruptible, Small, paste_as

# Four vectors of this width are the accumulators of a matrix product, and must fit in registers together.
WIDEST = 32 if binding.get_host_cpu_features().get("avx512f") else 8

# The target of a raw pointer or a vector register has no Python type.
Pointer = Any
Vector = Any

# Without `forceinline`, a function would take on that of its first caller.
_SHARED = {"forceinline": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_PRIVATE = {"no_cpython_wrapper": True, **_SHARED}


def _can_cache() -> bool:
    try:
        numba.njit(cache=True)(_can_cache)
    except RuntimeError:  # a read-only install, and no home to write in: each process compiles for itself
        return False
    return True


_CACHE = _can_cache()


@functools.cache
def _digest(folder: Path) -> str:
    sources = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return f"{zlib.crc32(b''.join(source.read_bytes() for source in sources)):08x}"


def _named_for_cache(function: Callable[..., Any], folder: Path) -> Callable[..., Any]:
    """Numba's own key holds only the function's file and the CPU's name, which NUMBA_CPU_NAME may hide."""
    function.__qualname__ += f"_{_digest(folder)}_{WIDEST}"
    return function


def kernel(function: Callable[..., Any], compiler: type = Interruptible) -> Any:
    """An entry point: callable from Python, without the GIL, and cached on disk.

    It may call the compiled functions of its own folder and of this one.
    """
    named = _named_for_cache(function, Path(function.__code__.co_filename).parent)
    return numba.njit(cache=_CACHE, nogil=True, pipeline_class=compiler, **COUNTED, **_SHARED)(named)


def c_function(signature: Any, function: Callable[..., Any]) -> Any:
    """A function with an `address` for C to call, cached on disk. It may call only its own file and this folder."""
    named = _named_for_cache(function, Path(__file__).parent)
    return numba.cfunc(signature, cache=_CACHE, error_model="numpy")(named)


def outer(function: Callable[..., Any]) -> Any:
    """A `kernel` that spends its time in those it calls. Numba would take seconds to optimise them all once more."""
    return kernel(function, AsLinked)


def helper(function: Callable[..., Any]) -> Any:
    """Callable from compiled code only. It may make and return arrays."""
    return numba.njit(**COUNTED, **_PRIVATE)(function)


def inner(function: Callable[..., Any]) -> Any:
    """Callable from compiled code only. It counts no references, so it must neither make nor return an array."""
    return numba.njit(**UNCOUNTED, **_PRIVATE)(function)


def small(function: Callable[..., Any]) -> Any:
    """A `helper` that does little of the work, and so is tuned to compile quickly."""
    return numba.njit(pipeline_class=Small, **COUNTED, **_PRIVATE)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """As `inner`, and merged into its caller."""
    return numba.njit(**UNCOUNTED, **_PRIVATE | {"forceinline": True})(function)


def either_way(function: Any, when_compiled: Any = None) -> Any:
    """Plain Python when called from Python. In compiled code, it or `when_compiled` is pasted into the caller.

    Numba optimises all that a function calls once more with it, so a thin layer of its own would cost seconds.
    """
    source = when_compiled or function
    overload(function, strict=False)(functools.wraps(source)(lambda *_: source))
    paste_as(function, source)
    return function


def compile_methods(interface: type, allocating: tuple[str, ...] = ()) -> None:
    """Let compiled code call a Protocol's methods on any NamedTuple that has them.

    A kernel is then specialised to the class that it is given. The methods are `inlined`, but for those `allocating`.
    """
    for name, method in vars(interface).items():
        if not name.startswith("_"):
            options = COUNTED if name in allocating else UNCOUNTED | {"forceinline": True}
            choose = functools.wraps(method)(lambda self, *_, name=name: getattr(self.instance_class, name, None))
            # On the base class, so that a tuple's own field of the same name comes first.
            overload_method(types.BaseTuple, name, jit_options={"error_model": "numpy", **options})(choose)
