"""Stages that are passed through in order and never returned to: change points, wear, the sounds of a word."""

import ppl_hmm as ph


def left_to_right(stages, emission):
    """The chain starts in the first stage, and at each step stays or moves on by one."""
    A = [[None if j - i in (0, 1) else 0 for j in range(stages)] for i in range(stages)]
    return ph.HMM(stages, pi=[1] + [0] * (stages - 1), A=A, emission=emission)
