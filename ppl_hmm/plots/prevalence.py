"""The states' observed shares over time, against those that the model expects."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_hmm.data.dates import TEMPORAL
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.times import gaps_into
from ppl_hmm.engine.binding import bind
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import Layout, taken
from ppl_hmm.model.observations import evenly_spaced
from ppl_hmm.plots.axes import INK, axes_for, colours_for, label, legend
from ppl_hmm.plots.timeline import Timeline, final_states, is_last, normalised
from ppl_hmm.verbs.effects import check_is_hmm
from ppl_hmm.verbs.exact import smooth
from ppl_hmm.verbs.groups import thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 200  # in continuous time
_MOST_FOLLOWED = 2**22  # sequences times points times states. More sequences are sampled evenly


def plot_prevalence(model: HMM, data: Data, params: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The states' observed shares against those that the model expects, by the time since each sequence began.

    What is observed is the smoothed probabilities, with a move between two visits put halfway. What is expected
    follows from each sequence's first state and its covariates alone. It ends where 5% of the sequences are left.
    """
    from matplotlib.lines import Line2D

    check_is_hmm(model)
    if model.durations is not None:
        raise ValueError('model: with durations no one matrix gives its moves. Use ph.plot_sequences(kind="shares").')
    bound: Any = bind(model, data, thinned(params, 20))
    steps, is_continuous, colours = bound.steps, model.transitions.is_continuous, colours_for(len(model.states))
    clock, spans = _since_start(bound.layout, is_continuous), np.zeros(steps.count)
    spans[steps.lengths > 0] = clock[is_last(steps)]
    if not (weights := steps.copies * (spans > 0)).any():
        raise ValueError("data: expected a sequence of two steps or more, as a share changes only between steps.")
    end = np.quantile(spans, 0.95, weights=weights, method="inverted_cdf")
    grid = np.linspace(0, end, _POINTS + 1) if is_continuous else np.arange(end + 1)
    probs = smooth(model, data, thinned(params, 200)).probs
    is_timed = probs[:, [state in model.transitions.exact for state in model.states]].sum(1) > 0.5
    entered = np.where(is_timed | (clock == 0), clock, (clock + np.roll(clock, 1)) / 2)
    observed = Timeline.of(steps, grid, clock, entered).shares(probs, weights, final_states(model, len(colours)))

    ax = axes_for(ax, (6.5, 4))
    for seen, expected, colour in zip(observed.T, _expected(bound, probs, clock, grid, weights).T, colours):
        ax.plot(grid, seen, color=colour)
        ax.plot(grid, expected, "--", color=colour)
    ax.set(ylabel="share of the sequences", ylim=(0, None), xlim=(0, end))
    unit = "days" if isinstance(steps.times, TEMPORAL) else steps.time_column or "time"
    label(ax.xaxis, f"{unit if is_continuous else 'steps'} since the start")
    kinds = [Line2D([], [], color=INK, linestyle=style) for style in ("-", "--")]
    legend(ax, [*ax.lines[-2 * len(colours) :: 2], *kinds], [*model.states, "observed", "expected"])
    return ax


def _since_start(layout: Layout, is_continuous: bool) -> np.ndarray:
    """Each step's time. A conditional start holds the chain, and so the clock, until the first observation."""
    steps, (sequence, position) = layout.steps, layout.steps.positions()
    gaps = gaps_into(steps) if is_continuous else 1.0 * (position > 0)
    gaps = gaps * (layout.moving["held"][0].matrix[:, 0] == 0) if "held" in layout.moving else gaps
    return pd.Series(gaps).groupby(sequence).cumsum().to_numpy()


def _expected(
    bound: BoundHMM, probs: np.ndarray, clock: np.ndarray, grid: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The shares (grid, K). In continuous time every sequence goes on to the end, under its last covariates."""
    model, steps, is_continuous = bound.model, bound.steps, bound.model.transitions.is_continuous
    kept = evenly_spaced(np.flatnonzero(weights), max(1, _MOST_FOLLOWED // len(grid) // len(model.states)))
    firsts, lasts, middles = steps.offsets[kept], steps.offsets[kept + 1] - 1, (grid[1:] + grid[:-1]) / 2
    # The row that ends a gap holds the design of that gap.
    rows = np.array([first + clock[first:last].searchsorted(middles) for first, last in zip(firsts, lasts)])
    designs = {name: own for name, own in bound.layout.moving.items() if name in model.moved}
    distinct, which = bound.layout.distinct_in(designs) if designs else (firsts[:1], np.zeros(len(clock), np.int64))
    used, which = np.unique(which[rows], return_inverse=True)
    arguments = model.arguments_at(model.moved, bound.values, taken(designs, distinct[used]))
    A = model.transitions.reported(arguments, grid[1] if is_continuous else None)["A"][1]
    counted = weights[kept, None] * ((grid <= clock[lasts, None]) | is_continuous)
    now, totals = probs[firsts], [counted[:, 0] @ probs[firsts]]
    for matrices, own in zip(which.T, counted.T[1:]):
        totals.append(own @ (now := np.vecmat(now, A[:, matrices])).mean(0))
    return normalised(np.array(totals))
