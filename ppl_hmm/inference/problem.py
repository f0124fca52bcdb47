"""An HMM with its data, in the form that the EM and Gibbs kernels take."""

from functools import cached_property

import numpy as np

from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.kernels.conjugate import Measurements
from ppl_hmm.kernels.learning import Passes, Priors, chain_at
from ppl_hmm.kernels.moves import stride_for
from ppl_hmm.model.family import Values
from ppl_hmm.model.gaussian import outline_stride
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.priors import Added, Use
from ppl_hmm.queries.binding import Bound

_BLOCK = 2**18  # steps that are decoded at a time


class Problem:
    """The methods from `passes` on are all that reads the data. For data on a cluster, bags.py overrides them."""

    def __init__(self, model: HMM, data: Data) -> None:
        self.steps = read(data, model.emission.event_dim)
        self.model = model.adapted(self.steps)
        self.evidence = self.model.evidence(self.steps)
        self.states = len(model.states)

    @cached_property
    def resolved(self) -> HMM:
        return self.model.with_default_priors(self.evidence.observations)

    def priors(self, use: Use) -> Added:
        pi, A = self.model.flat_chances if use == "mle" else self.model.chances(use)
        emission = self.model.emission.prior_counts(self.evidence.observations, self.states, use)
        priors = Priors(pi.counts, A.counts, emission.counts, use == "draw")
        return Added(priors, pi.log_constant + A.log_constant + emission.log_constant)

    def blur_under(self, priors: Priors) -> np.ndarray | None:
        """Under the default covariance prior, the data are blurred where they do not vary.

        Along a constant or duplicated column, a state's variance would shrink with its share of the steps. That pays
        a fixed sum a step for merging the states, which no prior can outweigh. Blur gives each the same variance there.
        """
        covariance = self.model.parameters.get("covariance")
        if not (covariance and covariance.lacks_prior and priors.emission.scatter.any()):
            return None
        if self.evidence.observations.partial:
            return None
        spreads, steps = np.sqrt(priors.emission.scatter[0].diagonal() / 2), len(self.steps.values)

        def flat_directions(scatter: np.ndarray) -> np.ndarray:
            sizes, directions = np.linalg.eigh(scatter / spreads / spreads[:, None])
            return directions[:, sizes <= 1e-14 * sizes[-1]] * spreads[:, None]

        sample = self.at(np.arange(0, steps, outline_stride(steps)))[0]
        origin = sample[np.isnan(sample[:, 0]).argmin()]
        if flat_directions(_scatter(sample, origin)).size and (flat := flat_directions(self.scatter(origin))).size:
            return flat @ flat.T
        return None

    @cached_property
    def free(self) -> np.ndarray:
        """Which entries of theta are unknown."""
        model = self.model
        marks = {name: parameter.free(model.shapes[name]).astype(float) for name, parameter in model.parameters.items()}
        return model.pack(marks) > 0

    @property
    def nanoseconds_a_step(self) -> float:
        """A rough cost of one pass. Budgets rest on this, not on the clock, so that a seed fixes the result."""
        stride, observations = stride_for(self.states), self.evidence.observations
        size = observations.size if isinstance(observations, Measurements) else 0
        return 15 + stride * stride / 16 + bool(size) * (1 + size + size * size) * stride / 8

    def theta_from(self, guesses: Values) -> np.ndarray:
        """Starting values (..., K, columns), with the fixed entries put in."""
        return self.model.pack({name: p.keep_fixed(guesses[name]) for name, p in self.model.parameters.items()})

    def made_valid(self, theta: np.ndarray, near: np.ndarray) -> np.ndarray | None:
        """An extrapolated theta, kept inside its support by the valid one `near` it; or None if that cannot be done."""
        is_signed = (
            self.model.pack(
                {
                    name: np.full(self.model.shapes[name], p.support in ("real", "covariance"))
                    for name, p in self.model.parameters.items()
                }
            )
            > 0
        )
        values = self.model.unpack(np.where(is_signed, theta, np.maximum(theta, near / 10)))
        if "covariance" in values and np.linalg.eigvalsh(values["covariance"]).min() <= 0:
            return None
        return self.theta_from(values)

    def sample(self, starts: np.ndarray, lengths: np.ndarray, weights: np.ndarray, blur: np.ndarray | None) -> Passes:
        """Some runs of steps, copied out as sequences of their own."""
        offsets = offsets_of(lengths)
        numbers, labels = self.at(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))
        evidence = self.evidence._replace(observations=self.model.emission.from_numbers(numbers), labels=labels)
        plan = Steps(numbers, offsets, True, weights=weights).plan(self.states, weighted=True)
        return _blurred(Passes(evidence, plan, 0), blur)

    def passes(self, blur: np.ndarray | None = None, first: int = 0) -> Passes:
        return _blurred(Passes(self.evidence, self.steps.plan(self.states, weighted=True), first), blur)

    def at(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """These steps as numbers, and their labels if any step has one."""
        _, observations, labels = self.evidence
        return self.model.emission.numbers(observations, rows), labels[rows] if len(labels) else labels

    def scatter(self, origin: np.ndarray) -> np.ndarray:
        return np.sum([_scatter(self.at(rows)[0], origin) for rows in self._blocks()], 0)

    def steps_seen(self) -> float:
        return sum(steps_seen(*self.at(rows), self.steps, rows.start) for rows in self._blocks())

    def empty_columns(self) -> np.ndarray:
        """Whether each has no value at all. The first step mostly settles it."""
        is_empty = np.ones(1, bool)
        for rows in (slice(0, 1), *self._blocks()):
            if not (is_empty := is_empty & np.isnan(self.at(rows)[0]).all(0)).any():
                break
        return is_empty

    def refuse_impossible(self, theta: np.ndarray) -> None:
        """Name the first impossible step, if there is one."""
        bound = Bound(chain_at(self.evidence, theta, False), self.steps, self.model.states)
        if bound.log_likelihoods().min() == -np.inf:
            bound.refuse_impossible()

    def _blocks(self) -> list[slice]:
        return [slice(first, first + _BLOCK) for first in range(0, len(self.steps.values), _BLOCK)]


def _blurred(passes: Passes, blur: np.ndarray | None) -> Passes:
    if blur is None:
        return passes
    evidence = passes.evidence
    return passes._replace(evidence=evidence._replace(observations=evidence.observations._replace(blur=blur)))


def _scatter(values: np.ndarray, origin: np.ndarray) -> np.ndarray:
    distances = np.nan_to_num(values[~np.isnan(values[:, 0])] - origin)
    return distances.T @ distances


def steps_seen(numbers: np.ndarray, labels: np.ndarray | None, steps: Steps, first: int = 0) -> float:
    """How many of the steps from `first` have a value or a label, each counted by its sequence's weight."""
    numbers = numbers.reshape(len(numbers), -1)
    seen = (numbers == numbers).any(1) | (labels >= 0 if labels is not None and len(labels) else False)
    if steps.weights is None:
        return float(seen.sum())
    return float(steps.weights[np.searchsorted(steps.offsets, first + np.flatnonzero(seen), "right") - 1].sum())
