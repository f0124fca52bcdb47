"""Time factor graphs against pgmpy's exact methods: `python benchmarks/factor_graphs.py`.

Every timing starts from the same NumPy tables and includes building the model. Answers are compared first.
"""

import itertools
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from ppl_hmm.graphs import FactorGraph

with warnings.catch_warnings(action="ignore"):
    from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
    from pgmpy.inference import BeliefPropagation, VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork, DiscreteMarkovNetwork

STATES = 3
ROUNDS = 5
PATIENCE = 2.0  # seconds; a contender slower than this is timed once


class Network(NamedTuple):
    """A Bayesian network. Each table has an axis for each parent and then one for the variable."""

    parents: dict[str, list[str]]
    tables: dict[str, np.ndarray]
    evidence: dict[str, int]

    @property
    def hidden(self) -> list[str]:
        return [name for name in self.parents if name not in self.evidence]

    def log_prob(self, assignment: dict[str, int]) -> float:
        at = assignment | self.evidence
        return sum(math.log(self.tables[name][tuple(at[v] for v in [*up, name])]) for name, up in self.parents.items())


def random_network(count: int, parents: int, reach: int, observed: int) -> Network:
    """Each variable has up to `parents` parents among the `reach` before it; the last `observed` are evidence."""
    rng, names = np.random.default_rng(0), [f"v{number}" for number in range(count)]
    above = {
        name: rng.choice(names[max(0, i - reach) : i], min(i, parents), replace=False).tolist()
        for i, name in enumerate(names)
    }
    tables = {name: rng.dirichlet(np.ones(STATES), (STATES,) * len(above[name])) for name in names}
    return Network(above, tables, {name: int(rng.integers(STATES)) for name in names[count - observed :]})


def from_tables(net: Network) -> FactorGraph:
    factors = {name: ([*above, name], net.tables[name]) for name, above in net.parents.items()}
    return FactorGraph(dict.fromkeys(net.parents, STATES), factors, net.evidence)


def from_program(net: Network) -> FactorGraph:
    def program() -> None:
        at = {}
        for name, above in net.parents.items():
            probs = torch.from_numpy(net.tables[name])[tuple(at[parent] for parent in above)]
            seen = torch.tensor(net.evidence[name]) if name in net.evidence else None
            at[name] = pyro.sample(name, dist.Categorical(probs), obs=seen)

    return FactorGraph.from_program(program)


def pgmpy_model(net: Network) -> Any:
    model = DiscreteBayesianNetwork([(parent, name) for name, above in net.parents.items() for parent in above])
    for name, above in net.parents.items():
        columns = net.tables[name].reshape(-1, STATES).T
        model.add_cpds(TabularCPD(name, STATES, columns, above or None, [STATES] * len(above) or None))
    return model


def elimination_marginals(net: Network) -> dict[str, np.ndarray]:
    engine = VariableElimination(pgmpy_model(net))
    return {name: engine.query([name], net.evidence, show_progress=False).values for name in net.hidden}


def elimination_maximum(net: Network) -> float:
    """For context: the greatest probability, with no assignment. `map_query` would build the whole joint table."""
    # A Bayesian network would be pruned, which changes a maximum. Children first is a good order for these networks.
    model = DiscreteMarkovNetwork()
    for name, above in net.parents.items():
        model.add_node(name)
        model.add_edges_from(itertools.combinations([*above, name], 2))
        model.add_factors(DiscreteFactor([*above, name], net.tables[name].shape, net.tables[name]))
    first, *rest = net.hidden
    top = VariableElimination(model).max_marginal([first], net.evidence, rest[::-1], show_progress=False)
    dropped = {name: above for name, above in net.parents.items() if {name, *above} <= net.evidence.keys()}
    return math.log(top) + net._replace(parents=dropped).log_prob({})  # it leaves out fully observed factors


