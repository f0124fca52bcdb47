"""How functions are compiled. No fastmath anywhere: it assumes finite values, and we write "impossible" as -inf."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.compiler import Compiler
from numba.extending import overload, overload_method

from ppl_hmm.kernels.boxing import box_without_python

box_without_python()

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


CACHE = _can_cache()


@functools.cache
def _digest(folder: Path) -> str:
    sources = [*sorted(folder.glob("*.py")), Path(__file__).with_name("simd.py")]
    return f"{zlib.crc32(b''.join(source.read_bytes() for source in sources)):08x}"


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """An entry point: callable from Python, without the GIL, and cached on disk."""
    # Numba checks only the function's own file for changes, so the cache's name covers those it calls into.
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename).parent)
    return numba.njit(cache=CACHE, nogil=True, _nrt=True, **_SHARED, **options)(function)


class _AsLinked(Compiler):
    """Leaves what a function calls as it was compiled."""

    def compile_extra(self, function: Any) -> Any:
        _library_for(self, function)._optimize_final_module = lambda: None  # if Numba renames it, we only wait longer
        return super().compile_extra(function)


class _Small(Compiler):
    """Neither unrolls a function nor copies it into its callers."""

    def compile_extra(self, function: Any) -> Any:
        def add(module: Any) -> None:
            for defined in module.functions:
                if function.__name__ in defined.name and not defined.is_declaration:
                    defined.attributes.update(("noinline", "optsize"))
            type(library).add_ir_module(library, module)

        library = _library_for(self, function)
        library.add_ir_module = add
        return super().compile_extra(function)


def _library_for(compiler: Compiler, function: Any) -> Any:
    library = compiler.state.library = compiler.state.targetctx.codegen().create_library(function.__qualname__)
    library.enable_object_caching()
    return library


def outer(function: Callable[..., Any]) -> Any:
    """A `kernel` that spends its time in those it calls. Numba would take seconds to optimise them all once more."""
    return kernel(function, pipeline_class=_AsLinked)


def helper(function: Callable[..., Any]) -> Any:
    """Callable from compiled code only. It may make and return arrays."""
    return numba.njit(_nrt=True, **_PRIVATE)(function)


def inner(function: Callable[..., Any]) -> Any:
    """Callable from compiled code only. It counts no references, so it must neither make nor return an array."""
    return numba.njit(_nrt=False, **_PRIVATE)(function)


def small(function: Callable[..., Any]) -> Any:
    """A `helper` that does little of the work, and so is tuned to compile quickly."""
    return numba.njit(_nrt=True, pipeline_class=_Small, **_PRIVATE)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """As `inner`, and merged into its caller."""
    return numba.njit(_nrt=False, **_PRIVATE | {"forceinline": True})(function)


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
