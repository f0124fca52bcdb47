"""Draw a factor graph, or its tree of clusters, with the messages along its edges."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_hmm.graphs.network import Network

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_NODES = 120
MAX_ENTRIES_SHOWN = 6
INWARD, OUTWARD = "#0b62a4", "#b4500a"
BOXES = {
    "variable": {"boxstyle": "circle,pad=0.35", "facecolor": "white"},
    "factor": {"boxstyle": "square,pad=0.4", "facecolor": "#d9d9d9"},
    "cluster": {"boxstyle": "round,pad=0.5", "facecolor": "#fdf3c9"},
}
LONGEST_NAME_IN_A_CIRCLE = 7


def draw(
    network: Network,
    ax: "Axes | None",
    log_messages: Any = None,
    order: np.ndarray | None = None,
    shown: str = "both",
    title: str = "",
) -> "Axes":
    """Draw the network. A message is inward if its receiver comes first in `order`, whose first node is the root."""
    if len(network.names) > MAX_NODES:
        raise ValueError(
            f"A picture of {len(network.names):,} nodes could not be read; the limit is {MAX_NODES}. Draw a smaller "
            "model or fewer steps, or read the result's .messages."
        )
    places = _layout(network)
    if ax is None:
        import matplotlib.pyplot as plt

        inches = (np.ptp(places, axis=0) + 1.1) * (1.0 if log_messages is None else 1.55)
        _, ax = plt.subplots(figsize=np.maximum(np.add(inches, (0, 0.5)), (4.5, 2)), layout="constrained")
    ax.set_xlim(places[:, 0].min() - 0.55, places[:, 0].max() + 0.55)
    ax.set_ylim(places[:, 1].min() - 0.55, places[:, 1].max() + 0.55)
    ax.set_axis_off()

    for edge in network.edges:
        ax.plot(*places[list(edge)].T, color="#777777", linewidth=1, zorder=1)
    for node, name in enumerate(map(str, network.names)):
        box = {**BOXES[network.kind(node)], "linewidth": 2.5 if order is not None and node == order[0] else 1}
        if network.kind(node) == "variable" and len(name) > LONGEST_NAME_IN_A_CIRCLE:
            box["boxstyle"] = "round,pad=0.6,rounding_size=1.1"
        write(ax, places[node], name, fontsize=9, bbox=box, zorder=3)

    if log_messages is not None and order is not None:
        rank = order.argsort()
        for edge in network.edges:
            near, far = sorted(edge, key=rank.__getitem__)
            for sender, receiver, way, colour in ((far, near, "inward", INWARD), (near, far, "outward", OUTWARD)):
                if shown in (way, "both"):
                    text = _describe(log_messages[network.names[sender], network.names[receiver]])
                    _arrow(ax, places[sender], places[receiver], text, colour)
        for way, colour, x, align in (("inward", INWARD, 0, "left"), ("outward", OUTWARD, 1, "right")):
            if shown in (way, "both"):
                key = f"{'to' if way == 'inward' else 'from'} the root, {network.names[order[0]]}"
                write(ax, (x, 0), key, color=colour, fontsize=8, ha=align, va="bottom", transform=ax.transAxes)
    if title:
        ax.set_title(title, fontsize=10)
    return ax


def write(ax: "Axes", place: Any, text: str, **style: Any) -> None:
    # Names are the user's own: "$x$" is text, not a formula.
    ax.text(place[0], place[1], text, **{"ha": "center", "va": "center", "parse_math": False, "usetex": False, **style})


def _arrow(ax: "Axes", start: np.ndarray, end: np.ndarray, text: str, colour: str) -> None:
    """Draw a message on the left-hand side of its way, so that the two on an edge lie on opposite sides."""
    along = (end - start) / max(np.hypot(*(end - start)), 1e-9)
    left, middle = np.array([-along[1], along[0]]), (start + end) / 2
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": 1, "mutation_scale": 9, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", middle + 0.05 * left + 0.14 * along, middle + 0.05 * left - 0.14 * along, arrowprops=style)
    ha = "left" if left[0] > 0.4 else "right" if left[0] < -0.4 else "center"
    va = "bottom" if left[1] > 0.4 else "top" if left[1] < -0.4 else "center"
    write(ax, middle + 0.09 * left, text, color=colour, fontsize=7.5, ha=ha, va=va, zorder=4)


def _describe(log_message: np.ndarray) -> str:
    if log_message.ndim > 1 or log_message.size > MAX_ENTRIES_SHOWN:
        return "\N{MULTIPLICATION SIGN}".join(map(str, log_message.shape)) + "\ntable"
    return "\n".join(
        f"{math.exp(value):.4g}" if abs(value) < 700 or value == -math.inf else f"exp({value:.5g})"
        for value in log_message
    )


def _layout(network: Network) -> np.ndarray:
    """Return (nodes, 2) places, with neighbours about one unit apart and separate parts side by side."""
    import networkx as nx

    graph = nx.empty_graph(len(network.names))
    graph.add_edges_from(network.edges)
    places, right = np.zeros((len(graph), 2)), 0.0
    for nodes in map(sorted, nx.connected_components(graph)):
        part = graph.subgraph(nodes)
        # Edges that fan out downwards leave no room for labels, so a hub needs its neighbours all around it.
        degree = max(count for _, count in part.degree)
        is_slim = nx.is_tree(part) and degree <= 4 and all(network.kind(node) != "cluster" for node in nodes)
        found = _hang_from_spine(part, network) if is_slim else _relax(part, max(1.15, min(degree / 4, 2)))
        block = np.array([found[node] for node in nodes], dtype=float)
        places[nodes] = block - (block[:, 0].min() - right, block[:, 1].max())
        right = places[nodes, 0].max() + 1
    return places


def _hang_from_spine(tree: Any, network: Network) -> dict[int, tuple[float, float]]:
    """Lay the longest path between variables from left to right and hang the rest below, as a chain is drawn."""
    import networkx as nx

    variables = [node for node in sorted(tree) if network.kind(node) == "variable"] or sorted(tree)
    spine = variables[:1]
    for _ in range(2):
        paths = nx.single_source_shortest_path(tree, spine[-1])
        spine = max((paths[variable] for variable in variables), key=len)
    spine = spine if spine[0] <= spine[-1] else spine[::-1]
    before = [node for node in sorted(tree[spine[0]]) if node not in spine and tree.degree[node] == 1]
    spine = before[:1] * (tree.degree[spine[0]] > 2) + spine  # a chain's prior goes in front of it

    places: dict[int, tuple[float, float]] = {}
    columns = iter(range(len(tree)))

    def hang(node: int, parent: int, depth: int) -> float:
        below = [hang(child, node, depth + 1) for child in sorted(tree[node]) if child != parent and child not in spine]
        places[node] = ((below[0] + below[-1]) / 2 if below else next(columns), -depth)
        return places[node][0]

    for node in spine:
        hang(node, node, 0)
    return places


def _relax(graph: Any, spacing: float) -> dict[int, np.ndarray]:
    import networkx as nx

    found = nx.kamada_kawai_layout(graph)
    points = np.array(list(found.values()))
    widest_first = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2]
    unit = np.mean([np.hypot(*(found[a] - found[b])) for a, b in graph.edges])
    return {node: spacing * widest_first @ point / unit for node, point in found.items()}
