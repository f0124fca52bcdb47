"""Stationary starts, and semi-Markov chains as Markov chains over (state, age)."""

from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ppl_hmm.kernels.jit import kernel
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.part import Part, Tensors, check_part

_NEGLIGIBLE = 1e-150  # a stay that is less likely to be reached ends at once. Its square must not underflow


def recurrent_states(allowed: np.ndarray) -> np.ndarray:
    """Which states the chain keeps returning to. They must be one class, or the long run depends on the start."""
    if allowed.all():
        return allowed[0]
    count, classes = connected_components(allowed, connection="strong")
    closed = np.setdiff1d(np.arange(count), classes[(allowed & (classes[:, None] != classes)).any(1)])
    if len(closed) > 1:
        groups = [np.flatnonzero(classes == number).tolist() for number in closed]
        raise ValueError(
            f'pi="stationary": A has no unique stationary distribution, as the chain can never leave any of the sets '
            f"of states {groups}. Allow a move between them, or give pi its own values or prior."
        )
    return classes == closed[0]


def stationary(A: Any, recurrent: np.ndarray) -> Any:
    """(..., K), by Grassmann, Taksar and Heyman's elimination. It never subtracts, so rare moves lose no digits."""
    kept = np.flatnonzero(recurrent)
    if isinstance(A, np.ndarray):
        return _eliminated(np.array(A, float, order="C").reshape(-1, *A.shape[-2:]), kept).reshape(A.shape[:-1])
    A, ratios = A[..., kept[:, None], kept], []
    for last in range(len(kept) - 1, 0, -1):
        ratios.append(A[..., :last, last] / A[..., last, :last].sum(-1, keepdim=True))
        A = A[..., :last, :last] + ratios[-1][..., None] * A[..., last : last + 1, :last]
    shares = torch.ones_like(A[..., 0])
    for ratio in reversed(ratios):
        shares = torch.cat([shares, (shares * ratio).sum(-1, keepdim=True)], -1)
    shares = torch.cat([torch.zeros_like(shares[..., :1]), shares / shares.sum(-1, keepdim=True)], -1)
    return shares[..., recurrent.cumsum() * recurrent]


