"""Lanes: the runs of steps that the kernels work on side by side, either whole sequences or chunks of them."""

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

    def at_exits(self, at_entries: Tensor, at_ends: Tensor) -> Tensor:
        """Give each piece the next piece's row of ``at_entries``, or its sequence's row of ``at_ends`` if last."""
        values = at_entries.roll(-1, 0)
        values[self.seams.bounds[1:] - 1] = at_ends
        return values


def whole(offsets: Tensor, steps: int, longest: int) -> Lanes:
    """One lane for each sequence."""
    owners = torch.arange(offsets.shape[0] - 1, device=offsets.device)
    ragged = owners.shape[0] * longest > 1.25 * steps
    return Lanes(offsets, offsets[1:], owners, offsets.diff().argsort(descending=True) if ragged else owners)


def split(sequences: Lanes, steps: int, longest: int, states: int) -> Chunks | None:
    """Cut the sequences into chunks, or return None where they already keep the GPU busy."""
    if longest < SHORTEST_SPLIT or steps * states * min(states, 64) > BUSY_THREADS * longest:
        return None
    length = math.isqrt(longest)
    # An empty sequence keeps one empty piece, so that every sequence has a last one.
    counts = ((sequences.bounds.diff() + (length - 1)) // length).clamp_(min=1)
    firsts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    owners = torch.repeat_interleave(counts)
    numbers = torch.arange(owners.shape[0], device=owners.device)
    starts = sequences.bounds.add(firsts, alpha=-length)[owners].add_(numbers, alpha=length)
    pieces = Lanes(torch.cat([starts, sequences.bounds[-1:]]), sequences.ends[owners], owners, numbers)
    # The last piece is a move too, which is why the seams' sequences end one row late.
    return Chunks(pieces, Lanes(firsts, firsts[1:] + 1, sequences.owners, sequences.order))
