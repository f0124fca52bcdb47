"""Likelihood, smoothing, Viterbi and EM against the faster of hmmlearn and dynamax, over the whole grid."""

import argparse
import itertools
import warnings

import numpy as np
from peers import dynamax_jobs, hmmlearn_jobs
from scipy.stats import gmean
from timing import best_times

import ppl_hmm as ph

FAMILIES = {
    "symbols": ph.Categorical,
    "Normal": ph.Normal,
    "Poisson": ph.Poisson,
    "multivariate": ph.MultivariateNormal,
}
JOBS = ("likelihood", "smoothing", "Viterbi", "EM")


def random_params(family, states, rng):
    roots = rng.normal(size=(states, 3, 3)) / 3
    emission = {
        "symbols": {"B": rng.dirichlet(np.ones(20), states)},
        "Normal": {"loc": rng.normal(0, 3, states), "scale": rng.uniform(0.7, 1.5, states)},
        "Poisson": {"rate": rng.uniform(1, 30, states)},
        "multivariate": {"loc": rng.normal(0, 2, (states, 3)), "covariance": roots @ roots.mT + np.eye(3)},
    }[family]
    A = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.ones(states), states)
    return {"pi": rng.dirichlet(np.full(states, 5)), "A": A, **emission}


def random_lengths(shape, states, rng):
    if shape == "long":
        return [200_000 if states <= 16 else 20_000 if states <= 64 else 5_000]
    return (
        [10] if shape == "ten" else rng.integers(3, 60 if states <= 64 else 20, 3000 if states <= 16 else 1000).tolist()
    )


def ratios(family, states, shape, jobs, as_list):
    rng = np.random.default_rng(states)
    params, lengths = random_params(family, states, rng), random_lengths(shape, states, rng)
    unknown = ph.HMM(
        states, emission=FAMILIES[family](symbols=range(20)) if family == "symbols" else FAMILIES[family]()
    )
    model = unknown.fixed_at(params)
    values = ph.simulate(
        model, [[0] * length if family != "multivariate" else np.zeros((length, 3)) for length in lengths], seed=1
    ).observations
    # Like the peers, we get the sequences end to end with their lengths; or with --lists, as a list of arrays.
    data = (
        values
        if len(lengths) == 1
        else np.split(values, np.cumsum(lengths)[:-1])
        if as_list
        else ph.Sequences(values, lengths=lengths)
    )
    updates = 1 if shape == "ten" else 3
    ours = {
        "likelihood": lambda: ph.log_likelihood(model, data),
        "smoothing": lambda: ph.smooth(model, data).probs,
        "Viterbi": lambda: ph.viterbi(model, data).path,
        "EM": lambda: ph.fit(unknown, data, method="mle", init=params, max_iter=updates, tol=0).params["A"],
    }
    peers = {"hmmlearn": hmmlearn_jobs(family, params, values, lengths, updates)}
    if shape != "ten":
        peers["dynamax"], mask = dynamax_jobs(family, params, values, lengths, updates)
    for job in jobs:
        answer = ours[job]()
        for name, peer in peers.items():
            theirs = np.asarray(peer[job]())
            theirs = theirs[mask] if name == "dynamax" and job in ("smoothing", "Viterbi") else theirs
            if job == "Viterbi" and name == "dynamax" and shape == "ragged":
                assert (answer == theirs).mean() > 0.9  # its padding pulls at the ends of the paths
            else:
                np.testing.assert_allclose(answer, theirs, rtol=1e-9, atol=1e-4 if job == "EM" else 1e-9)
        times = best_times({"ours": ours[job]} | {name: peer[job] for name, peer in peers.items()})
        yield job, times.pop("ours") / len(values), min(times.values()) / len(values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, nargs="+", default=[2, 4, 8, 16, 64, 256])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    parser.add_argument("--shapes", nargs="+", default=["long", "ragged", "ten"])
    parser.add_argument("--jobs", nargs="+", default=JOBS)
    parser.add_argument("--lists", action="store_true", help="pass ragged data as a list of arrays")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ph.DegenerateWarning)  # ten steps cannot support 256 variances
    print("Each cell: the faster peer's time over ours (our nanoseconds a step).\n")
    print("| shape | emission | states |", " | ".join(options.jobs), "|\n|" + "---|" * (3 + len(options.jobs)))
    found = {}
    for shape, family, states in itertools.product(options.shapes, options.families, options.states):
        cells = []
        for job, ours, theirs in ratios(family, states, shape, options.jobs, options.lists):
            found.setdefault((shape, job), []).append(theirs / ours)
            cells.append(f"{theirs / ours:.1f} ({ours * 1e9:.1f})")
        print(f"| {shape} | {family} | {states} |", " | ".join(cells), "|", flush=True)
    print("\nGeometric mean (least).\n\n| shape |", " | ".join(options.jobs), "|\n|" + "---|" * (1 + len(options.jobs)))
    for shape in options.shapes:
        print(
            f"| {shape} |",
            " | ".join(f"{gmean(found[shape, job]):.1f} ({min(found[shape, job]):.1f})" for job in options.jobs),
            "|",
        )
    every = np.concatenate(list(found.values()))
    print(f"\nAll {len(every)} cells: {gmean(every):.1f} ({every.min():.1f})")


if __name__ == "__main__":
    main()
