"""Lanes: the runs of steps that the kernels work on side by side, either whole sequences or chunks of them."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

# Chunks cost K times the work and a few more launches, so they pay only for long sequences on an idle GPU.
SHORTEST_SPLIT = 768
BUSY_THREADS = 2**15


class Lanes(NamedTuple):
    """Lane ``i`` covers rows ``bounds[i]:bounds[i + 1]``, each step with the move that leads out of it."""

    bounds: Tensor
    ends: Tensor  # Where the lane's sequence ends: no move leads into that row.
    owners: Tensor  # The number of the lane's sequence.
    order: Tensor  # Lanes that share a tile wait for its longest, so neighbours in this order are alike.

    @property
    def size(self) -> int:
        return self.owners.shape[0]


class Chunks(NamedTuple):
    """Sequences cut into ``pieces``. The ``seams`` see each sequence as a chain with one step for each piece."""

    pieces: Lanes
    seams: Lanes


def plan(offsets: Tensor, scores: Tensor) -> tuple[Lanes, Chunks | None]:
    """Check the offsets. Return a lane for each sequence, and the chunks if the sequences are to be cut."""
    return _plan(offsets.cpu().numpy().tobytes(), *scores.shape, scores.device)


# Planning takes as long as a small recursion, and a fit asks for the same plan at every iteration.
@functools.lru_cache(maxsize=4)
def _plan(offset_bytes: bytes, steps: int, states: int, device: torch.device) -> tuple[Lanes, Chunks | None]:
    offsets = torch.frombuffer(bytearray(offset_bytes), dtype=torch.int64)
    count = offsets.shape[0] - 1
    shortest, longest = map(int, (offsets.diff() if count else offsets).aminmax())
    if offsets[0] != 0 or offsets[-1] != steps or shortest < 0:
        raise ValueError(
            f"offsets: expected a rise from 0 to {steps}, the number of rows of scores, "
            f"got {offsets[0]} to {offsets[-1]} with a shortest sequence of {shortest} steps."
        )
    offsets, owners = offsets.to(device), torch.arange(count, device=device)
    order = offsets.diff().argsort(descending=True) if count * longest > 1.25 * steps else owners
    sequences = Lanes(offsets, offsets[1:], owners, order)
    if longest < SHORTEST_SPLIT or steps * states * min(states, 64) > BUSY_THREADS * longest:
        return sequences, None
    return sequences, _cut(sequences, math.isqrt(longest))


def _cut(sequences: Lanes, length: int) -> Chunks:
    counts = (sequences.bounds.diff() + (length - 1)) // length
    firsts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    owners = torch.repeat_interleave(counts)
    numbers = torch.arange(owners.shape[0], device=owners.device)
    starts = sequences.bounds[owners] + length * (numbers - firsts[owners])
    pieces = Lanes(torch.cat([starts, sequences.bounds[-1:]]), sequences.ends[owners], owners, numbers)
    # The last piece is a move too, which is why the seams' sequences end one row late.
    return Chunks(pieces, Lanes(firsts, firsts[1:] + 1, sequences.owners, sequences.order))
