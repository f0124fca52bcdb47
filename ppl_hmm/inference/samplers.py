"""Posteriors from a problem's density: by NUTS, or as a Gaussian approximation."""

import json
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.approximations import Gaussian, divergence, pareto_k, variational
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.diagnostics import ConvergenceWarning, warn
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.gradient_search import MOST_DENSE
from ppl_hmm.inference.lbfgs import checked
from ppl_hmm.inference.nutpie_adapter import NutsResult, sample_nuts
from ppl_hmm.inference.output import Drawn
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import modes_of
from ppl_hmm.model.arrays import Values

_DRAW_ERROR = 1e-2  # in the log-likelihood, from a state space that is cut short


def _scattered(density: Density, mode: Gaussian, rng: np.random.Generator) -> np.ndarray:
    """A point about half as far out again as a typical draw, or nearer if the density falls away too steeply."""
    evaluate, noise = density.new_evaluator(), rng.standard_normal(density.dimension)
    step, least = 1.5 * (mode.root @ noise if mode.root.size else noise), evaluate(mode.mean)[0] - 3 * noise @ noise - 5
    for _ in range(40):
        if checked(evaluate, mode.mean + step)[0] > least:
            return mode.mean + step
        step /= 2
    return mode.mean


def _drawn(problem: Problem, points: np.ndarray, stats: dict[str, Any], relabel: bool, record: dict[str, Any]) -> Drawn:
    density = problem.density
    size = sum(value.numel() for value in density.survey.values.values())
    check_size("The posterior, with its deterministic sites", (*points.shape[:2], size))
    record |= {"compiled": int(density.compiled is not None), "held_params": json.dumps(list(density.survey.held))}
    flat, pivot = points.reshape(-1, density.dimension), int(stats["lp"].argmax())
    values, axes = problem.relabelled(flat, pivot, relabel)
    return Drawn(values, stats, axes, record)


def check_reach(problem: Problem, values: Values) -> None:
    if problem.enlarge(values, _DRAW_ERROR):
        warn(
            f"durations: some draws have longer stays than were followed, which moves their log-likelihood by more "
            f"than {_DRAW_ERROR}. Give the durations a prior that rules out such long stays.",
            ConvergenceWarning,
        )


def _chain(settings: dict[str, Any], density: Density, number: int, start: np.ndarray) -> NutsResult:
    return sample_nuts(density.new_evaluator, [start], first_chain=number, **settings | {"progress": False})


def nuts(
    problem: Problem,
    chains: int,
    draws: int,
    thin: int,
    relabel: bool,
    rng: np.random.Generator,
    executor: Executor | None,
    **settings: Any,
) -> Drawn:
    check_size("The posterior", (chains, draws * thin + settings["warmup"], problem.density.dimension))
    modes, density = modes_of(problem, chains, rng, executor), problem.density
    starts = [_scattered(density, modes[chain % len(modes)], rng) for chain in range(chains)]
    settings |= {"draws": draws * thin, "seed": int(rng.integers(2**63))}
    if executor is None:
        found = sample_nuts(density.new_evaluator, starts, threads=None if density.compiled else 1, **settings)
    else:
        found = NutsResult.joined(Copies(density, executor).each(partial(_chain, settings), list(enumerate(starts))))
    stats: dict[str, Any] = {name: values[:, thin - 1 :: thin] for name, values in found.stats.items()}
    stats["diverging"] = found.stats["diverging"].reshape(chains, draws, thin).any(-1)
    record: dict[str, Any] = {"modes": len(modes), "thin": thin, "divergences": int(stats["diverging"].sum())}
    if len(modes) > chains:  # R-hat cannot see a mode that no chain visits
        record["warning"] = "The posterior has several modes of similar height, and one chain may miss some. Run more."
    return _drawn(problem, found.draws[:, thin - 1 :: thin], stats, relabel, record)


def approximate(
    problem: Problem,
    chains: int,
    draws: int,
    steps: int,
    relabel: bool,
    rng: np.random.Generator,
    executor: Executor | None,
) -> Drawn:
    """Laplace's approximation, improved by `steps` of variational inference."""
    density = problem.density
    if density.dimension > MOST_DENSE:
        raise ValueError(
            f"method: a full covariance of {density.dimension} unknowns is past the limit of {MOST_DENSE}. "
            'Use method="nuts", or a Pyro autoguide on ph.marginalize(program).'
        )
    check_size("The posterior", (chains, draws, density.dimension))
    modes, evaluate = modes_of(problem, chains, rng, executor), problem.density.new_evaluator()
    points, log_q = variational(evaluate, modes[0], steps, rng).draw(chains * draws, rng)
    lp = np.array([checked(evaluate, point)[0] for point in points])
    ratios = lp - log_q
    stats = {"lp": lp.reshape(chains, draws), "log_weight": ratios.reshape(chains, draws)}
    record = {"modes": len(modes), "pareto_k": pareto_k(ratios), "kl": divergence(ratios), "elbo": float(ratios.mean())}
    return _drawn(problem, points.reshape(chains, draws, -1), stats, relabel, record)
