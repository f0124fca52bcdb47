"""Point estimates."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model
from ppl_hmm.engine.limits import Seed, check_count, check_size, generator
from ppl_hmm.engine.params import Draws
from ppl_hmm.inference.chain_blocks import has_hdp, parameters_in_use
from ppl_hmm.inference.dispatch import problem_for, read_init, sorts_states
from ppl_hmm.inference.estimates import Goal, estimate
from ppl_hmm.inference.executors import executor_for
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.report import Report
from ppl_hmm.inference.trouble import warn_of_light_states, warn_unless_converged
from ppl_hmm.inference.uncertainty import Uncertainty, uncertainty_of
from ppl_hmm.inference.unconstrained import bounds_of, check_prob
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.priors import Use
from ppl_hmm.progress import counting, obeying_progress


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A point estimate. Pass it to any verb as `params`."""

    params: Params  # by name: an HMM's parameters, the fixed ones too, or a program's unknown and deterministic sites
    log_likelihood: float
    history: np.ndarray  # the objective at the start, then after each update
    converged: bool
    method: str
    observations: float  # how many steps were seen, each counted by its sequence's weight
    _problem: Problem = field(repr=False)
    ordered_by: str = ""  # what its interchangeable states were sorted by, if they were
    times_found: int = 0  # how many starts reached this optimum, if there was a search

    @cached_property
    def model(self) -> Any:
        """The HMM or program with its unknowns fixed at the estimate."""
        return self._problem.fixed_at(self.params)

    @property
    def resolved(self) -> Any:
        """The model with the priors and symbols that it had in this fit."""
        return self._problem.resolved

    @cached_property
    def free_parameters(self) -> int:
        if has_hdp(self.resolved):
            return parameters_in_use(self.resolved, self.params)
        return self._problem.free_parameters()

    @property
    def aic(self) -> float:
        return 2 * self.free_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(self.free_parameters * np.log(max(self.observations, 1)) - 2 * self.log_likelihood)

    @cached_property
    def _uncertainty(self) -> Uncertainty | None:
        is_known = self.converged and self._problem.has_data
        return uncertainty_of(self._problem, self.params, self.log_likelihood) if is_known else None

    @cached_property
    def standard_errors(self) -> dict[str, np.ndarray]:
        """Shaped as `params`, with NaN for what is fixed, on its boundary or not identified. Empty if all are."""
        errors = self._uncertainty.errors if self._uncertainty else {}
        return {} if all(np.isnan(each).all() for each in errors.values()) else errors

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """Of the estimates that have a standard error, on their own scales and under their names in `summary()`."""
        if (uncertainty := self._uncertainty) is None:
            raise ValueError(f"covariance: this fit has none. {self.why_no_errors()}")
        table = self.summary()
        table = table.assign(entry=self._report(self.standard_errors).entries())[table["se"].notna()]
        check_size("The covariance", (2, len(table), len(table)))
        root = uncertainty.root[table["entry"].to_numpy()]
        return pd.DataFrame((root @ root.T).toarray(), table.index, table.index)

    def draws(self, data: Data, count: int, rng: np.random.Generator) -> Draws | None:
        """From the Gaussian that its covariance describes, if there is one. A fit that lacks it tries the `data`."""
        problem, uncertainty = self._problem, self._uncertainty
        if uncertainty is None and self.converged and not problem.has_data and data is not None:
            problem = problem_for(self.resolved, data, cast(Use, self.method))
            uncertainty = uncertainty_of(problem, self.params, self.log_likelihood)
        if uncertainty is None:
            return None
        return Draws(uncertainty.draws(problem, self.params, count, rng), self.params.coords, count)

    def quick_errors(self) -> dict[str, np.ndarray]:
        """`standard_errors`, if they are known or take at most a few seconds."""
        is_quick = self.free_parameters <= 60 and self.free_parameters * self.observations <= 1e6
        return self.standard_errors if is_quick or vars(self).keys() & {"standard_errors", "_uncertainty"} else {}

    def why_no_errors(self) -> str:
        if not self.converged:
            return "There are no standard errors, as the fit has not converged."
        if has_hdp(self.resolved):
            return "There are no standard errors, as the fit chose its number of states. Use ph.sample_posterior."
        if not self._problem.has_data:
            return (
                "There are no standard errors or intervals: working them out needs the data, which this fit does not "
                "hold. Fit again on data in memory with init=fit, and call .summary() before saving."
            )
        if "_uncertainty" not in vars(self):
            return "Standard errors take a while at this size; .summary() computes them."
        return "There are no standard errors: the estimate is on a boundary, or the data leave some of it open."

    def unsettled(self) -> str:
        """In words, the entries that are known to be not identified, if any are."""
        return self._report({}).unsettled()

    def _report(self, errors: dict[str, np.ndarray], prob: float = 0.95) -> Report:
        known, model = vars(self).get("_uncertainty"), self.resolved
        shrunk = known.conditional_variances(model, self.params) if known and isinstance(model, HMM) else {}
        bounds = bounds_of(self._problem, self.params) if errors else {}
        return Report(self, errors, known.is_open if known else {}, shrunk, bounds, prob)

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """A row for each entry of each parameter: its `estimate`, `se`, `lower`, `upper`, and a `note` if it has none.

        An interval is symmetric on the scale of logs for what is positive, and of logits for a probability.
        The terms of a formula on rates also have a `hazard_ratio`, with its interval.
        """
        check_prob(prob)
        return self._report(self.standard_errors, prob).table()

    def __repr__(self) -> str:
        return self._report(self.quick_errors()).as_text()

    def _repr_html_(self) -> str:
        return self._report(self.quick_errors()).in_notebook()


@obeying_progress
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
    progress: bool | None = None,
    executor: Any = None,
) -> Fit:
    """Estimate the unknown parameters: by EM where its updates have a closed form, else by gradients.

    By default `restarts` varied starts race, the winner's states are split and merged while that gains, and it is run
    until about `tol` of the objective is left to gain. Interchangeable states are then put in order. `init`, a dict
    of values or a Fit, means one start, with the states left in its order. `tol=0` runs all `max_iter` updates.
    Random effects are integrated out by Laplace's method.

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
    problem = problem_for(model, data, method, start := read_init(init), executor)
    problem.check_columns()
    if not (observations := problem.observations()):
        raise ValueError("data: every value is missing, so there is nothing to fit. Check the column.")
    try:
        goal = Goal(restarts, start, max_iter, float(tol), cache(lambda: generator(seed)), executor_for(executor, data))
        goal = goal._replace(sorts=sorts_states(model, start))
        with counting("Fitting", " steps"):
            params = problem.params((found := estimate(problem, goal)).values)
        warn_unless_converged(found, max_iter, tol)
        if tol > 0 and not found.collapsed:
            warn_of_light_states(problem, params, has_priors=method == "map")
    finally:
        problem.release()
    converged = found.converged and not found.collapsed
    history, search = np.asarray(found.history), (found.ordered_by, found.times_found)
    return Fit(params, found.log_likelihood, history, converged, method, observations, problem, *search)
