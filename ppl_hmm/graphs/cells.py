"""Where each element of each site lies among a chain's steps. A *cell* is one element of a strand at one step."""

import math
from collections.abc import Mapping
from itertools import product as each_of
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.graphs.product import Product, Strand, plate_sizes
from ppl_hmm.graphs.recording import Statement

Lanes = tuple[tuple[int | None, int], ...]  # for each plate of a strand, a site's dimension if it has one, and its size


def by_element(table: Any, lanes: Lanes, batch: int, trailing: int = 0) -> Any:
    """An array or tensor (entries, *batch, *trailing) as (entries, elements or 1, *the other batch, *trailing).

    Its batch dimensions may be fewer than `batch`, or of size 1.
    """
    spare = sum(dim is None for dim, _ in lanes)
    shape = (len(table), *[1] * (spare + batch + trailing + 1 - table.ndim), *table.shape[1:])
    spares = iter(range(1, spare + 1))
    axes = [next(spares) if dim is None else len(shape) - trailing + dim for dim, _ in lanes]
    order = [0, *axes, *[axis for axis in range(1, len(shape)) if axis not in axes]]
    rest, is_array = [shape[axis] for axis in order[1 + len(axes) :]], isinstance(table, np.ndarray)
    table = table.reshape(shape).transpose(order) if is_array else table.reshape(shape).permute(order)
    if any(shape[axis] > 1 for axis in axes):
        full = (len(table), *[size for _, size in lanes], *rest)
        table = np.broadcast_to(table, full) if is_array else table.expand(full)
    return table.reshape(len(table), math.prod(table.shape[1 : 1 + len(axes)]), *rest)


class Cells:
    """`rows` are the cells of the sequences, end to end. A sequence ends at its last site that is not masked.

    The elements that share a hidden site, as a group's members may, follow each other in one sequence.
    """

    def __init__(self, statements: Mapping[str, Statement], product: Product) -> None:
        self._product, strands = product, product.strands
        self._starts = offsets_of([strand.steps * strand.elements for strand in strands])
        self.count = int(self._starts[-1])
        is_present, self.seen = np.zeros(self.count, bool), np.full(self.count, np.nan)
        for site in reversed([statements[name] for name in product.places]):
            present = self.spread(site, site.present)
            if not (site.states and len(site.plates) < len(self.lanes(site))):
                is_present[self.of(site)] |= present.any(1)
            if not site.states:
                first = self.spread(site, _first_numbers(site))[np.arange(len(present)), present.argmax(1)]
                self.seen[self.of(site)] = np.where(present.any(1), first, self.seen[self.of(site)])
        if not is_present.any():
            raise ValueError("data: expected at least one step, but the program masks them all.")
        parts = [self._rows_of(number, is_present) for number in range(len(strands))]
        self.rows, self.is_drawn, is_first, names = (np.concatenate(each) for each in zip(*parts))
        self.row_of = np.full(self.count, -1)
        self.row_of[self.rows] = np.arange(len(self.rows))
        offsets = np.append(np.flatnonzero(is_first), len(self.rows))
        if len(product.names) == 1:
            index = pd.Index(names[:, 0].tolist(), name="site")
        else:
            index = pd.MultiIndex.from_arrays([pd.Index(own, dtype=object) for own in names.T], names=product.names)
        several = len(offsets) > 2 or any(strand.plates for strand in strands)
        self.steps = Steps(self.seen[self.rows], offsets, several, index=index)

    def of(self, site: Statement) -> slice:
        """Its cells."""
        number, step = self._product.places[site.name]
        count = self._product.strands[number].elements
        return slice(first := int(self._starts[number]) + step * count, first + count)

    def lanes(self, site: Statement) -> Lanes:
        if site.name not in self._product.places:
            return ()
        plates = self._product.strands[self._product.places[site.name][0]].plates
        return tuple([(site.plates.get(plate), size) for plate, size in plates.items()])

    def spread(self, site: Statement, array: Any, event: tuple[int, ...] = ()) -> np.ndarray:
        """What broadcasts to the site's shape, as (its cells, its entries in each)."""
        lanes, array = self.lanes(site), np.broadcast_to(array, (*site.batch, *event))
        if not lanes:
            return array.reshape(1, -1)
        array = by_element(array[None], lanes, len(site.batch), len(event))[0]
        return np.broadcast_to(array.reshape(len(array), -1), (math.prod(size for _, size in lanes), array[0].size))

    def _rows_of(self, number: int, is_present: np.ndarray) -> tuple[np.ndarray, ...]:
        """A strand's cells in order; whether each variable is drawn there; where sequences start; the sites' names."""
        strand = self._product.strands[number]
        cells = np.arange(*self._starts[number : number + 2]).reshape(strand.steps, -1).T
        element, step = np.nonzero(np.logical_or.accumulate(is_present[cells][:, ::-1], 1)[:, ::-1])
        is_first, is_drawn, names = step == 0, [], []
        for name, sites in strand.variables.items():
            site = next(iter(sites.values()))
            own = element // (strand.elements // math.prod(plate_sizes(site).values()))
            if name in strand.lasting:
                is_drawn.append(np.diff(own, prepend=-1) != 0)
                is_first &= is_drawn[-1]
            else:
                is_drawn.append(np.ones(len(step), bool))
            stems = np.array([sites[t].name if t in sites else "" for t in range(strand.steps)], object)
            stems = stems[step * (name not in strand.lasting)]
            names.append(np.where(stems == "", "", stems + _suffixes(strand, site)[own]))
        return cells[element, step], np.stack(is_drawn, 1), is_first, np.stack(names, 1)


def _suffixes(strand: Strand, site: Statement) -> np.ndarray:
    """What follows a site's name for each of its elements, in the strand's order: "[3]" in a plate."""
    plates = [plate for plate in strand.plates if plate in site.plates]
    order = [plates.index(plate) for plate in plate_sizes(site)]
    indices = each_of(*[range(strand.plates[plate]) for plate in plates])
    return np.array([str([index[axis] for axis in order]) if plates else "" for index in indices], object)


def _first_numbers(site: Statement) -> np.ndarray:
    """The first number that each element observes, or zero for a factor."""
    numbers = site.value[(..., *[0] * len(site.event))] if site.value.size else np.zeros(())
    return np.where(np.isfinite(numbers), numbers, 0.0)
