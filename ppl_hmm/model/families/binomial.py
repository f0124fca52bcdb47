"""Successes in a known number of trials."""

from typing import Any

import numpy as np
import pyro.distributions as dist
from scipy.special import gammaln
from torch import Tensor
from torch.distributions import Distribution

from ppl_hmm.data.steps import Steps
from ppl_hmm.model.arrays import Pick, Values, picked
from ppl_hmm.model.blocks.count_block import Terms
from ppl_hmm.model.default_priors import default_beta
from ppl_hmm.model.families.counted import Counted, observe_counts
from ppl_hmm.model.families.family import seen_in
from ppl_hmm.model.families.generic import refuse_illegal
from ppl_hmm.model.links import Designs, FromColumn
from ppl_hmm.model.observations import Observations, Sample
from ppl_hmm.model.parameters import Parameter


class Binomial(Counted):
    """Successes in `total_count` trials, each with the chance `probs`. Its conjugate prior is a Beta.

    `total_count` is a number, or the name of the column that holds each step's.
    """

    learned, is_discrete = "probs", True

    def __init__(self, total_count: Any = None, probs: Any = None) -> None:
        trials = FromColumn(total_count) if isinstance(total_count, str) else total_count
        trials = Parameter("total_count", "whole", ("state",)).given(trials)
        if not (isinstance(total_count, str) or (trials.is_fixed and np.all(np.asarray(trials.values) % 1 == 0))):
            raise ValueError(
                "total_count: expected whole numbers, which cannot be learned, or a column's name, as in "
                f"Binomial(total_count=10) or Binomial('trials'), got {total_count!r:.80}."
            )
        self._set(parameters={"total_count": trials, "probs": Parameter("probs", "unit", ("state",)).given(probs)})

    def distribution(self, total_count: Tensor, probs: Tensor) -> Distribution:
        return dist.Binomial(total_count, probs)

    @property
    def _is_by_row(self) -> bool:
        return isinstance(self.total_count, FromColumn)

    def trials_of(self, by_row: Any) -> Any:
        """Of each row; or of each column, if the states share those; or the most that any state has."""
        if by_row is not None:
            return by_row
        return self.total_count if self.parameters["total_count"].shared else np.max(self.total_count)

    def observe(self, steps: Steps) -> Observations:
        return observe_counts(steps) if self._is_by_row else counts_up_to(np.max(self.total_count), steps, "Binomial")

    def check(self, observations: Observations, designs: Designs, steps: Steps) -> None:
        if "total_count" in designs:
            successes, trials = observations.numbers(), designs["total_count"][0].matrix[:, 0]
            remedy = f"It is more than the trials in {self.parameters['total_count'].formula!r}"
            refuse_illegal(successes, successes <= trials, steps, "Binomial", remedy)

    def has_terms(self, rows: np.ndarray) -> bool:
        if self._is_by_row:
            return super().has_terms(rows)
        trials = self.total_count
        is_alike = np.ptp(trials) == 0 or (self.parameters["total_count"].shared and rows.ndim > 1)
        return bool(is_alike) and super().has_terms(rows) and super().has_terms(trials)

    def terms(self, rows: np.ndarray, trials: np.ndarray | None) -> Terms:
        return binomial_terms(rows, self.trials_of(trials))

    def quick_sample(self, arguments: Values, pick: Pick, rng: np.random.Generator) -> np.ndarray:
        return rng.binomial(picked(arguments["total_count"], pick).astype(np.int64), picked(arguments["probs"], pick))

    def default_priors(self, sample: Sample | None, count: int) -> dict[str, Distribution]:
        return {"probs": default_beta()}

    def guess(self, sample: Sample, weights: np.ndarray, rng: np.random.Generator) -> Values:
        sample, weights = seen_in(sample, weights)
        trials = sample.designs["total_count"] if "total_count" in sample.designs else None
        trials = trials[:, 0] if trials is not None and sample.numbers.ndim == 1 else trials
        return {"probs": guessed_probs(sample.numbers, self.trials_of(trials), weights, rng)}


def counts_up_to(most: float, steps: Steps, title: str) -> Observations:
    observations = observe_counts(steps)
    if (is_over := observations.rows > most).any():
        numbers = observations.numbers()
        refuse_illegal(numbers, numbers <= most, steps, f"{title}, from 0 to {most:g}")
        observations.rows[is_over] = np.nan  # codes that no step has
    return observations


def binomial_terms(successes: np.ndarray, trials: Any) -> Terms:
    powers = np.nan_to_num(np.column_stack([successes, trials - successes]))
    constants = gammaln(powers[:, 0] + powers[:, 1] + 1) - gammaln(powers[:, 0] + 1) - gammaln(powers[:, 1] + 1)
    return Terms(np.tile(np.arange(2), (len(powers), 1)), powers, np.zeros(powers.shape), constants)


def guessed_probs(successes: np.ndarray, trials: Any, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each is drawn a little towards the overall share, so that none starts at 0 or 1."""
    trials = np.broadcast_to(trials, successes.shape)
    overall, own = (successes.sum(0) + 0.5) / (trials.sum(0) + 1), weights @ successes / (weights @ trials + 1e-300)
    return own + (overall - own) * rng.uniform(0.02, 0.2, own.shape)
