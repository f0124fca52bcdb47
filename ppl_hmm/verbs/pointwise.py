"""The log-likelihood of each observation at each draw, in the form that makes `az.loo` valid for a chain."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.batch import Batch
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.limits import check_size, generator
from ppl_hmm.inference.dispatch import problem_for
from ppl_hmm.inference.output import result_of
from ppl_hmm.kernels.threads import in_parallel
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.groups import by_draw, draws_in, groups_of, with_data
from ppl_hmm.verbs.predictive import held_out_replicates, observed_by

By = Literal["step", "next", "sequence"]


class Pointwise(NamedTuple):
    logs: np.ndarray  # (draws, points)
    points: np.ndarray  # the step or sequence of each; one of weight w is there w times
    steps: Steps


@obeying_progress
def pointwise_log_likelihood(
    model: Model, data: Data, posterior: Any, *, by: By = "step", chain: str | None = None, progress: bool | None = None
) -> Any:
    """A copy of the posterior with a `log_likelihood` group, for `az.loo` and `az.compare`.

    - "step": log p(x_t | all the other observations), exactly. Missing steps are left out.
    - "next": log p(x_t | the earlier observations). Use it where lagged observations are covariates.
    - "sequence": each whole sequence.

    Labels count as given, except by sequence. A sequence of weight w appears w times. `data` become the
    `observed_data`. Any replicates are redrawn to match, as `posterior_predictive` says.
    """
    found = pointwise(bound := bind(model, data, draws := draws_in(posterior), chain), by)
    groups = with_data(groups_of(posterior), observed_by(problem_for(model, data, "draw", draws.one(0))))
    dim = "sequence" if by == "sequence" else "step"
    is_repeated = not np.diff(found.points).all()
    dims, coords = (("point",), {dim: ("point", found.points)}) if is_repeated else ((dim,), {dim: found.points})
    observed = [str(name) for name in groups["observed_data"] if str(name).endswith("_obs")]
    name = f"{chain}_obs" if chain else observed[0] if observed else "z_obs"
    group = by_draw(groups["posterior"], name, found.logs, dims, coords).assign_attrs(by=by)
    groups["log_likelihood"] = group
    if by != "sequence" and "posterior_predictive" in groups:
        groups |= held_out_replicates(bound, groups, chain, generator(0))
    return result_of(groups)


def pointwise(bound: BoundModel, by: By) -> Pointwise:
    check_by(bound, by, ("step", "next", "sequence"))
    points = _points(bound, by)
    check_size("The pointwise log-likelihood", shape := (bound.count, len(points)))
    logs = np.empty(shape)
    for batch in bound.batches():
        own = logs[batch.numbers.start : batch.numbers.stop]
        if by == "sequence":
            own[:] = batch.log_likelihoods()[:, points]
        else:
            in_parallel(partial(_hold_out, batch, by, points, own), len(own))
        batch.check_possible(own)
    return Pointwise(logs, points, bound.steps)


def _hold_out(batch: Batch, by: str, points: np.ndarray, logs: np.ndarray, place: int) -> None:
    logs[place] = batch.bound(place).held_out(by == "step")[1][points]


def check_by(bound: BoundModel, by: str, allowed: tuple[str, ...]) -> None:
    if by not in allowed:
        raise ValueError(f"by: expected one of {list(allowed)}, got {by!r}.")
    if by == "step" and bound.is_lagged():
        raise ValueError(
            'by="step": this model has lagged observations as covariates, so leaving one out would not hide it from '
            'the steps that follow. Use by="next", the one-step-ahead score.'
        )


def _points(bound: BoundModel, by: By) -> np.ndarray:
    steps, seen = bound.steps, bound.is_seen
    weights, sequence = np.ones(steps.count) if steps.weights is None else steps.weights, steps.positions()[0]
    if len(fractional := np.flatnonzero(weights % 1)):
        raise ValueError(
            f"weights, sequence {fractional[0]}: expected a whole number, as each copy is left out in turn, got "
            f"{weights[fractional[0]]}. Round the weights, or score held-out data with ph.log_likelihood."
        )
    if by == "sequence":
        seen |= bound.first.labels >= 0 if len(bound.first.labels) else False
        copies = weights * (np.bincount(sequence, seen, steps.count) > 0)
    else:
        copies = weights[sequence] * seen
    if not copies.any():
        raise ValueError("data: every value is missing, so there is nothing to score.")
    check_size("The pointwise log-likelihood", (int(copies.sum()),))
    return np.repeat(np.arange(len(copies)), copies.astype(np.int64))
