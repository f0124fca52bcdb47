"""Finding a point estimate: by EM, and by gradients for what has no closed form."""

from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.engine.limits import generator
from ppl_hmm.inference.em import EM, Run
from ppl_hmm.inference.gradient_search import FIT_ERROR, GradientSearch, Starts, refuse_impossible, scattered
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import LBFGS
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.problem import NoClosedForm, Problem
from ppl_hmm.inference.starts import starts_for
from ppl_hmm.inference.trouble import warn_of_collapse
from ppl_hmm.model.parameters import Params


class Goal(NamedTuple):
    """The options of `fit`."""

    restarts: int | None
    init: Params | None
    max_iter: int
    tol: float
    rng: Any  # a function that gives the generator, which is slow to make
    executor: Executor | None = None


def estimate(problem: Problem, goal: Goal) -> Estimate:
    try:
        hmm = problem.as_hmm()
    except NoClosedForm:
        return by_gradients(problem, None, goal)
    goal = goal._replace(init=goal.init and problem.to_hmm(goal.init))
    if hmm.blocks.numerical:
        return by_gradients(hmm, partial(starts_for, hmm), goal)
    found = _by_em(hmm, goal)
    return found._replace(values=problem.from_hmm(found.values))


def _by_em(problem: HMMProblem, goal: Goal) -> Estimate:
    restarts, init, max_iter, tol, rng, executor = goal
    em, blocks = EM(problem, max_iter, executor), problem.blocks
    if init is not None:
        given = problem.checked(init) | problem.model.fixed_values
        given = given if len(given) == len(problem.model.parameters) else problem.guesses(1, rng()) | given
        run = em.finish(Run(blocks.pack(problem.with_fixed(given))[0]), tol)
    elif problem.labelled[0] >= 0 and blocks.is_compiled:  # known states leave one optimum
        run = em.finish(em.starts(1, generator(0))[0], tol)
    else:
        run = em.finish(em.optima(restarts, rng())[0], tol)
    values = blocks.unpack(run.theta[None])
    if em.worst_collapse and not run.collapsed:
        warn_of_collapse(em.worst_collapse, problem.outline.excerpt.numbers, problem.steps(), blocks.free[0].size)
    cause = f"a state's variance collapsed onto about {run.collapsed:.3g} repeated or collinear values"
    values = values if init is not None else problem.relabeller.in_order(values, 0)
    history = np.add(run.history, blocks.log_constant)
    return Estimate(values, run.log_likelihood, history, run.converged, cause * bool(run.collapsed))


def by_gradients(problem: Problem, starts: Starts | None, goal: Goal) -> Estimate:
    """If the stays prove longer than they were followed, it goes on with a larger state space."""
    density, (restarts, init, max_iter, tol, rng, executor) = problem.density, goal
    if not density.dimension:
        if not np.isfinite(total := density.log_likelihood(np.zeros(0))):
            refuse_impossible(density, np.zeros(0))
        return Estimate(problem.values_at(np.zeros((1, 0))), total, [total], True, "")
    search = GradientSearch(density, starts, max_iter, executor)
    runs = search.optima(restarts, rng(), seconds=1.5) if init is None else [_started_at(problem, search, init, rng())]
    # A run may show only now that it collapses.
    run = next(
        (run for run in runs if search.climbed(run, max_iter, tol).value > -np.inf and not run.collapsed), runs[0]
    )
    if run.value == -np.inf:
        refuse_impossible(density, run.x)
    history = run.history
    while problem.enlarge(problem.values_at(run.x[None]), FIT_ERROR):
        search = GradientSearch(problem.density, None, max_iter, executor)
        run = search.climbed(search.run_from(run.x), max_iter, tol)
        history = history[:-1] + run.history
    values = problem.values_at(run.x[None]) if init is not None else problem.relabelled(run.x[None], 0, True)[0]
    history = history + [run.value] * (max_iter + 1 - len(history) if tol == 0 else 0)
    cause = f"{run.collapsed!r} fell towards zero" * bool(run.collapsed)
    return Estimate(values, problem.density.log_likelihood(run.x), history, run.converged, cause)


def _started_at(problem: Problem, search: GradientSearch, init: Params, rng: np.random.Generator) -> LBFGS:
    centre, spread = problem.density.locate(problem.to_sites(init))
    for name, unknown in problem.density.unknowns.items():
        if np.isnan(spread[unknown.place]).any():
            raise ValueError(f"init[{name!r}]: expected a value within the support of its prior.")
    return search.run_from(search.completed(scattered(centre, spread, rng), spread != 0))
