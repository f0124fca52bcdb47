"""EM and Gibbs on a Dask bag. Each worker makes the pass that one process would, and the statistics are added up."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.data.bags import Partitions
from ppl_hmm.data.scans import extremes_of
from ppl_hmm.inference.estimates import Goal, estimate
from ppl_hmm.inference.output import Estimate, Variables
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.subject import _OfHMM
from ppl_hmm.kernels.conjugate import Measurements, measurements_of
from ppl_hmm.kernels.learning import Evidence, Passes, Statistics
from ppl_hmm.kernels.moves import lanes_for
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.model.gaussian import outline_stride
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.priors import Use
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.bags import outline_of_bag

_ONLY_CONJUGATE = (
    "data: a Dask bag is learned from by EM and Gibbs alone, which need an HMM of one conjugate family with conjugate "
    "priors and one A. For any other model or method, pass bag.compute()."
)


class OfBag(_OfHMM):
    has_data = False

    def __init__(self, model: Any, bag: Any, use: Use, init: Params | None, executor: Any) -> None:
        if not isinstance(model, HMM) or isinstance(model, StructuredHMM) or model.moves_by_step:
            raise ValueError(_ONLY_CONJUGATE)
        self._problem = BagProblem(model.with_coords(init.coords) if init else model, bag, executor)
        self._model, self._use = self._problem.model, use

    @property
    def density(self) -> Any:
        raise ValueError(_ONLY_CONJUGATE)

    def observed_data(self) -> Variables:
        return {}


@estimate.register
def _(subject: OfBag, goal: Goal) -> Estimate:
    """The Fit keeps its subject, which must not keep the data in the workers' memory."""
    try:
        return estimate.dispatch(object)(subject, goal)
    finally:
        del subject.conjugate().parts  # type: ignore[attr-defined]


class BagProblem(Problem):
    """Its `evidence` is an outline, which gives the same default priors as all the data, and the labels in use."""

    def __init__(self, model: HMM, bag: Any, executor: Any) -> None:
        partitions = Partitions.of(bag, model.emission.event_dim, model.states, executor)
        self.steps, self.states = partitions.steps, len(model.states)
        self.model = model.adapted(outline_of_bag(partitions, model))
        self.parts = partitions.mapped(partial(Problem, self.model))
        summaries, labels, seen = zip(*self.parts.gather(_summary))
        self._seen = sum(seen)
        used = np.unique(np.concatenate(labels))
        self.evidence = Evidence(lanes_for(self.states), None, used if used[-1] >= 0 else NO_LABELS)
        self.evidence = self.evidence._replace(observations=self._outline(summaries))

    def _outline(self, summaries: tuple[Any, ...]) -> Any:
        emission, steps = self.model.emission, len(self.steps.values)
        if emission.is_discrete:
            return emission.from_numbers(np.array([max(summaries)]))
        extremes, are_partial = zip(*summaries)
        values = self.at(np.arange(0, steps, stride := outline_stride(steps)))[0]
        values = values.reshape(len(values), -1)
        if stride > 1:
            values = np.concatenate([values, extremes_of(np.concatenate(extremes))])
        return measurements_of(values, any(are_partial) or None)

    def passes(self, blur: np.ndarray | None = None, first: int = 0) -> Any:
        return BagPasses(self.parts, blur)

    def at(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows must be in order."""
        firsts = self.parts.firsts
        own = [part - first for part, first in zip(np.split(rows, np.searchsorted(rows, firsts[1:])), firsts)]
        numbers, labels = zip(*self.parts.gather(Problem.at, own))
        if not len(self.evidence.labels):
            return np.concatenate(numbers), NO_LABELS
        filled = [known if len(known) else np.full(len(part), -1, known.dtype) for known, part in zip(labels, own)]
        return np.concatenate(numbers), np.concatenate(filled)

    def scatter(self, origin: np.ndarray) -> np.ndarray:
        return np.sum(self.parts.gather(partial(Problem.scatter, origin=origin)), 0)

    def steps_seen(self) -> float:
        return self._seen

    def empty_columns(self) -> np.ndarray:
        return np.all(self.parts.gather(Problem.empty_columns), 0)

    def refuse_impossible(self, theta: np.ndarray) -> None:
        self.parts.gather(partial(Problem.refuse_impossible, theta=theta))


def _summary(problem: Problem) -> tuple[Any, np.ndarray, float]:
    """What the default priors need of the values, the labels in use, and how many steps were seen."""
    _, observations, labels = problem.evidence
    if isinstance(observations, Measurements):
        summary = extremes_of(observations.values), observations.partial
    else:
        summary = getattr(observations, "values", np.zeros(0)).max(initial=0.0)
    return summary, np.unique(labels) if len(labels) else np.array([-1], labels.dtype), problem.steps_seen()


class BagPasses:
    """Stands in for `Passes`. Only theta goes out, and only the statistics come back."""

    def __init__(self, parts: Partitions, blur: np.ndarray | None) -> None:
        self._parts, self._blur = parts, blur

    def expected(self, theta: np.ndarray, with_counts: bool) -> Statistics:
        return self._added(partial(Passes.expected, theta=theta, with_counts=with_counts))

    def drawn(self, theta: np.ndarray, key: int) -> Statistics:
        return self._added(partial(Passes.drawn, theta=theta, key=key))

    def _added(self, make_pass: Callable[[Passes], Statistics]) -> Statistics:
        log_likelihoods, counts = zip(*self._parts.gather(partial(_pass, make_pass, self._blur), self._parts.firsts))
        return sum(log_likelihoods), np.sum(counts, 0)


def _pass(make_pass: Callable[[Passes], Statistics], blur: Any, problem: Problem, first: int) -> Statistics:
    return make_pass(problem.passes(blur, first))
