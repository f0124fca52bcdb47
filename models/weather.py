"""Tell the weather from what a friend did each day."""

import ppl_hmm as ph

STATES = ["rain", "sun"]
SYMBOLS = ["walk", "shop", "clean"]
DAYS = ["walk", "shop", "clean"]

weather = ph.HMM(
    STATES,
    pi=[0.6, 0.4],
    A=[[0.7, 0.3], [0.4, 0.6]],
    emission=ph.Categorical(B=[[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]], symbols=SYMBOLS),
)

# A diary cannot say which state is called rain. Learned states are ordered by their mean symbol, so walkers come first.
unknown_weather = ph.HMM(["sun", "rain"], emission=ph.Categorical(symbols=SYMBOLS))
