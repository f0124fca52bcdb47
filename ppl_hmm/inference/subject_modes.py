"""Effects may have several modes. Subjects are independent given the rest, so each takes its best."""

import numpy as np

from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import LBFGS, rough_widths
from ppl_hmm.inference.random_effects import (
    coupled_effects,
    effect_sites,
    own_effects,
    scales_of_effects,
    with_effects_prior,
)
from ppl_hmm.model.groups import grouped_sites

_RESTARTS = 4
_LEAST_GAIN = 1.0
_KICKS = (6, 12, 24) * 3  # conditional standard deviations


def with_best_effects(problem: HMMProblem, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """This point, with the effects of each subject that does better from a random start."""
    effects, owners = coupled_effects(problem.model, problem.layout, problem.density.unknowns)
    if len(effects) == 1:
        is_smooth = effect_sites(problem.model).keys() - grouped_sites(problem.model).keys()
        return _best_nearby(problem, x, effects, rng) if is_smooth and len(problem.model.states) > 1 else x
    evaluate, effects = (
        with_effects_prior(problem.density, problem.density.new_evaluator(), effects),
        own_effects(effects),
    )
    places, best = effects[effects >= 0], x.copy()

    def at(z: np.ndarray) -> np.ndarray:
        point = x.copy()
        point[places] = z
        return point

    def joint(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = evaluate(at(z))
        return value, slope[places]

    def heights(point: np.ndarray) -> np.ndarray:
        bound = BoundHMM(problem.model, problem.layout, problem.values_at(point[None]), problem.space)
        priors = -np.square(point[effects] * (effects >= 0)).sum(1) / 2
        return np.bincount(owners + 1, bound.first.log_likelihoods(), len(effects) + 1)[1:] + priors

    tops = heights(x) + _LEAST_GAIN
    for _ in range(_RESTARTS):
        point = at(LBFGS(joint, rng.standard_normal(len(places)), measures_curvature=False).climb(150, 0.01).x)
        is_better = (found := heights(point)) > tops
        own = effects[is_better][effects[is_better] >= 0]
        best[own], tops = point[own], np.where(is_better, found, tops)
    return best


def _best_nearby(problem: HMMProblem, x: np.ndarray, effects: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Curves may divide the steps among the states in several ways. It shakes them, and climbs with the scales held."""
    evaluate, coordinates = (
        with_effects_prior(problem.density, problem.density.new_evaluator(), effects),
        np.arange(len(x)),
    )
    is_free, best = ~np.isin(coordinates, scales_of_effects(problem.model, problem.density)), x.copy()

    def joint(free: np.ndarray) -> tuple[float, np.ndarray]:
        point = x.copy()
        point[is_free] = free
        value, slope = evaluate(point)
        return value, slope[is_free]

    widths = rough_widths(joint, x[is_free], np.ones(is_free.sum())) * np.isin(coordinates, effects)[is_free]
    top = LBFGS(joint, x[is_free], measures_curvature=False).climb(40, 0.1).value
    for kick in _KICKS:
        start = best[is_free] + kick * widths * rng.standard_normal(len(widths))
        if (run := LBFGS(joint, start, measures_curvature=False).climb(40, 0.1)).value > top + _LEAST_GAIN:
            best[is_free], top = run.x, run.value
    return best
