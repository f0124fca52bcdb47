"""Finding a point estimate: by EM, and by gradients for what has no closed form."""

from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from ppl_hmm.engine.limits import generator
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.em import EM
from ppl_hmm.inference.gradient_search import FIT_ERROR, GradientSearch, Starts, refuse_impossible
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import LBFGS
from ppl_hmm.inference.multistart import MODE_GAP, RACE_TOL, distinct, rank
from ppl_hmm.inference.output import Estimate, Ordered
from ppl_hmm.inference.problem import NoClosedForm, Problem
from ppl_hmm.inference.random_effects import Integrated, scales_of_effects
from ppl_hmm.inference.starts import HMMStarts, started_at, without_effects
from ppl_hmm.inference.state_search import by_search
from ppl_hmm.inference.subject_modes import with_best_effects
from ppl_hmm.inference.trouble import warn_of_collapse
from ppl_hmm.model.parameters import Params
from ppl_hmm.process import serial_blas

_MOST_ROUNDS, _GREAT_GAIN = 4, 20.0  # of the search for better modes of the effects, and what earns another


class Goal(NamedTuple):
    """The options of `fit`."""

    restarts: int | None
    init: Params | None
    max_iter: int
    tol: float
    rng: Any  # a function that gives the generator, which is slow to make
    executor: Executor | None = None
    sorts: bool = True  # whether the states are put in order


def estimate(problem: Problem, goal: Goal) -> Estimate:
    try:
        hmm = problem.as_hmm()
    except NoClosedForm:
        return by_gradients(problem, None, goal)
    goal = goal._replace(init=goal.init and problem.to_hmm(goal.init))
    if has_hdp(hmm.model):
        return by_search(hmm, goal.restarts, goal.init, goal.max_iter, goal.tol, goal.rng(), goal.sorts)
    if hmm.has_random_effects:
        return _by_laplace(hmm, goal)
    if hmm.blocks.numerical:
        return by_gradients(hmm, HMMStarts(hmm), goal)
    found = _by_em(hmm, goal)
    return found._replace(values=problem.from_hmm(found.values))


def _by_em(problem: HMMProblem, goal: Goal) -> Estimate:
    restarts, init, max_iter, tol, rng, executor, sorts = goal
    em, blocks = EM(problem, max_iter, executor), problem.blocks
    if init is not None:
        runs, times = [em.start_at(init, rng)], 0
    elif problem.labelled[0] >= 0 and blocks.is_compiled:  # known states leave one optimum
        runs, times = em.starts(1, generator(0)), 0
    else:
        runs, times = em.optima(restarts, rng())
    run = em.finish(runs[0], tol)
    values = blocks.unpack(run.theta[None])
    if em.worst_collapse and not run.collapsed:
        warn_of_collapse(em.worst_collapse, problem.outline.excerpt.numbers, problem.steps(), blocks.free[0].size)
    cause = f"a state's variance collapsed onto about {run.collapsed:.3g} repeated or collinear values"
    values, _, ordered_by, *_ = problem.relabeller.in_order(values, 0, "sorted") if sorts else (values, {}, "")
    history = np.add(run.history, blocks.log_constant)
    return Estimate(values, run.log_likelihood, history, run.converged, cause * bool(run.collapsed), ordered_by, times)


def by_gradients(problem: Problem, starts: Starts | None, goal: Goal) -> Estimate:
    """If the stays prove longer than they were followed, it goes on with a larger state space."""
    density, (restarts, init, max_iter, tol, rng, executor, sorts) = problem.density, goal
    if not density.dimension:
        if not np.isfinite(total := density.log_likelihood(np.zeros(0))):
            refuse_impossible(density, np.zeros(0))
        return Estimate(problem.values_at(np.zeros((1, 0))), total, [total], True, "")
    search = GradientSearch(density, starts, max_iter, executor)
    runs, times = (
        search.optima(restarts, rng(), 1.5) if init is None else ([started_at(problem, search, init, rng())], 0)
    )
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
    values, _, ordered_by, *_ = _in_order(problem, run.x, sorts)
    cause = _collapse_of(run.collapsed)
    return Estimate(
        values, problem.density.log_likelihood(run.x), _padded(history, goal), run.converged, cause, ordered_by, times
    )


