"""How often the 90% bands of `parameters_at` hold the truth, from fits and from posteriors; and how long they take.

    python benchmarks/bands.py [--fits 80] [--posteriors 30] [case ...]

Each data set is simulated afresh and learned with the defaults. The truth is worked out here, by hand. A rate is the
mean over a case's points, with its standard error over the data sets.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.integrate import quad_vec
from scipy.linalg import expm
from scipy.special import expit

import ppl_hmm as ph

GAP = 3.0


class Case(NamedTuple):
    model: ph.HMM
    data: ph.Sequences
    at: pd.DataFrame
    truths: dict[str, tuple[str, Any, np.ndarray]]  # by title: a quantity, some of its entries, and their values
    gap: float | None = None


def two_states(exits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A path under these chances (steps, 2) of leaving each state, from the long run of the first step's."""
    path = [int(rng.random() < exits[0, 0] / exits[0].sum())]
    for chances, drawn in zip(exits[1:], rng.random(len(exits))):
        path.append(path[-1] ^ int(drawn < chances[path[-1]]))
    return np.array(path)


def of_exits(exits: np.ndarray, rows: slice = slice(None), title: str = "") -> dict:
    exits = exits[rows]
    shares = exits[:, ::-1] / exits.sum(1, keepdims=True)
    return {f"stationary{title}": ("stationary", rows, shares), f"mean_stay{title}": ("mean_stay", rows, 1 / exits)}


def plain(rng: np.random.Generator) -> Case:
    """Three states over 1,000 steps, with two moves that are made about twice."""
    A = np.array([[0.9, 0.095, 0.005], [0.06, 0.9, 0.04], [0.01, 0.14, 0.85]])
    y = ph.simulate(ph.HMM(3, [1, 0, 0], A, ph.Normal([0, 3, 6], 1)), 1000, seed=rng).observations
    whole = {"A": A, "stationary": np.linalg.matrix_power(A, 9999)[0], "mean_stay": 1 / (1 - A.diagonal())}
    truths = {name: (name, slice(None), value[None]) for name, value in whole.items()}
    return Case(ph.HMM(3, emission=ph.Normal()), ph.Sequences(y), pd.DataFrame(index=[0]), truths)


