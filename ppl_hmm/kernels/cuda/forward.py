"""The forward recursion, in every arithmetic, over whole sequences or in parallel over time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chain import Chain, Problem
from .moves import TRUSTED, finite, floored, load_matrix, matrix_cells, matrix_number, predict, predict_by_blocks
from .tiles import BEST, LOG, NEVER, PER_STEP, SCALED, choose_tile, claim, extent, kernel, launch


class Sweep(NamedTuple):
    """The result of the recursion over one set of lanes."""

    chain: Chain
    exits: Tensor  # (lanes, K): the log weight of the state after the lane, or of the last state, less `totals`.
    totals: Tensor  # (lanes,)
    in_logs: Tensor  # (lanes,): whether the lane ran in log space, so that its rows of `beliefs` are logarithms.
    beliefs: Tensor | None  # (steps, K): filtered probabilities, each row up to a factor.
    pointers: Tensor | None  # (steps, K): the best state at this step for each state at the next.


class Forward(NamedTuple):
    """The result for a whole problem."""

    log_total: Tensor  # (sequences,): the log-likelihood, or the log probability of the best path.
    last: Tensor  # (sequences, K): the log weight of the last state, up to a constant.
    steps: Sweep  # Over the steps of the data. It has a table only if one was asked for.
    seams: Sweep | None  # Over the chunks, if there are any.


def forward(problem: Problem, *, best: bool = False, keep: bool = True) -> Forward:
    """Sum over paths, or maximise. With ``keep``, also fill the table of beliefs or of back-pointers."""
    log_pi, chain, chunks = problem
    arithmetic = BEST.value if best else SCALED.value
    if best:
        chain = chain.with_logs()
    if chunks is None:
        steps = ending = _sweep(chain, log_pi, arithmetic, beliefs=keep and not best, pointers=keep and best)
        seams = None
    else:
        # Run from each state in turn, a piece yields its transfer matrix. Those are the moves of a short chain,
        # whose beliefs say how each piece is really entered.
        K, pieces = chain.states, chain._replace(lanes=chunks.pieces)
        probes = _sweep(pieces, torch.eye(K, dtype=torch.float64, device=log_pi.device).log(), arithmetic, copies=K)
        transfers = (probes.exits + probes.totals[:, None]).view(-1, K, K)
        short = Chain(transfers.new_zeros(chunks.pieces.size, K), transfers, chunks.seams, logged=True)
        seams = ending = _sweep(short, log_pi, BEST.value if best else LOG.value, beliefs=True)
        steps = _sweep(pieces, seams.beliefs, arithmetic, beliefs=not best, pointers=best) if keep else probes
    log_total = ending.totals + (ending.exits.amax(1) if best else ending.exits.logsumexp(1))
    return Forward(log_total.masked_fill_(chain.lanes.bounds.diff() == 0, 0.0), ending.exits, steps, seams)


def passes(arithmetic: int) -> tuple[int, ...]:
    """A scaled pass is followed by one in log space, whose programs stop at once unless they hold a marked lane."""
    return (SCALED.value, LOG.value) if arithmetic == SCALED.value else (arithmetic,)


def _sweep(
    chain: Chain, entries: Tensor, arithmetic: int, *, copies: int = 1, beliefs: bool = False, pointers: bool = False
) -> Sweep:
    """Run each lane from its log prediction in ``entries``: one for all, one a lane, or one for each of ``copies``."""
    K, items, new = chain.states, chain.lanes.size * copies, entries.new_empty
    result = Sweep(
        chain,
        exits=new(items, K),
        totals=new(items),
        # Not bool: Triton cannot compile a float64 product whose operands depend on a narrower load.
        in_logs=(new if arithmetic == SCALED.value else entries.new_ones)(items, dtype=torch.int32),
        beliefs=new(chain.scores.shape) if beliefs else None,
        pointers=new(chain.scores.shape, dtype=torch.uint8 if K <= 256 else torch.int16) if pointers else None,
    )
    entry_stride = K if entries.ndim == 2 and copies == 1 and entries.shape[0] > 1 else 0
    for each in passes(arithmetic):
        tile = choose_tile(K, items, each, chain.sharing)
        launch(
            _forward_kernel, tile, items, chain.scores, chain.A, *chain.lanes, entries, entry_stride, *result[1:],
            copies, K=K, ARITHMETIC=each, SHARING=chain.sharing, LOGGED=chain.logged,
            BLOCK=tile.block, DOT=tile.dot, STAGES=tile.stages,
        )  # fmt: skip
    return result


@triton.jit
def _observe(prediction: tl.tensor, score: tl.tensor, ARITHMETIC: tl.constexpr) -> tuple:
    """Weigh a prediction by one step's scores: (belief with a peak near one, the log of the factor taken out)."""
    if ARITHMETIC == SCALED:
        # Any shift near the peak will do, so the binary exponent stands in for a logarithm.
        exponent = (prediction.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
        score = tl.where(prediction == 0, NEVER, score)
        shift = tl.max(score + exponent.to(tl.float64) * 0.6931471805599453, 1)
        belief = floored(prediction * tl.exp(score - finite(shift)[:, None]), score != NEVER)
    else:
        shift = tl.max(prediction + score, 1)
        belief = prediction + (score - finite(shift)[:, None])
    return belief, shift


@kernel
def _forward_kernel(
    scores: tl.tensor, matrices: tl.tensor, bounds: tl.tensor, ends: tl.tensor, owners: tl.tensor, order: tl.tensor,
    entries: tl.tensor, entry_stride: tl.tensor, exits: tl.tensor, totals: tl.tensor, in_logs: tl.tensor,
    beliefs: tl.tensor, pointers: tl.tensor, copies: tl.tensor, items: tl.tensor,
    K: tl.constexpr, ARITHMETIC: tl.constexpr, SHARING: tl.constexpr, LOGGED: tl.constexpr,
    LANES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DOT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    lane, copy, live = claim(order, items, copies, LANES)
    item = lane * copies + copy
    if ARITHMETIC == LOG:
        live &= tl.load(in_logs + item, live, 0) != 0
        if tl.max(live.to(tl.int32)) == 0:
            return
    start, length, moves = extent(bounds, ends, lane, live)
    owner = tl.load(owners + lane, live, 0)
    states = tl.arange(0, WIDTH)
    real = live[:, None] & (states[None, :] < K)

    prediction = tl.load(entries + (lane * entry_stride + copy * K)[:, None] + states[None, :], real, NEVER)
    if ARITHMETIC == SCALED:
        prediction = floored(tl.exp(prediction), prediction > NEVER)
    total = tl.zeros((LANES,), tl.float64)
    doubtful = tl.zeros((LANES, WIDTH), tl.int1)
    RESIDENT: tl.constexpr = SHARING != PER_STEP and BLOCK == WIDTH
    if RESIDENT:
        cells, mask = matrix_cells(matrix_number(owner, start, SHARING), live, states, states, K, DOT)
        matrix = load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED)

    first_row = start[:, None] * K + states[None, :]
    for step in tl.range(tl.max(length), num_stages=STAGES):
        active, moving = step < length, step < moves
        row, present = first_row + tl.cast(step, tl.int64) * K, real & active[:, None]
        if ARITHMETIC == SCALED:
            doubtful |= present & (prediction > 0) & (prediction < TRUSTED)
        belief, shift = _observe(prediction, tl.load(scores + row, present, 0.0).to(tl.float64), ARITHMETIC)
        total += tl.where(active, shift, 0.0)

        number = matrix_number(owner, start + step, SHARING)
        if BLOCK < WIDTH:
            ahead, source = predict_by_blocks(belief, matrices, number, moving, K, ARITHMETIC, LOGGED, BLOCK, DOT)
        else:
            if not RESIDENT:
                cells, mask = matrix_cells(number, moving, states, states, K, DOT)
                matrix = load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED)
            ahead, source = predict(belief, matrix, ARITHMETIC, DOT)
        prediction = tl.where(moving[:, None], ahead, tl.where(active[:, None], belief, prediction))

        if beliefs is not None:
            tl.store(beliefs + row, belief, present)
        if pointers is not None:
            tl.store(pointers + row, source, present)

    if ARITHMETIC == SCALED:
        # A last belief is only ever summed, but the prediction that leaves a chunk has to be right in every entry.
        doubtful |= (moves == length)[:, None] & (prediction > 0) & (prediction < TRUSTED)
        tl.store(in_logs + item, tl.max(doubtful.to(tl.int32), 1), live)
        prediction = tl.log(prediction)
    tl.store(exits + item[:, None] * K + states[None, :], prediction, real)
    tl.store(totals + item, total, live)
