"""A loop whose chain carries earlier states beside the present ones, which are all that its results show."""

from dataclasses import replace

import numpy as np

from ppl_hmm.engine.bound_chain import BoundChain
from ppl_hmm.graphs.loop_chain import LoopChain
from ppl_hmm.model.transitions.markov import StateSpace


class Histories(StateSpace):
    def __init__(self, states: int, size: int) -> None:
        self.states, self.size, self.owners = states, size, np.arange(size) % states


def as_reported(bound: BoundChain, loop: LoopChain) -> BoundChain:
    states = len(loop.reported)
    return replace(
        bound, states=loop.reported, space=Histories(states, loop.states) if loop.states > states else bound.space
    )


def among_present(A: np.ndarray, states: int) -> np.ndarray:
    """Matrices (draws, size, size) as (draws, K, K), with each history weighted as in the long run from the first."""
    reached = (A + np.eye(A.shape[-1])) / 2  # which has the same long run, and no period
    for _ in range(20):
        reached = reached @ reached
    shares = reached[:, 0, :, None] + 1e-300
    flows = (shares * A).reshape(len(A), -1, states, A.shape[-1] // states, states).sum((1, 3))
    return flows / flows.sum(-1, keepdims=True)
