"""Varied starting values for a structured HMM. Each state is fitted to some steps, chosen in one of several ways."""

import numpy as np

from ppl_hmm.inference.starts import _clusters, _windows
from ppl_hmm.model.defaults import guesses
from ppl_hmm.model.layout import Layout
from ppl_hmm.model.part import Values
from ppl_hmm.model.structured import StructuredHMM

_STAYS = (0.8, 0.9, 0.5, 0.95, 0.0, 0.9, 0.7, 0.8)  # the extra chance of staying, for each kind of start


def state_weights(states: int, layout: Layout, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Some steps, and their weights (count, K, steps) in each state: by value, residual, spread or time."""
    rows, steps = np.flatnonzero(layout.is_seen), layout.steps
    if not len(rows):
        raise ValueError("data: every step is missing, so there is nothing to learn from.")
    rows = rows if len(rows) <= 512 else np.sort(rng.choice(rows, 512, replace=False))
    points = layout.numbers[rows].reshape(len(rows), -1)
    points = np.nan_to_num(points - np.nansum(points, 0) / np.maximum((points == points).sum(0), 1))
    residuals = points
    if layout.emitting:
        matrix = np.concatenate([designs[0].matrix[rows] for designs in layout.emitting.values()], 1)
        residuals = points - matrix @ np.linalg.lstsq(matrix, points)[0]
    sequence = np.searchsorted(steps.offsets, rows, "right") - 1
    progress = (rows - steps.offsets[sequence]) / steps.lengths[sequence]
    weights = np.empty((count, states, len(rows)))
    for start in range(count):
        match start % 8:
            case 1:
                weights[start] = _windows(len(rows), states, rng)
            case 3:
                weights[start] = (
                    np.searchsorted(np.sort(rng.random(states - 1)), progress) == np.arange(states)[:, None]
                )
            case kind:
                chosen = {2: residuals, 5: np.abs(residuals), 7: residuals}.get(kind, points)
                weights[start] = _clusters(chosen, states, kind, rng)
    if layout.labels is not None:
        labels = layout.labels[rows]
        weights = np.where(labels < 0, weights, 1e3 * (labels == np.arange(states)[:, None]))
    return rows, weights + 1e-3


def varied_moves(states: int, count: int, rng: np.random.Generator) -> np.ndarray:
    stays = np.resize(_STAYS, count)[:, None, None]
    return stays * np.eye(states) + (1 - stays) * rng.dirichlet(np.full(states, 4.0), (count, states))


def varied_starts(model: StructuredHMM, layout: Layout, count: int, rng: np.random.Generator) -> list[Values]:
    """By site. Those that no guess tells of are left out."""
    states = len(model.states)
    rows, weights = state_weights(states, layout, count, rng)
    stays = np.exp(rng.uniform(0.7, 2.7, (count, 1)) + rng.normal(0, 0.3, (count, states)))
    found = guesses(model, layout, rows, weights, stays, rng)
    found |= {"pi": np.ones((count, states)), "A": varied_moves(states, count, rng)}
    sites: Values = {}
    for name, link in model.links.items():
        sites |= link.start(found[name], layout.designs.get(name)) if name in found else {}
    sites = {name: model.parameters[name].keep_fixed(value) for name, value in sites.items()}
    return [{name: np.asarray(value[start]) for name, value in sites.items()} for start in range(count)]
