"""Cormack-Jolly-Seber: a marked animal survives each season or dies, and while it lives it may be caught.

The data have a sequence for each animal: missing until it is marked, then 1 if it was caught and 0 if not.
For survival by season, write `ph.Partial(survives, ph.Formula("C(season)"))`, and likewise for `is_caught`.
"""

import ppl_hmm as ph

survives, is_caught = [[None, None], [0, 1]], [None, 0]

capture_recapture = ph.HMM(["alive", "dead"], "conditional", survives, ph.Bernoulli(is_caught))
