"""The members of a model's groups: those that are new to it, and those that share sequences."""

import numpy as np
import scipy

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.terms import Coding
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.structure import Structure


def grouped_sites(model: Structure) -> dict[str, tuple[str, int, str]]:
    """The sites of random effects, each with its argument, its block of the formula and its scale's site."""
    return {
        site: (name, number, scale)
        for name, blocks in model.formulas.items()
        for number, (site, scale) in model.links[name].effects().items()
        if blocks[number].group
    }


def with_codings[Model: Structure](model: Model, codings: dict[str, list[Coding]]) -> Model:
    """Where the effects of the members that it knew are fixed, those of any new ones are unknown."""
    recoded, sites = model._with(codings=codings), {}
    for site, (name, number, _) in grouped_sites(model).items() if model.codings else ():
        added = len(codings[name][number]["groups"]) - len(model.codings[name][number]["groups"])
        if added > 0 and (known := model.parameters[site].values) is not None:
            values = np.concatenate([known, np.full((added, *known.shape[1:]), np.nan)])
            values.flags.writeable = False
            sites[site] = model.links[name].sites()[site]._replace(values=values)
    return (recoded.holding(sites) if sites else recoded)._checked()


def with_typical_newcomers(model: Structure, params: Params) -> Params:
    """With effects of zero for the members that the model has gained since these values were learned."""
    for site in grouped_sites(model).keys() & params.keys() if params.coords else ():
        added = max(model.shapes[site][0] - len(params[site]), 0)
        params = params | {site: np.concatenate([params[site], np.zeros((added, *np.shape(params[site])[1:]))])}
    return params


def tied_together(steps: Steps, groups: list[np.ndarray], places: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The places of the effects of each set of members, as a row padded with -1; and each sequence's set, or -1.

    For each grouping, `groups` hold every step's member, or every sequence's, or -1 for none; and `places`
    (members, effects) say where that member's effects lie.
    """
    edges, owners, nodes = [], [], (count := steps.count)
    if not groups:
        return np.zeros((1, 0), np.int64), np.zeros(count, np.int64)
    for members, own in zip(groups, places):
        sequences = steps.positions()[0] if len(members) == len(steps.values) else np.arange(count)
        edges.append(np.array([sequences, nodes + members])[:, members >= 0])
        owners.append(nodes + np.arange(len(own)).repeat(own.shape[1]))
        nodes += len(own)
    graph = scipy.sparse.coo_array((np.ones((pairs := np.hstack(edges)).shape[1]), tuple(pairs)), (nodes, nodes))
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    used, sets, sizes = np.unique(components[np.concatenate(owners)], return_inverse=True, return_counts=True)
    found = np.full((len(sizes), sizes.max()), -1)
    found[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(places, None)[np.argsort(sets, stable=True)]
    return found, np.where(np.isin(components[:count], used), np.searchsorted(used, components[:count]), -1)
