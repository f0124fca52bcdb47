"""A stream's new members. It keeps no data, so it follows their effects as weighted draws (Liu and West, 2001)."""

import numpy as np
from scipy.special import softmax

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.engine.newcomers import normal_points
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.groups import grouped_sites
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.tables import draws_at

_PARTICLES = 4096


def meets_newcomers(model: Structure, covariates: Covariates) -> bool:
    return any(
        not set(covariates.members(group)[1]) <= set(model.codings[name][number]["groups"])
        for name, number, _ in grouped_sites(model).values()
        if covariates.column(group := model.formulas[name][number].group) is not None
    )


def are_uneven(log_weights: np.ndarray) -> bool:
    return _worth(log_weights) < len(log_weights) / 8


def _worth(log_weights: np.ndarray) -> float:
    """How many equal ones would tell as much."""
    return 1 / np.square(softmax(log_weights)).sum()


def resampled(
    learned: Structure, model: Structure, values: Values, log_weights: np.ndarray, rng: np.random.Generator
) -> tuple[Values, np.ndarray]:
    """Values that count equally, and the draw that each comes from. `model` has members that `learned` lacks.

    The effects that were being followed are stirred, with their mean and covariance kept. Any others are drawn.
    """
    count = _PARTICLES if len(log_weights) < _PARTICLES / 2 else len(log_weights)
    ancestors = np.searchsorted(softmax(log_weights).cumsum()[:-1], (np.arange(count) + 0.5) / count)
    values, sites = draws_at(values, ancestors), grouped_sites(model)
    added = [
        np.zeros((count, model.shapes[site][0] - values[site].shape[1], *model.shapes[site][1:])) for site in sites
    ]
    drawn = rng.permutation(normal_points(count, sum(own[0].size for own in added)))
    for site, own in zip(sites, _like(added, drawn)):
        values[site] = np.concatenate([np.broadcast_to(values[site], (count, *values[site].shape[1:])), own], 1)
    followed = [values[s][:, learned.shapes[s][0] : model.shapes[s][0] - own.shape[1]] for s, own in zip(sites, added)]
    if (flat := np.hstack([own.reshape(count, -1) for own in followed])).size:
        _, widths, axes = np.linalg.svd(apart := flat - flat.mean(0), full_matrices=False)
        noise = rng.permutation(normal_points(count, len(widths))) * widths @ axes
        gap = min(_worth(log_weights) ** (-1 / len(widths)), 0.5)  # between particles. Any wider would blur two peaks
        for own, step in zip(followed, _like(followed, (np.sqrt(1 - gap**2) - 1) * apart + gap * noise / count**0.5)):
            own += step
    return values, ancestors


def _like(arrays: list[np.ndarray], columns: np.ndarray) -> list[np.ndarray]:
    parts = np.split(columns, np.cumsum([array[0].size for array in arrays])[:-1], 1)
    return [part.reshape(array.shape) for part, array in zip(parts, arrays)]
