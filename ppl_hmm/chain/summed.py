"""A chain's log-likelihood as a differentiable torch function. Its gradient is the expected counts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain import gpu
from ppl_hmm.chain.declaration import Declaration, as_numpy, moves_of
from ppl_hmm.chain.observed import Observed
from ppl_hmm.kernels.emitters import table_of_scores
from ppl_hmm.kernels.expect import emitter_row, expect
from ppl_hmm.kernels.forward import NO_PROBS, forward
from ppl_hmm.kernels.moves import Moves
from ppl_hmm.kernels.plan import make_plan, rows_for
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain


class InvalidChain(ValueError):
    """Parameters at which a chain has no likelihood."""


def chain_of(moves: Moves, scores: Tensor, codes: np.ndarray | None, observed: Observed) -> Chain:
    logs = as_numpy(scores)
    if not logs.max() < np.inf:
        row, state = np.argwhere(~(logs < np.inf))[0]
        place = observed.steps.where(row if codes is None else int((codes == row).argmax()))
        raise InvalidChain(
            f"emission: its log density in state {state} is {logs[row, state]} at {place}. "
            "Look for a missing covariate, an invalid parameter, or a value on the edge of the support."
        )
    return Chain(
        moves, table_of_scores(moves.lanes, logs, codes), NO_LABELS if observed.labels is None else observed.labels
    )


class _SummedOut(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pi: Tensor, A: Tensor, scores: Tensor, which: np.ndarray, codes: Any, observed: Observed
    ) -> Tensor:
        if not ((pi >= 0).all() and (A >= 0).all()):
            raise InvalidChain("pi and A: expected probabilities, got a negative number or NaN.")
        moves, steps = moves_of(as_numpy(pi), as_numpy(A), which, False), observed.steps
        ctx.chain, ctx.steps, ctx.by_step = chain_of(moves, scores, codes, observed), steps, codes is None
        ctx.save_for_backward(pi, A, scores)
        plan = steps.plan(moves.states, rows=rows_for(moves))
        totals = np.bincount(plan.sequences, forward(ctx.chain, plan), steps.count)
        return torch.from_numpy(totals).to(scores.device, torch.promote_types(A.dtype, scores.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        moves, steps, (pi, A, scores) = ctx.chain.moves, ctx.steps, ctx.saved_tensors
        plan = make_plan(
            steps.offsets[:-1], steps.lengths, as_numpy(upstream), moves.states, in_order=False, rows=rows_for(moves)
        )
        probs, first = np.empty(scores.shape) if ctx.by_step else NO_PROBS, emitter_row(moves)
        counts = expect(ctx.chain, plan, probs, first + (0 if ctx.by_step else len(scores))).counts[:, : moves.states]

        def per_chance(expected: np.ndarray, chances: Tensor) -> Tensor:
            # A zero is part of the model's structure, and has no gradient.
            gradient = torch.from_numpy(expected).reshape(chances.shape).to(chances.device) / chances
            return torch.where(chances > 0, gradient, 0.0).to(chances.dtype)

        by_score = torch.from_numpy(probs if ctx.by_step else counts[first:]).to(scores)
        return per_chance(counts[: len(pi)], pi), per_chance(counts[len(pi) : first], A), by_score, None, None, None


def log_likelihoods(declaration: Declaration) -> Tensor:
    """Each sequence's log-likelihood times its weight, in the shape of the batch."""
    (pi, A, which), (scores, codes), observed = declaration.transitions(), declaration.scores(), declaration.observed
    if gpu.takes(pi, A, scores):
        totals = gpu.summed_out(pi, A, which, scores, codes, observed.labels, observed.steps)
    else:
        totals = _SummedOut.apply(pi, A, scores, which, codes, observed)
    if observed.steps.weights is not None:
        weights = totals.new_tensor(observed.steps.weights)
        totals = torch.where(weights > 0, totals, 0.0) * weights
    return totals.reshape(observed.batch)
