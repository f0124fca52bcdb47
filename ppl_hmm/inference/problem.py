"""An HMM with its data, in the form that the EM and Gibbs kernels take."""

from functools import cached_property

import numpy as np

from ppl_hmm.data.sequences import Data, read
from ppl_hmm.kernels.learning import Evidence, Priors, chain_at
from ppl_hmm.kernels.moves import stride_for
from ppl_hmm.model.family import Values
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.priors import Added, Use
from ppl_hmm.queries.binding import Bound


class Problem:
    def __init__(self, model: HMM, data: Data) -> None:
        self.steps = read(data, model.emission.event_dim)
        self.model = model.adapted(self.steps)
        self.evidence = self.model.evidence(self.steps)
        self.states = len(model.states)
        self.statistics = model.emission.statistics(self.evidence.observations)

    @cached_property
    def resolved(self) -> HMM:
        return self.model.with_default_priors(self.evidence.observations)

    def priors(self, use: Use) -> Added:
        model = self.model if use == "mle" else self.resolved
        pi, A = model.flat_chances if use == "mle" else model.chances(use)
        emission = model.emission.prior_counts(self.evidence.observations, self.states, use)
        priors = Priors(pi.counts, A.counts, emission.counts, use == "draw")
        return Added(priors, pi.log_constant + A.log_constant + emission.log_constant)

    def evidence_under(self, priors: Priors) -> Evidence:
        """The evidence to learn from. Under the default covariance prior, it is blurred where it does not vary.

        Along a constant or duplicated column, a state's variance would shrink with its share of the steps. That pays
        a fixed sum a step for merging the states, which no prior can outweigh. Blur gives each the same variance there.
        """
        covariance, observations = self.model.parameters.get("covariance"), self.evidence.observations
        if (
            covariance is None
            or not covariance.lacks_prior
            or not priors.emission.scatter.any()
            or observations.partial
        ):
            return self.evidence
        spreads = np.sqrt(priors.emission.scatter[0].diagonal() / 2)
        for values in (observations.values[:: len(observations.values) // 4096 + 1], observations.values):
            values = values[~np.isnan(values[:, 0])]
            distances = (values - values[:1]) / spreads
            sizes, directions = np.linalg.eigh(distances.T @ distances)
            flat = directions[:, sizes <= 1e-14 * sizes[-1]] * spreads[:, None]
            if not flat.size:
                return self.evidence
        return self.evidence._replace(observations=observations._replace(blur=flat @ flat.T))

    @cached_property
    def free(self) -> np.ndarray:
        """Which entries of theta are unknown."""
        model = self.model
        marks = {name: parameter.free(model.shapes[name]).astype(float) for name, parameter in model.parameters.items()}
        return model.pack(marks) > 0

    @property
    def nanoseconds_a_step(self) -> float:
        """A rough cost of one pass. Budgets rest on this, not on the clock, so that a seed fixes the result."""
        stride, is_measured = stride_for(self.states), hasattr(self.evidence.observations, "partial")
        return 15 + stride * stride / 16 + is_measured * self.statistics * stride / 8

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

    def bound_at(self, theta: np.ndarray) -> Bound:
        return Bound(chain_at(self.evidence, theta, False), self.steps, self.model.states)
