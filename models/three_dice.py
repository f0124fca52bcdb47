"""Pick one of three dice at random, roll it, and tell only the number."""

import ppl_hmm as ph

ROLLS = [1, 6, 3, 5, 2, 7, 3, 5, 2, 4]
ANY_DIE = [1 / 3] * 3


def fair(faces):
    return [1 / faces] * faces + [0] * (8 - faces)


def dice(d6=None, after_d6=ANY_DIE):
    """`d6` gives that die's chances of 1 to 8, and `after_d6` the chance of each die to follow it."""
    B = [fair(6) if d6 is None else d6, fair(4), fair(8)]
    emission = ph.Categorical(B, symbols=range(1, 9))
    return ph.HMM(["D6", "D4", "D8"], pi=ANY_DIE, A=[after_d6, ANY_DIE, ANY_DIE], emission=emission)


three_dice = dice()
swapped_dice = dice(d6=[0.5, 0.1, 0.1, 0.1, 0.1, 0.1, 0, 0])
sticky_dice = dice(after_d6=[0.9, 0, 0.1])
