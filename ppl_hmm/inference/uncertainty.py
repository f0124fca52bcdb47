"""The uncertainty of a point estimate, from the curvature of its objective."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.lbfgs import Evaluator, checked, covariance_root, curvatures
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.random_effects import Integrated, effect_sites
from ppl_hmm.inference.unconstrained import moved_by
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Params

_FLAT = 1e-2  # a curvature in log or logit coordinates, below which a value is taken to lie on its boundary
_WEAK = 1e-2  # an eigenvalue of the curvature, scaled to a unit diagonal, below which its direction is tried
_LEAST_FALL = 0.05  # of the objective over one standard error. A parabola falls by 0.5


class Uncertainty(NamedTuple):
    """A Gaussian about the estimate, over the directions that the data settle."""

    root: Any  # sparse (entries of `params` end to end, directions): their covariance is root @ root.T
    errors: Values  # in the shapes of `params`. NaN is fixed, on its boundary or open
    is_open: Values  # which entries run away, or are left open by the data
    in_coordinates: tuple[np.ndarray, np.ndarray] | None = None  # the density's point and root, unless it was stored

    def conditional_variances(self, model: HMM, params: Params) -> Values:
        """Of the effects given the rest, whose directions come last."""
        count = sum(np.size(params[name]) for name in effect_sites(model))
        return by_site(self.root[:, -count:].power(2).sum(1), params) if count else {}

    def draws(self, problem: Problem, params: Params, count: int, rng: np.random.Generator) -> Values:
        """An HMM's need no data. Only a run of a program tells what its sites may be."""
        check_size("The draws of the fit", (3, count, self.root.shape[0]))
        noise = rng.standard_normal((count, self.root.shape[1]))
        if isinstance(model := problem.resolved, HMM):
            return moved_by(by_site((self.root @ noise.T).T, params), model, params)
        assert self.in_coordinates is not None
        point, root = self.in_coordinates
        return {name: own for name, own in problem.values_at(point + noise @ root.T).items() if len(own) == count}


def by_site(entries: np.ndarray, params: Params) -> Values:
    """Entries that lie end to end along the last axis, in the shapes of `params`."""
    parts = np.split(entries, np.cumsum([np.size(value) for value in params.values()])[:-1], -1)
    return {name: part.reshape(entries.shape[:-1] + np.shape(params[name])) for name, part in zip(params, parts)}


def end_to_end(values: Values, params: Params) -> np.ndarray:
    return np.concatenate([np.ravel(values[name]) for name in params])


