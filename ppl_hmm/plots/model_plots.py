"""Plots of a model and its data. Each takes axes, or makes them, and returns them."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ppl_hmm.chain.running import isolated, unvalidated
from ppl_hmm.chain.serial import serial_torch
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.engine.binding import Model, bind, kind_of
from ppl_hmm.engine.bound import BoundModel
from ppl_hmm.engine.bound_hmm import fixed_at_first
from ppl_hmm.engine.limits import generator
from ppl_hmm.engine.params import Draws
from ppl_hmm.graphs.picture import write
from ppl_hmm.inference.fit import Fit
from ppl_hmm.inference.unconstrained import interval, site_bounds
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Params
from ppl_hmm.plots.axes import (
    INK,
    axes_for,
    colours_for,
    inches,
    label,
    name_ticks,
    named_times,
    place_of,
    say_which,
    state_legend,
    time_axis,
)
from ppl_hmm.plots.diagrams import states_in_use
from ppl_hmm.progress import obeying_progress
from ppl_hmm.verbs.exact import smooth
from ppl_hmm.verbs.groups import thinned
from ppl_hmm.verbs.intervals import interval_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 4000  # points of a filled area, past which steps are averaged
_MOST_WRITTEN, _MOST_BRACKETED = 16, 8  # states for which the cells of a matrix hold numbers, and intervals


def _column(bound: BoundModel, column: Any) -> tuple[int, Any, np.ndarray, Any]:
    """One observed column's place, name, numbers and symbols."""
    numbers = bound.numbers.reshape(len(bound.steps.values), -1)
    names = list(bound.column_names or (["observation"] if numbers.shape[1] == 1 else range(numbers.shape[1])))
    place = place_of("column", column, names)
    return place, names[place], numbers[:, place], bound.columns[place].symbols


@obeying_progress
def plot_states(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    sequence: Any = None,
    column: Any = None,
    chain: str | None = None,
    ax: "Axes | None" = None,
    progress: bool | None = None,
) -> "Axes":
    """One sequence over a background of its states, each of which fills the height by its smoothed probability."""
    bound = bind(model, data, thinned(params, 1), chain)
    steps, (_, name, numbers, symbols) = bound.steps, _column(bound, column)
    names = list(range(steps.count) if steps.names is None else steps.names)
    number = place_of("sequence", sequence, names)
    rows, times = slice(*steps.offsets[number : number + 2]), named_times(steps)
    probs = smooth(model, data, params, chain=chain).probs[rows]
    ax = axes_for(ax, (9, 3.4))
    x = time_axis(ax, None if times is None else times[rows], len(probs))
    starts = np.arange(0, len(x), len(x) // _MOST_DRAWN + 1)
    tops = (np.add.reduceat(probs, starts) / np.diff(starts, append=len(x))[:, None]).cumsum(1).T
    style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "step": "mid", "alpha": 0.4, "linewidth": 0}
    bands = [
        ax.fill_between(x[starts], low, high, color=colour, **style)
        for low, high, colour in zip([0, *tops], tops, colours_for(len(tops)))
    ]
    line: Any = (
        {"linestyle": "", "marker": "|"} if symbols else {"linewidth": 0.9, "marker": "." if len(x) < 60 else ""}
    )
    ax.plot(x, numbers[rows], color=INK, **line)
    if symbols:
        name_ticks(ax.yaxis, symbols)
        ax.set_ylim(-0.5, len(symbols) - 0.5)
    ax.margins(x=0)
    shares = ax.secondary_yaxis("right", (lambda y: _share(ax, y), lambda p: _height(ax, p)))
    shares.set_ylabel("probability, stacked")
    label(ax.yaxis, name)
    state_legend(ax, bands, bound.states, probs.sum(0))
    say_which(ax, sequence=(names[number], len(names)))
    return ax


def _share(ax: "Axes", y: Any) -> Any:
    low, high = ax.get_ylim()
    return (y - low) / (high - low)


def _height(ax: "Axes", share: Any) -> Any:
    low, high = ax.get_ylim()
    return low + share * (high - low)


