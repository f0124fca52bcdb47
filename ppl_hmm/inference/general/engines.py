"""The general path's point estimate and posteriors, from a `Subject`'s density."""

import json
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.inference.em import MODE_GAP
from ppl_hmm.inference.estimates import Goal
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.general.approximations import Gaussian, divergence, pareto_k, variational
from ppl_hmm.inference.general.ascent import Ascent, checked, covariance_root
from ppl_hmm.inference.general.density import Density
from ppl_hmm.inference.general.labels import relabelled, relabelled_rows
from ppl_hmm.inference.general.search import Search
from ppl_hmm.inference.nutpie_adapter import NutsResult, sample_nuts
from ppl_hmm.inference.output import Drawn, Estimate, StateAxes
from ppl_hmm.inference.structured.subject import OfStructured
from ppl_hmm.inference.subject import Subject
from ppl_hmm.model.family import Values
from ppl_hmm.queries.binding import bind
from ppl_hmm.queries.checks import check_size, generator

_MOST_DENSE = 2000  # unknowns for which a covariance matrix is worth its cost


def maximise(subject: Subject, goal: Goal) -> Estimate:
    density, (_, restarts, init, max_iter, tol, seed, executor) = subject.density, goal
    if not density.dimension:
        point = np.zeros(0)
        if not np.isfinite(total := density.log_likelihood(point)):
            _refuse_impossible(density, point)
        return Estimate(subject.from_sites(density.values(point)), total, [total], True, "")
    search = Search(density, generator(seed), max_iter, executor)
    if init is None:
        runs = search.optima(restarts, subject.starts, seconds=1.5)
    else:
        centre, spread = density.locate(subject.to_sites(init))
        for name, unknown in density.unknowns.items():
            if np.isnan(spread[unknown.place]).any():
                raise ValueError(f"init[{name!r}]: expected a value within the support of its prior.")
        runs = [search.ascent(search.completed(search.scattered(centre, spread), spread != 0))]
    for run in runs:  # a run may show only now that it collapses
        if run.climb(max_iter, tol).value == -np.inf or not search.collapsed(run):
            break
    if run.value == -np.inf or search.collapsed(run):
        run = runs[0]
    if run.value == -np.inf:
        _refuse_impossible(density, run.x)
    if init is not None or isinstance(subject, OfStructured):  # which puts its own states in order
        values = subject.from_sites(density.values(run.x))
    else:
        values = {name: value[0] for name, value in _in_order(subject, run.x[None], 0)[0].items()}
    history = run.history + [run.value] * (max_iter + 1 - len(run.history) if tol == 0 else 0)
    collapsed = f"{fallen!r} fell towards zero" if (fallen := search.collapsed(run)) else ""
    return Estimate(values, density.log_likelihood(run.x), history, run.converged, collapsed)


def _in_order(subject: Subject, points: np.ndarray, pivot: int, *, align: bool = True) -> tuple[Values, StateAxes]:
    """The values at points (count, dimension), with their states aligned and in order, and the state axes found."""
    points, axes = relabelled(subject.density, points, pivot, align=align)
    values = subject.from_sites(subject.density.values(points))
    return relabelled_rows(subject, values, pivot) if align else values, axes


def _refuse_impossible(density: Density, point: np.ndarray) -> None:
    values = density.values(point)
    for name in density.survey.chains:
        bound = bind("fit", lambda data: density.program(data), density.data, values, name)
        if bound.log_likelihoods().min() == -np.inf:
            bound.refuse_impossible()
    raise ValueError(
        "model: its log density or gradient is not finite at any start that was tried. Check its priors, factors and "
        "other observed sites, and that no covariate is NaN."
    )


