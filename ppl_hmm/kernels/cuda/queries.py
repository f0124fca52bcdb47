"""The public functions, each a forward pass and at most one pass back."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backward import backward
from .chain import outgoing, prepare
from .forward import Forward, forward
from .trace import Guide, trace


class Marginals(NamedTuple):
    probs: Tensor  # (steps, K), in the dtype of the scores.
    log_likelihood: Tensor  # (sequences,), in float64.


class Expectations(NamedTuple):
    log_likelihood: Tensor  # (sequences,), in float64.
    probs: Tensor  # (steps, K), smoothed, in the dtype of the scores.
    moves: Tensor  # In the shape of A, in float64.


class BestPath(NamedTuple):
    path: Tensor  # (steps,), in int64.
    log_prob: Tensor  # (sequences,), in float64.


def log_likelihood(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> Tensor:
    """Find each sequence's log-likelihood, without a steps-by-states table and without a gradient."""
    return forward(prepare(pi, A, scores, offsets), keep=False).log_total


def differentiable_log_likelihood(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> Tensor:
    """Find each sequence's log-likelihood, differentiable once in ``pi``, ``A`` and ``scores``.

    Gradients are finite. They are zero at the zeros of ``pi`` and ``A``, and for an impossible sequence.
    """
    if torch.is_grad_enabled() and (pi.requires_grad or A.requires_grad or scores.requires_grad):
        return _LogLikelihood.apply(pi, A, scores, offsets)
    return log_likelihood(pi, A, scores, offsets)


def filter(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> Marginals:
    """Find each state's probability given the data so far. Rows are zero from a sequence's first impossible step."""
    run = forward(prepare(pi, A, scores, offsets))
    return Marginals(_log_beliefs(run).softmax(1).nan_to_num_(0.0).to(scores.dtype), run.log_total)


def smooth(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> Marginals:
    """Find each state's probability given its whole sequence. An impossible sequence has rows of zeros."""
    run = forward(prepare(pi, A, scores, offsets))
    return Marginals(backward(run)[0], run.log_total)


def expect(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Expectations:
    """Smooth, and count the expected moves. The (sequences,) ``weights`` multiply the moves and nothing else."""
    problem = prepare(pi, A, scores, offsets)
    if weights is not None:
        if weights.shape != (problem.chain.lanes.size,):
            raise ValueError(
                f"weights: expected one for each of {problem.chain.lanes.size} sequences, got {tuple(weights.shape)}."
            )
        weights = weights.detach().to(scores.device, torch.float64).contiguous()
    run = forward(problem)
    moves = A.new_zeros(A.shape, dtype=torch.float64)
    probs, _ = backward(run, moves=outgoing(moves), weights=weights)
    return Expectations(run.log_total, probs, moves)


def viterbi(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> BestPath:
    """Find each sequence's most probable path. Ties go to the lowest state; an impossible sequence's path is -1."""
    problem = prepare(pi, A, scores, offsets)
    run = forward(problem, best=True)
    return BestPath(trace(problem, Guide(run.steps.pointers), run.last, draws=1)[0], run.log_total)


def sample_paths(pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor, draws: int, seed: int) -> Tensor:
    """Draw (draws, steps) paths from the posterior, in int64. An impossible sequence's paths are -1."""
    if draws < 0:
        raise ValueError(f"draws: expected a count, got {draws}.")
    problem = prepare(pi, A, scores, offsets)
    run = forward(problem)
    guide = Guide(_log_beliefs(run), problem.chain.with_logs(), seed % 2**64)
    return trace(problem, guide, run.last, draws)


def _log_beliefs(run: Forward) -> Tensor:
    beliefs, lengths = cast(Tensor, run.steps.beliefs), run.steps.chain.lanes.bounds.diff()
    in_logs = cast(Tensor, run.steps.in_logs).bool().repeat_interleave(lengths, output_size=beliefs.shape[0])
    return torch.where(in_logs[:, None], beliefs, beliefs.log(), out=beliefs)


def _per_probability(counts: Tensor, probabilities: Tensor) -> Tensor:
    """Turn a gradient in log probabilities into a finite one in the probabilities."""
    return (counts / probabilities).to(probabilities.dtype).nan_to_num_(0.0)


class _LogLikelihood(torch.autograd.Function):
    """The backward pass waits for the incoming gradient and starts from it, so no table is scaled afterwards."""

    @staticmethod
    def forward(ctx: Any, pi: Tensor, A: Tensor, scores: Tensor, offsets: Tensor) -> Tensor:
        run = forward(prepare(pi, A, scores, offsets))
        # Saved like this, the table is freed after the backward pass. The copy keeps the result out of its own graph.
        ctx.save_for_backward(pi, A, run.steps.beliefs)
        ctx.run = run._replace(steps=run.steps._replace(beliefs=None))
        return run.log_total.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        pi, A, beliefs = ctx.saved_tensors
        run = ctx.run._replace(steps=ctx.run.steps._replace(beliefs=beliefs))
        moves = A.new_zeros(A.shape, dtype=torch.float64) if ctx.needs_input_grad[1] else None
        probs, first = backward(run, moves=None if moves is None else outgoing(moves), scales=incoming.contiguous())
        by_move = None if moves is None else _per_probability(moves, A)
        return _per_probability(first.sum_to_size(pi.shape), pi), by_move, probs, None
