"""Evaluation, decoding and learning, on the weather."""

import sys
from pathlib import Path

import arviz as az
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # models/ is not installed

import ppl_hmm as ph
from models.weather import DAYS, unknown_weather, weather

print(f"p(seen, rain rain rain) = {np.exp(ph.log_joint(weather, DAYS, ['rain'] * 3)):.6g}")
print(f"p(seen) = {np.exp(ph.log_likelihood(weather, DAYS)):.6g}")
print("By brute force:", ph.all_paths(weather, DAYS), sep="\n")
print("alpha:", np.exp(ph.forward(weather, DAYS)), "beta:", np.exp(ph.backward(weather, DAYS)), sep="\n")
print("Filtered:", ph.filter(weather, DAYS).to_frame(), "Smoothed:", ph.smooth(weather, DAYS).to_frame(), sep="\n")
for path in ph.best_paths(weather, DAYS, k=3):
    print(*path.states, f"{np.exp(path.log_prob):.6g}")

# An activity says little about the weather, so even a long diary leaves wide intervals. pi rests on one day.
diary = ph.simulate(weather, 1000, seed=0).observations
print(ph.fit(unknown_weather, diary, seed=0))
print(az.summary(ph.sample_posterior(unknown_weather, diary, draws=500, seed=0), kind="stats"))
