"""Keeping Ctrl-C from crashing the process.

Ctrl-C during a kernel is raised in the first Python code to run after it. Numba runs some as it builds a NamedTuple
result, and does not check for an error. Here it runs none: `tuple.__new__` and `functools.cache` are written in C.
"""

import functools
from typing import Any

from numba import types
from numba.core import boxing, pythonapi, serialize


def _box_named(kind: Any, value: Any, c: Any) -> Any:
    named, items = c.pyapi.unserialize(c.pyapi.serialize_object(kind.instance_class)), boxing.box_tuple(kind, value, c)
    made = c.pyapi.call_method(c.pyapi.get_c_object("PyTuple_Type"), "__new__", (named, items))
    c.pyapi.decref(named)
    c.pyapi.decref(items)
    return made


def box_without_python() -> None:
    serialize._numba_unpickle = functools.cache(serialize._numba_unpickle)
    pythonapi._boxers.functions |= {types.NamedTuple: _box_named, types.NamedUniTuple: _box_named}
