"""Giving each of several modes its true weight.

Chains rarely cross between modes, so each mode is sampled on its own, and its mass is measured by bridge sampling.
Every draw then jumps to a mode chosen by those masses.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import softmax

from ppl_hmm.inference.approximations import Gaussian
from ppl_hmm.inference.bridge import bridged
from ppl_hmm.inference.lbfgs import checked
from ppl_hmm.inference.multistart import MOST_RIVALS
from ppl_hmm.inference.output import Drawn, Labelling
from ppl_hmm.inference.problem import Problem
from ppl_hmm.process import serial_blas

_PILOT_DRAWS = 400
_NEGLIGIBLE = 2e-3  # a mode's weight
_MOST_ERROR = 0.05  # in a weight
_MOST_BRIDGED = 1000  # draws


class Request(NamedTuple):
    """The options of `sample_posterior`."""

    chains: int
    draws: int
    warmup: int
    thin: int | None
    labelling: Labelling


class Sampler(Protocol):
    problem: Problem

    @property
    def modes(self) -> int:
        """How many optima of similar height it has, the best first."""

    def sample(self, starts: Sequence[int], request: Request) -> Drawn:
        """The chains start from these modes in turn."""


def across_modes(sampler: Sampler, request: Request, rng: np.random.Generator) -> Drawn:
    every = range(sampler.modes)
    if sampler.modes == 1 or not sampler.problem.has_data:
        return sampler.sample(every, request)
    pilot = sampler.sample(every, Request(sampler.modes, _PILOT_DRAWS, request.warmup, 1, "aligned"))
    if len(leaders := _apart(pilot, sampler.modes)) == 1:
        return sampler.sample(every, request)
    logs, errors, _ = _masses(sampler.problem, pilot.points().reshape(sampler.modes, 1, _PILOT_DRAWS, -1)[leaders], rng)
    is_weighty = logs + 3 * errors > (logs - 3 * errors).max() + np.log(_NEGLIGIBLE)
    is_weighty[logs.argmax()] = True
    runs = [sampler.sample([leader], request) for leader in np.array(leaders)[is_weighty]]
    if len(runs) == 1:
        return runs[0]
    logs, errors = logs[is_weighty], errors[is_weighty]
    members = [np.arange(request.chains * request.draws)] * len(runs)
    if request.draws * request.chains > _PILOT_DRAWS and request.draws >= 8:
        points = np.array([run.points().reshape(request.chains, request.draws, -1) for run in runs])
        logs, errors, members = _masses(sampler.problem, points, rng)
    return _mixed(runs, members, softmax(logs), errors, rng)


def _apart(pilot: Drawn, chains: int) -> list[int]:
    """The first of each set of chains that overlap in every entry."""
    size = chains * _PILOT_DRAWS
    draws = np.concatenate([v.reshape(chains, _PILOT_DRAWS, -1) for v in pilot.values.values() if len(v) == size], -1)
    lower, upper = np.quantile(draws, [0.025, 0.975], 1)
    overlaps = (lower[:, None] <= upper).all(-1) & (lower <= upper[:, None]).all(-1)
    return np.unique(np.linalg.matrix_power(overlaps, chains).argmax(1)).tolist()


@serial_blas
def _masses(
    problem: Problem, points: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """From draws (modes, chains, draws, dimension): each mode's log mass, its error, and which draws stayed in it.

    A mode's region is where the Gaussian fitted to half of its draws is the highest.
    """
    evaluate, half, size = problem.density.new_evaluator(), points.shape[2] // 2, points.shape[-1]
    fitted = [Gaussian.fitted_to(own[:, :half].reshape(-1, size)) for own in points]

    def log_ratios(mode: int, drawn: np.ndarray) -> np.ndarray:
        logs = np.array([gaussian.log_density(drawn) for gaussian in fitted])
        return np.where(logs.argmax(0) == mode, [checked(evaluate, x)[0] for x in drawn] - logs[mode], -np.inf)

    found, members = [], []
    for mode, own in enumerate(points):
        later = own[:, half:].reshape(-1, size)
        of_draws = log_ratios(mode, later[:: len(later) // _MOST_BRIDGED + 1])
        mass = bridged(of_draws[None, of_draws > -np.inf], log_ratios(mode, fitted[mode].draw(_MOST_BRIDGED, rng)[0]))
        found.append((mass.log_mass, mass.error))  # with no mass if its chains left at once
        members.append(
            np.flatnonzero(np.argmax([each.log_density(own.reshape(-1, size)) for each in fitted], 0) == mode)
        )
    logs, errors = np.array(found).T
    return logs, errors, members


def _mixed(
    runs: list[Drawn], members: list[np.ndarray], weights: np.ndarray, errors: np.ndarray, rng: np.random.Generator
) -> Drawn:
    shape = runs[0].stats["lp"].shape
    modes, rows = rng.choice(len(runs), (size := shape[0] * shape[1]), p=weights), np.zeros(size, np.int64)
    for mode, own in enumerate(members):
        count = np.sum(modes == mode)
        rows[modes == mode] = mode * size + own[np.arange(count) * len(own) // max(count, 1)]

    def mixed(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[rows] if len(parts[0]) == size else parts[0]

    values = {name: mixed([run.values[name] for run in runs]) for name in runs[0].values}
    stats = {name: mixed([run.stats[name].ravel() for run in runs]).reshape(shape) for name in runs[0].stats}
    heaviest, troubles = (
        runs[weights.argmax()],
        [run.record.get("warning") for run, w in zip(runs, weights) if w > 0.01],
    )
    if (softmax(np.log(weights + 1e-300) + np.diag(errors), 1).diagonal() - weights).max() > _MOST_ERROR:
        troubles.append(
            f"The posterior has {len(runs)} modes, whose weights could be measured only roughly. Look at each by "
            "sample_stats.mode, and choose among them with stronger priors, some labels or another number of states."
        )
    if np.sum(weights > 0.01) >= MOST_RIVALS:
        troubles.append(
            f"The posterior has at least {MOST_RIVALS} modes of similar weight, and these draws cover no more. If the "
            "model tells the states only slightly apart, as an uneven pi does, make it symmetric or order them."
        )
    record = {key: value for key, value in heaviest.record.items() if key != "warning"}
    record |= {"modes": len(runs), "mode_weights": json.dumps(weights.round(4).tolist())}
    record |= {"warning": trouble} if (trouble := next(filter(None, troubles[::-1]), "")) else {}
    return heaviest._replace(values=values, stats=stats | {"mode": modes.reshape(shape)}, record=record)
