"""The public `FactorGraph`."""

import bisect
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ppl_hmm.graphs import passing
from ppl_hmm.graphs.clustering import HOPELESS_COST, MAX_COST, Clusters, cluster
from ppl_hmm.graphs.marginals import BySite, MaxProduct, SumProduct
from ppl_hmm.graphs.named_tables import Factors, Variables, read_tables, suggest, with_evidence
from ppl_hmm.graphs.network import Loopy, Network, Propagation, connect, node_scopes, propagate
from ppl_hmm.graphs.picture import draw
from ppl_hmm.graphs.program import NO_DATA, read_program

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ImpossibleEvidence(ValueError):
    """Every assignment has weight zero."""


class FactorGraph:
    """A product of tables over discrete variables.

    `variables` gives each name a number of states or a list of state names. `factors` gives each name a pair
    `(variable names, table)`, the table having one axis a variable, in that order. Entries are weights of zero or
    more, or with `log=True` their logarithms. `evidence` gives the states that were seen.

    >>> lawn = FactorGraph(
    ...     variables={"rain": ["no", "yes"], "grass": ["dry", "wet"]},
    ...     factors={"prior": (["rain"], [0.8, 0.2]), "soak": (["rain", "grass"], [[0.9, 0.1], [0.4, 0.6]])},
    ...     evidence={"grass": "wet"},
    ... )
    >>> lawn.sum_product().marginals["rain"].round(3).tolist()
    [0.4, 0.6]
    >>> lawn.max_product().assignment
    {'rain': 'yes', 'grass': 'wet'}
    """

    def __init__(
        self,
        variables: Variables,
        factors: Factors,
        evidence: Mapping[str, Hashable] | None = None,
        *,
        log: bool = False,
    ) -> None:
        tables = read_tables(variables, factors, log)
        self._tables = with_evidence(tables, evidence) if evidence else tables
        self._plated: Mapping[str, np.ndarray] = {}

    @classmethod
    def from_program(
        cls, program: Callable[..., Any], data: Any = NO_DATA, params: Mapping[str, Any] | None = None
    ) -> Self:
        """Read a Pyro program: each hidden site becomes a variable, and every site a factor.

        The program is called with `data`, or with nothing if that is left out. `params` fixes sites by name.

        >>> import pyro, pyro.distributions as dist, torch
        >>> def lawn(wet):
        ...     rain = pyro.sample("rain", dist.Bernoulli(0.2))
        ...     pyro.sample("wet", dist.Bernoulli(0.1 + 0.5 * rain), obs=wet)
        >>> FactorGraph.from_program(lawn, torch.tensor(1.0)).sum_product().marginals["rain"].round(3).tolist()
        [0.4, 0.6]
        """
        read = read_program(program, data, getattr(params, "params", params))
        graph = cls(
            {name: support.tolist() for name, support in read.supports.items()},
            {factor.name: (factor.scope, factor.log_table) for factor in read.factors},
            log=True,
        )
        graph._plated = read.plated
        return graph

    def given(self, evidence: Mapping[str, Hashable]) -> Self:
        """Return the graph with these variables observed as well."""
        graph = object.__new__(type(self))
        graph._tables, graph._plated = with_evidence(self._tables, evidence), self._plated
        return graph

    @property
    def variables(self) -> dict[str, tuple[Hashable, ...]]:
        """The states of each variable, in the order of its marginal."""
        return dict(self._tables.states)

    @property
    def factors(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """The variables and the table of weights of each factor, evidence included."""
        tables, names, sizes = self._tables, self._network.names, self._network.wiring.sizes
        rows = np.split(np.exp(tables.log_values), tables.start[1:-1])
        return {
            name: (tuple(names[variable] for variable in scope), row.reshape(sizes[list(scope)]))
            for name, scope, row in zip(tables.names, tables.scopes, rows)
        }

    @cached_property
    def has_loops(self) -> bool:
        """Whether some pair of nodes is joined by more than one path."""
        return not self._network.is_forest()

    @property
    def cost(self) -> float:
        """The number of table entries that an exact answer has to visit; `inf` if it is beyond 1e15."""
        return self._clusters.cost if self.has_loops else len(self._tables.log_values)

    def sum_product(
        self,
        root: str | None = None,
        *,
        method: str = "exact",
        max_cost: float = MAX_COST,
        damping: float = 0.5,
        max_iter: int = 1000,
        tol: float = 1e-9,
    ) -> SumProduct:
        """Find every variable's marginal, a (states,) array, and the log of the total weight.

        Messages go in to `root`, a variable or factor, and out again. `method="exact"` clusters a graph with loops
        into a tree if its `cost` is at most `max_cost`. `method="loopy"` sweeps up to `max_iter` times, keeping the
        share `damping` of each old log message, until none would move by more than `tol`.
        """
        run, log_total = self._propagate(root, False, method, max_cost, Loopy(damping, max_iter, tol))
        log_probs, start = run.log_beliefs(len(self._tables.states))
        sizes = np.diff(start)
        weights = np.exp(log_probs - np.maximum.reduceat(log_probs, start[:-1]).repeat(sizes))
        weights /= np.add.reduceat(weights, start[:-1]).repeat(sizes)
        bounds = start.tolist()
        marginals = {name: weights[first:last] for name, first, last in zip(self._tables.states, bounds, bounds[1:])}
        return SumProduct(BySite(marginals, self._plated), log_total, **self._report(run))

    def max_product(
        self,
        root: str | None = None,
        *,
        method: str = "exact",
        max_cost: float = MAX_COST,
        damping: float = 0.5,
        max_iter: int = 1000,
        tol: float = 1e-9,
    ) -> MaxProduct:
        """Find an assignment of greatest weight, and the log of that weight. The arguments are `sum_product`'s."""
        run, _ = self._propagate(root, True, method, max_cost, Loopy(damping, max_iter, tol))
        chosen, log_prob = passing.trace_back(run.network.wiring, run.mail, run.order)
        if log_prob == -math.inf:
            warnings.warn("Loopy max-product found no possible assignment: its log_prob is -inf.", stacklevel=2)
        assignment = {
            name: states[state] for (name, states), state in zip(self._tables.states.items(), chosen.tolist())
        }
        return MaxProduct(BySite(assignment, self._plated), log_prob, **self._report(run))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the variables as circles and the factors as squares. Returns the axes. Results draw their messages."""
        return draw(self._network, ax)

    def __repr__(self) -> str:
        shape = "with loops" if self.has_loops else "no loops"
        return f"<FactorGraph: {len(self._tables.states)} variables, {len(self._tables.names)} factors, {shape}>"

    @cached_property
    def _network(self) -> Network:
        return connect(self._tables)

    @cached_property
    def _clusters(self) -> Clusters:
        return cluster([len(states) for states in self._tables.states.values()], node_scopes(self._tables))

    @cached_property
    def _cluster_tree(self) -> Network:
        return connect(self._tables, self._clusters)

    def _propagate(
        self, root: str | None, maximise: bool, method: str, max_cost: float, settings: Loopy
    ) -> tuple[Propagation, float]:
        if method not in ("exact", "loopy"):
            raise ValueError(f"method: expected 'exact' or 'loopy', got {method!r}.")
        if not (0 <= settings.damping < 1 and settings.max_iter >= 1 and settings.tol >= 0):
            raise ValueError(f"Expected 0 <= damping < 1, max_iter >= 1 and tol >= 0, got {settings._asdict()}.")
        network, loopy = self._network, settings if method == "loopy" else None
        if root is not None and root not in network.names:
            raise ValueError(f"root: there is no variable or factor {root!r}. {suggest(root, network.names)}")
        node = 0 if root is None else network.names.index(root)
        if loopy is None and self.has_loops:
            if self.cost > min(max_cost, HOPELESS_COST):
                cost = f"{self.cost:,}" if self.cost < math.inf else f"more than {HOPELESS_COST:.0e}"
                raise ValueError(
                    f"This graph has loops, and clustering it into a tree would cost {cost} table entries, against "
                    f'max_cost={max_cost:,}. Pass method="loopy" for an approximate answer, or raise max_cost.'
                )
            network = self._cluster_tree

        run = propagate(network, node, maximise, loopy)
        log_total = run.log_total()
        if log_total == -math.inf:
            raise self._impossible(network, node, maximise, loopy)
        if not run.converged:
            warnings.warn(
                f"Loopy belief propagation did not converge in {run.iterations} sweeps. Raise damping or max_iter.",
                stacklevel=3,
            )
        return run, log_total

    def _impossible(self, network: Network, root: int, maximise: bool, loopy: Loopy | None) -> ValueError:
        """Name the first factor that leaves no assignment. Where the zero surfaces would depend on the root."""
        tables = self._tables

        def is_impossible_through(factor: int) -> bool:
            kept = np.where(np.arange(tables.start[-1]) < tables.start[factor + 1], tables.log_values, 0.0)
            shortened = replace(network, wiring=network.wiring._replace(tables=kept))
            return propagate(shortened, root, maximise, loopy).log_total() == -math.inf

        factor = bisect.bisect_left(range(len(tables.names) - 1), True, key=is_impossible_through)
        scope = [network.names[variable] for variable in tables.scopes[factor]]
        return ImpossibleEvidence(
            f"The evidence is impossible: {tables.names[factor]!r}, a factor over {scope}, is zero for every "
            "assignment that the factors before it allow. Check that observation, or make the zeros that rule it "
            "out small positive numbers."
        )

    def _report(self, run: Propagation) -> dict[str, Any]:
        return {
            "method": "loopy" if not run.exact else "clusters" if self.has_loops else "tree",
            "approximate": not run.exact,
            "converged": run.converged,
            "iterations": run.iterations,
            "run": run,
        }
