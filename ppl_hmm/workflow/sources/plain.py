"""A stream of a plain HMM."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl_hmm.kernels.learning import Evidence
from ppl_hmm.kernels.moves import lanes_for
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.model.hmm import Params
from ppl_hmm.queries.binding import PlainBinder
from ppl_hmm.queries.loops.steps import scores_at
from ppl_hmm.queries.params import Draws
from ppl_hmm.workflow.future import lengthened, nothing_for
from ppl_hmm.workflow.sources.base import MOST_ENTRIES, Block, OfHMM

_MOST_REMEMBERED = 2**16  # entries of the scores of symbols and counts


class OfPlain(OfHMM):
    """Scores observations with the kernels' own emitters."""

    def __init__(self, model: Any, values: Params | Draws, columns: Any) -> None:
        if model.moves_by_step:
            raise ValueError(
                "A: it has a matrix for each step of one data set, and a stream has no end. Use ph.filter."
            )
        super().__init__(model, values, columns)
        self.lanes = lanes_for(len(model.states))
        self._thetas = self.ahead(1, None).thetas
        known = model.unpack(self._thetas)
        with np.errstate(divide="ignore"):
            self._log_pi, self._A = np.log(known["pi"]), known["A"][:, None].copy()
        self._remembered: dict[Any, Block] = {}

    def one(self, value: Any) -> Block:
        is_key = (
            self._model.emission.is_discrete and isinstance(value, str | int | float | np.number) and value == value
        )
        if is_key and (block := self._remembered.get(value)):
            return block
        evidence = Evidence(self.lanes, self._model.emission.observe(step := self._step(value)), NO_LABELS)
        scores = scores_at(evidence, self._thetas, 0, 1)
        block = Block(self._log_pi, self._A, scores, None, None if step.times is None else step)
        if is_key and len(self._remembered) * block.scores.size < _MOST_REMEMBERED and len(self._remembered) < 1024:
            self._remembered = self._remembered | {value: block}  # the old one may be being pickled
        return block

    def blocks(self, data: Any) -> Iterator[Block]:
        steps = self._steps(data)
        evidence, size = self._model.evidence(steps), max(1, MOST_ENTRIES // self._log_pi.size)
        for start in range(0, len(steps.values), size):
            scores = scores_at(evidence, self._thetas, start, min(size, len(steps.values) - start))
            if len(labels := evidence.labels[start : start + size, None]):
                scores[:, (labels >= 0) & (labels != np.arange(scores.shape[-1]))] = -np.inf
            yield Block(self._log_pi, self._A, scores, steps=steps if start + size >= len(steps.values) else None)

    def ahead(self, steps: int, future: Any) -> PlainBinder:
        return PlainBinder(self._model, lengthened(self._model, nothing_for(self._model), 1, future), self.values)
