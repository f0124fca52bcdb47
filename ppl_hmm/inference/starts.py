"""Where the gradient methods start, and the modes that they find for the samplers."""

from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.inference.approximations import Gaussian
from ppl_hmm.inference.em import EM, Run, climb
from ppl_hmm.inference.gradient_search import FIT_ERROR, MOST_DENSE, GradientSearch, refuse_impossible
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import LBFGS, covariance_root
from ppl_hmm.inference.multistart import RACE_TOL, rivals
from ppl_hmm.inference.nested import from_nested, nested_in
from ppl_hmm.inference.problem import Problem
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.tables import count_draws

_FIRST_UPDATES = 4  # by EM, before L-BFGS takes over a start
_MOST_NESTED = 3  # optima of a simpler model that become starts


def starts_for(problem: HMMProblem, count: int, rng: np.random.Generator) -> list[Mapping[str, Any]]:
    """The optima of the simpler model inside it, and then guesses. Random effects would fit any guess, so get none."""
    problem = problem.for_use("map") if problem.use == "draw" else problem
    simpler, groups = nested_in(problem), []
    if simpler:
        groups.append(from_nested(problem, simpler, _optima(simpler, min(count, _MOST_NESTED), rng)))
        count = 0 if problem.has_random_effects else count - count_draws(groups[0])
    if count:
        groups.append(_warmed_by_em(problem, problem.guesses(count, rng)))
    return [problem.sites_of(values, draw) for values in groups for draw in range(count_draws(values))]


def _warmed_by_em(problem: HMMProblem, guesses: Values) -> Values:
    """Closed forms bring an emission most of the way in a few updates, after which L-BFGS is the quicker."""
    if not (blocks := problem.blocks).learns_emission:
        return guesses
    runs = [climb(blocks, Run(theta), _FIRST_UPDATES, 0.1) for theta in blocks.pack(guesses)]
    return blocks.unpack(np.array([run.theta for run in runs]))


def _optima(problem: HMMProblem, most: int, rng: np.random.Generator) -> Values:
    if not problem.blocks.numerical:
        return problem.blocks.unpack(np.array([run.theta for run in EM(problem, 1000).optima(None, rng)[:most]]))
    runs = GradientSearch(problem.density, partial(starts_for, problem), 1000, None).optima(None, rng, seconds=0.2)
    return problem.values_at(np.array([run.x for run in runs[:most]]))


def modes_of(problem: Problem, count: int, rng: np.random.Generator, executor: Executor | None) -> list[Gaussian]:
    """Laplace's approximation at the best optimum, and at its rivals."""
    starts = partial(starts_for, problem) if isinstance(problem, HMMProblem) else None
    search, start = GradientSearch(problem.density, starts, 1000, executor), problem.density.start
    optima = search.optima(None, rng, seconds=0.2) if start is None else [search.run_from(start).climb(1000, 1e-6)]
    if optima[0].value == -np.inf:
        refuse_impossible(problem.density, optima[0].x)
    while problem.enlarge(problem.values_at(optima[0].x[None]), FIT_ERROR):
        search = GradientSearch(problem.density, None, 1000, executor)
        optima = [search.climbed(search.run_from(optima[0].x), 200, RACE_TOL)]
    evaluate = problem.density.new_evaluator()

    def around(run: LBFGS) -> Gaussian:
        # The neck of a funnel is the highest point, but holds no mass.
        x, widths = (run.start, np.ones(len(run.x))) if run.collapsed else (run.x, run.widths)
        return Gaussian(x, covariance_root(evaluate, x, widths) if len(x) <= MOST_DENSE else np.zeros(0))

    near = [run for run in rivals(optima) if run is optima[0] or run.converged]
    return [around(run) for run in near[: max(count, 2)]]  # a second is always reported
