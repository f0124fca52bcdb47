"""A Fit as a table."""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ppl_hmm.model.display import as_html, entry_names
from ppl_hmm.model.family import Values
from ppl_hmm.model.hmm import HMM

if TYPE_CHECKING:
    from ppl_hmm.inference.fit import Fit

_MOST_ROWS = 60


def table_of(fit: "Fit", errors: Values, most: int | None = None) -> pd.DataFrame:
    """A row for each entry of each parameter, or for the first `most` of each."""
    parameters = fit.resolved.parameters if isinstance(fit.resolved, HMM) else {}
    parts = []
    for name, value in fit.params.items():
        if np.size(value) and (name != "scale" or "variance" not in parameters):
            own, shape = parameters.get(name), np.shape(value)
            dims = own.dims if own else ("state",) * bool(parameters)
            error = np.ravel(errors.get(name, np.full(shape, np.nan)))[:most]
            is_free = np.broadcast_to(own.free(shape) if own else True, shape).ravel()[:most]
            unsure = "at a boundary" if errors and own else ""
            note = np.where(is_free, np.where(np.isnan(error), unsure, ""), "fixed")
            names = list(islice(entry_names(name, shape, dims, fit.params.coords), most))
            parts.append(pd.DataFrame({"estimate": np.ravel(value)[:most], "se": error, "note": note}, names))
    return pd.concat(parts) if parts else pd.DataFrame(columns=["estimate", "se", "note"])


def _pieces(fit: "Fit") -> tuple[str, pd.DataFrame, str]:
    outcome, errors = "converged" if fit.converged else "not converged", fit.quick_errors()
    heading = (
        f"{fit.method.upper()} fit, {outcome} after {len(fit.history) - 1} updates: "
        f"log-likelihood {fit.log_likelihood:.4f}, AIC {fit.aic:.2f}, BIC {fit.bic:.2f}\n"
        f"{fit.free_parameters} free parameters, {fit.observations:.10g} observations"
    )
    table, notes = table_of(fit, errors, _MOST_ROWS), []
    if any(np.size(value) > _MOST_ROWS for value in fit.params.values()):
        notes.append(f"Each parameter shows its first {_MOST_ROWS} entries; .summary() has all.")
    if errors:
        notes.append(f"se is from the curvature of the log-{'likelihood' if fit.method == 'mle' else 'posterior'}.")
    elif not fit.converged:
        notes.append("There are no standard errors, as the fit has not converged.")
    elif not getattr(fit._subject, "has_data", True):
        notes.append("There are no standard errors, and working them out needs the data, which this fit does not hold.")
    elif "standard_errors" not in vars(fit):
        notes.append("Standard errors take a while at this size; .summary() computes them.")
    elif fit.free_parameters:
        notes.append("There are no standard errors: the estimate is on a boundary, or the data leave some of it open.")
    shown = ["estimate", *["se"] * bool(errors), *["note"] * bool((table["note"] != "").any())]
    return heading, table[shown], " ".join(notes)


def as_text(fit: "Fit") -> str:
    heading, table, notes = _pieces(fit)
    rows = table.to_string(float_format="{:.4g}".format, na_rep="") if len(table) else ""
    return "\n".join(line.rstrip() for line in f"{heading}\n{rows}\n{notes}".splitlines() if line.strip())


def in_notebook(fit: "Fit") -> str:
    return as_html(*_pieces(fit))
