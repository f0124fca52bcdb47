"""A structured HMM's chain at given parameter values, as differentiable tables."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.kernels.forward import forward
from ppl_hmm.kernels.moves import MOST_STATES
from ppl_hmm.kernels.plan import rows_for
from ppl_hmm.model.composite import under
from ppl_hmm.model.layout import Designs, Layout
from ppl_hmm.model.part import Tensors, Values, as_tensors, library_of
from ppl_hmm.model.transitions import Ages, stationary, stay_chances

if TYPE_CHECKING:
    from ppl_hmm.model.point import Point
    from ppl_hmm.model.structured import StructuredHMM

TRUNCATION_ERROR = 1e-9  # in the log-likelihood, from following stays only so far
FIRST_LEFT = 1e-3  # the share of stays beyond the ages at which the search for enough begins
_MOST_ENTRIES = 2**27


class Tables(NamedTuple):
    """With durations, K counts the pairs of state and age, and labels are part of the scores."""

    pi: Tensor  # (1 or sequences, K)
    A: Tensor  # (matrices, K, K)
    which: np.ndarray  # the matrix that leads into each step, if there are several
    scores: Tensor  # (rows, K)
    codes: np.ndarray | None  # each step's row, unless each has its own
    owners: np.ndarray | None  # with durations, the state of each pair


def emission_values(model: "StructuredHMM", sites: Tensors, designs: Designs) -> Tensors:
    return model.values_of(model.emitted, sites, designs)


def _ages(model: "StructuredHMM", ages: int) -> Ages:
    return Ages(len(model.states), ages, model.is_stationary)


def start_at(model: "StructuredHMM", sites: Tensors | Values, designs: Designs, ages: int) -> Any:
    """Like `moves_at`, it gives an array from arrays, which only a model without durations may pass."""
    if not model.is_stationary:
        pi = model.values_of(["pi"], sites, designs)["pi"]
    else:
        values = model.values_of(model.moved, sites, designs)
        pi = stationary(values.pop("A"), model.recurrent)
        if model.durations is not None:
            time = pi * (1 + model.durations.mean(under("durations", values), 1))
            pi = time / time.sum(-1, keepdim=True)
    return pi if model.durations is None else _ages(model, ages).start(pi)


def moves_at(model: "StructuredHMM", sites: Tensors | Values, designs: Designs, ages: int) -> Any:
    values = model.values_of(model.moved, sites, designs)
    A = values.pop("A")
    if model.durations is None:
        return A
    expanded, rows = _ages(model, ages), max(map(len, [A, *values.values()]))
    if len(expanded.owners) > MOST_STATES or rows * len(expanded.owners) ** 2 > _MOST_ENTRIES:
        raise ValueError(
            f"durations: stays must be followed for {ages} steps, which takes {rows} matrices of "
            f"{len(expanded.owners)} states, past the limit of {MOST_STATES} states or {_MOST_ENTRIES:,} entries. "
            f"Use coarser steps{', or covariates with fewer distinct values' * (rows > 1)}."
        )
    return expanded.moves(A, model.durations, under("durations", values))


class Stepper:
    """The moves out of a few of the chain's states at a time. With durations, a whole matrix is nearly all zeros."""

    def __init__(self, model: "StructuredHMM", sites: Values, designs: Designs, ages: int) -> None:
        values = model.values_of(model.moved, sites, designs)
        self._A, self._ages = values.pop("A"), _ages(model, ages) if ages else None
        if self._ages and model.durations:
            stays = as_tensors(under("durations", values))
            self._stay, self._leave = map(as_numpy, self._ages.chances(model.durations, stays))

    def chances(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """(rows, K): of the model's states, a step after the chain's own `places`."""
        if self._ages is None:
            return self._A[rows % len(self._A), places]
        states, own = self._ages.owners[places], (rows % len(self._stay), places)
        chances = self._leave[own][:, None] * self._A[rows % len(self._A), states]
        chances[np.arange(len(rows)), states] = self._stay[own]
        return chances

    def after(self, places: np.ndarray, states: np.ndarray) -> np.ndarray:
        return states if self._ages is None else self._ages.after(places, states)


def owners_of(model: "StructuredHMM", ages: int) -> np.ndarray | None:
    return None if model.durations is None else _ages(model, ages).owners


def tables_at(model: "StructuredHMM", sites: Tensors, layout: Layout, ages: int, *, scored: bool = True) -> Tables:
    (designs, which), owners = layout.matrices, owners_of(model, ages)
    pi, A = start_at(model, sites, layout.starting, ages), moves_at(model, sites, designs, ages)
    if not scored:
        return Tables(pi, A, which, torch.zeros(0), None, owners)
    rows, designs, codes = layout.scored
    numbers = layout.numbers[rows]
    scores = model.emission.scores(emission_values(model, sites, designs), numbers, 1)
    return Tables(pi, A, which, by_pair(scores.expand(len(numbers), len(model.states)), layout, owners), codes, owners)


def by_pair(scores: Any, layout: Layout, owners: np.ndarray | None) -> Any:
    """Scores (..., rows, K) as the chain takes them: with durations, by state and age and with the labels in them."""
    if owners is None:
        return scores
    xp, convert = library_of(scores)
    if layout.labels is not None:
        labels = layout.labels[layout.scored[0], None]
        scores = xp.where(convert((labels < 0) | (labels == np.arange(scores.shape[-1]))), scores, -np.inf)
    return scores.take(owners, -1) if xp is np else scores[..., convert(owners)]


def least_ages(
    model: "StructuredHMM", sites: Tensors, layout: Layout, longest: int, left: float, error: float
) -> Tensor:
    """Ages that leave this share of the stays, and pass every gap in their chances."""
    assert model.durations is not None
    values = under("durations", model.values_of(model.moved[1:], sites, layout.matrices[0]))
    chances = stay_chances(model.durations, values, min(longest, MOST_STATES))
    places = torch.arange(chances.shape[-1])
    # Over a gap, more ages would change nothing, and the search would stop short of what lies beyond.
    in_gaps = (chances <= error) & (places < (places * (chances > error)).amax(-1, keepdim=True))
    reach = (1 - chances.cumsum(-1).amin((0, 1)) > left).sum()
    return (2 + reach.maximum((places * in_gaps).max())).clamp(max=longest)


def enough_ages(ages: int, longest: int, log_likelihoods: Callable[[int], np.ndarray], error: float) -> int:
    """From `ages` on, the first at which half as many again move no row of (..., sequences) by `error` in all."""
    before = log_likelihoods(ages).clip(-1e300) if ages < longest else None
    while before is not None and (further := min(longest, math.ceil(1.5 * ages))) > ages:
        after = log_likelihoods(further).clip(-1e300)
        if (np.abs(after - before).sum(-1) < error + 1e-14 * np.abs(after).sum(-1, where=after > -1e300)).all():
            break
        ages, before = further, after
    return ages


def ages_for(point: "Point", layout: Layout, error: float = TRUNCATION_ERROR, *, observed: bool = True) -> int:
    """How far stays must be followed: to the end of the longest sequence, which is exact, or until following them half
    as far again moves the log-likelihood by less than `error`. Without observations, until `error` of them are left."""
    if point.model.durations is None:
        return 0

    def log_likelihoods(ages: int) -> np.ndarray:
        chain = point.chain(layout, ages)
        plan = layout.steps.plan(chain.moves.states, rows=rows_for(chain.moves))
        return np.bincount(plan.sequences, forward(chain, plan))

    longest = int(layout.steps.lengths.max())
    ages = int(least_ages(point.model, point.sites, layout, longest, FIRST_LEFT if observed else error, error))
    return enough_ages(ages, longest, log_likelihoods, error) if observed else ages
