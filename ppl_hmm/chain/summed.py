"""A chain's log-likelihood as a differentiable torch function. Its gradient is the expected counts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain import on_gpu
from ppl_hmm.chain.declaration import Declaration, as_numpy, transitions_of
from ppl_hmm.chain.observed import Observed
from ppl_hmm.data.steps import Steps
from ppl_hmm.kernels.emitters import Codes, Table, codes_of, make_table
from ppl_hmm.kernels.forward import NO_PROBS, forward
from ppl_hmm.kernels.forward_backward import count_pitch, emitter_row, forward_backward
from ppl_hmm.kernels.plan import make_plan, rows_for
from ppl_hmm.kernels.sweeps import NO_LABELS, Chain
from ppl_hmm.kernels.transitions import Lanes, Transitions


class InvalidChain(ValueError):
    """Parameters at which a chain has no likelihood."""


def checked_table(lanes: Lanes, logs: np.ndarray, codes: Codes | None, steps: Steps) -> Table:
    """An emitter from log densities (rows, K), with `codes` giving each step's row, or else a row for each step."""
    if not logs.max() < np.inf:
        row, state = np.argwhere(~(logs < np.inf))[0]
        place = steps.where(row if codes is None else int((codes.at(slice(None)) == row).argmax()))
        raise InvalidChain(
            f"emission: its log density in state {state} is {logs[row, state]} at {place}. "
            "Look for a missing covariate, an invalid parameter, or a value on the edge of the support."
        )
    return make_table(lanes, codes or codes_of(None, len(logs) - 1), np.require(logs, np.float64, ["C", "W"]), False)


def chain_of(transitions: Transitions, log_probs: Tensor, codes: np.ndarray | None, observed: Observed) -> Chain:
    rows = None if codes is None else codes_of(codes, len(log_probs) - 1)
    labels = NO_LABELS if observed.labels is None else observed.labels
    return Chain(transitions, checked_table(transitions.lanes, as_numpy(log_probs), rows, observed.steps), labels)


class _SummedOut(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        pi: Tensor,
        A: Tensor,
        log_probs: Tensor,
        targets: np.ndarray,
        which: np.ndarray,
        codes: Any,
        observed: Observed,
    ) -> Tensor:
        if not ((pi >= 0).all() and (A >= 0).all()):
            raise InvalidChain("pi and A: expected probabilities, got a negative number or NaN.")
        transitions, steps = transitions_of(as_numpy(pi), as_numpy(A), targets, which, False), observed.steps
        ctx.chain, ctx.steps, ctx.by_step = chain_of(transitions, log_probs, codes, observed), steps, codes is None
        ctx.save_for_backward(pi, A, log_probs)
        plan = steps.plan(transitions.states, rows=rows_for(transitions))
        totals = np.bincount(plan.sequences, forward(ctx.chain, plan), steps.count)
        return torch.from_numpy(totals).to(log_probs.device, torch.promote_types(A.dtype, log_probs.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        transitions, steps, (pi, A, log_probs) = ctx.chain.transitions, ctx.steps, ctx.saved_tensors
        plan = make_plan(
            steps.offsets[:-1],
            steps.lengths,
            as_numpy(upstream),
            transitions.states,
            in_order=False,
            rows=rows_for(transitions),
        )
        probs, first = np.empty(log_probs.shape) if ctx.by_step else NO_PROBS, emitter_row(transitions)
        counts = forward_backward(ctx.chain, plan, probs, first + (0 if ctx.by_step else len(log_probs))).counts
        (matrices, states, width), pitch = A.shape, count_pitch(transitions)
        moves = counts[len(pi) : first].reshape(matrices, -1)[:, : states * pitch].reshape(matrices, states, pitch)

        def per_prob(expected: np.ndarray, entries: Tensor) -> Tensor:
            # A zero is part of the model's structure, and has no gradient.
            gradient = torch.from_numpy(expected).to(entries.device) / entries
            return torch.where(entries > 0, gradient, 0.0).to(entries.dtype)

        by_score = torch.from_numpy(probs if ctx.by_step else counts[first:, :states]).to(log_probs)
        return per_prob(counts[: len(pi), :states], pi), per_prob(moves[..., :width], A), by_score, *[None] * 4


def log_likelihoods(declaration: Declaration) -> Tensor:
    """Each sequence's log-likelihood times its weight, in the shape of the batch."""
    (pi, A, which), (log_probs, codes), observed = (
        declaration.transitions(),
        declaration.log_probs(),
        declaration.observed,
    )
    if on_gpu.takes(pi, A, log_probs):
        totals = on_gpu.summed_out(pi, A, which, log_probs, codes, observed.labels, observed.steps)
    else:
        totals = _SummedOut.apply(pi, A, log_probs, declaration.targets, which, codes, observed)
    if observed.steps.weights is not None:
        weights = totals.new_tensor(observed.steps.weights)
        totals = torch.where(weights > 0, totals, 0.0) * weights
    return totals.reshape(observed.batch)
