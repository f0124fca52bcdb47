"""A Fit as a table."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.model.arrays import Values
from ppl_hmm.model.display import as_html, entry_names

_MOST_ROWS = 60
_OPEN = "not identified"


class Report(NamedTuple):
    fit: Any
    errors: Values
    is_open: Values  # which entries run away, or are left open by the data
    was_measured: bool  # whether the curvature has been
    has_data: bool

    def table(self, most: int | None = None) -> pd.DataFrame:
        """A row for each entry of each parameter, or for the first `most` of each."""
        fit, parts, parameters = self.fit, [], getattr(self.fit.resolved, "parameters", {})
        parameters = parameters if isinstance(parameters, dict) else {}  # a torch module has a method of that name
        repeated = [p.alias.name for p in parameters.values() if p.alias]
        for name, value in fit.params.items():
            if np.size(value) and name not in repeated:
                own, shape = parameters.get(name), np.shape(value)
                dims = own.dims if own else ("state",) * bool(parameters)
                error = np.ravel(self.errors.get(name, np.full(shape, np.nan)))[:most]
                is_free, is_open = (
                    np.broadcast_to(each, shape).ravel()[:most]
                    for each in (own.free(shape) if own else True, self.is_open.get(name, False))
                )
                unsure = np.where(is_open, _OPEN, "at a boundary" if self.errors and own else "")
                note = np.where(is_free, np.where(np.isnan(error), unsure, ""), "fixed")
                names = list(islice(entry_names(name, shape, dims, fit.params.coords), most))
                parts.append(pd.DataFrame({"estimate": np.ravel(value)[:most], "se": error, "note": note}, names))
        return pd.concat(parts) if parts else pd.DataFrame(columns=["estimate", "se", "note"])

    def _pieces(self) -> tuple[str, pd.DataFrame, str]:
        fit, errors = self.fit, self.errors
        heading = (
            f"{fit.method.upper()} fit, {'converged' if fit.converged else 'not converged'} after "
            f"{len(fit.history) - 1} updates: log-likelihood {fit.log_likelihood:.4f}, AIC {fit.aic:.2f}, "
            f"BIC {fit.bic:.2f}\n{fit.free_parameters} free parameters, {fit.observations:.10g} observations"
        )
        table, notes = self.table(_MOST_ROWS), []
        if any(np.size(value) > _MOST_ROWS for value in fit.params.values()):
            notes.append(f"Each parameter shows its first {_MOST_ROWS} entries; .summary() has all.")
        if fit.ordered_by:
            notes.append(f"The states are in order of {fit.ordered_by}.")
        if fit.times_found == 1:
            notes.append("Only one start reached this optimum, so another seed or more restarts may find a better.")
        if errors:
            notes.append(f"se is from the curvature of the log-{'likelihood' if fit.method == 'mle' else 'posterior'}.")
        elif not fit.converged:
            notes.append("There are no standard errors, as the fit has not converged.")
        elif not self.has_data:
            notes.append(
                "There are no standard errors, and working them out needs the data, which this fit does not hold."
            )
        elif not self.was_measured:
            notes.append("Standard errors take a while at this size; .summary() computes them.")
        elif fit.free_parameters:
            notes.append(
                "There are no standard errors: the estimate is on a boundary, or the data leave some of it open."
            )
        if len(unsettled := table.index[table["note"] == _OPEN]):
            notes.append(
                f"The data do not settle {', '.join(unsettled[:6])}: each runs away, or trades off with another."
            )
        shown = ["estimate", *["se"] * bool(errors), *["note"] * bool((table["note"] != "").any())]
        return heading, table[shown], " ".join(notes)

    def as_text(self) -> str:
        heading, table, notes = self._pieces()
        rows = table.to_string(float_format="{:.4g}".format, na_rep="") if len(table) else ""
        return "\n".join(line.rstrip() for line in f"{heading}\n{rows}\n{notes}".splitlines() if line.strip())

    def in_notebook(self) -> str:
        return as_html(*self._pieces())
