"""A recorded loop's moves and emissions, at any values of its unknowns, without running the program again."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_hmm import _compat
from ppl_hmm.chain.declaration import as_square, normalised
from ppl_hmm.chain.observed import Observed, from_steps
from ppl_hmm.graphs.cells import Cells, by_element
from ppl_hmm.graphs.expressions import Built, Expressions, Node, Routine, Stacking, filled, form_of, mapped
from ppl_hmm.graphs.loop_chain import Scored
from ppl_hmm.graphs.product import Product, Role, plate_sizes
from ppl_hmm.graphs.recording import NotOneChain, Statement
from ppl_hmm.graphs.site_scores import MAX_LOG_PROBS
from ppl_hmm.kernels.transitions import SAME_MATRIX

Values = Mapping[str, Tensor]
_Member = tuple[Statement, tuple[Node, ...]]


class Group:
    """Sites whose expressions read the same roles and have the same shapes. Each distinct one is an entry of their
    table, or an entry for each element if it varies over the strand's plates."""

    def __init__(self, members: list[_Member], trailing: Sequence[int], product: Product, cells: Cells) -> None:
        (site, roots), self._trailing = members[0], trailing
        self.sites, self._lanes, self._batch = [site for site, _ in members], cells.lanes(site), len(site.batch)
        self._roles: list[Role] = sorted(frozenset().union(*[root.hidden for root in roots]))
        self._sizes = [product.sizes[variable] for variable, _ in self._roles]
        numbers = {own: number for number, own in enumerate(dict.fromkeys(own for _, own in members))}
        stacked = Stacking()
        self._routine = Routine([stacked(column[:1] if len(set(column)) == 1 else column) for column in zip(*numbers)])
        varies = any(
            dim is not None and len(root.shape) - own >= -dim and root.shape[dim - own] > 1
            for root, own in zip(roots, trailing)
            for dim, _ in self._lanes
        )
        elements = math.prod(size for _, size in self._lanes)
        self._shape = (len(numbers), elements if varies else 1)
        self.count = math.prod(self._shape)
        self.entries = np.add.outer([numbers[own] * self._shape[1] for _, own in members], np.arange(elements) * varies)
        if site.name in product.places:
            self.cells = np.add.outer([cells.of(site).start for site in self.sites], np.arange(elements))
        check_size(site, len(numbers) * math.prod(self._sizes) * max([1, *[math.prod(root.shape) for root in roots]]))

    def codes(self, digit_of: Callable[[Role], np.ndarray]) -> Any:
        """Which of its roles' joint values these digits make."""
        return sum(digit_of(role) * math.prod(self._sizes[place + 1 :]) for place, role in enumerate(self._roles))

    def tables(self, values: Values) -> list[Tensor]:
        """For each expression: (entries or 1, the roles' values, *the batch outside the strand's plates, *trailing)."""

        def at(digits: Tensor) -> tuple[Tensor, ...]:
            return self._routine({**values, **dict(zip(self._roles, digits))})

        with _compat.own_validation_default(False):
            if self._roles:
                found = mapped(at, (0,), torch.from_numpy(np.indices(self._sizes).reshape(len(self._sizes), -1).T))
            else:
                found = [each[None] for each in self._routine(values)]
        tables = []
        for table, trailing in zip(found, self._trailing):
            table = by_element(table.flatten(0, 1), self._lanes, self._batch, trailing).unflatten(0, table.shape[:2])
            if (table := table.movedim(0, 2)).shape[:2] != (1, 1):
                table = table.expand(*self._shape, *table.shape[2:])
            tables.append(table.flatten(0, 1))
        return tables


def check_size(site: Statement, count: int) -> None:
    if count > MAX_LOG_PROBS:
        raise NotOneChain(
            f"site {site.name!r} and the steps like it need a table of {count:,} numbers, past the limit of "
            f"{MAX_LOG_PROBS:,}. Use fewer states or sequences at a time, or let fewer things change by step"
        )


