"""When do deer move, and does heat stop them? From a table of tracks to the tables and figures of a paper.

    python examples/daily_activity.py [figure.png]

The tracks are simulated, so the effects can be held against the truth.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
from scipy.special import expit

import ppl_hmm as ph


def true_moves(hour, heat, boldness=0.0):
    """The chances of setting off, which peaks at dawn and at dusk, and of settling."""
    twilight = np.cos(2 * np.pi * (hour - 6) / 12)
    return expit(-1.8 + 1.2 * twilight - 0.08 * (heat - 15) + boldness), expit(-1.2 + 0.06 * (heat - 15))


def simulated_tracks(deer=12, hours=300):
    """A row an hour: the step's length in km, the turn in radians, and the air's temperature. Some fixes fail."""
    rng, rows = np.random.default_rng(0), []
    for name in [f"deer {number + 1}" for number in range(deer)]:
        boldness, is_moving, weather = rng.normal(0, 0.6), False, rng.normal(15, 5, hours // 24 + 1)
        for time in range(hours):
            heat = weather[time // 24] + 3 * np.sin(2 * np.pi * (time - 9) / 24)
            is_moving ^= rng.random() < true_moves(time % 24, heat, boldness)[int(is_moving)]
            step, turn = (
                (rng.gamma(3, 0.3), rng.vonmises(0, 2)) if is_moving else (rng.gamma(1.5, 0.08), rng.vonmises(3, 0.4))
            )
            rows.append((name, time, time % 24, heat, *((step, turn) if rng.random() > 0.03 else (None, None))))
    return pd.DataFrame(rows, columns=["deer", "time", "hour", "heat", "step", "turn"])


def behaviour(moves):
    emission = ph.Independent(step=ph.Gamma(), turn=ph.Emission(dist.VonMises))
    return ph.HMM(["resting", "moving"], "stationary", moves and ph.Formula(moves), emission)


data = ph.Sequences(simulated_tracks(), columns=["step", "turn"], by="deer", time="time")

print("Table 1. What drives the moves between behaviours")
cycle = "s(hour, period=24)"
candidates = [None, "heat", f"heat + {cycle}", f"heat + {cycle} + (1 | deer)"]
fits = {moves: ph.fit(behaviour(moves), data, method="mle", seed=0) for moves in candidates}
table = pd.DataFrame(
    [(moves or "nothing", fit.free_parameters, fit.log_likelihood, fit.aic) for moves, fit in fits.items()],
    columns=["moves", "parameters", "log-likelihood", "AIC"],
)
print(table.assign(excess=table["AIC"] - table["AIC"].min()).sort_values("AIC").round(1).to_string(index=False))
best = min(fits, key=lambda moves: fits[moves].aic)
model, fit = behaviour(best), fits[best]

print("\nTable 2. The chosen model", fit, sep="\n")

print("\nTable 3. The typical deer's chance of changing its behaviour within the hour, with 95% intervals")
at = pd.DataFrame({"hour": [6, 6, 12, 12], "heat": [10, 25, 10, 25]})
moves = ph.parameters_at(model, at, fit, prob=0.95, seed=0).to_frame("A").query("state != to_state")
print(moves.drop(columns=["row", "quantity"]).round(3).to_string(index=False))

print("\nFigure 1. Checks: A to C. Behaviours: D. Effects: E to G, with the truth dotted in E")
residuals = ph.residuals(model, data, fit, seed=0)
figure, axes = plt.subplot_mosaic("ABC;DDD;EFG", figsize=(13, 10), layout="constrained")
ph.plot_emissions(model, data, fit, column="step", ax=axes["A"])
ph.plot_residuals(residuals, column="step", ax=axes["B"])
ph.plot_residuals(residuals, column="step", kind="acf", ax=axes["C"])
ph.plot_sequences(model, data, fit, ax=axes["D"])
ph.plot_effect(model, data, fit, x="hour", of="A", at={"heat": 15}, ax=axes["E"])
ph.plot_effect(model, data, fit, x="heat", of="A", at={"hour": 6}, ax=axes["F"])
ph.plot_effect(model, data, fit, x="deer", of="A", at={"heat": 15, "hour": 6}, ax=axes["G"])
hours = np.linspace(0, 23, 100)
axes["E"].plot(hours, np.column_stack(true_moves(hours, np.full(100, 15))), ":", color="black", linewidth=1)
for letter, ax in axes.items():
    ax.annotate(letter, (0, 1), (-40, 8), "axes fraction", "offset points", fontsize=13, fontweight="bold")
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=75)
