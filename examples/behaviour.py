"""Segment an animal's movement into behaviours, without being told how many there are.

The animal is simulated, so that the answer can be checked. Each behaviour is an autoregression of its speed and its
rate of turning. Resting, grooming and sniffing all average no speed, and differ only in how they move about that.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ppl_hmm as ph

# The mean speed and turn, how much of each carries on to the next frame, the angle that swings one into the other, and
# the noise.
BEHAVIOURS = {
    "rest": (0.0, 0.0, 0.3, 0.0, 0.03),
    "groom": (0.0, 0.0, 0.95, 1.2, 0.08),
    "sniff": (0.0, 0.0, -0.8, 0.0, 0.15),
    "walk": (1.0, 0.0, 0.5, 0.0, 0.1),
    "circle": (1.0, 0.9, 0.6, 0.0, 0.1),
    "run": (2.5, 0.0, 0.7, 0.0, 0.25),
}
rng = np.random.default_rng(0)
truth = rng.integers(len(BEHAVIOURS), size=200).repeat(rng.geometric(1 / 25, 200))[:2500]
moves = np.zeros((len(truth), 2))
for frame in range(1, len(truth)):
    *mean, memory, angle, noise = list(BEHAVIOURS.values())[truth[frame]]
    swing = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    moves[frame] = mean + memory * swing @ (moves[frame - 1] - mean) + rng.normal(0, noise, 2)
data = pd.DataFrame(moves, columns=["speed", "turn"])

model = ph.HMM(30, A=ph.StickyHDP(), emission=ph.MultivariateNormal(ph.Formula("lag(y)")))
posterior = ph.sample_posterior(model, data, seed=0)
summary = ph.derived(model, data, posterior, draws=200, seed=0).summary
path = ph.viterbi(model, data, posterior.sel(draw=slice(None, None, 20))).path

used = summary.loc["states_used"].iloc[0]
print(f"States used: {used['median']:.0f} of at most 30 (90% interval {used['lower']:.0f} to {used['upper']:.0f})\n")
table = pd.crosstab(pd.Series(path, name="state"), pd.Series(np.array(list(BEHAVIOURS))[truth], name="behaviour"))
print(table, f"\n{table.max(axis=1).sum() / len(path):.1%} of the frames are in their behaviour's state", sep="\n")

names, shown = table.idxmax(axis=1), np.arange(800)
colours = np.array(
    [plt.get_cmap("tab10")(state) if state < used["median"] else (0.7, 0.7, 0.7, 1) for state in range(30)]
)
state_of = table.idxmax()[list(BEHAVIOURS)].to_numpy()
figure, axes = plt.subplot_mosaic(
    [["signals", "shares"], ["bands", "shares"]],
    figsize=(11, 4),
    width_ratios=[3, 1],
    height_ratios=[3, 1],
    layout="constrained",
)
axes["signals"].plot(data["speed"][shown], color="black", linewidth=0.8, label="speed")
axes["signals"].plot(data["turn"][shown] - 2.5, color="grey", linewidth=0.8, label="turn (shifted down)")
axes["signals"].set(title="What is observed", xlim=(0, len(shown)), ylim=(-4.5, 5), xticks=[], yticks=[])
axes["signals"].legend(frameon=False, ncols=2, loc="upper left")
axes["bands"].imshow(colours[[path[shown], state_of[truth[shown]]]], aspect="auto", interpolation="nearest")
axes["bands"].axhline(0.5, color="white", linewidth=3)
axes["bands"].set(xlabel="frame", yticks=[0, 1], yticklabels=["found", "true"])
shares = summary.loc["time_in_state"][:10]
axes["shares"].barh([f"{state} {names.get(state, '')}".strip() for state in range(10)], shares["mean"], color=colours)
axes["shares"].set(title="The first 10 of 30 states", xlabel="share of the frames")
axes["shares"].invert_yaxis()
figure.savefig(file := sys.argv[1] if len(sys.argv) > 1 else "behaviour.png", dpi=100)
print(f"\nSaved {file}")
