"""Sharing the process: forks, warning filters and BLAS's threads, with no harm to other threads or libraries."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager, suppress
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

at_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows does not fork

# A fork copies OpenMP's record of its threads but not the threads, so a child that asked for them would wait for ever.
at_fork(after_in_child=lambda: torch.set_num_threads(1))


def fork_safe(lock: Any) -> Any:
    """This lock, for which a fork now waits. A child has no other thread to finish the work that it guards."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class _Pattern(threading.local):
    """The message of a warning filter, which matches nothing except on a thread that has set `match`."""

    match: Any = re.compile("(?!)").match


@contextmanager
def ignoring(category: type[Warning], message: str = "") -> Iterator[None]:
    """Hide a library's warnings that begin with `message`, on this thread only.

    `warnings.catch_warnings` swaps the whole list of filters, and two threads can then put back each other's.
    """
    pattern, filters = _Pattern(), warnings.filters
    pattern.match = re.compile(rf"\s*{message}").match
    filters.insert(0, entry := ("ignore", pattern, category, None, 0))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del pattern.match  # a library may have copied the list meanwhile
        with suppress(ValueError):
            filters.remove(entry)  # type: ignore[attr-defined]


class _SerialBlas(ContextDecorator):
    """BLAS's threads wait on each other at every column, which on a busy machine is tens of times slower.

    The limit is global, so the first to enter sets it and the last to leave lifts it.
    """

    def __init__(self) -> None:
        self._pools, self._lock, self._inside = ThreadpoolController(), fork_safe(threading.Lock()), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit = self._pools.limit(limits=1, user_api="blas")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()
