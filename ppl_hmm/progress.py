"""Progress bars: after a second, or as the `progress` of the verb that is running says, at once or never."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps

from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock

from ppl_hmm.process import fork_safe

_DELAY = 1.0  # seconds
_WANTED: ContextVar[bool | None] = ContextVar("progress", default=None)
_TICKED: ContextVar[Callable[[int], None]] = ContextVar("ticked", default=lambda _: None)


class _Bar(tqdm):
    """Without tqdm's watching thread, or its lock among processes, which would fix multiprocessing's start method."""

    monitor_interval = 0


_Bar.set_lock(fork_safe(TqdmDefaultWriteLock.th_lock))


def obeying_progress[**Arguments, Result](verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A verb whose argument `progress` rules every bar within it."""

    @wraps(verb)
    def obeying(*given: Arguments.args, **named: Arguments.kwargs) -> Result:
        if (wanted := named.get("progress")) is None:
            return verb(*given, **named)
        if wanted not in (True, False):
            raise TypeError(f"progress: expected True, False or None, got {wanted!r:.60}.")
        token = _WANTED.set(bool(wanted))
        try:
            return verb(*given, **named)
        finally:
            _WANTED.reset(token)

    return obeying


def progress_bar(
    title: str | None,
    unit: str,
    *,
    total: int | None = None,
    done: int = 0,
    is_quiet: bool = False,
) -> tqdm:
    wanted = _WANTED.get()
    shown = {"disable": is_quiet or not wanted} if is_quiet or wanted is not None else {}  # else TQDM_DISABLE decides
    return _Bar(
        desc=title, unit=unit, total=total, initial=done, delay=0 if wanted or done else _DELAY, miniters=1, **shown
    )


@contextmanager
def counting(title: str, unit: str) -> Iterator[None]:
    """A bar for the `tick`s within. It is made only once it is due, as that takes longer than a short fit."""
    due, count, bar = time.perf_counter() + _DELAY * (not _WANTED.get()), 0, None

    def ticked(more: int) -> None:
        nonlocal count, bar
        count += more
        if bar is not None:
            bar.update(more)
        elif time.perf_counter() >= due:
            bar = progress_bar(title, unit, done=count)

    token = _TICKED.set(ticked)
    try:
        yield
    finally:
        _TICKED.reset(token)
        if bar is not None:
            bar.close()


def tick(count: int = 1) -> None:
    _TICKED.get()(count)