def covariate(rng: np.random.Generator) -> Case:
    """It drives both moves and a count's rate, over 1,000 steps."""
    x, at = rng.normal(size=1000), pd.DataFrame({"x": [-2.0, 0.0, 2.0]})

    def truth(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return expit(np.outer(x, [0.8, -0.5]) - (2, 1.5)), np.exp(np.outer(x, [0.2, -0.1]) + np.array([0.5, 2]))

    y = rng.poisson(truth(x)[1][np.arange(1000), two_states(truth(x)[0], rng)])
    model, (exits, rates) = ph.HMM(2, "stationary", ph.Formula("x"), ph.Poisson(ph.Formula("x"))), truth(at["x"])
    data = ph.Sequences(pd.DataFrame({"x": x, "y": y}), columns="y")
    return Case(model, data, at, of_exits(exits) | {"mean": ("mean", slice(None), rates)})


def subjects(rng: np.random.Generator) -> Case:
    """20 of 100 steps, each with its own moves."""
    exits = expit(np.vstack([[0, 0], rng.normal(0, 0.7, (40, 2))]) - (2, 1.5))  # the typical, the seen and new ones
    y = np.concatenate([rng.normal(3 * two_states(np.tile(own, (100, 1)), rng)) for own in exits[1:21]])
    data = ph.Sequences(pd.DataFrame({"id": np.arange(2000) // 100, "y": y}), by="id")
    rows = {", typical": slice(1), ", each seen": slice(1, 21), ", new": slice(21, None)}
    truths = {key: own for title, some in rows.items() for key, own in of_exits(exits, some, title).items()}
    model = ph.HMM(2, "stationary", ph.Formula("1 + (1 | id)"), ph.Normal())
    return Case(model, data, pd.DataFrame({"id": [None, *range(40)]}), truths)


def splines(rng: np.random.Generator) -> Case:
    """A daily cycle in both moves and a curve in both means, over 2,000 steps."""
    frame = pd.DataFrame({"hour": np.arange(2000) % 24, "x": rng.uniform(-1, 1, 2000)})
    at = pd.DataFrame({"hour": np.arange(0, 24, 2), "x": np.linspace(-0.95, 0.95, 12)})

    def truth(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        turn, x = 2 * np.pi * rows["hour"].to_numpy() / 24, rows["x"].to_numpy()
        logits = [-2.6 + np.exp(0.8 * np.sin(turn)), -1.5 + np.cos(turn) + 0.4 * np.sin(2 * turn)]
        return expit(np.column_stack(logits)), np.column_stack([np.sin(4 * x), 4 + x**2])

    exits, means = truth(frame)
    data = ph.Sequences(frame.assign(y=rng.normal(means[np.arange(2000), two_states(exits, rng)])), columns="y")
    model = ph.HMM(2, "stationary", ph.Formula("s(hour, period=24)"), ph.Normal(ph.Formula("s(x)")))
    return Case(model, data, at, of_exits(truth(at)[0]) | {"mean": ("mean", slice(None), truth(at)[1])})


def visits(rng: np.random.Generator) -> Case:
    """Illness and an exactly timed death in continuous time: 300 patients with ten visits each, and a covariate."""

    def rates(x: float) -> np.ndarray:
        Q = np.zeros((3, 3))
        Q[np.triu_indices(3, 1)] = np.array([0.25, 0.08, 0.4]) * np.exp(np.array([0.5, 0, -0.3]) * x)
        return Q - np.diag(Q.sum(1))

    rows = []
    for patient, x in enumerate(rng.normal(size=300)):
        Q, times = rates(x), np.append(0, rng.uniform(0.2, 0.8, 9).cumsum())
        ill = rng.exponential(-1 / Q[0, 0])
        dead = ill + rng.exponential(1 / Q[1, 2]) * (rng.random() < -Q[0, 1] / Q[0, 0])
        rows += [(patient, time, x, int(time > ill)) for time in times[times < dead]]
        rows += [(patient, dead, x, 2)] * int(dead < times[-1])
    data = ph.Sequences(pd.DataFrame(rows, columns=["id", "t", "x", "y"]), columns="y", by="id", time="t")
    moves = ph.Partial([[0, None, None], [0, 0, None], [0, 0, 0]], ph.Formula("x"))
    model, Q = (
        ph.HMM(3, "conditional", ph.ContinuousTime(moves, exact=[2]), ph.Observed()),
        np.array([rates(-1), rates(1)]),
    )
    well, alive = np.s_[:, 0], np.s_[:, :2]
    truths = {
        "A": ("A", well, expm(GAP * Q)[well]),
        "time_in_state": ("time_in_state", well, quad_vec(lambda t: expm(t * Q), 0, GAP)[0][well]),
        "mean_stay": ("mean_stay", alive, -1 / Q.diagonal(0, 1, 2)[alive]),
    }
    return Case(model, data, pd.DataFrame({"x": [-1, 1]}), truths, GAP)


CASES = {case.__name__: case for case in (plain, covariate, subjects, splines, visits)}
METHODS: dict[str, Callable] = {
    "fits": lambda case, seed: ph.fit(case.model, case.data, seed=seed, progress=False),
    "posteriors": lambda case, seed: ph.sample_posterior(
        case.model, case.data, chains=1, draws=500, seed=seed, progress=False
    ),
}


def covered(name: str, method: str, seed: int) -> dict[str, float]:
    case = CASES[name](np.random.default_rng(seed))
    found = ph.parameters_at(case.model, case.at, METHODS[method](case, seed), gap=case.gap, seed=seed)
    return {
        title: ((found.lower[of][rows] <= truth) & (truth <= found.upper[of][rows])).mean().item()
        for title, (of, rows, truth) in case.truths.items()
    }


def timed() -> None:
    case = covariate(np.random.default_rng(0))
    fit, at, seconds = METHODS["fits"](case, 0), {"x": np.linspace(-2, 2, 200)}, []
    for _ in range(6):
        start = time.perf_counter()
        ph.parameters_at(case.model, at, fit)
        seconds.append(time.perf_counter() - start)
    print(f"200 rows over 4,000 draws: {min(seconds):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--fits", type=int, default=80)
    parser.add_argument("--posteriors", type=int, default=30)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ph.ConvergenceWarning)  # one short chain is enough for a rate
    for name in options.cases:
        for method in filter(lambda method: getattr(options, method), METHODS):
            table = pd.DataFrame([covered(name, method, seed) for seed in range(getattr(options, method))])
            rates = [f"{title} {own.mean():.3f} ± {own.sem():.3f}" for title, own in table.items()]
            print(f"{name}, {len(table)} {method}: {'; '.join(rates)}", flush=True)
    timed()
