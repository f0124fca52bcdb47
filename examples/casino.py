"""When was the die loaded, and what can be learned by watching the dealer?"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # models/ is not installed

import ppl_hmm as ph
from models.casino import ROLLS, casino, unknown_casino

print(f"p(1 6 6) = {np.exp(ph.log_likelihood(casino, ROLLS)):.6g}")
print(ph.all_paths(casino, ROLLS))
print(f"Ten sixes from the start: {ph.chance_of(casino, [6] * 10):.7g}")
print(f"Ten sixes after 1 6 6: {ph.chance_of(casino, [6] * 10, after=ROLLS):.7g}")

evening = ph.simulate(casino, 2000, seed=0)
watched = ph.Sequences(evening.observations, labels=evening.states)
for method in ("mle", "map"):
    print(ph.fit(unknown_casino, watched, method=method))
