"""Finding a point estimate: by EM where its updates have a closed form, else by gradients."""

from concurrent.futures import Executor
from contextlib import suppress
from functools import singledispatch
from typing import Literal, NamedTuple

import numpy as np

from ppl_hmm.inference.diagnostics import DegenerateWarning, warn
from ppl_hmm.inference.em import Climber, Run
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import varied_starts
from ppl_hmm.inference.subject import NoClosedForm, Subject
from ppl_hmm.inference.symmetry import Symmetry, relabelled
from ppl_hmm.model.hmm import Params
from ppl_hmm.model.priors import NotConjugate
from ppl_hmm.queries.checks import Seed, generator

AVOID_COLLAPSE = 'Use method="map" with priors that keep scales from zero, as the default ones do, or fewer states.'


class Goal(NamedTuple):
    """The options of `fit`."""

    method: Literal["map", "mle"]
    restarts: int | None
    init: Params | None
    max_iter: int
    tol: float
    seed: Seed
    executor: Executor | None = None


@singledispatch
def estimate(subject: Subject, goal: Goal) -> Estimate:
    with suppress(NoClosedForm, NotConjugate):
        return _by_em(subject, goal)
    from ppl_hmm.inference.general.engines import maximise

    return maximise(subject, goal)


def _by_em(subject: Subject, goal: Goal) -> Estimate:
    method, restarts, init, max_iter, tol, seed, executor = goal
    problem = subject.conjugate()
    priors, log_constant = problem.priors(method)
    climber, labels = Climber(problem, priors, max_iter, executor), problem.evidence.labels
    is_counted = (
        init is None
        and len(labels)
        and labels.min() >= 0
        and not getattr(problem.evidence.observations, "partial", None)
    )
    if is_counted:
        climber.max_iter = min(max_iter, 1)
        run = climber.finish(Run(varied_starts(problem, 1, generator(0))[0]), 0.0)
        run.converged = max_iter > 0
    elif init is not None:
        run = climber.finish(Run(_start_at(problem, subject.to_conjugate(init), seed)), tol)
    else:
        run = climber.finish(climber.optima(restarts, generator(seed))[0], tol, leap=True)
        symmetry = Symmetry.of(problem.model, labels, with_priors=method == "map")
        run.theta = relabelled(problem.model, symmetry, run.theta[None], 0)[0]
    if climber.worst_collapse and not run.collapsed and climber.worst_collapse > _usual_repeats(problem):
        warn(
            "The likelihood is degenerate: it grows without bound as a state's variance collapses onto about "
            f"{climber.worst_collapse:.0f} repeated values. This fit is the best local maximum away from that. "
            + AVOID_COLLAPSE,
            DegenerateWarning,
        )
    collapsed = ""
    if run.collapsed:
        collapsed = f"a state's variance collapsed onto about {run.collapsed:.3g} repeated or collinear values"
    values, history = subject.from_conjugate(problem.model.unpack(run.theta)), np.add(run.history, log_constant)
    return Estimate(values, run.log_likelihood, history, run.converged, collapsed)


def _usual_repeats(problem: Problem) -> float:
    """A collapse onto this many steps is no news: any few points allow one, and rounding repeats many values."""
    steps = len(problem.steps.values)
    values = problem.at(np.arange(0, steps, stride := steps // 2**16 + 1))[0]
    repeats = np.sort(np.unique(values.reshape(len(values), -1)[:, 0], return_counts=True)[1])
    return max(values[0].size + 8, 2.5 * (1 + (repeats[-5] - 1) * stride) if len(repeats) >= 5 else 0)


def _start_at(problem: Problem, given: Params, seed: Seed) -> np.ndarray:
    model = problem.model
    values = model.checked(given)
    if len(values) < len(model.parameters):
        values = model.unpack(varied_starts(problem, 1, generator(seed))[0]) | values
    if any(parameter.values is not None for parameter in model.parameters.values()):
        return problem.theta_from(values)
    return model.pack(values)
