"""Leaving a local optimum: draw a path there, merge two states that are alike, and spend the spare one elsewhere."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.inference.initialize import Points
from ppl_hmm.inference.splits import Split, splits_of

MOST_ENTRIES = 2**24  # steps times states
_MOST_ARRANGED = 32  # states whose order is searched
_WORST_LOSS = 50.0  # of one step


class Proposal(NamedTuple):
    path: np.ndarray
    sources: np.ndarray  # for each state, the old one whose steps it holds unchanged, or -1


def transition_counts(path: np.ndarray, firsts: np.ndarray, states: int) -> np.ndarray:
    """(1 + K, K): the starts, and then the transitions from each state."""
    origins = np.roll(path, 1).astype(np.int64) + 1
    origins[firsts] = 0
    return np.bincount(origins * states + path, minlength=(1 + states) * states).reshape(-1, states)


class Segmentation:
    """A path drawn from a model at one optimum. `allowed` (1 + K, K) says which starts and transitions can happen."""

    def __init__(self, bound: BoundModel, points: Points, allowed: np.ndarray, rng: np.random.Generator) -> None:
        batch, space = next(bound.batches()), bound.first.space
        drawn = np.empty((1, len(points.values)), np.int16)
        batch.draw_paths(np.array([0, 1]), rng, drawn)
        self._points, self._allowed, self._rng, self.states = points, allowed, rng, space.states
        self.path, self.firsts = (
            space.path(drawn[0]).astype(np.int16),
            bound.steps.offsets[:-1][bound.steps.lengths > 0],
        )
        self._log_probs = batch.log_probs()[0][:, np.unique(space.path(np.arange(space.size)), return_index=True)[1]]
        self._own = np.take_along_axis(self._log_probs, self.path[:, None], 1)[:, 0]

    def proposals(self, count: int, boldness: int) -> list[Proposal]:
        """The likeliest to gain come first. The bolder it is, the further down its rankings it reaches."""
        kinds = [self._split, self._split, self._stretch, self._split, self._transfer, self._split, self._swap]
        found = [kinds[n % len(kinds)](min(n, 3) / 2 + boldness) for n in range(boldness, boldness + count)]
        found[0] = self._every_gain() if not boldness else found[0]
        return [self._arranged(proposal) for proposal in found if proposal]

    @property
    def is_settled(self) -> bool:
        """Whether the states are so distinct that giving up any would cost far more than a split could gain."""
        return bool(self._merges) and self._merges[0][0] > 100 + 5 * max([0, *(split.gain for split in self._splits)])

    def relabelled(self, order: np.ndarray) -> Proposal:
        return Proposal(np.argsort(order).astype(np.int16)[self.path], order)

    def as_one(self) -> Proposal:
        return self._moved((np.arange(len(self.path)), int(np.bincount(self.path).argmax())))

    def resized(self, price: float, boldness: int) -> list[Proposal]:
        """With fewer states in use or with more: one at a time, and all that seem worth their `price` at once."""
        is_used = np.bincount(self.path, minlength=self.states) > 0
        spares, found = np.flatnonzero(~is_used).tolist(), list[Proposal]()
        merges = [
            (loss < price, {spare, heir}, np.flatnonzero(self.path == spare), heir)
            for loss, spare, heir in self._cheapest(np.where(is_used[:, None] & is_used, self._losses, np.inf))
        ]
        splits = [(gain > price, {self.path[steps[0]]}, steps, -1) for gain, steps in (self._splits if spares else ())]
        for ranked in (merges, splits):
            together, touched = list[tuple[np.ndarray, int]](), set[int]()
            for is_worth_it, states, steps, heir in ranked:
                if is_worth_it and touched.isdisjoint(states) and (heir >= 0 or len(together) < len(spares)):
                    together.append((steps, heir if heir >= 0 else spares[len(together)]))
                    touched |= states
            found += [self._moved(*together)] if len(together) > 1 else []
            found += [self._moved((own[2], own[3] if own[3] >= 0 else spares[0])) for own in ranked[: 2 + 2 * boldness]]
        if boldness:
            found += filter(None, [self._stretch(0), self._transfer(boldness)])
        return found

    @cached_property
    def _losses(self) -> np.ndarray:
        """(K, K): roughly, from giving up a state's steps to a larger one."""
        states, sizes = self.states, np.bincount(self.path, minlength=self.states)
        behind = np.minimum(self._own[:, None] - self._log_probs, _WORST_LOSS)
        losses = np.column_stack([np.bincount(self.path, column, states) for column in behind.T])
        switches, both = transition_counts(self.path, self.firsts, states)[1:], sizes + sizes[:, None] + 1.0
        switches = switches + switches.T + 1e-9
        # The merged state moves towards the steps that it gains, and the path no longer pays to switch between the two.
        losses = losses * sizes / both - switches * (0.7 + np.log(both / switches))
        return np.where(sizes[:, None] > sizes, np.inf, losses) + np.diag(np.full(states, np.inf))

    def _cheapest(self, losses: np.ndarray) -> list[tuple[float, int, int]]:
        """The loss, the state that is given up and the one that takes its steps."""
        cheapest = np.argsort(losses, None)[: np.isfinite(losses).sum()]
        return [(losses.flat[place], *divmod(int(place), self.states)) for place in cheapest[: 4 * self.states]]

    @cached_property
    def _merges(self) -> list[tuple[float, int, int]]:
        return self._cheapest(self._losses)

    @cached_property
    def _splits(self) -> list[Split]:
        each = (splits_of(self._points, self.path, state) for state in range(self.states))
        return sorted((split for own in each for split in own), key=lambda split: -split.gain)

    def _pick[Item](self, ranked: list[Item], reach: float) -> Item:
        return ranked[int(self._rng.exponential(reach + 1e-9)) % len(ranked)]

    def _moved(self, *moves: tuple[np.ndarray, int]) -> Proposal:
        """With each set of steps given to a state."""
        path = self.path.copy()
        for steps, state in moves:
            path[steps] = state
        sources, is_changed = np.arange(self.states), path != self.path
        sources[path[is_changed]] = sources[self.path[is_changed]] = -1
        return Proposal(path, sources)

    def _respent(self, steps: np.ndarray, reach: float) -> Proposal:
        """A state that is cheap to give up takes these steps."""
        owner = self.path[steps[0]]
        _, spare, heir = self._pick([merge for merge in self._merges if merge[1] != owner] or self._merges, reach)
        return self._moved((np.flatnonzero(self.path == spare), heir), (steps, spare))

    def _split(self, reach: float) -> Proposal | None:
        return self._respent(self._pick(self._splits, reach).steps, reach) if self._splits else None

    def _every_gain(self) -> Proposal | None:
        """All the splits that seem worth a merge, at once."""
        moves, used = list[tuple[np.ndarray, int]](), set[int]()
        for gain, steps in self._splits:
            if (owner := int(self.path[steps[0]])) not in used:
                free = (merge for merge in self._merges if used.isdisjoint(merge[1:]) and owner not in merge[1:])
                loss, spare, heir = next(free, (np.inf, 0, 0))
                if loss == np.inf or (moves and gain < max(loss, 0) + 20):
                    break
                used |= {owner, spare, heir}
                moves += [(np.flatnonzero(self.path == spare), heir), (steps, spare)]
        return self._moved(*moves) if moves else self._split(0)

    def _stretch(self, reach: float) -> Proposal | None:
        """A stretch that is badly explained becomes a state."""
        length = int(2 ** self._rng.uniform(1.5, 5)) + 2 * self._points.design.shape[1]
        if not (windows := len(self.path) // length):
            return None
        totals = self._own[: windows * length].reshape(windows, length).sum(1)
        steps = self._pick(np.argsort(totals)[:20].tolist(), reach / 2) * length + np.arange(length)
        return self._respent(steps[self._own[steps] <= np.quantile(self._own[steps], 0.7)], reach / 2)

    def _transfer(self, reach: float) -> Proposal | None:
        """Part of a state, such as one of its symbols, goes to another."""
        step, values = self._rng.integers(len(self.path)), self._points.values
        if self._points.patterns is not None:
            steps = np.flatnonzero((values == values[step]) & (self.path == self.path[step]))
            if self._rng.random() < 0.5:
                return self._respent(steps, reach)
        elif self._splits:
            steps = self._pick(self._splits, reach).steps
        else:
            return None
        return self._moved((steps, (self.path[steps[0]] + self._rng.integers(1, self.states)) % self.states))

    def _swap(self, reach: float) -> Proposal | None:
        """Priors and fixed values may suit two states better the other way round."""
        order, pair = np.arange(self.states), self._rng.choice(self.states, 2, replace=False)
        order[pair] = pair[::-1]
        return self.relabelled(order)

    def _arranged(self, proposal: Proposal) -> Proposal:
        """With its states in the order in which it breaks fewest of the model's zeros, by moving one at a time."""
        states = self.states
        if self._allowed.all() or states > _MOST_ARRANGED:
            return proposal
        counts, order = transition_counts(proposal.path, self.firsts, states), np.arange(states)
        place, (origin, target) = order, np.indices((states, states)).reshape(2, -1, 1)
        shifts = place + ((place >= origin) & (place < target)) - ((place <= origin) & (place > target))
        shifts = np.where(place == target, origin, shifts)  # the first leaves them as they are
        rows, columns = np.nonzero(self._allowed)
        for _ in range(2 * states):
            orders = order[shifts]
            kept = counts[np.pad(orders + 1, ((0, 0), (1, 0)))[:, rows], orders[:, columns]]
            if not (best := np.sqrt(kept).sum(1).argmax()):
                break
            order = orders[best]
        return Proposal(np.argsort(order).astype(np.int16)[proposal.path], proposal.sources[order])
