"""Normal priors on a regression's coefficients, in the coordinates of an orthonormal design."""

import math
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.model.default_priors import OrthogonalNormal
from ppl_hmm.model.priors import argument, is_exactly
from ppl_hmm.model.scales import Basis


class NormalPrior(NamedTuple):
    """For each row of coefficients, `root` @ (row - `mean`) / `scales` is standard."""

    mean: np.ndarray  # (..., terms)
    root: np.ndarray  # (terms, terms)
    scales: np.ndarray  # (..., terms)
    log_constants: np.ndarray  # (..., terms): they sum to that of the density of the formula's own coefficients


def is_independent_normal(prior: Any) -> bool:
    return is_exactly(prior, "Normal") or type(prior) is OrthogonalNormal


def normal_prior(prior: Any, shape: tuple[int, ...], basis: Basis) -> NormalPrior:
    """`shape` is the site's. It ends in the terms, unless the basis has only one."""
    terms = len(basis.root)
    root = as_numpy(prior.root) if type(prior) is OrthogonalNormal else np.eye(terms)
    mean = argument(prior, "loc", shape).reshape(-1, terms) @ Basis(root).inverse.T @ basis.root.T
    scales = argument(prior, "scale", shape)
    log_constants = np.log(np.abs(root.diagonal()) / scales) - math.log(2 * math.pi) / 2
    return NormalPrior(mean.reshape(shape), root @ basis.inverse, scales, log_constants)
