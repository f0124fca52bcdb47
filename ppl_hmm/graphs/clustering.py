"""Turn a graph with loops into a tree of clusters (a junction tree), by eliminating its variables one at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Scope = tuple[int, ...]
Neighbours = dict[int, set[int]]

MAX_COST = 20_000_000
# Beyond this the exact cost is of no use to anyone, and finding it would delay the error.
HOPELESS_COST = 10**15
# Minimum fill-in finds smaller clusters than minimum degree but takes cubic time, so it must be able to pay for itself.
MIN_FILL_FROM_COST = 50_000
MIN_FILL_UP_TO_VARIABLES = 1_000


class Clusters(NamedTuple):
    """A forest of clusters in which those that hold any one variable are connected."""

    scopes: list[Scope]
    edges: list[tuple[int, int]]
    homes: list[int]  # for each scope that was given, a cluster that holds all of it (-1 for an empty one)
    cost: float  # the number of entries in all the clusters' tables; infinite past HOPELESS_COST


def cluster(sizes: Sequence[int], scopes: Sequence[Scope]) -> Clusters:
    """Cluster the variables, which have `sizes` states each, so that every scope lies within one cluster.

    >>> square = cluster([2, 2, 2, 2], [(0, 1), (1, 2), (2, 3), (3, 0)])
    >>> square.scopes, square.cost
    ([(1, 2, 3), (0, 1, 3)], 16)
    """
    from networkx.algorithms.approximation.treewidth import MinDegreeHeuristic, min_fill_in_heuristic

    graph = _neighbours(len(sizes), scopes)
    best = _eliminate(graph, MinDegreeHeuristic(graph).best_node, sizes, scopes)
    if MIN_FILL_FROM_COST < best.cost < math.inf and len(sizes) <= MIN_FILL_UP_TO_VARIABLES:
        other = _eliminate(_neighbours(len(sizes), scopes), min_fill_in_heuristic, sizes, scopes)
        best = min(best, other, key=lambda clusters: clusters.cost)
    return best


def _neighbours(count: int, scopes: Sequence[Scope]) -> Neighbours:
    graph: Neighbours = {variable: set() for variable in range(count)}
    for scope in scopes:
        for variable in scope:
            graph[variable].update(scope)
    for variable, others in graph.items():
        others.discard(variable)
    return graph


def _eliminate(
    graph: Neighbours, choose: Callable[[Neighbours], int | None], sizes: Sequence[int], scopes: Sequence[Scope]
) -> Clusters:
    steps: Neighbours = {}
    while graph:
        variable = choose(graph)
        if variable is None:  # what is left is fully connected, so any order is as good
            rest = list(graph)
            steps |= {variable: set(rest[rank + 1 :]) for rank, variable in enumerate(rest)}
            break
        steps[variable] = others = graph.pop(variable)
        if math.prod(sizes[other] for other in others) > HOPELESS_COST:
            return Clusters([], [], [], math.inf)
        for other in others:
            graph[other] |= others
            graph[other] -= {other, variable}

    rank = {variable: rank for rank, variable in enumerate(steps)}
    members: list[set[int]] = []
    edges: list[tuple[int, int]] = []
    home: dict[int, int] = {}

    def home_of(variables: Scope | set[int]) -> int:
        # The first of them to be eliminated still had all the others as neighbours.
        return home[min(variables, key=rank.__getitem__)] if variables else -1

    for variable, others in reversed(steps.items()):
        parent = home_of(others)
        if others and others == members[parent]:
            members[parent].add(variable)
            home[variable] = parent
        else:
            home[variable] = len(members)
            members.append({variable, *others})
            if others:
                edges.append((parent, home[variable]))
    cost = sum(math.prod(sizes[variable] for variable in scope) for scope in members)
    homes = [home_of(scope) for scope in scopes]
    return Clusters(
        [tuple(sorted(scope)) for scope in members], edges, homes, cost if cost <= HOPELESS_COST else math.inf
    )
