"""Whether a model gives an observation a density or a probability.

A density changes with the units and a probability does not, so the one cannot be ranked against the other.
"""

from collections.abc import Collection
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine

from ppl_hmm.chain.declaration import Declaration
from ppl_hmm.chain.fixing import Fixed
from ppl_hmm.chain.running import base_of, isolated, support_of
from ppl_hmm.data.sequences import Data
from ppl_hmm.model.hmm import Params
from ppl_hmm.queries.binding import Model, bind_each
from ppl_hmm.queries.bound import Bound
from ppl_hmm.workflow.emissions import columns_of, emission_of, is_discrete, numbers_of, part_at
from ppl_hmm.workflow.loops import loop_of


class Measure(NamedTuple):
    densities: np.ndarray  # (points, columns): whether each entry is given one
    probabilities: np.ndarray  # likewise. A missing entry has neither
    columns: list[str] | None  # an HMM's, in the data's order. A program's are its own affair


def measure_of(model: Model, data: Data, values: Params, points: np.ndarray) -> Measure:
    """At these steps."""
    bound = next(bind_each(model, data, values, None))
    if (loop := loop_of(bound)) is not None:
        are_discrete = np.tile(_are_discrete(model, data, values, loop.sites), (len(points), 1))
        return Measure(~are_discrete, are_discrete, None)
    numbers = numbers_of(bound)[points].reshape(len(points), -1)
    places = range(numbers.shape[1])
    is_atom = (numbers == 0) & [_has_mass_at_zero(bound, place) for place in places]
    is_atom |= [is_discrete(bound, place) for place in places]
    densities, probabilities = ~is_atom & ~np.isnan(numbers), is_atom & ~np.isnan(numbers)
    if emission_of(bound) is None:
        return Measure(densities, probabilities, None)
    own, given = (list(map(str, names or places)) for names in (columns_of(bound), bound.steps.columns))
    order = np.argsort([given.index(name) for name in own]) if set(own) <= set(given) else np.array(places)
    return Measure(densities[:, order], probabilities[:, order], [own[place] for place in order])


def _has_mass_at_zero(bound: Bound, column: int) -> bool:
    if isinstance(bound.origin, Declaration):
        return isinstance(base_of(bound.origin.emission), dist.ZeroInflatedDistribution)
    return "zero_mass" in part_at(emission_of(bound), column).arguments(("state",))


def _are_discrete(program: Model, data: Data, values: Params, sites: Collection[str]) -> np.ndarray:
    """The kinds, one or both, among a loop's observed sites."""
    with isolated(0), torch.no_grad():
        nodes = poutine.trace(Fixed(program, values)).get_trace(data).nodes
    return np.unique([support_of(nodes[name]["fn"]).is_discrete for name in sites if name in nodes]).astype(bool)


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
