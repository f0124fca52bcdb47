"""The uncertainty of a point estimate, from the curvature of its objective."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_hmm.inference.lbfgs import Evaluator, checked, covariance_root, curvatures
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.random_effects import Integrated
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.parameters import Params

_FLAT = 1e-2  # a curvature in log or logit coordinates, below which a value is taken to lie on its boundary
_WEAK = 1e-2  # an eigenvalue of the curvature, scaled to a unit diagonal, below which its direction is tried
_LEAST_FALL = 0.05  # of the objective over one standard error. A parabola falls by 0.5


class Uncertainty(NamedTuple):
    """A Gaussian about the estimate, in the density's coordinates, over the directions that the data settle."""

    point: np.ndarray
    root: np.ndarray  # (coordinates, directions): the covariance is root @ root.T
    errors: dict[str, np.ndarray]  # in the shapes of `params`. NaN is fixed, on its boundary or open
    is_open: dict[str, np.ndarray]  # which entries run away, or are left open by the data
    has_effects: bool  # random ones, which also vary given the rest

    def draws(self, problem: Problem, count: int, rng: np.random.Generator) -> Values:
        points = self.point + rng.standard_normal((count, self.root.shape[1])) @ self.root.T
        if self.has_effects:
            integrated = Integrated(problem.density, problem.random_effects(), self.point)
            points += integrated.conditional_draws(self.point[integrated.is_outer], count, rng)
        return problem.values_at(points)


def uncertainty_of(problem: Problem, params: Params, log_likelihood: float) -> Uncertainty | None:
    """By the delta method. None if there are no unknowns, or the data are no longer those that were fitted."""
    density = problem.density
    if not density.dimension:
        return None
    # Compiling takes longer than a few dozen runs in Python.
    is_compiled = vars(density).get("compiled") or density.dimension > 30
    whole = density.locate(problem.to_sites(params))[0]
    evaluate = Integrated(density, problem.random_effects(), whole, is_compiled=bool(is_compiled))
    point, is_real = whole[evaluate.is_outer], density.of_kind("real")[evaluate.is_outer]
    if not len(point) or not np.isclose(evaluate.log_likelihood(point), log_likelihood, 1e-6, 1e-4):
        return None
    widths = np.linalg.norm(covariance_root(evaluate, point, np.where(is_real, np.abs(point) + 1e-6, 1.0)), axis=1)
    widths = np.minimum(widths, 30 * _own_widths(evaluate, point, widths))
    steps = 1e-3 * np.where(is_real, widths, np.minimum(widths, 1.0))
    steps = (point + steps) - point

    def slopes(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        each = [function(point + step) - function(point - step) for step in np.diag(steps)]
        return np.array(each) / np.where(steps > 0, steps, np.inf)[:, None] / 2

    def flat(x: np.ndarray) -> np.ndarray:
        values = problem.values_at(x[None])
        return np.concatenate([np.ravel(values[name]) for name in params], dtype=float)

    gradients, curvature = slopes(lambda x: flat(evaluate.whole(x))), np.nan_to_num(-slopes(lambda x: evaluate(x)[1]))
    # A fixed entry beside free ones has a coordinate too, which moves nothing.
    moves, on_boundary = gradients.any(1), ~is_real & (np.abs(curvature.diagonal()) <= _FLAT)
    root, open_directions = _settled(evaluate, point, (curvature + curvature.T) / 2, moves & ~on_boundary)
    errors, sizes = np.linalg.norm(gradients.T @ root, axis=1), np.abs(flat(whole))
    if has_effects := len(point) < len(whole):
        errors = np.hypot(errors, flat(whole + evaluate.conditional_deviations(point)) - flat(whole))
        root = slopes(evaluate.whole).T @ root
    is_open = np.linalg.norm(gradients.T @ open_directions, axis=1) > 0.03 * errors
    is_valid = (errors > 1e-14 * sizes) & (np.abs(gradients[on_boundary]).sum(0) <= 0.01 * sizes) & ~is_open
    is_valid &= (errors > 1e-9 * sizes) | gradients[is_real].any(0)

    def by_site(flat: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(flat, np.cumsum([np.size(value) for value in params.values()])[:-1])
        return {name: part.reshape(np.shape(value)) for (name, value), part in zip(params.items(), parts)}

    return Uncertainty(whole, root, by_site(np.where(is_valid, errors, np.nan)), by_site(is_open), has_effects)


def _own_widths(evaluate: Evaluator, point: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Each coordinate's standard error given the others. An open direction makes the joint ones useless as steps."""
    return curvatures(evaluate, point, 1e-2 * widths)[1]


def _settled(
    evaluate: Evaluator, point: np.ndarray, curvature: np.ndarray, is_used: np.ndarray
) -> tuple[np.ndarray, ...]:
    """A root of the covariance over the directions in which the objective falls both ways; and the other directions.

    Curvature alone cannot tell a coefficient that runs away from one in large units, so weak directions are tried.
    """
    top, diagonal = checked(evaluate, point)[0], curvature.diagonal()

    def falls(step: np.ndarray) -> bool:
        return max(checked(evaluate, point + sign * step)[0] for sign in (-1, 1)) < top - _LEAST_FALL

    axes = np.diag(np.where(diagonal > 1e-200, diagonal, 1.0) ** -0.5)
    is_firm = np.array([used and size > 1e-200 and falls(axis) for used, size, axis in zip(is_used, diagonal, axes)])
    sizes, directions = np.linalg.eigh(axes[is_firm] @ curvature @ axes[is_firm].T)
    directions = axes[is_firm].T @ directions
    steps = directions / np.sqrt(np.maximum(sizes, 1e-300))
    is_settled = np.array([size > _WEAK or (size > 1e-10 and falls(step)) for size, step in zip(sizes, steps.T)], bool)
    return steps[:, is_settled], np.concatenate([directions[:, ~is_settled], axes[is_used & ~is_firm].T], 1)
