"""The forward recursion, in every arithmetic, over whole sequences or in parallel over time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import exp, high_word, rough_max
from .chain import Chain, Problem
from .tiles import BEST, LOG, NEVER, PER_STEP, SCALED, choose_tile, claim, extent, kernel, launch
from .transitions import (
    TRUSTED_EXPONENT,
    finite,
    floored,
    load_matrix,
    matrix_cells,
    matrix_number,
    predict,
    predict_by_blocks,
)


class Sweep(NamedTuple):
    """The result of the recursion over one set of lanes."""

    chain: Chain
    exits: Tensor  # (lanes, K): the log probability of the state after the lane, or of the sequence's last state.
    totals: Tensor  # (lanes,): the log weight of all the lane's paths, or of the best.
    in_logs: Tensor | None  # (lanes,): which lanes of a scaled sweep ran in log space, and so hold log `beliefs`.
    beliefs: Tensor | None  # (steps, K): filtered probabilities, each row up to a factor.
    pointers: Tensor | None  # (steps, K): the best state at this step for each state at the next.


class Forward(NamedTuple):
    """The result for a whole problem."""

    log_total: Tensor  # (sequences,): the log-likelihood, or the log probability of the best path.
    last: Tensor  # (sequences, K): the log probability of the last state.
    steps: Sweep  # Over the steps of the data. It has a table only if one was asked for.
    seams: Sweep | None  # Over the chunks, if there are any.


def forward(problem: Problem, *, best: bool = False, keep: bool = True) -> Forward:
    """Sum over paths, or maximise. With ``keep``, also fill the table of beliefs or of back-pointers."""
    pi, chain, chunks = problem
    arithmetic = BEST.value if best else SCALED.value
    if best and chain.states > 64:  # Such a matrix is read at every step, so its logarithms are best taken once.
        chain = chain.with_logs()
    if chunks is None:
        steps = _sweep(chain, pi, arithmetic, beliefs=keep and not best, pointers=keep and best)
        return Forward(steps.totals, steps.exits, steps, None)
    # Run from each state in turn, a piece yields its transfer matrix. Those are the moves of a short chain,
    # whose beliefs say how each piece is really entered.
    K, pieces = chain.states, chain._replace(lanes=chunks.pieces)
    steps = _sweep(pieces, None, arithmetic)
    transfers = steps.exits.add_(steps.totals[:, None]).view(-1, K, K)
    short = Chain(transfers.new_zeros(chunks.pieces.size, K), transfers, chunks.seams, logged=True)
    seams = _sweep(short, pi, BEST.value if best else LOG.value, beliefs=True)
    if keep:
        steps = _sweep(pieces, seams.beliefs, arithmetic, log_entries=True, beliefs=not best, pointers=best)
    return Forward(seams.totals, seams.exits, steps, seams)


def passes(arithmetic: int) -> tuple[int, ...]:
    """A scaled pass is followed by one in log space, whose programs stop at once unless they hold a marked lane."""
    return (SCALED.value, LOG.value) if arithmetic == SCALED.value else (arithmetic,)


def _sweep(
    chain: Chain,
    entries: Tensor | None,
    arithmetic: int,
    *,
    log_entries: bool = False,
    beliefs: bool = False,
    pointers: bool = False,
) -> Sweep:
    """Run each lane from its prediction in ``entries``, (K,) or (lanes, K). With None, run it from each state."""
    K, new = chain.states, chain.scores.new_empty
    items = chain.lanes.size * (K if entries is None else 1)
    result = Sweep(
        chain,
        exits=new((items, K), dtype=torch.float64),
        totals=new(items, dtype=torch.float64),
        # Not bool: Triton cannot compile a float64 product whose operands depend on a narrower load.
        in_logs=new(items, dtype=torch.int32) if arithmetic == SCALED.value else None,
        beliefs=new(chain.scores.shape, dtype=torch.float64) if beliefs else None,
        pointers=new(chain.scores.shape, dtype=torch.uint8 if K <= 256 else torch.int16) if pointers else None,
    )
    entry_stride = 0 if entries is None or entries.ndim == 1 else K
    for each in passes(arithmetic):
        tile = choose_tile(K, items, each, chain.sharing)
        launch(
            _forward_kernel, tile, items, chain.scores, chain.A, *chain.lanes, entries, entry_stride, *result[1:],
            K=K, ARITHMETIC=each, SHARING=chain.sharing, LOGGED=chain.logged, LOG_ENTRIES=log_entries,
            BLOCK=tile.block, DOT=tile.dot, STAGES=tile.stages,
        )  # fmt: skip
    return result


@triton.jit
def _observe(prediction: tl.tensor, score: tl.tensor, ARITHMETIC: tl.constexpr) -> tuple:
    """Weigh a prediction by one step's scores.

    Return the belief, with a peak near one; the log of the factor taken out; and where precision may have been lost.
    """
    doubt = 0
    if ARITHMETIC == SCALED:
        # Any shift near the peak will do, so the binary exponent stands in for a logarithm.
        exponent = (high_word(prediction) >> 20) - 1023
        score = tl.where(exponent == -1023, NEVER, score)
        shift = rough_max(score + exponent.to(tl.float64) * 0.6931471805599453)
        belief = floored(prediction * exp(score - shift[:, None]), score != NEVER)
        too_rough = (tl.abs(shift) > 2.0**24) & (shift != NEVER)
        doubt = (_untrusted(prediction) | too_rough[:, None]).to(tl.int32)
    else:
        shift = tl.max(prediction + score, 1)
        belief = prediction + (score - finite(shift)[:, None])
    return belief, shift, doubt


@triton.jit
def _untrusted(prediction: tl.tensor) -> tl.tensor:
    word = high_word(prediction)
    return (word > 0) & (word < (1023 + TRUSTED_EXPONENT) << 20)


@kernel
def _forward_kernel(
    scores: tl.tensor, matrices: tl.tensor, bounds: tl.tensor, ends: tl.tensor, owners: tl.tensor, order: tl.tensor,
    entries: tl.tensor, entry_stride: tl.tensor, exits: tl.tensor, totals: tl.tensor, in_logs: tl.tensor,
    beliefs: tl.tensor, pointers: tl.tensor, items: tl.tensor,
    K: tl.constexpr, ARITHMETIC: tl.constexpr, SHARING: tl.constexpr, LOGGED: tl.constexpr, LOG_ENTRIES: tl.constexpr,
    LANES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DOT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    COPIES: tl.constexpr = K if entries is None else 1
    lane, copy, live = claim(order, items, COPIES, LANES)
    item = lane * COPIES + copy
    if ARITHMETIC == LOG and in_logs is not None:
        live &= tl.load(in_logs + item, live, 0) != 0
        if tl.max(live.to(tl.int32)) == 0:
            return
    start, length, moves = extent(bounds, ends, lane, live)
    owner = tl.load(owners + lane, live, 0)
    states = tl.arange(0, WIDTH)
    real = live[:, None] & (states[None, :] < K)

    if entries is None:
        prediction = tl.where(real & (states[None, :] == copy[:, None]), 0.0, NEVER).to(tl.float64)
    else:
        entry = entries + lane[:, None] * entry_stride + states[None, :]
        prediction = load_matrix(entry, real, LOG, LOG_ENTRIES)
    if ARITHMETIC == SCALED:
        prediction = floored(tl.exp(prediction), prediction > NEVER)
    total = tl.zeros((LANES,), tl.float64)
    doubtful = tl.zeros((LANES, WIDTH), tl.int32)
    RESIDENT: tl.constexpr = SHARING != PER_STEP and BLOCK == WIDTH
    if RESIDENT:
        cells, mask = matrix_cells(matrix_number(owner, start, SHARING), live, states, states, K, DOT)
        matrix = load_matrix(matrices + cells, mask, ARITHMETIC, LOGGED)

    first_row = start[:, None] * K + states[None, :]
    for step in tl.range(tl.max(length), num_stages=STAGES):
        active, moving = step < length, step < moves
        row, present = first_row + tl.cast(step, tl.int64) * K, real & active[:, None]
        belief, shift, doubt = _observe(prediction, tl.load(scores + row, present, 0.0).to(tl.float64), ARITHMETIC)
        total += tl.where(active, shift, 0.0)
        doubtful |= tl.where(active[:, None], doubt, 0)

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
        doubtful |= ((moves == length)[:, None] & _untrusted(prediction)).to(tl.int32)
        tl.store(in_logs + item, tl.max(doubtful, 1), live)
        prediction = tl.log(prediction)
    peak = tl.max(prediction, 1)
    prediction -= finite(peak)[:, None]
    if ARITHMETIC != BEST:
        spread = tl.log(tl.sum(tl.exp(prediction), 1))
        peak += spread
        prediction -= finite(spread)[:, None]
    tl.store(exits + item[:, None] * K + states[None, :], prediction, real)
    tl.store(totals + item, tl.where(length > 0, total + peak, 0.0), live)
