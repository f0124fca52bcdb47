"""A quantity of the model against a covariate, with its band."""

import warnings
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.symbols import is_blank, plain
from ppl_hmm.engine.bound_hmm import fixed_at_first
from ppl_hmm.engine.given_rows import coded_blocks, warn_if_far
from ppl_hmm.engine.limits import generator
from ppl_hmm.engine.params import read_params
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.layout import covariates_of, lay_out
from ppl_hmm.plots.axes import INK, axes_for, colours_for, label, legend, name_ticks, note, place_of
from ppl_hmm.verbs.effects import ParametersAt, check_is_hmm, parameters_with
from ppl_hmm.verbs.groups import thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 100
_MOST_LEVELS = 200
_MOST_CURVES = 20  # that are named, and have bands
_DASHES = ("-", "--", ":", "-.")
_TITLES = {
    "stationary": "stationary probability",
    "pi": "initial probability",
    "A": "transition probability",
    "Q": "transition rate",
    "mean_stay": "mean stay",
    "time_in_state": "expected time in state",
}


type Style = dict[str, Any]


class _Covariate(NamedTuple):
    values: pd.Series  # in the data, where they are given
    is_category: bool
    is_group: bool
    is_whole: bool  # as a Binomial's trials must be

    def typical(self) -> Any:
        if self.is_category:
            return self.values.mode().iloc[0]
        return round(self.values.mean()) if self.is_whole else self.values.mean()

    def levels(self, name: str) -> list[Any]:
        if len(found := self.values.drop_duplicates()) > _MOST_LEVELS:
            raise ValueError(
                f"data: {name!r} has {len(found):,} values, past the {_MOST_LEVELS} that a picture can show. "
                "Pass the data of fewer, or use ph.parameters_at."
            )
        if self.is_group:
            return found.tolist()
        return found.sort_values(key=lambda own: own.astype(str) if own.dtype == object else own).tolist()

    def grid(self) -> list[Any]:
        grid = np.linspace(self.values.min(), self.values.max(), _POINTS)
        return np.unique(grid.round() if self.is_whole else grid).tolist()


