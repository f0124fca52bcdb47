"""All the sequences' states in one picture."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import times_of
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.plots.axes import MOST_NAMED, axes_for, colours_for, label, legend, name_ticks, time_axis
from ppl_hmm.verbs.exact import smooth, viterbi
from ppl_hmm.verbs.groups import thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLUMNS, _MOST_ROWS = 2000, 1000  # of the picture. More times or sequences are sampled evenly


class _Timeline(NamedTuple):
    """A step's state holds until its sequence's next step. So it fills the columns from `starts` up to `stops`."""

    edges: np.ndarray  # of the columns, in time
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, steps: Steps, ax: "Axes") -> "_Timeline":
        times = times_of(steps)
        if steps.times is None and not isinstance(times, pd.DatetimeIndex | pd.PeriodIndex):
            times = pd.Index(steps.positions()[1])
        assert times is not None
        places, distinct = pd.factorize(times, sort=True)
        x = time_axis(ax, distinct.rename(steps.time_column or times.name), len(distinct))
        kept = np.unique(np.linspace(0, len(x) - 1, _MOST_COLUMNS).round().astype(np.int64))
        starts, lasts = kept.searchsorted(places), steps.offsets[1:][steps.lengths > 0] - 1
        stops = np.roll(starts, -1)
        stops[lasts] = kept.searchsorted(places[lasts], "right")
        return cls(np.append(x[kept], x[-1] + ((x[-1] - x[0]) / (len(x) - 1) if len(x) > 1 else 1)), starts, stops)

    def totals(self, amounts: np.ndarray) -> np.ndarray:
        """Of each step's amounts (steps, K), in each column."""
        changes = np.zeros((len(self.edges), amounts.shape[1]))
        np.add.at(changes, self.starts, amounts)
        np.subtract.at(changes, self.stops, amounts)
        return changes.cumsum(0)[:-1]


def plot_sequences(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    kind: Literal["index", "shares"] = "index",
    chain: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each sequence's best path as a row of colours, or with `kind="shares"` the states' shares over time.

    Rows are as tall as their weights, and past 30 they are sorted by their states. Shares are the smoothed
    probabilities, averaged over the sequences that are under way.
    """
    from matplotlib.patches import Patch

    if kind not in ("index", "shares"):
        raise ValueError(f'kind: expected "index" or "shares", got {kind!r}.')
    bound, params = bind(model, data, thinned(params, 1), chain), thinned(params, 200)
    steps, colours = bound.steps, colours_for(len(bound.states))
    found: Any = (viterbi if kind == "index" else smooth)(model, data, params, chain=chain)
    ax = axes_for(ax, (8, float(np.clip(1.6 + 0.2 * steps.count, 2.2, 5.5)) if kind == "index" else 3.8))
    timeline = _Timeline.of(steps, ax)
    if kind == "index":
        _draw_index(ax, steps, timeline, found.path, colours)
    else:
        shares = _shares(timeline.totals(found.probs * steps.copies.repeat(steps.lengths)[:, None]))
        ax.stackplot(timeline.edges, np.append(shares, shares[-1:], 0).T, colors=colours, step="post", linewidth=0)
        ax.set(ylabel="share of the sequences", ylim=(0, 1))
    ax.margins(x=0)
    legend(ax, [Patch(color=colour) for colour in colours], bound.states)
    return ax


def _shares(totals: np.ndarray) -> np.ndarray:
    """Zero where no sequence is under way."""
    sums = totals.sum(1, keepdims=True)
    return totals.clip(0) / np.where(sums > 1e-9 * sums.max(), sums, np.inf)


def _draw_index(ax: "Axes", steps: Steps, timeline: _Timeline, path: np.ndarray, colours: list[Any]) -> None:
    from matplotlib.colors import ListedColormap

    order, (sequence, place) = np.arange(steps.count), steps.positions()
    if is_sorted := steps.count > MOST_NAMED:  # by mean state, and among equals by how late the higher states come
        means, trends = (np.bincount(sequence, w, steps.count) / steps.lengths.clip(1) for w in (path, path * place))
        order = np.lexsort((trends, means))
    tops = np.append(0, steps.copies[order].cumsum())
    if steps.count > _MOST_ROWS:
        heights = np.linspace(0, tops[-1], _MOST_ROWS + 1)
        order, tops = order[tops.searchsorted((heights[1:] + heights[:-1]) / 2) - 1], heights
    image = np.full((len(order), len(timeline.edges) - 1), np.nan)
    for row, number in zip(image, order):
        if (own := slice(*steps.offsets[number : number + 2])).stop > own.start:
            cells = path[own].repeat(timeline.stops[own] - timeline.starts[own])
            row[timeline.starts[own.start] :][: len(cells)] = cells
    style: Any = {"cmap": ListedColormap(colours), "vmin": -0.5, "vmax": len(colours) - 0.5, "rasterized": True}
    ax.pcolormesh(timeline.edges, tops, np.ma.masked_invalid(image), **style)
    ax.set_ylim(tops[-1], 0)
    label(ax.yaxis, "sequences, sorted by their states" if is_sorted else "sequence")
    if not is_sorted:
        name_ticks(ax.yaxis, list(order if steps.names is None else steps.names), (tops[1:] + tops[:-1]) / 2)
        ax.hlines(tops[1:-1], 0, 1, "white", linewidth=1.5, transform=ax.get_yaxis_transform())
