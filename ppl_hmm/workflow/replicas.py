"""A structured HMM simulated at many draws side by side, from its start or from where the data end."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppl_hmm.chain.running import isolated, unvalidated
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.steps import Steps, offsets_of
from ppl_hmm.data.symbols import is_blank
from ppl_hmm.model.layout import own_lag, reads_of
from ppl_hmm.queries.batching import ages_over, ages_to_draw
from ppl_hmm.queries.binding import StructuredBinder
from ppl_hmm.queries.structured import step_by_step

_MOST_ENTRIES = 2**21  # of the steps, or of the matrices, that are held at once


def full_ages(binder: StructuredBinder, longest: int) -> int:
    """The verbs follow stays only as far as the data need, which is not enough for what is still to come."""
    return ages_over(binder, ages_to_draw(binder, longest))


def replicas(
    binder: StructuredBinder,
    numbers: np.ndarray,
    steps: Steps,
    rng: np.random.Generator,
    firsts: Any = None,
    lag: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A path (numbers, steps) and observations at each of these draws. With `firsts`, they begin at step `lag`."""
    model, ages, count = binder.model, binder.ages or 0, len(steps.values)
    lag, states = own_lag(model, steps) if lag is None else lag, len(model.states) * max(2 * ages, 1)
    matrices = steps.count * (binder.count > 1 or model.moves_by_step)
    size, parts = max(1, _MOST_ENTRIES // max(count, steps.count * states, matrices * len(model.states) ** 2)), []
    for start in range(0, len(numbers), size):
        some = numbers[start : start + size]
        rows, offsets = np.tile(np.arange(count), len(some)), offsets_of(np.tile(steps.lengths, len(some)))
        tiled = replace(steps.take(rows), offsets=offsets, names=None, weights=None)
        covariates = Covariates(tiled, {k: np.array(v, object) for k, v in model.emission.columns_in(tiled).items()})
        covariates.sequence %= steps.count
        covariates.names, covariates.count = steps.names, steps.count
        sites = binder.sites(some.repeat(steps.count)) if binder.count > 1 else binder.known
        first = None if firsts is None else np.concatenate(firsts[some])
        with isolated(int(rng.integers(2**63))), unvalidated():
            parts.append(step_by_step(model, sites, covariates, ages, lag, rng, first))
    path, observations = map(np.concatenate, zip(*parts))
    return path.reshape(-1, count), observations.reshape(-1, count, *observations.shape[1:])


def continued(
    binder: StructuredBinder, firsts: np.ndarray, copies: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """So many `copies` from each draw of the `rows` (sequences, steps) that end each sequence, from its `firsts`."""
    model, steps = binder.model, binder.layout.steps
    reach, own = max((lag for _, lag in reads_of(model)), default=0), own_lag(model, steps)
    wider = rows[:, :1] + np.arange(-reach, rows.shape[1])
    for number in np.flatnonzero(wider[:, 0] < steps.offsets[:-1]):
        raise ValueError(f"data: sequence {number} is shorter than the model's longest lag, {reach}. Give more steps.")
    covariates = Covariates(steps, model.emission.columns_in(steps))
    for name, lag in reads_of(model) if own else ():
        column, read_back = covariates.observation_named(name, lag), wider[:, reach - lag : reach][:, : rows.shape[1]]
        for row in () if column is None else read_back[is_blank(column[read_back])]:
            raise ValueError(
                f"data, {steps.where(int(row))}: it is missing, but the forecast reads it as a lag. "
                "Forecast from an earlier step, and further ahead."
            )
    ends = replace(steps.take(wider.reshape(-1)), offsets=np.arange(len(rows) + 1) * wider.shape[1])
    is_later = (wider >= rows[:, :1]).reshape(-1)
    path, observations = replicas(binder, np.arange(binder.count).repeat(copies), ends, rng, firsts, reach)
    return path[:, is_later], observations[:, is_later]
