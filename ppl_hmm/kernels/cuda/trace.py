"""Trace paths back from their last states, along back-pointers or by drawing each state given the next."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chain import Chain, Problem
from .lanes import Lanes
from .moves import matrix_number
from .tiles import BEST, NEVER, SHARED, choose_tile, claim, extent, kernel, launch


class Guide(NamedTuple):
    """What chooses the state before a given one."""

    table: Tensor  # (steps, draws, K) back-pointers, or (steps, K) log beliefs.
    chain: Chain | None = None  # With beliefs: the chain, holding log A.
    seed: int = 0


def trace(problem: Problem, guide: Guide, last: Tensor) -> Tensor:
    """Trace (draws, steps) paths from (sequences, draws) last states. A last state of -1 gives a path of -1."""
    chunks, K, lanes = problem.chunks, problem.chain.states, problem.chain.lanes
    if chunks is not None:
        # Traced from every state it might leave to, a piece becomes one row of back-pointers for the seams.
        # The noise belongs to the draw and the step, so tracing it again repeats the path that was chosen.
        every_exit = torch.arange(K, device=last.device).expand(chunks.pieces.size, last.shape[1], K).contiguous()
        pointers = _walk(guide, chunks.pieces, every_exit, keep=False)
        at_entries = _walk(Guide(pointers), chunks.seams, last[:, :, None], keep=True)
        lanes, last = chunks.pieces, chunks.at_exits(at_entries.T, last)
    return _walk(guide, lanes, last[:, :, None], keep=True)


def _walk(guide: Guide, lanes: Lanes, exits: Tensor, *, keep: bool) -> Tensor:
    """Walk back from (lanes, draws, tries) states. Return the paths if ``keep``, else the first state of each."""
    table, chain, seed = guide
    steps, K, (_, draws, tries) = table.shape[0], table.shape[-1], exits.shape
    result = exits.new_empty((draws, steps) if keep else exits.shape)
    tile = choose_tile(K, exits.numel(), BEST.value, SHARED.value)
    if chain is None:  # Following a pointer is too little work to share between warps.
        tile = tile._replace(warps=1)
    launch(
        _trace_kernel, tile, exits.numel(),
        table, None if chain is None else chain.A, *lanes, exits.contiguous(), result, seed, steps, draws, tries,
        K=K, SHARING=None if chain is None else chain.sharing, KEEP=keep, BATCH=16 if chain is None else 1,
    )  # fmt: skip
    return result


@triton.jit
def _gumbel(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    high, low, _, _ = tl.randint4x(seed, counter)
    high, low = high.to(tl.uint32, bitcast=True), low.to(tl.uint32, bitcast=True)
    bits = (high.to(tl.int64) << 20) | (low >> 12).to(tl.int64)
    return -tl.log(-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-52))


@kernel
def _trace_kernel(
    table: tl.tensor, matrices: tl.tensor, bounds: tl.tensor, ends: tl.tensor, owners: tl.tensor, order: tl.tensor,
    exits: tl.tensor, result: tl.tensor, seed: tl.tensor, steps: tl.tensor, draws: tl.tensor, tries: tl.tensor,
    items: tl.tensor,
    K: tl.constexpr, SHARING: tl.constexpr, KEEP: tl.constexpr, BATCH: tl.constexpr,
    LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    lane, copy, live = claim(order, items, draws * tries, LANES)
    item, draw = lane * draws * tries + copy, copy // tries
    start, length, moves = extent(bounds, ends, lane, live)
    owner = tl.load(owners + lane, live, 0)
    states = tl.arange(0, WIDTH)[None, :]
    state = tl.load(exits + item, live, -1).to(tl.int32)
    possible = (state >= 0)[:, None] & (states < K)

    longest = tl.max(length)
    for done in range(0, longest, BATCH):
        # Whole rows do not depend on the path, so a batch of them waits for memory only once.
        rows = ()  # type: tuple
        for ahead in tl.static_range(BATCH):
            step = tl.full((LANES,), longest - 1 - done - ahead, tl.int32)
            row = (start + step) * draws + draw if matrices is None else start + step
            present = possible & ((step >= 0) & (step < length))[:, None]
            rows = rows + (tl.load(table + row[:, None] * K + states, present, 0),)  # noqa: RUF005
        for ahead in tl.static_range(BATCH):
            step = tl.full((LANES,), longest - 1 - done - ahead, tl.int32)
            active, moving = (step >= 0) & (step < length), (step >= 0) & (step < moves)
            if matrices is None:
                chosen = tl.reshape(tl.gather(rows[ahead].to(tl.int32), tl.maximum(state, 0)[:, None], 1), (LANES,))
                state = tl.where(moving & (state >= 0), chosen, state)
            else:
                cells = (matrix_number(owner, start + step, SHARING)[:, None] * K + states) * K + state[:, None]
                logits = rows[ahead] + tl.load(matrices + cells, possible & moving[:, None], 0.0)
                logits += _gumbel(seed, ((start + step) * draws + draw)[:, None] * K + states)
                state = tl.where(active & (state >= 0), tl.argmax(tl.where(possible, logits, NEVER), 1), state)
            if KEEP:
                tl.store(result + draw * steps + start + step, state, active)
    if not KEEP:
        tl.store(result + item, state, live)
