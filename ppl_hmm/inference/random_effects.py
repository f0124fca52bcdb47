"""Random effects and spline coefficients: which the data couple, and integrating them out by Laplace's method."""

from collections.abc import Mapping

import numpy as np
import scipy

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.coordinates import Unknown
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.effect_roots import Root
from ppl_hmm.inference.lbfgs import Evaluator, checked
from ppl_hmm.model.groups import tied_together
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.structure import Structure
from ppl_hmm.progress import tick

MOST_COUPLED = 1000  # effects. Each costs three gradients, for every gradient of the integral
_STEP, _SHORT_STEP = 1e-3, 1e-5  # of central and forward differences, in conditional standard deviations
_STRIDE = 0.02  # nats a step that one move may gain or lose. A leap would let the states change places within subjects


def effect_sites(model: Structure) -> dict[str, tuple[str, int, str]]:
    """The unknown effects by site, each with its argument, its block of the formula and its scale's site."""
    return {
        site: (name, number, scale)
        for name in model.formulas
        for number, (site, scale) in model.links[name].effects().items()
        if not model.parameters[site].is_fixed
    }


def _places_of(site: str, unknowns: Mapping[str, Unknown]) -> np.ndarray:
    unknown = unknowns.get(site) or unknowns[f"{site}_free"]
    return np.arange(unknown.place.start, unknown.place.stop).reshape(unknown.shape)


def coupled_effects(model: Structure, layout: Layout, unknowns: Mapping[str, Unknown]) -> tuple[np.ndarray, np.ndarray]:
    """Their coordinates, a row for each set that sequences tie together, padded with -1; and each sequence's set.

    A spline's belong to every set, and end each row.
    """
    groups, places, common = [], [], [np.zeros(0, np.int64)]
    for site, (name, number, _) in effect_sites(model).items():
        own = _places_of(site, unknowns)
        if (members := layout.designs[name][number].groups) is None:
            common.append(own.ravel())
        else:
            groups.append(members)
            places.append(own.reshape(len(own), -1))
    found, owners = tied_together(layout.steps, groups, places)
    return np.hstack([found, np.tile(np.concatenate(common), (len(found), 1))]), owners


def scales_of_effects(model: Structure, density: Density) -> np.ndarray:
    """For each coordinate, that of its scale if it is an effect whose scale is unknown; or -1."""
    found = np.full(density.dimension, -1)
    for site, (name, number, scale) in effect_sites(model).items():
        if scale in density.unknowns:
            own = _places_of(scale, density.unknowns)
            found[_places_of(site, density.unknowns)] = own if model.formulas[name][number].group else own[..., None]
    return found


def own_effects(effects: np.ndarray) -> np.ndarray:
    """Each set's, without those that are common to several."""
    return effects[:, (effects[0] != effects[-1]) | (effects[0] < 0) | (len(effects) == 1)]


def with_effects_prior(density: Density, evaluate: Evaluator, effects: np.ndarray) -> Evaluator:
    """The effects' own distribution is part of the likelihood, but a density for "mle" drops it with the priors."""
    is_effect = np.isin(np.arange(density.dimension), effects) * float(density.use == "mle")

    def joint(x: np.ndarray) -> tuple[float, np.ndarray]:
        (value, slope), z = checked(evaluate, x), x * is_effect
        return value - z @ z / 2, slope - z

    return joint


