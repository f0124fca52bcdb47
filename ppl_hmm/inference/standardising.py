"""Coordinates for random effects that leave NUTS no funnel, whether the data say much of them or little.

A group's likelihood is taken to be Gaussian in its coefficients. Given the fixed coefficients and the scales, its
effects then have a known mean and covariance, and the coordinates are their standardised distances from that mean.
Where an effect has a long tail, as a logit of something rare does, its coordinate is stretched on that side.
Any such change of coordinates is exact, so a poor Gaussian costs only time.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.nn.functional import softplus

from ppl_hmm.data.terms import Design
from ppl_hmm.inference.gradient_search import GradientSearch, Sites
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import Evaluator, checked
from ppl_hmm.inference.random_effects import effect_sites
from ppl_hmm.inference.subject_modes import with_best_effects
from ppl_hmm.model.arrays import Arrays
from ppl_hmm.model.as_program import Transforms

_STEP = 1e-4
_FAR = 6.0  # standard deviations, at which a tail is measured
_BEND, _SHARPNESS = 2.0, 3.0  # where a stretch sets in, and how fast


class _Standardising(Transform):
    """To effects z of this `shape`. A block u = scale * z has the log-likelihood pull' u - u' information u / 2.

    Far below the mean and far above it, a unit of the coordinate is 1 + `stretches` standard deviations.
    """

    domain = codomain = constraints.real
    bijective = follows_other_sites = True

    def __init__(
        self, information: Tensor, pull: Tensor, scale: Tensor, stretches: Tensor, shape: tuple[int, ...]
    ) -> None:
        super().__init__()
        precision = torch.eye(pull.shape[-1], dtype=pull.dtype) + scale[..., None] * information * scale[..., None, :]
        self._root, self._stretches, self._shape = torch.linalg.cholesky(precision), stretches[..., None], shape
        self._mean = torch.linalg.solve_triangular(self._root, (scale * pull)[..., None], upper=False)

    def _in_blocks(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[: -len(self._shape)], *self._mean.shape)

    def _stretched(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The distances from the mean, and their derivatives."""
        (below, above), low, high = self._stretches, _SHARPNESS * (-free - _BEND), _SHARPNESS * (free - _BEND)
        distances = free + (above * softplus(high, threshold=40) - below * softplus(low, threshold=40)) / _SHARPNESS
        return distances, 1 + above * high.sigmoid() + below * low.sigmoid()

    def _call(self, free: Tensor) -> Tensor:
        distances = self._stretched(self._in_blocks(free))[0]
        return torch.linalg.solve_triangular(self._root.mT, self._mean + distances, upper=True).reshape(free.shape)

    def _inverse(self, z: Tensor) -> Tensor:
        free = wanted = self._root.mT @ self._in_blocks(z) - self._mean
        for _ in range(10):  # by Newton's method
            distances, slopes = self._stretched(free)
            free = free - (distances - wanted) / slopes
        return free.reshape(z.shape)

    def log_abs_det_jacobian(self, free: Tensor, z: Tensor) -> Tensor:
        return self._stretched(self._in_blocks(free))[1].log()[..., 0] - self._root.diagonal(0, -2, -1).log()


