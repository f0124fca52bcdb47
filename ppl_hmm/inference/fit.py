"""Point estimates."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from ppl_hmm.data.sequences import Data
from ppl_hmm.inference import report
from ppl_hmm.inference.diagnostics import ConvergenceWarning, DegenerateWarning, warn
from ppl_hmm.inference.estimates import AVOID_COLLAPSE, Goal, estimate
from ppl_hmm.inference.executors import executor_for
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.subject import Subject, check_columns, subject_of
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.binding import Model
from ppl_hmm.queries.checks import Seed, check_count
from ppl_hmm.queries.params import Draws, read_params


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

        is_known = self.converged and getattr(self._subject, "has_data", True)
        return standard_errors(self._subject, self.params, self.log_likelihood) if is_known else {}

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
    subject = subject_of(model, data, method, start, executor)
    if isinstance(model, StructuredHMM) or (isinstance(model, HMM) and model.emission.event_dim):
        check_columns(subject)  # a plain model's lone column shows in the likelihood, at no cost
    found = estimate(subject, Goal(method, restarts, start, max_iter, float(tol), seed, executor_for(executor, data)))
    if abs(found.log_likelihood) < 1e-6 and not subject.observations():
        raise ValueError("data: every value is missing, so there is nothing to fit. Check the column.")
    _warn_of_trouble(found, max_iter, tol)
    params, converged = subject.params(found.values), found.converged and not found.collapsed
    return Fit(params, found.log_likelihood, np.asarray(found.history), converged, method, subject)


def _warn_of_trouble(found: Estimate, max_iter: int, tol: float) -> None:
    history = found.history
    if found.collapsed:
        warn(
            f"The fit is degenerate: {found.collapsed}, where the objective has no bound. It was held at its last "
            f"valid value. {AVOID_COLLAPSE}",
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
