"""Pseudo-residuals: where each observation fell in the distribution that the model expected of it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ppl_hmm.data.sequences import Data
from ppl_hmm.queries.batching import each_bound
from ppl_hmm.queries.binding import Model, ProgramBinder, binder_for
from ppl_hmm.queries.checks import Seed, check_count, generator
from ppl_hmm.queries.results import _BySequence
from ppl_hmm.workflow.emissions import columns_of, numbers_of
from ppl_hmm.workflow.groups import thinned
from ppl_hmm.workflow.margins import cumulative
from ppl_hmm.workflow.pointwise import check_by, each_held_out

_EDGE = 2.0**-53


@dataclass(frozen=True, eq=False)
class Residuals(_BySequence):
    uniform: np.ma.MaskedArray  # (steps,) or (steps, D), masked where the observation is missing

    @property
    def normal(self) -> np.ma.MaskedArray:
        """Standard Normal if the model is right. They stop at 8.2 either way, the limit of the arithmetic."""
        return np.ma.array(ndtri(self.uniform.filled(0.5)), mask=self.uniform.mask)

    def _part(self, number: int, rows: slice) -> dict[str, Any]:
        return {"uniform": self.uniform[rows]}

    def to_frame(self) -> pd.DataFrame:
        """The Normal residuals, under the data's own index."""
        values = self.normal.filled(np.nan).reshape(len(self.uniform), -1)
        names = ["residual"] if self.uniform.ndim == 1 else self._steps.columns
        return pd.DataFrame(values, self._steps.frame_index(), names)


def residuals(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    by: Literal["next", "step"] = "next",
    draws: int = 200,
    seed: Seed = None,
    chain: str | None = None,
) -> Residuals:
    """Each observation's quantile in its distribution given the earlier ones, or `by="step"` given all the others.

    If the model is right, `.normal` is standard Normal, and `by="next"` independent from step to step. A discrete
    value takes a random place within its jump. Several values a step get a residual each, from their own margins.
    Over a posterior, the distribution is the mean of those at `draws` of its draws.

    >>> import ppl_hmm as ph
    >>> ph.residuals(ph.HMM(1, [1], [[1]], ph.Normal([10], 2)), [10, 14]).normal.round(6).tolist()
    [0.0, 2.0]
    """
    check_count("draws", draws)
    values, rng, total = thinned(params, draws), generator(seed), np.zeros(())
    check_by(model, data, values, by, chain, ("next", "step"))
    binder = binder_for(model, data, values, chain)
    count = binder.count
    # Only a run of its own gives a program's emission as a distribution.
    for bound in map(binder.bound, range(count)) if isinstance(binder, ProgramBinder) else each_bound(binder):
        probs, logs = each_held_out(bound, by)
        if not logs.min() > -np.inf:
            bound.refuse_impossible()
        total = total + np.einsum("tk,etk...->et...", probs, cumulative(bound, count, rng))
    below, upto = total / count
    uniform = np.clip(below + rng.random(below.shape) * (upto - below), _EDGE, 1 - _EDGE)
    return Residuals(
        replace(bound.steps, columns=columns_of(bound)),
        bound.states,
        np.ma.array(uniform, mask=np.isnan(numbers_of(bound))),
    )
