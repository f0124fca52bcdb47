"""The graph along which messages travel: the factor graph itself, or a tree of its clusters."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from ppl_hmm.data.steps import offsets_of
from ppl_hmm.graphs import passing
from ppl_hmm.graphs.clustering import Clusters, Scope
from ppl_hmm.graphs.named_tables import Tables
from ppl_hmm.graphs.passing import Mail, Wiring


@dataclass(frozen=True)
class Network:
    """Nodes are numbered variables first, then factors, then clusters."""

    tables: Tables
    names: list[str]
    scopes: list[Scope]
    edges: list[tuple[int, int]]
    separators: list[Scope]
    wiring: Wiring

    def kind(self, node: int) -> str:
        beyond_variables = node - len(self.tables.states)
        return (
            "variable" if beyond_variables < 0 else "factor" if beyond_variables < len(self.tables.names) else "cluster"
        )

    def is_forest(self) -> bool:
        _, upward = passing.walk(self.wiring, 0)
        return bool((upward >= 0).sum() == len(self.edges))


def connect(tables: Tables, clusters: Clusters | None = None) -> Network:
    """Join each factor to its variables, or hang both on a tree of `clusters` made for `node_scopes`."""
    variables = list(tables.states)
    names, scopes = variables + tables.names, node_scopes(tables)
    factors = range(len(variables), len(names))
    if clusters is None:
        edges = [(variable, factor) for factor in factors for variable in scopes[factor]]
        separators = [scopes[variable] for variable, _ in edges]
    else:
        first = len(names)
        edges = [
            (node, scope[0] if node in factors and len(scope) == 1 else first + home)
            for node, (scope, home) in enumerate(zip(scopes, clusters.homes))
            if scope
        ]
        edges += [(first + parent, first + child) for parent, child in clusters.edges]
        names += ["{" + ", ".join([str(variables[variable]) for variable in scope]) + "}" for scope in clusters.scopes]
        scopes += clusters.scopes
        separators = [tuple([shared for shared in scopes[a] if shared in scopes[b]]) for a, b in edges]

    sizes = [len(states) for states in tables.states.values()]
    sources = _flatten(edges)
    lengths = np.array([math.prod([sizes[variable] for variable in scope]) for scope in separators], np.int64)
    wiring = Wiring(
        sizes=np.array(sizes, np.int64),
        scope_start=offsets_of([len(scope) for scope in scopes]),
        scopes=_flatten(scopes),
        separator_start=offsets_of([len(scope) for scope in separators]),
        separators=_flatten(separators),
        port_start=offsets_of(np.bincount(sources, minlength=len(names))),
        ports=sources.argsort(kind="stable"),
        sources=sources,
        message_start=offsets_of(lengths.repeat(2)),
        table_start=tables.start[(np.arange(len(names) + 1) - factors.start).clip(0, len(factors))],
        tables=tables.log_values,
    )
    return Network(tables, names, scopes, edges, separators, wiring)


def node_scopes(tables: Tables) -> list[Scope]:
    """Return the scope of each variable, which is itself, and then of each factor."""
    return [*((variable,) for variable in range(len(tables.states))), *tables.scopes]


class Loopy(NamedTuple):
    """The settings of loopy belief propagation."""

    damping: float
    max_iter: int
    tol: float


@dataclass(frozen=True)
class Propagation:
    """The messages of one run, and the schedule that made them."""

    network: Network
    mail: Mail
    order: np.ndarray  # the nodes, breadth first from the root
    upward: np.ndarray  # each node's port to its parent; -1 at a root
    exact: bool
    converged: bool
    iterations: int

    def log_beliefs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the unnormalised log beliefs of the first `count` nodes as flat rows, and where each row starts."""
        wiring = self.network.wiring
        start = offsets_of(np.append(wiring.sizes, np.diff(self.network.tables.start))[:count])
        return passing.beliefs(wiring, self.mail, start), start

    def log_total(self) -> float:
        """Return the log of the sum over all assignments: exact on a tree, else the Bethe approximation.

        After max-product it says only whether that sum is zero.
        """
        network, wiring, mail = self.network, self.network.wiring, self.mail
        if self.exact:
            roots = np.flatnonzero(self.upward < 0)
            at_roots = [np.logaddexp.reduce(passing.belief(wiring, mail, root)) for root in roots]
            replies = np.flatnonzero(self.upward[wiring.sources] < 0) ^ 1
            return float(sum(at_roots) + mail.offsets[replies].sum())
        log_probs, start = self.log_beliefs(len(network.names))
        at_nodes = np.logaddexp.reduceat(log_probs, start[:-1]).sum()
        lengths = np.diff(wiring.message_start)
        forth = (np.arange(len(lengths)) % 2 == 0).repeat(lengths)
        at_edges = np.logaddexp.reduceat(mail.values[forth] + mail.values[~forth], offsets_of(lengths[::2])[:-1]).sum()
        return -math.inf if min(at_nodes, at_edges) == -math.inf else float(at_nodes - at_edges)


def propagate(network: Network, root: int, maximise: bool, loopy: Loopy | None) -> Propagation:
    """Pass messages: once in and out on a forest, or with `loopy` round and round until they settle."""
    wiring = network.wiring
    mail = Mail(np.zeros(wiring.message_start[-1]), np.zeros(len(wiring.sources)))
    order, upward = passing.walk(wiring, root)
    if loopy is None:
        passing.sweep_tree(wiring, mail, order, upward, maximise)
        return Propagation(network, mail, order, upward, exact=True, converged=True, iterations=1)
    # Sweeping in and out by turns carries news across the whole graph in both directions.
    directions, iterations, change = (order[::-1].copy(), order), 0, math.inf
    while change > loopy.tol and iterations < loopy.max_iter:
        change = passing.sweep_loops(wiring, mail, directions[iterations % 2], maximise, loopy.damping)
        iterations += 1
    return Propagation(network, mail, order, upward, exact=False, converged=change <= loopy.tol, iterations=iterations)


def _flatten(rows: list[Scope] | list[tuple[int, int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64)
