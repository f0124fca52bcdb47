"""Whether a model gives an observation a density or a probability.

A density changes with the units and a probability does not, so the one cannot be ranked against the other.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.engine.bound import BoundModel


class Measure(NamedTuple):
    densities: np.ndarray  # (points, columns): whether each entry is given one
    probabilities: np.ndarray  # likewise. A missing entry has neither
    columns: list[str] | None  # an HMM's, in the data's order. A program's are its own affair


def measure_of(bound: BoundModel, points: np.ndarray) -> Measure:
    """At these steps."""
    probabilities, densities = (each[points] for each in bound.atoms())
    places = range(densities.shape[1])
    if len(places) > 1 and not bound.knows_columns:
        return Measure(densities, probabilities, None)
    own, given = (list(map(str, names or places)) for names in (bound.column_names, bound.steps.columns))
    order = (
        np.argsort([given.index(name) for name in own])
        if set(own) <= set(given) and len(own) == len(places)
        else np.array(places)
    )
    return Measure(densities[:, order], probabilities[:, order], [own[place] for place in order])


def check_same_measure(measures: dict[Any, Measure]) -> None:
    """Of models by name, at the same points."""
    for (name, one), (other_name, other) in combinations(measures.items(), 2):
        if one.columns and other.columns and len(one.columns) == len(other.columns):
            more, fewer = one.densities & other.probabilities, one.probabilities & other.densities
        else:  # only whole steps can be matched
            leans = [each.densities.any(1).astype(int) - each.probabilities.any(1) for each in (one, other)]
            more, fewer = (leans[0] > leans[1])[:, None], (leans[0] < leans[1])[:, None]
        if more.any() or fewer.any():
            entries, names = (more, (name, other_name)) if more.any() else (fewer, (other_name, name))
            column = f" of the column {(one.columns or [])[entries.any(0).argmax()]!r}" if entries.shape[1] > 1 else ""
            raise ValueError(
                f"models: at {entries.any(1).sum():,} steps{column}, {names[0]!r} gives a density and {names[1]!r} a "
                "probability, and the one cannot be ranked against the other. Compare models of counts only with each "
                "other, and likewise densities, and densities that are ZeroInflated. A distribution of your own says "
                "which it is by its support."
            )
