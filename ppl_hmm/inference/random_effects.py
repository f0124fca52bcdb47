"""Random effects: which of them the data couple, and integrating them out by Laplace's method."""

from collections.abc import Mapping

import numpy as np
import scipy

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.coordinates import Unknown
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.lbfgs import checked
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.structure import Structure
from ppl_hmm.progress import tick

MOST_COUPLED = 1000  # effects. Each costs four gradients, for every gradient of the integral
_STEP = 1e-3  # of the differences, in conditional standard deviations
_STRIDE = 0.02  # nats a step that one move may gain or lose. A leap would let the states change places within subjects
_LEAST_CURVATURE = 1e-2  # the prior alone gives 1


def effect_sites(model: Structure) -> dict[str, tuple[str, int, str]]:
    """The unknown effects by site, each with its argument, its block of the formula and its scale's site."""
    return {
        site: (name, number, scale)
        for name in model.formulas
        for number, (site, scale) in model.links[name].effects().items()
        if not model.parameters[site].is_fixed
    }


def coupled_effects(model: Structure, layout: Layout, unknowns: Mapping[str, Unknown]) -> tuple[np.ndarray, np.ndarray]:
    """Their coordinates, a row for each set that sequences tie together, padded with -1; and each sequence's set."""
    edges, places, owners, nodes = [], [], [], layout.steps.count
    for site, (name, number, _) in effect_sites(model).items():
        groups, unknown = layout.designs[name][number].groups, unknowns.get(site) or unknowns[f"{site}_free"]
        assert groups is not None
        sequences = np.arange(layout.steps.count) if name == "pi" else layout.steps.positions()[0]
        edges.append(np.array([sequences, nodes + groups]))
        places.append(np.arange(unknown.place.start, unknown.place.stop))
        owners.append(nodes + np.arange(unknown.shape[0]).repeat(len(places[-1]) // unknown.shape[0]))
        nodes += unknown.shape[0]
    if not places:
        return np.zeros((0, 0), np.int64), np.zeros(0, np.int64)
    graph = scipy.sparse.coo_array((np.ones((pairs := np.hstack(edges)).shape[1]), tuple(pairs)), (nodes, nodes))
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    used, sets, sizes = np.unique(components[np.concatenate(owners)], return_inverse=True, return_counts=True)
    found = np.full((len(sizes), sizes.max()), -1)
    found[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(places)[np.argsort(sets, stable=True)]
    return found, np.searchsorted(used, components[: layout.steps.count]).clip(0, len(used) - 1)


class Integrated:
    """A density over its other coordinates, with the `effects` integrated out. With none, it is the density itself.

    The effects' Hessian has a block for each row of `effects`, so one difference of gradients gives a column of every
    block at once, and the time is linear in the subjects.
    """

    def __init__(self, density: Density, effects: np.ndarray, start: np.ndarray, *, is_compiled: bool = True) -> None:
        if effects.shape[1] > MOST_COUPLED:
            raise ValueError(
                f"model: {effects.shape[1]} random effects share sequences, past the limit of {MOST_COUPLED} that fit "
                "integrates out together. Use ph.sample_posterior, or make each group a sequence with Sequences(by=)."
            )
        check_size("The random effects' curvature", (8, *effects.shape, effects.shape[1]))  # through a few copies
        self._density, self._is_used, self._inner = density, effects >= 0, effects[effects >= 0]
        self._evaluate = density.new_evaluator() if is_compiled or effects.size else density.evaluate_eagerly
        self.is_outer = ~np.isin(np.arange(len(start)), self._inner)
        self._stride, self._floor = _STRIDE * density.steps + 2 * len(self._inner), -np.inf
        self._best, self._height = start, -np.inf  # each search for the effects starts from the best point so far
        self._root = np.eye(effects.shape[1]) * self._is_used[..., None]

    def __call__(self, outer: np.ndarray) -> tuple[float, np.ndarray]:
        if not self._inner.size:
            return self._evaluate(outer)
        tick()
        x, value, slope = self._at_mode(outer, self._floor)
        if value == -np.inf:
            return value, slope[self.is_outer]
        root, log_root = self._curvature(x, self._root)
        # The slope of -log det H / 2 is half the second derivative of the slope, summed over the root's columns.
        bend = np.sum([np.add(*self._slopes(x, own)) - 2 * slope for own in np.moveaxis(root, -1, 0)], 0) / _STEP**2 / 2
        # And the mode moves with the other coordinates.
        whitened = np.vecmat(self._blocked(bend), root)
        size = np.linalg.norm(whitened, axis=1).max() + 1e-300
        ahead, behind = self._slopes(x, np.matvec(root, whitened / size))
        if value + log_root > self._height:
            self._best, self._height, self._root = x, value + log_root, root
            self._floor = value - self._stride
        return value + log_root, (slope + bend + (ahead - behind) * size / _STEP / 2)[self.is_outer]

    def whole(self, outer: np.ndarray) -> np.ndarray:
        """With the effects at their conditional mode."""
        return self._at_mode(outer)[0] if self._inner.size else outer

    def log_likelihood(self, outer: np.ndarray) -> float:
        x = self.whole(outer)
        log_root = self._curvature(x, self._root)[1] if self._inner.size else 0.0
        return self._density.log_likelihood(x) - x[self._inner] @ x[self._inner] / 2 + log_root

    def conditional_draws(self, outer: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Of the effects about their mode, as offsets (count, coordinates)."""
        offsets = np.zeros((count, len(self.is_outer)))
        if self._inner.size:
            noise = rng.standard_normal((count, *self._is_used.shape))
            offsets[:, self._inner] = np.matvec(self._root_at(outer), noise)[:, self._is_used]
        return offsets

    def conditional_root(self, outer: np.ndarray) -> scipy.sparse.csr_array:
        """R (coordinates, directions), with R R' the covariance of the effects given the rest."""
        root = scipy.sparse.block_diag([own[used] for own, used in zip(self._root_at(outer), self._is_used)], "coo")
        return scipy.sparse.csr_array(
            (root.data, (self._inner[root.row], root.col)), (len(self.is_outer), root.shape[1])
        )

    def conditional_deviations(self, outer: np.ndarray) -> np.ndarray:
        deviations = np.zeros(len(self.is_outer))
        if self._inner.size:
            deviations[self._inner] = np.linalg.norm(self._root_at(outer), axis=-1)[self._is_used]
        return deviations

    def _root_at(self, outer: np.ndarray) -> np.ndarray:
        return self._curvature(self.whole(outer), self._root)[0]

    def _joint(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = checked(self._evaluate, x)
        if self._density.use == "mle":  # it has dropped the effects' own distribution with the priors
            value, slope = value - x[self._inner] @ x[self._inner] / 2, slope - x * ~self.is_outer
        return value, slope

    def _blocked(self, vector: np.ndarray) -> np.ndarray:
        blocks = np.zeros(self._is_used.shape)
        blocks[self._is_used] = vector[self._inner]
        return blocks

    def _moved(self, x: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        moved = x.copy()
        moved[self._inner] += blocks[self._is_used]
        return moved

    def _slopes(self, x: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
        return [self._joint(self._moved(x, step * direction))[1] for step in (_STEP, -_STEP)]

    def _curvature(self, x: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, float]:
        """A root of each block's covariance, and the log of their determinants. The `guess` sets the steps."""
        widths, size = np.linalg.norm(guess, axis=-1) + ~self._is_used, guess.shape[-1]
        pairs = (self._slopes(x, widths * axis) for axis in np.eye(size))
        hessian = np.stack([self._blocked(behind - ahead) for ahead, behind in pairs], -1) / widths[:, None] / _STEP / 2
        sizes, directions = np.linalg.eigh((hessian + hessian.mT) / 2 + np.eye(size) * ~self._is_used[..., None])
        sizes = np.maximum(np.abs(sizes), _LEAST_CURVATURE)
        return directions / np.sqrt(sizes)[:, None] * self._is_used[..., None], -np.log(sizes).sum() / 2

    def _at_mode(self, outer: np.ndarray, floor: float = -np.inf) -> tuple[np.ndarray, float, np.ndarray]:
        """By Newton's method, which measures the curvature anew only when the last one has grown slow."""
        x, root, before = self._best.copy(), self._root, np.inf if self._height > -np.inf else 0.0
        x[self.is_outer] = outer
        value, slope = self._joint(x)
        if -np.inf < value <= floor:  # where the data pin the effects tightly, one full step makes up a great fall
            whitened = np.vecmat(self._blocked(slope), root := self._curvature(x, root)[0])
            gain, found = np.square(whitened).sum() / 2, self._joint(moved := self._moved(x, np.matvec(root, whitened)))
            if abs(found[0] - value - gain) < 1 + 1e-6 * gain:  # so it is the same peak
                x, (value, slope) = moved, found
        if not value > floor:
            return x, -np.inf, np.zeros_like(x)
        for _ in range(200):
            if (left := np.square(np.vecmat(self._blocked(slope), root)).sum()) < 1e-15 * len(root):
                break
            root, before = self._curvature(x, root)[0] if left > before / 4 else root, left
            whitened = np.vecmat(self._blocked(slope), root)
            lengths = np.linalg.norm(whitened, axis=1, keepdims=True) / np.sqrt(2 * self._stride / len(root))
            step = np.matvec(root, whitened / np.maximum(lengths, 1))
            step /= np.maximum(np.abs(step).max(1, keepdims=True) * 2, 1)  # a flat direction would go far
            for _ in range(30):
                if (found := self._joint(moved := self._moved(x, step)))[0] > value - 1e-12 * abs(value):
                    break
                step /= 3
            else:
                break
            x, (value, slope) = moved, found
        return x, value, slope
