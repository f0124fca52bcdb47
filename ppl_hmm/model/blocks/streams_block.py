"""The blocks of several streams of observations, as one."""

from collections.abc import Iterator
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from ppl_hmm.kernels.conjugate import MixedObservations, MixedPrior
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.model.arrays import Values, merged, prefixed, under
from ppl_hmm.model.blocks.block import Block, side_by_side
from ppl_hmm.model.blocks.count_block import CountBlock, joined_counts
from ppl_hmm.model.blocks.gaussian_block import GaussianBlock, joined_gaussians


class StreamsBlock(Block):
    """Its streams' blocks side by side. Normal ones come first, as the kernels want them."""

    def __init__(self, blocks: dict[str, Block]) -> None:
        self._blocks = dict(sorted(blocks.items(), key=lambda item: not isinstance(item[1], GaussianBlock)))
        ends = np.cumsum([0, *[block.width for block in self._blocks.values()]]).tolist()
        self._each = [(*item, slice(*ends[place : place + 2])) for place, item in enumerate(self._blocks.items())]
        self.sites = tuple(f"{key}_{name}" for key, block in blocks.items() for name in block.sites)
        self.work = sum(block.work for block in blocks.values())
        self.width, self.log_constant = ends[-1], sum(block.log_constant for block in blocks.values())

    @cached_property
    def compiled(self) -> tuple[Any, Any] | None:  # type: ignore[override]
        normal, counted = (
            [b.compiled for b in self._blocks.values() if type(b) is kind] for kind in (GaussianBlock, CountBlock)
        )
        measured = joined_gaussians(normal) if normal else None
        if len(normal) * bool(measured) + len(counted) < len(self._blocks):
            return None
        counts = joined_counts(counted) if counted else None
        if not (measured and counts):
            return measured or counts
        return MixedObservations(measured[0], counts[0]), MixedPrior(measured[1], counts[1])

    def pack(self, values: Values) -> np.ndarray:
        return side_by_side([block.pack(under(key, values)) for key, block in self._blocks.items()])

    def unpack(self, columns: np.ndarray) -> Values:
        return merged(*[prefixed(key, block.unpack(columns[..., own])) for key, block, own in self._each])

    def log_probs(self, columns: np.ndarray, arguments: Values) -> np.ndarray:
        return reduce(
            add, (block.log_probs(columns[:, own].copy(), under(key, arguments)) for key, block, own in self._each)
        )

    def statistics(self, columns: np.ndarray, arguments: Values, weights: np.ndarray, rng: Random) -> list[np.ndarray]:
        each = (b.statistics(columns[:, own].copy(), under(key, arguments), weights, rng) for key, b, own in self._each)
        return [part for parts in each for part in parts]

    def update(self, statistics: Iterator[np.ndarray], columns: np.ndarray, rng: Random, relax: float) -> float:
        collapsed = 0.0
        for _, block, own in self._each:
            collapsed = max(collapsed, block.update(statistics, part := columns[:, own].copy(), rng, relax))
            columns[:, own] = part
        return collapsed

    def log_prior(self, columns: np.ndarray) -> float:
        return sum(block.log_prior(columns[:, own].copy()) for _, block, own in self._each)
