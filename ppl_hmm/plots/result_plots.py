"""Plots of forecasts and residuals. Each takes axes, or makes them, and returns them."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import scipy  # scipy.stats is slow to import, and loads on first use

from ppl_hmm.data.angles import circular_mean, nearest_to
from ppl_hmm.data.numbers import as_numbers
from ppl_hmm.data.times import times_after, times_of
from ppl_hmm.engine.limits import check_count
from ppl_hmm.plots.axes import INK, axes_for, colours_for, label, legend, named_times, place_of, say_which, time_axis
from ppl_hmm.verbs.forecasts import Forecast, is_numeric
from ppl_hmm.verbs.intervals import interval_of
from ppl_hmm.verbs.residuals import Residuals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND: dict[str, Any] = {"color": "#999999", "alpha": 0.25, "linewidth": 0}


def plot_forecast(
    forecast: Forecast,
    *,
    probs: tuple[float, ...] = (0.5, 0.8, 0.95),
    history: int = 60,
    column: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The last `history` observations, then the median and a fan of intervals; for symbols, their probabilities.

    Of several sequences it draws the first. Pass `forecast[i]` for another.
    """
    if not isinstance(forecast, Forecast):
        raise TypeError(f"forecast: expected a result of ph.forecast, got {type(forecast).__name__}.")
    check_count("history", history, least=0)
    index = forecast._steps.index
    sequence = (index[0][0] if isinstance(index, pd.MultiIndex) else 0, len(forecast))
    forecast, ax = next(iter(forecast)), axes_for(ax, (8, 3.4))
    columns, past, later = list(forecast._columns()), forecast._past, times_of(forecast._steps)
    place = place_of("column", column, [name for name, _, _ in columns])
    name, drawn, symbols = columns[place]
    assert later is not None
    if not is_numeric(symbols) or (symbols and set(symbols) >= set(forecast._names)):  # states have no median
        table = forecast.summary()
        shares = (table if forecast.observations.ndim == 2 else table[name]).to_numpy().T
        x = time_axis(ax, later, len(later))
        lines = [
            ax.plot(x, each, color=colour, marker=".")[0] for each, colour in zip(shares, colours_for(len(shares)))
        ]
        ax.set(ylabel="probability", ylim=(0, 1.1 * shares.max()))
        legend(ax, lines, list(symbols or ()))
        say_which(ax, sequence=sequence, column=(name, len(columns)))
        return ax

    seen = np.zeros(0)
    if past is not None and history:
        found = list(map(str, past.columns or ()))
        values = past.values.reshape(len(past.values), -1)[:, found.index(str(name)) if str(name) in found else place]
        times = named_times(past)
        seen = as_numbers(values, "data", past.where)[-history:]
        if times is None or (later.name == "step" and times_after(times, 1) is None):
            times = pd.RangeIndex(len(values))
        later = times[-history:].append(later).rename(times.name)
    x, colour = time_axis(ax, later, len(later)), colours_for(1)[0]
    # The fan opens from the last observation, so that even one step has a width.
    start = seen[-1:][~np.isnan(seen[-1:])]
    ahead, drawn, widest_first = x[len(seen) - len(start) :], drawn.astype(float), sorted(probs, reverse=True)
    if forecast._angles[place]:  # on the turn of the circle where the fan opens
        means = circular_mean(drawn)
        drawn = nearest_to(nearest_to(np.append(start, means)[0], means), drawn)
    # A draw in an exactly timed state, such as death, has no observation.
    emitted = [own[own == own] if (own == own).any() else own for own in drawn.T]
    handles: list[Any] = []
    for prob, alpha in zip(widest_first, np.linspace(0.15, 0.35, len(probs))):
        lower, upper = (np.append(start, end) for end in np.transpose([interval_of(own, prob) for own in emitted]))
        handles.append(ax.fill_between(ahead, lower, upper, color=colour, alpha=alpha, linewidth=0))
    handles += ax.plot(
        ahead, np.append(start, list(map(np.median, emitted))), color=colour, marker="." * (len(ahead) == 1)
    )
    ax.plot(x[: len(seen)], seen, color=INK, linewidth=1)
    label(ax.yaxis, name if forecast._steps.columns or len(columns) > 1 else "observation")
    legend(ax, handles, [*(f"{100 * prob:g}%" for prob in widest_first), "median"])
    say_which(ax, sequence=sequence, column=(name, len(columns)))
    return ax


def plot_residuals(
    residuals: Residuals, *, kind: Literal["qq", "time", "acf"] = "qq", column: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """Residuals against Normal quantiles, against time, or their autocorrelation. Bands hold 95%, point by point."""
    if not isinstance(residuals, Residuals):
        raise TypeError(f"residuals: expected a result of ph.residuals, got {type(residuals).__name__}.")
    if kind not in ("qq", "time", "acf"):
        raise ValueError(f'kind: expected "qq", "time" or "acf", got {kind!r}.')
    table, steps = residuals.to_frame(), residuals._steps
    values = (chosen := table.iloc[:, place_of("column", column, list(table.columns))]).to_numpy()
    if (count := int((values == values).sum())) < 2:
        raise ValueError(f"residuals: expected two or more to draw, got {count}.")
    ax, dots = axes_for(ax, (4.2, 4) if kind == "qq" else (7, 3.2)), {"color": colours_for(1)[0], "markersize": 4}
    if kind == "qq":
        ranks = np.arange(1, count + 1)
        x = scipy.stats.norm.ppf((ranks - 0.5) / count)
        ax.fill_between(x, *scipy.stats.norm.ppf(scipy.stats.beta.interval(0.95, ranks, count + 1 - ranks)), **_BAND)
        ax.plot(x[[0, -1]], x[[0, -1]], color=INK, linewidth=0.8)
        ax.plot(x, np.sort(values)[:count], ".", **dots)
        ax.set(xlabel="Normal quantile", ylabel="residual")
    elif kind == "time":
        ax.axhspan(-1.96, 1.96, **_BAND)
        ax.plot(time_axis(ax, named_times(steps) if steps.count == 1 else None, len(values)), values, ".", **dots)
        ax.set(ylabel="residual")
    else:
        lags, place = np.arange(1, min(int(10 * np.log10(count)), count - 1) + 1), steps.positions()[1]
        centred = np.nan_to_num(values - np.nanmean(values))
        found = [(centred[lag:] * (place[lag:] >= lag)) @ centred[:-lag] / (centred @ centred) for lag in lags]
        ax.axhspan(-1.96 / count**0.5, 1.96 / count**0.5, **_BAND)
        ax.bar(lags, found, 0.35, color=dots["color"])
        ax.axhline(0, color=INK, linewidth=0.8)
        ax.set(xlabel="lag", ylabel="autocorrelation", xticks=lags[:: len(lags) // 12 + 1])
    say_which(ax, column=(chosen.name, table.shape[1]))
    return ax
