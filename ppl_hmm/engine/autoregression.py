"""Normal observations whose mean is linear in the earlier ones, simulated in one compiled pass."""

import numpy as np

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.kernels.jit import kernel
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.layout import designs_at, own_lag
from ppl_hmm.model.structure import Structure


def linear_lags(model: Structure, covariates: Covariates) -> list[tuple[int, int, int]]:
    """For each term of `loc` that is an earlier observation: its place, its column and its lag.

    Shared terms are placed after the others. There are none if the model reads its observations in any other way.
    """
    others = [name for name in model.formulas if name != "loc"]
    if not model.emission.is_additive or own_lag(model, covariates, others):
        return []
    found, first = [], 0
    for block, coding in zip(model.formulas["loc"], model.codings["loc"]):
        terms, vector = coding["terms"], coding.get("columns", ())
        block, named = block.over(vector), covariates.under("loc", vector) if vector else covariates
        for key, (name, lag) in block.reads.items():
            if observed := named.observation_named(name, lag):
                title, names = block.shown[key], list(named.observed)
                is_linear = block.kind == "fixed" and block.terms.is_bare(key) and title in terms
                if not is_linear or observed[0].dtype.kind not in "iufO":
                    return []
                found.append((first + terms.index(title), names.index(name) if name in names else 0, lag))
        first += len(terms) * (block.kind == "fixed")
    return found


def fed_back(
    model: Structure,
    values: Values,
    drawn: np.ndarray,
    paths: np.ndarray,
    terms: list[tuple[int, int, int]],
    covariates: Covariates,
    lag: int,
) -> np.ndarray:
    """What was `drawn` (draws, steps, ...), with these terms added. The first steps keep any given values."""
    rows, firsts = np.array(drawn, order="C").reshape(*paths.shape, -1), np.flatnonzero(covariates.position < lag)
    for column, given in zip(np.moveaxis(rows, -1, 0), covariates.observed.values()):
        kept = as_numbers(given[firsts], "data", lambda place: covariates.steps.where(int(firsts[place])))
        column[:, firsts] = np.where(np.isnan(kept), column[:, firsts], kept)
    blank = Covariates(covariates.steps, dict.fromkeys(covariates.observed, np.zeros(paths.shape[1])))
    designs = designs_at(model, ["loc"], blank, np.arange(paths.shape[1]))["loc"]
    has_lags, lead = np.all([design.exists for design in designs], 0), (len(paths), len(model.states), rows.shape[2])
    each = [values[name] for name in ("loc_coef", "loc_shared_coef") if name in values]
    each = [coef.reshape(len(coef), -1, rows.shape[2], coef.shape[-1]) for coef in each]
    slopes = np.ascontiguousarray(np.concatenate([np.broadcast_to(c, (*lead, c.shape[-1])) for c in each], -1))
    for own in zip(rows, slopes, paths):
        _add_lags(own[0], own[1], np.array(terms), own[2], has_lags)
    return rows.reshape(drawn.shape)


@kernel
def _add_lags(rows: np.ndarray, slopes: np.ndarray, terms: np.ndarray, path: np.ndarray, has_lags: np.ndarray) -> None:
    for step in range(len(rows)):
        for term in range(len(terms) if has_lags[step] else 0):
            place, source, lag = terms[term, 0], terms[term, 1], terms[term, 2]
            for column in range(rows.shape[1]):
                rows[step, column] += slopes[path[step], column, place] * rows[step - lag, source]
