"""Graphs built from tables, against a listing of every assignment."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ppl_hmm.graphs import FactorGraph

SEEDED = settings(deadline=None, derandomize=True, database=None, max_examples=150)


@st.composite
def graphs(draw, loops):
    """Variables, factors and evidence. Few distinct entries make for many zeros and exact ties."""
    sizes = draw(st.lists(st.integers(1, 3), min_size=3 if loops else 1, max_size=6))
    names = draw(st.permutations([f"v{number}" for number in range(len(sizes))]))
    variables = dict(sorted(zip(names, sizes)))
    scopes, joined = [], 1
    while joined < len(names):  # new variables hang from one old one, or start another tree
        new = names[joined : joined + draw(st.integers(1, 2))]
        scopes.append(draw(st.lists(st.sampled_from(names[:joined]), max_size=1)) + new)
        joined += len(new)
    some = st.lists(st.sampled_from(names), unique=True, min_size=2 * loops, max_size=3 if loops else 1)
    scopes += draw(st.lists(some, min_size=3 * loops, max_size=6))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    entries = draw(st.sampled_from([[1, 2], [0, 1, 1, 1, 1], [0, 0.1, 0.3, 0.5, 0.9, 2, 7], [1e-20, 0.2, 1, 3]]))
    factors = {}
    for number, scope in enumerate(scopes):
        scope = draw(st.permutations(scope))
        factors[f"f{number}"] = (scope, rng.choice(entries, [variables[name] for name in scope]).astype(float))
    evidence = {name: int(rng.integers(variables[name])) for name in draw(st.sets(st.sampled_from(names), max_size=1))}
    return variables, factors, evidence, draw(st.sampled_from([None, *variables, *factors]))


def joint(variables, factors, evidence):
    table = np.zeros(list(variables.values()))
    for states in np.ndindex(table.shape):
        at = dict(zip(variables, states))
        if evidence.items() <= at.items():
            table[states] = math.prod(values[tuple(at[name] for name in scope)] for scope, values in factors.values())
    return table


def check_against_brute_force(variables, factors, evidence, root, **options):
    graph, table = FactorGraph(variables, factors, evidence), joint(variables, factors, evidence)
    if not table.any():
        for algorithm in (graph.sum_product, graph.max_product):
            with pytest.raises(ValueError, match="impossible"):
                algorithm(root, **options)
        return
    summed, best = graph.sum_product(root, **options), graph.max_product(root, **options)
    assert summed.log_evidence == pytest.approx(math.log(table.sum()), abs=1e-7)
    for axis, name in enumerate(variables):
        others = tuple(other for other in range(table.ndim) if other != axis)
        assert_allclose(summed.marginals[name], table.sum(others) / table.sum(), rtol=1e-7)
        for result, reduce in ((summed, np.sum), (best, np.max)):
            incoming = list(result.messages.into(name).values())
            if incoming and not result.approximate:
                product, expected = np.prod(incoming, axis=0), reduce(table, others)
                assert_allclose(product / product.sum(), expected / expected.sum(), rtol=1e-7)
    assert best.log_prob == pytest.approx(math.log(table.max()), abs=1e-7)
    assert table[tuple(best.assignment[name] for name in variables)] == pytest.approx(table.max(), rel=1e-7, abs=0)
    assert summed.approximate == best.approximate == bool(options)


@SEEDED
@given(graphs(loops=False))
def test_forests_match_brute_force_from_any_root(case):
    assert not FactorGraph(*case[:3]).has_loops
    check_against_brute_force(*case)


@SEEDED
@given(graphs(loops=True))
def test_graphs_with_loops_match_brute_force(case):
    check_against_brute_force(*case)


@SEEDED
@given(graphs(loops=False))
def test_loopy_propagation_is_exact_without_loops(case):
    check_against_brute_force(*case, method="loopy")


def noisy_channel():
    repeat, flip = [[0.9, 0.1], [0.1, 0.9]], np.array([[0.8, 0.2], [0.2, 0.8]])
    factors = {"start": (["bit1"], [0.5, 0.5])}
    factors |= {f"repeat{t}": ([f"bit{t - 1}", f"bit{t}"], repeat) for t in (2, 3, 4)}
    factors |= {f"heard{t}": ([f"bit{t}"], flip[:, heard]) for t, heard in enumerate([1, 1, 0, 1], 1)}
    return FactorGraph({f"bit{t}": 2 for t in (1, 2, 3, 4)}, factors)


def test_noisy_channel():
    graph = noisy_channel()
    incoming = graph.max_product("bit3").messages.into("bit3")
    assert list(incoming) == ["heard3", "repeat4", "repeat3"]
    assert_allclose(list(incoming.values()), [[0.8, 0.2], [0.18, 0.72], [0.0288, 0.2592]])
    for root in graph.variables:
        best, summed = graph.max_product(root), graph.sum_product(root)
        assert list(best.assignment.values()) == [1, 1, 1, 1]
        assert math.exp(best.log_prob) == pytest.approx(0.0373248)
        assert math.exp(summed.log_evidence) == pytest.approx(0.050836)
        assert_allclose([p[1] for p in summed.marginals.values()], [0.904241, 0.896687, 0.783146, 0.828704], atol=1e-6)


def test_messages_are_listed_in_an_order_in_which_they_can_be_computed():
    messages, sent = noisy_channel().sum_product("bit3").messages, set()
    assert len(messages) == 22
    for sender, receiver in messages:
        assert all((other, sender) in sent for other in messages.into(sender) if other != receiver)
        sent.add((sender, receiver))
    assert list(messages)[10][1] == "bit3"
    assert "repeat3 -> bit3: [" in repr(messages)


def test_ties_give_one_consistent_assignment():
    graph = FactorGraph({"a": 2, "b": 2, "c": 2}, {"ab": (["a", "b"], 1 - np.eye(2)), "bc": (["b", "c"], np.eye(2))})
    for root in "abc":
        assert tuple(graph.max_product(root).assignment.values()) in [(0, 1, 1), (1, 0, 0)]


def test_a_long_chain_neither_underflows_nor_recurses():
    steps, move = 10_000, np.array([[0.9, 0.1], [0.3, 0.7]]) * 1e-30
    factors = {f"f{t}": ([f"z{t - 1}", f"z{t}"], move) for t in range(1, steps)}
    graph = FactorGraph({f"z{t}": 2 for t in range(steps)}, factors, {"z0": 1})
    summed = graph.sum_product("z5000")
    assert summed.log_evidence == pytest.approx((steps - 1) * math.log(1e-30), rel=1e-12)
    assert_allclose(summed.marginals["z9999"], [0.75, 0.25], rtol=1e-12)
    assert np.isfinite(summed.log_messages["f9999", "z9999"]).all()
    assert list(graph.max_product().assignment.values()) == [1] + [0] * (steps - 1)


def test_huge_opposing_log_weights_cancel():
    factors = {"for": ("a", [0, -1e5]), "against": ("a", [-1e5, math.log(3)]), "never": ("b", [-1e300, 0])}
    summed = FactorGraph({"a": 2, "b": 2}, factors, log=True).sum_product()
    assert_allclose(summed.marginals["a"], [0.25, 0.75])
    assert summed.log_messages["b", "never"].tolist() == [0, 0]


def grid(side, coupling):
    rng = np.random.default_rng(0)
    cells = {cell: f"s{cell}" for cell in itertools.product(range(side), repeat=2)}
    factors = {f"field {name}": (name, rng.uniform(0.5, 1.5, 2)) for name in cells.values()}
    for (row, column), name in cells.items():
        for other in (cells.get((row + 1, column)), cells.get((row, column + 1))):
            if other:
                factors[f"{name}-{other}"] = ([name, other], np.exp(coupling * rng.normal() * np.eye(2)))
    return FactorGraph(dict.fromkeys(cells.values(), 2), factors)


def test_loopy_propagation_comes_near_the_exact_answer_and_says_so():
    graph = grid(10, 0.5)
    exact, loopy = graph.sum_product(), graph.sum_product(method="loopy")
    assert (exact.method, exact.approximate) == ("clusters", False)
    assert (loopy.method, loopy.approximate, loopy.converged) == ("loopy", True, True)
    assert 0 < abs(loopy.log_evidence - exact.log_evidence) < 0.05
    assert_allclose(list(loopy.marginals.values()), list(exact.marginals.values()), atol=0.01)
    weak = grid(6, 0.2)
    assert weak.max_product(method="loopy").assignment == weak.max_product().assignment


def test_loopy_propagation_reports_when_it_has_not_converged():
    with pytest.warns(UserWarning, match="did not converge in 2 sweeps"):
        result = grid(4, 2).sum_product(method="loopy", max_iter=2)
    assert (result.converged, result.iterations) == (False, 2)


@pytest.mark.filterwarnings("ignore:Loopy")
def test_loopy_messages_that_grow_without_bound_give_no_nan():
    factors = {a + b: ([a, b], np.eye(2)) for a, b in itertools.combinations("abcde", 2)} | {"lean": ("a", [1, 2])}
    result = FactorGraph(dict.fromkeys("abcde", 2), factors).sum_product(method="loopy", damping=0, max_iter=3000)
    assert result.marginals["c"].tolist() == [0, 1]
    assert math.isfinite(result.log_evidence)


def test_loopy_max_product_warns_of_an_impossible_assignment():
    triangle = FactorGraph(dict.fromkeys("abc", 2), {a + b: ([a, b], 1 - np.eye(2)) for a, b in ("ab", "bc", "ca")})
    with pytest.warns(UserWarning, match="no possible assignment"):
        assert triangle.max_product(method="loopy").log_prob == -math.inf


@pytest.mark.parametrize(("side", "cost"), [(18, r"\d[\d,]+"), (50, r"more than 1e\+15")])
def test_a_costly_graph_is_refused_with_its_cost(side, cost):
    with pytest.raises(ValueError, match=f'cost {cost} table entries.*method="loopy"'):
        grid(side, 1).max_product()


def test_the_limit_can_be_moved():
    graph = grid(3, 1)
    assert graph.sum_product(max_cost=graph.cost).method == "clusters"
    with pytest.raises(ValueError, match=f"cost {graph.cost} table entries"):
        graph.sum_product(max_cost=graph.cost - 1)


def test_cluster_messages_name_their_axes():
    messages = grid(2, 1).sum_product().messages
    between = [edge for edge in messages if all(name.startswith("{") for name in edge)]
    assert [messages[edge].shape for edge in between] == [(2, 2), (2, 2)]
    assert all(name in between[0][0] and name in between[0][1] for name in messages.axes(*between[0]))


LAWN = {"rain": ["no", "yes"], "grass": ["dry", "damp", "wet"]}
SOAK = [[0.9, 0.1, 0], [0, 0.4, 0.6]]


def test_named_states_and_added_evidence():
    graph = FactorGraph(LAWN, {"rain": ("rain", [0.8, 0.2]), "grass": (["rain", "grass"], SOAK)})
    assert graph.given({"grass": "wet"}).max_product().assignment == {"rain": "yes", "grass": "wet"}
    assert graph.max_product().assignment == {"rain": "no", "grass": "dry"}
    assert list(graph.factors) == ["f(rain)", "f(grass)"]
    assert_allclose(graph.factors["f(grass)"][1], SOAK)


def test_a_graph_of_nothing_has_weight_one():
    assert FactorGraph({}, {}).sum_product().log_evidence == 0
    assert FactorGraph({}, {"half": ([], 0.5)}).max_product().log_prob == math.log(0.5)


@pytest.mark.parametrize("root", ["rain", "grass"])
@pytest.mark.parametrize("method", ["exact", "loopy"])
def test_impossible_evidence_is_named(root, method):
    graph = FactorGraph(
        LAWN | {"sun": 2}, {"soak": (["rain", "grass"], SOAK)}, {"rain": "no", "grass": "wet", "sun": 1}
    )
    with pytest.raises(ValueError, match="impossible: 'grass = wet'"):
        graph.sum_product(root, method=method)


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        ((["grass", "rain"], SOAK), r"shape \(3, 2\), got \(2, 3\).*transpose"),
        ((["rain"], [1, 2, 3]), r"shape \(2,\), got \(3,\)"),
        ((["rain", "grass"], [[1, 1, 1], [1, 1, -1]]), r"entry \[1, 2\] is -1.*log=True"),
        ((["rain"], [1, math.nan]), r"entry \[1\] is nan"),
        ((["rain"], [math.inf, 1]), r"entry \[0\] is inf"),
        ((["rian"], [1, 1]), "'rian' is not among the variables.*'rain'"),
        ((["rain", "rain"], np.eye(2)), "repeats a variable"),
        ((["rain", "grass"], [[1, 1, 1], [1]]), "rows of one length"),
        ([0.8, 0.2], "expected a pair"),
    ],
)
def test_a_bad_table_is_named(factor, message):
    with pytest.raises(ValueError, match=f"factor 'soak'.*{message}"):
        FactorGraph(LAWN, {"fine": ("rain", [1, 1]), "soak": factor})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FactorGraph({"rain": 0}, {}), "variable 'rain'.*positive"),
        (lambda: FactorGraph({"rain": ["no", "no"]}, {}), "variable 'rain'.*distinct"),
        (lambda: FactorGraph(LAWN, {}, {"snow": 1}), "no variable 'snow'"),
        (lambda: FactorGraph(LAWN, {}, {"rain": "maybe"}), "no state 'maybe'.*'no', 'yes'"),
        (lambda: FactorGraph(LAWN, {}).sum_product("snow"), "root.*'snow'.*'rain'"),
        (lambda: FactorGraph(LAWN, {}).sum_product(method="fast"), "'exact' or 'loopy'"),
        (lambda: FactorGraph(LAWN, {}).sum_product(method="loopy", damping=1), "damping < 1"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
