"""What the plots share. Names are the user's own, so "$x$" is text and "_x" is not hidden."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK = "#222222"
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#f0e442", "#777777")  # Okabe and Ito's
_MOST_NAMED = 30
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes_for(ax: "Axes | None", inches: tuple[float, float]) -> "Axes":
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=inches, layout="constrained")[1]
    return ax


def colours_for(count: int) -> list[Any]:
    from matplotlib import colormaps

    return list(_COLOURS[:count] if count <= len(_COLOURS) else colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def label(axis: Any, name: Any) -> None:
    axis.set_label_text(str(name), **_PLAIN)


def name_ticks(axis: Any, names: Sequence[Any]) -> None:
    places = range(0, len(names), -(-len(names) // _MOST_NAMED))
    texts = [str(names[place]) for place in places]
    is_crowded = axis.axis_name == "x" and sum(map(len, texts)) > 60
    axis.set_ticks(places, texts, rotation=90 * is_crowded, **_PLAIN)


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[Any]) -> None:
    """Above the axes, where it hides nothing."""
    if len(names) <= _MOST_NAMED:
        style = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": min(len(names), 6), "frameon": False}
        for text, name in zip(ax.legend(handles, ["-"] * len(names), fontsize=9, **style).get_texts(), names):
            text.set(text=str(name), **_PLAIN)


def say_which(ax: "Axes", **chosen: tuple[Any, int]) -> None:
    """Name what was drawn, where it is one of several: each is given with how many there are."""
    if notes := [f"{kind} {name}, one of {count}" for kind, (name, count) in chosen.items() if count > 1]:
        ax.set_title("; ".join(notes), loc="right", fontsize=9, pad=22 if ax.get_legend() else None, **_PLAIN)


def time_axis(ax: "Axes", times: pd.Index | None, count: int) -> np.ndarray:
    """Where the steps lie: at their dates or numbers if those rise, else at 0, 1, 2 and so on."""
    from matplotlib import dates

    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if times is None or times.dtype.kind not in "iufM" or not times.is_monotonic_increasing:
        label(ax.xaxis, "step")
        return np.arange(count)
    label(ax.xaxis, times.name or ("" if times.dtype.kind == "M" else "step"))
    if not isinstance(times, pd.DatetimeIndex):
        return times.to_numpy()
    ax.xaxis.set_major_locator(locator := dates.AutoDateLocator())
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return times.tz_localize(None).to_numpy()


def place_of(argument: str, given: Any, names: list[Any]) -> int:
    """By name or by number; the first if none is given."""
    if given is None or given in names:
        return 0 if given is None else names.index(given)
    if not isinstance(given, int | np.integer) or not 0 <= given < len(names):
        raise ValueError(f"{argument}: expected one of {names!r:.200}, or its number, got {given!r}.")
    return int(given)
