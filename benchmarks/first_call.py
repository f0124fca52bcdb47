"""The first posterior with nothing compiled, the same in a later process, and how time and memory grow."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np
from timing import best_times

import ppl_hmm as ph

POSTERIOR = """
import numpy as np, ppl_hmm as ph
rolls = np.repeat(np.arange(200) % 3, 10) * 2 + np.random.default_rng(0).integers(3, size=2000)
ph.sample_posterior(ph.HMM(3), rolls % 6, seed=0, progress=False)
"""


def run(script, **variables):
    return subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True, capture_output=True)


with tempfile.TemporaryDirectory() as cache:
    for process in ("first", "second"):
        began = time.perf_counter()
        run(POSTERIOR, NUMBA_CACHE_DIR=cache)
        print(f"The {process} process, imports included: {time.perf_counter() - began:.1f} s", flush=True)

model = ph.HMM(4, np.full(4, 0.25), 0.8 * np.eye(4) + 0.05, ph.Categorical(0.6 * np.eye(4) + 0.1))
print("\n| steps | likelihood, ns a step | added peak memory, MB |\n|---|---|---|")
for steps in (10**5, 10**6, 10**7, 10**8):
    rolls = np.random.default_rng(0).integers(4, size=steps, dtype=np.uint8)
    seconds = best_times({"ours": lambda rolls=rolls: ph.log_likelihood(model, rolls)})["ours"]
    tracemalloc.start()
    ph.log_likelihood(model, rolls)
    print(f"| {steps:,} | {seconds / steps * 1e9:.2f} | {tracemalloc.get_traced_memory()[1] / 1e6:.1f} |")
    tracemalloc.stop()
