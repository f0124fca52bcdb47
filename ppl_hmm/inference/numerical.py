"""The block of an HMM's sites that have no closed form: a Newton step in EM, and a Metropolis step in Gibbs.

It moves on the model's compiled density, with the other sites held and the states summed out. So it needs nothing of
the components but their arithmetic, and it is not held back by the paths.
"""

import math
import threading
from typing import Any

import numpy as np

from ppl_hmm.inference.density import Density
from ppl_hmm.inference.lbfgs import LBFGS, Evaluator, checked, covariance_root
from ppl_hmm.kernels.dirichlet import Random
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.as_program import as_sampled
from ppl_hmm.model.structure import Structure

_MOST_MEASURED = 40  # coordinates whose curvature a Newton step measures
_MOST_LEAPFROGS = 12


class NumericalBlock:
    def __init__(self, model: Structure, sites: list[str], density: Density) -> None:
        self._model, self._sites, self._density = model, sites, density
        self._is_own = np.zeros(density.dimension, bool)
        for name in as_sampled(model, {name: np.ones(model.shapes[name]) for name in sites}):
            self._is_own[density.unknowns[name].place] = True
        self.size, self._root = int(self._is_own.sum()), np.zeros(0)
        self._local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def _point_at(self, values: Values, draw: int) -> np.ndarray:
        own = {name: value[draw % len(value)] for name, value in values.items()}
        return self._density.coordinates(as_sampled(self._model, own))

    def points_at(self, values: Values) -> np.ndarray:
        """Its coordinates (draws, size)."""
        own = {name: values[name] for name in self._sites}
        return np.array([self._point_at(own, draw)[self._is_own] for draw in range(max(map(len, own.values())))])

    def values_at(self, points: np.ndarray) -> Values:
        whole = np.tile(self._density.survey.centre, (len(points), 1))
        whole[:, self._is_own] = points
        values = self._density.values(whole)
        return {name: values[name] for name in self._sites}

    def _given(self, others: Values) -> Evaluator:
        """The density of its coordinates, given the other sites."""
        if not hasattr(self._local, "evaluate"):
            self._local.evaluate = self._density.new_evaluator()
        whole = self._point_at(others, 0)

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            whole[self._is_own] = point
            value, slope = self._local.evaluate(whole)
            return value, slope[self._is_own]

        return evaluate

    def log_density(self, others: Values, point: np.ndarray) -> float:
        return checked(self._given(others), point)[0]

    def tune(self, mode: np.ndarray) -> None:
        """Take the metric of its Metropolis steps from the curvature at a mode of the whole density."""
        evaluate = self._given(
            {name: v for name, v in self._density.values(mode[None]).items() if name in self._model.parameters}
        )
        self._root = covariance_root(evaluate, mode[self._is_own], np.ones(self.size))

    def step(self, others: Values, point: np.ndarray, rng: Random) -> np.ndarray:
        evaluate = self._given(others)
        if rng is not None:
            return self._hamiltonian_step(evaluate, point, rng)
        is_small = self.size <= _MOST_MEASURED
        return LBFGS(evaluate, point.copy(), measures_curvature=is_small).climb(2 if is_small else 10, 1e-12).x

    @np.errstate(all="ignore")
    def _hamiltonian_step(self, evaluate: Evaluator, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Its step size is drawn afresh from a wide range, so that nothing needs tuning and no region traps it."""
        size, momentum = (
            1.2 * self.size**-0.25 * math.exp(-0.7 * rng.standard_exponential()),
            rng.standard_normal(self.size),
        )
        (start, slope), proposal = checked(evaluate, point), point
        start -= float(momentum @ momentum) / 2
        for _ in range(min(math.ceil(1.3 / size), _MOST_LEAPFROGS)):
            momentum = momentum + size / 2 * slope @ self._root
            value, slope = checked(evaluate, proposal := proposal + size * self._root @ momentum)
            momentum = momentum + size / 2 * slope @ self._root
            if value == -np.inf:
                return point
        return proposal if np.log(rng.random()) < value - momentum @ momentum / 2 - start else point
