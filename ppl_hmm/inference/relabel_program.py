"""Aligning the state labels of a program's draws, where its density is shown not to depend on them."""

import itertools
from functools import cache

import numpy as np
import torch
from torch.distributions import Categorical, MixtureSameFamily

from ppl_hmm.chain.declaration import as_numpy, as_square
from ppl_hmm.chain.running import base_of
from ppl_hmm.inference.coordinates import Unknown
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.ordering import default_keys, moments
from ppl_hmm.inference.output import Labelling, Ordered
from ppl_hmm.inference.relabel import Symmetry
from ppl_hmm.inference.walk import Walk

Axes = dict[str, tuple[int, ...]]

_SECONDS_OF_GUESSING = 0.05


def evident_axes(walk: Walk, name: str) -> Axes:
    """The state axes of the sites that equal the chain's pi, its A or a parameter of its emission."""
    chain, found = walk.chains[name], {}
    pi, A, emission = chain.pi, chain.A, chain.emission
    roles = [(pi, (pi.dim() - 1,)), (A, (A.dim() - 2, A.dim() - 1))]
    given = [value for key, value in vars(emission).items() if torch.is_tensor(value) and not key.startswith("_")]
    roles += [(value, (len(emission.batch_shape) - 1,)) for value in given]
    for (site, value), (tensor, axes) in itertools.product(walk.values.items(), roles):
        if value.shape == tensor.shape and np.allclose(as_numpy(value), as_numpy(tensor), 1e-12, 0):
            found[site] = axes
    return {site: axes for site, axes in found.items() if walk.values[site].shape[axes[0] :][:1] == (chain.states,)}


def relabelled(density: Density, points: np.ndarray, pivot: int, labelling: Labelling) -> Ordered:
    """From points (count, dimension). It is said to be sorted by what its first chain is."""
    found, names, log_count = {}, [], 0.0
    for name in density.survey.chains:
        labels = _Labels(density, name, points[pivot])
        if axes := labels.find_axes():
            found[name] = axes
        if axes and labelling != "raw":
            points, ordered_by = labels.aligned(points, pivot, axes, labelling == "sorted")
            names.append(ordered_by)
        points = points if labelling == "raw" else labels.with_components_aligned(points, pivot)
        log_count += labels.log_count
    return Ordered(density.values(points), found, next(iter(names), ""), log_count)