def uncertainty_of(problem: Problem, params: Params, log_likelihood: float) -> Uncertainty | None:
    """By the delta method. None if there are no unknowns, or the data are no longer those that were fitted."""
    if has_hdp(problem.resolved) or not (density := problem.density).dimension:  # its unused states have no mode
        return None
    # Compiling takes longer than a few dozen runs in Python.
    is_compiled = vars(density).get("compiled") or density.dimension > 30
    whole = density.locate(problem.to_sites(params))[0]
    evaluate = Integrated(density, problem.random_effects(), whole, is_compiled=bool(is_compiled))
    point, is_real = whole[evaluate.is_outer], density.of_kind("real")[evaluate.is_outer]
    if not len(point) or not np.isclose(evaluate.log_likelihood(point), log_likelihood, 1e-6, 1e-4):
        return None
    check_size("The curvature behind the standard errors", (8, len(point), len(point)))
    widths = np.linalg.norm(covariance_root(evaluate, point, np.where(is_real, np.abs(point) + 1e-6, 1.0)), axis=1)
    widths = np.minimum(widths, 30 * _own_widths(evaluate, point, widths))
    steps = 1e-3 * np.where(is_real, widths, np.minimum(widths, 1.0))
    steps = (point + steps) - point

    def slopes(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        each = [function(point + step) - function(point - step) for step in np.diag(steps)]
        return np.array(each) / np.where(steps > 0, steps, np.inf)[:, None] / 2

    def flat(x: np.ndarray) -> np.ndarray:
        return end_to_end(problem.values_at(x[None]), params).astype(float)

    gradients, curvature = slopes(lambda x: flat(evaluate.whole(x))), np.nan_to_num(-slopes(lambda x: evaluate(x)[1]))
    # A fixed entry beside free ones has a coordinate too, which moves nothing.
    moves, on_boundary = gradients.any(1), ~is_real & (np.abs(curvature.diagonal()) <= _FLAT)
    is_used, is_scale = moves & ~on_boundary, _of_scales(problem)[evaluate.is_outer]
    root, open_directions = _settled(evaluate, point, (curvature + curvature.T) / 2, is_used, is_scale)
    open_directions = np.column_stack([open_directions, *_runaways(problem, evaluate, point)])
    spread, sizes = scipy.sparse.csr_array(gradients.T @ root), np.abs(flat(whole))
    is_effect = np.zeros(len(sizes), bool)
    if len(point) < len(whole):  # random effects also vary given the rest, even if their scale is on its boundary
        given = _conditional_spread(problem, evaluate, point, params)
        spread, is_effect = scipy.sparse.hstack([spread, given], "csr"), np.diff(given.indptr) > 0
    errors = np.sqrt(spread.multiply(spread).sum(1))
    is_open = np.linalg.norm(gradients.T @ open_directions, axis=1) > 0.03 * errors
    is_valid = (errors > 1e-14 * sizes) & (np.abs(gradients[on_boundary]).sum(0) <= 0.01 * sizes) & ~is_open
    is_valid = is_valid & ((errors > 1e-9 * sizes) | gradients[is_real].any(0)) | (is_effect & ~is_open)
    spread = scipy.sparse.diags_array((is_valid | is_open) * 1.0) @ spread  # what is on its boundary stays there
    errors = np.where(is_valid, errors, np.nan)
    return Uncertainty(spread.sorted_indices(), by_site(errors, params), by_site(is_open, params), (whole, root))


def _conditional_spread(problem: Problem, integrated: Integrated, point: np.ndarray, params: Params) -> Any:
    """A root (entries, effects) of the effects' covariance given the rest. Their entries are their coordinates."""
    places = by_site(np.arange(count := sum(map(np.size, params.values()))), params)
    entries = np.zeros(problem.density.dimension, np.int64)
    for name, unknown in problem.density.unknowns.items():
        if not integrated.is_outer[unknown.place].all():
            entries[unknown.place] = places[name if name in places else name.removesuffix("_free")].ravel()
    root = integrated.conditional_root(point).tocoo()
    return scipy.sparse.csr_array((root.data, (entries[root.row], root.col)), (count, root.shape[1]))


def _of_scales(problem: Problem) -> np.ndarray:
    """Which coordinates are the scales of random effects or splines."""
    found, model = np.zeros(problem.density.dimension, bool), problem.resolved
    scales = {scale for _, _, scale in effect_sites(model).values()} if isinstance(model, HMM) else set()
    for name, unknown in problem.density.unknowns.items():
        found[unknown.place] = name.removesuffix("_free") in scales
    return found


def _runaways(problem: Problem, evaluate: Integrated, point: np.ndarray) -> Iterator[np.ndarray]:
    """A long step for each predictor whose coefficients cannot be dropped, yet can be doubled at no cost.

    Where a covariate separates the data, they run away along a ray whose walls are too close to measure it.
    """
    top = checked(evaluate, point)[0]
    for name, unknown in problem.density.unknowns.items():
        if not (name.endswith("_coef") and unknown.kind == "real" and unknown.free_shape):
            continue
        for row in np.arange(unknown.place.start, unknown.place.stop).reshape(-1, unknown.free_shape[-1]):
            ray = point * np.isin(np.flatnonzero(evaluate.is_outer), row)
            if checked(evaluate, point + ray)[0] > top - _LEAST_FALL and checked(evaluate, point - ray)[0] < top - 5:
                yield 100 * ray


def _own_widths(evaluate: Evaluator, point: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Each coordinate's standard error given the others. An open direction makes the joint ones useless as steps."""
    return curvatures(evaluate, point, 1e-2 * widths)[1]


def _settled(
    evaluate: Evaluator, point: np.ndarray, curvature: np.ndarray, is_used: np.ndarray, is_scale: np.ndarray
) -> tuple[np.ndarray, ...]:
    """A root of the covariance over the directions in which the objective falls both ways; and the other directions.

    Curvature alone cannot tell a coefficient that runs away from one in large units, so weak directions are tried.
    An effect's scale that the data do not tell from zero is in neither: it is as good as on its boundary.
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
    loose = axes[is_used & ~is_firm & ~is_scale].T
    return steps[:, is_settled], np.concatenate([directions[:, ~is_settled], loose], 1)
