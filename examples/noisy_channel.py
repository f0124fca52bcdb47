"""Decode a message, as a chain and as a factor graph."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # models/ is not installed

import ppl_hmm as ph
from models.noisy_channel import RECEIVED, noisy_channel

for path in ph.best_paths(noisy_channel, RECEIVED, k=2):
    print(*path.states, f"{np.exp(path.log_prob):.6g}")
print(f"p(received) = {np.exp(ph.log_likelihood(noisy_channel, RECEIVED)):.6g}")
print(ph.smooth(noisy_channel, RECEIVED).to_frame())

best = ph.FactorGraph.from_program(noisy_channel, RECEIVED).max_product(root="bit3")
for sender, message in best.messages.into("bit3").items():
    print(f"{sender} to bit3: {message}")