class _Labels:
    def __init__(self, density: Density, name: str, point: np.ndarray) -> None:
        self._density, self._name, self._states = density, name, density.survey.chains[name].states
        self._evaluate, self.log_count = density.new_evaluator(), 0.0  # of the labellings that it has folded into one
        noise = np.random.default_rng(0).normal(size=(3, len(point))) * np.array([[0.01], [0.1], [0.5]])
        point = np.where(density.of_kind("simplex", "bounded"), np.clip(point, -5, 5), point)
        probes = point + noise * density.survey.spread
        self._probes, self._heights = probes, self._heights_at(probes)
        self._swapped = cache(self._swapped_site)

    def _heights_at(self, points: np.ndarray) -> np.ndarray:
        return np.array([self._evaluate(point)[0] for point in points])

    def _swap(self, pair: tuple[int, int]) -> np.ndarray:
        order = np.arange(self._states)
        order[list(pair)] = pair[::-1]
        return order

    def _swapped_site(self, site: str, axes: tuple[int, ...], pair: tuple[int, int]) -> np.ndarray:
        unknown = self._density.unknowns[site]
        return unknown.permuted(self._probes[:, unknown.place], axes, self._swap(pair))

    def _is_symmetry(self, axes: Axes, pair: tuple[int, int]) -> bool:
        """Whether swapping two states along these axes swaps them in the chain, and leaves the density as it is."""
        swapped = np.concatenate([self._swapped(site, axes.get(site, ()), pair) for site in self._density.unknowns], 1)
        if not np.isfinite(self._heights[0]) or not all(
            _agree(self._evaluate(point)[0], height) for point, height in zip(swapped, self._heights)
        ):
            return False
        (A, log_probs), (new_A, new_log_probs) = (
            self._density.walk(x, self._tables) for x in (self._probes[0], swapped[0])
        )
        order = self._swap(pair)
        return _agree(A[:, order][..., order], new_A) and _agree(log_probs[:, order], new_log_probs)

    def _tables(self, walk: Walk) -> tuple[np.ndarray, np.ndarray]:
        chain = walk.chains[self._name]
        return as_square(as_numpy(chain.transitions()[1]), chain.targets), as_numpy(chain.log_probs()[0])

    def find_axes(self) -> Axes:
        """Try the axes that have the length of the states, the likeliest choices first."""
        density, options = self._density, {}
        evident = density.walk(self._probes[0], lambda walk: evident_axes(walk, self._name))
        for site, unknown in density.unknowns.items():
            fitting = unknown.axes_of_size(self._states)
            choices = [*itertools.combinations(fitting[::-1], 1), *itertools.combinations(fitting, 2), ()]
            options[site] = [evident[site]] if evident.get(site, 0) in choices else choices
        ranks = sorted(itertools.islice(itertools.product(*map(range, map(len, options.values()))), 4096), key=sum)
        trials = itertools.product(ranks, itertools.islice(itertools.combinations(range(self._states), 2), 15))
        for rank, pair in itertools.islice(trials, max(16, int(_SECONDS_OF_GUESSING / density.seconds))):
            axes = {site: choices[choice] for (site, choices), choice in zip(options.items(), rank) if choices[choice]}
            if axes and self._is_symmetry(axes, pair):
                return axes
        return {}

    def aligned(self, points: np.ndarray, pivot: int, axes: Axes, sorts: bool) -> tuple[np.ndarray, str]:
        homes: list[int] = []  # for each state, the first that it can be swapped with
        for state in range(self._states):
            homes.append(next((home for home in sorted(set(homes)) if self._is_symmetry(axes, (home, state))), state))
        symmetry, ordered_by = Symmetry([np.array(homes, float)], []), ""
        features = self._features(points, axes) if len(points) > 1 else np.zeros((1, self._states, 1))
        orders = symmetry.aligned(features, pivot)
        if sorts:
            keys, ordered_by = self._density.walk(np.median(self._permuted(points, axes, orders), 0), self._keys)
            orders = orders[:, symmetry.sorting(keys)]
        moved = self._permuted(points, axes, orders)
        if not self._is_as_likely(moved, points):
            return points, ""
        self.log_count += symmetry.log_count
        return moved, ordered_by

    def _is_as_likely(self, moved: np.ndarray, points: np.ndarray) -> bool:
        changed = np.flatnonzero((moved != points).any(1))
        sample = changed[:: len(changed) // 16 + 1]
        return _agree(self._heights_at(moved[sample]), self._heights_at(points[sample]))

    def with_components_aligned(self, points: np.ndarray, pivot: int) -> np.ndarray:
        """Where each state emits a mixture, those of the sites whose shape begins (K, C)."""
        if not isinstance(emission := base_of(self._density.survey.chains[self._name].emission), MixtureSameFamily):
            return points
        shape = (self._states, emission.mixture_distribution.param_shape[-1])
        sites = {name: own for name, own in self._density.unknowns.items() if own.shape[:2] == shape}
        if not sites or shape[1] == 1:
            return points
        values, symmetry = self._density.values(points), Symmetry([np.zeros(shape[1])], [])
        ranked = sorted(sites, key=lambda name: sites[name].kind != "real")  # so that locations decide the order
        features = np.concatenate([values[name].reshape(len(points), *shape, -1) for name in ranked], -1)
        for state in range(self._states):
            orders = symmetry.aligned(features[:, state], pivot)
            typical = np.median(features[np.arange(len(points))[:, None], state, orders], 0)
            orders = orders[:, symmetry.sorting(typical)]
            moved, turned = self._within(state, sites, points, orders), np.roll(np.arange(shape[1]), 1)
            probes = self._within(state, sites, self._probes, np.tile(turned, (len(self._probes), 1)))
            if self._is_as_likely(probes, self._probes) and self._is_as_likely(moved, points):
                points, self.log_count = moved, self.log_count + symmetry.log_count
        return points

    def _within(self, state: int, sites: dict[str, Unknown], points: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """With one state's components in these orders."""
        moved = points.copy()
        for order, unknown in itertools.product(np.unique(orders, axis=0), sites.values()):
            rows = np.flatnonzero((orders == order).all(1))
            own = np.split(np.arange(unknown.place.start, unknown.place.stop), self._states)[state]
            permuted = unknown.permuted(points[rows, unknown.place], (1,), order)
            moved[rows[:, None], own] = permuted[:, own - unknown.place.start]
        return moved

    def _permuted(self, points: np.ndarray, axes: Axes, orders: np.ndarray) -> np.ndarray:
        moved = points.copy()
        for order in np.unique(orders[(orders != np.arange(self._states)).any(1)], axis=0):
            rows = (orders == order).all(1)
            for site, along in axes.items():
                unknown = self._density.unknowns[site]
                moved[rows, unknown.place] = unknown.permuted(points[rows, unknown.place], along, order)
        return moved

    def _features(self, points: np.ndarray, axes: Axes) -> np.ndarray:
        """(points, K, features), by which the states are told apart."""
        values, parts = self._density.values(points), []
        for site, along in axes.items():
            shifted = [axis + 1 for axis in along]
            value = np.moveaxis(values[site], shifted[0], -1) if len(along) == 1 else values[site].diagonal(0, *shifted)
            parts.append(value.reshape(len(points), -1, self._states))
        return np.concatenate(parts, 1).transpose(0, 2, 1)

    def _keys(self, walk: Walk) -> tuple[np.ndarray, str]:
        """What to sort the states by, and its name. Ties go by the chance of staying."""
        chain = walk.chains[self._name]

        def by_state(key: torch.Tensor) -> np.ndarray:
            return as_numpy(key).reshape(-1, self._states).mean(0)

        if isinstance(emission := chain.emission, Categorical):
            means = by_state(emission.probs @ torch.arange(emission.param_shape[-1], dtype=torch.float64))
            spreads = np.full(self._states, np.nan)
        else:
            mean, square = moments(emission, torch.zeros(())).reshape(2, *emission.batch_shape, -1)[..., 0]
            means, spreads = by_state(mean), by_state((square - mean**2).sqrt())
        keys, ordered_by = default_keys(means, spreads)
        return np.column_stack([keys, by_state(chain.A.diagonal(0, -2, -1))]), ordered_by


def _agree(a: np.ndarray | float, b: np.ndarray | float) -> bool:
    return bool(np.allclose(a, b, 1e-10, 1e-8, equal_nan=True))