def _fixed_part(mimics: Tensor, coefficients: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The fixed coefficients (..., terms) as effects of this shape. One that states share stands in for their mean."""
    own = coefficients.reshape(-1, math.prod(shape[1:-1]), 1, coefficients.shape[-1]).mean(0)
    return (mimics[:, None] * own).sum(-1)


def _given(
    information: Tensor,
    pull: Tensor,
    mimics: Tensor | None,
    sites: tuple[str, str],
    shape: tuple[int, ...],
    stretches: Tensor,
    values: Arrays,
) -> _Standardising:
    coefficients, scale = (values[name][0] for name in sites)
    if mimics is None:  # a spline, which is orthogonal to its line and has one scale for all its terms
        return _Standardising(
            information, pull, scale[..., None].expand(shape).reshape(pull.shape[1:]), stretches, shape
        )
    pull = pull - (information * _fixed_part(mimics, coefficients, shape).reshape(*pull.shape[:-1], 1, -1)).sum(-1)
    return _Standardising(information, pull, scale.reshape(pull.shape[1:]), stretches, shape)


def _mimics(fixed: Design, random: Design, groups: int) -> Tensor:
    """(groups, its terms, fixed terms): how far each group's effects can stand in for the fixed terms."""
    both, size = np.column_stack([random.matrix, fixed.matrix]), random.matrix.shape[1]
    products = np.zeros((groups, size, both.shape[1]))
    np.add.at(products, random.groups, random.matrix[:, :, None] * both[:, None])  # type: ignore[arg-type]
    return torch.tensor(np.linalg.pinv(products[..., :size]) @ products[..., size:])


def standardised(problem: HMMProblem, start: Sites, rng: np.random.Generator | None) -> tuple[Transforms, Sites]:
    """These coordinates, as measured at the effects' mode given `start`; and that point.

    With a generator, it looks for each subject's best mode, and measures the tails there.
    """
    density, model = problem.density, problem.model
    x, is_effect = density.locate(start)[0], np.isin(np.arange(density.dimension), problem.random_effects())
    x, evaluate = GradientSearch(density, None, 1000, None).completed(x, is_effect), density.new_evaluator()
    x = with_best_effects(problem, x, rng) if rng else x
    values, slope = problem.values_at(x[None]), evaluate(x)[1]
    transforms, blocks = {}, {}
    for site, (name, number, scale_site) in effect_sites(model).items():
        if site not in density.unknowns:  # some of its entries are fixed
            continue
        z, place, designs = values[site][0], density.unknowns[site].place, problem.layout.designs[name]
        dims, is_grouped = model.parameters[site].dims, designs[number].groups is not None
        size = math.prod(z.shape[-1 - any(dim.endswith("_logit") for dim in dims[-2:-1]) :])
        entries = np.arange(place.start, place.stop).reshape(len(z) if is_grouped else 1, -1, size)
        curvature = np.zeros((*entries.shape, size))
        for block, column in np.ndindex(entries.shape[1:]):  # all the groups at once, as they hardly interact
            moved = x.copy()
            moved[entries[:, block, column]] += _STEP
            curvature[:, block, column] = (slope - evaluate(moved)[1])[entries[:, block]] / _STEP
        sizes, directions = np.linalg.eigh(curvature - np.eye(size))
        scale = values[scale_site][0]
        scale = (scale if is_grouped else scale[..., None].repeat(z.shape[-1], -1)).reshape(-1, size)
        information = (directions * sizes.clip(0)[..., None, :]) @ directions.mT / scale[..., None] / scale[:, None]
        own, mimics = scale * x[entries], _mimics(designs[0], designs[number], len(z)) if is_grouped else None
        if mimics is not None:
            own += _fixed_part(mimics, torch.tensor(values[f"{name}_coef"][0]), z.shape).numpy().reshape(entries.shape)
        pull, sites = (slope + x)[entries] / scale + np.matvec(information, own), (f"{name}_coef", scale_site)
        transforms[site] = partial(_given, torch.tensor(information), torch.tensor(pull), mimics, sites, z.shape)
        precision = np.eye(size) + scale[..., None] * information * scale[:, None]
        blocks[site] = entries, np.linalg.inv(np.linalg.cholesky(precision)).mT
    stretches = _stretches(evaluate, x, list(blocks.values())) if rng else np.zeros((2, len(x)))
    found: Transforms = {
        site: partial(own, torch.tensor(stretches[:, blocks[site][0]])) for site, own in transforms.items()
    }
    return found, problem.sites_of(values, 0)


def _stretches(evaluate: Evaluator, mode: np.ndarray, blocks: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """What brings long tails in (2, coordinates). `blocks` are each site's places and its covariances' roots.

    A tail is judged by how much less steeply than a Gaussian it falls, once the group's other effects have followed.
    """
    steepness = np.ones((2, len(mode)))

    def slopes_at(distances: np.ndarray) -> np.ndarray:
        x, found = mode.copy(), np.zeros(len(mode))
        for entries, roots in blocks:
            x[entries] += np.matvec(roots, distances[entries])
        slope = checked(evaluate, x)[1]
        for entries, roots in blocks:
            found[entries] = np.vecmat(slope[entries], roots)
        return found

    for places in (own for entries, _ in blocks for own in entries.reshape(len(entries), -1).T):  # of all the groups
        for side, far in enumerate((-_FAR, _FAR)):
            distances = np.zeros(len(mode))
            for _ in range(6):
                distances[places] = far
                distances += 0.7 * (slopes := slopes_at(distances)).clip(-2, 2)
            steepness[side, places] = -slopes[places] / far
    return _BEND * (steepness.clip(0.02, 1) ** -0.5 - 1)
