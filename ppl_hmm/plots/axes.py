"""What the plots share. Names are the user's own, so "$x$" is text and "_x" is not hidden."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_hmm.data.steps import Steps
from ppl_hmm.data.times import times_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK = "#222222"
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#f0e442", "#777777"),  # Okabe and Ito's
    *("#332288", "#882255", "#99cc66", "#663300", "#44ddcc", "#aa44dd", "#ffaaaa", "#225522"),
)
MOST_NAMED = 30
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes_for(ax: "Axes | None", size: tuple[float, float]) -> "Axes":
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    return ax


def colours_for(count: int) -> list[Any]:
    from matplotlib import colormaps

    return [*_COLOURS[:count], *map(tuple, colormaps["turbo"](np.linspace(0.05, 0.95, max(count - len(_COLOURS), 0))))]


def label(axis: Any, name: Any) -> None:
    axis.set_label_text(str(name), **_PLAIN)


def name_ticks(axis: Any, names: Sequence[Any], places: np.ndarray | None = None) -> None:
    shown = np.arange(0, len(names), -(-len(names) // MOST_NAMED))
    texts = [str(names[number]).removesuffix(" 00:00:00") for number in shown.tolist()]
    is_crowded = axis.axis_name == "x" and len(texts) * (1 + max(map(len, texts))) > 10 * inches(axis.axes)
    axis.set_ticks(shown if places is None else places[shown], texts, rotation=90 * is_crowded, **_PLAIN)


def inches(ax: "Axes") -> float:
    """Its width."""
    return ax.bbox.width / ax.figure.dpi


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[Any]) -> None:
    """Outside the axes, where it hides nothing: above them in a row or two, or else beside them if there is room."""
    if len(names) <= MOST_NAMED:
        widest = max(len(str(name)) for name in names)
        rows = -(-len(names) // max(1, int(1.1 * inches(ax) / (0.5 + 0.065 * widest))))
        style: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": -(-len(names) // rows), "fontsize": 9}
        if rows > 2 and not ax.child_axes:
            style = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(names) // 21, "fontsize": 8}
        style |= {"frameon": False, "borderaxespad": 0.1, "handlelength": 1.6, "columnspacing": 1.2}
        for text, name in zip(ax.legend(handles, ["-"] * len(names), **style).get_texts(), names):
            text.set(text=str(name), **_PLAIN)


def state_legend(ax: "Axes", handles: Sequence[Any], names: Sequence[Any], totals: np.ndarray) -> None:
    """Of many states, only those that can be seen: `totals` are their steps. Any names after theirs are kept."""
    is_seen = (totals > 1e-3 * totals.sum()) | (len(totals) <= 12)
    kept = [number for number in range(len(names)) if number >= len(totals) or is_seen[number]]
    legend(ax, [handles[number] for number in kept], [names[number] for number in kept])


def note(ax: "Axes", text: str) -> None:
    """At the top right, above any legend."""
    if text:
        top = (ax.get_legend() or ax).get_window_extent().y1
        pad, lines = max(4, 2 + (top - ax.bbox.y1) * 72 / ax.figure.dpi), textwrap.fill(text, int(30 + 9 * inches(ax)))
        ax.set_title(lines, loc="right", fontsize=9, pad=pad, **_PLAIN)


def say_which(ax: "Axes", **chosen: tuple[Any, int]) -> None:
    """Name what was drawn, where it is one of several: each is given with how many there are."""
    note(ax, "; ".join(f"{kind} {name}, one of {count}" for kind, (name, count) in chosen.items() if count > 1))


def named_times(steps: Steps) -> pd.Index | None:
    """Under the name of their column, if they had one."""
    return times if (times := times_of(steps)) is None or not steps.time_column else times.rename(steps.time_column)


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