class Tabulator:
    """Sorts sites into groups, by their expressions with each state named for its role."""

    def __init__(self, expressions: Expressions, product: Product, cells: Cells) -> None:
        self._expressions, self.product, self.cells = expressions, product, cells

    def groups(self, members: list[_Member], trailing: Sequence[int]) -> list[Group]:
        found = defaultdict(list)
        for site, roots in members:
            roles = self.product.roles_at(site) if site.parents else {}
            roots = tuple([self._expressions.renamed(root, roles) for root in roots])
            shapes = (len(site.batch), self.cells.lanes(site), *[root.shape for root in roots])
            found[frozenset(roles.values()), site.is_log, shapes].append((site, roots))
        return [Group(own, trailing, self.product, self.cells) for own in found.values()]


def _picked(table: Tensor, dim: int, index: np.ndarray) -> Tensor:
    is_whole = len(index) == table.shape[dim] and (index == np.arange(len(index))).all()
    return table if is_whole else table.index_select(dim, torch.as_tensor(np.array(index), device=table.device))


class Moves:
    """The distinct rows of pi and the distinct matrices, each a product over the variables."""

    def __init__(self, tabulator: Tabulator) -> None:
        self._product = product = tabulator.product
        cells, self.groups, chosen, entries_in_all = tabulator.cells, [], [], 0
        for variable in range(len(product.sizes)):
            sites = [site for strand in product.strands for site in list(strand.variables.values())[variable].values()]
            self.groups.append(groups := tabulator.groups([(site, (site.score,)) for site in sites], [1]))
            # Two more entries: a variable with no site at a step is put at 0, and one that lasts stays as it is.
            ends = np.cumsum([0, *[group.count for group in groups]])
            entries = np.full(cells.count, ends[-1])
            for group, first in zip(groups, ends):
                entries[group.cells] = first + group.entries
            chosen.append(np.where(cells.is_drawn[:, variable], entries[cells.rows], ends[-1] + 1))
            entries_in_all += int(ends[-1]) + 4 * variable  # with room for the two, and for the partial products
            check_size(sites[0], entries_in_all * product.size * product.current)
        by_row, is_move = np.stack(chosen, 1), cells.steps.positions()[1] > 0
        starts = by_row[~is_move]
        self._starts = starts[:1] if (starts == starts[0]).all() else starts
        self._matrices, numbers = np.unique(
            by_row[is_move] if is_move.any() else starts[:1], axis=0, return_inverse=True
        )
        check_size(sites[0], len(self._matrices) * product.size**2)
        self.which = SAME_MATRIX
        if len(self._matrices) > 1:
            self.which = np.zeros(len(by_row), np.int64)
            self.which[is_move] = numbers.ravel()

    def __call__(self, values: Values) -> tuple[Tensor, Tensor]:
        product = self._product
        factors = [self._factor(variable, values) for variable in range(len(product.sizes))]
        pi = reduce(torch.mul, [_picked(own[:, 0], 0, entries) for own, entries in zip(factors, self._starts.T)])
        A = reduce(torch.mul, [_picked(own, 0, entries) for own, entries in zip(factors, self._matrices.T)])
        if product.size > product.current:
            pi, A = torch.nn.functional.pad(pi, (0, product.size - product.current)), as_square(A, product.targets)
        return pi[0] if len(pi) == 1 else pi, A[0] if len(A) == 1 else A

    def _factor(self, variable: int, values: Values) -> Tensor:
        """(entries, states, the variables' next values)."""
        product, parts = self._product, []
        shape, own = (product.size, product.current), product.digit_of_move((variable, 0))
        for group in self.groups[variable]:
            (table,) = group.tables(values)
            if group.sites[0].is_log:
                table = table.exp()
            elif len(product.sizes) > 1:  # alone, they stay the very site that was sampled, which shows conjugacy
                table = normalised(table)
            codes = np.broadcast_to(group.codes(product.digit_of_move) * product.sizes[variable] + own, shape)
            parts.append(_picked(table.double().flatten(1), 1, codes.ravel()).unflatten(1, shape))
        if len(product.sizes) > 1:
            fixed = np.stack([np.broadcast_to(own == 0, shape), own == product.digit_of_move((variable, 1))])
            parts.append(torch.tensor(fixed, dtype=torch.float64, device=parts[0].device))
        return torch.cat(parts)


