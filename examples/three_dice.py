"""Which dice were rolled, and was one swapped?"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # models/ is not installed

import ppl_hmm as ph
from models.three_dice import ROLLS, sticky_dice, swapped_dice, three_dice

print(ph.simulate(three_dice, 10, seed=0).to_frame().T)
print(f"p(1 6 3, D6 D8 D8) = {np.exp(ph.log_joint(three_dice, ROLLS[:3], ['D6', 'D8', 'D8'])):.7g}")
for count in (1, 2, 3):
    print(f"p({ROLLS[:count]}) = {ph.chance_of(three_dice, ROLLS[:count]):.6g}")
print("Best for the first three:", *ph.viterbi(three_dice, ROLLS[:3]).states)
best = ph.viterbi(three_dice, ROLLS)
print("Best for all ten:", *best.states, f"{best.log_prob:.6f}")
print(ph.smooth(three_dice, ROLLS).to_frame())
print(ph.which_model({"fair": three_dice, "swapped": swapped_dice}, ROLLS))
print(
    "If the D6 tends to stay:", *ph.viterbi(sticky_dice, ROLLS).states, f"{ph.log_likelihood(sticky_dice, ROLLS):.6f}"
)
print(f"Ten sixes in a row: {ph.chance_of(three_dice, [6] * 10):.7g}")
