"""Read a Pyro program of discrete hidden sites as variables and log tables.

One watched run shows what each site depends on. The tables are then filled by running the program on a few joint
assignments, all at once under `torch.vmap`, so each sees values of the ordinary shape and the program need not be
written for enumeration. A program that `vmap` cannot run, as when it branches on a value, is run on them one by one.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ppl_hmm.chain.running import isolated
from ppl_hmm.graphs.clustering import Scope
from ppl_hmm.graphs.designs import Design, cover
from ppl_hmm.graphs.sites import Site, changing_site, run_sites

NO_DATA: Any = object()

MAX_TABLE = 2**20  # entries in one factor
MAX_SCORES = 10**8  # assignments in a design times site elements: what must fit in memory
MAX_REPLAYS = 5_000  # runs of a program that must see one assignment at a time
BATCH_ENTRIES = 2**23  # bounds the intermediate tensors of a batched run
PROBES = 16  # random assignments on which the tables must reproduce the program

Runner = Callable[[Mapping[str, torch.Tensor] | None, bool], dict[str, Site]]


class Factor(NamedTuple):
    """The log probability of one element of one site."""

    name: str  # "x", or "x[3]" for an element
    site: str
    scope: tuple[str, ...]  # the parents in program order, then the element itself if it is hidden
    log_table: torch.Tensor  # float64, an axis for each of `scope`; differentiable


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
    with isolated():
        sites = run(None, True)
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
    scope: Scope


class _Reading:
    """One attempt to fill the tables, given what is known of the sites' dependence."""

    def __init__(self, run: Runner, sites: dict[str, Site]) -> None:
        self.run, self.sites, self.replays = run, sites, 0
        self.variables: list[str] = []
        self.supports: list[torch.Tensor] = []
        self.numbers: dict[str, np.ndarray] = {}  # the variables of each hidden site, in its shape
        for name, site in sites.items():
            if site.support is not None:
                count = math.prod(site.shape)
                self.numbers[name] = np.arange(count).reshape(site.shape) + len(self.variables)
                self.variables += element_names(name, site)
                self.supports += [site.support] * count
        self.sizes = [support.shape[0] for support in self.supports]
        self.elements = [element for name in sites for element in self._elements(name)]

    def tabulate(self) -> ProgramFactors:
        tables: dict[int, torch.Tensor] = {}
        for design in cover(self.sizes, [element.scope for element in self.elements]):
            states = self._assignments(design)
            scores = self._score(torch.from_numpy(states))
            with torch._C.DisableTorchFunction():  # the scores are in float64 already
                tables |= self._cut(design, states[design.rows :], scores)
        # As in Pyro's enumeration, a masked hidden element is left out unless something uses it.
        factors, used = [], set[int]()
        for index, (name, source, position, scope) in reversed(list(enumerate(self.elements))):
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
        for position, index in enumerate(_indices(site)):
            scope = []
            for numbers, shared in parents:
                within = tuple(index[shared[axis]] if axis in shared else slice(None) for axis in range(numbers.ndim))
                scope += numbers[(*within, ...)].ravel().tolist()
            scope.sort()
            if site.support is not None:
                scope.append(int(self.numbers[name][index]))
            if math.prod([self.sizes[variable] for variable in scope]) > MAX_TABLE:
                raise self._too_large(name, scope, f"its table would have more than {MAX_TABLE:,} entries")
            yield _Element(_element_name(name, index), name, position, tuple(scope))

    def _assignments(self, design: Design) -> np.ndarray:
        """Return the design's (rows, variables) assignments, followed by the probes."""
        sizes = np.array(self.sizes, np.int64)
        if design.rows * sum(math.prod(site.shape) for site in self.sites.values()) > MAX_SCORES:
            raise self._too_large(*self._widest(), f"the program would be scored more than {MAX_SCORES:,} times")
        probes = np.random.default_rng(0).integers(sizes, size=(PROBES, len(sizes)))
        return np.concatenate([design.states(sizes), probes])

    def _cut(self, design: Design, probes: np.ndarray, scores: dict[str, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Cut the design's tables out of the scores, and check that they predict the scores of the probes."""
        plain = {name: score.detach().cpu().numpy() for name, score in scores.items()}

        @functools.cache
        def rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
            return np.tensordot(np.array(strides, np.int64), np.indices(shape), 1)

        for name, site in self.sites.items():
            if np.isnan(plain[name]).any():
                raise ValueError(
                    f"Site {name!r} has a log probability of NaN. Hide missing observations with poutine.mask, and "
                    "check that its parameters are valid for all values of the hidden sites."
                )
            first = site.log_prob.detach().cpu().numpy()  # row 0 repeats the first run
            if not (np.array_equal(plain[name][0], first) or agree(plain[name][0], first).all()):
                raise ValueError(
                    f"Site {name!r} scored the same values differently in two runs. Draw random numbers only with "
                    "pyro.sample, and do not let the program change its data."
                )
        tables, actual, predicted = {}, [], []
        first_probe = design.rows
        for index in design.factors:
            _, source, position, scope = self.elements[index]
            shape, strides = tuple(self.sizes[variable] for variable in scope), tuple(map(design.stride, scope))
            tables[index] = scores[source].take(
                torch.as_tensor(rows(shape, strides) * plain[source].shape[1] + position)
            )
            actual.append(plain[source][first_probe:, position])
            predicted.append(plain[source][probes[:, list(scope)] @ np.array(strides, np.int64), position])
        agrees = agree(actual, predicted).all(axis=1)
        if not agrees.all():
            name, _, _, scope = self.elements[design.factors[agrees.argmin()]]
            raise ValueError(
                f"Site {name!r} depends on more than {[self.variables[variable] for variable in scope]}. If it "
                "reads other elements of its own plate, which declares them independent, use a Python loop in place "
                "of the plate. Draw random numbers only with pyro.sample."
            )
        return tables

    def _score(self, states: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each site's (rows, elements) log probabilities under the (rows, variables) assignments."""
        widest = max([1, *self.sizes]) * max([1, *(math.prod(site.shape) for site in self.sites.values())])
        batched = torch.vmap(
            functools.partial(self._score_one, watch=False), chunk_size=max(1, BATCH_ENTRIES // widest)
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # vmap is not the user's choice
                return batched(states)
        except Exception as unbatchable:  # if it is a true error, it comes back below with a plain traceback
            self.replays += len(states)
            if self.replays > MAX_REPLAYS:
                reason = f"the program must be run on one assignment at a time, more than {MAX_REPLAYS:,} times"
                raise self._too_large(*self._widest(), reason) from unbatchable
        runs = [self._score_one(row, watch=True) for row in states]
        return {name: torch.stack([scores[name] for scores in runs]) for name in self.sites}

    def _score_one(self, states: torch.Tensor, watch: bool) -> dict[str, torch.Tensor]:
        parts = states.split([numbers.size for numbers in self.numbers.values()]) if self.numbers else ()
        sites, learned = self.run(dict(zip(self.numbers, parts)), watch), False
        for name in [*self.sites, *sites]:
            if name not in sites or name not in self.sites or not sites[name].is_like(self.sites[name]):
                raise changing_site(name)
        for name, site in sites.items() if watch else ():
            known = self.sites[name]
            learned |= not site.parents <= known.parents
            known.parents, known.present = known.parents | site.parents, known.present | site.present
        if learned:
            raise _NewDependence
        return {name: site.log_prob for name, site in sites.items()}

    def _widest(self) -> tuple[str, Scope]:
        widest = max(self.elements, key=lambda element: math.prod([self.sizes[v] for v in element.scope]))
        return widest.site, widest.scope

    def _too_large(self, site: str, scope: Scope | list[int], reason: str) -> ValueError:
        names = ", ".join(self.variables[variable] for variable in scope[:4]) + ", ..." * (len(scope) > 4)
        return ValueError(
            f"Site {site!r} involves {len(scope)} hidden variables ({names}), so {reason}. Once a value reaches "
            "Python (`if z:`, `z.item()`, indexing a list), every later site counts as depending on it: index a "
            "tensor or use torch.where instead. A site outside a plate depends on all of that plate: move it "
            "inside, or use a Python loop. A function of many variables can be built up through further sites."
        )


def agree(first: Any, second: Any) -> np.ndarray:
    return np.isclose(first, second, rtol=1e-9, atol=1e-9)


def _indices(site: Site) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, site.shape))


def element_names(name: str, site: Site) -> list[str]:
    return [_element_name(name, index) for index in _indices(site)]


def _element_name(site: str, index: tuple[int, ...]) -> str:
    return f"{site}{list(index)}" if index else site
