"""The backward recursion: smoothed probabilities and expected moves, from the forward beliefs alone.

The state at a step, given the next state, has probability ``belief[i] * A[i, j] / prediction[j]`` whatever the
later data are. So this pass reads no scores, needs no scaling, and is linear in the posterior it starts from.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import reciprocal
from .forward import Forward, Sweep, passes
from .tiles import LOG, NEVER, PER_STEP, SCALED, SHARED, choose_tile, claim, extent, kernel, launch
from .transitions import (
    columns,
    finite,
    load_cells,
    load_matrix,
    matrix_cells,
    matrix_number,
    predict,
    predict_by_blocks,
)


def backward(
    run: Forward, *, moves: Tensor | None = None, weights: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find the posterior of every step's state, and in float64 that of each sequence's first.

    Expected moves are added to ``moves``, which is laid out like the chain's ``A``. A sequence's entry in
    ``weights`` multiplies its moves, and its entry in ``scales`` multiplies everything.
    """
    if run.seams is None:
        return _sweep_back(run.steps, run.last, scales, None, moves, weights)
    at_entries, first = _sweep_back(run.seams, run.last, scales, None, None, None)
    return _sweep_back(run.steps, run.last, scales, at_entries, moves, weights)[0], first


def _sweep_back(
    sweep: Sweep,
    last: Tensor,
    scales: Tensor | None,
    at_entries: Tensor | None,
    moves: Tensor | None,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    chain, items = sweep.chain, sweep.chain.lanes.size
    probs, firsts = torch.empty_like(chain.scores), torch.empty_like(sweep.exits)
    for each in passes(LOG.value if sweep.in_logs is None else SCALED.value):
        tile = choose_tile(chain.states, items, each, chain.sharing)
        launch(
            _backward_kernel, tile, items, sweep.beliefs, chain.A, *chain.lanes, sweep.in_logs, last, scales,
            at_entries, weights, probs, firsts, moves, K=chain.states, ARITHMETIC=each, SHARING=chain.sharing,
            LOGGED=chain.logged, BLOCK=tile.block, DOT=tile.dot, STAGES=tile.stages,
        )  # fmt: skip
    return probs, firsts


@triton.jit
def _retrodict(
    belief: tl.tensor, matrix: tl.tensor, prediction: tl.tensor, later: tl.tensor,
    weight: tl.tensor, counts: tl.tensor, any_moving: tl.tensor, ARITHMETIC: tl.constexpr, DOT: tl.constexpr,
) -> tuple:  # fmt: skip
    """Share the ``later`` posterior of some states among their sources: (the sources' shares, the new counts).

    Scaled counts still lack their factor ``A``: ``matrix`` is floored, and would inflate the gradient of a tiny move.
    """
    if ARITHMETIC == SCALED:
        ratio = later * reciprocal(tl.where(prediction > 0, prediction, 1.0))
        if DOT:
            earlier = belief * tl.dot(ratio, tl.trans(matrix), out_dtype=tl.float64)
            if any_moving:  # Outside a branch, Triton would force this product's layout on the others, at 8x the work.
                counts = tl.dot(tl.trans(belief), ratio * weight[:, None], counts, out_dtype=tl.float64)
        else:
            earlier = belief * tl.trans(tl.sum(matrix * ratio[None, :, :], 2))
            counts += tl.trans(belief)[:, :, None] * (ratio * weight[:, None])[None, :, :]
    else:
        joint = tl.exp(tl.trans(belief)[:, :, None] + matrix - finite(prediction)[None, :, :])
        # At huge magnitudes the prediction is rounded coarsely, and the shares would not sum to one.
        joint *= (later / tl.maximum(tl.sum(joint, 0), 0.5))[None, :, :]
        earlier = tl.trans(tl.sum(joint, 2))
        counts += joint * weight[None, :, None]
    return earlier, counts


@triton.jit
def _add_counts(
    moves: tl.tensor, counts: tl.tensor, matrices: tl.tensor, cells: tl.tensor, mask: tl.tensor,
    ARITHMETIC: tl.constexpr, SHARING: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    if moves is not None:
        if ARITHMETIC == SCALED:
            counts *= load_cells(matrices + cells, mask, 0.0)
        if SHARING == SHARED and not DOT:  # Lanes would queue for the same cells.
            counts, cells, mask = tl.sum(counts, 1), tl.max(cells, 1), tl.max(mask.to(tl.int32), 1) != 0
        tl.atomic_add(moves + cells, counts, mask, sem="relaxed")


@kernel
def _backward_kernel(
    beliefs: tl.tensor, matrices: tl.tensor, bounds: tl.tensor, ends: tl.tensor, owners: tl.tensor, order: tl.tensor,
    in_logs: tl.tensor, last: tl.tensor, scales: tl.tensor, at_entries: tl.tensor, weights: tl.tensor,
    probs: tl.tensor, firsts: tl.tensor, moves: tl.tensor, items: tl.tensor,
    K: tl.constexpr, ARITHMETIC: tl.constexpr, SHARING: tl.constexpr, LOGGED: tl.constexpr,
    LANES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DOT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    lane, _copy, live = claim(order, items, 1, LANES)
    if in_logs is not None:
        live &= (tl.load(in_logs + lane, live, 0) != 0) == (ARITHMETIC == LOG)
        if tl.max(live.to(tl.int32)) == 0:
            return
    start, length, move_count = extent(bounds, ends, lane, live)
    owner = tl.load(owners + lane, live, 0)
    weight = tl.full((LANES,), 1.0, tl.float64) if weights is None else tl.load(weights + owner, live, 0.0)
    states = tl.arange(0, WIDTH)
    real = live[:, None] & (states[None, :] < K)

    posterior = tl.exp(tl.load(last + owner[:, None] * K + states[None, :], real & (length > 0)[:, None], NEVER))
    if scales is not None:
        posterior = tl.where(posterior == 0, 0.0, posterior * tl.load(scales + owner, live, 0.0)[:, None])
    if at_entries is not None:
        followed = real & (move_count == length)[:, None]
        following = tl.load(at_entries + (lane[:, None] + 1) * K + states[None, :], followed, 0.0)
        posterior = tl.where(followed, following, posterior)
    no_counts = tl.zeros((WIDTH, BLOCK) if DOT else (WIDTH, LANES, BLOCK), tl.float64)
    RESIDENT: tl.constexpr = SHARING != PER_STEP and BLOCK == WIDTH
    if RESIDENT:
        cells, mask = matrix_cells(matrix_number(owner, start, SHARING), live, states, states, K, DOT)
        matrix = load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED)
        counts = no_counts

    first_row, longest = start[:, None] * K + states[None, :], tl.max(length)
    most_moves = tl.max(move_count)
    if DOT:  # Triton's own prefetch would transpose the rows on their way in, and stall on memory banks.
        last_row = first_row + (longest - 1).to(tl.int64) * K
        fetched = tl.load(beliefs + last_row, real & ((move_count == longest) & (move_count > 0))[:, None], 0.0)
    for done in tl.range(longest, num_stages=1 if DOT else STAGES):
        step = longest - 1 - done
        row, present, moving = first_row + step.to(tl.int64) * K, real & (step < length)[:, None], step < move_count
        if DOT:
            belief = fetched
            fetched = tl.load(beliefs + row - K, real & (tl.where(step <= move_count, step, 0) > 0)[:, None], 0.0)
        else:
            belief = tl.load(beliefs + row, present, 0.0)
        later = tl.where(moving[:, None], posterior, 0.0)

        number, any_moving = matrix_number(owner, start + step, SHARING), step < most_moves
        if BLOCK < WIDTH:
            prediction, _ = predict_by_blocks(belief, matrices, number, moving, K, ARITHMETIC, LOGGED, BLOCK, DOT)
            earlier = tl.zeros((LANES, WIDTH), tl.float64)
            for first in range(0, K, BLOCK):
                block = first + tl.arange(0, BLOCK)
                cells, mask = matrix_cells(number, moving, states, block, K, DOT)
                part, counts = _retrodict(
                    belief, load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED), columns(prediction, block),
                    columns(later, block), weight, no_counts, any_moving, ARITHMETIC, DOT,
                )  # fmt: skip
                earlier += part
                _add_counts(moves, counts, matrices, cells, mask, ARITHMETIC, SHARING, DOT)
        else:
            if not RESIDENT:
                cells, mask = matrix_cells(number, moving, states, states, K, DOT)
                matrix, counts = load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED), no_counts
            prediction = belief
            if not DOT or any_moving:  # As in _retrodict, the branch keeps this product's layout its own.
                prediction = predict(belief, matrix, ARITHMETIC, DOT)[0]
            earlier, counts = _retrodict(belief, matrix, prediction, later, weight, counts, any_moving, ARITHMETIC, DOT)
            if not RESIDENT:
                _add_counts(moves, counts, matrices, cells, mask, ARITHMETIC, SHARING, DOT)
        posterior = tl.where(moving[:, None], earlier, posterior)
        tl.store(probs + row, posterior, present)

    tl.store(firsts + lane[:, None] * K + states[None, :], posterior, real)
    if RESIDENT:
        _add_counts(moves, counts, matrices, cells, mask, ARITHMETIC, SHARING, DOT)
