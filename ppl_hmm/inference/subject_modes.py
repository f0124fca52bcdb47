"""A subject's effects may have several modes. Subjects are independent given the rest, so each takes its best."""

import numpy as np

from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import LBFGS
from ppl_hmm.inference.random_effects import coupled_effects, own_effects, with_effects_prior

_RESTARTS = 4
_LEAST_GAIN = 1.0


def with_best_effects(problem: HMMProblem, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """This point, with the effects of each subject that does better from a random start."""
    effects, owners = coupled_effects(problem.model, problem.layout, problem.density.unknowns)
    if len(effects) == 1:
        return x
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
