"""Semi-Markov transitions, whose dwell times have any distribution, as a Markov chain over pairs of state and age."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.model.arrays import Array, Arrays, Coords, Values, library_of, like, prefixed, under
from ppl_hmm.model.families.family import Family, check_family, in_torch
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Sample
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.transitions.markov import TRUNCATION_ERROR, Markov, StateSpace

_IMPOSSIBLE = -1e15  # stands for the log of zero, whose gradient would be NaN
_MOST_PAIRS = 2**15  # of state and age. The kernels' tables take up to 32 kB for each
_MOST_ENTRIES = 2**27


class SemiMarkov(Markov):
    """A stay lasts one step plus a draw from `durations`, and `A` says where the chain then goes.

    A state whose row of `A` leads only to itself is absorbing.
    """

    durations: Family

    has_counts = False

    def __init__(self, A: Parameter, count: int, durations: Any) -> None:
        durations = check_family("durations", durations, scalar=True).sized_by(None)
        symbols = durations.column_kinds()[0].symbols
        if not durations.is_discrete or (symbols is not None and list(symbols) != list(range(max(len(symbols), 1)))):
            raise ValueError(
                f"durations: expected a family of counts from 0, such as ph.Poisson(), ph.NegativeBinomial() or "
                f"ph.Categorical(symbols=range(10)), got {durations!r:.120}. A stay lasts one step plus the draw."
            )
        self._set(A=_without_staying(A, count), count=count, durations=durations)
        if self.is_absorbing.any():  # their stays never end, so there is nothing to learn about them
            unused: dict[tuple[str, ...], np.ndarray] = {("state",): np.where(self.is_absorbing, 0.5, np.nan)}
            if symbols is not None:
                is_unused = np.repeat(self.is_absorbing[:, None], len(symbols), 1)
                unused["state", "symbol"] = np.where(is_unused, 1 / len(symbols), np.nan)
            sites = {
                name: p._replace(values=unused[p.dims])
                for name, p in durations.arguments(("state",)).items()
                if p.values is None and p.dims in unused and not (p.shared or p.formula)
            }
            self._set(durations=durations.holding(sites))

    def arguments(self) -> dict[str, Parameter]:
        own = [parameter.under("durations", 1) for parameter in self.durations.arguments(("state",)).values()]
        return {"A": self.A} | {parameter.name: parameter for parameter in own}

    def holding(self, sites: Mapping[str, Parameter]) -> Self:
        A = _without_staying(self.A.holding(sites["A"]), self.count) if "A" in sites else self.A
        return self._with(A=A, durations=self.durations.holding(under("durations", sites)))

    def families(self) -> dict[str, Any]:
        return {"durations": self.durations}

    def dimensions(self) -> Coords:
        return prefixed("durations", self.durations.dimensions())

    def with_coords(self, coords: Coords) -> Self:
        return self._with(durations=self.durations.with_coords(under("durations", coords)))

    def state_space(self, reach: int = 0, is_stationary: bool = False) -> StateSpace:
        return Ages(self, reach, is_stationary)

    def _most_drawn(self) -> int | None:
        """One more than the largest draw, where that has a bound."""
        dimensions, arguments = self.durations.dimensions(), self.durations.arguments(("state",)).values()
        limits = [len(dimensions[dim]) for dim in ("symbol", "feature") if dim in dimensions]
        limits += [int(np.max(p.values)) + 1 for p in arguments if p.support == "whole" and p.values is not None]
        return min(limits, default=None)

    def log_draws(self, arguments: Arrays, count: int) -> Array:
        """(draws, rows, K, count): the log-probability that the draw is 0, 1, 2 and so on."""
        own, reached = under("durations", arguments), min(count, self._most_drawn() or count)
        xp = library_of(next(iter(own.values())))
        lead = np.broadcast_shapes(*[value.shape[:2] for value in own.values()])
        flat = {k: xp.broadcast_to(v, (*lead, *v.shape[2:])).reshape(-1, 1, *v.shape[2:]) for k, v in own.items()}
        logs = xp.moveaxis(self.durations.log_probs(flat, np.arange(reached, dtype=float), 1), 1, -1)
        beyond = like(logs, np.full((*logs.shape[:2], count - reached), _IMPOSSIBLE))
        return xp.concatenate([logs.clip(_IMPOSSIBLE, None), beyond], -1).reshape(*lead, self.count, count)

    def reach_for(self, arguments: Values, longest: int, left: float) -> int:
        """It also passes every gap in their probabilities, over which more ages would seem to change nothing."""
        count, most = 64, min(longest, _MOST_PAIRS // self.count)
        while True:
            probs = np.exp(self.log_draws(arguments, min(count, most)))[..., ~self.is_absorbing, :]
            if count >= most or (1 - probs.sum(-1) < min(left, TRUNCATION_ERROR)).all():  # nothing likely lies beyond
                break
            count *= 2
        places, is_likely = np.arange(probs.shape[-1]), probs > TRUNCATION_ERROR
        in_gaps = ~is_likely & (places < (places * is_likely).max(-1, keepdims=True, initial=0))
        reach = (1 - probs.cumsum(-1).min((0, 1, 2), initial=1) > left).sum()
        return int(min(2 + max(reach, (places * in_gaps).max(initial=0)), longest))

    def mean_dwell(self, arguments: Arrays) -> Array:
        return 1 + self.durations.expectation(under("durations", arguments), 1)

    def stationary(self, arguments: Arrays) -> Array:
        time = super().stationary(arguments) * self.mean_dwell(arguments)
        return time / time.sum(-1)[..., None]

    def _plausible_draws(self, longest: int) -> Sample:
        """Stays are never seen, so these stand in for their data: draws spread evenly in logs, up to 100 steps."""
        return Sample.of(np.round(np.geomspace(1, min(max(longest, 3), 100, self._most_drawn() or 100), 64)) - 1)

    def default_priors(self, longest: int | None) -> dict[str, Distribution]:
        own = self.durations.default_priors(self._plausible_draws(longest) if longest else None, self.count)
        return super().default_priors(longest) | prefixed("durations", own)

    def guess(self, stays: np.ndarray, longest: int, rng: np.random.Generator) -> Values:
        lengths = np.exp(rng.uniform(0.7, 2.7, (len(stays), 1)) + rng.normal(0, 0.3, (len(stays), self.count)))
        sample = self._plausible_draws(longest)
        near = np.exp(-2 * np.log((sample.numbers + 1) / lengths[..., None]) ** 2) + 1e-4
        own = self.durations.guess(sample, near / near.sum(-1, keepdims=True), rng)
        return super().guess(np.zeros(len(stays)), longest, rng) | prefixed("durations", own)


def _without_staying(A: Parameter, count: int) -> Parameter:
    values = np.full((count, count), np.nan) if A.values is None else A.values
    values = values if values.ndim > 2 else np.asarray(A._replace(values=values).shaped((count, count)).values)
    stays = values.diagonal(0, -2, -1)
    if count < 2 or A.shared or ((stays > 0) & (stays < 1)).any():
        raise ValueError(
            "A: with durations it holds the moves made when a stay ends, so expected two states or more, each with "
            f"its own row, and zeros on the diagonal, or 1 for an absorbing state, got {stays.tolist()!r:.200}. "
            "Leave A out, or zero them."
        )
    if count == 2 and A.formula:
        raise ValueError(
            "A: a Formula needs a choice of moves, but with durations and two states a stay always ends in the other. "
            f"Put it on the durations, as in durations=ph.Poisson({A.formula!r})."
        )
    if not np.isnan(stays).any():
        return A
    values = np.where(np.eye(count, dtype=bool) & np.isnan(values), 0.0, values)
    found = A.given(np.where(np.isnan(values), None, values).tolist())  # type: ignore[call-overload]
    return found._replace(prior=None if found.is_fixed else A.prior, formula=A.formula)


def _log_tails(logs: Tensor, total: Any, count: int) -> Tensor:
    """The log of the sum from each of the first `count` terms on, in a series of this total.

    What is within the total's rounding is no remainder.
    """
    rest = total - logs.exp().sum(-1)
    is_left = rest > 1e-11 * total
    last = torch.where(is_left, torch.where(is_left, rest, 1.0).log(), _IMPOSSIBLE)
    beyond = torch.cat([logs[..., count - 1 :], last[..., None]], -1).logsumexp(-1, keepdim=True)
    return torch.cat([beyond, logs[..., : count - 1].flip(-1)], -1).logcumsumexp(-1).flip(-1)


class Ages(StateSpace):
    """A stay is followed for `reach` steps, and after that keeps its last hazard. The last stay is unfinished.

    A stationary chain is part way through its first stay, which so has a law of its own and a second block of states.
    Either way, a path of the K states is one path here, so sums and maxima both carry over.
    """

    owners: np.ndarray

    def __init__(self, transitions: SemiMarkov, reach: int, is_stationary: bool) -> None:
        self._transitions, self.states, self.reach, self.blocks = (
            transitions,
            transitions.count,
            reach,
            1 + is_stationary,
        )
        self.owners = np.tile(np.repeat(np.arange(self.states), reach), self.blocks)
        self.size = len(self.owners)
        self.targets = self.after(np.arange(self.size)[:, None], np.arange(self.states))

    def initial(self, pi: Array) -> Array:
        firsts = ((self.blocks - 1) * self.states + np.arange(self.states)) * self.reach
        return pi @ like(pi, (firsts[:, None] == np.arange(self.size)) * 1.0)

    def _hazards(self, arguments: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The probabilities (draws, rows, size) of staying and of leaving."""
        reach, count = self.reach, 2 * self.reach + 16
        ends = self._transitions.log_draws(arguments, count)
        lasts = _log_tails(ends, 1.0, count if self.blocks > 1 else reach + 1)
        if self.blocks > 1:
            under_way = _log_tails(lasts, self._transitions.mean_dwell(arguments), reach + 1)
            ends, lasts = torch.cat([ends, lasts], 2), torch.cat([lasts[..., : reach + 1], under_way], 2)
        lasted = lasts[..., :reach]

        def given_lasted(logs: Tensor) -> Tensor:
            return torch.where(logs > _IMPOSSIBLE / 2, (logs - lasted).clamp(-690, 0).exp(), 0.0)

        leave = torch.where(lasted > _IMPOSSIBLE / 2, given_lasted(ends[..., :reach]), 1.0)
        is_absorbing = torch.tensor(self._transitions.is_absorbing[self.owners])
        return torch.where(is_absorbing, 1.0, given_lasted(lasts[..., 1:]).flatten(2)), leave.flatten(2)

    def after(self, places: np.ndarray, states: np.ndarray) -> np.ndarray:
        older = places + (places % self.reach < self.reach - 1)
        return np.where(states == self.owners[places], older, states * self.reach)

    def matrices(self, arguments: Arrays, designs: Designs) -> Array:
        rows = max(value.shape[1] for value in arguments.values())
        if self.size > _MOST_PAIRS or rows * self.targets.size > _MOST_ENTRIES:
            raise ValueError(
                f"durations: stays must be followed for {self.reach} steps, which takes {self.size:,} pairs of state "
                f"and age and {rows * self.targets.size:,} moves, past the limit of {_MOST_PAIRS:,} pairs or "
                f"{_MOST_ENTRIES:,} moves. Use coarser steps{', or fewer distinct covariate values' * (rows > 1)}."
            )
        return in_torch(self._matrices, arguments)

    def _matrices(self, arguments: dict[str, Tensor]) -> Tensor:
        stay, leave = self._hazards(arguments)
        is_own = torch.tensor(self.owners[:, None] == np.arange(self.states))
        return torch.where(is_own, stay[..., None], leave[..., None] * arguments["A"][:, :, torch.tensor(self.owners)])
