"""Posteriors from a problem's density: by NUTS, or as a Gaussian approximation."""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from ppl_hmm.engine.limits import check_size
from ppl_hmm.inference.approximations import Gaussian, divergence, pareto_k, variational
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.diagnostics import (
    ConvergenceWarning,
    diagnose,
    explain,
    explain_approximation,
    explain_divergences,
    warn,
)
from ppl_hmm.inference.executors import Copies
from ppl_hmm.inference.gradient_search import MOST_DENSE
from ppl_hmm.inference.lbfgs import checked
from ppl_hmm.inference.modes import Request
from ppl_hmm.inference.nutpie_adapter import NutsResult, sample_nuts
from ppl_hmm.inference.output import Drawn, Labelling
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import modes_of
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.parameters import Params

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


def _drawn(
    problem: Problem, points: np.ndarray, stats: dict[str, Any], labelling: Labelling, record: dict[str, Any]
) -> Drawn:
    density = problem.density
    size = sum(value.numel() for value in density.survey.values.values())
    check_size("The posterior, with its deterministic sites", (*points.shape[:2], size))
    record |= {"compiled": int(density.compiled is not None), "held_params": json.dumps(list(density.survey.held))}
    flat, pivot = points.reshape(-1, density.dimension), int(stats["lp"].argmax())
    values, axes, record["ordered_by"], _ = problem.relabelled(flat, pivot, labelling)
    return Drawn(values, stats, axes, record, lambda: flat)


def check_reach(problem: Problem, values: Values) -> None:
    if problem.enlarge(values, _DRAW_ERROR):
        warn(
            f"durations: some draws have longer stays than were followed, which moves their log-likelihood by more "
            f"than {_DRAW_ERROR}. Give the durations a prior that rules out such long stays.",
            ConvergenceWarning,
        )


def _chain(settings: dict[str, Any], density: Density, number: int, start: np.ndarray) -> NutsResult:
    return sample_nuts(density.new_evaluator, [start], first_chain=number, **settings)


class Nuts:
    """A `Sampler`."""

    def __init__(
        self,
        problem: Problem,
        init: Params | None,
        target_accept: float,
        rng: np.random.Generator,
        executor: Executor | None,
    ) -> None:
        self.problem, self._target_accept, self._rng, self._executor = problem, target_accept, rng, executor
        self._modes = modes_of(problem, init, rng, executor)
        self.modes = len(self._modes)

    def sample(self, starts: Sequence[int], request: Request) -> Drawn:
        (chains, draws, warmup, _, labelling), thin, density = request, request.thin or 1, self.problem.density
        check_size("The posterior", (chains, draws * thin + warmup, density.dimension))
        points = [_scattered(density, self._modes[starts[chain % len(starts)]], self._rng) for chain in range(chains)]
        settings: dict[str, Any] = {"draws": draws * thin, "warmup": warmup, "target_accept": self._target_accept}
        # Standardised random effects leave little correlation, and a low-rank metric of so many is slow to learn.
        settings["adaptation"] = "diag" if self.problem.random_effects().size else "low_rank"
        settings["seed"] = int(self._rng.integers(2**63))
        if self._executor is None:
            threads = None if density.compiled else 1
            found = sample_nuts(density.new_evaluator, points, threads=threads, is_quiet=False, **settings)
        else:
            each = Copies(density, self._executor).each(partial(_chain, settings), list(enumerate(points)))
            found = NutsResult.joined(each)
        stats: dict[str, Any] = {name: values[:, thin - 1 :: thin] for name, values in found.stats.items()}
        stats["diverging"] = found.stats["diverging"].reshape(chains, draws, thin).any(-1)
        record: dict[str, Any] = {"modes": 1, "thin": thin, "divergences": int(stats["diverging"].sum())}
        drawn = _drawn(self.problem, found.draws[:, thin - 1 :: thin], stats, labelling, record)
        record |= {"warning": trouble} if (trouble := self._trouble_with(drawn, len(starts))) else {}
        return drawn

    def _trouble_with(self, drawn: Drawn, modes: int) -> str:
        lp, found = drawn.stats["lp"], [explain_divergences(drawn.stats["diverging"], self._target_accept)]
        named = self.problem.variables(drawn.values, len(lp), drawn.axes)
        if not (diagnosis := diagnose({name: value for name, (_, value) in named[0].items()})).is_good:
            found.append(explain(diagnosis, named, lp, modes, 0, "ask for more warmup and draws"))
        return " ".join(filter(None, found))


def approximate(
    problem: Problem, init: Params | None, request: Request, rng: np.random.Generator, executor: Executor | None
) -> Drawn:
    """Laplace's approximation, improved by `warmup` steps of variational inference."""
    density, (chains, draws, steps, _, labelling) = problem.density, request
    if density.dimension > MOST_DENSE:
        raise ValueError(
            f"method: a full covariance of {density.dimension} unknowns is past the limit of {MOST_DENSE}. "
            'Use method="nuts", or a Pyro autoguide on ph.marginalize(program).'
        )
    check_size("The posterior", (chains, draws, density.dimension))
    modes, evaluate = modes_of(problem, init, rng, executor), problem.density.new_evaluator()
    points, log_q = variational(evaluate, modes[0], steps, rng).draw(chains * draws, rng)
    lp = np.array([checked(evaluate, point)[0] for point in points])
    ratios = lp - log_q
    stats = {"lp": lp.reshape(chains, draws), "log_weight": ratios.reshape(chains, draws)}
    record: dict[str, Any] = {
        "modes": len(modes),
        "pareto_k": pareto_k(ratios),
        "kl": divergence(ratios),
        "elbo": float(ratios.mean()),
    }
    trouble = explain_approximation(record["pareto_k"], record["kl"], record["modes"])
    return _drawn(
        problem, points.reshape(chains, draws, -1), stats, labelling, record | ({"warning": trouble} if trouble else {})
    )
