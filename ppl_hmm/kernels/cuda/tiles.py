"""How lanes are packed into programs. A program holds a tile of (lanes, states) values in registers."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = triton.knobs.runtime.interpret

# The arithmetic of a recursion: sums of scaled probabilities, sums in log space, or maxima in log space.
SCALED, LOG, BEST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# What a transition matrix belongs to.
SHARED, PER_SEQUENCE, PER_STEP = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

NEVER = tl.constexpr(float("-inf"))


class Tile(NamedTuple):
    lanes: int
    width: int  # The number of states, padded to a power of two.
    block: int  # States taken at a time. A matrix that is not one block is read again at every step.
    dot: bool  # Whether to use the matrix units.
    warps: int
    stages: int  # Steps whose loads are in flight.


@functools.cache
def _has_float64_units() -> bool:
    """Only data-centre GPUs multiply float64 matrices in hardware, and have the shared memory that takes."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() in [(8, 0), (9, 0), (10, 0)]


def choose_tile(states: int, items: int, arithmetic: int, sharing: int) -> Tile:
    """Choose the tile for ``items`` lanes."""
    width = 1 << (states - 1).bit_length()
    dot = arithmetic == SCALED.value and sharing == SHARED.value and width >= 16 and _has_float64_units()
    roomy = dot or (arithmetic == BEST.value and sharing != PER_STEP.value)
    block = width if width <= (64 if roomy else 32) else 16
    lanes = 16 if dot else max(1, 32 // width)
    warps = min(8, width // 8) if dot else max(1, width // 32)
    if INTERPRETED:  # Programs run one after another there, at a cost that hardly depends on their size.
        lanes = max(lanes, min(triton.next_power_of_2(items), 2**18 // (width * block)))
    return Tile(lanes, width, block, dot, warps, 4 if block == width else 1)


def launch(kernel: Any, tile: Tile, items: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on ``items`` lanes, on the device of its first argument."""
    if items:
        with torch.cuda.device_of(first):
            kernel[(-(-items // tile.lanes),)](
                first,
                *arguments,
                items,
                LANES=tile.lanes,
                WIDTH=tile.width,
                num_warps=tile.warps,
                num_stages=2,
                **constants,
            )


def kernel(function: Any) -> Any:
    """Compile without regard to alignment or run-time integers: fewer variants, and one state to a thread."""
    names = [name for name in function.__annotations__ if name.islower() and name != "return"]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def claim(order: tl.tensor, items: tl.tensor, copies: tl.tensor, LANES: tl.constexpr) -> tuple:
    """Find this program's lanes, where each runs ``copies`` times: (lane, copy, whether it exists)."""
    item = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live = item < items
    return tl.load(order + item // copies, live, 0), item % copies, live


@triton.jit
def extent(bounds: tl.tensor, ends: tl.tensor, lane: tl.tensor, live: tl.tensor) -> tuple:
    """Find each lane's first row, its number of steps, and how many of them a move leads out of."""
    start = tl.load(bounds + lane, live, 0)
    length = tl.load(bounds + lane + 1, live, 0) - start
    moves = tl.minimum(length, tl.load(ends + lane, live, 0) - start - 1)
    return start, length.to(tl.int32), moves.to(tl.int32)
