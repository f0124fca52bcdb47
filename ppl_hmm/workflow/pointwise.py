"""The log-likelihood of each observation at each draw, in the form that makes `az.loo` valid for a chain."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.inference.output import result_of
from ppl_hmm.inference.subject import subject_of
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.queries.batch import Batch
from ppl_hmm.queries.batching import batches_of
from ppl_hmm.queries.binding import Model, binder_for
from ppl_hmm.queries.bound import Bound
from ppl_hmm.queries.checks import check_size
from ppl_hmm.queries.loops.steps import held_out
from ppl_hmm.queries.params import Draws, first_of, read_params
from ppl_hmm.workflow.emissions import is_seen
from ppl_hmm.workflow.groups import by_draw, draws_in, groups_of, with_data
from ppl_hmm.workflow.lags import is_lagged
from ppl_hmm.workflow.predictive import observed_by

By = Literal["step", "next", "sequence"]


class Pointwise(NamedTuple):
    logs: np.ndarray  # (draws, points)
    points: np.ndarray  # the step or sequence of each; one of weight w is there w times
    steps: Steps


def pointwise_log_likelihood(
    model: Model, data: Data, posterior: Any, *, by: By = "step", chain: str | None = None
) -> Any:
    """A copy of the posterior with a `log_likelihood` group, for `az.loo` and `az.compare`.

    - "step": log p(x_t | all the other observations), exactly. Missing steps are left out.
    - "next": log p(x_t | the earlier observations). Use it where lagged observations are covariates.
    - "sequence": each whole sequence.

    Labels count as given, except by sequence. A sequence of weight w appears w times. `data` become the
    `observed_data`.
    """
    found = pointwise(model, data, draws := draws_in(posterior), by, chain)
    groups = with_data(groups_of(posterior), observed_by(model, subject_of(model, data, "draw", draws.one(0))))
    dim = "sequence" if by == "sequence" else "step"
    is_repeated = not np.diff(found.points).all()
    dims, coords = (("point",), {dim: ("point", found.points)}) if is_repeated else ((dim,), {dim: found.points})
    observed = [str(name) for name in groups["observed_data"] if str(name).endswith("_obs")]
    name = f"{chain}_obs" if chain else "z_obs" if isinstance(model, HMM) or not observed else observed[0]
    group = by_draw(groups["posterior"], name, found.logs, dims, coords).assign_attrs(by=by)
    return result_of(groups | {"log_likelihood": group})


def pointwise(model: Model, data: Data, params: Any, by: By, chain: str | None) -> Pointwise:
    values = read_params(params)
    check_by(model, data, values, by, chain, ("step", "next", "sequence"))
    binder = binder_for(model, data, values, chain)
    for batch in batches_of(binder):
        if not batch.numbers.start:
            points = _points(batch.first, by)
            check_size("The pointwise log-likelihood", shape := (binder.count, len(points)))
            logs = np.empty(shape)
        own = logs[batch.numbers.start : batch.numbers.stop]
        if by == "sequence":
            own[:] = batch.log_likelihoods()[:, points]
        else:
            in_parallel(partial(_hold_out, batch, by, points, own), len(own))
        batch.check_possible(own)
    return Pointwise(logs, points, batch.first.steps)


def _hold_out(batch: Batch, by: str, points: np.ndarray, logs: np.ndarray, place: int) -> None:
    logs[place] = each_held_out(batch.bound(place), by)[1][points]


def each_held_out(bound: Bound, by: str) -> tuple[np.ndarray, np.ndarray]:
    """Each step's state probabilities (steps, K) and its log density, given the other steps or the earlier ones."""
    owners = np.arange(len(bound.states)) if bound.owners is None else bound.owners
    probs, logs = held_out(bound.chain, bound.steps.offsets, bound.labels, owners, by == "step")
    return bound.folded(probs), logs


def check_by(
    model: Model, data: Data, values: Params | Draws, by: str, chain: str | None, allowed: tuple[str, ...]
) -> None:
    if by not in allowed:
        raise ValueError(f"by: expected one of {list(allowed)}, got {by!r}.")
    if by == "step" and is_lagged(model, data, first_of(values), chain):
        raise ValueError(
            'by="step": this model has lagged observations as covariates, so leaving one out would not hide it from '
            'the steps that follow. Use by="next", the one-step-ahead score.'
        )


def _points(bound: Bound, by: By) -> np.ndarray:
    steps, seen = bound.steps, is_seen(bound)
    weights, sequence = np.ones(steps.count) if steps.weights is None else steps.weights, steps.positions()[0]
    for number in np.flatnonzero(weights % 1):
        raise ValueError(
            f"weights, sequence {number}: expected a whole number, as each copy is left out in turn, got "
            f"{weights[number]}. Round the weights, or score held-out data with ph.log_likelihood."
        )
    if by == "sequence":
        seen |= bound.labels >= 0 if len(bound.labels) else False
        copies = weights * (np.bincount(sequence, seen, steps.count) > 0)
    else:
        copies = weights[sequence] * seen
    if not copies.any():
        raise ValueError("data: every value is missing, so there is nothing to score.")
    check_size("The pointwise log-likelihood", (copies.sum(),))
    return np.repeat(np.arange(len(copies)), copies.astype(np.int64))
