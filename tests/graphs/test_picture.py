import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from ppl_hmm.graphs import FactorGraph

MOVE = [[0.9, 0.1], [0.3, 0.7]]


def rendered(drawable, **options):
    ax = Figure().subplots()
    assert drawable.plot(ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), format="png")
    return ax


def texts(ax):
    return {text.get_text() for text in ax.texts}


def test_names_stay_text():
    # The factor's name is not valid mathtext, so rendering it as a formula would raise.
    graph = FactorGraph({"$x$": 2, "<b>": 2, "alone": 1}, {r"$\oops{$": (["$x$", "<b>"], MOVE)})
    assert texts(rendered(graph)) == {"$x$", "<b>", "alone", r"$\oops{$"}
    assert r"to the root, $\oops{$" in texts(rendered(graph.sum_product(r"$\oops{$")))


def test_messages_are_shown_by_direction():
    result = FactorGraph({"a": 2, "b": 2}, {"prior": ("a", [0.5, 0.25]), "move": (["a", "b"], MOVE)}).sum_product("b")
    inward, outward = (texts(rendered(result, messages=way)) for way in ("inward", "outward"))
    assert "0.525\n0.225" in inward - outward
    assert "1\n1" in outward - inward
    assert texts(rendered(result)) == inward | outward


def test_loops_are_drawn_as_clusters_or_marked_approximate():
    triangle = FactorGraph(dict.fromkeys("abc", 2), {a + b: ([a, b], MOVE) for a, b in ("ab", "bc", "ca")})
    assert "{a, b, c}" in texts(rendered(triangle.max_product()))
    assert "approximate, converged" in rendered(triangle.sum_product(method="loopy")).get_title()
    places = [text.get_position() for text in rendered(triangle).texts]
    assert min(np.hypot(*np.subtract(a, b)) for a in places for b in places if a is not b) > 0.5


def test_a_graph_too_large_to_read_is_refused():
    with pytest.raises(ValueError, match=r"500 nodes.*\.messages"):
        FactorGraph({f"v{i}": 2 for i in range(500)}, {}).plot()