class Scores:
    """Any observed sites, as a table of their log densities."""

    sites = None

    def __init__(self, tabulator: Tabulator, sites: list[Statement], cause: str) -> None:
        self._product, self._cells, self._cause = tabulator.product, tabulator.cells, cause
        self._groups = tabulator.groups([(site, (site.score,)) for site in sites], [0])
        self._names, steps = frozenset(site.name for site in sites), self._cells.steps
        for site in sites[:1]:
            check_size(site, len(steps.values) * self._product.size)
        # The values only say which steps are missing. With none seen, the scores are all zero and none need be.
        self._seen = torch.tensor(steps.values)
        self.observed = from_steps(self._seen.nan_to_num() if self._seen.isnan().all() else self._seen, steps, None)

    def __call__(self, values: Values) -> Scored:
        size, total = self._product.size, None
        for group in self._groups:
            table, rows = group.tables(values)[0], self._cells.row_of[group.cells]
            table = _picked(table.reshape(*table.shape[:2], -1).sum(-1), 0, group.entries[rows >= 0])
            table = _picked(table, 1, group.codes(self._product.digits.__getitem__))
            total = (
                torch.zeros(len(self._seen), size, dtype=table.dtype, device=table.device) if total is None else total
            )
            total = total.index_add(0, torch.as_tensor(rows[rows >= 0], device=table.device), table)
        total = torch.zeros(len(self._seen), size, dtype=torch.float64) if total is None else total
        return Scored(total, self._seen, self._names, self._cause)


class OnlyScores(Exception):
    """Why the observed sites are not one distribution."""


