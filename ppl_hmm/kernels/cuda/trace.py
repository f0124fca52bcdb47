"""Trace paths back from their last states, along back-pointers or by drawing each state given the next."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chain import Chain, Problem
from .lanes import Lanes
from .tiles import BEST, NEVER, SHARED, choose_tile, claim, extent, kernel, launch
from .transitions import matrix_number


class Guide(NamedTuple):
    """What chooses the state before a given one."""

    table: Tensor  # (steps, draws, K) back-pointers, or (steps, K) log beliefs.
    chain: Chain | None = None  # With beliefs: the chain, holding log A.
    seed: int = 0


def trace(problem: Problem, guide: Guide, last: Tensor, draws: int) -> Tensor:
    """Trace (draws, steps) paths, given the log probabilities of the ``last`` states. An impossible path is -1."""
    if problem.chunks is None:
        return _walk(guide, problem.chain.lanes, draws, last)
    # Traced from every state it might leave to, a piece becomes one row of back-pointers for the seams.
    # The noise belongs to the draw and the step, so tracing it again repeats the path that was chosen.
    pieces, seams = problem.chunks
    at_entries = _walk(Guide(_walk(guide, pieces, draws, None)), seams, draws, last)
    return _walk(guide, pieces, draws, last, at_entries)


def _walk(guide: Guide, lanes: Lanes, draws: int, last: Tensor | None, at_entries: Tensor | None = None) -> Tensor:
    """Return the paths; or without ``last``, each lane's first state for each draw and each state that follows it."""
    table, chain, seed = guide
    steps, K = table.shape[0], table.shape[-1]
    items = lanes.size * draws * (K if last is None else 1)
    result = table.new_empty((lanes.size, draws, K) if last is None else (draws, steps), dtype=torch.int64)
    tile = choose_tile(K, items, BEST.value, SHARED.value)
    if chain is None:  # Following a pointer is too little work to give each state a thread.
        tile = tile._replace(warps=max(1, tile.warps // 4))
    launch(
        _trace_kernel, tile, items, table, None if chain is None else chain.A, *lanes, last, at_entries, result,
        seed, steps, draws, K=K, SHARING=None if chain is None else chain.sharing, BATCH=16 if chain is None else 1,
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
    last: tl.tensor, at_entries: tl.tensor, result: tl.tensor, seed: tl.tensor, steps: tl.tensor, draws: tl.tensor,
    items: tl.tensor,
    K: tl.constexpr, SHARING: tl.constexpr, BATCH: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    TRIES: tl.constexpr = K if last is None else 1
    lane, copy, live = claim(order, items, draws * TRIES, LANES)
    draw = copy // TRIES
    start, length, moves = extent(bounds, ends, lane, live)
    owner = tl.load(owners + lane, live, 0)
    states = tl.arange(0, WIDTH)[None, :]
    if last is None:
        state = tl.where(live, copy % K, -1).to(tl.int32)
    else:
        # The sampler draws the last state again, and takes from here only that there is one.
        log_probs = tl.load(last + owner[:, None] * K + states, live[:, None] & (states < K), NEVER)
        state = tl.where(tl.max(log_probs, 1) > NEVER, tl.argmax(log_probs, 1), -1)
        if at_entries is not None:
            followed = live & (moves == length)
            following = tl.load(at_entries + draw * (items // draws) + lane + 1, followed, 0)
            state = tl.where(followed, following.to(tl.int32), state)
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
            if last is not None:
                tl.store(result + draw * steps + start + step, state, active)
    if last is None:
        tl.store(result + lane * draws * K + copy, state, live)
