"""Check the arguments that every function takes, and lay them out for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from .lanes import Chunks, Lanes, plan
from .tiles import INTERPRETED, PER_SEQUENCE, PER_STEP, SHARED

MAX_STATES = 512


class Chain(NamedTuple):
    """What a kernel reads. A per-step ``A[t]`` here leads *out of* step ``t``, so a lane needs only its own rows."""

    scores: Tensor
    A: Tensor
    lanes: Lanes
    logged: bool = False  # Whether A holds logarithms.

    @property
    def states(self) -> int:
        return self.scores.shape[1]

    @property
    def sharing(self) -> int:
        return {2: SHARED, 3: PER_STEP, 4: PER_SEQUENCE}[self.A.ndim].value

    def with_logs(self) -> "Chain":
        return self._replace(A=self.A.double().log(), logged=True)


class Problem(NamedTuple):
    """Checked arguments: the chain over whole sequences, and its chunks if it is to run in parallel over time."""

    pi: Tensor
    chain: Chain
    chunks: Chunks | None


def outgoing(A: Tensor) -> Tensor:
    """View a caller's ``A``, or a tensor of its shape, as a `Chain` numbers it."""
    return A[1:] if A.ndim == 3 else A


def prepare(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> Problem:
    """Check everything that could send a kernel out of bounds. The probabilities are the caller's to check."""
    _check_shapes(pi, A, scores, offsets)
    sequences, chunks = plan(offsets, scores)
    chain = Chain(scores.detach().contiguous(), outgoing(A.detach().contiguous()), sequences)
    return Problem(pi.contiguous(), chain, chunks)


def _check_shapes(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> None:
    if scores.ndim != 2 or scores.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"scores: expected (steps, states) in float32 or float64, got {tuple(scores.shape)} in {scores.dtype}."
        )
    if offsets.ndim != 1 or offsets.numel() == 0 or offsets.dtype != torch.int64:
        raise ValueError(f"offsets: expected (sequences + 1,) in int64, got {tuple(offsets.shape)} in {offsets.dtype}.")
    (steps, K), N = scores.shape, offsets.numel() - 1
    if not 1 <= K <= MAX_STATES:
        raise ValueError(f"scores: the CUDA kernels take 1 to {MAX_STATES} states, got {K}. Run this model on the CPU.")
    if not (scores.is_cuda or INTERPRETED):
        raise ValueError(f"scores: expected a CUDA tensor, got one on {scores.device}. Move it with .cuda().")
    for name, value, shapes in ("pi", pi, [(K,), (N, K)]), ("A", A, [(K, K), (N, 1, K, K), (steps, K, K)]):
        if value.shape not in shapes:
            raise ValueError(
                f"{name}: expected shape {' or '.join(map(str, shapes))} for {N} sequences, {steps} steps "
                f"and {K} states, got {tuple(value.shape)}."
            )
        if value.device != scores.device:
            raise ValueError(f"{name}: expected a tensor on {scores.device}, like scores, got one on {value.device}.")
