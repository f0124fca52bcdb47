"""A chain on a GPU: its tables laid out for the Triton kernels, which are imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist

from ppl_hmm.data.steps import Steps


def gpu_of(held: Any) -> torch.device | None:
    """The GPU that a tensor, or any of a distribution's parameters, lies on."""
    if not torch.cuda.is_initialized():
        return None
    if isinstance(held, dist.Distribution):
        return next(filter(None, map(gpu_of, vars(held).values())), None)
    return held.device if isinstance(held, Tensor) and held.is_cuda else None


def rows_at(table: Tensor, rows: Any) -> Tensor:
    """`table[rows]`, whose own gradient would add up each row's many uses one after another."""
    rows = torch.as_tensor(rows, device=table.device).long()
    return torch.nn.functional.embedding(rows, table.flatten(1)).unflatten(1, table.shape[1:])


@contextmanager
def kernels_for(steps: Steps, states: int, which: np.ndarray, draws: int = 0) -> Iterator[ModuleType]:
    """The kernels. If the GPU runs out of memory meanwhile, the error gives this job's size."""
    if find_spec("triton") is None:
        raise ImportError("The CUDA kernels need Triton. Install it with `pip install triton`, or stay on the CPU.")
    from ppl_hmm.kernels import cuda

    try:
        yield cuda
    except torch.cuda.OutOfMemoryError as error:
        count, by_step = len(steps.values), len(which) > 0 and _by_sequence(which, steps) is None
        widths = {"each table of steps by states": states, "A": by_step * states**2, "the table of paths": draws}
        sizes = [f"{what} takes {8 * count * width / 2**30:.3g} GiB" for what, width in widths.items() if width]
        raise torch.cuda.OutOfMemoryError(
            f"The GPU has too little free memory for {count:,} steps of {states} states: {', and '.join(sizes)}. "
            f"Pass fewer sequences{' or draws' if draws else ''} at a time, or run on the CPU."
        ) from error


def _by_sequence(which: np.ndarray, steps: Steps) -> np.ndarray | None:
    """Each sequence's matrix, if none changes from step to step."""
    firsts = which[np.minimum(steps.offsets[:-1], len(which) - 1)]
    return firsts if np.array_equal(np.repeat(firsts, steps.lengths), which) else None


def lay_out(
    pi: Tensor, A: Tensor, which: np.ndarray, log_probs: Tensor, codes: Any, labels: np.ndarray | None, steps: Steps
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The kernels' arguments, from what `Declaration.transitions` and `Declaration.scores` return."""
    if not len(which):
        A = A[0]
    elif (firsts := _by_sequence(which, steps)) is not None:
        A = rows_at(A, firsts)[:, None]
    else:
        A = rows_at(A, which)
    if codes is not None:
        log_probs = rows_at(log_probs, codes)
    if labels is not None and len(labels):
        known = torch.tensor(labels, device=log_probs.device)[:, None]
        is_allowed = (known < 0) | (known == torch.arange(log_probs.shape[1], device=log_probs.device))
        log_probs = torch.where(is_allowed, log_probs, -torch.inf)
    return pi.squeeze(0), A, log_probs, torch.tensor(steps.offsets, dtype=torch.int64, device="cpu")


def takes(pi: Tensor, A: Tensor, log_probs: Tensor) -> bool:
    """Whether to sum this chain on its GPU. An invalid one is left to the CPU's checks, which name the fault."""
    return gpu_of(log_probs) is not None and bool((pi.min() >= 0) & (A.min() >= 0) & (log_probs.max() < torch.inf))


def summed_out(
    pi: Tensor, A: Tensor, which: np.ndarray, log_probs: Tensor, codes: Any, labels: np.ndarray | None, steps: Steps
) -> Tensor:
    """Each sequence's log-likelihood, differentiable once."""
    dtype = torch.promote_types(A.dtype, log_probs.dtype)
    with kernels_for(steps, pi.shape[-1], which) as kernels:
        # Rows normalised in float32 would be off by 1e-8, and a million steps would add that up.
        pi, A = (rows / rows.detach().sum(-1, keepdim=True) for rows in (pi.double(), A.double()))
        log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
        return kernels.differentiable_log_likelihood(*lay_out(pi, A, which, log_probs, codes, labels, steps)).to(dtype)
