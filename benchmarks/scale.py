"""Time and memory on genome-length sequences, and the gain from a second Dask worker."""

import argparse
import pickle
import tempfile
import time
import tracemalloc
import warnings

import dask.bag
import numpy as np
from dask.distributed import Client
from timing import best_times

import ppl_hmm as ph

STATES = 8
RNG = np.random.default_rng(0)
MOVES = {"pi": np.ones(STATES) / STATES, "A": 0.95 * np.eye(STATES) + 0.05 / STATES}
CASES = {
    "uint8 symbols": (ph.Categorical(), {"B": RNG.dirichlet(np.ones(4), STATES)}, "u1"),
    "float32 Normal": (ph.Normal(), {"loc": 1.5 * np.arange(STATES), "scale": np.ones(STATES)}, "f4"),
}


def peak_megabytes(job):
    """Of everything that Python, NumPy and the kernels allocate."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def jobs_for(model, params):
    """Each with the number of passes that it makes."""
    return {
        "likelihood": (lambda data: ph.log_likelihood(model, data, params), 1),
        "Viterbi": (lambda data: ph.viterbi(model, data, params), 1),
        "EM update": (lambda data: ph.fit(model, data, init=params, max_iter=4, tol=0), 4),
    }


def long_sequences():
    print("| data | job | ns a step: 200,000 in memory | 50 million mapped | 100 million mapped | MB beyond the data |")
    print("|---|---|---|---|---|---|")
    for name, (emission, values, dtype) in CASES.items():
        model, params = ph.HMM(STATES, emission=emission), MOVES | values
        with tempfile.NamedTemporaryFile() as file:
            for seed in range(10):
                ph.simulate(model, 10**7, params, seed=seed).observations.astype(dtype).tofile(file)
            mapped = np.memmap(file.name, dtype, "r")
            sizes = [mapped[:200_000].astype(int if dtype == "u1" else float), mapped[: 5 * 10**7], mapped]
            for job, (run, passes) in jobs_for(model, params).items():
                times = best_times({len(data): lambda data=data, run=run: run(data) for data in sizes}, rounds=2)
                cells = [f"{seconds / steps / passes * 1e9:.1f}" for steps, seconds in times.items()]
                peak = peak_megabytes(lambda run=run, mapped=mapped: run(mapped))
                print(f"| {name} | {job} |", " | ".join(cells), f"| {peak:.0f} |", flush=True)
            gibbs(name, model, mapped)


def gibbs(name, model, data):
    """The difference between two runs leaves out the search for a start."""

    def seconds(draws):
        began = time.perf_counter()
        ph.sample_posterior(model, data, draws=draws, warmup=0, thin=1, chains=1, seed=0, progress=False)
        times.append(time.perf_counter() - began)

    times = []
    ph.sample_posterior(model, data[: 10**6], draws=1, warmup=0, chains=1, seed=0, progress=False)
    peak, _ = peak_megabytes(lambda: seconds(1)), seconds(16)
    sweep = (times[1] - times[0]) / 15 / len(data) * 1e9
    print(f"| {name} | Gibbs sweep (start: {times[0]:.0f} s) | | | {sweep:.1f} | {peak:.0f} |", flush=True)


def workers(updates):
    emission, values, dtype = CASES["float32 Normal"]
    model, params, found = ph.HMM(STATES, emission=emission), MOVES | values, {}
    truth = model.fixed_at(params)

    def bag_of(count, steps, partitions):
        seeds = dask.bag.from_sequence(range(count), npartitions=partitions)
        return seeds.map(lambda seed: ph.simulate(truth, steps, seed=seed).observations.astype(dtype)).persist()

    def timed_fit(bag, updates):
        began = time.perf_counter()
        fit = ph.fit(model, bag, init=params, max_iter=updates, tol=0)
        return time.perf_counter() - began, fit.history

    for count in (1, 2):
        with Client(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            bag = bag_of(400, 100_000, 8)
            timed_fit(bag, 1)
            found[count] = timed_fit(bag, updates)
            print(f"{count} worker(s), {updates} updates on 40 million steps: {found[count][0]:.1f} s", flush=True)
            for partitions in (2, 400) if count == 2 else ():
                tiny = bag_of(partitions, 10, partitions)
                timed_fit(tiny, 1)
                a_pass = (timed_fit(tiny, 21)[0] - timed_fit(tiny, 1)[0]) / 20
                print(f"a pass over {partitions} tiny partitions: {a_pass * 1e3:.0f} ms")
    np.testing.assert_allclose(found[1][1], found[2][1], 1e-12)
    print(f"speed-up {found[1][0] / found[2][0]:.2f}; theta takes {len(pickle.dumps(truth.theta))} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["long", "workers"])
    parser.add_argument("--updates", type=int, default=80, help="enough for one worker to take over a minute")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ph.ConvergenceWarning)
    if "long" in options.parts:
        long_sequences()
    if "workers" in options.parts:
        workers(options.updates)
