"""torch without its own threads, for small tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def serial_torch() -> Iterator[None]:
    """On a busy machine, waiting for a second thread costs milliseconds at every operation.

    OpenMP's count belongs to the calling thread. `torch.set_num_threads` would also reach threads that start meanwhile.
    """
    torch.get_num_threads()  # torch sets a thread's count at its first use, which must not come after ours
    with _openmp().limit(limits=1):
        yield
