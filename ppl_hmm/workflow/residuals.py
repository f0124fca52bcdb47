"""Pseudo-residuals: where each observation fell in the distribution that the model expected of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ppl_hmm.data.angles import nearest_to
from ppl_hmm.data.sequences import Data
from ppl_hmm.queries.batching import each_bound
from ppl_hmm.queries.binding import Binder, Model, ProgramBinder, binder_for
from ppl_hmm.queries.bound import Bound
from ppl_hmm.queries.checks import Seed, check_count, generator
from ppl_hmm.queries.results import _BySequence
from ppl_hmm.workflow.emissions import columns_of, is_angle, numbers_of
from ppl_hmm.workflow.groups import thinned
from ppl_hmm.workflow.loops import refuse_loop
from ppl_hmm.workflow.margins import cumulative, resultants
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
    Over a posterior, the distribution is the mean of those at `draws` of its draws. An angle's circle is cut
    opposite that distribution's circular mean.

    >>> import ppl_hmm as ph
    >>> ph.residuals(ph.HMM(1, [1], [[1]], ph.Normal([10], 2)), [10, 14]).normal.round(6).tolist()
    [0.0, 2.0]
    """
    check_count("draws", draws)
    values, rng = thinned(params, draws), generator(seed)
    binder = binder_for(model, data, values, chain)
    refuse_loop("residuals", bound := binder.bound(0))
    check_by(model, data, values, by, chain, ("next", "step"))
    shape = numbers_of(bound).shape[1:]
    angles = np.array([is_angle(bound, column) for column in range(math.prod(shape))]).reshape(shape)
    cut = nearest_to(0, np.pi + np.arctan2(*_expected(binder, by, resultants))) if angles.any() else None

    def chances(bound: Bound) -> np.ndarray:
        """An angle's are counted round from the cut."""
        seen, seed = numbers_of(bound), int(rng.integers(2**63))
        if cut is None:
            return cumulative(bound, seen, binder.count, seed)
        seen = np.where(angles, nearest_to(0, seen), seen)
        found, (below, upto) = (cumulative(bound, at, binder.count, seed) for at in (seen, np.where(angles, cut, 0)))
        return found - np.where(angles, np.where((seen < cut)[:, None], upto - 1, below), 0)

    below, upto = _expected(binder, by, chances)
    uniform = np.clip(below + rng.random(below.shape) * (upto - below), _EDGE, 1 - _EDGE)
    return Residuals(
        replace(bound.steps, columns=columns_of(bound)),
        bound.states,
        np.ma.array(uniform, mask=np.isnan(numbers_of(bound))),
    )


def _expected(binder: Binder, by: str, in_each_state: Callable[[Bound], np.ndarray]) -> np.ndarray:
    """The mean of tables (2, steps, K, ...) over the draws, and over the states with each step held out."""
    total = np.zeros(())
    # Only a run of its own gives a program's emission as a distribution.
    for bound in map(binder.bound, range(binder.count)) if isinstance(binder, ProgramBinder) else each_bound(binder):
        probs, logs = each_held_out(bound, by)
        if not logs.min() > -np.inf:
            bound.refuse_impossible()
        total = total + np.einsum("tk,etk...->et...", probs, in_each_state(bound))
    return total / binder.count