def calibrated(net: Network, calibrate: Callable[[Any], None]) -> Any:
    """One calibration serves every variable, where `BeliefPropagation.query` would repeat it for each."""
    moral = pgmpy_model(net).to_markov_model()
    moral.triangulate(order=list(net.parents)[::-1], inplace=True)  # its own order runs out of memory on the loops
    tree = moral.to_junction_tree()
    for factor in tree.factors:
        for axis, name in enumerate(factor.variables):
            if name in net.evidence:
                np.moveaxis(factor.values, axis, 0)[np.arange(STATES) != net.evidence[name]] = 0
    tree.factors[0].values *= 1e150  # it tests convergence with an absolute tolerance, so small weights stop it early
    engine = BeliefPropagation(tree)
    with np.errstate(invalid="ignore"):
        calibrate(engine)
    return engine.get_clique_beliefs().values()


def propagation_marginals(net: Network) -> dict[str, np.ndarray]:
    homes = {name: belief for belief in calibrated(net, BeliefPropagation.calibrate) for name in belief.variables}
    sums = {name: np.moveaxis(home.values, home.variables.index(name), 0) for name, home in homes.items()}
    return {name: values.reshape(STATES, -1).sum(1) / values.sum() for name, values in sums.items()}


def propagation_maximum(net: Network) -> float:
    best = {}
    for belief in calibrated(net, BeliefPropagation.max_calibrate):
        best.update(zip(belief.variables, np.unravel_index(belief.values.argmax(), belief.values.shape)))
    return net.log_prob(best)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = call()
    return time.perf_counter() - start, answer


def race(title: str, contenders: dict[str, Callable[[], Any]], comparable: Callable[[Any], Any]) -> None:
    """Check every answer against the first contender's, then time them by turns and keep each one's best."""
    first = {name: timed(call) for name, call in contenders.items()}
    answers = {name: comparable(answer) for name, (_, answer) in first.items()}
    for name, answer in answers.items():
        np.testing.assert_allclose(answer, answers["from tables"], rtol=1e-6, err_msg=f"{title}: {name}")
    best = {name: seconds for name, (seconds, _) in first.items()}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            if best[name] < PATIENCE:
                best[name] = min(best[name], timed(call)[0])
    peer = min(seconds for name, seconds in best.items() if name.startswith("pgmpy"))
    print(title)
    for name, seconds in best.items():
        print(f"  {name:30}{seconds * 1e3:12.1f} ms{peer / seconds:10.2f}x the faster pgmpy", flush=True)


def compare(title: str, net: Network) -> None:
    builders = {"from tables": from_tables, "from a program": from_program}
    race(
        f"{title}: all marginals",
        {name: lambda build=build: build(net).sum_product().marginals for name, build in builders.items()}
        | {"pgmpy VariableElimination": partial(elimination_marginals, net)}
        | {"pgmpy BeliefPropagation": partial(propagation_marginals, net)},
        lambda marginals: [marginals[name] for name in net.hidden],
    )
    race(
        f"{title}: best assignment",
        {name: lambda build=build: build(net).max_product().assignment for name, build in builders.items()}
        | {"(pgmpy, maximum only)": partial(elimination_maximum, net)}
        | {"pgmpy BeliefPropagation": partial(propagation_maximum, net)},
        lambda best: net.log_prob(best) if isinstance(best, dict) else best,
    )


def main() -> None:
    def solve(build: Callable[[Network], FactorGraph], net: Network) -> None:
        graph = build(net)
        graph.sum_product()
        graph.max_product()

    first, _ = timed(partial(solve, from_tables, random_network(3, parents=1, reach=1, observed=1)))
    print(f"first call, compiling or loading the kernels: {first:.1f} s")
    compare("tree of 200", random_network(200, parents=1, reach=200, observed=20))
    compare("loopy network of 40", random_network(40, parents=2, reach=8, observed=4))
    print("chain: building, all marginals and best assignment")
    for count in (1_000, 10_000):
        net = random_network(count, parents=1, reach=1, observed=1)
        tables = min(timed(partial(solve, from_tables, net))[0] for _ in range(ROUNDS))
        program = timed(partial(solve, from_program, net))[0]
        print(f"  {count:6} variables: from tables {tables * 1e3:.1f} ms, from a program {program:.2f} s", flush=True)


if __name__ == "__main__":
    main()
