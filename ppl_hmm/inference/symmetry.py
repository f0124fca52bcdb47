"""Which states are interchangeable, and undoing their swaps."""

import itertools
from functools import cached_property

import numpy as np
import scipy  # scipy.optimize is slow to import, and loads on first use

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.model.hmm import HMM

_MOST_LISTED = 6  # up to this many states, every permutation is tried


class Symmetry:
    """The permutations of the states that leave a model as it is.

    `by_state` (K, ...) and `by_move` (K, K) are everything that could tell states apart. An `order` lists, for each
    new state, the old one that takes its place.
    """

    def __init__(self, by_state: list[np.ndarray], by_move: list[np.ndarray]) -> None:
        self._states = len(by_state[0])
        marks = np.nan_to_num(np.concatenate([marks.reshape(self._states, -1) for marks in by_state], 1), nan=np.inf)
        first: dict[bytes, int] = {}
        self._kinds = np.array([first.setdefault(row.tobytes(), state) for state, row in enumerate(marks)])
        self._moves = np.nan_to_num(np.reshape(by_move, (-1, self._states, self._states)), nan=np.inf)

    @classmethod
    def of(cls, model: HMM, labels: np.ndarray, *, with_priors: bool = True) -> "Symmetry":
        states = np.arange(len(model.states))
        by_state = [np.where(np.isin(states, labels), states, -1.0)]
        by_move: list[np.ndarray] = []
        for name, parameter in model.parameters.items():
            marks, prior = [] if parameter.values is None else [parameter.values], parameter.prior
            if with_priors and prior is not None:
                shape = model.shapes[name]
                prior = prior.expand(shape[: len(shape) - len(prior.event_shape)])
                marks += [as_numpy(getattr(prior, argument)) for argument in prior.arg_constraints]
            (by_move if name == "A" else by_state).extend(marks)
        return cls(by_state, by_move)

    def allows_swap(self, a: int, b: int) -> bool:
        order, pair = np.arange(self._states), [a, b]
        order[pair] = b, a
        moves = self._moves
        same_rows = np.array_equal(moves[:, [b, a]][:, :, order], moves[:, pair])
        return (
            self._kinds[a] == self._kinds[b]
            and same_rows
            and np.array_equal(moves[:, :, [b, a]][:, order], moves[:, :, pair])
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
        moved = self._moves[:, orders[:, :, None], orders[:, None, :]]
        return orders[(self._kinds[orders] == self._kinds).all(1) & (moved == self._moves[:, None]).all((0, 2, 3))]

    @property
    def is_trivial(self) -> bool:
        return len(self._orders) == 1 if self._states <= _MOST_LISTED else len(self.classes) == self._states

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

    def aligning(self, features: np.ndarray, pivot: int) -> np.ndarray:
        """An order for each draw of `features` (draws, K, F) that matches its states to the other draws'.

        Each state is taken to be a cloud with its own mean and spread, starting from the draw `pivot`.
        """
        features = features - features.mean((0, 1))
        features /= np.maximum(np.sqrt(np.square(features).mean((0, 1))), 1e-300)
        mean, variance, orders = features[pivot], np.ones(features.shape[1:]), np.zeros(0)
        for _ in range(10):
            costs = np.einsum("nif,jf->nij", np.square(features), 1 / variance)
            before, orders = orders, self.cheapest(costs - 2 * np.einsum("nif,jf->nij", features, mean / variance))
            if np.array_equal(before, orders):
                break
            aligned = features[np.arange(len(features))[:, None], orders]
            mean, variance = aligned.mean(0), aligned.var(0) + 1e-6
        return orders


def permuted(thetas: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Each theta (draws, K, columns) with its states in its order (draws, K)."""
    thetas = thetas[np.arange(len(thetas))[:, None], orders]
    A = thetas[..., 1 : 1 + orders.shape[1]]
    A[...] = np.take_along_axis(A, orders[:, None, :], -1)
    return thetas


def relabelled(model: HMM, symmetry: Symmetry, thetas: np.ndarray, pivot: int) -> np.ndarray:
    """Draws (draws, K, columns) aligned with each other, and then with their states in order of emission mean."""
    if symmetry.is_trivial:
        return thetas
    values = model.unpack(thetas)
    stays = np.sqrt(values["A"].diagonal(0, -2, -1))
    features = np.concatenate([model.emission.features(values), stays[..., None]], -1)
    orders = symmetry.aligning(features, pivot) if len(thetas) > 1 else np.arange(thetas.shape[1])[None]
    typical = np.median(features[..., [0, -1]][np.arange(len(thetas))[:, None], orders], 0)
    return permuted(thetas, orders[:, symmetry.sorting(typical)])
