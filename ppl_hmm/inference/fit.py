"""Point estimates."""

from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from ppl_hmm.data.sequences import Data
from ppl_hmm.inference import report
from ppl_hmm.inference.diagnostics import ConvergenceWarning, DegenerateWarning, warn
from ppl_hmm.inference.em import Climber, Run
from ppl_hmm.inference.executors import executor_for
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import varied_starts
from ppl_hmm.inference.structured.subject import OfStructured
from ppl_hmm.inference.subject import NeedsAllData, NoClosedForm, Subject, subject_of
from ppl_hmm.inference.symmetry import Symmetry, relabelled
from ppl_hmm.model.hmm import Params
from ppl_hmm.model.priors import NotConjugate
from ppl_hmm.queries.binding import Model
from ppl_hmm.queries.checks import Seed, check_count, generator
from ppl_hmm.queries.params import Draws, read_params

_AVOID_COLLAPSE = 'Use method="map" with priors that keep scales from zero, as the default ones do, or fewer states.'


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A point estimate. Pass it to any verb as `params`."""

    params: Params  # by name: an HMM's parameters, the fixed ones too, or a program's unknown and deterministic sites
    log_likelihood: float
    history: np.ndarray  # the objective at the start, then after each update
    converged: bool
    method: str
    _subject: Subject = field(repr=False)

    @cached_property
    def model(self) -> Any:
        """The HMM or program with its unknowns fixed at the estimate."""
        return self._subject.fixed_at(self.params)

    @property
    def resolved(self) -> Any:
        """The model with the priors and symbols that it had in this fit."""
        return self._subject.resolved

    @cached_property
    def free_parameters(self) -> int:
        return self._subject.free_parameters()

    @cached_property
    def observations(self) -> float:
        """How many steps were seen, each counted by its sequence's weight."""
        return self._subject.observations()

    @property
    def aic(self) -> float:
        return 2 * self.free_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(self.free_parameters * np.log(max(self.observations, 1)) - 2 * self.log_likelihood)

    @cached_property
    def standard_errors(self) -> dict[str, np.ndarray]:
        """In the shapes of `params`, with NaN for what is fixed or on its boundary. Empty where none is valid."""
        from ppl_hmm.inference.uncertainty import standard_errors

        with suppress(NeedsAllData):
            return standard_errors(self._subject, self.params, self.log_likelihood) if self.converged else {}
        return {}

    def quick_errors(self) -> dict[str, np.ndarray]:
        """`standard_errors`, if they are known or take at most a few seconds."""
        is_quick = self.free_parameters <= 60 and self.free_parameters * self.observations <= 1e6
        return self.standard_errors if is_quick or "standard_errors" in vars(self) else {}

    def summary(self) -> pd.DataFrame:
        """A row for each entry of each parameter: its `estimate`, its `se`, and a `note` where it has none."""
        return report.table_of(self, self.standard_errors)

    def __repr__(self) -> str:
        return report.as_text(self)

    def _repr_html_(self) -> str:
        return report.in_notebook(self)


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
    executor: Any = None,
) -> Fit:
    """Estimate the unknown parameters: by EM where its updates have a closed form, else by gradients.

    By default `restarts` varied starts race, and the best is run until about `tol` of the objective is left to gain.
    Interchangeable states are then put in order of emission mean. `init`, a dict of values or a Fit, means one
    start, with the states left in its order. `tol=0` runs all `max_iter` updates.

    `executor`, a `concurrent.futures.Executor` or a Dask client, runs the restarts, or holds a Dask bag of data.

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
    if isinstance(given := read_params(init), Draws):
        raise TypeError("init: expected a dict of values or a Fit, got a posterior.")
    start = None if init is None else given
    subject, found = subject_of(model, data, method, start, executor), None
    executor = executor_for(executor, data)
    with suppress(NoClosedForm, NotConjugate):
        found = _fit_by_em(subject, method, restarts, start, max_iter, float(tol), lambda: generator(seed), executor)
    if isinstance(subject, OfStructured):
        found = subject.estimate(restarts, start, max_iter, float(tol), generator(seed))
    if found is None:
        from ppl_hmm.inference.general.engines import maximise

        found = maximise(subject, restarts, start, max_iter, float(tol), generator(seed))
    if abs(found.log_likelihood) < 1e-6 and not subject.observations():
        raise ValueError("data: every value is missing, so there is nothing to fit. Check the column.")
    _warn_of_trouble(found, max_iter, tol)
    params, converged = subject.params(found.values), found.converged and not found.collapsed
    return Fit(params, found.log_likelihood, np.asarray(found.history), converged, method, subject)


def _fit_by_em(
    subject: Subject,
    method: Any,
    restarts: int | None,
    init: Params | None,
    max_iter: int,
    tol: float,
    rng: Callable[[], np.random.Generator],
    executor: Executor | None,
) -> Estimate:
    problem = subject.conjugate()
    priors, log_constant = problem.priors(method)
    climber, labels = Climber(problem, priors, max_iter, executor), problem.evidence.labels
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
        run = climber.finish(Run(_start_at(problem, subject.to_conjugate(init), rng)), tol)
    else:
        run = climber.finish(climber.optima(restarts, rng())[0], tol, leap=True)
        symmetry = Symmetry.of(problem.model, labels, with_priors=method == "map")
        run.theta = relabelled(problem.model, symmetry, run.theta[None], 0)[0]
    if climber.worst_collapse and not run.collapsed and climber.worst_collapse > _usual_repeats(problem):
        warn(
            "The likelihood is degenerate: it grows without bound as a state's variance collapses onto about "
            f"{climber.worst_collapse:.0f} repeated values. This fit is the best local maximum away from that. "
            + _AVOID_COLLAPSE,
            DegenerateWarning,
        )
    collapsed = ""
    if run.collapsed:
        collapsed = f"a state's variance collapsed onto about {run.collapsed:.3g} repeated or collinear values"
    values, history = subject.from_conjugate(problem.model.unpack(run.theta)), np.add(run.history, log_constant)
    return Estimate(values, run.log_likelihood, history, run.converged, collapsed)


def _usual_repeats(problem: Problem) -> float:
    """A collapse onto this many steps is no news: any few points allow one, and rounding repeats many values."""
    steps = len(problem.steps.values)
    values = problem.at(np.arange(0, steps, stride := steps // 2**16 + 1))[0]
    repeats = np.sort(np.unique(values.reshape(len(values), -1)[:, 0], return_counts=True)[1])
    return max(values[0].size + 8, 2.5 * (1 + (repeats[-5] - 1) * stride) if len(repeats) >= 5 else 0)


def _start_at(problem: Problem, given: Params, rng: Callable[[], np.random.Generator]) -> np.ndarray:
    model = problem.model
    values = {name: p.values for name, p in model.fixed_at(given).parameters.items() if p.is_fixed}
    if len(values) < len(model.parameters):
        values = model.unpack(varied_starts(problem, 1, rng())[0]) | values
    if any(parameter.values is not None for parameter in model.parameters.values()):
        return problem.theta_from(values)  # type: ignore[arg-type]
    return model.pack(values)  # type: ignore[arg-type]


def _warn_of_trouble(found: Estimate, max_iter: int, tol: float) -> None:
    history = found.history
    if found.collapsed:
        warn(
            f"The fit is degenerate: {found.collapsed}, where the objective has no bound. It was held at its last "
            f"valid value. {_AVOID_COLLAPSE}",
            DegenerateWarning,
        )
    elif not found.converged and tol > 0 and len(history) > max_iter:
        gain = f", and the last still gained {history[-1] - history[-2]:.3g}" if len(history) > 1 else ""
        warn(
            f"The fit has not converged: it stopped at max_iter={max_iter} updates{gain}. "
            "Raise max_iter, or go on with init=fit.",
            ConvergenceWarning,
        )
    elif not found.converged and tol > 0:
        warn(
            "The fit has not converged: no step raises the objective, although its gradient is not zero. It may be at "
            "a kink, a jump or the edge of what the model allows. Write constraints as the supports of the priors.",
            ConvergenceWarning,
        )
