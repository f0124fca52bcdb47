"""EM and Gibbs on a Dask bag. Each worker makes the pass that one process would, and the statistics are added up."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from ppl_hmm.data.bags import Partition, Partitions
from ppl_hmm.data.terms import Design
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.engine.on_bag import sized_by_bag
from ppl_hmm.inference.blocks import Blocks
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.output import Variables
from ppl_hmm.kernels.conjugate import Statistics
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Excerpt, Layout, lay_out, own_reads
from ppl_hmm.model.links import Designs
from ppl_hmm.model.observations import Sample
from ppl_hmm.model.priors import Use

NEEDS_SUMS = (
    "data: a Dask bag is learned from by EM and Gibbs alone, which need an HMM whose statistics add up: one A, no "
    "durations, and conjugate priors on families that have them. For any other model or method, pass bag.compute()."
)


class BagProblem(HMMProblem):
    """Its `layout` is that of its outline, which gives the same blocks as all the data."""

    has_data = False

    def __init__(self, model: HMM, bag: Any, use: Use, executor: Any) -> None:
        if not (model.transitions.has_counts and model.has_blocks) or not {*model.moved, "pi"}.isdisjoint(
            model.varying
        ):
            raise ValueError(NEEDS_SUMS)
        partitions = Partitions.of(bag, model.emission.event_dim, model.states, executor)
        self.model, self.use = sized_by_bag(model, partitions), use
        self.source, self.space = _Layouts(partitions.mapped(partial(_layout, self.model))), model.state_space()
        labels, reads = zip(*self.source.gather(partial(_summary, self.model)))
        self._labelled, self._own_reads = np.unique(np.concatenate(labels)), reads[0]
        self.layout = self._layout_of(self.outline.excerpt, np.array([0, len(self.outline.rows)]))
        if self._blocks_on(self.layout).numerical:
            raise ValueError(NEEDS_SUMS)

    @property
    def labelled(self) -> np.ndarray:
        return self._labelled

    def own_reads(self) -> frozenset[tuple[str, int]]:
        return self._own_reads

    def each_layout[Result](self, function: Callable[[Layout], Result]) -> list[Result]:
        return self.source.gather(function)

    @cached_property
    def blocks(self) -> Blocks:
        blocks, parts = self._blocks_on(self.layout), self.source.parts
        blocks.data = BagPasses(
            parts.mapped(partial(_blocks, self._learned, self.use, self.outline.sample), parts.firsts)
        )
        return blocks

    @property
    def density(self) -> Any:
        raise ValueError(NEEDS_SUMS)

    def refuse_impossible(self, values: Values) -> None:
        self.source.gather(partial(_check_possible, self.model, values))

    def observed_data(self) -> Variables:
        return {}

    def release(self) -> None:
        vars(self).pop("blocks", None)
        del self.source.parts


def _layout(model: HMM, partition: Partition) -> Layout:
    return lay_out(model, partition.steps)[1]


def _summary(model: HMM, layout: Layout) -> tuple[np.ndarray, frozenset[tuple[str, int]]]:
    return np.unique(layout.labels) if len(layout.labels) else np.array([-1]), own_reads(model, layout.covariates)


def _blocks(model: HMM, use: Use, sample: Sample, layout: Layout, first: int) -> Blocks:
    return Blocks(model, layout, use, lambda: sample, model.state_space(), first=first)


def _check_possible(model: HMM, values: Values, layout: Layout) -> None:
    BoundHMM(model, layout, values).check_possible()


class _Layouts:
    """Each partition's, on its worker. It is a `Source`."""

    def __init__(self, parts: Partitions) -> None:
        self.parts, self.steps = parts, parts.steps
        self.starting: Designs = {}

    def gather(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self.parts.gather(function, *arguments)

    def excerpt(self, rows: np.ndarray) -> Excerpt:
        """The rows must be in order."""
        firsts = self.parts.firsts
        own = [part - first for part, first in zip(np.split(rows, np.searchsorted(rows, firsts[1:])), firsts)]
        numbers, labels, designs = zip(*self.gather(Layout.excerpt, own))
        joined = {name: [_joined(blocks) for blocks in zip(*[each[name] for each in designs])] for name in designs[0]}
        return Excerpt(np.concatenate(numbers), np.concatenate(labels), joined)

    def extremes(self) -> np.ndarray:
        each = np.array(self.gather(Layout.extremes))
        return np.array([np.fmin.reduce(each[:, 0]), np.fmax.reduce(each[:, 1])])

    def count_seen(self) -> float:
        return sum(self.gather(Layout.count_seen))


def _joined(parts: tuple[Design, ...]) -> Design:
    matrices, exists, groups, codings = zip(*parts)
    groups = None if groups[0] is None else np.concatenate(groups)
    return Design(np.concatenate(matrices), np.concatenate(exists), groups, codings[0])


class BagPasses:
    """The loops' `Data`. Only theta goes out, and only the statistics come back."""

    def __init__(self, parts: Partitions) -> None:
        self._parts = parts

    def expected(self, theta: np.ndarray, with_statistics: bool) -> Statistics:
        return self._added("expected", theta, with_statistics)

    def drawn(self, theta: np.ndarray, key: int) -> Statistics:
        return self._added("drawn", theta, key)

    def _added(self, *call: Any) -> Statistics:
        log_likelihoods, statistics = zip(*self._parts.gather(partial(_pass, *call)))
        return sum(log_likelihoods), sum(statistics[1:], statistics[0]) if min(
            log_likelihoods
        ) > -np.inf else statistics[0]


def _pass(method: str, theta: np.ndarray, option: Any, blocks: Blocks) -> Statistics:
    return getattr(blocks.data, method)(np.array(theta), option)
