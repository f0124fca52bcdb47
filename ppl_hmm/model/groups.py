"""Which members of groups share sequences, and so must have their random effects worked out together."""

import numpy as np
import scipy

from ppl_hmm.model.layout import Layout


def tied_together(layout: Layout, groups: list[np.ndarray], places: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The places of the effects of each set of members, as a row padded with -1; and each sequence's set, or -1.

    For each grouping, `groups` hold every step's member, or every sequence's, or -1 for none; and `places`
    (members, effects) say where that member's effects lie.
    """
    edges, owners, nodes = [], [], (count := layout.steps.count)
    if not groups:
        return np.zeros((1, 0), np.int64), np.zeros(count, np.int64)
    for members, own in zip(groups, places):
        sequences = layout.steps.positions()[0] if len(members) == len(layout.steps.values) else np.arange(count)
        edges.append(np.array([sequences, nodes + members])[:, members >= 0])
        owners.append(nodes + np.arange(len(own)).repeat(own.shape[1]))
        nodes += len(own)
    graph = scipy.sparse.coo_array((np.ones((pairs := np.hstack(edges)).shape[1]), tuple(pairs)), (nodes, nodes))
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    used, sets, sizes = np.unique(components[np.concatenate(owners)], return_inverse=True, return_counts=True)
    found = np.full((len(sizes), sizes.max()), -1)
    found[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(places, None)[np.argsort(sets, stable=True)]
    return found, np.where(np.isin(components[:count], used), np.searchsorted(used, components[:count]), -1)
