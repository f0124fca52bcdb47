"""The first posterior with nothing compiled, and the same in a later process."""

import os
import subprocess
import sys
import tempfile
import time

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
