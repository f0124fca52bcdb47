"""Read a Pyro program of discrete hidden sites as variables and log tables.

One watched run shows what each site depends on. The tables are then filled by running the program on a few joint
assignments, all at once under `torch.vmap`, so each sees values of the ordinary shape and the program need not be
written for enumeration. A program that `vmap` cannot run, as when it branches on a value, is run on them one by one.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ppl_hmm.chain.running import isolated
from ppl_hmm.graphs.clustering import Scope
from ppl_hmm.graphs.designs import Design, cover
from ppl_hmm.graphs.site_scores import MAX_LOG_PROBS, PROBES, Scored, Site, agree, batched, check_same_sites, run_sites

NO_DATA: Any = object()

MAX_TABLE = 2**20  # entries in one factor
MAX_ELEMENTS = 2 * 10**6  # of all sites together, each of which becomes a factor
MAX_REPLAYS = 5_000  # runs of a program that must see one assignment at a time
BATCH_ENTRIES = 2**23  # bounds the intermediate tensors of a batched run

Runner = Callable[[Mapping[str, torch.Tensor] | None, bool], Scored]


class Factor(NamedTuple):
    """The log probability of one element of one site."""

    name: str  # "x", or "x[3]" for an element
    site: str
    scope: tuple[str, ...]  # the parents in program order, then the element itself if it is hidden
    log_table: np.ndarray  # an axis for each of `scope`


class ProgramFactors(NamedTuple):
    """A program's density as a sum of log tables."""

    supports: dict[str, torch.Tensor]  # by variable, in program order: (states, *event)
    factors: list[Factor]
    plated: dict[str, np.ndarray]  # for each hidden site with several elements, their names in the site's shape


def read_program(
    program: Callable[..., Any], data: Any = NO_DATA, params: Mapping[str, Any] | None = None
) -> ProgramFactors:
    """Tabulate `program(data)`, with the sites named in `params` fixed to those values.

    >>> import pyro, pyro.distributions as dist
    >>> def lawn():
    ...     rain = pyro.sample("rain", dist.Bernoulli(0.2))
    ...     pyro.sample("wet", dist.Bernoulli(0.1 + 0.5 * rain))
    >>> [(factor.name, factor.scope) for factor in read_program(lawn).factors]
    [('rain', ('rain',)), ('wet', ('rain', 'wet'))]
    """
    if not isinstance(params, Mapping | None):
        raise TypeError(f"params: expected a dict of values by site name, got a {type(params).__name__}.")
    run = functools.partial(run_sites, program if data is NO_DATA else lambda: program(data), params or {})
    with isolated(), torch.no_grad():
        sites = run(None, True).sites
        if (count := sum(site.size for site in sites.values())) > MAX_ELEMENTS:
            raise ValueError(
                f"Site {max(sites, key=lambda name: sites[name].size)!r} and the others have {count:,} elements, "
                f"against a limit of {MAX_ELEMENTS:,}. Read the data in parts, or use ph.hidden_chain."
            )
        while True:
            try:
                return _Reading(run, sites).tabulate()
            except _NewDependence:
                continue


class _NewDependence(Exception):
    """A branch not seen before used more sites. They are on record now, and the reading must start again."""


class _Element(NamedTuple):
    name: str
    site: str
    position: int  # in the flattened site
    parents: Scope
    scope: Scope  # the parents, then the element itself if it is hidden


