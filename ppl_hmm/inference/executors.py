"""Running restarts and chains on the user's executor, or else on this machine's cores."""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import Any

import cloudpickle

from ppl_hmm.data.bags import is_client
from ppl_hmm.data.containers import is_bag
from ppl_hmm.data.sequences import Data
from ppl_hmm.kernels.threads import in_parallel, one_thread


def executor_for(executor: Any, data: Data) -> Executor | None:
    if is_bag(data):  # the workers make the passes, and this process runs the loops
        return None
    if is_client(executor):
        return executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor: expected a concurrent.futures.Executor or a Dask client, got {type(executor).__name__}."
        )
    return executor


def each_of[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], executor: Executor | None
) -> list[Result]:
    """The function may be given copies, so it must return whatever it changes."""
    if executor is not None:
        # In a partial, as Dask would search plain arguments for tasks.
        return list(executor.map(_on_one_thread, [partial(function, item) for item in items]))
    results: list[Any] = [None] * len(items)

    def run(number: int) -> None:
        results[number] = function(items[number])

    in_parallel(run, len(items))
    return results


def _on_one_thread[Result](task: Callable[[], Result]) -> Result:
    with one_thread():
        return task()


class Copies:
    """Something that is slow to set up, such as a density, of which each of an executor's threads keeps a copy."""

    _last = threading.local()

    def __init__(self, original: Any, executor: Executor | None) -> None:
        self._original, self._executor = original, executor

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._original)  # a program is often local to a function or a notebook

    def each[Result](
        self, method: Callable[..., Result], arguments: Sequence[tuple[Any, ...]], *, threads: bool = False
    ) -> list[Result]:
        """`method(the thing, *own)` for each of `arguments`. Without an executor, they run on the original."""
        if self._executor is None and threads:
            return each_of(lambda own: method(self._original, *own), arguments, None)
        if self._executor is None:
            return [method(self._original, *own) for own in arguments]
        return each_of(partial(Copies._call, self._pickled, method), arguments, self._executor)

    @staticmethod
    def _call[Result](pickled: bytes, method: Callable[..., Result], own: tuple[Any, ...]) -> Result:
        last = Copies._last
        if getattr(last, "pickled", None) != pickled:
            last.copy, last.pickled = pickle.loads(pickled), pickled
        return method(last.copy, *own)
