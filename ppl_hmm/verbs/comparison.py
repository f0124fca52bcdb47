"""Ranking models by how well they predict what they have not seen."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from ppl_hmm.data.containers import is_bag
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.limits import Seed, recordable
from ppl_hmm.inference.diagnostics import GOOD_PARETO_K, ConvergenceWarning, DegenerateWarning, held_warnings, warn
from ppl_hmm.inference.fit import Fit, fit
from ppl_hmm.inference.output import result_of
from ppl_hmm.inference.posterior import sample_posterior
from ppl_hmm.model.hmm import HMM
from ppl_hmm.process import ignoring
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.groups import by_draw, groups_of
from ppl_hmm.verbs.measures import check_same_measure, measure_of
from ppl_hmm.verbs.pointwise import By, Pointwise, pointwise


class Comparison(pd.DataFrame):
    """A table that also holds the `posteriors` behind it, by name."""

    _metadata = ["posteriors"]  # noqa: RUF012

    @property
    def _constructor(self) -> type:
        return Comparison  # pandas' hook, by which a sorted or selected table keeps them


@obeying_progress
def compare(
    models: Mapping[Any, Model],
    data: Data,
    *,
    by: By | None = None,
    seed: Seed = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Fit each named model, and rank them by leave-one-out cross-validation: a row for each, the best first.

    - `chosen` marks the model with the fewest parameters among those within two standard errors of the best.
    - `elpd_loo` is the expected log predictive density and `se` its standard error. `elpd_diff` is how far a model
      lies behind the best, and `dse` the standard error of that. `p_loo` is the effective number of parameters.
    - `pareto_k` is the largest, and `unreliable` counts the points at which it passes 0.7. `warning` is true if there
      are any, or if the sampler warned.
    - `log_likelihood`, `aic` and `bic` are at the maximum of the likelihood. They are blank where that was not
      reached or is degenerate.

    All are scored on the `points` that every model scores. `by`, a column too, is as in `pointwise_log_likelihood`:
    by default "step", or "next" if any model has lags, or "sequence" in continuous time. Other `options` go to
    `sample_posterior`, whose results are kept as `.posteriors`.
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f'models: expected a dict by name, as in {{"two": ..., "three": ...}}, got {models!r:.80}.')
    if by not in (None, "step", "next", "sequence"):
        raise ValueError(f'by: expected None, "step", "next" or "sequence", got {by!r}.')
    if is_bag(data):
        raise TypeError("data: compare scores every step here, so it cannot take a Dask bag. Pass bag.compute().")
    seed = recordable(seed)
    fits, maxima = {}, {}
    for name, model in models.items():
        fits[name], maxima[name] = _fitted(name, model, data, seed)
    bounds = {name: bind(models[name], data, best) for name, best in fits.items()}
    # An exactly timed state is a label, which the scores of steps would take as given.
    is_continuous = any(isinstance(model, HMM) and model.transitions.is_continuous for model in models.values())
    by = by or (
        "sequence" if is_continuous else "next" if any(bound.is_lagged() for bound in bounds.values()) else "step"
    )

    # Sequences too are summed from their steps, since models with lags begin theirs at different rows.
    at_best = {name: pointwise(bound, "next") for name, bound in bounds.items()}
    if len({found.steps.count for found in at_best.values()}) > 1:
        raise ValueError("models: they divide the data into different sequences, so no rows are shared to score.")
    ignored = {name: _ignored(bound) for name, bound in bounds.items()}
    if len(set(ignored.values())) > 1:
        raise ValueError(
            f"models: expected all to score the same columns, but they leave out different ones: {ignored}. "
            "Give each a family for every column, or choose some with Sequences(frame, columns=...)."
        )
    keys = {name: _keys(found) for name, found in at_best.items()}
    shared = reduce(np.intersect1d, keys.values())
    if not len(shared):
        raise ValueError("models: there is no step that all of them observe, so they cannot be compared.")
    is_whole = all(np.isin(own, shared).all() for own in keys.values())

    points = {name: found.points[np.isin(keys[name], shared)] for name, found in at_best.items()}
    check_same_measure({name: measure_of(bound, points[name]) for name, bound in bounds.items()})

    rows, elpds, posteriors = {}, {}, {}
    for name, best in fits.items():
        with _about(name):
            posterior = posteriors[name] = sample_posterior(models[name], data, seed=seed, **options)
        kept, draws = np.isin(keys[name], shared), bind(models[name], data, posterior)
        if by == "sequence" and not is_whole:
            logs = _summed_by_sequence(pointwise(draws, "next"), kept)
        else:
            logs = pointwise(draws, by).logs[:, slice(None) if by == "sequence" else kept]
        rows[name], elpds[name] = _left_out(posterior, logs)
        total = maxima[name] - at_best[name].logs[0, ~kept].sum()
        size, seen = best.free_parameters, best.observations - (~kept).sum()
        rows[name] |= {"parameters": size, "log_likelihood": total, "aic": 2 * (size - total)}
        rows[name] |= {"bic": size * np.log(seen) - 2 * total, "points": logs.shape[1], "by": by}

    order = sorted(rows, key=lambda name: -rows[name]["elpd_loo"])
    table = Comparison([rows[name] for name in order], pd.Index(order, name="model", tupleize_cols=False))
    behind = np.array([elpds[order[0]] - elpds[name] for name in order])
    table.insert(2, "elpd_diff", behind.sum(1))
    table.insert(3, "dse", np.sqrt(behind.shape[1] * behind.var(1)))
    # The best by LOO alone often has a spare state, which costs a posterior almost nothing.
    sizes = np.where(table["elpd_diff"] <= 2 * table["dse"], table["parameters"], np.inf)
    table["chosen"], table.posteriors = np.arange(len(table)) == sizes.argmin(), posteriors
    return table


@contextmanager
def _about(name: Any) -> Iterator[list[Warning]]:
    """The warnings given within. They and any error say which model they are about."""
    try:
        with held_warnings() as held:
            yield held
    except (TypeError, ValueError) as error:
        error.add_note(f"This is about the model {name!r}.")
        raise
    for warning in held:
        warn(f"Model {name!r}: {warning}", type(warning))


def _fitted(name: Any, model: Model, data: Data, seed: int) -> tuple[Fit, float]:
    """A fit, and the maximum of the log-likelihood, or NaN unless the fit can be trusted to have found that."""
    with _about(name) as held:
        best = fit(model, data, method="mle", seed=seed)
        doubts = [warning for warning in held if isinstance(warning, ConvergenceWarning | DegenerateWarning)]
        for doubt in doubts:
            doubt.args = (f"its log_likelihood, aic and bic are left blank. {doubt}",)
    return best, best.log_likelihood if best.converged and not doubts else np.nan


def _ignored(bound: BoundModel) -> tuple[Any, ...]:
    """The observed columns for which an Independent has no stream."""
    scored = [str(column.name) for column in bound.columns if column.name is not None]
    return (
        tuple(name for name in bound.steps.columns or () if str(name) not in scored)
        if len(bound.steps.columns or ()) > len(scored) > 0
        else ()
    )


def _keys(found: Pointwise) -> np.ndarray:
    """Each point's sequence and its distance from that sequence's end, as one number. Lags drop only first steps."""
    sequence = found.steps.positions()[0][found.points]
    return (found.steps.offsets[sequence + 1] - found.points) * found.steps.count + sequence


def _summed_by_sequence(found: Pointwise, kept: np.ndarray) -> np.ndarray:
    sequence = found.steps.positions()[0][found.points[kept]]
    numbers, starts = np.unique(sequence, return_index=True)
    copies = np.ones(len(numbers), int) if found.steps.weights is None else found.steps.weights[numbers].astype(int)
    return np.repeat(np.add.reduceat(found.logs[:, kept], starts, 1) / copies, copies, 1)


def _left_out(posterior: Any, logs: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """A model's row of the table, and its elpd at each point."""
    import arviz as az  # slow to import

    draws = groups_of(posterior)["posterior"]
    # ArviZ cannot smooth equal weights. A point on which the draws agree needs no weighting.
    varies, elpd, shapes = np.ptp(logs, 0) > 1e-10, logs[0].copy(), np.zeros(logs.shape[1])
    if varies.any():
        groups = {"posterior": draws, "log_likelihood": by_draw(draws, "obs", logs[:, varies], ("point",), {})}
        with ignoring(Warning):  # the table reports the Pareto shapes
            loo = az.loo(result_of(groups), pointwise=True)
        elpd[varies], shapes[varies] = loo.elpd_i, loo.pareto_k
    unreliable = int((shapes > GOOD_PARETO_K).sum())
    return {
        "elpd_loo": elpd.sum(),
        "se": np.sqrt(len(elpd) * elpd.var()),
        "p_loo": (np.logaddexp.reduce(logs) - np.log(len(logs)) - elpd).sum(),
        "pareto_k": shapes.max(),
        "unreliable": unreliable,
        "warning": bool(unreliable or "warning" in draws.attrs),
    }, elpd