def _densities(bound: BoundModel, column: int, grid: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """One column's density (grid, K) in each state, times the state's share of the steps, as `probs` give it."""
    rows = np.flatnonzero(probs.any(1))
    rows = rows[:: -(-len(rows) // 100)]  # that stand for all, where the emission changes from step to step
    weights = (probs[rows] + 1e-300) / (probs[rows] + 1e-300).sum(0)
    with serial_torch(), isolated(), torch.no_grad(), unvalidated():
        each = (np.exp(bound.log_densities(draw, column, grid, rows)) for draw in range(bound.count))
        total = sum((np.nan_to_num(densities, posinf=0) * weights).sum(1) for densities in each)
    return total / bound.count * probs.sum(0) / probs.sum()


def plot_emissions(
    model: Model,
    data: Data,
    params: Any = None,
    *,
    column: Any = None,
    chain: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The data's histogram, under each state's density times its share of the steps, and their sum.

    Densities are averaged over the data's covariates, and over 100 draws of a posterior.
    """
    bound = bind(model, data, thinned(params, 100), chain)
    bound.require_distributions("plot_emissions")
    place, name, numbers, symbols = _column(bound, column)
    steps, is_seen = bound.steps, ~np.isnan(numbers)
    if not is_seen.any():
        raise ValueError(f"data: every value of {name!r} is missing, so there is nothing to draw.")
    weights = is_seen * (1.0 if steps.weights is None else steps.weights.repeat(steps.lengths))
    probs, seen = bound.probabilities(smooths=True) * weights[:, None], numbers[is_seen]
    low, high = (0, len(symbols) - 1) if symbols else (seen.min(), seen.max())
    is_counted = bound.columns[place].is_discrete
    if is_counted:
        grid, width = np.unique(np.linspace(low, high, 200).round()), 1 if symbols else (high - low) // 60 + 1
        edges = np.arange(low - 0.5, high + width, width)
    else:
        edges = np.histogram_bin_edges(seen, int(np.clip(2 * len(seen) ** 0.5, 8, 60)))
        grid = np.linspace(edges[0], edges[-1], 202)[1:-1]  # the ends may be those of the support
    curves = _densities(bound, place, grid, probs)

    ax = axes_for(ax, (6, 3.6))
    ax.hist(
        seen, list(edges), weights=weights[is_seen], density=True, color="#d9d9d9", edgecolor="white", linewidth=0.4
    )
    colours, total = colours_for(curves.shape[1]), curves.sum(1)
    if symbols:  # side by side within each symbol's bar, under a dash for their sum
        shifts, room = 0.8 * ((np.arange(len(colours)) + 0.5) / len(colours) - 0.5), 72 * inches(ax) / len(symbols)
        size = float(np.clip(0.8 * room / len(colours), 2, 6))
        lines = [ax.plot(grid + s, curve, "o", color=c, ms=size)[0] for s, curve, c in zip(shifts, curves.T, colours)]
        ax.vlines(grid + shifts[:, None], 0, curves.T, [c for c in colours for _ in grid], linewidth=size / 3)
        lines += ax.plot(grid, total, "_", color=INK, markersize=min(0.7 * room, 24), zorder=1.5)
        name_ticks(ax.xaxis, symbols)
    else:
        dots: Any = {"marker": "o", "markersize": 3.5, "linewidth": 1} if is_counted and len(grid) < 80 else {}
        lines = [ax.plot(grid, curve, color=colour, **dots)[0] for curve, colour in zip(curves.T, colours)]
        lines += ax.plot(grid, total, "--", color=INK, linewidth=1)
    label(ax.xaxis, name)
    label(ax.yaxis, "probability" if is_counted else "density")
    state_legend(ax, lines, [*bound.states, "all"], probs.sum(0))
    return ax


def plot_transitions(
    model: Model | Fit,
    data: Data = None,
    params: Any = None,
    *,
    prob: float = 0.9,
    chain: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The transition matrix, or in continuous time the rates, with a posterior's or a Fit's intervals.

    Only a program, or a matrix that changes, needs `data`. Such a matrix is averaged over their steps.
    """
    from matplotlib.colors import PowerNorm

    if isinstance(model, Fit):
        model, params = model.resolved, model
    kind_of(model, chain)
    states, matrices, is_mean = _transitions(model, data, thinned(params, 1000), chain)
    used = states_in_use(model, matrices.mean(0))
    states, matrices = Alphabet(states[number] for number in used), matrices[:, used][:, :, used]
    mean, (lower, upper) = matrices.mean(0), interval_of(matrices, prob)
    name = model.transitions.A.name if isinstance(model, HMM) else None
    if isinstance(params, Fit) and (errors := params.quick_errors()):
        if name in errors:  # as its summary has them
            lower, upper = interval(mean, errors[name], site_bounds(params.resolved.parameters[name], mean.shape), prob)
        elif drawn := params.draws(None, 1000, generator(0)):
            lower, upper = interval_of(_transitions(model, data, drawn, chain)[1], prob)
    size, are_rates = len(mean), name == "Q"
    ax = axes_for(ax, (2 + 1.05 * min(size, _MOST_BRACKETED), 1.2 + 0.9 * min(size, _MOST_BRACKETED)))
    # The root tells small chances apart, which is where most of a matrix lies.
    shade = PowerNorm(0.5, 0, (mean.max() or 1) if are_rates else 1)
    image = ax.imshow(mean, cmap="Blues", norm=shade, aspect="auto")
    has_ends = (lower < upper) & (size <= _MOST_BRACKETED) & (mean > 0)
    for (i, j), entry in np.ndenumerate(mean) if size <= _MOST_WRITTEN else ():
        if entry or not are_rates:
            shown = "{:.3g}".format if are_rates else partial(_chance, is_rare=1e-12 < entry < 1e-3)
            text = shown(entry) + f"\n{shown(lower[i, j])} to {shown(upper[i, j])}" * bool(has_ends[i, j])
            fontsize = float(np.clip(9 * inches(ax) / size * (1 if has_ends.any() else 2.4), 5, 8.5))
            write(ax, (j, i), text, color="white" if shade(entry) > 0.65 else INK, fontsize=fontsize)
    if size > _MOST_WRITTEN:
        ax.figure.colorbar(image, ax=ax)
    for axis, title in ((ax.xaxis, "to"), (ax.yaxis, "from")):
        name_ticks(axis, states)
        label(axis, title)
    notes = ["when a stay ends"] * (getattr(model, "durations", None) is not None)
    notes += ["mean over the steps"] * is_mean + [f"{100 * prob:g}% intervals"] * bool(has_ends.any())
    ax.set_title(", ".join(["Rates" if are_rates else "Moves", *notes]), fontsize=10)
    return ax


def _chance(prob: Any, is_rare: bool) -> str:
    return f"{prob:.0e}".replace("e-0", "e-") if is_rare and 1e-12 < prob < 1e-3 else f"{prob:.3f}"


def _transitions(
    model: Model, data: Data, values: Params | Draws, chain: str | None
) -> tuple[Alphabet, np.ndarray, bool]:
    """The states, their matrix (draws, K, K), and whether that is a mean over the steps."""
    if data is not None:
        bound = bind(model, data, values, chain)
        return bound.states, bound.between_states()[0], not bound.has_one_matrix()
    A = fixed_at_first(model, values).transitions.A if isinstance(model, HMM) else None
    if not isinstance(model, HMM) or A is None or A.formula or len(A.given_shape) > 2:
        raise ValueError("data: this model's moves can be found only by running it. Pass the data.")
    if not A.is_fixed:
        raise ValueError(f"params: {A.name} is unknown. Pass params= as a dict of values, a Fit or a posterior.")
    drawn, size = np.asarray(A.values)[None], len(model.states)
    drawn = values.values.get(A.name, drawn) if isinstance(values, Draws) else drawn
    drawn = np.broadcast_to(drawn.reshape(len(drawn), -1, size), (len(drawn), size, size))
    return model.states, model.transitions.between_states({A.name: drawn}), False


def plot_history(fit: Fit, *, ax: "Axes | None" = None) -> "Axes":
    """The objective at the start of the winning run, and after each of its updates."""
    from matplotlib.ticker import MaxNLocator

    if not isinstance(fit, Fit):
        raise TypeError(f"fit: expected a result of ph.fit, got {type(fit).__name__}.")
    ax = axes_for(ax, (6, 3.4))
    ax.plot(fit.history, color=colours_for(1)[0], marker="." if len(fit.history) < 80 else "")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="update", ylabel="log-likelihood" if fit.method == "mle" else "log posterior density")
    ax.set_title(f"{'Converged' if fit.converged else 'Not converged'} at {fit.history[-1]:.6g}", fontsize=10)
    return ax
