"""Point estimates."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ppl_hmm.data.sequences import Data
from ppl_hmm.inference.diagnostics import ConvergenceWarning
from ppl_hmm.inference.em import Climber, Run
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import varied_starts
from ppl_hmm.inference.symmetry import Symmetry, relabelled
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.queries.binding import Model
from ppl_hmm.queries.checks import Seed, check_count, generator
from ppl_hmm.queries.params import Draws, read_params


class DegenerateWarning(UserWarning):
    """The likelihood has no maximum, as a variance can shrink to zero."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A point estimate. Pass it to any verb as `params`."""

    params: Params  # every parameter by name, the fixed ones too
    log_likelihood: float
    history: np.ndarray  # the objective at the start, then after each update
    converged: bool
    method: str
    _problem: Problem = field(repr=False)

    @cached_property
    def model(self) -> HMM:
        """The model with its unknowns fixed at the estimate."""
        return self._problem.model.fixed_at(self.params)

    @property
    def resolved(self) -> HMM:
        """The model with the priors and symbols that it had in this fit."""
        return self._problem.resolved

    @cached_property
    def free_parameters(self) -> int:
        model = self._problem.model
        return sum(parameter.degrees_of_freedom(model.shapes[name]) for name, parameter in model.parameters.items())

    @cached_property
    def observations(self) -> float:
        """How many steps were seen, each counted by its sequence's weight."""
        steps, labels = self._problem.steps, self._problem.evidence.labels
        numbers = self._problem.model.emission.numbers(self._problem.evidence.observations).reshape(
            len(steps.values), -1
        )
        seen = (numbers == numbers).any(1) | (labels >= 0 if len(labels) else False)
        return float(seen.sum() if steps.weights is None else seen @ np.repeat(steps.weights, steps.lengths))

    @property
    def aic(self) -> float:
        return 2 * self.free_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(self.free_parameters * np.log(max(self.observations, 1)) - 2 * self.log_likelihood)

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else "not converged"
        return (
            f"{self.method.upper()} fit, {outcome} after {len(self.history) - 1} updates: "
            f"log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}\n{self.model!r}"
        )


def fit(
    model: Model,
    data: Data,
    *,
    method: Literal["map", "mle"] = "map",
    restarts: int | None = None,
    init: Any = None,
    max_iter: int = 5000,
    tol: float = 1e-6,
    seed: Seed = None,
) -> Fit:
    """Estimate the unknown parameters: by counting if every step is labelled, else by EM.

    By default `restarts` varied starts race, and the best is run until about `tol` of the objective is left to gain.
    Interchangeable states are then put in order of emission mean. `init`, a dict of values or a Fit, means one
    start, with the states left in its order. `tol=0` runs all `max_iter` updates.

    >>> import ppl_hmm as ph
    >>> counts = [1, 0, 2, 1, 1, 20, 22, 18, 20, 1, 2, 0]
    >>> ph.fit(ph.HMM(2, emission=ph.Poisson()), counts, method="mle").params["rate"].round(2).tolist()
    [1.0, 20.0]
    """
    if method not in ("map", "mle"):
        raise ValueError(f'method: expected "map" or "mle", got {method!r}.')
    check_count("max_iter", max_iter, least=0)
    if not isinstance(tol, int | float) or not tol >= 0:
        raise ValueError(f"tol: expected a number of 0 or more, got {tol!r}.")
    if restarts is not None:
        check_count("restarts", restarts)
        if init is not None and restarts > 1:
            raise ValueError("init means one start, so it cannot go with restarts. Give only one of them.")
    if not isinstance(model, HMM) or model.moves_by_step:
        raise TypeError("model: fit takes an HMM with one matrix A.")
    return _fit_by_em(model, data, method, restarts, init, max_iter, float(tol), lambda: generator(seed))


def _fit_by_em(
    model: HMM,
    data: Data,
    method: Any,
    restarts: int | None,
    init: Any,
    max_iter: int,
    tol: float,
    rng: Callable[[], np.random.Generator],
) -> Fit:
    if isinstance(given := read_params(init), Draws):
        raise TypeError("init: expected a dict of values or a Fit, got a posterior.")
    problem = Problem(model.with_coords(given.coords), data)
    priors, log_constant = problem.priors(method)
    climber, labels = Climber(problem, priors, max_iter), problem.evidence.labels
    is_counted = (
        init is None
        and len(labels)
        and labels.min() >= 0
        and not getattr(problem.evidence.observations, "partial", None)
    )
    if is_counted:
        climber.max_iter = min(max_iter, 1)
        run = climber.finish(Run(varied_starts(problem, 1, generator(0))[0]), 0.0)
        run.converged = max_iter > 0
    elif init is not None:
        run = climber.finish(Run(_start_at(problem, given, rng)), tol)
    else:
        run = climber.finish(climber.optima(restarts, rng())[0], tol)
        symmetry = Symmetry.of(problem.model, labels, with_priors=method == "map")
        run.theta = relabelled(problem.model, symmetry, run.theta[None], 0)[0]
    _warn_of_trouble(run, climber, tol)
    params = Params(
        {name: value.copy() for name, value in problem.model.unpack(run.theta).items()}, problem.model.coords()
    )
    return Fit(
        params,
        run.log_likelihood,
        np.array(run.history) + log_constant,
        run.converged and not run.collapsed,
        method,
        problem,
    )


def _start_at(problem: Problem, given: Params, rng: Callable[[], np.random.Generator]) -> np.ndarray:
    model = problem.model
    values = {name: p.values for name, p in model.fixed_at(given).parameters.items() if p.is_fixed}
    if len(values) < len(model.parameters):
        values = model.unpack(varied_starts(problem, 1, rng())[0]) | values
    if any(parameter.values is not None for parameter in model.parameters.values()):
        return problem.theta_from(values)  # type: ignore[arg-type]
    return model.pack(values)  # type: ignore[arg-type]


def _warn_of_trouble(run: Run, climber: Climber, tol: float) -> None:
    remedy = 'Use method="map", whose default priors prevent this, or fewer states.'
    size = np.prod(climber.problem.model.shapes.get("loc", (1,))[1:]) if climber.worst_collapse else 0
    if run.collapsed:
        message = (
            f"The maximum-likelihood fit is degenerate: a state's variance collapsed onto about {run.collapsed:.3g} "
            f"repeated or collinear values, where the likelihood has no bound. It was held at its last valid value. {remedy}"
        )
        warnings.warn(message, DegenerateWarning, stacklevel=4)
    elif climber.worst_collapse > size + 8:  # any likelihood is unbounded on one or two points, which is no news
        message = (
            f"The likelihood is degenerate: it grows without bound as a state's variance collapses onto about "
            f"{climber.worst_collapse:.0f} repeated values. This fit is the best local maximum away from that. {remedy}"
        )
        warnings.warn(message, DegenerateWarning, stacklevel=4)
    if not run.converged and not run.collapsed and tol > 0:
        gain = f", and the last still gained {run.history[-1] - run.history[-2]:.3g}" if len(run.history) > 1 else ""
        message = f"EM has not converged: it stopped at max_iter={climber.max_iter} updates{gain}. Raise max_iter, or go on with init=fit."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
