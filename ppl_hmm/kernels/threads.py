"""Spreading work over the cores. Kernels release the GIL, so plain threads are enough."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numba

from ppl_hmm.kernels.jit import either_way
from ppl_hmm.process import at_fork

THREADS = numba.config.NUMBA_NUM_THREADS
_IS_ALONE = ContextVar("is_alone", default=False)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(THREADS - 1, 1), thread_name_prefix="ppl_hmm")


# A child has none of the pool's threads, so its tasks would pile up there with all that they hold.
at_fork(after_in_child=_pool.cache_clear)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep this thread's work to itself, where something else shares out the cores."""
    token = _IS_ALONE.set(True)
    try:
        yield
    finally:
        _IS_ALONE.reset(token)


def in_parallel(task: Callable[[int], Any], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`. After an error or Ctrl-C, no more are begun."""
    if count == 1 or _IS_ALONE.get():
        for index in range(count):
            task(index)
        return
    waiting = iter(range(count))

    def work() -> None:
        try:
            for index in waiting:
                task(index)
        finally:
            deque(waiting, maxlen=0)

    others = [_pool().submit(work) for _ in range(min(THREADS, count) - 1)]
    try:
        work()
    finally:
        # The caller works too and waits only for threads that began, so nested and concurrent calls cannot deadlock.
        for other in others:
            if not other.cancel():
                other.result()


def for_each_share(kernel: Any) -> Callable[[int, tuple[Any, ...]], None]:
    """Turn `kernel(share, *args)` into `run(shares, args)`: threaded from Python, a plain loop from compiled code."""

    def run(shares: int, args: tuple[Any, ...]) -> None:
        in_parallel(lambda share: kernel(share, *args), shares)

    def loop(shares: int, args: tuple[Any, ...]) -> None:
        for share in range(shares):
            kernel(share, *args)

    return either_way(run, loop)
