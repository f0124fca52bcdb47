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

    There are none if the model reads its observations in any other way.
    """
    others = [name for name in model.formulas if name != "loc"]
    if not model.emission.is_additive or own_lag(model, covariates, others):
        return []
    (fixed, *random), terms, found = model.formulas["loc"], model.codings["loc"][0]["terms"], []
    if any(covariates.observation_named(*read) is not None for block in random for read in block.reads.values()):
        return []
    for key, (name, lag) in fixed.reads.items():
        if (observed := covariates.observation_named(name, lag)) is not None:
            title, names = fixed.shown[key], list(covariates.observed)
            if not fixed.terms.is_bare(key) or title not in terms or observed.dtype.kind not in "iufO":
                return []
            found.append((terms.index(title), names.index(name) if name in names else 0, lag))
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
    has_lags, coef = designs_at(model, ["loc"], blank, np.arange(paths.shape[1]))["loc"][0].exists, values["loc_coef"]
    slopes = coef.reshape(len(coef), -1, rows.shape[2], coef.shape[-1])
    slopes = np.array(np.broadcast_to(slopes, (len(paths), len(model.states), *slopes.shape[2:])), order="C")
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