class Integrated:
    """A density over its other coordinates, with the `effects` integrated out. With none, it is the density itself.

    One difference of gradients gives a column of the effects' Hessian in every set at once, so the time is linear in
    the subjects. With their `scales`, it foresees how the effects follow those.
    """

    def __init__(
        self,
        density: Density,
        effects: np.ndarray,
        start: np.ndarray,
        *,
        scales: np.ndarray | None = None,
        is_compiled: bool = True,
    ) -> None:
        if effects.shape[1] > MOST_COUPLED:
            raise ValueError(
                f"model: {effects.shape[1]} random effects share sequences, past the limit of {MOST_COUPLED} that fit "
                "integrates out together. Use ph.sample_posterior, or make each group a sequence with Sequences(by=)."
            )
        check_size("The random effects' curvature", (8, *effects.shape, effects.shape[1]))  # through a few copies
        self._density, self.is_outer = density, ~np.isin(np.arange(len(start)), effects)
        self._evaluate = density.new_evaluator() if is_compiled or effects.size else density.evaluate_eagerly
        self._has_effects = bool(effects.size)
        if not self._has_effects:
            return
        own, self._evaluate = own_effects(effects), with_effects_prior(density, self._evaluate, effects)
        # Sets are padded to one size with effects that act on nothing.
        inner = np.concatenate([own.ravel(), effects[0, own.shape[1] :]])
        self._is_used, self._inner = inner >= 0, inner[inner >= 0]
        self._scales = np.append(np.full(len(start), -1) if scales is None else scales, -1)[inner]
        self._stride, self._floor = _STRIDE * density.steps + 2 * len(self._inner), -np.inf
        # Each search for the effects starts from the best point so far.
        self._best, self._height = start, -np.inf
        self._root = Root.identity(own.shape, effects.shape[1] - own.shape[1])

    def __call__(self, outer: np.ndarray) -> tuple[float, np.ndarray]:
        if not self._has_effects:
            return self._evaluate(outer)
        tick()
        x, value, slope, root = self._at_mode(outer, self._floor)
        if value == -np.inf:
            return value, slope[self.is_outer]
        root, bend = self._bent(x, slope, root)
        # The mode moves with the other coordinates.
        whitened = root.whitened(self._of_effects(bend))
        size = np.abs(whitened).max() + 1e-300
        ahead, behind = self._slopes(x, np.outer([_STEP, -_STEP], root.times(whitened / size)))
        if (height := value + root.log_determinant) > self._height:
            self._best, self._height, self._root, self._floor = x, height, root, value - self._stride
        return height, (slope + bend + (ahead - behind) * size / _STEP / 2)[self.is_outer]

    def roughly(self, outer: np.ndarray) -> tuple[float, np.ndarray]:
        """The same near the best point, for a few gradients: as if the data told as much of the effects as there."""
        x, value, slope, root = self._at_mode(outer, measures=False)
        shrinkage = np.bincount(self._scales + 1, 1 - root.variances().clip(max=2), len(x) + 1)[1:]
        return value + root.log_determinant, (slope - shrinkage)[self.is_outer]

    def whole(self, outer: np.ndarray) -> np.ndarray:
        """With the effects at their conditional mode."""
        return self._at_mode(outer)[0] if self._has_effects else outer

    def log_likelihood(self, outer: np.ndarray) -> float:
        if not self._has_effects:
            return self._density.log_likelihood(outer)
        x, _, slope, root = self._at_mode(outer)
        z = x[self._inner]
        return self._density.log_likelihood(x) - z @ z / 2 + self._bent(x, slope, root)[0].log_determinant

    def conditional_root(self, outer: np.ndarray) -> scipy.sparse.csr_array:
        """R (coordinates, effects), with R R' the covariance of the effects given the rest."""
        if not self._has_effects:
            return scipy.sparse.csr_array((len(outer), 0))
        x, _, slope, root = self._at_mode(outer)
        found = self._bent(x, slope, root)[0].as_sparse(self._is_used).tocoo()
        return scipy.sparse.csr_array((found.data, (self._inner[found.row], found.col)), (len(x), len(self._inner)))

    def _of_effects(self, vectors: np.ndarray) -> np.ndarray:
        found = np.zeros((*vectors.shape[:-1], len(self._is_used)))
        found[..., self._is_used] = vectors[..., self._inner]
        return found

    def _moved(self, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
        moved = np.tile(x, (*steps.shape[:-1], 1))
        moved[..., self._inner] += steps[..., self._is_used]
        return moved

    def _slopes(self, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.array([self._evaluate(point)[1] for point in self._moved(x, steps)])

    def _refined(self, root: Root, directions: np.ndarray, falls: np.ndarray) -> Root:
        """From how fast the slope falls along each of its directions."""
        return root.refined(root.whitened(np.where(self._is_used, self._of_effects(falls), directions)))

    def _measured(self, x: np.ndarray, slope: np.ndarray, guess: Root) -> Root:
        directions = guess.directions()
        return self._refined(guess, directions, (slope - self._slopes(x, _SHORT_STEP * directions)) / _SHORT_STEP)

    def _bent(self, x: np.ndarray, slope: np.ndarray, guess: Root) -> tuple[Root, np.ndarray]:
        """The root, and the slope of its log determinant: half the slope's second derivative along its directions."""
        directions = (root := self._measured(x, slope, guess).trusted()).directions()
        ahead, behind = self._slopes(x, _STEP * directions), self._slopes(x, -_STEP * directions)
        bend = (ahead + behind - 2 * slope).sum(0) / _STEP**2 / 2
        return self._refined(root, directions, (behind - ahead) / _STEP / 2), bend

    def _foreseen(self, outer: np.ndarray) -> tuple[np.ndarray, float, np.ndarray, Root]:
        """A start for the effects. What the data pin keeps its size as its scale changes, and the rest its z."""
        x, root = self._best.copy(), self._root
        x[self.is_outer] = outer
        ratios = np.exp(np.append(x - self._best, 0.0)[self._scales].clip(-10, 10))
        if (ratios != 1).any():
            z, root = self._of_effects(x), root.rescaled(ratios)
            x = self._moved(x, z / ratios - z + root.times(root.whitened(z * ratios - z / ratios)))
        return x, *self._evaluate(x), root

    def _at_mode(
        self, outer: np.ndarray, floor: float = -np.inf, *, measures: bool = True
    ) -> tuple[np.ndarray, float, np.ndarray, Root]:
        """By Newton's method, which measures the curvature anew only when the last one has grown slow."""
        (x, value, slope, root), before = self._foreseen(outer), np.inf if self._height > -np.inf else 0.0
        if -np.inf < value <= floor:  # where the data pin the effects tightly, one full step makes up a great fall
            whitened = (root := self._measured(x, slope, root)).whitened(self._of_effects(slope))
            gain, found = whitened @ whitened / 2, self._evaluate(moved := self._moved(x, root.times(whitened)))
            if abs(found[0] - value - gain) < 1 + 1e-6 * gain:  # so it is the same peak
                x, (value, slope) = moved, found
        if not value > floor:
            return x, -np.inf, np.zeros_like(x), root
        for _ in range(200 if measures else 4):
            whitened = root.whitened(self._of_effects(slope))
            if (left := whitened @ whitened) < (1e-15 if measures else 1e-20) * len(root.own):
                break
            if measures and left > before / 10:
                whitened = (root := self._measured(x, slope, root)).whitened(self._of_effects(slope))
            step, before = self._cautious(root, whitened), left
            for _ in range(30):
                if (found := self._evaluate(moved := self._moved(x, step)))[0] > value - 1e-12 * abs(value):
                    break
                step /= 3
            else:
                break
            x, (value, slope) = moved, found
        return x, value, slope, root

    def _cautious(self, root: Root, whitened: np.ndarray) -> np.ndarray:
        """Newton's step, with each set's part cut short where it would gain a great deal or go far."""
        own, common = root.parts(whitened)  # views, which are scaled in place
        for part, step in ((own, np.matvec(root.own, own)), (common[None], (root.common @ common)[None])):
            gains = np.square(part).sum(1) * len(part) / (2 * self._stride)
            part /= np.maximum(np.maximum(np.sqrt(gains), 2 * np.abs(step).max(1, initial=0)), 1)[:, None]
        return root.times(whitened)
