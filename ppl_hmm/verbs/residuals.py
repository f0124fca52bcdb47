"""Pseudo-residuals: where each observation fell in the distribution that the model expected of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from ppl_hmm.chain.running import isolated, unvalidated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.angles import nearest_to
from ppl_hmm.data.sequences import Data
from ppl_hmm.engine import margins
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.limits import Seed, check_count, generator
from ppl_hmm.engine.results import _BySequence
from ppl_hmm.model.families.family import Measure
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.groups import thinned
from ppl_hmm.verbs.pointwise import check_by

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


@obeying_progress
def residuals(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    by: Literal["next", "step"] = "next",
    draws: int = 200,
    seed: Seed = None,
    chain: str | None = None,
    progress: bool | None = None,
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
    bound = bind(model, data, values, chain)
    bound.require_distributions("residuals")
    check_by(bound, by, ("next", "step"))
    seen = bound.numbers
    angles = np.array([column.is_angle for column in bound.columns]).reshape(seen.shape[1:])

    def measured(draw: int, measure: Measure, values: np.ndarray) -> np.ndarray:
        numbers = torch.tensor(values, dtype=torch.float64)
        numbers = torch.where(numbers.isnan(), numbers.nanmedian(0).values.nan_to_num(), numbers)
        with serial_torch(), isolated(seed_of(draw)), torch.no_grad(), unvalidated():
            return bound.measured(draw, measure, numbers)

    seed_of = rng.integers(2**63, size=bound.count).item
    cumulative, cut = partial(margins.cumulative, bound.count), None
    if angles.any():
        cut = nearest_to(0, np.pi + np.arctan2(*_expected(bound, by, lambda n: measured(n, margins.resultant, seen))))

    def probs(draw: int) -> np.ndarray:
        """An angle's are counted round from the cut."""
        if cut is None:
            return measured(draw, cumulative, seen)
        turned = np.where(angles, nearest_to(0, seen), seen)
        found, (below, upto) = (measured(draw, cumulative, at) for at in (turned, np.where(angles, cut, 0)))
        return found - np.where(angles, np.where((turned < cut)[:, None], upto - 1, below), 0)

    below, upto = _expected(bound, by, probs)
    uniform = np.clip(below + rng.random(below.shape) * (upto - below), _EDGE, 1 - _EDGE)
    steps = replace(bound.steps, columns=bound.column_names)
    return Residuals(steps, bound.states, np.ma.array(uniform, mask=np.isnan(seen)))


def _expected(bound: BoundModel, by: str, in_each_state: Callable[[int], np.ndarray]) -> np.ndarray:
    """The mean of each draw's tables (2, steps, K, ...), also over the states with each step held out."""
    total = np.zeros(())
    for draw, chain in enumerate(bound.chains()):
        probs, logs = chain.held_out(by == "step")
        if not logs.min() > -np.inf:
            chain.refuse_impossible()
        total = total + np.einsum("tk,etk...->et...", probs, in_each_state(draw))
    return total / bound.count
