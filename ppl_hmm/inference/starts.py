"""Where the gradient methods start, and the modes that they find for the samplers."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.inference.approximations import Gaussian
from ppl_hmm.inference.diagnostics import ConvergenceWarning, warn
from ppl_hmm.inference.em import EM, Run, climb
from ppl_hmm.inference.gradient_search import FIT_ERROR, MOST_DENSE, GradientSearch, Propose, Sites, refuse_impossible
from ppl_hmm.inference.guesses import Neighbours, fresh_guesses
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import LBFGS, covariance_root
from ppl_hmm.inference.multistart import MODE_GAP, RACE_TOL, distinct, rank, rivals, unlike
from ppl_hmm.inference.nested import from_nested, nested_in
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.standardising import standardised
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.groups import with_typical_newcomers
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.tables import count_draws

_FIRST_UPDATES = 4  # by EM, before L-BFGS takes over a start
_TOO_STEEP, _TOO_DEEP = 1e8, 20  # a slope, and the log of a scale below its prior's centre, for a sampler to start at
_MOST_NESTED = 3  # optima of a simpler model that become starts


class HMMStarts:
    def __init__(self, problem: HMMProblem) -> None:
        self._problem, self._neighbours = problem, Neighbours(problem)
        self._at_mode = problem.for_use("map") if problem.use == "draw" else problem

    def nested(self, choose: Callable[[list[Any]], list[Any]], rng: np.random.Generator) -> tuple[list[Sites], int]:
        """Some optima of the simpler model inside it, if there is one; and how many starts reached the first."""
        if not (simpler := nested_in(self._at_mode)):
            return [], 0
        if simpler.blocks.numerical:
            runs, times = GradientSearch(simpler.density, HMMStarts(simpler), 1000, None).optima(None, rng, seconds=0.2)
            values = simpler.values_at(np.array([run.x for run in choose(distinct(runs))]))
        else:
            optima, times = EM(simpler, 1000).optima(None, rng)
            values = simpler.blocks.unpack(np.array([run.theta for run in choose(distinct(optima))]))
        return self._each(from_nested(self._at_mode, simpler, values)), times

    def fresh(self, count: int, rng: np.random.Generator) -> list[Sites]:
        found = []
        if self._problem.density.needs_search:
            found = self.nested(lambda runs: runs[: min(count, _MOST_NESTED)], rng)[0]
        return (
            found + self._warmed(fresh_guesses(self._at_mode, count - len(found), rng)) if count > len(found) else found
        )

    def near(self, x: np.ndarray, propose: Propose, rng: np.random.Generator) -> list[Sites]:
        values = self._neighbours.proposed(self._problem.values_at(x[None]), propose, rng)
        return self._warmed(values) if values else []

    def _warmed(self, guesses: Values) -> list[Sites]:
        """Closed forms bring an emission most of the way in a few updates, after which L-BFGS is the quicker."""
        if (blocks := self._at_mode.blocks).learns_emission:
            runs = [climb(blocks, Run(theta), _FIRST_UPDATES, 0.1) for theta in blocks.pack(guesses)]
            guesses = blocks.unpack(np.array([run.theta for run in runs]))
        return self._each(guesses)

    def _each(self, values: Values) -> list[Sites]:
        return [self._problem.sites_of(values, draw) for draw in range(count_draws(values))]


def started_at(problem: Problem, search: GradientSearch, init: Params, rng: np.random.Generator) -> LBFGS:
    spread = problem.density.locate(sites := problem.to_sites(init))[1]
    for name, unknown in problem.density.unknowns.items():
        if np.isnan(spread[unknown.place]).any():
            raise ValueError(f"init[{name!r}]: expected a value within the support of its prior.")
    return search.runs_at([sites], rng)[0]


def _far_apart(most: int, runs: list[Any]) -> list[Any]:
    """The best and its rivals, but for those so close that they are likely the same, less far climbed."""
    return [run for run in rivals(runs) if run is runs[0] or run.history[-1] < runs[0].history[-1] - 0.5][:most]


def without_effects(
    problem: HMMProblem, init: Params | None, rng: np.random.Generator
) -> tuple[list[Sites], list[int]]:
    """Random effects would fit any guess, so they start at zero, from the best optima of the model without them.

    Each comes with how many starts are known to have reached it.
    """
    starts, times = HMMStarts(problem).nested(partial(_far_apart, 1 if init else 2), rng)
    given = problem.to_sites(with_typical_newcomers(problem.model, init)) if init else {}
    return [{**own, **given} for own in starts], [0] if init else [times, 1]


def modes_of(
    problem: Problem, init: Params | None, rng: np.random.Generator, executor: Executor | None
) -> list[Gaussian]:
    """Laplace's approximation at the best optimum and at its rivals, or at the one that `init` leads to."""
    optima = _optima(problem, init, rng, executor)
    if optima[0].value == -np.inf:
        refuse_impossible(problem.density, optima[0].x)
    while problem.enlarge(problem.values_at(optima[0].x[None]), FIT_ERROR):
        search = GradientSearch(problem.density, None, 1000, executor)
        optima = sorted((search.climbed(search.run_from(run.x), 200, RACE_TOL) for run in rivals(optima)), key=rank)
        optima = unlike(optima, problem.values_at(np.array([run.x for run in optima])), any_order=False)
    evaluate = problem.density.new_evaluator()

    def around(run: LBFGS) -> Gaussian:
        # The neck of a funnel is the highest point, but holds no mass.
        x, widths = (run.start, np.ones(len(run.x))) if run.collapsed else (run.x, run.widths)
        if np.abs(evaluate(x)[1]).max(initial=0) > _TOO_STEEP:  # a scale's prior may stop it, deep in the neck
            centre = problem.density.survey.centre
            if (is_deep := problem.density.of_kind("positive") & (x < centre - _TOO_DEEP)).any():
                x, widths = np.where(is_deep, centre, x), np.ones(len(x))
        return Gaussian(x, covariance_root(evaluate, x, widths) if len(x) <= MOST_DENSE else np.zeros(0))

    return [around(run) for run in rivals(optima) if run is optima[0] or run.converged]


