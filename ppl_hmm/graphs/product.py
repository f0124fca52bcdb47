"""String a program's hidden sites into chains, whose state at a step holds all that later steps still read.

A *variable* is a site that comes again at each step, or one that stands for a whole sequence. A *role* is a variable
and a lag. The chain's state has a digit for each role, with those of lag 0 last.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ppl_hmm.graphs.recording import NotOneChain, Statement
from ppl_hmm.kernels.transitions import MOST_STATES

Role = tuple[int, int]
_NUMBER = re.compile(r"(\d+)")


@dataclass
class Strand:
    """Hidden sites that hang together. Each element of its plates runs through its steps."""

    variables: dict[str, dict[int, Statement]]  # by name, the site at each step
    lasting: set[str]  # the variables that are drawn once, at step 0
    plates: dict[str, int]  # their sizes, the outermost first

    @property
    def steps(self) -> int:
        return 1 + max(map(max, self.variables.values()))

    @property
    def elements(self) -> int:
        return math.prod(self.plates.values())

    @property
    def sizes(self) -> list[int]:
        return [next(iter(sites.values())).states for sites in self.variables.values()]


class Product:
    """The strands of these statements, and the states that they share."""

    def __init__(self, statements: Mapping[str, Statement]) -> None:
        hidden = [site for site in statements.values() if site.states]
        emitters = [site for site in statements.values() if site.parents and not site.states]
        joint = {parent for site in emitters if len(site.parents) > 1 for parent in site.parents}
        self.strands = [_strand(sites, joint) for sites in _components(hidden, emitters)]
        if any(strand.sizes != self.strands[0].sizes for strand in self.strands):
            self.strands = [_strand(hidden, joint)]  # chains of different sizes run side by side
        self.sizes, self.names = self.strands[0].sizes, list(self.strands[0].variables)
        self._homes = {
            site.name: (number, variable, None if name in strand.lasting else step)
            for number, strand in enumerate(self.strands)
            for variable, (name, sites) in enumerate(strand.variables.items())
            for step, site in sites.items()
        }
        self.places = {site.name: self._place(site) for site in (*hidden, *emitters)}
        self.roles = self._roles_for([*hidden, *emitters])
        self.shape = [self.sizes[variable] for variable, _ in self.roles]
        self.size, self.current = math.prod(self.shape), math.prod(self.sizes)
        self.digits = dict(zip(self.roles, np.indices(self.shape).reshape(len(self.roles), -1)))

    def _place(self, site: Statement) -> tuple[int, int]:
        """Its strand and its step."""
        homes = [self._homes[name] for name in site.parents | ({site.name} if site.states else set())]
        number, step = homes[0][0], max(step or 0 for *_, step in homes)
        if site.states and step != (self._homes[site.name][2] or 0):
            raise NotOneChain(f"site {site.name!r} depends on a site that its name puts at a later step")
        if not site.states and not self.strands[number].plates.items() <= plate_sizes(site).items():
            raise NotOneChain(f"site {site.name!r} reads {min(site.parents)!r} from outside the chain's plates")
        return number, step

    def variable_of(self, site: Statement) -> int:
        return self._homes[site.name][1]

    def roles_at(self, site: Statement) -> dict[str, Role]:
        """Of its parents."""
        now, homes = self.places[site.name][1], {name: self._homes[name] for name in site.parents}
        return {name: (variable, 0 if step is None else now - step) for name, (_, variable, step) in homes.items()}

    def _roles_for(self, sites: list[Statement]) -> list[Role]:
        kept, farthest = [1] * len(self.sizes), ""
        for site in sites:
            for parent, (variable, lag) in self.roles_at(site).items():
                if (needed := lag + (not site.states)) > kept[variable]:  # a move also reads the state that it leaves
                    kept[variable], farthest = needed, f", as {site.name!r} reads {parent!r}"
        if (size := math.prod(size**count for size, count in zip(self.sizes, kept))) > MOST_STATES:
            parts = [
                f"{name!r} has {size}" + f" for each of {count} steps" * (count > 1)
                for name, size, count in zip(self.names, self.sizes, kept)
            ]
            total = f"{size:,}" if size < 10**15 else f"about 10^{math.log10(size):.0f}"
            raise NotOneChain(
                f"its hidden sites make a chain of {total} states, past the limit of {MOST_STATES:,}: "
                f"{', '.join(parts[:6])}{', ...' * (len(parts) > 6)}{farthest}. Use fewer states or a shorter history"
            )
        return [(v, lag) for lag in reversed(range(max(kept))) for v, count in enumerate(kept) if lag < count]

    def digit_of_move(self, role: Role) -> np.ndarray:
        """Of a move (from any state, to the variables' next values), in an array that broadcasts to that shape."""
        variable, lag = role
        return self.digits[variable, lag - 1][:, None] if lag else self.digits[role][None, : self.current]

    @property
    def targets(self) -> np.ndarray:
        """The state that each such move leads to."""
        return np.ravel_multi_index(np.broadcast_arrays(*map(self.digit_of_move, self.roles)), self.shape)


def plate_sizes(site: Statement) -> dict[str, int]:
    return {plate: site.batch[site.plates[plate]] for plate in sorted(site.plates, key=site.plates.__getitem__)}


def _components(hidden: list[Statement], emitters: list[Statement]) -> list[list[Statement]]:
    numbers = {site.name: number for number, site in enumerate(hidden)}
    scopes = [[site.name, *site.parents] for site in hidden] + [list(site.parents) for site in emitters]
    links = np.array([(numbers[scope[0]], numbers[name]) for scope in scopes for name in scope])
    found = defaultdict(list)
    for site, part in zip(
        hidden, connected_components(coo_array((np.ones(len(links)), links.T), [len(hidden)] * 2))[1]
    ):
        found[part].append(site)
    return list(found.values())


def _strand(sites: list[Statement], joint: set[str]) -> Strand:
    """`joint` are the sites that emit together with another."""
    is_first_order = all(
        later.parents == {site.name} and later.states == site.states for site, later in pairwise(sites)
    )
    if is_first_order and not any(site.name in joint or site.plates != sites[0].plates for site in sites):
        return Strand(
            {_NUMBER.sub("", sites[0].name).strip("_ "): dict(enumerate(sites))}, set(), plate_sizes(sites[0])
        )
    variables, lasting = _by_name(sites)
    plates = max(map(plate_sizes, sites), key=len)
    outer = [variables[name][0].plates for name in lasting]
    plates = dict(sorted(plates.items(), key=lambda plate: -sum(plate[0] in own for own in outer)))
    for name, own in variables.items():
        for site in own.values():
            if plate_sizes(site) != dict(list(plates.items())[: len(site.plates) if name in lasting else None]):
                raise NotOneChain(
                    f"the plates of site {site.name!r} do not nest with those of its chain, {list(plates)}"
                )
            if site.states != (first := next(iter(own.values()))).states:
                raise NotOneChain(
                    f"the sites {first.name!r} ({first.states} states) and {site.name!r} ({site.states} states) "
                    "differ. Give them the same states, with zeros for those that cannot occur"
                )
    return Strand(variables, lasting, plates)


def _by_name(sites: list[Statement]) -> tuple[dict[str, dict[int, Statement]], set[str]]:
    """Sites whose names differ only in one number are one variable. A poor guess makes a chain large, never wrong."""
    alike = defaultdict(list)
    for site in sites:
        parts = _NUMBER.split(site.name)
        alike[tuple(parts[::2])].append((site.name, parts))
    names, numbers = {}, {}
    for own in (own for own in alike.values() if len(own) > 1):
        place = max(range(1, len(own[0][1]), 2), key=lambda place: len({parts[place] for _, parts in own}))
        for name, parts in own:
            names[name], numbers[name] = "".join([*parts[:place], "{t}", *parts[place + 1 :]]), int(parts[place])
    ranks = {number: rank for rank, number in enumerate(sorted(set(numbers.values())))}
    steps = {name: ranks[number] for name, number in numbers.items()}
    variables: dict[str, dict[int, Statement]] = defaultdict(dict)
    lasting = set()
    for site in sites:
        if site.name not in steps and (earlier := [steps[parent] for parent in site.parents if parent in steps]):
            steps[site.name] = max(earlier)  # it comes once, in the middle or at the end
        if site.name not in steps:
            lasting.add(site.name)
        if (other := variables[names.get(site.name, site.name)].setdefault(steps.get(site.name, 0), site)) is not site:
            raise NotOneChain(f"the names {other.name!r} and {site.name!r} give the same step")
    return dict(variables), lasting