def _modes(subject: Subject, count: int, rng: np.random.Generator, executor: Executor | None) -> list[Gaussian]:
    """Laplace's approximation at the best optimum, and at any other within MODE_GAP of it."""
    density = subject.density
    search, evaluate = Search(density, rng, 1000, executor), density.new_evaluator()
    if density.start is None:
        best, *others = search.optima(None, subject.starts, seconds=0.2)
    else:
        best, others = search.ascent(density.start).climb(1000, 1e-6), []
    if best.value == -np.inf:
        _refuse_impossible(density, best.x)

    def around(run: Ascent) -> Gaussian:
        # The neck of a funnel is the highest point, but holds no mass.
        x, widths = (run.start, np.ones(len(run.x))) if search.collapsed(run) else (run.x, run.widths)
        return Gaussian(x, covariance_root(evaluate, x, widths) if len(x) <= _MOST_DENSE else np.zeros(0))

    near = [run for run in others if run.converged and run.value > best.value - MODE_GAP]
    return [around(run) for run in [best, *near][: max(count, 2)]]  # a second is always reported


def _scattered(density: Density, mode: Gaussian, rng: np.random.Generator) -> np.ndarray:
    """A point about half as far out again as a typical draw, or nearer if the density falls away too steeply."""
    evaluate, noise = density.new_evaluator(), rng.standard_normal(density.dimension)
    step, least = 1.5 * (mode.root @ noise if mode.root.size else noise), evaluate(mode.mean)[0] - 3 * noise @ noise - 5
    for _ in range(40):
        if checked(evaluate, mode.mean + step)[0] > least:
            return mode.mean + step
        step /= 2
    return mode.mean


def _drawn(subject: Subject, points: np.ndarray, stats: dict[str, Any], relabel: bool, record: dict[str, Any]) -> Drawn:
    density = subject.density
    size = sum(value.numel() for value in density.survey.values.values())
    check_size("The posterior, with its deterministic sites", (*points.shape[:2], size))
    record |= {"compiled": int(density.compiled is not None), "held_params": json.dumps(list(density.survey.held))}
    flat, pivot = points.reshape(-1, density.dimension), int(stats["lp"].argmax())
    if isinstance(subject, OfStructured):
        values = subject.from_sites(density.values(flat))
        return Drawn(subject.relabelled(values, pivot, relabel, points.shape[:2]), stats, {}, record)
    values, axes = _in_order(subject, flat, pivot, align=relabel)
    by_chain = {name: value.reshape(*points.shape[:2], *value.shape[1:]) for name, value in values.items()}
    return Drawn(by_chain, stats, axes, record)


def _chain(settings: dict[str, Any], density: Density, number: int, start: np.ndarray) -> NutsResult:
    return sample_nuts(density.new_evaluator, [start], first_chain=number, **settings | {"progress": False})


def nuts(
    subject: Subject,
    chains: int,
    draws: int,
    thin: int,
    relabel: bool,
    rng: np.random.Generator,
    executor: Executor | None,
    **settings: Any,
) -> Drawn:
    density = subject.density
    check_size("The posterior", (chains, draws * thin + settings["warmup"], density.dimension))
    modes = _modes(subject, chains, rng, executor)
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
    return _drawn(subject, found.draws[:, thin - 1 :: thin], stats, relabel, record)


def approximate(
    subject: Subject,
    chains: int,
    draws: int,
    steps: int,
    relabel: bool,
    rng: np.random.Generator,
    executor: Executor | None,
) -> Drawn:
    """Laplace's approximation, improved by `steps` of variational inference."""
    density = subject.density
    if density.dimension > _MOST_DENSE:
        raise ValueError(
            f"method: a full covariance of {density.dimension} unknowns is past the limit of {_MOST_DENSE}. "
            'Use method="nuts", or a Pyro autoguide on ph.marginalize(program).'
        )
    check_size("The posterior", (chains, draws, density.dimension))
    evaluate, modes = density.new_evaluator(), _modes(subject, chains, rng, executor)
    points, log_q = variational(evaluate, modes[0], steps, rng).draw(chains * draws, rng)
    lp = np.array([checked(evaluate, point)[0] for point in points])
    ratios = lp - log_q
    stats = {"lp": lp.reshape(chains, draws), "log_weight": ratios.reshape(chains, draws)}
    record = {"modes": len(modes), "pareto_k": pareto_k(ratios), "kl": divergence(ratios), "elbo": float(ratios.mean())}
    return _drawn(subject, points.reshape(chains, draws, -1), stats, relabel, record)
