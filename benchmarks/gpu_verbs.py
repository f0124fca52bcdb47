"""Time whole verbs with and without ``device="cuda"``, from NumPy data to NumPy results."""

import os
import time

import numpy as np
import torch

import ppl_hmm as ph

SHAPES = [(4096, 2000, 4), (2048, 1000, 64)]  # sequences, steps, states
VERBS = {
    ph.log_likelihood: lambda total: total,
    ph.smooth: lambda result: result.probs[::101],
    ph.viterbi: lambda result: result.log_prob,
}
ROUNDS = 3  # The first pays for compiling.


def compare(verb, N, T, K):
    rng = np.random.default_rng(0)
    A = 0.9 * np.eye(K) + 0.1 * rng.dirichlet(np.ones(K), K)
    model = ph.HMM(K, np.full(K, 1 / K), A, ph.Normal(np.linspace(-2, 2, K), np.ones(K)))
    data, best, answers = ph.Sequences(rng.normal(size=N * T), lengths=[T] * N), {}, {}
    for device in ROUNDS * ["cpu", "cuda"]:
        start = time.perf_counter()
        result = verb(model, data, device=device)
        best[device] = min(best.get(device, np.inf), 1e3 * (time.perf_counter() - start))
        answers[device] = VERBS[verb](result)
    np.testing.assert_allclose(answers["cuda"], answers["cpu"], rtol=1e-9)
    print(f"| `{verb.__name__}` | {N}, {T}, {K} | {best['cuda']:.0f} | {best['cpu']:.0f} |", flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}; {os.cpu_count()} cores")
    print("| verb | shape | GPU (ms) | CPU (ms) |\n|---|---|---|---|")
    for verb in VERBS:
        for shape in SHAPES:
            compare(verb, *shape)
