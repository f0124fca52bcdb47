"""Compiled loops around the kernels: over a posterior's draws, and over steps that are held out or still arriving."""

from collections.abc import Callable
from typing import Any

from ppl_hmm.kernels.jit import kernel
from ppl_hmm.kernels.learning import chain_at


def over_kernels(function: Callable[..., Any]) -> Any:
    """`kernel`, for a function outside their folder: its cache too goes stale when they change."""
    function.__qualname__ += "_" + chain_at.__qualname__
    return kernel(function)