@kernel
def _eliminated(matrices: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The same in place, where no gradient is wanted."""
    shares = np.zeros(matrices.shape[:2])
    for number in range(len(matrices)):
        A, pi, total = matrices[number], shares[number], 1.0
        for count in range(len(kept) - 1, 0, -1):
            last, leaving = kept[count], 0.0
            for j in kept[:count]:
                leaving += A[last, j]
            for i in kept[:count]:
                A[i, last] /= leaving
                for j in kept[:count]:
                    A[i, j] += A[i, last] * A[last, j]
        pi[kept[0]] = 1.0
        for count in range(1, len(kept)):
            for i in kept[:count]:
                pi[kept[count]] += pi[i] * A[i, kept[count]]
            total += pi[kept[count]]
        for i in kept:
            pi[i] /= total
    return shares


def without_staying(A: Parameter, count: int) -> Parameter:
    """With durations, A says where the chain goes when a stay ends."""
    values = np.full((count, count), np.nan) if A.values is None else A.shaped((count, count)).values
    assert values is not None
    if count < 2 or A.shared or (values.diagonal() > 0).any():
        raise ValueError(
            "A: with durations it holds the moves made when a stay ends, so expected two states or more, each with "
            f"its own row, and zeros on the diagonal, got {values.diagonal().tolist()}. Leave A out, or zero them."
        )
    if count == 2 and A.formula:
        raise ValueError(
            "A: a Formula needs a choice of moves, but with durations and two states a stay always ends in the other. "
            f"Put it on the durations, as in durations=ph.Poisson({A.formula!r})."
        )
    entries = np.where(np.eye(count, dtype=bool), 0.0, np.where(np.isnan(values), None, values))  # type: ignore[call-overload]
    found = A.given(entries.tolist())
    return found._replace(prior=None if found.is_fixed else A.prior, formula=A.formula)


def checked_durations(durations: Part) -> Part:
    durations = check_part("durations", durations, scalar=True).adapted(None)
    symbols = getattr(durations, "symbols", [])
    if not durations.is_discrete or symbols is None or list(symbols) != list(range(len(symbols))):
        raise ValueError(
            f"durations: expected a family of counts from 0, such as ph.Poisson(), ph.Emission(dist.NegativeBinomial) "
            f"or ph.Categorical(symbols=range(10)), got {durations!r:.120}. A stay lasts one step plus the draw."
        )
    return durations


def stay_chances(durations: Part, values: Tensors, count: int) -> Tensor:
    """(rows, K, count): the chance that the draw is 0, 1, 2 and so on."""
    symbols = durations.dimensions().get("symbol") or durations.dimensions().get("feature")
    reached, rows = min(count, len(symbols)) if symbols else count, max(map(len, values.values()))
    if rows > 1:
        values = {
            name: value.expand(rows, *value.shape[1:]).repeat_interleave(reached, 0) for name, value in values.items()
        }
    logs = durations.scores(values, np.tile(np.arange(reached, dtype=float), rows), 1)
    return torch.nn.functional.pad(logs.exp().reshape(rows, reached, -1).mT, (0, count - reached))


def _tails(terms: Tensor, total: Tensor | float) -> Tensor:
    """The sum from each term on, in a series of this total. What is within rounding of the total is no remainder."""
    rest = total - terms.sum(-1)
    return terms.flip(-1).cumsum(-1).flip(-1) + torch.where(rest > 1e-11 * total, rest, 0.0)[..., None]


class Ages:
    """A stay is followed for `ages` steps, and after that keeps its last chance of ending. The last is unfinished.

    A stationary chain is part way through its first stay, which so has a law of its own and a second block of states.
    Either way, a path of the K states is one path here, so sums and maxima both carry over.
    """

    def __init__(self, states: int, ages: int, is_stationary: bool) -> None:
        self.states, self.ages, self.blocks = states, ages, 1 + is_stationary
        self.owners = np.tile(np.repeat(np.arange(states), ages), self.blocks)

    def start(self, pi: Tensor) -> Tensor:
        spread = pi.new_zeros(len(pi), len(self.owners))
        spread[:, ((self.blocks - 1) * self.states + np.arange(self.states)) * self.ages] = pi
        return spread

    def chances(self, durations: Part, values: Tensors) -> tuple[Tensor, Tensor]:
        """Of staying and of leaving, each (rows, size)."""
        ages = self.ages
        ends = [stay_chances(durations, values, 2 * ages + 16)]
        lasts = [_tails(ends[0], 1.0)]
        if self.blocks > 1:
            ends, lasts = [ends[0], lasts[0]], [lasts[0], _tails(lasts[0], 1 + durations.mean(values, 1))]
        end, last = torch.cat(ends, 1)[..., :ages], torch.cat(lasts, 1)
        is_reached = last[..., :ages] > _NEGLIGIBLE
        reached = torch.where(is_reached, last[..., :ages], 1.0)
        stay = torch.where(is_reached, last[..., 1 : ages + 1] / reached, 0.0).clamp(max=1).flatten(1)
        return stay, torch.where(is_reached, end / reached, 1.0).clamp(max=1).flatten(1)

    def after(self, pairs: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Where a step into these states leads from each pair of state and age."""
        return np.where(states == self.owners[pairs], pairs + (pairs % self.ages < self.ages - 1), states * self.ages)

    def moves(self, A: Tensor, durations: Part, values: Tensors) -> Tensor:
        """(rows, size, size), from the moves A (rows, K, K) that are made when a stay ends."""
        (stay, leave), size = self.chances(durations, values), len(self.owners)
        every, index = np.arange(size), torch.from_numpy  # inside `isolated`, torch reads NumPy's indices one by one
        origins, targets = np.nonzero(self.owners[:, None] != np.arange(self.states))
        leaving = leave[:, index(origins)] * A[:, index(self.owners[origins]), index(targets)]
        moves = leaving.new_zeros(len(leaving), size * size)
        moves[:, index(every * size + self.after(every, self.owners))] = stay
        moves[:, index(origins * size + self.after(origins, targets))] = leaving
        return moves.reshape(-1, size, size)