@serial_blas
def _by_laplace(problem: HMMProblem, goal: Goal) -> Estimate:
    """With the random effects integrated out."""
    starts, times = without_effects(problem, goal.init, goal.rng())
    points = [problem.density.locate(start)[0] for start in starts[: goal.restarts]]
    while problem.enlarge(problem.values_at(points[0][None]), FIT_ERROR):
        pass

    if goal.init is None:  # a probability near zero has almost no gradient, and would never come back
        points = [np.where(problem.density.of_kind("simplex"), x.clip(-4, 4), x) for x in points]

    def climbed(x: np.ndarray, tol: float, retries: int = 2) -> tuple[LBFGS, Integrated]:
        scales = scales_of_effects(problem.model, problem.density)
        integrated = Integrated(problem.density, problem.random_effects(), x, scales=scales)
        outer = x[integrated.is_outer]
        run = LBFGS(integrated, outer, measures_curvature=len(outer) <= 300, guide=integrated.roughly)
        _unless_creeping(run, goal.max_iter, tol)
        if (
            retries
            and run.value > -np.inf
            and not (run.converged or run.fallen().any() or run.history[goal.max_iter :])
        ):
            # It has stalled where its mode of the effects vanishes, so it goes on from the mode beyond.
            beyond = integrated.whole(run.x + (run.slope * run.widths).clip(-1, 1) * run.widths.clip(max=0.3))
            if (other := climbed(beyond, tol, retries - 1))[0].converged and other[0].value > run.value - MODE_GAP:
                return other
        return run, integrated

    each = [climbed(x, rough := max(goal.tol, RACE_TOL)) for x in points]
    run, integrated = min(each, key=lambda own: rank(own[0]))
    times_found = sum(count for count, (other, _) in zip(times, each) if len(distinct([run, other])) == 1)
    for _ in range(_MOST_ROUNDS if goal.init is None else 0):
        x, before = integrated.whole(run.x), run.value
        if not np.array_equal(better := with_best_effects(problem, x, goal.rng()), x):
            run, integrated = min([(run, integrated), climbed(better, rough)], key=lambda own: rank(own[0]))
        if not run.value > before + _GREAT_GAIN:
            break
    if _unless_creeping(run, goal.max_iter, goal.tol).value == -np.inf:
        refuse_impossible(problem.density, integrated.whole(run.x))
    history, fallen = run.history, np.zeros(len(points[0]), bool)
    fallen[integrated.is_outer] = run.fallen() & (not run.converged)
    while problem.enlarge(problem.values_at((x := integrated.whole(run.x))[None]), FIT_ERROR):
        run, integrated = climbed(x, goal.tol)
        history = history[:-1] + run.history
    sites = problem.density.unknowns.items()
    collapsed = [name for name, site in sites if site.kind == "positive" and fallen[site.place].any()]
    values, _, ordered_by, *_ = _in_order(problem, x, goal.sorts)
    ending = run.converged, _collapse_of(collapsed[0] if collapsed else ""), ordered_by, times_found
    return Estimate(values, integrated.log_likelihood(run.x), _padded(history, goal), *ending)


def _unless_creeping(run: LBFGS, max_iter: int, tol: float) -> LBFGS:
    """Where a mode of the effects vanishes the integral jumps, and a climb would inch along that edge for ever."""
    while True:
        before, updates = run.value, min(len(run.history) + 9, max_iter)
        run.climb(updates, tol)
        if len(run.history) <= updates or updates == max_iter or run.value < before + 50 * tol + 1e-4:
            return run


def _collapse_of(site: str) -> str:
    return site and f"{site!r} fell towards zero"


def _padded(history: list[float], goal: Goal) -> list[float]:
    """`tol=0` asks for every update, though the last ones change nothing."""
    return history + history[-1:] * (goal.max_iter + 1 - len(history) if goal.tol == 0 else 0)


def _in_order(problem: Problem, x: np.ndarray, sorts: bool) -> Ordered:
    return problem.relabelled(x[None], 0, "sorted") if sorts else Ordered(problem.values_at(x[None]), {}, "")