def _optima(problem: Problem, init: Params | None, rng: np.random.Generator, executor: Executor | None) -> list[LBFGS]:
    hmm = problem if isinstance(problem, HMMProblem) else None
    if hmm and hmm.has_random_effects:
        return [_with_effects(hmm, without_effects(hmm, init, rng)[0], rng)]
    search, start = (
        GradientSearch(problem.density, HMMStarts(hmm) if hmm else None, 1000, executor),
        problem.density.start,
    )
    if init is not None:
        return [search.climbed(started_at(problem, search, init, rng), 1000, 1e-6)]
    if start is not None:
        return [search.climbed(search.run_from(start), 1000, 1e-6)]
    if hmm and hmm.blocks.numerical and not (at_mode := hmm.for_use("map")).blocks.numerical:  # it has Newton steps
        found = rivals(distinct(EM(at_mode, 1000, executor).optima(None, rng).runs))
        values = at_mode.blocks.unpack(np.array([run.theta for run in found]))
        runs = search.advanced(search.runs_at([hmm.sites_of(values, n) for n in range(len(found))], rng), 400)
    else:
        runs = search.optima(None, rng, seconds=0.2).runs
    runs = rivals(sorted(runs, key=rank), None)
    if runs[0].value == -np.inf:
        return runs
    others = [] if hmm and len(hmm.relabeller.symmetry.classes) == 1 else search.relabellings(runs[0], rng)
    # A program whose labels change nothing is left in one of them, even where its sites cannot be aligned.
    if is_symmetric := not others or (not hmm and len(distinct([runs[0], *others])) == 1):
        others = []
    runs = rivals(sorted(runs + others, key=rank), None)
    points = np.array([run.x for run in runs])
    values = problem.values_at(points) if is_symmetric else problem.relabelled(points, 0, "aligned").values
    return unlike(runs, values, any_order=is_symmetric)


def _with_effects(problem: HMMProblem, starts: list[Sites], rng: np.random.Generator) -> LBFGS:
    """The best mode, in coordinates that are made for it and would not suit another."""
    plain = problem.for_use(problem.use)

    def climbed(start: Sites, rng_of_subjects: np.random.Generator | None) -> tuple[LBFGS, Values]:
        problem.transforms, start = standardised(plain, start, rng_of_subjects)
        problem.forget()
        search = GradientSearch(problem.density, None, 1000, None)
        run = search.climbed(search.runs_at([start], rng)[0], 200, RACE_TOL)
        return run, problem.values_at(run.x[None])

    (best, values), *others = sorted((climbed(start, None) for start in starts), key=lambda own: rank(own[0]))
    if any(1 < best.value - other.value < MODE_GAP for other, _ in others):
        warn(
            "The posterior may have a second mode, and with random effects only the best is sampled. Look for it with "
            "init=, or choose between them with stronger priors, some labels or another number of states.",
            ConvergenceWarning,
        )
    return climbed(problem.sites_of(values, 0), rng)[0]  # the effects are now measured at scales that the data chose
