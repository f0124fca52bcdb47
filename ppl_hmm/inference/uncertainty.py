"""Standard errors of a point estimate, from the curvature of its objective."""

from collections.abc import Callable

import numpy as np

from ppl_hmm.inference.general.ascent import covariance_root
from ppl_hmm.inference.subject import Subject
from ppl_hmm.model.family import Values
from ppl_hmm.model.hmm import Params

_FLAT = 1e-2  # a curvature in log or logit coordinates, below which a value is taken to lie on its boundary
_SINGULAR = 1e-6  # an eigenvalue of the curvature, scaled to a unit diagonal


def standard_errors(subject: Subject, params: Params, log_likelihood: float) -> Values:
    """By the delta method, in the shapes of `params`. NaN marks a value that is fixed, or on its boundary.

    There are none at all unless the objective curves down in every other direction.
    """
    density = subject.density
    if not density.dimension:
        return {}
    # Compiling takes longer than a few dozen runs in Python.
    is_compiled = vars(density).get("compiled") or density.dimension > 100
    evaluate = density.new_evaluator() if is_compiled else density.evaluate_eagerly
    point = density.locate(subject.to_sites(params))[0]
    if not np.isclose(density.log_likelihood(point), log_likelihood, 1e-6, 1e-4):  # the data have been changed since
        return {}
    is_real = density.of_kind("real")
    widths = np.linalg.norm(covariance_root(evaluate, point, np.where(is_real, np.abs(point) + 1e-6, 1.0)), axis=1)
    steps = 1e-3 * np.where(is_real, widths, np.minimum(widths, 1.0))

    def slopes(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return (
            np.array([function(point + step) - function(point - step) for step in np.diag(steps)]) / steps[:, None] / 2
        )

    def flat(x: np.ndarray) -> np.ndarray:
        values = subject.from_sites(density.values(x))
        return np.concatenate([np.ravel(values[name]) for name in params], dtype=float)

    gradients, sizes_of = slopes(flat), np.abs(flat(point))
    curvature = -slopes(lambda x: evaluate(x)[1])
    # A fixed entry beside free ones has a coordinate too, which moves nothing.
    inside = (is_real | (np.abs(curvature.diagonal()) > _FLAT)) & gradients.any(1)
    curvature = ((curvature + curvature.T) / 2)[np.ix_(inside, inside)]
    if not inside.any() or not np.isfinite(curvature).all() or curvature.diagonal().min() <= 0:
        return {}
    scales = curvature.diagonal() ** -0.5
    sizes, directions = np.linalg.eigh(curvature * scales * scales[:, None])
    if sizes.min() < _SINGULAR:
        return {}
    errors = np.linalg.norm(gradients[inside].T * scales @ directions / np.sqrt(sizes), axis=1)
    is_valid = (errors > 1e-9 * sizes_of) & (np.abs(gradients[~inside]).sum(0) <= 0.01 * sizes_of)
    parts = np.split(np.where(is_valid, errors, np.nan), np.cumsum([np.size(value) for value in params.values()])[:-1])
    return {name: part.reshape(np.shape(value)) for (name, value), part in zip(params.items(), parts)}
