"""Running restarts and chains on the user's executor, or else on this machine's cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

from ppl_hmm.data.bags import is_client
from ppl_hmm.data.containers import is_bag
from ppl_hmm.data.sequences import Data
from ppl_hmm.kernels.threads import in_parallel, one_thread

Item = TypeVar("Item")
Result = TypeVar("Result")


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


def each_of(function: Callable[[Item], Result], items: Sequence[Item], executor: Executor | None) -> list[Result]:
    """The function may be given copies, so it must return whatever it changes."""
    if executor is not None:
        # In a partial, as Dask would search plain arguments for tasks.
        return list(executor.map(_on_one_thread, [partial(function, item) for item in items]))
    results: list[Any] = [None] * len(items)

    def run(number: int) -> None:
        results[number] = function(items[number])

    in_parallel(run, len(items))
    return results


def _on_one_thread(task: Callable[[], Result]) -> Result:
    with one_thread():
        return task()