def plot_effect(
    model: HMM,
    data: Data,
    params: Any = None,
    *,
    x: str,
    of: str = "stationary",
    by: str | None = None,
    state: Any = None,
    at: dict[str, Any] | None = None,
    prob: float = 0.9,
    gap: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A quantity `of` `parameters_at` against the covariate `x`, with `prob` bands that hold point by point.

    `by` gives curves for each value of a category or group, or for three quantiles of a number. `state` keeps one
    state's curves, or the moves out of it. Other covariates are as `at` gives them, or else at their mean or commonest
    value, in the typical group. A category or group as `x` is drawn as points with intervals.
    """
    from matplotlib.lines import Line2D

    check_is_hmm(model)
    steps = model.read(data)
    model = fixed_at_first(model, read_params(params), steps)
    model = model if model.codings else lay_out(model, steps)[0]
    covariates, at = _covariates(model, covariates_of(model, steps)), dict(at or {})
    for argument, name in [("x", x), *[("by", by)] * (by is not None), *(("at", name) for name in at)]:
        if name not in (others := [own for own in covariates if argument == "x" or own != x]):
            raise ValueError(f"{argument}: expected a column that the model reads, one of {others}, got {name!r}.")
    warn_if_far(model, pd.DataFrame(at, [0]))
    is_dotted = covariates[x].is_category
    grid, levels = covariates[x].levels(x) if is_dotted else covariates[x].grid(), _levels(covariates, by)
    held = {name: own.typical() for name, own in covariates.items() if not own.is_group} | at
    held = {name: value for name, value in held.items() if name not in (x, by)}
    rows = pd.DataFrame(product(levels, grid), columns=[by, x]).assign(**held)
    params = thinned(params, 200) if len(levels) > _MOST_CURVES else params  # so many curves have no bands
    found = parameters_with(data, model, rows if by else rows.iloc[:, 1:], params, prob, gap, generator(0))
    names, colours, curves = _curves(found, of, state, len(levels), gap is not None and of != "Q")
    if len(grid) > 1 and np.allclose(curves[0], curves[0, :, :1], 1e-13, 0):
        acted_on = [name for name in model.varying if x in dict(model.reads([name]))] or list(model.formulas)
        warnings.warn(
            f"of: {of!r} does not change with {x!r}, which acts on {acted_on}. Try of={acted_on[0]!r}.", stacklevel=2
        )

    ax, places = axes_for(ax, (6, 3.8)), np.arange(len(grid)) if is_dotted else np.array(grid)
    styles, keys = _styles(names, colours, [f"{by} = {_shown(level)}" for level in levels], is_dotted)
    is_told = len(styles) <= _MOST_CURVES and (len(names) == 1 or len(levels) <= len(_DASHES))  # apart, by its style
    has_bands = (is_told or is_dotted) and bool((curves[1] < curves[2]).any())
    for number, (style, (middle, lower, upper)) in enumerate(zip(styles, curves.swapaxes(0, 1))):
        shifted = places + min(0.7, 0.15 * len(styles)) * ((number + 0.5) / len(styles) - 0.5) * is_dotted
        if has_bands and is_dotted:
            ax.vlines(shifted, lower, upper, color=style["color"], linewidth=1.2)
        elif has_bands:
            ax.fill_between(places, lower, upper, color=style["color"], alpha=0.2, linewidth=0)
        ax.plot(shifted, middle, linewidth=1.6 if is_told else 0.7, **style)
    legend(ax, [Line2D([], [], **style) for style in keys.values()], list(keys))
    if is_dotted:
        name_ticks(ax.xaxis, grid)
        ax.set_xlim(-0.5, len(grid) - 0.5)
    else:
        ax.margins(x=0)
    if of == "Q":  # rates differ by orders of magnitude, and their formulas are linear in logs
        ax.set_yscale("log")
    label(ax.xaxis, x)
    label(ax.yaxis, _TITLES.get(of, of) + f", {names[0]}" * (len(names) == 1))
    notes = [f"{100 * prob:g}% intervals"] * has_bands + [f"one for each {by}"] * (
        len(levels) > len(_DASHES) and not is_told
    )
    held |= {} if gap is None else {"gap": gap}
    note(ax, ", ".join(notes + [f"{name} = {_shown(value)}" for name, value in held.items()]))
    return ax


def _styles(
    names: list[str], colours: list[Any], levels: list[str], is_dotted: bool
) -> tuple[list[Style], dict[str, Style]]:
    """Of each entry's curve at each level, and the legend's. Colour tells entries apart, or a lone entry's levels."""
    base: Style = {"linestyle": "", "marker": "o", "markersize": 4} if is_dotted else {}
    is_by_level = len(names) == 1 and 1 < len(levels) <= _MOST_CURVES
    coloured = zip(levels, colours_for(len(levels))) if is_by_level else zip(names, colours)
    keys = {key: base | {"color": colour} for key, colour in coloured}
    marks: dict[str, Style] = {}
    if 1 < len(levels) <= len(_DASHES) and not is_by_level:
        each = [{"marker": marker} for marker in "os^D"] if is_dotted else [{"linestyle": own} for own in _DASHES]
        marks = dict(zip(levels, each))
    styles = [keys[level if is_by_level else name] | marks.get(level, {}) for name, level in product(names, levels)]
    return styles, keys | {level: base | mark | {"color": INK} for level, mark in marks.items()}


def _covariates(model: HMM, source: Covariates) -> dict[str, _Covariate]:
    """By name, each column that it reads, as the data hold it."""
    reads, categories, groups = dict[str, tuple[Covariates, int]](), set[str](), set[str]()
    for block, coding in coded_blocks(model):
        own = source.under("data", coding["columns"]) if "columns" in coding else source
        reads |= {name: (own, lag) for name, lag in block.reads.values()}
        categories |= {name for key, (name, _) in block.reads.items() if block.is_in_category(key)}
        groups |= {block.group} if block.group else set()
    counts = {name for link in model.links.values() if not link.blocks for name, _ in link.reads()}
    found, rows = {}, np.arange(len(source.position))
    for name, (own, lag) in (dict.fromkeys(sorted(counts | groups), (source, 0)) | reads).items():
        values = pd.Series((own.observation_named(name, lag) or own.read("data", name, 0, rows))[0])
        values = values[~is_blank(values.to_numpy(object))].infer_objects()
        is_category = name in categories or name not in reads.keys() | counts or values.dtype.kind not in "iuf"
        found[name] = _Covariate(values, is_category, name in groups and name not in reads, name in counts)
    return found


def _levels(covariates: dict[str, _Covariate], by: str | None) -> list[Any]:
    if by is None:
        return [None]
    if (own := covariates[by]).is_category or own.values.nunique() <= len(_DASHES):
        return own.levels(by)
    return own.values.quantile([0.1, 0.5, 0.9], interpolation="nearest").drop_duplicates().tolist()


def _curves(
    found: ParametersAt, of: str, state: Any, levels: int, is_over_gap: bool
) -> tuple[list[str], list[Any], np.ndarray]:
    """Each entry's name and colour, and the estimates and ends (3, entries by levels, points)."""
    if of not in found.estimate.data_vars:
        remedy = " This chain's long run depends on its start." * (of == "stationary")
        raise ValueError(f"of: expected one of {list(found.estimate.data_vars)}, got {of!r}.{remedy}")
    dims = found.estimate[of].dims[1:]
    entries = list(product(*(found.estimate[dim].to_numpy().tolist() for dim in dims)))
    curves = np.stack([each[of].to_numpy() for each in (found.estimate, found.lower, found.upper)])
    curves = curves.reshape(3, levels, -1, len(entries))
    is_kept = np.isfinite(curves[0]).any((0, 1))
    if is_move := dims[1:] == ("to_state",):  # staying is what is left, and a forbidden move has nothing to show
        is_kept &= curves[0].any((0, 1)) & np.array([i != j or is_over_gap for i, j in entries])
        is_kept &= np.isfinite(found.estimate["mean_stay"]).any("row").to_numpy().repeat(found.estimate.sizes["state"])
    states = found.estimate["state"].to_numpy().tolist()
    origins = np.arange(len(states)).repeat(len(entries) // len(states))
    is_kept &= True if state is None else origins == place_of("state", state, states)
    if not len(kept := np.flatnonzero(is_kept)):
        raise ValueError(f"of: {of!r} has no finite curve to draw here. Choose another quantity or state.")
    names = [(" → " if is_move else ", ").join(map(str, entries[entry])) for entry in kept]
    numbers = kept % len(states) if is_move and state is not None else origins[kept]
    colours = [colours_for(len(states))[number] for number in numbers]  # a state has the same in every plot
    if len(kept) > _MOST_CURVES:
        names = ["from " * is_move + str(states[origin]) for origin in origins[kept]]
    elif len(set(numbers)) < len(kept):
        colours = colours_for(len(kept))
    return names, colours, np.moveaxis(curves[..., kept], -1, 1).reshape(3, len(kept) * levels, -1)


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value := plain(value), float) else str(value)
