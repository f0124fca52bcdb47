"""Counts of several kinds a step, given their total. Users write it as Emission(dist.Multinomial)."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyro.distributions as dist
from scipy.special import gammaln
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Array, Arrays, Coords, Pick, Values, picked, row_sums, softmax
from ppl_hmm.model.blocks.count_block import Terms
from ppl_hmm.model.families.any_distribution import AnyDistribution
from ppl_hmm.model.families.counted import Counted
from ppl_hmm.model.families.family import Family, seen_in
from ppl_hmm.model.families.generic import refuse_illegal, refuse_partly_missing
from ppl_hmm.model.observations import Observations, Sample


class Multinomial(AnyDistribution, Counted):
    """`total_count` is the most that a step may hold. Without it, `trials` is the largest total that was seen."""

    trials: int | None
    learned, is_discrete = "probs", True

    def __init__(self, distribution: type[Distribution] = dist.Multinomial, /, **arguments: Any) -> None:
        super().__init__(distribution, **arguments)
        self._set(trials=None)

    def distribution(self, **values: Tensor) -> Distribution:
        return self.kind(self.settings.get("total_count", self.trials or 1), **values, validate_args=False)

    def dimensions(self) -> Coords:
        return super().dimensions() | ({} if self.trials is None else {"trials": [self.trials]})

    def with_coords(self, coords: Coords) -> Self:
        return super().with_coords(coords)._with_trials(int(coords["trials"][0]) if "trials" in coords else 0)

    def sized_by(self, steps: Steps | None) -> Self:
        if steps is None or "total_count" in self.settings:
            return super().sized_by(steps)
        totals = row_sums(as_numbers(steps.values, "data", steps.where))
        return super().sized_by(steps)._with_trials(int(np.fmax.reduce(totals, initial=self.trials or 0)))

    def _with_trials(self, trials: int) -> Self:
        return self if trials in (0, self.trials) or "total_count" in self.settings else self._with(trials=trials)

    def observe(self, steps: Steps) -> Observations:
        counts, most = self._vectors_in(steps), self.settings.get("total_count", np.inf)
        refuse_partly_missing(counts, steps, "Multinomial")
        refuse_illegal(counts, row_sums(np.abs(counts - np.floor(np.abs(counts)))) == 0, steps, "Multinomial, counts")
        remedy = f"Its total is past total_count={most}: raise that, or leave it out"
        refuse_illegal(counts, row_sums(counts) <= most, steps, "Multinomial", remedy)
        return Observations(counts)

    def has_terms(self, rows: np.ndarray) -> bool:
        return (
            super().has_terms(rows) and "probs" in self.parameters and self.kind.log_prob is dist.Multinomial.log_prob
        )

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        counts = np.ascontiguousarray(np.fmax(rows, 0))
        orders = gammaln(row_sums(counts) + 1) - row_sums(gammaln(counts + 1))
        return Terms(np.tile(np.arange(counts.shape[1]), (len(counts), 1)), counts, np.zeros(counts.shape), orders)

    def log_probs(self, arguments: Arrays, numbers: np.ndarray, depth: int) -> Array:
        return (Counted if "probs" in arguments else Family).log_probs(self, arguments, numbers, depth)

    def kept_from(self, columns: Iterable[np.ndarray]) -> Values:
        """It is scored given each step's own total. A missing step has `total_count`."""
        totals = row_sums(as_numbers(np.array(list(columns)).T, "data", str))
        if (usual := self.settings.get("total_count", self.trials)) is None and np.isnan(totals).any():
            raise ValueError(
                "total_count: the number of trials to draw is not known. Give it, as in Emission(dist.Multinomial, "
                "total_count=10); or pass data, or params from a fit."
            )
        return {"totals": np.where(np.isnan(totals), usual or 0, totals).astype(np.int64)[None]}

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        probs = arguments["probs"] if "probs" in arguments else softmax(arguments["logits"], -1)
        return rng.multinomial(picked(arguments["totals"], pick), picked(probs, pick))

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        if "probs" not in self.parameters:
            return super().guess(sample, weights, rng)
        sample, weights = seen_in(sample, weights)
        return {"probs": weights @ sample.numbers + 0.1 * (sample.numbers.sum(0) + 0.5) / (len(sample.numbers) + 1)}
