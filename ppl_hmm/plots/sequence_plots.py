"""All the sequences' states in one picture."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.engine.binding import Model, bind
from ppl_hmm.plots.axes import (
    MOST_NAMED,
    axes_for,
    colours_for,
    label,
    name_ticks,
    named_times,
    state_legend,
    time_axis,
)
from ppl_hmm.plots.timeline import Timeline, final_states, is_last
from ppl_hmm.verbs.exact import smooth, viterbi
from ppl_hmm.verbs.groups import thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLUMNS, _MOST_ROWS = 2000, 1000  # of the picture. More times or sequences are sampled evenly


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
    (edges, timeline), is_final = _along_time(ax, steps), final_states(model, len(colours))
    if kind == "index":
        stops = np.where(is_final[found.path] & is_last(steps), timeline.columns, timeline.stops)
        _draw_index(ax, edges, timeline._replace(stops=stops), found.path, colours)
    else:
        shares = timeline.shares(found.probs, steps.copies, is_final)
        ax.stackplot(edges, np.append(shares, shares[-1:], 0).T, colors=colours, step="post", linewidth=0)
        ax.set(ylabel="share of the sequences", ylim=(0, 1))
    ax.margins(x=0)
    totals = np.bincount(found.path, minlength=len(colours)) if kind == "index" else found.probs.sum(0)
    state_legend(ax, [Patch(color=colour) for colour in colours], bound.states, totals)
    return ax


def _along_time(ax: "Axes", steps: Steps) -> tuple[np.ndarray, Timeline]:
    """The columns' edges, and the steps among them. An index that is no dates only numbers the rows of a table."""
    times = named_times(steps)
    if times is None or (steps.times is None and not isinstance(times, pd.DatetimeIndex | pd.PeriodIndex)):
        times = pd.Index(steps.positions()[1])
    places, distinct = pd.factorize(times, sort=True)
    x = time_axis(ax, distinct.rename(times.name), len(distinct))
    kept = np.unique(np.linspace(0, len(x) - 1, _MOST_COLUMNS).round().astype(np.int64))
    end = x[-1] + (
        (x[-1] - x[0]) / (len(x) - 1) if len(x) > 1 else np.timedelta64(1, "D") if x.dtype.kind == "M" else 1
    )
    return np.append(x[kept], end), Timeline.of(steps, kept, places, places)


def _draw_index(ax: "Axes", edges: np.ndarray, timeline: Timeline, path: np.ndarray, colours: list[Any]) -> None:
    from matplotlib.colors import ListedColormap

    steps, held = timeline.steps, timeline.stops - timeline.starts
    order, sequence = np.arange(steps.count), steps.positions()[0]
    if is_sorted := steps.count > MOST_NAMED:  # by mean state, then by how late the higher states come, then by length
        weights = (held, held * path, held * path * timeline.starts)
        lengths, totals, trends = (np.bincount(sequence, own, steps.count) for own in weights)
        order = np.lexsort((lengths, trends, totals / lengths.clip(1)))
    tops = np.append(0, steps.copies[order].cumsum())
    if steps.count > _MOST_ROWS:
        heights = np.linspace(0, tops[-1], _MOST_ROWS + 1)
        order, tops = order[tops.searchsorted((heights[1:] + heights[:-1]) / 2) - 1], heights
    image = np.full((len(order), timeline.columns), np.nan)
    for row, number in zip(image, order):
        if (own := slice(*steps.offsets[number : number + 2])).stop > own.start:
            cells = path[own].repeat(held[own])
            row[timeline.starts[own.start] :][: len(cells)] = cells
    style: Any = {"cmap": ListedColormap(colours), "vmin": -0.5, "vmax": len(colours) - 0.5, "rasterized": True}
    ax.pcolormesh(edges, tops, np.ma.masked_invalid(image), **style)
    ax.set_ylim(tops[-1], 0)
    label(ax.yaxis, "sequences, sorted by their states" if is_sorted else "sequence")
    if not is_sorted:
        name_ticks(ax.yaxis, list(order if steps.names is None else steps.names), (tops[1:] + tops[:-1]) / 2)
        ax.hlines(tops[1:-1], 0, 1, "white", linewidth=1.5, transform=ax.get_yaxis_transform())
