"""Starts for a program whose states emit mixtures.

Far from the data, the nearest component takes every step and the others never move. So they are put beside the one
that arrived, and parted from it by a share of a single observation's error.
"""

import numpy as np
from torch.distributions import MixtureSameFamily

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import base_of
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.lbfgs import Evaluator, curvatures
from ppl_hmm.inference.walk import Walk

_MOST_UNKNOWNS = 300  # each takes an evaluation


def chain_of_mixtures(density: Density) -> str | None:
    chains = density.survey.chains.items() if density.dimension <= _MOST_UNKNOWNS else ()
    return next((name for name, chain in chains if isinstance(base_of(chain.emission), MixtureSameFamily)), None)


def regrouped(density: Density, name: str, evaluate: Evaluator, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """`noise` is standard Normal. The sites that are moved are those whose shape begins (K, C)."""
    chain = density.survey.chains[name]
    shape = (chain.states, base_of(chain.emission).mixture_distribution.param_shape[-1])

    def heaviest(walk: Walk) -> np.ndarray:
        weights = as_numpy(base_of(walk.chains[name].emission).mixture_distribution.probs)
        return np.broadcast_to(weights, (*weights.shape[:-2], *shape)).reshape(-1, *shape).sum(0).argmax(1)

    arrived, is_prob = density.walk(x, heaviest), density.of_kind("simplex", "bounded")
    x, is_own = np.where(is_prob, density.survey.centre, x), np.zeros(len(x), bool)
    for unknown in density.unknowns.values():
        if tuple(unknown.free_shape[:2]) == shape == tuple(unknown.shape[:2]):
            rows = x[unknown.place].reshape(*shape, -1)
            rows[:], is_own[unknown.place] = rows[np.arange(shape[0]), arrived, None], True
    reach = 0.6 * np.sqrt(len(chain.observed.steps.values) / shape[0]) / shape[1]
    return x + is_own * noise * reach * curvatures(evaluate, x, np.ones(len(x)))[1]