class _Reading:
    """One attempt to fill the tables, given what is known of the sites' dependence."""

    def __init__(self, run: Runner, sites: dict[str, Site]) -> None:
        self.run, self.sites = run, sites
        self.variables: list[str] = []
        self.supports: list[torch.Tensor] = []
        self.numbers: dict[str, np.ndarray] = {}  # the variables of each hidden site, in its shape
        for name, site in sites.items():
            if site.support is not None:
                self.numbers[name] = np.arange(site.size).reshape(site.shape) + len(self.variables)
                self.variables += [label for label, _ in site.elements(name)]
                self.supports += [site.support] * site.size
        self.width = sum(site.log_prob.numel() for site in sites.values())  # the scores of one assignment
        self.sizes = [support.shape[0] for support in self.supports]
        # A site's elements are all alike, so the first of each shows whether there is any point in listing the rest.
        self.elements = [element for name in sites for element in islice(self._elements(name), 1)]
        self._check_log_probs(sum(sites[first.site].size * self._entries(first.scope) for first in self.elements))
        self.elements = [element for name in sites for element in self._elements(name)]

    def tabulate(self) -> ProgramFactors:
        probes = np.random.default_rng(0).integers(self.sizes, size=(PROBES, len(self.sizes)))
        designs, states = self._assignments([element.parents for element in self.elements], probes)
        widest = max([1, *(site.log_prob.numel() for site in self.sites.values())])
        try:
            found = batched(self._score_one, states, chunk_size=max(1, BATCH_ENTRIES // widest))
        except Exception as unbatchable:  # if it is a true error, it comes back below with a plain traceback
            # The program may branch on a site's own value too, so each must be seen beside its parents'.
            designs, states = self._assignments([element.scope for element in self.elements], probes)
            if len(states) > MAX_REPLAYS:
                reason = f"the program must be run on one assignment at a time, more than {MAX_REPLAYS:,} times"
                raise self._too_large(self._widest(), reason) from unbatchable
            found = torch.stack([self._score_one(row, watch=True) for row in states])
        tables = self._cut(designs, probes, self._by_site(found.numpy(force=True)))
        # As in Pyro's enumeration, a masked hidden element is left out unless something uses it.
        factors, used = [], set[int]()
        for index, (name, source, position, _, scope) in reversed(list(enumerate(self.elements))):
            site = self.sites[source]
            present = site.present[position] if isinstance(site.present, np.ndarray) else site.present
            if present or (site.support is not None and scope[-1] in used):
                used.update(scope)
                factors.append(Factor(name, source, tuple(self.variables[v] for v in scope), tables[index]))
        names = np.array(self.variables, dtype=object)
        plated = {name: names[numbers] for name, numbers in self.numbers.items() if numbers.ndim}
        return ProgramFactors({self.variables[v]: self.supports[v] for v in sorted(used)}, factors[::-1], plated)

    def _elements(self, name: str) -> Iterator[_Element]:
        """An element depends on its own element of a parent in the same plate, and otherwise on all of the parent."""
        site = self.sites[name]
        if site.is_parameter and not site.parents:
            return
        parents = []
        for parent in site.parents:
            other = self.sites[parent]
            shared = {other.plates[plate]: site.plates[plate] for plate in other.plates.keys() & site.plates.keys()}
            parents.append((self.numbers[parent], {a: b for a, b in shared.items() if other.shape[a] == site.shape[b]}))
        for position, (label, index) in enumerate(site.elements(name)):
            scope = []
            for numbers, shared in parents:
                within = tuple(index[shared[axis]] if axis in shared else slice(None) for axis in range(numbers.ndim))
                scope += numbers[(*within, ...)].ravel().tolist()
            scope.sort()
            own = [] if site.support is None else [int(self.numbers[name][index])]
            element = _Element(label, name, position, tuple(scope), tuple(scope + own))
            if self._entries(element.scope) > MAX_TABLE:
                raise self._too_large(element, f"its table would have more than {MAX_TABLE:,} entries")
            yield element

    def _entries(self, scope: Scope) -> float:
        return math.prod([self.sizes[variable] for variable in scope], start=1.0)

    def _check_log_probs(self, count: float) -> None:
        if count > MAX_LOG_PROBS:
            raise self._too_large(self._widest(), f"the program would be scored more than {MAX_LOG_PROBS:,} times")

    def _assignments(self, scopes: list[Scope], probes: np.ndarray) -> tuple[list[Design], torch.Tensor]:
        """Return designs that serve the scopes, and their (rows, variables) assignments followed by the probes."""
        designs, sizes = cover(self.sizes, scopes), np.array(self.sizes, np.int64)
        self._check_log_probs((sum(design.rows for design in designs) + PROBES) * self.width)
        return designs, torch.from_numpy(np.concatenate([*(design.states(sizes) for design in designs), probes]))

    def _by_site(self, found: np.ndarray) -> dict[str, np.ndarray]:
        """Split the scores of each row, and check them. A hidden site's are (rows, elements, states)."""
        log_probs, start = {}, 0
        for name, site in self.sites.items():
            first = site.log_prob.numpy(force=True)  # row 0 repeats the first run
            log_probs[name] = own = found[:, start : start + first.size].reshape(len(found), *first.shape)
            start += first.size
            if np.isnan(own).any():
                raise ValueError(
                    f"Site {name!r} has a log probability of NaN. Hide missing observations with poutine.mask, and "
                    "check that its parameters are valid for all values of the hidden sites."
                )
            if not ((own[0] == first).all() or agree(own[0], first).all()):
                raise ValueError(
                    f"Site {name!r} scored the same values differently in two runs. Draw random numbers only with "
                    "pyro.sample, and do not let the program change its data."
                )
        return log_probs

    def _cut(
        self, designs: list[Design], probes: np.ndarray, log_probs: dict[str, np.ndarray]
    ) -> dict[int, np.ndarray]:
        """Cut the tables out of the designs' scores, and check that they predict the scores of the probes."""

        @functools.cache
        def rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
            return np.tensordot(np.array(strides, np.int64), np.indices(shape), 1)

        tables, first_row = {}, 0
        for design in designs:
            for index in design.factors:
                name, source, position, parents, scope = self.elements[index]
                shape, column = tuple([self.sizes[v] for v in parents]), log_probs[source][first_row:, position]
                tables[index] = np.asarray(column[rows(shape, tuple(map(design.stride, parents)))])
                predicted = tables[index][tuple([probes[:, parent] for parent in parents])]
                if not ((column[-PROBES:] == predicted).all() or agree(column[-PROBES:], predicted).all()):
                    raise ValueError(
                        f"Site {name!r} depends on more than {[self.variables[variable] for variable in scope]}. If "
                        "it reads other elements of its own plate, which declares them independent, use a Python "
                        "loop in place of the plate. Draw random numbers only with pyro.sample."
                    )
            first_row += design.rows
        return tables

    def _score_one(self, states: torch.Tensor, watch: bool = False) -> torch.Tensor:
        parts = states.split([numbers.size for numbers in self.numbers.values()]) if self.numbers else ()
        sites, learned = self.run(dict(zip(self.numbers, parts)), watch).sites, False
        check_same_sites(sites, self.sites)
        for name, site in sites.items() if watch else ():
            known = self.sites[name]
            learned |= not site.parents <= known.parents
            known.parents, known.present = known.parents | site.parents, known.present | site.present
        if learned:
            raise _NewDependence
        return torch.cat([torch.zeros(0), *(sites[name].log_prob.flatten() for name in self.sites)])

    def _widest(self) -> _Element:
        return max(self.elements, key=lambda element: self._entries(element.scope))

    def _too_large(self, element: _Element, reason: str) -> ValueError:
        site, scope = element.site, element.scope
        names = ", ".join(self.variables[variable] for variable in scope[:4]) + ", ..." * (len(scope) > 4)
        return ValueError(
            f"Site {site!r} involves {len(scope)} hidden variables ({names}), so {reason}. Once a value reaches "
            "Python (`if z:`, `z.item()`, indexing a list), every later site counts as depending on it: index a "
            "tensor or use torch.where instead. A site outside a plate depends on all of that plate: move it "
            "inside, or use a Python loop. A function of many variables can be built up through further sites."
        )
