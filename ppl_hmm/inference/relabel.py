"""Which states are interchangeable, and undoing their swaps."""

import itertools
import math
from functools import cached_property

import numpy as np
import scipy  # scipy.optimize is slow to import, and loads on first use

_MOST_LISTED = 6  # up to this many states, every permutation is tried


class Symmetry:
    """The permutations of the states that leave a model as it is.

    `by_state` (K, ...) and `by_transition` (K, K) are everything that could tell states apart. An `order` lists, for
    each new state, the old one that takes its place.
    """

    def __init__(self, by_state: list[np.ndarray], by_transition: list[np.ndarray]) -> None:
        self._states = len(by_state[0])
        marks = np.nan_to_num(np.concatenate([marks.reshape(self._states, -1) for marks in by_state], 1), nan=np.inf)
        first: dict[bytes, int] = {}
        self._kinds = np.array([first.setdefault(row.tobytes(), state) for state, row in enumerate(marks)])
        self._transitions = np.nan_to_num(np.reshape(by_transition, (-1, self._states, self._states)), nan=np.inf)

    def allows_swap(self, a: int, b: int) -> bool:
        order, pair = np.arange(self._states), [a, b]
        order[pair] = b, a
        transitions = self._transitions
        same_rows = np.array_equal(transitions[:, [b, a]][:, :, order], transitions[:, pair])
        return (
            self._kinds[a] == self._kinds[b]
            and same_rows
            and np.array_equal(transitions[:, :, [b, a]][:, order], transitions[:, :, pair])
        )

    @cached_property
    def classes(self) -> list[list[int]]:
        """Sets of states within which any two can be swapped."""
        classes: list[list[int]] = []
        for state in range(self._states):
            if (home := next((members for members in classes if self.allows_swap(members[0], state)), None)) is None:
                classes.append([state])
            else:
                home.append(state)
        return classes

    @cached_property
    def _orders(self) -> np.ndarray:
        """Every symmetry, such as the rotations of a cycle, which no swap of two states gives."""
        orders = np.array(list(itertools.permutations(range(self._states))))
        moved = self._transitions[:, orders[:, :, None], orders[:, None, :]]
        return orders[
            (self._kinds[orders] == self._kinds).all(1) & (moved == self._transitions[:, None]).all((0, 2, 3))
        ]

    @property
    def is_trivial(self) -> bool:
        return len(self._orders) == 1 if self._states <= _MOST_LISTED else len(self.classes) == self._states

    @property
    def log_count(self) -> float:
        """Of the orders that `cheapest` chooses among."""
        if self._states <= _MOST_LISTED:
            return math.log(len(self._orders))
        return sum(math.lgamma(len(members) + 1) for members in self.classes)

    def cheapest(self, costs: np.ndarray) -> np.ndarray:
        """For each matrix of `costs[old, new]`, the allowed order of least total cost."""
        if self._states <= _MOST_LISTED:
            chosen = np.eye(self._states)[self._orders].transpose(0, 2, 1).reshape(len(self._orders), -1)
            return self._orders[np.einsum("nc,oc->no", costs.reshape(len(costs), -1), chosen).argmin(1)]
        orders = np.empty(costs.shape[:2], np.int64)
        for members in map(np.array, self.classes):
            for order, cost in zip(orders, costs[:, members[:, None], members]):
                order[members] = members[scipy.optimize.linear_sum_assignment(cost.T)[1]]
        return orders

    def sorting(self, keys: np.ndarray) -> np.ndarray:
        """The allowed order that comes nearest to putting the states' `keys` (K, ...) in ascending order."""
        ranks = np.argsort(np.lexsort(keys.T[::-1]))
        return self.cheapest(-np.outer(ranks, np.arange(self._states))[None].astype(float))[0]

    def _aligning(self, features: np.ndarray, pivot: int, reach: int) -> np.ndarray:
        """An order for each draw of `features` (draws, K, F) that matches its states to the other draws'.

        Each state is taken to be a cloud with its own mean and spread, starting from the draw `pivot`.
        """
        features = features - features.mean((0, 1))
        features /= np.maximum(np.sqrt(np.square(features).mean((0, 1))), 1e-300)
        mean, variance, orders = features[pivot], np.ones(features.shape[1:]), np.zeros(0)
        if reach:
            near = features[max(pivot - reach, 0) : pivot + reach]
            mean, variance = near.mean(0), near.var(0) + 1e-6
        powers = np.concatenate([np.square(features), -2 * features], -1)
        for _ in range(2 if reach else 10):
            before, orders = orders, self.cheapest(powers @ np.concatenate([1 / variance, mean / variance], -1).T)
            if np.array_equal(before, orders):
                break
            aligned = features[np.arange(len(features))[:, None], orders]
            mean, variance = aligned.mean(0), aligned.var(0) + 1e-6
        return orders

    def aligned(self, features: np.ndarray, pivot: int, reach: int = 0) -> np.ndarray:
        """An order (draws, K) for each draw of `features` (draws, K, F), which matches the `pivot`'s states.

        Where some states only follow their prior, the clouds start from the draws within `reach` of the pivot.
        """
        count, states = features.shape[:2]
        orders = self._aligning(_steadiest(features), pivot, reach) if count > 1 else np.arange(states)[None]
        return orders[:, np.argsort(orders[pivot])]


def _steadiest(features: np.ndarray) -> np.ndarray:
    """Those that most steadily differ between states. Many weak ones would drown them."""
    apart = features[:: len(features) // 200 + 1].std(1)
    return features[..., np.argsort(-apart.mean(0) / (apart.std(0) + 1e-300))[: max(12, 4 * features.shape[1])]]
