"""Every private name of Numba's that the package uses. They act on our own functions, and on no one else's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numba import types
from numba.core import boxing
from numba.core.cgutils import alloca_once as alloca_once
from numba.core.cgutils import get_or_insert_function as get_or_insert_function
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.pythonapi import PythonAPI, _BoxContext
from numba.np.arrayobj import populate_array

from ppl_hmm.process import fork_safe

# Whether a function counts references to arrays, as it must to make or return one.
COUNTED, UNCOUNTED = {"_nrt": True}, {"_nrt": False}

fork_safe(global_compiler_lock._lock)


class _Results(PythonAPI):
    """Builds a kernel's result without running any Python.

    Ctrl-C during a kernel is raised in the first Python code to run after it. Numba runs some to find the class of an
    array and to make a NamedTuple, does not check for an error, and crashes.
    """

    def __init__(self, context: Any, builder: Any, constants: Any) -> None:
        super().__init__(context, builder)
        self._constants = constants

    def serialize_object(self, value: Any) -> int:
        return self._constants.add_const(value)

    def unserialize(self, number: int) -> Any:
        self.incref(value := self._constants.read_const(number))
        return value

    def from_native_value(self, kind: Any, value: Any, constants: Any = None) -> Any:
        if not isinstance(kind, types.BaseNamedTuple):
            return super().from_native_value(kind, value, constants)
        named = constants.read_const(constants.add_const(kind.instance_class))
        items = boxing.box_tuple(kind, value, _BoxContext(self.context, self.builder, self, constants))
        made = self.call_method(self.get_c_object("PyTuple_Type"), "__new__", (named, items))
        self.decref(items)
        return made


class _Calls(PythonAPI):
    def from_native_return(self, kind: Any, value: Any, constants: Any) -> Any:
        return _Results(self.context, self.builder, constants).from_native_value(kind, value, constants)


class Interruptible(Compiler):
    """Compiles a function that Python calls, so that Ctrl-C inside it does not crash the process."""

    def compile_extra(self, function: Any) -> Any:
        shared = self.state.targetctx
        self.state.targetctx = shared.subtarget(get_python_api=partial(_Calls, shared))
        return super().compile_extra(function)


class AsLinked(Interruptible):
    """Leaves what a function calls as it was compiled."""

    def compile_extra(self, function: Any) -> Any:
        _library_for(self, function)._optimize_final_module = lambda: None  # if Numba renames it, we only wait longer
        return super().compile_extra(function)


class Small(Compiler):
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


def paste_as(function: Any, source: Any) -> None:
    """Give a plain function what Numba's inliner looks for, so that `source` is pasted in place of a call to it."""
    function.py_func, function.targetoptions = source, {"inline": "always"}


def array_over(
    context: Any, builder: Any, kind: Any, address: Any, itemsize: Any, shape: Sequence[Any], strides: Sequence[Any]
) -> Any:
    """Within an intrinsic, an array of this Numba type over memory that something else owns."""
    array = context.make_array(kind)(context, builder)
    return populate_array(array, builder.inttoptr(address, array.data.type), shape, strides, itemsize, None)._getvalue()
