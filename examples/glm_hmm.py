"""A GLM-HMM finds the strategies behind a simulated mouse's left and right choices, and when it used each."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import ppl_hmm as ph

SESSIONS, TRIALS = 20, 300
STRATEGIES = ["biased left", "engaged", "biased right"]  # in order of how often they choose right
WEIGHTS = np.array([[-2.0, 0.8], [0.0, 5.0], [2.0, 0.8]])  # of each: its bias, and its weight on the contrast

rng = np.random.default_rng(0)
trials = pd.DataFrame({"session": np.repeat(np.arange(SESSIONS), TRIALS), "right": np.nan})
trials["contrast"] = rng.choice([-1, -0.5, -0.25, -0.125, 0, 0.125, 0.25, 0.5, 1], len(trials))
model = ph.HMM(STRATEGIES, emission=ph.Bernoulli(ph.Formula("contrast")))
truth = {
    "pi": [0.1, 0.8, 0.1],
    "A": [[0.95, 0.04, 0.01], [0.01, 0.98, 0.01], [0.01, 0.04, 0.95]],
    "probs_coef": WEIGHTS,
}
mouse = ph.simulate(model, ph.Sequences(trials, by="session", columns="right"), truth, seed=0)
trials["right"] = mouse.observations

data = ph.Sequences(trials, by="session", columns="right")
fit = ph.fit(model, data, seed=0)
print(fit, end="\n\n")
posterior = ph.sample_posterior(model, data, seed=0)
weights = posterior.posterior["probs_coef"].to_numpy().reshape(-1, *WEIGHTS.shape)
probs = ph.smooth(model, data, fit).probs
print(f"The likeliest strategy is the true one in {np.mean(probs.argmax(1) == mouse.path):.0%} of the trials.")

figure, axes = plt.subplot_mosaic("cw;ss", figsize=(9, 5.5), height_ratios=[3, 2], layout="constrained")
contrasts = np.linspace(-1, 1, 101)
for state, name in enumerate(STRATEGIES):
    colour, own = f"C{state}", weights[:, state]
    low, middle, high = np.quantile(expit(own[:, :1] + own[:, 1:] * contrasts), [0.025, 0.5, 0.975], 0)
    axes["c"].plot(contrasts, middle, color=colour, label=name)
    axes["c"].fill_between(contrasts, low, high, color=colour, alpha=0.25, linewidth=0)
    low, middle, high = np.quantile(own, [0.025, 0.5, 0.975], 0)
    places = np.arange(2) + 0.15 * (state - 1)
    axes["w"].errorbar(places, middle, [middle - low, high - middle], fmt="o", color=colour)
    axes["w"].plot(places + 0.05, WEIGHTS[state], "k<", markersize=4, label="truth" if state == 0 else None)
    axes["s"].plot(probs[:TRIALS, state], color=colour)
axes["s"].scatter(range(TRIALS), np.full(TRIALS, 1.08), c=[f"C{state}" for state in mouse.path[:TRIALS]], marker="|")
axes["c"].set(title="Psychometric curves, with 95% bands", xlabel="signed contrast", ylabel="chance of choosing right")
axes["w"].set(title="Weights, with 95% intervals", xticks=[0, 1], xticklabels=["bias", "contrast"], xlim=(-0.5, 1.5))
axes["s"].set(title="The first session, below its true strategies", xlabel="trial", ylabel="probability")
axes["c"].set_xticks([-1, -0.5, 0, 0.5, 1])
axes["c"].legend(frameon=False)
axes["w"].legend(frameon=False, loc="upper left")
figure.savefig(path := sys.argv[1] if len(sys.argv) > 1 else "glm_hmm.png", dpi=100)
print(f"Saved {path}")
