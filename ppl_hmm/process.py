"""Sharing the process: forks, warning filters and progress bars, with no harm to other threads or libraries."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock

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


class _Bar(tqdm):
    """Without tqdm's watching thread, or its lock among processes, which would fix multiprocessing's start method."""

    monitor_interval = 0


_Bar.set_lock(fork_safe(TqdmDefaultWriteLock.th_lock))


def progress_bar(
    title: str | None, unit: str, *, total: int | None = None, progress: bool | None = None, delay: float = 1
) -> tqdm:
    """A bar that shows after `delay` seconds; or as `progress` says, at once or never."""
    return _Bar(
        desc=title, unit=unit, total=total, disable=progress is False, delay=0 if progress else delay, miniters=1
    )