class Emission:
    """One observed site a step, as the distribution that `hidden_chain` would take."""

    def __init__(self, tabulator: Tabulator, sites: list[Statement]) -> None:
        self._product, cells = tabulator.product, tabulator.cells
        if not sites:
            raise OnlyScores("no site that it observes depends on a state")
        if len({cells.of(site).start for site in sites}) < len(sites):
            raise OnlyScores("a step observes several sites")
        members, forms = [], set()
        for site in sites:
            if site.built is None or any(lag for _, lag in self._product.roles_at(site).values()):
                raise OnlyScores(
                    f"site {site.name!r} reads an earlier state, observes what depends on an unknown, or has a "
                    "distribution that is not one of Pyro's own as it was constructed"
                )
            if math.prod(site.batch) > math.prod(plate_sizes(site).values()):
                raise OnlyScores(f"site {site.name!r} observes several values that no pyro.plate declares")
            roots: list[Node] = []
            dims = {dim for dim, _ in cells.lanes(site)}
            others = tuple([size for dim, size in enumerate(site.batch, -len(site.batch)) if dim not in dims])
            forms.add((form_of(site.built, roots), tuple(_trailing(site.built)), _squeezed(others), site.event))
            members.append((site, tuple(roots)))
        if len(forms) > 1:
            raise OnlyScores("its steps observe different families or shapes")
        self.sites = None
        if self._product.size == self._product.current and not any(strand.plates for strand in self._product.strands):
            names = {cells.of(site).start: site.name for site in sites}
            self.sites = np.array([names.get(cell) for cell in cells.rows])
        self._form, self._trailing, self._inner, event = forms.pop()
        self._groups = tabulator.groups(members, self._trailing)
        self.observed = self._observed(cells, sites, event)
        entries, ends = np.full(cells.count, -1), np.cumsum([0, *[group.count for group in self._groups]])
        for group, first in zip(self._groups, ends):
            entries[group.cells] = first + group.entries
        if ends[-1] > 1 and entries[cells.rows].min() < 0:
            raise OnlyScores("its emission changes by step, and some steps have no observed site")
        steps = cells.steps
        rows = steps.offsets[:-1, None] + np.minimum(np.arange(self.observed.longest), steps.lengths[:, None] - 1)
        self._entries = entries[cells.rows[rows if steps.several else rows[0]]] if ends[-1] > 1 else None
        size = len(cells.rows) if self._entries is None else rows.size * math.prod((*self._inner, *event))
        check_size(sites[0], size * self._product.size)

    def _observed(self, cells: Cells, sites: list[Statement], event: tuple[int, ...]) -> Observed:
        values, kinds = np.full((cells.count, math.prod((*self._inner, *event))), np.nan), set()
        for site in sites:
            present = cells.spread(site, site.present)
            if len(self._inner) > 1 or event:  # a row of numbers may have gaps
                if (present != present[:, :1]).any():
                    raise OnlyScores(f"a mask hides only a part of a step of site {site.name!r}")
                present = present[:, :1]
            values[cells.of(site)] = np.where(present, cells.spread(site, site.value, event), np.nan)
            kinds.add(site.value.dtype.kind)
        values = values[cells.rows].reshape(-1, *self._inner, *event)
        values = values.astype(np.int64) if kinds <= {"i", "u"} and not np.isnan(values).any() else values
        return from_steps(torch.from_numpy(values), replace(cells.steps, values=values), None)

    def __call__(self, values: Values) -> Any:
        columns = zip(*[self._arguments(group, values) for group in self._groups])
        emission = filled(self._form, map(self._by_step, columns))
        leading = emission.batch_shape[: len(emission.batch_shape) - len(self._inner)]
        if emission.batch_shape != (*leading, *self._inner):
            emission = emission.expand((*leading, *self._inner))
        return emission.to_event(len(self._inner)) if self._inner else emission

    def _arguments(self, group: Group, values: Values) -> Iterator[tuple[Tensor, int]]:
        """Each as (entries or 1, states, *inner plates, *its own dimensions), and the group's entries."""
        site, codes = group.sites[0], group.codes(self._product.digits.__getitem__)
        lanes = {site.plates[plate] for plate in self._product.strands[self._product.places[site.name][0]].plates}
        others = [size for dim, size in enumerate(site.batch, -len(site.batch)) if dim not in lanes]
        for table in group.tables(values):
            table = table[(slice(None), slice(None), *[slice(None) if size > 1 else 0 for size in others])]
            yield _picked(table, 1, codes), group.count

    def _by_step(self, parts: tuple[tuple[Tensor, int], ...]) -> Tensor:
        if self._entries is None:
            return parts[0][0][0]
        if len(parts) == 1 == len(table := parts[0][0]):
            return table[(None,) * (self._entries.ndim - 1)]
        shape = np.broadcast_shapes(*[table.shape[1:] for table, _ in parts])
        tables = [table.expand(count, *shape) for table, count in parts]
        table = torch.cat(tables) if len(tables) > 1 else tables[0]
        return _picked(table, 0, self._entries.ravel()).unflatten(0, self._entries.shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([size for size in shape if size > 1])


def _trailing(built: Built, more: int = 0) -> Iterator[int]:
    """For each of its tensors, how many dimensions follow the site's batch."""
    constraints = built.kind.arg_constraints if built.kind is not dist.Uniform else dict.fromkeys(("low", "high"))  # type: ignore[attr-defined]
    for name, argument in built.arguments.items():
        if type(argument) is Built and built.kind is not dist.MaskedDistribution:
            events = built.arguments.get("reinterpreted_batch_ndims", 0) + (name == "component_distribution")
            yield from _trailing(argument, more + events)
        elif type(argument) in (Built, Node):
            if built.kind in (dist.Unit, dist.Delta) or not isinstance(constraints, dict) or name not in constraints:
                raise OnlyScores(f"it observes a {built.kind.__name__}, which has no form with a dimension of states")
            yield more + getattr(constraints[name], "event_dim", 0)
